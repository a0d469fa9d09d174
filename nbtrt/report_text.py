"""A report as plain text."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nbtrt.report import Accuracy, OpRow, Report, SegmentRow, by_op

_SITES_SHOWN = 3


def percent(share: float) -> str:
    """Never 100 % for less than all, nor 0 % for more than none."""
    if share in (0, 1):
        return f"{share:.0%}"
    tenths = min(math.floor(share * 1000 + 1e-9), 999)
    return f"{tenths / 10:.1f}%" if tenths else "<0.1%"


def byte_size(count: float) -> str:
    unit, name = next(
        (u, n) for u, n in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if count >= u or u == 1e3
    )
    return f"{count / unit:.1f} {name}"


def plural(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def format_shapes(shapes: dict[str, tuple[int, ...]]) -> str:
    return ", ".join(f"{k} {'×'.join(map(str, v)) or 'scalar'}" for k, v in shapes.items())


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))
    return "\n".join(lines)


def site_text(row: OpRow) -> str:
    """One blocker in full, as errors and the text report give it."""
    place = " ".join(
        filter(None, [row.module and f"in {row.module}", row.source and f"at {row.source}"])
    )
    lines = [f"{row.op}{f' ×{row.count}' if row.count > 1 else ''} {place}: {row.reason}"]
    labelled = (("line", row.code), ("detail", row.detail), ("try", row.cure))
    return "\n".join(lines + [f"    {label}: {text}" for label, text in labelled if text])


def accuracy_text(accuracy: Accuracy) -> str:
    lines = [f"Accuracy: {accuracy.verdict}"]
    lines += [f"  checked {c.label}: {format_shapes(c.shapes)}" for c in accuracy.checks]
    return "\n".join(lines + [f"  {note}" for note in accuracy.notes])


def precision_text(report: Report) -> str:
    shares = report.precision_shares
    if len(shares) == 1:
        return next(iter(shares))
    return " + ".join(f"{percent(share)} {name}" for name, share in shares.items())


def memory_text(sized: Report | SegmentRow) -> str:
    plan = f"plan {byte_size(sized.plan_bytes)}"
    size = sized.activation_bytes
    return plan if size is None else f"{plan}, activations {byte_size(size)}"


def engines_text(report: Report) -> str:
    return f"{plural(report.engine_count, 'engine')} ({memory_text(report)})"


def unfused_attention_notice(layers: int, precision: str) -> str:
    cure = (
        "See what was kept in float32, and why."
        if precision in ("fp16", "bf16")
        else 'precision="fp16" (--precision fp16) fuses it.'
    )
    return (
        f"Attention is unfused in {plural(layers, 'layer')}: TensorRT has no fused kernel for "
        f"float32, so activation memory grows with the square of the length. {cure}"
    )


def report_text(report: Report) -> str:
    lines = [
        f"{report.model}: {percent(report.coverage)} of ops and {percent(report.flop_coverage)} of "
        f"FLOPs in {engines_text(report)}, {precision_text(report)}",
        f"Built by {report.builder}; runs in {report.executor}",
        accuracy_text(report.accuracy),
        *(f"Notice: {notice}" for notice in report.notices),
    ]
    groups = by_op(report.ops)
    rows = [
        (
            sites[0].op,
            str(sum(site.count for site in sites)),
            sites[0].status,
            (sites[0].module or "(top)") + (f" +{len(sites) - 1}" if len(sites) > 1 else ""),
            sites[0].source,
            sites[0].reason,
        )
        for sites in groups
    ]
    lines += ["", table(("op", "count", "status", "module", "source", "reason"), rows)]
    causes: dict[tuple[str, str], list[OpRow]] = {}
    for row in (row for row in report.ops if row.status == "torch"):
        causes.setdefault((row.reason, row.detail), []).append(row)
    lines += ["", "Not in TensorRT:"] if causes else []
    for sites in causes.values():
        lines += map(site_text, sites[:_SITES_SHOWN])
        if len(sites) > _SITES_SHOWN:
            lines.append(f"... and {len(sites) - _SITES_SHOWN} more with this cause, in report.ops")
    kept = [row for row in report.ops if row.precision_note]
    lines += ["", "Kept in float32:"] if kept else []
    for sites in by_op(kept):
        where = f"in {sites[0].module or '(top)'}" + (
            f" +{len(sites) - 1}" if len(sites) > 1 else ""
        )
        lines.append(f"{sites[0].op} {where} at {sites[0].source}: {sites[0].precision_note}")
    return "\n".join(lines)
