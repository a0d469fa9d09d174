"""Profiles as the shape editor holds them: text that may not be valid yet."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nbtrt.core import limits
from nbtrt.core.errors import ShapeError
from nbtrt.shapes.space import Place, ShapeSpace
from nbtrt.shapes.spec import parse_spec


@dataclass(frozen=True)
class Entry:
    """One axis. A fixed one has the size `opt`."""

    ranged: bool
    min: str
    opt: str
    max: str
    step: str = "1"
    name: str = ""

    @classmethod
    def fixed(cls, size: int, name: str = "") -> Entry:
        return cls(False, str(size), str(size), str(size), name=name)

    @property
    def is_sum(self) -> bool:
        """Its name is then the sum, such as `past+seq`, and it has no sizes of its own."""
        return "+" in self.name or "-" in self.name

    def __str__(self) -> str:
        low, opt, high, step, name = (
            x.strip() for x in (self.min, self.opt, self.max, self.step, self.name)
        )
        if self.is_sum:
            return name
        sizes = f"{low}:{opt}:{high}" + (f"/{step}" if step != "1" else "") if self.ranged else opt
        return f"{name}={sizes}" if name else sizes

    def fault(self) -> str | None:
        fields = ("min", "opt", "max", "step") if self.ranged else ("opt",)
        for field in () if self.is_sum else fields:
            text = getattr(self, field).strip()
            if not (text.isascii() and text.isdigit()):
                return f"{field if self.ranged else 'The size'} must be a whole number."
        if self.name.strip() and not (self.is_sum or self.name.strip().isidentifier()):
            return "A name is one word, such as batch, or a sum, such as past+seq."
        try:
            parse_spec([str(self)], "it")
        except ShapeError as error:
            return str(error).replace("Axis 0 of it", "This axis")
        return None


class Draft:
    """Shapes as they are being edited, which may not be valid yet."""

    def __init__(self, space: ShapeSpace, example: Mapping[str, Sequence[int]]) -> None:
        self._example = example
        self.inputs = list(space.axes)
        self.profiles: list[dict[Place, Entry]] = [
            {
                (owner, index): Entry(False, "", "", "", name=str(a))
                if a.terms
                else Entry(
                    a.min != a.max, str(a.min), str(a.opt), str(a.max), str(a.step), a.name or ""
                )
                for owner, spec in specs.items()
                for index, a in enumerate(spec)
            }
            for specs in space.specs()
        ]

    def edit(self, number: int, place: Place, field: str, value: Any) -> None:
        """Tied axes move together, and an axis that takes another's name takes its range."""
        profile = self.profiles[number]
        if field == "name":
            for each in self.profiles:
                clones = (e for p, e in each.items() if p != place and value and e.name == value)
                each[place] = next(clones, replace(each[place], name=value))
            return
        name, edited = profile[place].name, replace(profile[place], **{field: value})
        for other, entry in profile.items():
            if other == place or (name and entry.name == name):
                profile[other] = edited

    def add(self, copy_of: int | None = None) -> None:
        """A copy of a profile, or one that is fixed at the example's shapes."""
        if len(self.profiles) >= limits.MAX_PROFILES:
            raise ShapeError(f"The limit is {limits.MAX_PROFILES} profiles. Remove or widen one.")
        fixed = {
            (owner, index): Entry.fixed(self._example[owner][index], entry.name)
            for (owner, index), entry in self.profiles[0].items()
        }
        self.profiles.append(fixed if copy_of is None else dict(self.profiles[copy_of]))

    def remove(self, number: int) -> None:
        if len(self.profiles) == 1:
            raise ShapeError("A module needs one profile. Edit this one, or add another first.")
        del self.profiles[number]

    def faults(self) -> dict[tuple[int, Place], str]:
        return {
            (number, place): fault
            for number, profile in enumerate(self.profiles)
            for place, entry in profile.items()
            if (fault := entry.fault())
        }

    def shapes(self) -> list[dict[str, str]]:
        """As `convert` takes them."""
        return [
            {
                owner: ",".join(str(e) for place, e in profile.items() if place[0] == owner)
                or "scalar"
                for owner in self.inputs
            }
            for profile in self.profiles
        ]
