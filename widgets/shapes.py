"""The shape and profile editor. It reports a bad value beside its field, and never clamps one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import ipywidgets as w

from nbtrt.core.errors import ShapeError
from nbtrt.shapes.space import Place, resolve
from nbtrt.shapes.spec import parse_profiles
from nbtrt.widgets import markup
from nbtrt.widgets.markup import Html, code, div, span
from nbtrt.widgets.panel import Panel, row, set_visible
from nbtrt.widgets.shape_draft import Draft, Entry
from nbtrt.widgets.workbench import Workbench

_WIDTHS = {
    "axis": "150px",
    "kind": "86px",
    "min": "66px",
    "opt": "66px",
    "max": "66px",
    "step": "50px",
    "name": "90px",
}
_SEEN_BINS = 16


def _fixed_width(field: str) -> dict[str, str]:
    return {"width": _WIDTHS[field], "flex": "none"}


class AxisRow:
    """The fields of one axis in the shape editor."""

    def __init__(
        self, panel: Panel, place: Place, on_edit: Callable[[Place, str, Any], None]
    ) -> None:
        self.fields: dict[str, Any] = {
            "ranged": w.Dropdown(
                options=[("fixed", False), ("ranged", True)], layout=_fixed_width("kind")
            )
        }
        self.fields |= {
            name: w.Text(layout=_fixed_width(name))
            for name in ("min", "opt", "max", "step", "name")
        }
        for name, field in self.fields.items():
            field.add_class(f"nbtrt-{name}")
            panel.on_change(field, lambda value, name=name: on_edit(place, name, value))  # type: ignore[misc]
        label = w.HTML(
            markup.join(code(place[0]), span(f"  axis {place[1]}", css="dim")),
            layout=_fixed_width("axis"),
        )
        self.remark = w.HTML(layout={"flex": "1"})
        self.widget = row(label, *self.fields.values(), self.remark)
        self.widget.add_class("nbtrt-axis")

    def load(self, entry: Entry, typed_in: str | None) -> None:
        for name, field in self.fields.items():
            if name != typed_in:  # it may be a keystroke ahead by now
                field.value = getattr(entry, name)
        for name in ("min", "max", "step"):
            self.fields[name].layout.visibility = "visible" if entry.ranged else "hidden"

    def say(self, fault: str | None, otherwise: Html) -> None:
        self.remark.value = div(f"✗ {fault}", css="bad") if fault else otherwise
        (self.widget.add_class if fault else self.widget.remove_class)("nbtrt-faulty")


class ShapeEditor:
    """The dashboard's tab of ranges and profiles."""

    def __init__(self, panel: Panel, bench: Workbench, on_edit: Callable[[], None]) -> None:
        self._panel, self._bench, self._on_edit = panel, bench, on_edit
        self._draft, self._number = Draft(bench.space, bench.example), 0
        self.faults: dict[tuple[int, Place | None], str] = {}
        self.rows = {place: AxisRow(panel, place, self._edit) for place in self._draft.profiles[0]}
        self.profile = w.Dropdown(layout={"width": "130px"})
        panel.on_change(self.profile, self._select)
        self.add = panel.button(
            "Add", lambda: self._add(None), tooltip="A profile at the example's shapes"
        )
        self.copy = panel.button(
            "Copy", lambda: self._add(self._number), tooltip="Copy this profile"
        )
        self.remove = panel.button("Remove", self._remove, tooltip="Remove this profile")
        self.propose = panel.button("Use the sizes seen", self._propose)
        set_visible(self.propose, bool(bench.seen))
        self._elsewhere = w.HTML()
        header = row(*(w.HTML(markup.heading(name), layout=_fixed_width(name)) for name in _WIDTHS))
        controls = row(self.profile, self.add, self.copy, self.remove, self.propose)
        self.widget = w.VBox(
            [controls, header, *(r.widget for r in self.rows.values()), self._elsewhere]
        )

    def load(self) -> None:
        self._draft, self.faults = Draft(self._bench.space, self._bench.example), {}
        self._select(min(self._number, len(self._draft.profiles) - 1))

    def _select(self, number: int, typed_in: tuple[Place, str] | None = None) -> None:
        self._number = number
        count = len(self._draft.profiles)
        with self._panel.updating():
            if len(self.profile.options) != count:
                self.profile.options = [
                    (f"Profile {n} of {count}" if count > 1 else "Profile 0", n)
                    for n in range(count)
                ]
            self.profile.value = number
            for place, entry in self._draft.profiles[number].items():
                self.rows[place].load(
                    entry, typed_in[1] if typed_in and typed_in[0] == place else None
                )
        self._show_faults()

    def _show_faults(self) -> None:
        for place, axis_row in self.rows.items():
            axis_row.say(self.faults.get((self._number, place)), self._seen(place))
        self._elsewhere.value = markup.join(
            markup.note(f"Profile {number}: {fault}", "error")
            for (number, place), fault in self.faults.items()
            if number != self._number or place is None
        )

    def _edit(self, place: Place, field: str, value: Any) -> None:
        self._draft.edit(self._number, place, field, value)
        self._changed(self._number, (place, field))

    def _add(self, copy_of: int | None) -> None:
        self._draft.add(copy_of)
        self._changed(len(self._draft.profiles) - 1)

    def _remove(self) -> None:
        self._draft.remove(self._number)
        self._changed(max(self._number - 1, 0))

    def _propose(self) -> None:
        proposed = resolve(parse_profiles(self._bench.seen), self._bench.example)
        self._draft = Draft(proposed, self._bench.example)
        self._changed(0)

    def _changed(self, number: int, typed_in: tuple[Place, str] | None = None) -> None:
        self.faults = dict(self._draft.faults())  # type: ignore[arg-type]
        self._select(number, typed_in)
        if not self.faults and not self._is_stale(typed_in):
            try:
                self._bench.module.check_shapes(self._draft.shapes())
                self._bench.edit("shapes", self._draft.shapes())
            except ShapeError as error:
                self.faults = {(number, error.axis): str(error)}
                self._show_faults()
        self._on_edit()

    def _is_stale(self, typed_in: tuple[Place, str] | None) -> bool:
        """Whether a later keystroke is waiting, so that checking this one would be a waste."""
        if typed_in is None:
            return False
        place, field = typed_in
        return self.rows[place].fields[field].value != getattr(
            self._draft.profiles[self._number][place], field
        )

    def _seen(self, place: Place) -> Html:
        sizes = self._bench.seen.sizes(*place) if self._bench.seen else Counter()
        if not sizes or self._draft.faults():
            return Html("")
        spans = [
            (int(e.min), int(e.max)) if e.ranged else (int(e.opt),) * 2
            for p in self._draft.profiles
            for e in [p[place]]
        ]
        outside = {size for size in sizes if not any(low <= size <= high for low, high in spans)}
        low, high = min(*sizes, *(s[0] for s in spans)), max(*sizes, *(s[1] for s in spans))
        if low == high:
            return Html("")
        width = (high - low) // _SEEN_BINS + 1
        bins = [
            [size for size in sizes if start <= size < start + width]
            for start in range(low, high + 1, width)
        ]
        bars = [
            (
                sum(sizes[s] for s in inside),
                "torch" if outside.intersection(inside) else "native",
                ", ".join(map(str, sorted(inside))),
            )
            for inside in bins
        ]
        missed = sum(sizes[size] for size in outside)
        verdict = (
            markup.status("torch", f"{missed} of {sizes.total()} outside")
            if missed
            else markup.status("native", "all fit")
        )
        return markup.join(
            markup.histogram(bars),
            span(f"  seen {min(sizes)} to {max(sizes)}  ", css="dim"),
            verdict,
        )
