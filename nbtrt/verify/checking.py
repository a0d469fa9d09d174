"""Runs the checks of one conversion, and sums them up as an `Accuracy`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from nbtrt.backend import flavours
from nbtrt.backend.engine import Engine
from nbtrt.backend.preflight import Target
from nbtrt.core.calls import Call
from nbtrt.core.errors import ExecutionError
from nbtrt.core.report_rows import Accuracy, Check, OutputError
from nbtrt.core.tolerance import Tolerance
from nbtrt.core.torch_private import version_of
from nbtrt.ir.graph import Graph
from nbtrt.shapes.ranges import Point, corner
from nbtrt.shapes.samples import points_to_check
from nbtrt.shapes.space import ShapeSpace
from nbtrt.verify.allowed import RangeCheck
from nbtrt.verify.compare import Comparison, compare, worst
from nbtrt.verify.ranges import element_counts
from nbtrt.verify.reference import Outcome, Sample, outcome_of
from nbtrt.verify.rounding import RoundingJudge

# The most elements that one check may compute: in all (ResNet-50 on 32 images), and in one tensor.
_TOTAL_ELEMENTS, _TENSOR_ELEMENTS = 2**30 * 1.25, 2**26
_INPUT_ELEMENTS = 2**23
# The share of those limits for samples on which every node is measured. Without a graph, an input
# may be token ids, each of which becomes thousands of elements.
_SMALL_SHARE, _SMALL_INPUT_SHARE = 2**-5, 2**-12


def affordability(
    space: ShapeSpace, example: Point, graph: Graph | None, share: float = 1.0
) -> Callable[[Point], bool]:
    """Whether a check at a point is within `share` of the limits, or twice the example's cost."""

    def cost(point: Point) -> float:
        if graph is None:
            return sum(map(math.prod, space.shapes_at(point).values())) / _INPUT_ELEMENTS
        counts = [*element_counts(graph, point), *_score_counts(graph, point)]
        return max(sum(counts) / _TOTAL_ELEMENTS, max(counts, default=0) / _TENSOR_ELEMENTS)

    limit = max(share, 2 * cost(example))
    return lambda point: cost(point) <= limit


def _score_counts(graph: Graph, point: Point) -> Iterator[int]:
    """Attention is one op, but the preview holds its scores: one for each query and key."""
    for op in graph.ops:
        is_attention = op.is_built_in and "attention" in str(op.target) and op.argument("key")
        if is_attention and graph.symbols_of(op) <= point.keys():
            query, key = (
                graph.types[op.argument(n).name].shape_at(point) for n in ("query", "key")
            )
            yield math.prod(query[:-1]) * key[-2]


@dataclass
class VerificationInputs:
    """The samples to check. Each is made when first needed, and kept for another round."""

    ranges: RangeCheck
    ready: list[Sample]
    pending: list[tuple[str, Point]]
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        ranges: RangeCheck,
        examples: Sequence[Sample],
        graph: Graph | None,
        witnesses: Sequence[Point] = (),
    ) -> VerificationInputs:
        start = examples[0].point
        points, notes = points_to_check(ranges.space, affordability(ranges.space, start, graph))
        pending = [("other values", start)]
        for label, point in (*points, *(("an edge case", point) for point in witnesses)):
            if all(point != planned for _, planned in pending):
                pending.append((label, point))
        return cls(ranges, list(examples), pending, notes)

    def __iter__(self) -> Iterator[Sample]:
        yield from list(self.ready)
        while self.pending:
            label, point = self.pending.pop(0)
            self.ready.append(self.ranges.sample(point, label))
            yield self.ready[-1]

    def on(self, target: Target) -> Iterator[Sample]:
        """With the checks that this target needs besides: its first calls run other kernels."""
        yield from self
        profiles = self.ranges.space.profiles
        if target.gpu and flavours.specialises_kernels(target.flavour) and profiles[0]:
            for point in (corner(profile, "opt") for profile in profiles):
                sample = next((s for s in self.ready if s.point == point), None)
                sample = sample or self.ranges.sample(point)
                yield replace(sample, label="opt, on specialised kernels", is_specialised=True)

    def small_calls(self, graph: Graph | None) -> Iterator[tuple[Call, Point]]:
        """The calls of those samples whose cost does not grow with the range."""
        share = _SMALL_SHARE if graph else _SMALL_INPUT_SHARE
        is_small = affordability(self.ranges.space, self.ready[0].point, graph, share)
        for label, point in [entry for entry in self.pending if is_small(entry[1])]:
            self.pending.remove((label, point))
            self.ready.append(self.ranges.sample(point, label))
        yield from ((s.call, s.point) for s in self.ready if not s.is_derived or is_small(s.point))


@dataclass
class AccuracyAccumulator:
    """Compares results with the original's, and sums the checks up as an `Accuracy`."""

    tolerance: Tolerance
    judge: RoundingJudge | None = None
    errors: list[OutputError] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def run(self, model: Callable[..., Any], sample: Sample) -> tuple[Outcome | None, Comparison]:
        try:
            outcome = outcome_of(model, sample.call)
        except ExecutionError as error:
            return None, Comparison((), str(error))
        found = self.compare(outcome.result, sample, sample.expected.result)
        ours, theirs = outcome.inputs_after, sample.expected.inputs_after
        written = [name for name in ours if version_of(ours[name]) or version_of(theirs[name])]
        inputs = compare(
            {n: ours[n] for n in written}, {n: theirs[n] for n in written}, self.tolerance
        )
        return outcome, replace(found, mismatch=found.mismatch or inputs.mismatch)

    def compare(self, result: Any, sample: Sample, expected: Any) -> Comparison:
        found = compare(result, expected, self.tolerance)
        note = found.mismatch and self.judge and self.judge.accepts(result, sample, expected)
        return Comparison(found.errors, None, note) if note else found

    def add(self, sample: Sample, comparison: Comparison, note: str | None = None) -> None:
        self.errors += comparison.errors
        self.checks.append(Check(sample.label, sample.call.shapes))
        self.notes += filter(None, (comparison.note, note))

    def accuracy(self, executor: str, notes: Sequence[str], unverified: Sequence[str]) -> Accuracy:
        return Accuracy(
            None if unverified else True,
            executor,
            worst(self.errors),
            tuple(self.checks),
            tuple(dict.fromkeys((*notes, *self.notes, *unverified))),
        )


def unverified_notes(engines: Sequence[Engine]) -> list[str]:
    return [
        f"Engine {number} is unverified: its preview ran in torch. {engine.missing_kernel}"
        for number, engine in enumerate(engines)
        if engine.missing_kernel
    ]
