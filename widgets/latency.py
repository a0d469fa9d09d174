"""The latency view."""

from __future__ import annotations

from collections.abc import Callable

import ipywidgets as w

from nbtrt.compiled_graphs import ONLY_ANALYSED
from nbtrt.tuning.benchmarking.timings import Timings
from nbtrt.widgets import markup
from nbtrt.widgets.floor_html import floors_body
from nbtrt.widgets.kernels import gpu_chooser
from nbtrt.widgets.markup import Html, div
from nbtrt.widgets.panel import Panel, row, set_visible
from nbtrt.widgets.progress import ProgressBar
from nbtrt.widgets.workbench import Workbench


def timings_body(timings: Timings) -> Html:
    """Render a benchmark's verdicts, notes, plots and table."""
    header, *rows = timings.rows()
    return markup.join(
        (
            div(markup.tag("b", verdict), css="torch" if "SLOWER" in verdict else "")
            for verdict in timings.verdicts()
        ),
        (div(note, css="dim") for note in timings.notes),
        markup.image(timings.plot()._repr_png_(), f"Latency plots: {timings.title}"),
        markup.table(header, rows),
    )


def timings_html(timings: Timings) -> Html:
    """Render a benchmark with its stylesheet and text fallback, to be shown by itself."""
    return markup.standalone(timings_body(timings), repr(timings))


class LatencyView:
    """The tab that runs and plots a benchmark. With no GPU, the floor comes before it."""

    def __init__(self, panel: Panel, bench: Workbench, on_measured: Callable[[], None]) -> None:
        self._on_measured = on_measured
        self._panel, self._bench, self._progress = panel, bench, ProgressBar()
        self.run = panel.button("Run benchmark", self._measure, button_style="primary")
        self.seconds = w.FloatText(
            bench.bench_seconds, description="Seconds", layout={"width": "160px"}
        )
        self.compile = w.Checkbox(
            description="torch.compile too", indent=False, layout={"width": "auto"}
        )
        set_visible(self.compile, not bench.shapes.is_by_axis)
        self.result = w.HTML()
        self.gpu, self.floors = gpu_chooser(bench.report), w.HTML()
        panel.on_change(self.gpu, lambda _: self._show_floors())
        self._estimates = w.VBox([row(self.gpu, justify_content="flex-end"), self.floors])
        measuring = row(self.run, self.seconds, self.compile)
        set_visible(measuring, not bench.is_read_only)
        self.widget = w.VBox([self._estimates, measuring, self._progress.widget, self.result])

    def floors_html(self) -> Html | None:
        """Render the floors on the chosen GPU, if there are kernels and no GPU to time them on."""
        report = self._bench.report
        if self._bench.has_gpu or not report.kernels:
            return None
        return floors_body(report.floors(self.gpu.value))

    def _show_floors(self) -> None:
        floors = self.floors_html()
        set_visible(self._estimates, floors is not None)
        below = None if self._bench.is_read_only else markup.heading("On this machine's CPU")
        self.floors.value = markup.join(floors, below)

    def load(self) -> None:
        """Show the current build's timings, or an invitation to measure them."""
        self._show_floors()
        timings, executor = self._bench.timings, self._bench.report.executor
        where = (
            "on the whole run" if self._bench.shapes.is_by_axis else "at opt and along each range"
        )
        offer = f"Times {executor} against eager torch, {where}."
        invitation = div(ONLY_ANALYSED if self._bench.is_read_only else offer, css="dim")
        self.result.value = markup.join(
            timings_body(timings) if timings else invitation, self._curves()
        )

    def _curves(self) -> Html | None:
        """Plot the latency of every build that has been timed, if there are several."""
        history = self._bench.history
        if len(history.timings) < 2:
            return None
        from nbtrt.widgets.build_plots import curves_figure  # matplotlib is slow to import

        figure = curves_figure(
            {f"{n}: {history.builds[n - 1].label}": t for n, t in history.timings.items()}
        )
        return markup.image(figure._repr_png_(), "The latency of each build") if figure else None

    def _measure(self) -> None:
        self._panel.message.value = ""
        with self._progress.running() as bar:
            self._bench.measure(
                seconds=self.seconds.value, compile=self.compile.value, progress=bar.advance
            )
        self.load()
        self._on_measured()
        self._panel.refresh_output()
