"""Makes sure that a graph traced at one size holds at the other sizes on its path.

torch's shape rules add guards of their own, such as "this axis is not 1". The ops stay the same
where one fails, and most such guards are harmless, so each is tried at sizes that break it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from nbtrt.core.calls import Call
from nbtrt.core.compare import compare
from nbtrt.core.errors import ShapeError, TraceMismatchError, first_line
from nbtrt.core.structure import TreeSpec
from nbtrt.core.tolerance import Tolerance
from nbtrt.ir.blocks import is_marker
from nbtrt.ir.graph import Condition, Graph, Op, Value
from nbtrt.ir.interpreter import Values, run_graph, run_op
from nbtrt.sandbox.running import reference_mode
from nbtrt.sandbox.screening import Refused, Screening
from nbtrt.shapes import regions, samples
from nbtrt.shapes.ranges import Point, Profile, corner, counterexample
from nbtrt.shapes.sizes import Expression, Size, evaluate, symbols_in
from nbtrt.shapes.space import ShapeSpace
from nbtrt.verify import budget
from nbtrt.verify.allowed import RangeCheck, is_plain_equality
from nbtrt.verify.reference import Sample

_LOOKUPS = ("aten.embedding", "aten.index", "aten.index_select", "aten.gather")
_GRAPH_FAILS = (RuntimeError, IndexError, ValueError)


@dataclass
class EdgeCases:
    """What the runs at suspect sizes showed."""

    # Ops whose result has another shape at a size of 1, as a bare squeeze() has.
    unstable: dict[Op, str] = field(default_factory=dict)
    witnesses: list[Point] = field(default_factory=list)


class Diverges(Exception):
    """The graph does not hold where this condition fails."""

    def __init__(self, condition: Condition) -> None:
        self.condition = condition


@dataclass
class GraphCheck:
    """Runs a graph in torch beside the original."""

    check: RangeCheck
    graph: Graph
    layout: TreeSpec
    device: torch.device
    tolerance: Tolerance

    def edge_cases(self, region: Expression) -> EdgeCases:
        """Run the graph beside the original at the suspect sizes within `region`.

        Raises Diverges if they differ where a condition of the trace fails, and TraceMismatchError
        if they differ elsewhere.
        """
        edges, suspects = EdgeCases(), dict(self._suspects(region))
        points = [(dict(point), why) for point, why in suspects.items()]
        # Every size that the model may refuse comes first, so that the advice covers them all.
        tried = [(s, why) for p, why in points if why for s in self.check.sample_if_possible(p)]
        for sample, condition in tried:
            self._compare(sample, condition, edges)
        for point in (point for point, why in points if not why and not self._is_stable_at(point)):
            for sample in self.check.sample_if_possible(point):
                self._compare(sample, None, edges)
        return edges

    def agrees(self, sample: Sample, its_own: Graph) -> bool:
        """Return whether the graph holds on a sample from another path, traced as `its_own`."""
        # There, the graph's ops get values that the original never gave them.
        differs, unstable = self._difference(sample, is_safe=False)
        if differs or unstable or self.graph.updates.keys() != its_own.updates.keys():
            return False
        if not its_own.updates:
            return True
        ours, theirs = (
            self._run(replace(g, outputs=[Value(g.updates[n]) for n in its_own.updates]), sample)[0]
            for g in (self.graph, its_own)
        )
        return compare(ours, theirs, self.tolerance).mismatch is None

    def _is_stable_at(self, point: Point) -> bool:
        call = samples.resized(self.check.example, self.check.space.shapes_at(point))
        try:
            with Screening().active():
                return not _run_watching_shapes(self.graph, call, point, self.device)[1]
        except (*_GRAPH_FAILS, Refused):
            return False

    def _run(self, graph: Graph, sample: Sample) -> tuple[list[Any], dict[Op, str]]:
        return _run_watching_shapes(graph, sample.call, sample.point, self.device)

    def _difference(self, sample: Sample, is_safe: bool) -> tuple[str | None, dict[Op, str]]:
        try:
            with contextlib.nullcontext() if is_safe else Screening().active():
                leaves, unstable = self._run(self.graph, sample)
        except (*_GRAPH_FAILS, Refused) as error:
            return first_line(error), {}
        result = self.layout.build(iter(leaves))
        return compare(result, sample.expected.result, self.tolerance).mismatch, unstable

    def _compare(self, sample: Sample, blamed: Condition | None, edges: EdgeCases) -> None:
        differs, unstable = self._difference(sample, is_safe=not sample.is_derived)
        sizes = self.check.space.describe_point(sample.point)
        # Python may have read the shape that changed, so only a size of 1 is left at one trial.
        if differs or (unstable and min(sample.point.values()) > 1):
            broken = (c for c in self.graph.conditions if not evaluate(c.test, sample.point))
            if condition := blamed or next(broken, None):
                raise Diverges(condition)
        if differs:
            origin = next((op.origin for op in unstable if op.origin), None)
            raise TraceMismatchError(
                f"with {sizes} the model does something else than in the example"
                + (f", because of {origin.line}" if origin else "")
            )
        edges.witnesses.append(sample.point)
        edges.unstable |= {op: f"with {sizes}, {what}" for op, what in unstable.items()}

    def _suspects(self, region: Expression) -> Iterator[tuple[Any, Condition | None]]:
        """Yield points worth a run, each with the condition that it breaks, if that is known."""
        graph, space = self.graph, self.check.space
        is_affordable = budget.affordability(
            space, self.check.start, graph, self.device, budget.UTMOST_SHARE
        )
        for profile in space.profiles if space.profiles[0] else ():
            low = regions.nearest_where(region, profile, corner(profile, "min"))
            if not (evaluate(region, low) and is_affordable(low)):
                continue
            overruns = _overrun_tables(graph, profile, is_affordable)
            for point in (*[low] * (min(low.values()) <= 1), *overruns):
                yield from [(tuple(point.items()), None)] if evaluate(region, point) else []
            for condition in {c.test: c for c in reversed(graph.conditions)}.values():
                holds = regions.any_of([condition.test, regions.negated(region)])
                for part in (regions.above_one(profile), profile):
                    if (found := counterexample(holds, part)) is None:
                        continue
                    if is_affordable(low | found):
                        yield tuple((low | found).items()), condition
                    # Otherwise it is a kernel's choice between 32- and 64-bit indices.
                    elif "214748364" not in str(condition.test):
                        raise too_large_to_try(condition, low | found, space)


def too_large_to_try(condition: Condition, point: Point, space: ShapeSpace) -> ShapeError:
    """Return the error for a condition that fails only at sizes too large to run."""
    name = max(symbols_in(condition.test), key=point.__getitem__)
    return ShapeError(
        f"{condition.line} depends on {condition.test}, which stops holding with "
        f"{space.describe(name)} at {point[name]}. That size is too large to try here, so the "
        "engine could be wrong there. Lower that axis's max.",
        space.places(name)[0],
    )


def implied_ties(graph: Graph, space: ShapeSpace) -> Iterator[tuple[str, str, Condition]]:
    """Yield pairs of axes that the trace took to be equal, each with that condition.

    Only axes with the same range in every profile count.
    """
    for condition in graph.conditions:
        if isinstance(condition.test, Size) and is_plain_equality(condition.test):
            first, second = (str(arg) for arg in condition.test.args)
            if first != second and all(p[first] == p[second] for p in space.profiles):
                yield first, second, condition


def _overrun_tables(
    graph: Graph, profile: Profile, is_affordable: Callable[[Point], bool]
) -> Iterator[Point]:
    """Yield points at which positions run past the end of a lookup table.

    No guard says so, and TensorRT reads zeros there.
    """
    inputs = set(graph.inputs)
    on_data = set(
        graph.downstream(op for op in graph.ops if inputs & {*op.inputs} or is_marker(op))
    )
    lookups = [
        op for op in graph.ops if op not in on_data and op.origin and op.origin.op in _LOOKUPS
    ]
    ops = graph.upstream(lookups)
    for name in profile if ops else ():
        point = corner(profile, "min") | {name: profile[name].max}
        while not is_affordable(point) and point[name] > profile[name].min:
            point[name] = profile[name].nearest(point[name] // 2 - profile[name].step)
        values = dict(graph.constants)
        try:
            for op in ops:
                run_op(op, values, dict(point), None)
        except (RuntimeError, IndexError):
            yield point


def _run_watching_shapes(
    graph: Graph, call: Call, point: Point, device: torch.device
) -> tuple[list[Any], dict[Op, str]]:
    for name, tensor in call.tensors.items():
        if graph.types[name].shape_at(point) != tuple(tensor.shape):
            raise ValueError(f"the trace fixed the shape of {name}")
    unstable: dict[Op, str] = {}

    def watch(op: Op, values: Values, sizes: dict[str, Any]) -> None:
        for name in op.results:
            traced, real = graph.types[name].shape_at(sizes), tuple(values[name].shape)
            if traced != real:
                unstable[op] = f"its result has shape {real} in place of {traced}"

    with reference_mode():
        return run_graph(graph, list(call.tensors.values()), point, device, watch), unstable
