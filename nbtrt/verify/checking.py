"""Runs the checks of one conversion, and sums them up as an `Accuracy`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbtrt.errors import ExecutionError
from nbtrt.graph import Graph
from nbtrt.report import Accuracy, Check, OutputError
from nbtrt.shapes.ranges import Point
from nbtrt.shapes.samples import points_to_check
from nbtrt.shapes.space import ShapeSpace
from nbtrt.torch_private import version_of
from nbtrt.verify.allowed import RangeCheck
from nbtrt.verify.compare import Comparison, compare, worst
from nbtrt.verify.ranges import element_counts
from nbtrt.verify.reference import Outcome, Sample, outcome_of
from nbtrt.verify.tolerance import Tolerance

# A check may compute this many elements in all (ResNet-50 on 32 images), in tensors of this size.
_TOTAL_ELEMENTS, _TENSOR_ELEMENTS = 2**30 * 1.25, 2**26
_INPUT_ELEMENTS = 2**23


def affordability(
    space: ShapeSpace, example: Point, graph: Graph | None
) -> Callable[[Point], bool]:
    """Whether a check at a point is cheap enough. Twice the example's cost always is."""

    def cost(point: Point) -> float:
        if graph is None:
            return sum(map(math.prod, space.shapes_at(point).values())) / _INPUT_ELEMENTS
        counts = element_counts(graph, point)
        return max(sum(counts) / _TOTAL_ELEMENTS, max(counts, default=0) / _TENSOR_ELEMENTS)

    limit = max(1.0, 2 * cost(example))
    return lambda point: cost(point) <= limit


@dataclass
class Checklist:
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
    ) -> Checklist:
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


@dataclass
class Tally:
    tolerance: Tolerance
    errors: list[OutputError] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def run(self, model: Callable[..., Any], sample: Sample) -> tuple[Outcome | None, Comparison]:
        try:
            outcome = outcome_of(model, sample.call)
        except ExecutionError as error:
            return None, Comparison((), str(error))
        found = compare(outcome.result, sample.expected.result, self.tolerance)
        ours, theirs = outcome.inputs_after, sample.expected.inputs_after
        written = [name for name in ours if version_of(ours[name]) or version_of(theirs[name])]
        inputs = compare(
            {n: ours[n] for n in written}, {n: theirs[n] for n in written}, self.tolerance
        )
        return outcome, Comparison(found.errors, found.mismatch or inputs.mismatch)

    def add(self, sample: Sample, comparison: Comparison, note: str | None = None) -> None:
        self.errors += comparison.errors
        self.checks.append(Check(sample.label, sample.call.shapes))
        self.notes += [note] if note else []

    def accuracy(self, executor: str, notes: Sequence[str], unverified: Sequence[str]) -> Accuracy:
        return Accuracy(
            None if unverified else True,
            executor,
            worst(self.errors),
            tuple(self.checks),
            tuple(dict.fromkeys((*notes, *self.notes, *unverified))),
        )


def unverified_notes(engines: Sequence[Any]) -> list[str]:
    return [
        f"Engine {number} is unverified: its preview ran in torch. {engine.missing_kernel}"
        for number, engine in enumerate(engines)
        if engine.missing_kernel
    ]
