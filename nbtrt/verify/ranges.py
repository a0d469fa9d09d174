"""Makes sure that a graph traced at one size holds at every size of the profiles.

The trace records what it assumed. Most assumptions that fail somewhere in a range are harmless,
such as "this axis is not 1", so each is tried at the smallest sizes that break it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from nbtrt.calls import Call
from nbtrt.capture.index_checks import checking_indices
from nbtrt.capture.lines import line_of
from nbtrt.capture.snapshot import reference_mode
from nbtrt.errors import CaptureError, ShapeError, first_line
from nbtrt.graph import Condition, Graph, Op
from nbtrt.runtime.interpreter import Values, run_graph, run_op
from nbtrt.shapes import samples
from nbtrt.shapes.ranges import Point, Profile, Range, corner, counterexample, grid
from nbtrt.shapes.sizes import Size, evaluate, evaluate_over, symbol, symbols_in
from nbtrt.shapes.space import ShapeSpace, resolve
from nbtrt.shapes.spec import AxisSpec, format_spec
from nbtrt.structure import Layout
from nbtrt.verify.compare import compare
from nbtrt.verify.reference import Rejected, Sample, sample_at
from nbtrt.verify.tolerance import Tolerance

_LARGEST_TENSOR = 2**28
_USUAL_STEPS = (2, 3, 4, 7, 8, 14, 16, 32, 64)
_LOOKUPS = ("aten.embedding", "aten.index", "aten.index_select", "aten.gather")


class NarrowerRange(ShapeError):
    """The model allows only `allowed` on the axis."""

    allowed: Range | None = None


@dataclass
class Findings:
    # Ops whose result has another shape at some size, as a bare squeeze() has at 1.
    unstable: dict[Op, str] = field(default_factory=dict)
    witnesses: list[Point] = field(default_factory=list)


@dataclass
class RangeCheck:
    module: nn.Module
    example: Call  # the module works on it
    space: ShapeSpace
    conditions: list[Condition] = field(default_factory=list)
    vary: bool = True  # give samples other values, not only other sizes

    def sample(self, point: Point, label: str = "") -> Sample:
        """Raises a ShapeError that says what the model allows, if it fails at `point`."""
        try:
            return sample_at(self.module, self.example, self.space, point, label, self.vary)
        except Rejected as rejected:
            assert rejected.__cause__ is not None
            raise self._narrower(point, rejected.__cause__) from None

    def _works(self, point: Point) -> bool:
        try:
            sample_at(self.module, self.example, self.space, point, "")
        except Rejected:
            return False
        return True

    def _changed_fixed_axis(self, cause: str) -> ShapeError | None:
        """For a spec that fixes an axis at another size than the example's."""
        shapes = self.example.shapes
        for name, axes in self.space.axes.items():
            for index, size in enumerate(axes):
                if isinstance(size, str) or size == shapes[name][index]:
                    continue
                changed = shapes | {name: (*shapes[name][:index], size, *shapes[name][index + 1 :])}
                if not RangeCheck(self.module, self.example, resolve([], changed))._works({}):
                    return ShapeError(
                        f"The model does not run with axis {index} of {name} at {size}: {cause}\n"
                        f"Set it back to {shapes[name][index]}, or change that line.",
                        (name, index),
                    )
        return None

    def _narrower(self, point: Point, error: BaseException) -> ShapeError:
        space = self.space
        cause = f"{line_of(error)} raises {type(error).__name__}: {first_line(error, 200)}"
        if fixed := self._changed_fixed_axis(cause):
            return fixed
        good = {
            axis: size
            for name, axes in space.axes.items()
            for axis, size in zip(axes, self.example.shapes[name], strict=True)
            if isinstance(axis, str)
        }
        moved = [name for name in point if point[name] != good[name]]
        alone = next((n for n in moved if not self._works(good | {n: point[n]})), None)
        broken = [c for c in self.conditions if not evaluate(c.test, point)]
        tangled = next(
            (c for c in broken if c.test.op == "eq" and len(symbols_in(c.test)) > 1), None
        )
        if alone is None or (tangled and _is_plain_equality(tangled.test)):
            sizes = ", ".join(f"{space.describe(name)} at {point[name]}" for name in point)
            shapes = ", ".join(f"{name} {shape}" for name, shape in space.shapes_at(point).items())
            return ShapeError(
                f"The model does not run with {sizes or shapes}: {cause}\n"
                "Give axes that must be equal one name and one range, or narrow the ranges.",
                space.places((moved or list(point))[0])[0] if point else None,
            )
        profile = space.profiles[space.profile_for(point)]
        allowed = self._allowed(alone, profile[alone], good, point[alone])
        place = space.places(alone)[0]
        spec = list(space.specs()[space.profiles.index(profile)][place[0]])
        spec[place[1]] = AxisSpec(
            allowed.min, allowed.opt, allowed.max, spec[place[1]].name, allowed.step
        )
        verb = (
            f"fixes {{}} at {allowed.min}"
            if len(allowed) == 1
            else f"narrows {{}} to {allowed.in_words()}"
        )
        failure = NarrowerRange(
            f"The model {verb.format(space.describe(alone))}, but the range is "
            f"{profile[alone].in_words()}. At {point[alone]}, {cause}\n"
            f"Use --shape {place[0]} {format_spec(tuple(spec))}, or change that line.",
            place,
        )
        failure.allowed = allowed
        return failure

    def _allowed(self, name: str, asked: Range, good: Point, bad: int) -> Range:
        """The sizes of one axis, around a good one, that the model takes."""
        at_bad = good | {name: bad}
        broken = [c.test for c in self.conditions if not evaluate(c.test, at_bad)]
        whole = Range(min(asked.min, good[name]), good[name], max(asked.max, good[name]))
        sizes = grid(symbol(name), {name: whole})[0][name]
        holds = np.ones(len(sizes), dtype=bool)
        for test in broken:
            holds &= evaluate_over(test, good | {name: sizes})
        fine = sizes[holds]
        steps = np.unique(np.diff(fine))
        if broken and len(steps) <= 1 and len(fine):
            span = Range(
                int(fine[0]), int(fine[0]), int(fine[-1]), int(steps[0]) if len(steps) else 1
            )
        else:
            span = _probed(whole, bad, lambda size: self._works(good | {name: size}))
        return replace(span, opt=span.nearest(asked.opt))

    def of_graph(self, graph: Graph, layout: Layout, device: Any, tolerance: Tolerance) -> Findings:
        """Raises CaptureError if the model runs somewhere in the range but the graph differs."""
        findings = Findings()
        suspects = dict(_suspects(graph, self.space))
        tried = [(self.sample(dict(point)), why) for point, why in suspects.items() if why]
        for sample, condition in tried:
            self._compare(graph, layout, sample, condition, findings, device, tolerance)
        for point in (dict(point) for point, why in suspects.items() if not why):
            call = samples.resized(self.example, self.space.shapes_at(point))
            try:
                _, unstable = _run_watching_shapes(graph, call, point, device)
            except (RuntimeError, IndexError, ValueError):
                unstable = {graph.ops[0]: ""}
            if unstable:
                self._compare(graph, layout, self.sample(point), None, findings, device, tolerance)
        return findings

    def _compare(
        self,
        graph: Graph,
        layout: Layout,
        sample: Sample,
        condition: Condition | None,
        findings: Findings,
        device: Any,
        tolerance: Tolerance,
    ) -> None:
        sizes = ", ".join(f"{self.space.describe(name)} at {n}" for name, n in sample.point.items())
        unstable: dict[Op, str] = {}
        try:
            leaves, unstable = _run_watching_shapes(graph, sample.call, sample.point, device)
            differs = compare(
                layout.build(iter(leaves)), sample.expected.result, tolerance
            ).mismatch
        except (RuntimeError, IndexError, ValueError) as error:
            differs = first_line(error)
        if differs:
            site = next((op.site for op in unstable if op.site), None)
            line = condition.line if condition else site and site.line
            raise CaptureError(
                f"with {sizes} the model does something else than in the example"
                + (f", because of {line}" if line else "")
            )
        findings.witnesses.append(sample.point)
        findings.unstable |= {op: f"with {sizes}, {what}" for op, what in unstable.items()}


