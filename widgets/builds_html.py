"""Builds and trials as a table and a plot. A live one has a button for each that can be adopted."""

from __future__ import annotations

from collections.abc import Sequence

from nbtrt.core.formatting import percent, plural
from nbtrt.tuning.trials import Trial, Tuning, trial_cells
from nbtrt.widgets import markup
from nbtrt.widgets.markup import Html, div, join, span, tag


def tuning_html(result: Tuning) -> Html:
    """Render a tuning for a saved notebook: its verdict, its trials, and the line to repeat it."""
    line = markup.line("To reproduce the best, start the cell with", result.line)
    body = join(
        verdict_html(result),
        builds_html(result.trials, result.winner, result),
        line if result.line else None,
    )
    return markup.standalone(body, repr(result))


def verdict_html(result: Tuning) -> Html:
    """Render a tuning's summary and notes."""
    return join(div(tag("b", result.summary)), (div(note, css="dim") for note in result.notes))


def builds_html(
    builds: Sequence[Trial], current: Trial | None, tuning: Tuning | None, is_live: bool = False
) -> Html:
    """Render the builds as a table, under a plot if there are several. `is_live` adds buttons."""
    columns = trial_cells(builds)

    def state(number: int, build: Trial) -> Html | None:
        if build is current:
            return markup.status_badge("native", "in use")
        is_offered = is_live and build.report is not None
        return (
            markup.button("adopt", str(number), "Adopt", f"Adopt build {number}")
            if is_offered
            else None
        )

    def pick(number: int, build: Trial) -> list[Html | None]:
        tick = markup.tick("compare", str(number), f"Compare build {number}")
        return [tick if build.report else None] * can_compare

    can_compare = is_live and len(builds) > 1
    rows = (
        (number, _described(build), *cells, *pick(number, build), state(number, build))
        for number, (build, *cells) in enumerate(zip(builds, *columns.values(), strict=True), 1)
    )
    header = ("#", "Build", *columns, *["Compare"] * can_compare, "")
    table = div(markup.table(header, rows), css="builds")
    return join(_plot(builds, current, tuning, is_live), table)


def _described(build: Trial) -> Html:
    report = build.report
    shapes = "\n".join(" ".join(map(" ".join, profile.items())) for profile in build.shapes)
    is_split = report and (report.coverage < 1 or report.engine_count > 1)
    parts = (
        report and f"{percent(report.coverage)} of ops in {plural(report.engine_count, 'engine')}"
    )
    return join(
        span(build.label, title=shapes),
        span(f"  {parts}", css="dim") if is_split else None,
        None if build.accepted else div(f"✗ {build.reason}", css="bad"),
    )


def _plot(
    builds: Sequence[Trial], current: Trial | None, tuning: Tuning | None, is_live: bool
) -> Html | None:
    rated = [b for b in builds if b.report and (b.report.accuracy.checks or b.score is not None)]
    if len(rated) < 2:
        return None
    from nbtrt.widgets.build_plots import trade_off_figure  # matplotlib is slow to import

    figure, places = trade_off_figure(builds, current, tuning)
    buttons = (
        markup.button(
            "adopt",
            str(number),
            "",
            f"Adopt build {number} from the plot",
            css="point",
            tabindex="-1",
            title=f"Adopt {number}: {builds[number - 1].label}",
            style=f"left:{x:.1%};bottom:{y:.1%}",
        )
        for number, (x, y) in places.items()
        if is_live and builds[number - 1] is not current
    )
    return div(
        markup.image(figure._repr_png_(), "The trade-off between the builds"),
        buttons,
        css="overlay",
    )
