"""What a precision is. Each file in `recipes/` defines one, under the name that users ask for."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass

import numpy as np
import torch

from nbtrt.core.tolerance import Tolerance
from nbtrt.ir.onnx_graph import OnnxGraph

Feeds = Callable[[], Iterable[dict[str, np.ndarray]]]


class PrecisionPass:
    """Writes a precision into the graphs of one conversion. This one leaves them as they are."""

    def apply(self, graph: OnnxGraph, feeds: Feeds, is_pinned: Callable[[str], bool]) -> OnnxGraph:
        """`feeds` gives real inputs of the float32 graph; `is_pinned` takes a node's name."""
        return graph

    @property
    def notes(self) -> dict[str, str]:
        """Why all or part of an op stays in float32, by the op's name."""
        return {}


@dataclass(frozen=True)
class Recipe:
    """All that the rest of nbtrt knows about a precision."""

    tolerance: Tolerance
    new_pass: Callable[[], PrecisionPass] = PrecisionPass
    dtype: torch.dtype = torch.float32  # of whatever is not quantised
    needs_calibration: bool = False  # it is then right only on such data, and is checked on it

    @property
    def is_low_precision(self) -> bool:
        return self.new_pass is not PrecisionPass

    @property
    def is_narrow(self) -> bool:
        return self.dtype is not torch.float32

    def engine_dtypes(self, dtypes: Set[torch.dtype]) -> set[torch.dtype]:
        """The types in which the products of a model with such weights would run."""
        return {self.dtype if dtype is torch.float32 else dtype for dtype in dtypes}


def recipe_for(name: str) -> Recipe:
    return importlib.import_module(f"nbtrt.precision.recipes.{name}").RECIPE
