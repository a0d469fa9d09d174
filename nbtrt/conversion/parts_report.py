"""Writes the report of a conversion in parts, from each part's own and a trace of the whole."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from nbtrt.conversion.op_trace import OpTrace, TorchCall
from nbtrt.conversion.run_timer import Laps
from nbtrt.conversion.workload import Workload
from nbtrt.core.report import Report
from nbtrt.core.report_rows import OpRow, PartRow, SegmentRow, merged, ranked
from nbtrt.core.settings import Settings
from nbtrt.frontends import refusals
from nbtrt.frontends.rows import refused_row
from nbtrt.ir import flops
from nbtrt.ir.assignment import Refusal
from nbtrt.ir.graph import OpOrigin
from nbtrt.ir.selection import Selection, is_inside
from nbtrt.runtime.compiled import CompiledModel
from nbtrt.runtime.dispatch import Site

_IN_NO_PART = Refusal("it is in no part that converts", "Move it into a module.")


@dataclass
class PartsFound:
    """The outcome of each site so far: its engines, or why it could not be captured."""

    built: dict[Site, list[CompiledModel]] = field(default_factory=dict)  # one for each form
    failed: dict[Site, str] = field(default_factory=dict)  # for some form, and why
    reached: set[Site] = field(default_factory=set)
    outermost: set[Site] = field(default_factory=set)
    in_float32: dict[Site, str] = field(default_factory=dict)  # against the user's choice, and why

    def failure_notices(self) -> Iterator[str]:
        """Say why each outermost site that failed did so. The rows give the causes further in."""
        for site, why in self.failed.items():
            if site in self.outermost:
                name = site if site.path or site.method != "forward" else "The model"
                yield f"{name} cannot be captured whole: {why.rstrip('.')}."


def parts_report(
    workload: Workload, settings: Settings, found: PartsFound, trace: OpTrace, laps: Laps
) -> Report:
    """Make the report, all but its accuracy."""
    kept = workload.sites.kept_in_torch(settings)
    sites = [site for site in dict.fromkeys([*trace.sites, *found.built]) if site in found.built]
    outside = [
        (e, _why_outside(e.origin, kept, found)) for e in trace.events if isinstance(e, TorchCall)
    ]
    # In the run's own Python, only ops that may be heavy are worth a row.
    listed = [
        (e, why) for e, why in outside if _is_in_a_model(e, found) or _may_be_heavy(e.origin.op)
    ]
    rows = [replace(refused_row(e.origin, why, e.work), precision=e.precision) for e, why in listed]
    rows += [
        row for site in sites for each in found.built[site] for row in _part_rows(site, each, trace)
    ]
    layers = (
        layer.inside(site.path)
        for site in sites
        for each in found.built[site]
        for layer in each.report.ranking
    )
    return Report(
        workload.subject.name,
        merged(rows),
        tuple(_segments(found, trace, {id(event) for event, _ in listed})),
        notices=tuple(dict.fromkeys(_part_notices(workload, found))),
        ranking=ranked(layers),
        parts=tuple(_part_row(site, found.built[site], laps) for site in sites),
    )


def _may_be_heavy(op: str) -> bool:
    return flops.is_heavy(op) or not flops.is_told_by_shapes(op)


def _is_in_a_model(call: TorchCall, found: PartsFound) -> bool:
    return any(is_inside(call.origin.module, site.path) for site in found.failed)


def _why_outside(origin: OpOrigin, kept: Selection, found: PartsFound) -> Refusal:
    """Say why an op that ran outside every part did so."""
    if kept(origin):
        return refusals.kept_by(kept, origin)
    around = [s for s in (*found.failed, *found.reached) if is_inside(origin.module, s.path)]
    if not around:
        return _IN_NO_PART
    site = max(around, key=lambda site: len(site.path))
    if site not in found.failed:
        return _IN_NO_PART if site in found.built else refusals.TOO_SMALL
    return Refusal(
        f"it is in the Python of {site.path or 'the model'}, which cannot be captured",
        "Tensor code converts once it is in a submodule of its own, apart from that cause.",
        found.failed[site],
    )


def _part_rows(site: Site, built: CompiledModel, trace: OpTrace) -> Iterator[OpRow]:
    """Yield a part's rows, counted once for each call, with the FLOPs that those calls took."""
    graphs = {id(variant.program.graph) for variant in built.variants}
    calls = sum(count for (graph, _), count in trace.calls.items() if graph in graphs)
    total = sum(row.flops for row in built.report.ops)
    measured = sum(trace.flops[id(variant.program.graph)] for variant in built.variants)
    for row in built.report.ops:
        work = row.flops * measured / total if total else measured / len(built.report.ops)
        yield replace(
            row, module=site.inside(row.module), count=row.count * max(calls, 1), flops=work
        )


def _part_row(site: Site, built: list[CompiledModel], laps: Laps) -> PartRow:
    shapes = tuple(profile for each in built for profile in each.guard.space.as_text())
    engines = sum(len(each.engines) for each in built)
    return PartRow(str(site), laps.calls[site], laps.parts[site] / laps.total, engines, shapes)


def _segments(found: PartsFound, trace: OpTrace, listed: set[int]) -> Iterator[SegmentRow]:
    """Yield each part's segments at its first call, and the torch ops between as one segment."""
    events = [e for e in trace.events if isinstance(e, Site) or id(e) in listed]
    firsts = {e if isinstance(e, Site) else id(e): e for e in (*events, *found.built)}.values()
    for is_site, run in itertools.groupby(firsts, lambda event: isinstance(event, Site)):
        group: list[Any] = list(run)
        if not is_site:
            first, last = (
                " in ".join(filter(None, (origin.op, origin.module)))
                for origin in (group[0].origin, group[-1].origin)
            )
            yield SegmentRow("torch", len(group), sum(e.work.flops for e in group), first, last)
            continue
        for site in group:
            for segment in (s for each in found.built[site] for s in each.report.segments):
                yield replace(segment, first=f"{site}: {segment.first}")


def _part_notices(workload: Workload, found: PartsFound) -> Iterator[str]:
    for notice in found.failure_notices():
        yield f"{notice} Its own Python runs around the parts inside it."
    modules = workload.sites.modules
    if any(isinstance(modules[site.path], torch.jit.ScriptModule) for site in found.failed):
        yield (
            "TorchScript calls its submodules without Python, so they cannot be converted as "
            "parts. Convert the model that it was scripted from."
        )
    elif unreached := _unreached(workload, found):
        yield (
            f"No call of {', '.join(unreached[:5])} was seen that an engine could take, so it "
            "stays in torch. To convert it, add an example call that reaches it, with no gradient "
            "taken through it."
        )
    yield from (f"{site} runs in fp32: {why}" for site, why in found.in_float32.items())
    for site, built in found.built.items():
        yield from (f"{site}: {notice}" for each in built for notice in each.report.notices)


def _unreached(workload: Workload, found: PartsFound) -> list[str]:
    """Return the layers with weights, inside a site that failed, that no call came to."""
    modules = workload.sites.modules
    ran = {id(modules[site.path]) for site in found.failed}
    for site in found.reached - found.failed.keys():
        ran.update(map(id, modules[site.path].modules()))
    layers = {
        id(layer): site.inside(path)
        for site in found.failed
        for path, layer in modules[site.path].named_modules()
        if id(layer) not in ran and next(layer.parameters(recurse=False), None) is not None
    }
    return list(layers.values())
