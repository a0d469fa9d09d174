"""The accuracy of a conversion as static HTML."""

from __future__ import annotations

from nbtrt.core.formatting import format_shapes
from nbtrt.core.report import Report
from nbtrt.core.report_rows import OutputError
from nbtrt.widgets import markup
from nbtrt.widgets.markup import Html, code, div, heading, join, span

_ROWS = 50


def _histogram(error: OutputError) -> Html:
    return markup.histogram(
        [
            (count, "rewritten", f"{count:,} errors up to {edge:.0e}")
            for count, edge in zip(error.histogram, error.edges, strict=False)
        ]
    )


def accuracy_html(report: Report) -> Html:
    accuracy = report.accuracy
    notes = [div(note, css="dim") for note in accuracy.notes]
    if not accuracy.checks:
        return join(
            heading("Accuracy"),
            div("The result was not compared with the original."),
            notes,
            _float32(report),
        )
    edges = OutputError.edges
    header = (
        "Output",
        "Largest error",
        "Largest relative",
        "Cosine",
        "Tolerance",
        f"Errors, {edges[0]:.0e} to {edges[-1]:.0e}",
    )
    rows = [
        (
            code(e.name),
            f"{e.max_abs:.1e}",
            f"{e.max_rel:.1e}",
            f"{e.cosine:.6f}",
            f"rtol {e.rtol:g}, atol {e.atol:.1e}",
            _histogram(e),
        )
        for e in accuracy.outputs[:_ROWS]
    ]
    checks = [
        div(check.label, ": " * bool(check.shapes), span(format_shapes(check.shapes), css="dim"))
        for check in accuracy.checks
    ]
    return join(
        heading(f"Error against the original, measured in {accuracy.executor}"),
        div(markup.table(header, rows), css="scroll"),
        heading("Checked on"),
        checks,
        notes,
        _float32(report),
    )


def _float32(report: Report) -> Html | None:
    kept = [row for row in report.ops if row.precision_note]
    if not kept:
        return None
    rows = [
        (code(r.op), code(r.module or "(top)"), r.source, r.precision_note) for r in kept[:_ROWS]
    ]
    more = (
        div(f"and {len(kept) - _ROWS} more in report.ops", css="dim") if len(kept) > _ROWS else None
    )
    return join(
        heading("Kept in float32, wholly or in part"),
        div(markup.table(("Op", "Module", "Source", "Why"), rows), more, css="scroll"),
    )
