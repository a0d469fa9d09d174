"""Gets the graph of a prepared module, and makes sure that it holds over the ranges."""

from __future__ import annotations

from dataclasses import replace

from nbtrt.core.calls import Call
from nbtrt.core.errors import CaptureError, TraceMismatchError
from nbtrt.core.structure import TreeSpec
from nbtrt.ir.graph import Graph
from nbtrt.pipeline.prepared import PreparedModel
from nbtrt.precision.calibration import fitted
from nbtrt.verify.ranges import EdgeCases, check_graph, implied_ties


def traced(prepared: PreparedModel) -> tuple[PreparedModel, Graph, TreeSpec, EdgeCases]:
    """The graph, known to hold over the ranges. The model may come back with axes tied."""
    if prepared.effects.remembers:
        names = ", ".join(prepared.effects.attributes[:3])
        raise CaptureError(f"forward keeps state in plain attributes ({names})")
    call, traces = _call_to_trace(prepared), prepared.source.traces
    graph, layout = traces.get(prepared.source.model, call, prepared.space, prepared.kept)
    untracked = [n for n in prepared.effects.buffers if f"weight:{n}" not in graph.updates]
    if untracked and prepared.effects.buffers_matter:
        raise CaptureError(f"forward sets the buffer {untracked[0]} in a way that a trace misses")
    if tied := _tied(prepared, graph):
        return traced(tied)
    check, device = prepared.range_check(graph), prepared.source.device
    try:
        edges = check_graph(check, graph, layout, device, prepared.exact_tolerance)
    except TraceMismatchError:
        # A trace kept from other ranges may have taken a branch that these never do.
        if not traces.forget_if_of_other_sizes(call, prepared.space, prepared.kept):
            raise
        return traced(prepared)
    return prepared, graph, layout, edges


def _call_to_trace(prepared: PreparedModel) -> Call:
    """At sizes of 2 or more: a trace at 0 or 1 would take the special case for the rule."""
    point = prepared.example.point
    if min(point.values(), default=2) >= 2:
        return prepared.example.call
    own = prepared.space.profiles[prepared.space.profile_for(point)]
    profile = max(
        (own, *prepared.space.profiles), key=lambda p: sum(s.max >= 2 for s in p.values())
    )
    wider = {
        name: span.nearest(
            point[name] if point[name] >= 2 else max(span.min + span.step * (span.min < 2), 2)
        )
        for name, span in profile.items()
    }
    return prepared.range_check().sample(wider).call


def _tied(prepared: PreparedModel, graph: Graph) -> PreparedModel | None:
    space, notices = prepared.space, []
    for *pair, condition in implied_ties(graph, prepared.space):
        places = [prepared.space.places(name)[0] for name in pair]
        first, second = (str(space.axes[owner][axis]) for owner, axis in places)
        if first != second:
            notices.append(
                f"{condition.line} needs {prepared.space.describe(pair[0])} and "
                f"{prepared.space.describe(pair[1])} to be equal, so they are tied."
            )
            space = space.tied(first, second)
    point = space.point_of(prepared.example.call.shapes)
    if not notices or point is None:
        return None
    return replace(
        prepared,
        space=space,
        example=replace(prepared.example, point=point),
        calibration=fitted(prepared.source.calibration, space),
        notices=(*prepared.notices, *notices),
    )
