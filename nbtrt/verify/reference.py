"""Runs the original module, on the example and on inputs derived from it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from nbtrt.backend.engine import Engine
from nbtrt.core import memory
from nbtrt.core.calls import Call
from nbtrt.core.errors import first_line
from nbtrt.core.structure import tensors_in
from nbtrt.runtime.compiled import CompiledModel
from nbtrt.sandbox.isolation import Outcome, sandbox
from nbtrt.sandbox.lines import line_of
from nbtrt.sandbox.screening import Refused, Screening, TooLarge
from nbtrt.shapes import samples
from nbtrt.shapes.ranges import Point
from nbtrt.shapes.space import Shapes


@dataclass(frozen=True)
class Sample:
    """One input to check, with the original's outcome on it."""

    label: str
    call: Call
    point: Point
    expected: Outcome
    is_derived: bool = False  # made by nbtrt, and so perhaps unlike any real input
    is_specialised: bool = False  # to be run on kernels that RTX compiles for its very shapes
    is_apart: bool = False  # a quantised model's example, which is held to its own norm
    is_pooled: bool = False  # it counts towards `Tolerance.norm`

    def engine(self, usual: Engine) -> Engine:
        """Return the engine on which to run this sample: `usual`, or its specialised clone."""
        return usual.specialised() if self.is_specialised else usual


class Rejected(Exception):
    """Raised when the module itself fails on every input of these sizes that could be derived."""

    def __init__(self, error: Exception, is_due_to_sizes: bool) -> None:
        self.line, self.is_due_to_sizes = line_of(error), is_due_to_sizes
        where = self.line if self.line.source else "the model"
        super().__init__(f"{where} raises {type(error).__name__}: {first_line(error, 200)}")


def run_original(
    model: Callable[..., Any], call: Call, screening: Screening | None = None
) -> Outcome:
    """Run one call in a sandbox, which leaves the model as it was."""
    with sandbox(model) as box:
        return box.run(call, screening)


def run_converted(model: CompiledModel, call: Call) -> Outcome:
    """Run the converted model in a sandbox.

    The original has taken the call already, so it needs no screening.
    """
    with sandbox(model, model.python) as box:
        return box.run(replace(call, is_derived=False))


def _candidates(example: Call, shapes: Shapes, vary: bool) -> Iterator[Call]:
    """Yield calls of these shapes, from the most telling to the most likely to be valid."""
    call = samples.resized(example, shapes)
    if vary:
        yield samples.varied(call)
    for refitted in samples.refitted(example, shapes):
        yield from [samples.varied(refitted, keep_integers=True), refitted][not vary :]
    if vary:
        yield samples.scaled(call, 0.9)  # as a Cholesky factor allows
    yield call
    yield samples.zero_indices(call)


def _has_no_nan(outcome: Outcome) -> bool:
    floats = (
        x for x in tensors_in(outcome.result) if x.is_floating_point() and x.layout is torch.strided
    )
    return not any(bool(x.sum().isnan()) for x in floats)


def derive(
    model: Callable[..., Any],
    example: Call,
    shapes: Shapes,
    vary: bool = True,
    most_elements: float = math.inf,
) -> tuple[Call, Outcome]:
    """Return a call of these shapes on which the model works, with its outcome.

    Raises `Rejected` or `Refused`.
    """
    if max(map(math.prod, shapes.values()), default=0) > most_elements:
        raise TooLarge("the inputs would be too large")
    found, failures = None, []
    for call in _candidates(example, shapes, vary):
        screening = Screening(most_elements)
        try:
            outcome = run_original(model, call, screening)
        except Refused:
            if found is None:
                raise
            break
        except memory.RanOut:
            raise TooLarge("the GPU's memory ran out") from None
        except Exception as error:  # the user's code may raise anything
            if memory.is_out_of_memory(error):
                raise TooLarge("memory ran out") from None
            failures.append(Rejected(error, not screening.values_matter))
            if found is None and not screening.values_matter:
                raise failures[-1] from None
            continue
        if found is not None or _has_no_nan(outcome):
            return call, outcome
        found = call, outcome
    if found is not None:
        return found
    # Positions that run past a table are values too, but no input's.
    failures[0].is_due_to_sizes = screening.missed_index and _misses_on_zeros(model, call)
    raise failures[0]


def _misses_on_zeros(model: Callable[..., Any], call: Call) -> bool:
    screening = Screening()
    try:
        run_original(model, call.derived(map(torch.zeros_like, call.tensors.values())), screening)
    except (Exception, Refused):
        return screening.missed_index
    return False


def unverified_notes(engines: Sequence[Engine]) -> list[str]:
    """Return a note for each engine whose preview ran in torch, for lack of a kernel."""
    return [
        f"Engine {number} is unverified: its preview ran in torch. {engine.missing_kernel}"
        for number, engine in enumerate(engines)
        if engine.missing_kernel
    ]
