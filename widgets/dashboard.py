"""The dashboard: a headline over the views, and one Rebuild for the edits made in any of them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ipywidgets as w

from nbtrt.core.errors import NbtrtError, ShapeError
from nbtrt.core.notices import of_kind
from nbtrt.core.progress import Progress
from nbtrt.tuning.trials import Trial
from nbtrt.widgets import markup, report_html
from nbtrt.widgets.accuracy import AccuracyView, divergence_text
from nbtrt.widgets.builds import BuildsView
from nbtrt.widgets.coverage import CoverageView
from nbtrt.widgets.kernels import KernelsView
from nbtrt.widgets.latency import LatencyView
from nbtrt.widgets.markup import Html, heading
from nbtrt.widgets.panel import Panel, row, set_visible, tabs
from nbtrt.widgets.progress import ProgressBar
from nbtrt.widgets.shapes import ShapeEditor
from nbtrt.widgets.workbench import Workbench

VIEWS = ("Coverage", "Shapes", "Builds", "Latency", "Accuracy", "Kernels")
_READ_ONLY = (
    "To change the precision, the shapes or what runs in torch, pass torch.compile options=."
)


class Dashboard(Panel):
    """The tabs around one converted module or accelerated object, and its Rebuild button."""

    def __init__(self, bench: Workbench, first_view: str = "Coverage") -> None:
        super().__init__()
        self.bench, self._progress, self._first_view = bench, ProgressBar(), first_view
        self.coverage = CoverageView(self, self._edit)
        self.shapes = ShapeEditor(self, bench, self._show_edits)
        self.builds = BuildsView(self, self._adopt)
        self.latency = LatencyView(self, bench, self._show_timings)
        self.accuracy = AccuracyView(self, bench, self._show_edits)
        self.kernels = KernelsView(self, bench.report)
        self._link = w.link((self.kernels.gpu, "value"), (self.latency.gpu, "value"))
        self.tabs = tabs({name: getattr(self, name.lower()).widget for name in VIEWS})
        self.tabs.selected_index = VIEWS.index(first_view)
        self._headline, self.line = w.HTML(), w.HTML(layout={"flex": "1"})
        self.rebuild = self.button("Rebuild", self._rebuild, button_style="primary")
        footer = row(self.line, self.rebuild, align_items="flex-end")
        set_visible(self.rebuild, not bench.is_read_only)
        self.refresh = self.button("Count misses", self._count_misses)
        self.widen = self.button("Widen and rebuild", self._widen)
        self._misses = row(self.refresh, self.widen, justify_content="flex-end")
        self.change, self.refit = (
            w.HTML(layout={"flex": "1"}),
            self.button("Refit", self._refit, button_style="primary"),
        )
        self._changed = row(self.change, self.refit, align_items="center")
        top = self._headline, self._changed, self._misses
        self.compose(*top, self.tabs, footer, self._progress.widget, self.message)
        self._load()

    def _load(self) -> None:
        self._show_headline()
        ticked = {option: self.bench.chosen(option) for option in ("torch_ops", "torch_modules")}
        can_tick = not (self.bench.is_file or self.bench.is_read_only)
        self.coverage.load(self.bench.report, ticked if can_tick else None)
        for view in (self.shapes, self.latency, self.accuracy):
            view.load()
        self._show_timings()
        self._show_edits()

    def _show_timings(self) -> None:
        bench = self.bench
        self.builds.load(bench.history)
        measured = bench.timings.kernels.get(bench.name) if bench.timings else None
        self.kernels.load(bench.report, measured)

    def _show_headline(self) -> None:
        bench, report = self.bench, self.bench.report
        told = of_kind(report.notices, "original_changed")  # it goes beside its button
        report = replace(report, notices=tuple(n for n in report.notices if n not in told))
        self.change.value = bench.change and markup.note(
            f"The model has changed since these engines were built: {bench.change}."
        )
        self.refit.disabled = not bench.can_refit
        self.refit.tooltip = (
            f"Bring {bench.name} up to date"
            if bench.can_refit
            else "A loaded file cannot be refitted"
        )
        set_visible(self._changed, bool(bench.change))
        self._headline.value = markup.join(
            report_html.headline(report, bench.name), report_html.parts_and_misses(report)
        )
        set_visible(self._misses, bool(report.parts))
        self.widen.disabled = not bench.can_widen
        self.widen.tooltip = (
            "Build for the missed calls too" if bench.can_widen else "No call has missed"
        )

    def after_cell(self) -> None:
        with contextlib.suppress(NbtrtError):  # it has been closed
            report = self.bench.report
            if self.bench.look_again():
                (self._show_headline if self.bench.report.ops is report.ops else self._load)()

    def _refit(self) -> None:
        self._build(self.bench.refit)

    def _count_misses(self) -> None:
        self.bench.count_misses()
        self._show_headline()
        self.refresh_output()

    def _widen(self) -> None:
        self._build(functools.partial(self.bench.rebuild, add_misses=True))
        self.message.value = markup.note(
            f"{self.bench.name} now takes those calls too. To keep that after a restart, add such "
            "a call to its cell, or --axis with the ranges above.",
            "done",
        )

    def _edit(self, option: str, value: Any) -> None:
        self.bench.edit(option, value)
        self._show_edits()

    def _line(self) -> Html:
        if self.bench.is_read_only:
            return markup.div(_READ_ONLY, css="dim")
        title = (
            "Not built yet: after Rebuild, this line reproduces it"
            if self.bench.edits
            else "To reproduce this, start the cell with"
        )
        return markup.line(title, self.bench.magic_line())

    def _show_edits(self) -> None:
        self.line.value = self._line()
        self.rebuild.disabled = bool(self.shapes.faults)
        self.rebuild.tooltip = (
            "Correct the shapes first" if self.shapes.faults else f"Replace {self.bench.name}"
        )

    def _rebuild(self) -> None:
        if self.shapes.faults:  # the click may have been queued behind the edit
            raise ShapeError(next(iter(self.shapes.faults.values())))
        self._build(self.bench.rebuild)

    def _adopt(self, build: Trial) -> None:
        self._build(functools.partial(self.bench.adopt, build))

    def _build(self, work: Callable[[Progress], None]) -> None:
        self.message.value, self.rebuild.disabled = "", True
        try:
            with self._progress.running() as bar:
                work(bar.stage)
        finally:
            self.rebuild.disabled = False
        self._load()
        self.message.value = markup.note(f"{self.bench.name} now holds the new build.", "done")
        self.refresh_output()

    def text(self) -> str:
        bench = self.bench
        extras = [
            len(bench.history.builds) > 1 and bench.history.text(),
            self._first_view == "Kernels" and repr(bench.report.kernels),
            bench.timings and repr(bench.timings),
            bench.layer_errors and divergence_text(bench.layer_errors),
        ]
        last = _READ_ONLY if bench.is_read_only else f"To reproduce: {bench.magic_line()}"
        parts = [f"{bench.name} = {bench.report!r}", *extras, last]
        return "\n\n".join(str(part) for part in parts if part)

    def html(self) -> str:
        bench = self.bench
        more = markup.join(
            Html(self.accuracy.along.value),
            Html(self.accuracy.ranking.value),
            self.latency.floors_html(),
            [heading("Latency"), Html(self.latency.result.value)] if bench.timings else None,
            self.shapes.html(),
            [heading("Builds"), self.builds.html()] if len(bench.history.builds) > 1 else None,
            self._line(),
        )
        return report_html.report_html(bench.report, bench.name, more)
