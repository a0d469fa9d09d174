"""Chooses the calls and results that a saved file carries, and checks engines against them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from nbtrt.core import limits, log_capture
from nbtrt.core.calls import Call
from nbtrt.core.compare import Comparison, compare, worst
from nbtrt.core.errors import AccuracyError, NbtrtError, OptionError, first_line
from nbtrt.core.formatting import format_shapes
from nbtrt.core.report_rows import Accuracy, Check, OutputError
from nbtrt.core.spool import StoredCall
from nbtrt.core.structure import named_leaves
from nbtrt.runtime.compiled import Compiled, CompiledModel, KeptSample
from nbtrt.sandbox.screening import Refused
from nbtrt.shapes import samples
from nbtrt.shapes.ranges import corner
from nbtrt.verify.reference import Rejected, derive, run_converted, run_original, unverified_notes

_SLACKS = (1, 4, 16)


class NoResult(NbtrtError):
    """Raised when the converted model fails on a call."""


def example_for(converted: CompiledModel) -> Call:
    """Return a call that the model takes: a real one, or else random floats and integers of 1."""
    guard, space = converted.guard, converted.guard.space
    shapes = space.shapes_at(space.nearest(corner(space.profiles[0], "opt")))
    if example := converted.example:
        fits = space.point_of(example.shapes) is not None
        return example if fits else samples.resized(example, shapes)
    if converted.samples:
        return _call_on(converted, converted.samples[0].inputs)
    made_up = [samples.made_up(shapes[name], dtype) for name, dtype in guard.dtypes.items()]
    return _call_on(converted, made_up)


def _call_on(converted: CompiledModel, tensors: Sequence[torch.Tensor]) -> Call:
    """Make a call of these tensors, each on the device where the original takes it."""
    return converted.guard.placed(converted.guard.call_with(tensors), converted.device)


def results_on(converted: CompiledModel, call: Call) -> dict[str, torch.Tensor]:
    """Run a call, and return its tensors by their paths. The model's state stays as it is."""
    try:
        with log_capture.collect([]):
            return _tensors(run_converted(converted.clone(), call).result)
    except Exception as error:  # the model's own Python may raise anything
        raise NoResult(f"On {format_shapes(call.shapes)}: {first_line(error)}") from None


def _tensors(result: object) -> dict[str, torch.Tensor]:
    return {n: x.cpu() for n, x in named_leaves(result).items() if isinstance(x, torch.Tensor)}


def compared(converted: CompiledModel, sample: KeptSample) -> Comparison:
    """Run a kept sample, and compare its results within the tolerance times its slack."""
    usual, slack = converted.tolerance, sample.slack
    tolerance = replace(
        usual,
        rtol=usual.rtol * slack,
        share=usual.share * slack,
        atol=usual.atol and usual.atol * slack,
    )
    try:
        found = results_on(converted, _call_on(converted, sample.inputs))
    except NoResult as error:
        return Comparison((), str(error))
    return compare({name: found.get(name) for name in sample.expected}, sample.expected, tolerance)


def check_count(count: object) -> None:
    """Raise OptionError unless `count` is None or an allowed number of samples."""
    if count is not None and not (type(count) is int and 0 <= count <= limits.MAX_KEPT_SAMPLES):
        raise OptionError(f"samples must be 0 to {limits.MAX_KEPT_SAMPLES}; got {count!r:.60}.")


class Original(NamedTuple):
    """The model that some engines were built from, and its real calls, the example first."""

    model: Callable[..., Any]
    calls: Sequence[Call | StoredCall]


def chosen(
    compiled: Compiled, count: int | None, originals: Iterable[Original] | None
) -> tuple[KeptSample, ...]:
    """Return up to `count` samples for each entry, all of which pass now.

    With None for `count`, or for `originals`, they are among those that it was loaded with.
    """
    check_count(count)
    found = []
    if not count or compiled.samples:
        for entry in compiled.entries():
            held = entry.samples[:count]
            found.append([s for s in held if not (entry.has_state and compared(entry, s).mismatch)])
    elif originals is None:
        raise OptionError(
            "This was loaded from a file, and samples need the original model's results. Convert "
            "the model again, and pass samples= when you save or export that."
        )
    else:
        found = [_passing(*pair, count) for pair in zip(compiled.entries(), originals, strict=True)]
        if not any(found):
            raise OptionError(
                "No call can serve as a sample, as none repeats the original's result. That "
                "happens when a model keeps state, draws random numbers, or returns labels that "
                "near-ties decide. Return the scores behind those, or leave out samples=."
            )
    return tuple(replace(s, entry=number) for number, each in enumerate(found) for s in each)


def _passing(converted: CompiledModel, original: Original, count: int) -> list[KeptSample]:
    found: list[KeptSample] = []
    for sample in _possible_samples(converted, original):
        # Verification may have allowed for rounding by means that need the original.
        widened = (replace(sample, slack=slack) for slack in _SLACKS)
        found += itertools.islice((s for s in widened if not compared(converted, s).mismatch), 1)
        if len(found) == count:
            break
    return found


def _possible_samples(converted: CompiledModel, original: Original) -> Iterator[KeptSample]:
    """Yield the example, a small call for each profile, and then the other real calls."""
    model, space, example = original.model, converted.guard.space, example_for(converted)

    def kept(label: str, call: Call, result: object) -> KeptSample:
        return KeptSample(label, tuple(x.cpu() for x in call.tensors.values()), _tensors(result))

    with contextlib.suppress(Rejected, Refused):
        call, outcome = derive(model, example, example.shapes, vary=False)
        yield kept("the example", call, outcome.result)
    for profile in space.profiles:
        point = space.nearest(samples.odd_point(profile, corner(profile, "opt")))
        with contextlib.suppress(Rejected, Refused):
            call, outcome = derive(model, example, space.shapes_at(point))
            yield kept("other values", call, outcome.result)
    for real in original.calls[1:]:
        call = (real if isinstance(real, Call) else real.load()).placed_like(example)
        if space.point_of(call.shapes) is not None:
            yield kept("a further example", call, run_original(model, call).result)


def checked_again(compiled: Compiled) -> Accuracy:
    """Run the samples, and return the accuracy on them. Raises if one fails."""
    executor, errors, checks = compiled.target.executor, list[OutputError](), []
    for converted, sample in ((entry, s) for entry in compiled.entries() for s in entry.samples):
        comparison, call = compared(converted, sample), converted.guard.call_with(sample.inputs)
        if comparison.mismatch:
            raise AccuracyError(
                f"On the file's sample ({format_shapes(call.shapes)}) in {executor}, "
                f"{comparison.mismatch}. Convert the original model on this machine, where the "
                "fault can be traced and mended; or load it unchecked, with verify=False."
            )
        errors += comparison.errors
        checks.append(Check(f"{sample.label}, from the file", call.shapes))
    notes = unverified_notes(compiled.engines)
    return Accuracy(None if notes else True, executor, worst(errors), tuple(checks), tuple(notes))
