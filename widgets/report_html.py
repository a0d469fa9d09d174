"""A report as static HTML: the headline, and the coverage by op, by module and by segment."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from nbtrt.core.formatting import percent, plural
from nbtrt.core.notices import kind_of_notice
from nbtrt.core.performance.gpus import gpu_for
from nbtrt.core.report import (
    PART_COLUMNS,
    Report,
    builder_text,
    flops_text,
    memory_text,
    part_cells,
    precision_text,
)
from nbtrt.core.report_rows import OUTSIDE, STATUSES, OpRow, SegmentRow, by_op
from nbtrt.widgets import markup
from nbtrt.widgets.accuracy_html import accuracy_html
from nbtrt.widgets.kernels_html import KernelsPage
from nbtrt.widgets.markup import Html, code, div, heading, join, span, tag
from nbtrt.widgets.model_map import model_map

# More than this would make the page slow; searching reaches the rest.
_SITES, _BRANCHES, _SEGMENTS, _CROSSINGS = 25, 40, 60, 3
_BEST_FIRST = STATUSES[::-1]
# What `torch_ops` and `torch_modules` hold; None where there is nothing to rebuild, and so no tick.
Ticked = Mapping[str, Sequence[str]] | None


def report_html(report: Report, name: str | None = None, more: Html | None = None) -> Html:
    """Render the whole report. `name` is the module's variable, and `more` goes at the end."""
    body = join(
        headline(report, name),
        parts_and_misses(report),
        overview(report),
        model_map(report),
        heading("Ops"),
        op_table(report.ops, report),
        KernelsPage(report, gpu_for(report.hardware)).static(),
        accuracy_html(report),
        more,
    )
    return markup.standalone(body, repr(report))


def parts_and_misses(report: Report) -> Html:
    """Tabulate the parts and the calls that missed them. It is empty for a single graph."""
    parts = ((code(name), *rest, code(ranges)) for name, *rest, ranges in part_cells(report))
    misses = ((code(miss.part), f"{miss.count:,}", miss.problem) for miss in report.misses)
    return join(
        [heading("Parts"), markup.table([c.capitalize() for c in PART_COLUMNS], parts)]
        * bool(report.parts),
        [heading("Calls that ran in torch"), markup.table(("Part", "Calls", "Why"), misses)]
        * bool(report.misses),
    )


def headline(report: Report, name: str | None) -> Html:
    """Render the title, the cards for coverage, accuracy, engines and executor, and the notices."""
    accuracy = report.accuracy
    verdict, colour = {
        True: ("✓ Passed", "native"),
        False: ("✗ Failed", "bad"),
        None: ("? Unverified", "torch"),
    }[accuracy.passed]
    measured = f"largest error {accuracy.max_abs:.1e} in {plural(len(accuracy.checks), 'check')}"
    measured = f"error {accuracy.norm_text}" if accuracy.norm_text else measured
    cards = [
        (
            "Coverage",
            f"{percent(report.coverage)} of ops",
            f"{flops_text(report)} in TensorRT",
        ),
        (
            "Accuracy",
            span(verdict, css=colour),
            measured if accuracy.checks else "not compared with torch",
        ),
        (
            plural(report.engine_count, "engine"),
            precision_text(report),
            [div(memory_text(report)), div(f"built by {builder_text(report)}")],
        ),
        ("Runs in", report.executor, f"on {report.hardware}"),
    ]
    title = (
        [code(name), span(f"  is {report.model}, converted", css="dim")]
        if name
        else code(report.model)
    )
    return join(
        div(title, css="title"),
        div(
            (
                div(heading(a), div(b, css="figure"), div(c, css="dim"), css="card")
                for a, b, c in cards
            ),
            css="cards",
        ),
        (
            markup.note(text, "error" if kind_of_notice(text) == "nothing_converted" else "notice")
            for text in report.notices
        ),
    )


def _bar(totals: Mapping[str, float]) -> Html:
    whole = sum(totals.values())
    return div(
        (
            span(css=s, title=s, style=f"flex:{totals[s] / whole:.4f}")
            for s in _BEST_FIRST
            if totals.get(s)
        ),
        css="bar",
    )


def overview(report: Report) -> Html:
    """Render the next step, the bars of coverage, and the segments in running order."""
    counts, flops = report.counts(), report.counts(by_flops=True)
    work = sum(flops.values())

    def legend(labels: Mapping[str, str]) -> Html:
        return span(
            join(markup.status_badge(s, f"{labels[s]} {s}"), "\u2003")
            for s in _BEST_FIRST
            if counts[s]
        )

    by_flops = _bar(flops), legend({s: percent(n / (work or 1)) for s, n in flops.items()})
    unknown = span("unknown, as the work of an op in torch cannot be counted", css="dim"), span()
    bars = div(
        (span("By ops"), _bar(counts), legend({s: f"{n:,.0f}" for s, n in counts.items()})),
        (span("By FLOPs"), *(by_flops if report.are_flops_known else unknown)),
        css="bars",
    )
    bars = join(markup.note(report.next_step, "next"), bars)
    if not (report.shapes and report.segments):  # the user's own code decides the order of parts
        return bars
    return join(bars, heading("Segments, in running order"), strip(report.segments))


def _crossing(values: Sequence[str]) -> Html:
    shown = [
        div(value.replace(": float", ": f").replace(", ", ",")) for value in values[:_CROSSINGS]
    ]
    more = div(f"and {len(values) - _CROSSINGS} more") if len(values) > _CROSSINGS else None
    return div(shown, more, div("⟶"), css="cut", title="\n".join(values))