def _probed(whole: Range, bad: int, works: Callable[[int], bool]) -> Range:
    """With no condition to read the allowed sizes from, try some. `whole.opt` is known to work."""
    good = whole.opt
    if works(good + 1) or works(good - 1):
        edge = _last_working(good, bad, works)
        return Range(whole.min, edge, edge) if bad > edge else Range(edge, edge, whole.max)
    step = next((step for step in _USUAL_STEPS if works(good + step)), None)
    if step is None:
        return Range.fixed(good)
    low, high = whole.min + (good - whole.min) % step, whole.max - (whole.max - good) % step
    return Range(low, good, high, step)


def _last_working(good: int, bad: int, works: Callable[[int], bool]) -> int:
    while abs(good - bad) > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if works(middle) else (good, middle)
    return good


def _is_plain_equality(test: Size) -> bool:
    return test.op == "eq" and all(isinstance(a, Size) and a.op == "symbol" for a in test.args)


def implied_ties(graph: Graph, space: ShapeSpace) -> Iterator[tuple[str, str, Condition]]:
    """Axes that the model needs equal, and that have the same range in every profile."""
    for condition in graph.conditions:
        if isinstance(condition.test, Size) and _is_plain_equality(condition.test):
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
    lookups = [op for op in graph.ops if op not in on_data and op.site and op.site.op in _LOOKUPS]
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
    graph: Graph, call: Call, point: Point, device: Any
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
