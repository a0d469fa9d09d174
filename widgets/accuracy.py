"""The accuracy view, where the precision is chosen."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import ipywidgets as w

from nbtrt.core.report_rows import LayerError
from nbtrt.core.settings import CHOICES
from nbtrt.widgets import markup
from nbtrt.widgets.accuracy_html import accuracy_html, ranking_text
from nbtrt.widgets.panel import Panel, row, set_visible
from nbtrt.widgets.progress import ProgressBar
from nbtrt.widgets.workbench import Workbench


def divergence_text(errors: Sequence[LayerError]) -> str:
    """Return a sentence that names the first submodule whose error is beyond the tolerance."""
    first = next((error for error in errors if error.diverges), None)
    if first is None:
        return "No submodule's result is beyond the tolerance."
    where = f" ({first.op} at {first.source})" if first.op else ""
    return (
        f"The first submodule to diverge is {first.module or '(top)'}{where}, by "
        f"{first.max_abs:.1e}."
    )


class AccuracyView:
    """The dashboard's tab of errors."""

    def __init__(self, panel: Panel, bench: Workbench, on_edit: Callable[[], None]) -> None:
        self._panel, self._bench, self._on_edit = panel, bench, on_edit
        self._progress = ProgressBar()
        self.precision = w.ToggleButtons(
            options=CHOICES["precision"], style={"button_width": "56px"}
        )
        panel.on_change(self.precision, self._choose)
        self.trace = panel.button("Trace the error along the model", self._trace)
        self.along, self.ranking, self._summary = w.HTML(), w.HTML(), w.HTML()
        controls = row(
            row(w.Label("Precision"), self.precision), self.trace, justify_content="space-between"
        )
        set_visible(controls, not bench.is_read_only)
        self.widget = w.VBox(
            [controls, self._progress.widget, self.along, self.ranking, self._summary]
        )

    def load(self) -> None:
        """Show the current build's precision and errors, with plots of any trace or ranking."""
        report, errors = self._bench.report, self._bench.layer_errors
        with self._panel.updating():
            self.precision.value = self._bench.chosen("precision")
        self._summary.value, self.along.value = accuracy_html(report), ""
        self.ranking.value = ""
        if not (errors or report.ranking):
            return
        from nbtrt.widgets import plots  # matplotlib is slow to import

        if errors:
            png = plots.error_figure(errors, report.executor)._repr_png_()
            plot = markup.image(png, "Error along the model")
            self.along.value = markup.join(markup.tag("b", divergence_text(errors)), plot)
        if report.ranking:
            png = plots.ranking_figure(report)._repr_png_()
            plot = markup.image(png, "Layers ranked by the error that they cause")
            self.ranking.value = markup.join(markup.tag("b", ranking_text(report)), plot)

    def _choose(self, precision: str) -> None:
        self._bench.edit("precision", precision)
        self._on_edit()

    def _trace(self) -> None:
        self._panel.message.value = ""
        with self._progress.running() as bar:
            bar.advance(0.5, "Comparing every submodule")
            self._bench.trace_error()
        self.load()
        self._panel.refresh_output()
