"""The shapes that a conversion accepts: specs resolved against the example."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nbtrt.core.errors import ShapeError, did_you_mean
from nbtrt.shapes import regions
from nbtrt.shapes.ranges import Point, Range, fits
from nbtrt.shapes.sizes import Expression, evaluate, substitute
from nbtrt.shapes.spec import AxisSpec, Spec, format_spec

Shapes = Mapping[str, Sequence[int]]
Place = tuple[str, int]  # an input and one of its axes


@dataclass(frozen=True)
class ShapeSpace:
    """Each axis is a number or a symbol; axes that must be equal share a symbol.

    A symbol is the name that the user gave, or "input:axis".
    """

    axes: dict[str, tuple[int | str, ...]]
    profiles: tuple[dict[str, Range], ...]
    condition: Expression = True  # on the symbols, for a trace that holds at only some sizes

    def places(self, name: str) -> list[Place]:
        return [
            (owner, index)
            for owner, axes in self.axes.items()
            for index, axis in enumerate(axes)
            if axis == name
        ]

    def describe(self, name: str) -> str:
        owner, index = self.places(name)[0]
        return f"axis {index} of {owner}" + (f" ({name})" if is_named(name) else "")

    def describe_point(self, point: Mapping[str, int]) -> str:
        return ", ".join(f"{self.describe(name)} at {size}" for name, size in point.items())

    def shapes_at(self, point: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
        return {
            owner: tuple(point[axis] if isinstance(axis, str) else axis for axis in axes)
            for owner, axes in self.axes.items()
        }

    def point_of(self, shapes: Shapes) -> Point | None:
        """The symbols' values for these shapes, or None if no profile takes them."""
        point = {
            axis: size
            for owner, axes in self.axes.items()
            for axis, size in zip(axes, shapes[owner], strict=False)
            if isinstance(axis, str)
        }
        if not any(point.keys() == p.keys() and fits(point, p) for p in self.profiles):
            return None
        given = {owner: tuple(shapes[owner]) for owner in self.axes}
        return point if self.shapes_at(point) == given and evaluate(self.condition, point) else None

    def profile_for(self, point: Point) -> int:
        """Of the profiles that take `point`, the one tuned nearest to it."""

        def distance(index: int) -> float:
            spans = self.profiles[index]
            return sum(abs(n - spans[s].opt) / max(n, spans[s].opt, 1) for s, n in point.items())

        return min((i for i, p in enumerate(self.profiles) if fits(point, p)), key=distance)

    def specs(self) -> list[dict[str, Spec]]:
        """Specs that resolve to this space again."""

        def entry(axis: int | str, profile: dict[str, Range]) -> AxisSpec:
            if isinstance(axis, int):
                return AxisSpec(axis, axis, axis)
            span = profile[axis]
            step = span.step if span.min < span.max else 1
            return AxisSpec(span.min, span.opt, span.max, axis if is_named(axis) else None, step)

        return [
            {owner: tuple(entry(a, profile) for a in axes) for owner, axes in self.axes.items()}
            for profile in self.profiles
        ]

    def as_text(self) -> list[dict[str, str]]:
        return [{name: format_spec(spec) for name, spec in p.items()} for p in self.specs()]

    def pinned(self, sizes: Mapping[str, int]) -> ShapeSpace:
        """The space in which those symbols are numbers."""
        return ShapeSpace(
            {
                owner: tuple(sizes.get(a, a) if isinstance(a, str) else a for a in axes)
                for owner, axes in self.axes.items()
            },
            tuple({n: span for n, span in p.items() if n not in sizes} for p in self.profiles),
            substitute(self.condition, sizes),
        )

    def where(self, test: Expression) -> ShapeSpace | None:
        """The part of it in which `test` holds, with ranges to match; None if there is none."""
        condition = regions.all_of([self.condition, test])
        found = (regions.narrowed(condition, profile) for profile in self.profiles)
        profiles = tuple(profile for profile in found if profile is not None)
        return ShapeSpace(self.axes, profiles, condition) if profiles else None

    def nearest(self, point: Point) -> Point:
        """The nearest point of its profile at which the condition holds."""
        if self.condition is True:
            return point
        return regions.nearest_where(self.condition, self.profiles[self.profile_for(point)], point)

    def tied(self, first: str, second: str) -> ShapeSpace:
        """The space in which two symbols are one."""
        name = next((s for s in (first, second) if is_named(s)), None) or re.sub(r"\W", "_", first)
        name = name if name.isidentifier() else f"axis_{name}"
        merged = {first: name, second: name}
        return ShapeSpace(
            {
                owner: tuple(merged.get(a, a) if isinstance(a, str) else a for a in axes)
                for owner, axes in self.axes.items()
            },
            tuple({merged.get(s, s): span for s, span in p.items()} for p in self.profiles),
        )


def is_named(name: str) -> bool:
    return ":" not in name


