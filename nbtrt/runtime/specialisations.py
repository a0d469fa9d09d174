"""Runs a model that needed several traces, because its Python branches on sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from nbtrt.backend.engine import Engine
from nbtrt.runtime.compiled import CompiledModel
from nbtrt.runtime.dispatcher import Dispatcher
from nbtrt.runtime.input_guard import CheckedCall
from nbtrt.runtime.program import Watcher


class Specialisations:
    """A program for each trace, whose guard takes only the sizes at which that trace holds."""

    steps = ()
    is_one_engine = has_state = False
    python = None

    def __init__(self, variants: Sequence[CompiledModel]) -> None:
        self.variants, self._dispatcher = variants, Dispatcher(variants)
        self.device = variants[0].body.device

    @property
    def parts(self) -> Mapping[str, Sequence[CompiledModel]]:
        return {"": self.variants}

    @property
    def engines(self) -> list[Engine]:
        return [engine for variant in self.variants for engine in variant.body.engines]

    def kept_python(self) -> None:
        return None

    def clone(
        self,
        swap: Callable[[Engine], Engine] = lambda engine: engine,
        device: torch.device | None = None,
    ) -> Specialisations:
        return Specialisations([variant.clone(swap, device) for variant in self.variants])

    def run(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        checked: CheckedCall,
        watch: Watcher | None,
    ) -> Any:
        return self._dispatcher.run(args, kwargs, watch)
