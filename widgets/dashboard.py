"""The dashboard: a headline over the views, and one Rebuild for the edits made in any of them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import ipywidgets as w

from nbtrt.core.errors import ShapeError
from nbtrt.core.formatting import byte_size, percent
from nbtrt.core.report import Report, precision_text
from nbtrt.core.report_rows import OpRow, by_op
from nbtrt.widgets import markup, report_html
from nbtrt.widgets.accuracy import AccuracyView, divergence_text
from nbtrt.widgets.coverage import CoverageView, TickList, module_names
from nbtrt.widgets.latency import LatencyView
from nbtrt.widgets.markup import Html, code, div, heading
from nbtrt.widgets.panel import Panel, row
from nbtrt.widgets.progress import ProgressBar
from nbtrt.widgets.shapes import ShapeEditor
from nbtrt.widgets.workbench import Workbench

VIEWS = ("Coverage", "Shapes", "Latency", "Accuracy")


class Dashboard(Panel):
    """The four tabs around one converted module, and its Rebuild button."""

    def __init__(self, bench: Workbench, first_view: str = "Coverage") -> None:
        super().__init__()
        self.bench, self._progress = bench, ProgressBar()
        self.ticks = {
            option: TickList(self, title, functools.partial(self._edit, option))
            for option, title in (
                ("torch_ops", "Keep ops in torch"),
                ("torch_modules", "Keep modules in torch"),
            )
        }
        self.coverage = CoverageView(self, self._offer_ticks)
        self.shapes = ShapeEditor(self, bench, self._show_edits)
        self.latency = LatencyView(self, bench)
        self.accuracy = AccuracyView(self, bench, self._show_edits)
        ticks = row(*(t.widget for t in self.ticks.values()), justify_content="space-between")
        pages = [
            w.VBox([self.coverage.widget, ticks]),
            self.shapes.widget,
            self.latency.widget,
            self.accuracy.widget,
        ]
        self.tabs = w.Tab(pages)
        for index, title in enumerate(VIEWS):
            self.tabs.set_title(index, title)
        self.tabs.selected_index = VIEWS.index(first_view)
        self._headline, self._history, self.line = w.HTML(), w.HTML(), w.HTML(layout={"flex": "1"})
        self.rebuild = self.button("Rebuild", self._rebuild, button_style="primary")
        footer = row(self.line, self.rebuild, align_items="flex-end")
        self.compose(
            self._headline, self.tabs, footer, self._progress.widget, self.message, self._history
        )
        self._load()

    def _load(self) -> None:
        self._headline.value = report_html.headline(self.bench.report, self.bench.name)
        self.coverage.load(self.bench.report)
        for view in (self.shapes, self.latency, self.accuracy):
            view.load()
        self._history.value = _history(self.bench.history)
        self._show_edits()

    def _offer_ticks(self, rows: Sequence[OpRow]) -> None:
        in_engines = [r for r in rows if r.status != "torch"]
        names = {
            "torch_ops": [sites[0].op for sites in by_op(in_engines)],
            "torch_modules": module_names(in_engines),
        }
        for option, ticks in self.ticks.items():
            ticks.load(names[option], self.bench.chosen(option))

    def _edit(self, option: str, value: Any) -> None:
        self.bench.edit(option, value)
        self._show_edits()

    def _line(self) -> Html:
        title = (
            "Not built yet: after Rebuild, this line reproduces it"
            if self.bench.edits
            else "To reproduce this, start the cell with"
        )
        return markup.join(heading(title), div(code(self.bench.magic_line()), css="line"))

    def _show_edits(self) -> None:
        self.line.value = self._line()
        self.rebuild.disabled = bool(self.shapes.faults)
        self.rebuild.tooltip = (
            "Correct the shapes first" if self.shapes.faults else f"Replace {self.bench.name}"
        )

    def _rebuild(self) -> None:
        if self.shapes.faults:  # the click may have been queued behind the edit
            raise ShapeError(next(iter(self.shapes.faults.values())))
        self.message.value, self.rebuild.disabled = "", True
        try:
            with self._progress.running() as bar:
                self.bench.rebuild(bar.stage)
        finally:
            self.rebuild.disabled = False
        self._load()
        self.message.value = markup.note(f"{self.bench.name} now holds the new build.", "done")
        self.refresh_output()

    def text(self) -> str:
        bench = self.bench
        extras = [
            bench.timings and repr(bench.timings),
            bench.layer_errors and divergence_text(bench.layer_errors),
        ]
        parts = [f"{bench.name} = {bench.report!r}", *extras, f"To reproduce: {bench.magic_line()}"]
        return "\n\n".join(str(part) for part in parts if part)

    def html(self) -> str:
        bench = self.bench
        more = markup.join(
            Html(self.accuracy.along.value),
            [heading("Latency"), Html(self.latency.result.value)] if bench.timings else None,
            self._line(),
            Html(self._history.value),
        )
        return report_html.report_html(bench.report, bench.name, more)


def _history(reports: Sequence[Report]) -> Html:
    if len(reports) < 2:
        return Html("")
    header = (
        "Build",
        "Shapes",
        "Precision",
        "Coverage",
        "Engines",
        "Size",
        "Largest error",
        "Took",
    )
    rows = [
        (
            "current" if report is reports[-1] else number,
            code(
                " | ".join(
                    " ".join(f"{name} {spec}" for name, spec in p.items()) for p in report.shapes
                )
            ),
            precision_text(report),
            percent(report.coverage),
            report.engine_count,
            byte_size(report.plan_bytes),
            f"{report.accuracy.max_abs:.1e}" if report.accuracy.checks else "unverified",
            f"{report.seconds:.1f} s",
        )
        for number, report in enumerate(reports, 1)
    ]
    return markup.join(heading("Builds"), markup.table(header, rows))
