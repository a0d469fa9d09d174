"""Makes sure that a graph traced at one size holds at every size of the profiles.

The trace records what it assumed. Most assumptions that fail somewhere in a range are harmless,
such as "this axis is not 1", so each is tried at the smallest sizes that break it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from nbtrt.capture.index_checks import checking_indices
from nbtrt.capture.snapshot import reference_mode
from nbtrt.core.calls import Call
from nbtrt.core.errors import ShapeError, TraceMismatchError, first_line
from nbtrt.core.structure import TreeSpec
from nbtrt.core.tolerance import Tolerance
from nbtrt.ir.graph import Condition, Graph, Op
from nbtrt.ir.interpreter import Values, run_graph, run_op
from nbtrt.shapes import samples
from nbtrt.shapes.ranges import Point, Profile, corner, counterexample
from nbtrt.shapes.sizes import Size, symbols_in
from nbtrt.shapes.space import ShapeSpace
from nbtrt.verify.allowed import RangeCheck, is_plain_equality
from nbtrt.verify.compare import compare
from nbtrt.verify.reference import Sample

_LARGEST_TENSOR = 2**28
_LOOKUPS = ("aten.embedding", "aten.index", "aten.index_select", "aten.gather")


@dataclass
class EdgeCases:
    """What the runs at suspect sizes showed."""

    # Ops whose result has another shape at some size, as a bare squeeze() has at 1.
    unstable: dict[Op, str] = field(default_factory=dict)
    witnesses: list[Point] = field(default_factory=list)


def check_graph(
    check: RangeCheck, graph: Graph, layout: TreeSpec, device: torch.device, tolerance: Tolerance
) -> EdgeCases:
    """Raises TraceMismatchError if the model runs somewhere in the range but the graph differs."""
    edges = EdgeCases()
    suspects = dict(_suspects(graph, check.space))
    tried = [(check.sample(dict(point)), why) for point, why in suspects.items() if why]
    for sample, condition in tried:
        _compare(check, graph, layout, sample, condition, edges, device, tolerance)
    for point in (dict(point) for point, why in suspects.items() if not why):
        call = samples.resized(check.example, check.space.shapes_at(point))
        try:
            _, unstable = _run_watching_shapes(graph, call, point, device)
        except (RuntimeError, IndexError, ValueError):
            unstable = {graph.ops[0]: ""}
        if unstable:
            _compare(check, graph, layout, check.sample(point), None, edges, device, tolerance)
    return edges


def _compare(
    check: RangeCheck,
    graph: Graph,
    layout: TreeSpec,
    sample: Sample,
    condition: Condition | None,
    edges: EdgeCases,
    device: torch.device,
    tolerance: Tolerance,
) -> None:
    sizes = ", ".join(f"{check.space.describe(name)} at {n}" for name, n in sample.point.items())
    unstable: dict[Op, str] = {}
    try:
        leaves, unstable = _run_watching_shapes(graph, sample.call, sample.point, device)
        differs = compare(layout.build(iter(leaves)), sample.expected.result, tolerance).mismatch
    except (RuntimeError, IndexError, ValueError) as error:
        differs = first_line(error)
    if differs:
        origin = next((op.origin for op in unstable if op.origin), None)
        line = condition.line if condition else origin and origin.line
        raise TraceMismatchError(
            f"with {sizes} the model does something else than in the example"
            + (f", because of {line}" if line else "")
        )
    edges.witnesses.append(sample.point)
    edges.unstable |= {op: f"with {sizes}, {what}" for op, what in unstable.items()}


def implied_ties(graph: Graph, space: ShapeSpace) -> Iterator[tuple[str, str, Condition]]:
    """Axes that the model needs equal, and that have the same range in every profile."""
    for condition in graph.conditions:
        if isinstance(condition.test, Size) and is_plain_equality(condition.test):
            first, second = (str(arg) for arg in condition.test.args)
            if first != second and all(p[first] == p[second] for p in space.profiles):
                yield first, second, condition


def _suspects(graph: Graph, space: ShapeSpace) -> Iterator[tuple[Any, Condition | None]]:
    """Points worth a run, each with the assumption that it breaks, if it is known to break one."""
    for profile in space.profiles if space.profiles[0] else ():
        low = corner(profile, "min")
        if min(low.values()) <= 1:
            yield tuple(low.items()), None
        yield from ((tuple(p.items()), None) for p in _overrun_tables(graph, profile))
        # A size of 1 broadcasts, and so may pass where every other size fails.
        above_one = {n: replace(s, min=s.nearest(max(s.min, 2))) for n, s in profile.items()}
        for condition in reversed(graph.conditions):
            for region in (above_one, profile):
                found = counterexample(condition.test, region)
                if found is not None and _is_worth_running(graph, condition, low | found, space):
                    yield tuple((low | found).items()), condition


def _is_worth_running(graph: Graph, condition: Condition, point: Point, space: ShapeSpace) -> bool:
    if largest_tensor(graph, point) <= _LARGEST_TENSOR:
        return True
    if "214748364" in str(condition.test):  # a kernel's choice between 32- and 64-bit indices
        return False
    name = min(symbols_in(condition.test))
    raise ShapeError(
        f"{condition.line} depends on {condition.test}, which stops holding with "
        f"{space.describe(name)} at {point[name]}: too large to try. Lower that axis's max.",
        space.places(name)[0],
    )


def element_counts(graph: Graph, point: Point) -> list[int]:
    sizes = point | corner(graph.data_ranges, "max")
    names = (*graph.inputs, *(name for op in graph.ops for name in op.results))
    kinds = [graph.types[name] for name in names]
    counts = {
        k: k.numel_at(sizes)
        for k in set(kinds)
        if set().union(*map(symbols_in, k.shape)) <= sizes.keys()
    }
    return [counts.get(kind, 0) for kind in kinds]


def largest_tensor(graph: Graph, point: Point) -> int:
    return max(element_counts(graph, point), default=0)


def _overrun_tables(graph: Graph, profile: Profile) -> Iterator[Point]:
    """Points at which positions run past a table. No guard says so, and TensorRT reads zeros."""
    on_data = set(graph.downstream(op for op in graph.ops if set(op.inputs) & set(graph.inputs)))
    lookups = [
        op for op in graph.ops if op not in on_data and op.origin and op.origin.op in _LOOKUPS
    ]
    ops = graph.upstream(lookups)
    for name in profile if ops else ():
        point = corner(profile, "min") | {name: profile[name].max}
        while largest_tensor(graph, point) > _LARGEST_TENSOR and point[name] > profile[name].min:
            point[name] = profile[name].nearest(point[name] // 2 - profile[name].step)
        values = {
            key: graph.constants[key].cpu()
            for op in ops
            for key in op.inputs
            if key in graph.constants
        }
        try:
            for op in ops:
                run_op(op, values, dict(point), torch.device("cpu"))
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

    with reference_mode(), checking_indices():
        return run_graph(graph, list(call.tensors.values()), point, device, watch), unstable
