"""The coverage explorer. Its tables are HTML, so its widgets do not grow with the graph."""

from __future__ import annotations

import html
from collections.abc import Callable, Sequence

import ipywidgets as w

from nbtrt.core.report import Report
from nbtrt.core.report_rows import STATUSES, OpRow
from nbtrt.widgets import markup, report_html
from nbtrt.widgets.panel import Panel, row

_PAGE = 6


class CoverageView:
    """The dashboard's tab of ops, modules and segments."""

    def __init__(
        self, panel: Panel, on_filter: Callable[[Sequence[OpRow]], None] = lambda rows: None
    ) -> None:
        self._on_filter = on_filter
        self._overview, self.table = w.HTML(), w.HTML()
        self.search = w.Text(
            placeholder="Search ops, modules, lines and reasons", layout={"flex": "1"}
        )
        self.status = w.Dropdown(
            options=[("Every status", ""), *((s, s) for s in STATUSES)], layout={"width": "130px"}
        )
        self.grouping = w.ToggleButtons(
            options=["By op", "By module"], style={"button_width": "90px"}
        )
        for control in (self.search, self.status, self.grouping):
            panel.on_change(control, lambda _: self._filter())
        controls = row(self.search, self.status, self.grouping, margin="10px 0 2px")
        self.widget = w.VBox([self._overview, controls, self.table])

    def load(self, report: Report) -> None:
        self._report = report
        self._overview.value = report_html.overview(report)
        self._filter()

    def _filter(self) -> None:
        words = self.search.value.lower().split()

        def matches(r: OpRow) -> bool:
            text = f"{r.op} {r.module} {r.source} {r.code} {r.reason} {r.detail}".lower()
            return self.status.value in ("", r.status) and all(word in text for word in words)

        report = self._report
        rows = list(filter(matches, report.ops))
        by_op = self.grouping.value == "By op"
        self.table.value = (
            report_html.op_table(rows, report)
            if by_op
            else report_html.module_tree(rows, report.model)
        )
        self._on_filter(rows)


class TickList:
    """One page of checkboxes over any number of names."""

    def __init__(
        self, panel: Panel, title: str, on_tick: Callable[[tuple[str, ...]], None]
    ) -> None:
        self._panel, self._title, self._on_tick = panel, title, on_tick
        self._names: list[str] = []
        self._ticked: tuple[str, ...] = ()
        self._start = 0
        self._heading = w.HTML(layout={"flex": "1"})
        self.boxes = [
            w.Checkbox(indent=False, layout={"width": "auto", "height": "22px"})
            for _ in range(_PAGE)
        ]
        for index, box in enumerate(self.boxes):
            panel.on_change(box, lambda on, index=index: self._tick(index, on))  # type: ignore[misc]
        self._back, self._next = (
            panel.button(label, lambda step=step: self._turn(step), tooltip=tip)  # type: ignore[misc]
            for label, step, tip in (("◂", -_PAGE, "Previous page"), ("▸", _PAGE, "Next page"))
        )
        grid = w.GridBox(self.boxes, layout={"grid_template_columns": "50% 50%"})
        self.widget = w.VBox(
            [row(self._heading, self._back, self._next), grid], layout={"width": "48%"}
        )

    def load(self, names: Sequence[str], ticked: tuple[str, ...]) -> None:
        self._names, self._ticked, self._start = list(dict.fromkeys([*ticked, *names])), ticked, 0
        self._turn(0)

    def _turn(self, step: int) -> None:
        self._start += step
        page = self._names[self._start : self._start + _PAGE]
        with self._panel.updating():
            for index, box in enumerate(self.boxes):
                name = page[index] if index < len(page) else None
                label = "(top)" if name == "" else name or ""
                # ipywidgets 7 reads a description as HTML, and 8 as text.
                box.description = (
                    label if box.has_trait("description_allow_html") else html.escape(label)
                )
                box.value, box.layout.visibility = (
                    name in self._ticked,
                    "hidden" if name is None else "visible",
                )
        shown = (
            f"{self._start + 1}–{self._start + len(page)} of {len(self._names):,}"
            if page
            else "none"
        )
        self._heading.value = markup.heading(f"{self._title} ({shown})")
        self._back.disabled, self._next.disabled = (
            not self._start,
            self._start + _PAGE >= len(self._names),
        )

    def _tick(self, index: int, on: bool) -> None:
        name = self._names[self._start + index]
        self._ticked = (*(n for n in self._ticked if n != name), *[name] * on)
        self._on_tick(self._ticked)


def module_names(rows: Sequence[OpRow]) -> list[str]:
    """Every module that holds one of the ops, the outer ones first."""
    paths = [path.split(".") for path in dict.fromkeys(r.module for r in rows) if path]
    names = dict.fromkeys(
        ".".join(path[:depth]) for path in paths for depth in range(1, len(path) + 1)
    )
    return sorted(names, key=lambda name: name.count("."))


class CoverageExplorer(Panel):
    """The coverage of a report alone, with no module behind it to rebuild."""

    def __init__(self, report: Report) -> None:
        super().__init__()
        self._report, self.coverage = report, CoverageView(self)
        self.coverage.load(report)
        top = markup.join(report_html.headline(report, None), report_html.parts_and_misses(report))
        self.compose(w.HTML(top), self.coverage.widget, self.message)

    def text(self) -> str:
        return repr(self._report)

    def html(self) -> str:
        return report_html.report_html(self._report)
