"""The view of an accelerated object: its parts, its misses, its coverage, and a way to widen it."""

from __future__ import annotations

from typing import Any

import ipywidgets as w

from nbtrt.core.errors import OptionError
from nbtrt.runtime.accelerated import Acceleration, acceleration_of
from nbtrt.widgets import markup, report_html
from nbtrt.widgets.coverage import CoverageView
from nbtrt.widgets.panel import Panel, row
from nbtrt.widgets.progress import ProgressBar


class AcceleratedDashboard(Panel):
    """It holds the variable's name and not its value, so that `del` frees the engines."""

    def __init__(self, name: str, namespace: dict[str, Any], acceleration: Acceleration) -> None:
        super().__init__()
        self._name, self._namespace = name, namespace
        self._headline, self._progress = w.HTML(), ProgressBar()
        self.coverage = CoverageView(self)
        self.refresh = self.button("Count misses", self._refresh)
        self.widen = self.button("Widen and rebuild", self._widen, button_style="primary")
        buttons = row(self.refresh, self.widen, justify_content="flex-end")
        self.compose(
            self._headline, buttons, self._progress.widget, self.message, self.coverage.widget
        )
        self._load(acceleration)

    def _acceleration(self) -> Acceleration:
        if (found := acceleration_of(self._namespace.get(self._name))) is None:
            raise OptionError(f"{self._name} has been deleted. Run its cell again.")
        return found

    def _load(self, acceleration: Acceleration) -> None:
        self._report = report = acceleration.current_report()
        self._headline.value = markup.join(
            report_html.headline(report, self._name), report_html.parts_and_misses(report)
        )
        self.coverage.load(report)
        self.widen.disabled = not any(acceleration.missed_calls.values())
        self.widen.tooltip = (
            "No call has missed" if self.widen.disabled else "Build for the missed calls too"
        )

    def _refresh(self) -> None:
        self._load(self._acceleration())
        self.refresh_output()

    def _widen(self) -> None:
        """The variable changes only once the new build has succeeded."""
        acceleration, self.message.value = self._acceleration(), ""
        with self._progress.running() as bar:
            wider = acceleration.origin.widened(acceleration.missed_calls).accelerate(bar.stage)
        self._namespace[self._name] = wider
        self.message.value = markup.note(
            f"{self._name} now takes those calls too. To keep that after a restart, add such a "
            "call to its cell, or --axis with the ranges above.",
            "done",
        )
        self._refresh()

    def text(self) -> str:
        return f"{self._name} = {self._report!r}"

    def html(self) -> str:
        return report_html.report_html(self._report, self._name)
