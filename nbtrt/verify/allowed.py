"""Runs the model at other sizes, and if it fails, works out which sizes it allows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import nn

from nbtrt.core.calls import Call
from nbtrt.core.errors import ShapeError
from nbtrt.ir.graph import Condition
from nbtrt.sandbox.isolation import Outcome
from nbtrt.sandbox.screening import Refused, TooLarge
from nbtrt.shapes.mismatch import shape_flags
from nbtrt.shapes.ranges import Point, Range, counterexample, grid
from nbtrt.shapes.sizes import Size, evaluate, evaluate_over, substitute, symbol, symbols_in
from nbtrt.shapes.space import ShapeSpace, resolve
from nbtrt.verify.reference import Rejected, Sample, derive, run_original

_USUAL_STEPS = (2, 3, 4, 7, 8, 14, 16, 32, 64)


class NarrowerRange(ShapeError):
    """The model allows a narrower range on an axis than was asked for; `allowed` holds it."""

    allowed: Range | None = None


class Unchecked(Exception):
    """No input of these sizes could be run, which says nothing against the model or the range."""


class OverBudget(Unchecked):
    """An input of these sizes would need too much memory to run. A smaller size may do."""


@dataclass
class RangeCheck:
    """Runs the original at sizes in the ranges, and explains any at which it fails."""

    module: nn.Module
    example: Call  # the module works on it
    space: ShapeSpace
    device: torch.device  # the module's main one
    conditions: list[Condition] = field(default_factory=list)
    vary: bool = True  # give samples other values, not only other sizes
    real: Sequence[Call] = ()  # further calls of the user's
    most_elements: float = math.inf  # in one tensor
    reads_values: bool = False  # the graph of those conditions has sizes that depend on data
    notes: list[str] = field(default_factory=list)  # on the sizes that went unchecked

    @property
    def start(self) -> Point:
        """The example's sizes, as a point."""
        return {
            axis: size
            for name, axes in self.space.axes.items()
            for axis, size in zip(axes, self.example.shapes[name], strict=True)
            if isinstance(axis, str)
        }

    def sample(self, point: Point, label: str = "") -> Sample:
        """Return an input of these sizes, with the original's result on it.

        A real call is preferred to a derived one. Raises Unchecked if none can be run; or, if the
        sizes are at fault, a ShapeError with those that the model allows.
        """
        shapes = self.space.shapes_at(point)
        for call in self.real if shapes != self.example.shapes else ():
            if call.shapes == shapes:
                call = call.placed_like(self.example)
                return Sample(label, call, point, run_original(self.module, call))
        try:
            call, outcome = self._derive(point)
        except Refused as refused:
            raise (OverBudget if isinstance(refused, TooLarge) else Unchecked)(
                *refused.args
            ) from None
        except Rejected as rejected:
            if self._is_due_to_sizes(rejected, point):
                raise self._narrower(point, str(rejected)) from None
            raise Unchecked(f"on the inputs that nbtrt derived, {rejected}") from None
        return Sample(label, call, point, outcome, is_derived=True)

    def sample_if_possible(self, point: Point, label: str = "") -> Iterator[Sample]:
        """Yield the sample at that point, or else add a note that it went unchecked."""
        try:
            yield self.sample(point, label)
        except Unchecked as unchecked:
            self.note_unchecked(point, unchecked)

    def note_unchecked(self, point: Point, why: Unchecked) -> None:
        """Add a note for the report that this point could not be checked, and why."""
        sizes = self.space.describe_point(point) if point != self.start else "other values"
        cure = (
            ""
            if isinstance(why, OverBudget)
            else " To check that, add a real call to the cell, or pass one in calibration=."
        )
        self.notes.append(f"Unchecked with {sizes}: {why}.{cure}")

    def _derive(self, point: Point) -> tuple[Call, Outcome]:
        shapes = self.space.shapes_at(point)

        def distance(call: Call) -> float:
            pairs = (zip(call.shapes[name], shape, strict=True) for name, shape in shapes.items())
            return sum(abs(math.log((a + 1) / (b + 1))) for pair in pairs for a, b in pair)

        nearest = min((self.example, *self.real), key=distance).placed_like(self.example)
        return derive(self.module, nearest, shapes, self.vary, self.most_elements)

    def _is_due_to_sizes(self, rejected: Rejected, point: Point) -> bool:
        if self.reads_values:
            return rejected.is_due_to_sizes
        broken = (c.line for c in self.conditions if not evaluate(c.test, self.start | point))
        return rejected.is_due_to_sizes or rejected.line in broken

    def works(self, point: Point) -> bool:
        """Run the model at that point, and return False only if it fails because of the sizes."""
        try:
            self._derive(point)
        except Refused:
            return True
        except Rejected as rejected:
            return not self._is_due_to_sizes(rejected, point)
        return True

    def _changed_fixed_axis(self, cause: str) -> ShapeError | None:
        """Return an error if the model fails on an axis fixed at a size unlike the example's."""
        shapes = self.example.shapes
        for name, axes in self.space.axes.items():
            for index, size in enumerate(axes):
                if not isinstance(size, int) or size == shapes[name][index]:
                    continue
                changed = shapes | {name: (*shapes[name][:index], size, *shapes[name][index + 1 :])}
                check = RangeCheck(self.module, self.example, resolve([], changed), self.device)
                if not check.works({}):
                    return ShapeError(
                        f"The model does not run with axis {index} of {name} at {size}: {cause}\n"
                        f"Set it back to {shapes[name][index]}, or change that line.",
                        (name, index),
                    )
        return None

    def _narrower(self, point: Point, cause: str) -> ShapeError:
        space, good = self.space, self.start
        if fixed := self._changed_fixed_axis(cause):
            return fixed
        moved = [name for name in point if point[name] != good[name]]
        alone = next((n for n in moved if not self.works(good | {n: point[n]})), None)
        broken = [
            c.test
            for c in self.conditions
            if isinstance(c.test, Size) and not evaluate(c.test, point)
        ]
        tangled = next((t for t in broken if t.op == "eq" and len(symbols_in(t)) > 1), None)
        if alone is None or (tangled and is_plain_equality(tangled)):
            sizes = space.describe_point(point)
            shapes = ", ".join(f"{name} {shape}" for name, shape in space.shapes_at(point).items())
            return ShapeError(
                f"The model does not run with {sizes or shapes}: {cause}\n"
                "Give axes that must be equal one name and one range, or narrow the ranges.",
                space.places((moved or list(point))[0])[0] if point else None,
            )
        profile = space.profiles[space.profile_for(point)]
        fitting = {
            name: self._allowed(name, span, good, point[name] if name == alone else None)
            for name, span in profile.items()
        }
        allowed, place = fitting[alone], space.places(alone)[0]
        profiles = tuple(fitting if other is profile else other for other in space.profiles)
        flags = shape_flags(ShapeSpace(space.axes, profiles).as_text())
        verb = (
            f"fixes {{}} at {allowed.min}"
            if len(allowed) == 1
            else f"narrows {{}} to {allowed.in_words()}"
        )
        failure = NarrowerRange(
            f"The model {verb.format(space.describe(alone))}, but the range is "
            f"{profile[alone].in_words()}. At {point[alone]}, {cause}\n"
            f"{self._tie_to_try(alone, allowed)}Use {flags}, or change that line.",
            place,
        )
        failure.allowed = allowed
        return failure

    def _tie_to_try(self, name: str, allowed: Range) -> str:
        """Name an input with no range that may be what holds this axis at one size."""
        fixed = (n for n, axes in self.space.axes.items() if all(type(a) is int for a in axes))
        twins = [n for n in fixed if len(allowed) == 1 and allowed.min in self.space.axes[n]]
        if not twins:
            return ""
        return f"{twins[0]} has that size too, and no range: try giving it one.\n"

    def _allowed(self, name: str, asked: Range, good: Point, bad: int | None) -> Range:
        """Return the range of one axis, around a good size, that the model takes."""

        def works(size: int) -> bool:
            return self.works(good | {name: size})

        others = {other: size for other, size in good.items() if other != name}
        tests = [substitute(c.test, others) for c in self.conditions if name in symbols_in(c.test)]
        span = Range(min(asked.min, good[name]), good[name], max(asked.max, good[name]))
        span = asked if good[name] in asked else span
        # Again until none fails: sizes that the first pooling allows may be too small for the next.
        for _ in range(len(tests) + 1):
            found = (counterexample(test, {name: span}) for test in tests)
            suspects = sorted({point[name] for point in found if point})
            bad = next((size for size in suspects if not works(size)), None) if bad is None else bad
            if bad is None:
                break
            broken = [test for test in tests if not evaluate(test, {name: bad})]
            span = _where_all_hold(broken, name, span) or _probed(
                replace(span, opt=good[name]), bad, works
            )
            bad = None
        return replace(span, opt=span.nearest(asked.opt))


def _where_all_hold(tests: list[Size], name: str, span: Range) -> Range | None:
    """Return the part of `span` where every test holds; None unless it is evenly spaced.

    It is None too if there are no tests, or no size passes.
    """
    sizes = grid(symbol(name), {name: span})[0][name]
    for test in tests:
        sizes = sizes[evaluate_over(test, {name: sizes})]
    steps = np.unique(np.diff(sizes)).tolist()
    if not tests or len(steps) > 1 or not len(sizes):
        return None
    return Range(int(sizes[0]), int(sizes[0]), int(sizes[-1]), *steps)


def _probed(whole: Range, bad: int, works: Callable[[int], bool]) -> Range:
    """Find the allowed range by trying sizes, where no condition tells it.

    `whole.opt` is known to work.
    """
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


def is_plain_equality(test: Size) -> bool:
    """Return whether the test says that two symbols are equal, as in `a == b`."""
    return test.op == "eq" and all(isinstance(a, Size) and a.op == "symbol" for a in test.args)