def resolve(profiles: list[dict[str, Spec]], example: Shapes) -> ShapeSpace:
    """Fill in what the specs leave to the example, and tie axes of one name."""
    complete = [_completed(profile, example) for profile in profiles or [{}]]
    names = _names(complete)
    spans = [_spans(profile, names, example) for profile in complete]
    axes: dict[str, list[int | str]] = {owner: [] for owner in example}
    ranges: list[dict[str, Range]] = [{} for _ in spans]
    for place in spans[0]:
        sizes = {size for profile in spans for size in (profile[place].min, profile[place].max)}
        if len(sizes) == 1:
            axes[place[0]].append(sizes.pop())
            continue
        name = names.get(place, f"{place[0]}:{place[1]}")
        axes[place[0]].append(name)
        for profile, found in zip(spans, ranges, strict=True):
            found[name] = profile[place]
    distinct = tuple(p for index, p in enumerate(ranges) if p not in ranges[:index])
    return ShapeSpace({owner: tuple(found) for owner, found in axes.items()}, distinct)


def _completed(profile: dict[str, Spec], example: Shapes) -> dict[Place, AxisSpec]:
    for owner, spec in profile.items():
        if owner not in example:
            raise ShapeError(
                f"A shape is given for {owner}, but the call has no tensor of that name."
                f"{did_you_mean(owner, example)} Its tensors are: {', '.join(example) or 'none'}."
            )
        if len(spec) != len(example[owner]):
            raise ShapeError(
                f"The shape given for {owner}, {format_spec(spec)}, has {len(spec)} axes, but the "
                f"example {tuple(example[owner])} has {len(example[owner])}. "
                "Give one entry for each axis, axis 0 included."
            )
    return {
        (owner, index): profile[owner][index] if owner in profile else AxisSpec(size, size, size)
        for owner, shape in example.items()
        for index, size in enumerate(shape)
    }


def _names(profiles: list[dict[Place, AxisSpec]]) -> dict[Place, str]:
    names: dict[Place, str] = {}
    for profile in profiles:
        for place, axis in profile.items():
            if axis.name and names.setdefault(place, axis.name) != axis.name:
                raise ShapeError(
                    f"Axis {place[1]} of {place[0]} is named both {names[place]} and {axis.name}. "
                    "Use one name in every profile.",
                    place,
                )
    return names


def _spans(
    profile: dict[Place, AxisSpec], names: dict[Place, str], example: Shapes
) -> dict[Place, Range]:
    spans: dict[Place, Range] = {}
    defined: dict[str, Range] = {}
    for place, axis in profile.items():
        if axis.min is None or axis.max is None:
            continue
        span = Range(axis.min, axis.min, axis.max, axis.step)
        opt = span.nearest(example[place[0]][place[1]]) if axis.opt is None else axis.opt
        span = spans[place] = Range(axis.min, opt, axis.max, axis.step)
        if place in names and defined.setdefault(names[place], span) != span:
            raise ShapeError(
                f"Axes named {names[place]} are equal, but one is {defined[names[place]]} and "
                f"axis {place[1]} of {place[0]} is {span}. Give the range once, then the name "
                "alone.",
                place,
            )
    for place, axis in profile.items():
        if place not in spans and axis.name not in defined:
            raise ShapeError(
                f"Axis {place[1]} of {place[0]} is named {axis.name}, but no axis gives that name "
                f"a range.{did_you_mean(str(axis.name), defined)} Write {axis.name}=1:8:32 once "
                f"(on a magic line, a Python variable is ${axis.name}).",
                place,
            )
    return {place: spans.get(place) or defined[names[place]] for place in profile}


def learn(calls: Sequence[Shapes]) -> dict[str, Spec]:
    """Ranges that span the calls, with opt at the most common size.

    Axes that vary and are equal in every call are tied.
    """
    for owner, shape in calls[0].items():
        if any(len(call[owner]) != len(shape) for call in calls):
            raise ShapeError(
                f"{owner} has another rank from call to call. An engine has one rank for each "
                "input: convert once for each rank."
            )
    histories = {
        (owner, index): tuple(call[owner][index] for call in calls)
        for owner, shape in calls[0].items()
        for index in range(len(shape))
    }
    sharing = Counter(histories.values())
    names: dict[tuple[int, ...], str] = {}

    def entry(place: Place) -> AxisSpec:
        sizes = histories[place]
        name = None
        if min(sizes) < max(sizes) and sharing[sizes] > 1:
            batch = place[1] == 0 and "batch" not in names.values()
            name = names.setdefault(sizes, "batch" if batch else f"size{len(names) + 1}")
        return AxisSpec(min(sizes), Counter(sizes).most_common(1)[0][0], max(sizes), name)

    return {
        owner: tuple(entry((owner, index)) for index in range(len(shape)))
        for owner, shape in calls[0].items()
    }
