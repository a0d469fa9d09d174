"""Says why some shapes fit no profile, and which spec would take them."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from nbtrt.core.formatting import format_shapes
from nbtrt.shapes.ranges import Range
from nbtrt.shapes.sizes import Size, evaluate
from nbtrt.shapes.space import Place, Shapes, ShapeSpace
from nbtrt.shapes.spec import AxisSpec, format_spec


def explain_mismatch(
    space: ShapeSpace, shapes: Shapes, ints: Collection[str] = ()
) -> tuple[str, str]:
    """Return two messages: why the space does not take these shapes, and what to do about it.

    `ints` are the inputs that the caller passes as Python ints, which their first axis carries.
    """
    return (
        _wrong_rank(space, shapes)
        or _unequal(space, shapes, ints)
        or _wrong_sum(space, shapes, ints)
        or _out_of_range(space, shapes, ints)
    )


def shape_flags(profiles: Sequence[Mapping[str, str]]) -> str:
    """Format profiles as the `--shape` and `--profile` flags that would give them."""
    return " --profile ".join(
        " ".join(f"--shape {shlex.quote(owner)} {spec}" for owner, spec in profile.items())
        for profile in profiles
    )


def _size_text(
    shapes: Shapes, name: str, axis: int, ints: Collection[str], word: str = "Axis"
) -> str:
    return f"{'' if name in ints else f'{word} {axis} of '}{name} is {shapes[name][axis]}"


def _wrong_rank(space: ShapeSpace, shapes: Shapes) -> tuple[str, str] | None:
    for name, axes in space.axes.items():
        if len(shapes[name]) != len(axes):
            allowed = " or ".join(profile[name] for profile in space.as_text())
            spec = ",".join(map(str, shapes[name])) or "scalar"
            return (
                f"{name} has {len(shapes[name])} axes, shape {shapes[name]}, but the module was "
                f"converted for {len(axes)}: {allowed}.",
                f"Reshape it, or convert again with such an example and --shape {name} {spec}.",
            )
    return None


def _unequal(space: ShapeSpace, shapes: Shapes, ints: Collection[str]) -> tuple[str, str] | None:
    for symbol in space.profiles[0]:
        (name, axis), *others = space.places(symbol)
        for other, its_axis in others:
            if shapes[other][its_axis] != shapes[name][axis]:
                return (
                    f"{_size_text(shapes, name, axis, ints)} and "
                    f"{_size_text(shapes, other, its_axis, ints, 'axis')}, but both are named "
                    f"{symbol} and must be equal.",
                    "If the model lets them differ, convert again with two names in --shape.",
                )
    return None


def _wrong_sum(space: ShapeSpace, shapes: Shapes, ints: Collection[str]) -> tuple[str, str] | None:
    point = {name: shapes[o][i] for name in space.profiles[0] for o, i in space.places(name)}
    for name, axes in space.axes.items():
        for index, axis in enumerate(axes):
            if isinstance(axis, Size) and evaluate(axis, point) != shapes[name][index]:
                return (
                    f"{_size_text(shapes, name, index, ints)}, but must be {axis}, "
                    f"which is {evaluate(axis, point)} here.",
                    "If the model lets it differ, convert again with a range for it in --shape.",
                )
    return None


def _out_of_range(space: ShapeSpace, shapes: Shapes, ints: Collection[str]) -> tuple[str, str]:
    def span(number: int, place: Place) -> Range:
        axis = space.axes[place[0]][place[1]]
        if isinstance(axis, Size):
            return Range.fixed(shapes[place[0]][place[1]])
        return space.profiles[number][axis] if isinstance(axis, str) else Range.fixed(axis)

    def outside(number: int) -> list[Place]:
        places = ((name, axis) for name, shape in shapes.items() for axis in range(len(shape)))
        return [p for p in places if shapes[p[0]][p[1]] not in span(number, p)]

    numbers = range(len(space.profiles))
    nearest = min(numbers, key=lambda number: len(outside(number)))
    if not outside(nearest):
        return (
            f"At {format_shapes(shapes)} the model takes a path that was not traced.",
            "Convert again with narrower ranges around that size.",
        )
    name, axis = outside(nearest)[0]
    allowed = " or ".join(dict.fromkeys(span(n, (name, axis)).in_words() for n in numbers))
    widened = space.as_text()
    widened[nearest] = {
        owner: format_spec(
            tuple(
                _widened(entry, span(nearest, (owner, index)), shapes[owner][index])
                for index, entry in enumerate(spec)
            )
        )
        for owner, spec in space.specs()[nearest].items()
    }
    in_python = widened if len(widened) > 1 else widened[0]
    own = span(nearest, (name, axis))
    several = " No one profile takes all of this call's sizes." if len(numbers) > 1 else ""
    shape = "" if name in ints else f" (shape {shapes[name]})"
    return (
        f"{_size_text(shapes, name, axis, ints)}{shape}, but its spec allows {allowed}.{several}",
        f"Pad the input to such a size. Its whole spec is {space.as_text()[nearest][name]}."
        if (shapes[name][axis] - own.min) % own.step
        else f"To allow it, convert with {shape_flags(widened)} (in Python, shapes={in_python}).",
    )


def _widened(entry: AxisSpec, span: Range, size: int) -> AxisSpec:
    if entry.terms:
        return entry
    step = 1 if (size - span.min) % span.step else span.step
    return replace(entry, min=min(span.min, size), max=max(span.max, size), step=step)
