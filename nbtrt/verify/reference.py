"""Runs the original module, on the example and on inputs derived from it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from nbtrt.backend.engine import Engine
from nbtrt.capture.index_checks import checking_indices
from nbtrt.capture.snapshot import reference_mode, run_model, scratch_copy
from nbtrt.core.calls import Call
from nbtrt.core.structure import tensors_in
from nbtrt.shapes import samples
from nbtrt.shapes.ranges import Point
from nbtrt.shapes.space import ShapeSpace


@dataclass(frozen=True)
class Outcome:
    """All that a call left behind."""

    result: Any
    inputs_after: dict[str, torch.Tensor]  # forward may write into its inputs


@dataclass(frozen=True)
class Sample:
    """One input to check, with the original's outcome on it."""

    label: str
    call: Call
    point: Point
    expected: Outcome
    is_derived: bool = False  # made by nbtrt, and so perhaps unlike any real input
    is_specialised: bool = False  # to be run on kernels that RTX compiles for its very shapes

    def engine(self, usual: Engine) -> Engine:
        return usual.specialised() if self.is_specialised else usual


class Rejected(Exception):
    """The module itself fails at these sizes; its error is the cause."""


def outcome_of(model: Callable[..., Any], call: Call) -> Outcome:
    private = call.copy()
    tensors = private.tensors
    with reference_mode():
        return Outcome(run_model(model, private), tensors)


def run_original(module: nn.Module, call: Call) -> Outcome:
    model = scratch_copy(module)
    with checking_indices():
        return outcome_of(model, call)


def _candidates(call: Call, vary: bool) -> Iterator[Call]:
    """From the most telling to the most likely to be valid, as for a Cholesky factor."""
    if vary:
        yield samples.varied(call)
        yield samples.scaled(call, 0.9)
    yield call
    yield samples.zero_indices(call)


def _has_no_nan(outcome: Outcome) -> bool:
    floats = (
        x for x in tensors_in(outcome.result) if x.is_floating_point() and x.layout is torch.strided
    )
    return not any(bool(x.sum().isnan()) for x in floats)


def sample_at(
    module: nn.Module, example: Call, space: ShapeSpace, point: Point, label: str, vary: bool = True
) -> Sample:
    """Inputs of these sizes, with other values than the example's, on which the module works."""
    found: Sample | None = None
    failure: Exception | None = None
    for call in _candidates(samples.resized(example, space.shapes_at(point)), vary):
        try:
            sample = Sample(label, call, point, run_original(module, call), is_derived=True)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # the user's code may raise anything
            failure = error
            continue
        if found is not None or _has_no_nan(sample.expected):
            return sample
        found = sample
    if found is None:
        raise Rejected from failure
    return found
