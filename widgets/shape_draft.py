"""Profiles as the shape editor holds them: text that may not be valid yet."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from nbtrt.core import limits
from nbtrt.core.errors import ShapeError
from nbtrt.shapes.learning import learn
from nbtrt.shapes.space import Place, ShapeSpace
from nbtrt.shapes.spec import parse_spec

SIZES = ("min", "opt", "max", "step")


@dataclass(frozen=True)
class Entry:
    """The fields of one axis in one profile, as text."""

    min: str
    opt: str
    max: str
    step: str = "1"
    name: str = ""

    @property
    def is_fixed(self) -> bool:
        """Whether min, opt and max are the same."""
        return self.min == self.opt == self.max

    @property
    def is_sum(self) -> bool:
        """Whether the axis is a sum of others.

        Its name is then the sum, such as `past+seq`, and it has no sizes of its own.
        """
        return "+" in self.name or "-" in self.name

    def __str__(self) -> str:
        if self.is_sum:
            return self.name
        steps = f"/{self.step}" if self.step != "1" else ""
        sizes = self.opt if self.is_fixed else f"{self.min}:{self.opt}:{self.max}{steps}"
        return f"{self.name}={sizes}" if self.name else sizes

    def fault(self) -> str | None:
        """Return what is wrong with the fields, or None if they make a valid spec."""
        for field in () if self.is_sum else SIZES:
            text = getattr(self, field)
            if not (text.isascii() and text.isdigit()):
                return f"{field} must be a whole number."
        if self.name and not (self.is_sum or self.name.isidentifier()):
            return "A name is one word, such as batch, or a sum, such as past+seq."
        try:
            parse_spec([str(self)], "it")
        except ShapeError as error:
            return str(error).replace("Axis 0 of it", "This axis")
        return None


@dataclass(frozen=True)
class AxisRow:
    """The axes of the inputs that move together, and so share a row of the editor."""

    name: str  # given, or else the usual word for such an axis; may be empty
    places: tuple[Place, ...]

    @property
    def label(self) -> str:
        """The row's name, or else its first input and axis, as in `x:0`."""
        return self.name or "{}:{}".format(*self.places[0])


class Draft:
    """Shapes as they are being edited, which may not be valid yet."""

    def __init__(
        self, space: ShapeSpace, example: Mapping[str, Sequence[int]], is_by_axis: bool
    ) -> None:
        self._example = example
        self.profiles: list[dict[Place, Entry]] = [
            {
                (owner, index): Entry("", "", "", name=str(a))
                if a.terms
                else Entry(str(a.min), str(a.opt), str(a.max), str(a.step), a.name or "")
                for owner, spec in specs.items()
                for index, a in enumerate(spec)
            }
            for specs in space.specs()
        ]
        if is_by_axis:  # each input stands for the axis of its name
            self._usual = {(name, 0): name for name in example}
        else:
            usual = learn([example], in_full=True).items()
            self._usual = {
                (o, i): a.name for o, spec in usual for i, a in enumerate(spec) if a.name
            }

    def axes(self) -> list[AxisRow]:
        """Group the inputs' axes into the editor's rows.

        Axes with no name go by the usual one, as long as they are equal in every profile.
        """
        taken = {entry.name for entry in self.profiles[0].values()}
        firsts: dict[str, Place] = {}
        groups: dict[str | Place, list[Place]] = {}
        for place, entry in self.profiles[0].items():
            usual = (
                "" if entry.name or self._usual.get(place) in taken else self._usual.get(place, "")
            )
            first = firsts.setdefault(usual, place)
            is_alike = all(profile[place] == profile[first] for profile in self.profiles)
            groups.setdefault(entry.name or (is_alike and usual) or place, []).append(place)
        return [
            AxisRow(k if isinstance(k, str) else "", tuple(places)) for k, places in groups.items()
        ]

    def edit(self, number: int, axis: AxisRow, values: Mapping[str, str]) -> None:
        """Set a row's sizes in one profile, and its name in all.

        An axis that takes another's name takes its ranges.
        """
        sizes = {field: str(values[field]).strip() for field in SIZES if field in values}
        own = self.profiles[0][axis.places[0]].name
        name = str(values.get("name", own or axis.name * (len(axis.places) > 1))).strip()
        for index, profile in enumerate(self.profiles):
            others = (
                e for p, e in profile.items() if p not in axis.places and name == e.name != ""
            )
            entry = next(others, replace(profile[axis.places[0]], name=name))
            profile |= dict.fromkeys(
                axis.places, replace(entry, **sizes) if index == number else entry
            )

    def add(self, copy_of: int | None = None) -> None:
        """Add a copy of a profile, or else one that is fixed at the example's shapes."""
        if len(self.profiles) >= limits.MAX_PROFILES:
            raise ShapeError(f"The limit is {limits.MAX_PROFILES} profiles. Remove or widen one.")
        fixed = {
            (owner, index): Entry(size, size, size, name=entry.name)
            for (owner, index), entry in self.profiles[0].items()
            for size in [str(self._example[owner][index])]
        }
        self.profiles.append(fixed if copy_of is None else dict(self.profiles[copy_of]))

    def remove(self, number: int) -> None:
        """Remove a profile, or raise if it is the only one."""
        if len(self.profiles) == 1:
            raise ShapeError("A module needs one profile. Edit this one, or add another first.")
        del self.profiles[number]

    def faults(self) -> dict[tuple[int, Place | None], str]:
        """Return the message for each invalid entry, by its profile's number and its axis."""
        return {
            (number, axis.places[0]): fault
            for axis in self.axes()
            for number, profile in enumerate(self.profiles)
            if (fault := profile[axis.places[0]].fault())
        }

    def shapes(self) -> list[dict[str, str]]:
        """Return the profiles as `convert` takes them."""
        return [
            {
                owner: ",".join(str(e) for place, e in profile.items() if place[0] == owner)
                or "scalar"
                for owner in self._example
            }
            for profile in self.profiles
        ]
