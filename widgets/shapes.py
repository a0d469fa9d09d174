"""The shape and profile editor. It reports a bad value beside its field, and never clamps one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import ipywidgets as w

from nbtrt.converted import result_of
from nbtrt.core.errors import ShapeError
from nbtrt.core.formatting import percent
from nbtrt.core.limits import MAX_PROFILES
from nbtrt.runtime.compiled import Compiled
from nbtrt.shapes.proposals import completed
from nbtrt.shapes.recording import Recording
from nbtrt.shapes.space import Place, ShapeSpace, resolve
from nbtrt.shapes.spec import parse_profiles
from nbtrt.shapes.traffic import fit_of
from nbtrt.widgets import markup
from nbtrt.widgets.browser import Event, Ranges
from nbtrt.widgets.markup import Html, code, div, heading
from nbtrt.widgets.panel import Panel, row, set_visible
from nbtrt.widgets.shape_draft import AxisRow, Draft
from nbtrt.widgets.workbench import Workbench


def _ranges_table(compiled: Compiled) -> Html:
    rows = (
        (str(site), name, code(spec))
        for site, dispatch in compiled.sites.items()
        for name, spec in dispatch.variants[0].guard.space.as_text()[0].items()
    )
    return markup.table(("Graph", "Input", "Shape"), rows)


class ShapeEditor:
    """The dashboard's tab of ranges and profiles."""

    def __init__(self, panel: Panel, bench: Workbench, on_edit: Callable[[], None]) -> None:
        self._bench, self._on_edit, self._number, self._serial = bench, on_edit, 0, 0
        self.faults: dict[tuple[int, Place | None], str] = {}
        self.ranges = Ranges(panel, self._on_event)
        self.add = panel.button(
            "Add", lambda: self._add(None), tooltip="A profile at the example's shapes"
        )
        self.copy = panel.button(
            "Copy", lambda: self._add(self._number), tooltip="Copy this profile"
        )
        self.remove = panel.button("Remove", self._remove, tooltip="Remove this profile")
        self.suggest = panel.button(
            "Suggest", self._suggest, tooltip="Profiles near the real calls"
        )
        self.count = w.Dropdown(
            options=[
                (f"{n} profile{'s' * (n > 1)}", n) for n in range(1, min(MAX_PROFILES, 8) + 1)
            ],
            value=4,
            layout={"width": "110px"},
        )
        self.headroom = w.Dropdown(
            options=[(f"{n}% headroom" if n else "no headroom", n / 100) for n in (0, 25, 50, 100)],
            layout={"width": "140px"},
        )
        self._suggesting = row(self.count, self.headroom, self.suggest)
        profile_buttons = row(self.add, self.copy, self.remove)
        set_visible(profile_buttons, not bench.shapes.is_by_axis)  # parts learn their own profiles
        controls = row(
            profile_buttons,
            self._suggesting,
            justify_content="space-between",
            flex_flow="row wrap",
        )
        self.built = w.HTML()  # in place of the editor, where nothing can be edited
        editor = w.VBox([controls, self.ranges])
        set_visible(editor, not bench.is_read_only)
        set_visible(self.built, bench.is_read_only)
        self.widget = w.VBox([editor, self.built])

    def load(self) -> None:
        """Show the current build's profiles over any recorded calls, and drop the draft's edits."""
        bench = self._bench
        if bench.is_read_only:
            self.built.value = _ranges_table(result_of(bench.converted).compiled)
        self._seen = Recording(0)
        if bench.seen and (alike := bench.seen.like(bench.shapes.example)):
            self._seen.calls = [{**bench.shapes.example, **call} for call in completed(alike.calls)]  # type: ignore[dict-item]
        self._traffic = Counter(tuple(call.items()) for call in self._seen.calls)
        set_visible(self._suggesting, bool(self._seen))
        self._draft, self.faults = self._draft_of(bench.shapes.space), {}
        self._number = min(self._number, len(self._draft.profiles) - 1)
        self._show()

    def _draft_of(self, space: ShapeSpace) -> Draft:
        return Draft(space, self._bench.shapes.example, self._bench.shapes.is_by_axis)

    def edit(self, label: str, **values: Any) -> None:
        """Set fields of the axis that has this label, in the profile on show."""
        axis = next(axis for axis in self._draft.axes() if axis.label == label)
        self._edit(axis, values)

    def _on_event(self, event: Event) -> None:
        self._serial, self._number = (
            event["serial"],
            min(event["profile"], len(self._draft.profiles) - 1),
        )
        if "row" not in event:
            self._show()
            return
        # With a later edit waiting, checking this one would be a waste.
        is_last = self.ranges.latest is event or "row" not in self.ranges.latest
        self._edit(self._draft.axes()[event["row"]], event["values"], is_last)

    def _edit(self, axis: AxisRow, values: Mapping[str, Any], check: bool = True) -> None:
        self._draft.edit(self._number, axis, values)
        self._changed(self._number, check)

    def _add(self, copy_of: int | None) -> None:
        self._draft.add(copy_of)
        self._changed(len(self._draft.profiles) - 1)

    def _remove(self) -> None:
        self._draft.remove(self._number)
        self._changed(max(self._number - 1, 0))

    def _suggest(self) -> None:
        """Replace the draft by profiles that fit the recorded calls.

        They are in the steps that the calls show, if the model refuses the sizes between.
        """
        for steps in (False, True):
            profiles = self._seen.profiles(
                self.count.value, steps=steps, headroom=self.headroom.value, close_gaps=True
            )
            space = resolve(parse_profiles(profiles), self._bench.shapes.example)
            self._draft = self._draft_of(space)
            self._changed(0)
            if not self.faults:
                return

    def _changed(self, number: int, check: bool = True) -> None:
        self._number, self.faults = number, self._draft.faults()
        self._show()
        if check and not self.faults:
            try:
                self._bench.edit_shapes(self._draft.shapes())
            except ShapeError as error:
                self.faults = {(number, error.axis): str(error).partition("\nUse --shape")[0]}
                self._show()
        self._on_edit()

    def _show(self) -> None:
        axes, profiles = self._draft.axes(), self._draft.profiles
        rows = {place: number for number, axis in enumerate(axes) for place in axis.places}
        self.ranges.state = {
            "serial": self._serial,
            "selected": self._number,
            "axes": [self._described(axis) for axis in axes],
            "profiles": [[asdict(profile[a.places[0]]) for a in axes] for profile in profiles],
            "counts": list(self._traffic.values()),
            "faults": [
                {"profile": number, "row": rows.get(place) if place else None, "text": text}
                for (number, place), text in self.faults.items()
            ],
        }

    def _described(self, axis: AxisRow) -> dict[str, Any]:
        (owner, index), built = axis.places[0], self._bench.shapes.space.axes
        is_ranged = {name: [not isinstance(size, int) for size in built[name]] for name in built}
        is_invited = bool(axis.name) and not any(map(any, is_ranged.values()))
        sizes = [dict(call)[owner][index] for call in self._traffic]
        varies = len(set(sizes)) > 1
        places = () if self._bench.shapes.is_by_axis else axis.places
        return {
            "label": axis.label,
            "where": ", ".join(f"{owner}:{index}" for owner, index in places),
            "isSum": self._draft.profiles[0][owner, index].is_sum,
            "isMain": self._bench.shapes.is_by_axis
            or varies
            or is_ranged[owner][index]
            or is_invited,
            "seen": sizes if varies else next(iter(sizes), None),
        }

    def html(self) -> Html:
        """Render the built profiles with their shares of the real calls; nothing without calls."""
        if not self._seen:
            return Html("")
        space = self._bench.shapes.space
        draft = self._draft_of(space)
        axes = [
            a
            for a in draft.axes()
            if not isinstance(space.axes[a.places[0][0]][a.places[0][1]], int)
        ]
        fit = fit_of(space, self._seen.calls)
        rows = (
            (
                number,
                *(code(str(profile[a.places[0]]).rpartition("=")[2]) for a in axes),
                percent(share),
            )
            for number, (profile, share) in enumerate(zip(draft.profiles, fit.shares, strict=True))
        )
        table = markup.table(("Profile", *(axis.label for axis in axes), "Calls"), rows)
        return markup.join(heading("Shapes"), div(f"{fit}."), table)