def strip(segments: Sequence[SegmentRow]) -> Html:
    """Render the segments as a row of boxes, with the tensors that pass between them."""
    pieces, engines = [], 0
    for segment in segments[:_SEGMENTS]:
        in_engine = segment.runs_in == "tensorrt"
        label = (
            markup.status_badge("native", f"TensorRT engine {engines}")
            if in_engine
            else markup.status_badge(segment.runs_in)
        )
        detail = memory_text(segment) if in_engine else segment.first.split()[0]
        engines += in_engine
        *facts, last = (plural(segment.ops, "op"), *detail.split(", "))
        box = div(
            label,
            div(((span(f"{fact},"), " ") for fact in facts), span(last), css="dim"),
            css=f"segment {'native' if in_engine else 'torch'}",
            title=f"from {segment.first} to {segment.last}",
        )
        pieces += [_crossing(segment.inputs), box]
    if len(segments) > _SEGMENTS:
        pieces.append(div(f"and {len(segments) - _SEGMENTS} more", css="cut"))
    elif segments:
        pieces.append(_crossing(segments[-1].outputs))
    return div(pieces, css="strip", tabindex="0")


def _call_site(row: OpRow) -> Html:
    facts = (
        ("Why", row.reason),
        ("Detail", row.detail),
        ("Runs in", row.precision),
        ("Kept wider", row.precision_note),
        ("Try", row.cure),
    )
    place = [
        code(row.module or "(top)"),
        f" ×{row.count}" if row.count > 1 else "",
        span(f"  at {row.source}" if row.source else "", css="dim"),
    ]
    return div(
        div(place),
        div(code(row.code), css="dim") if row.code else None,
        (div(tag("b", f"{label}: "), text) for label, text in facts if text),
        css="site",
    )


def _tick(option: str, name: str, can_leave: bool, ticked: Ticked) -> Html | None:
    """Render the cell with the checkbox that keeps an op or a module in torch."""
    if ticked is None:
        return None
    is_offered = bool(name) and (can_leave or name in ticked[option])
    return span([markup.tick(option, name, f"Keep {name} in torch")] * is_offered, css="keep")


def op_table(rows: Iterable[OpRow], report: Report, ticked: Ticked = None) -> Html:
    """Render the rows grouped by op and status. Each group unfolds into its call sites."""
    work = sum(row.flops for row in report.ops) or 1
    groups = by_op(rows)
    lines = []
    for index, sites in enumerate(groups):
        first, share = sites[0], percent(sum(site.flops for site in sites) / work)
        summary = tag(
            "summary",
            code(first.op),
            span(f"{sum(site.count for site in sites):,}", css="number"),
            markup.status_badge(first.status),
            span(share if all(site.are_flops_known for site in sites) else "?", css="number dim"),
            span(first.reason),
            _tick("torch_ops", first.op, first.in_engine, ticked),
            css="row",
        )
        more = div(f"and {len(sites) - _SITES:,} more; search to find one", css="site dim")
        opened = {"open": ""} if index == 0 and not first.in_engine and len(sites) < 3 else {}
        lines.append(
            tag(
                "details",
                summary,
                map(_call_site, sites[:_SITES]),
                more if len(sites) > _SITES else None,
                **opened,
            )
        )
    header = div(
        span("Op"),
        span("Count", css="number"),
        span("Status"),
        span("FLOPs", css="number"),
        span("Reason"),
        span("Keep in torch", css="keep") if ticked else None,
        css="row head",
    )
    return div(header, lines or div("No op matches.", css="site dim"), css="scroll")


@dataclass
class _Branch:
    """A submodule in the tree, with its count of ops for each status."""

    counts: Counter[str] = field(default_factory=Counter)
    children: dict[str, _Branch] = field(default_factory=dict)


def module_tree(rows: Iterable[OpRow], title: str, ticked: Ticked = None) -> Html:
    """Render the rows as a tree of submodules, each with its ops by status."""
    root = _Branch()
    for row in rows:
        branch = root
        branch.counts[row.status] += row.count
        for name in filter(None, row.module.split(".")):
            branch = branch.children.setdefault(name, _Branch())
            branch.counts[row.status] += row.count
    header = (span("Module"), span("Ops", css="number"), span(), span("Status"))
    return div(
        div(header, span("Keep in torch", css="keep") if ticked else None, css="row head"),
        _branch(title, "", root, ticked) if root.counts else div("No op matches.", css="site dim"),
        css="scroll tree",
    )


def _branch(name: str, path: str, branch: _Branch, ticked: Ticked) -> Html:
    place = max(OUTSIDE, key=branch.counts.__getitem__)
    total, blocked = branch.counts.total(), branch.counts[place]
    cells = [
        code(name),
        span(plural(total, "op"), css="number dim"),
        _bar(branch.counts),
        markup.status_badge(place, f"{blocked:,} in {place}")
        if blocked
        else markup.status_badge("native", "all in TensorRT"),
        _tick("torch_modules", path, blocked < total, ticked),
    ]
    if not branch.children:
        return div(cells, css="row")
    children = list(branch.children.items())
    if len(children) > _BRANCHES:
        children.sort(key=lambda child: not child[1].counts[place])
    more = (
        div(f"and {len(children) - _BRANCHES:,} more", css="site dim")
        if len(children) > _BRANCHES
        else None
    )
    opened = {"open": ""} if not path or 0 < blocked < total else {}
    return tag(
        "details",
        tag("summary", cells, css="row"),
        (_branch(key, f"{path}.{key}".lstrip("."), c, ticked) for key, c in children[:_BRANCHES]),
        more,
        **opened,
    )
