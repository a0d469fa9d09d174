"""Gives a decoder a profile for its steps, and ranges for longer texts than its run had."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

import torch

from nbtrt.conversion.call_log import CallLog, Form
from nbtrt.conversion.prepared import PreparedModel
from nbtrt.core import limits
from nbtrt.core.calls import Call
from nbtrt.core.conventions import LONGEST_TEXT, is_cache
from nbtrt.ir.cache_ops import LENGTH_AXIS
from nbtrt.ir.graph import Graph
from nbtrt.runtime.dispatch import Site
from nbtrt.shapes import samples
from nbtrt.shapes.learning import CACHE_AXIS, histories_of
from nbtrt.shapes.ranges import Point, Range, corner
from nbtrt.shapes.sizes import Size
from nbtrt.shapes.space import Place, ShapeSpace

_USUAL_PROMPT, _SHORT_PAST = 128, 8
_LENGTHS = ((2, 1), (3, 1), (4, LENGTH_AXIS))  # the axis that counts tokens, by a tensor's rank


def with_a_profile_for_one_row(space: ShapeSpace, graph: Graph) -> ShapeSpace:
    """Add a profile for steps that write one row of a cache in place.

    Only where it knows that there is one query does TensorRT read the cache without a copy.
    """
    writes = (op for op in graph.ops if op.target is torch.ops.nbtrt.write_rows.default)
    counts = {graph.types[op.args[2].name].shape[LENGTH_AXIS] for op in writes}
    names = {n.args[0] for n in counts if isinstance(n, Size) and n.op == "symbol"}
    if len(names) != 1 or not names <= space.profiles[0].keys():
        return space
    (name,) = names
    mixed = [profile for profile in space.profiles if profile[name].min == 1]
    if not mixed or any(profile[name].max == 1 for profile in mixed):
        return space

    def for_prompts(span: Range) -> Range:
        return span if span.opt > 1 else replace(span, opt=span.nearest(_USUAL_PROMPT))

    prompts = (profile | {name: for_prompts(profile[name])} for profile in space.profiles)
    return replace(space, profiles=(*prompts, mixed[0] | {name: Range.fixed(1)}))


def source_lengths(log: CallLog, missed: Mapping[Site, Sequence[Call]]) -> frozenset[int]:
    """Return the lengths of the texts that an encoder was given, if a decoder reads its results."""
    firsts = [form.calls[0] for _, form in log.each_form()]
    has_cache = [any(map(is_cache, call.arguments)) for call in firsts]
    lengths = set[int]()
    for (_, form), call, decodes in zip(log.each_form(), firsts, has_cache, strict=True):
        if any(has_cache) and not decodes:
            ids = [p for p, x in call.tensors.items() if (x.dim(), x.dtype) == (2, torch.int64)]
            lengths.update(shapes[path][1] for shapes in form.shapes for path in ids[:1])
    in_the_run = lengths - {1}
    # A call that missed has its text's length where the run's calls of that site had theirs.
    for site, form in log.each_form():
        places = _source_axes(form.calls, in_the_run)
        for call, (path, axis) in itertools.product(missed.get(site, ()), places):
            lengths.update(call.shapes.get(path, ())[axis : axis + 1])
    return frozenset(lengths - {1})


def _source_axes(calls: Sequence[Call], lengths: Set[int]) -> list[Place]:
    """Return the axes that have had the length of an encoder's text in every real call."""
    histories = histories_of([call.shapes for call in calls if not call.is_derived])
    return [
        (path, axis)
        for (path, axis), sizes in histories.items()
        if (len(calls[0].shapes[path]), axis) in _LENGTHS and set(sizes) <= lengths
    ]


def with_another_source(form: Form, lengths: Set[int]) -> Form:
    """Add a call on a longer text for the encoder, if the form had only one length of those."""
    call, axes = form.calls[0], _source_axes(form.calls, lengths)
    if len({each.shapes[path][axis] for each in form.calls for path, axis in axes}) != 1:
        return form
    shapes = {
        path: [size + ((path, axis) in axes) for axis, size in enumerate(shape)]
        for path, shape in call.shapes.items()
    }
    return replace(form, calls=[*form.calls, samples.resized(call, shapes)])


def for_longer_texts(
    prepared: PreparedModel,
    graph: Graph,
    calls: Sequence[Call],
    chosen: Set[str],
    sources: Set[int],
) -> PreparedModel:
    """Widen the lengths of a decoder or its encoder, but for those that the user has `chosen`.

    They go as far as the model runs and `limits.DECODING_BYTES` allows.
    """
    for wider in _wider_spaces(prepared, graph, calls, chosen, sources):
        corners = [corner(profile, "max") for profile in wider.profiles]
        if wider == prepared.space:
            break
        if max(_memory_at(graph, point) for point in corners) <= limits.DECODING_BYTES:
            trial = replace(prepared, space=wider)
            if all(map(trial.range_check(graph).works, corners)):
                return trial
    return prepared


class _Axes(NamedTuple):
    """The axes of a decoder's or an encoder's space that count tokens, and that may be widened."""

    prompt: list[str]  # the new tokens of a call
    past: str  # those before them: a growing cache's length, or a position that is a number
    source: set[str]  # an encoder's text


def _axes_of(
    space: ShapeSpace, calls: Sequence[Call], free: Set[str], sources: Set[int], is_static: bool
) -> _Axes:
    first, has_steps = space.profiles[0], len(space.profiles) > 1
    positions = (name for name, span in first.items() if span.min == 0 and has_steps and is_static)
    source = {str(space.axes[path][axis]) for path, axis in _source_axes(calls, sources)} & free
    points = [point for call in calls if (point := space.point_of(call.shapes))]

    def is_one_in_some_calls(name: str) -> bool:
        return 1 in (sizes := {point[name] for point in points}) and len(sizes) > 1

    named = (name for name in free - source if name.startswith("seq") and (is_static or has_steps))
    past = CACHE_AXIS if CACHE_AXIS in first else next(positions, "")
    return _Axes([*filter(is_one_in_some_calls, named)], past, source)


def _wider_spaces(
    prepared: PreparedModel,
    graph: Graph,
    calls: Sequence[Call],
    chosen: Set[str],
    sources: Set[int],
) -> Iterator[ShapeSpace]:
    """Yield the space for texts of ever fewer tokens."""
    space, first = prepared.space, prepared.space.profiles[0]
    if len(space.profiles) > 2 or not chosen.isdisjoint(space.axes):
        return
    fixed_length, free = static_length(graph), first.keys() - chosen
    axes = _axes_of(space, calls, free, sources, bool(fixed_length))
    length = fixed_length or _longest_text(prepared.source.model)
    while length > 1 and (fixed_length or axes.past or axes.source):
        profiles = [dict(profile) for profile in space.profiles]
        for profile, name in itertools.product(profiles, axes.source):
            profile[name] = _up_to(replace(profile[name], min=1, step=1), length)
        # A profile's maxima must hold together, so a long past would leave a new prompt no room.
        past, for_prompts = first.get(axes.past), profiles[0]
        if axes.prompt and past and past.min == 0 and past.max > max(length // 2, _SHORT_PAST):
            profiles.insert(1, for_prompts := for_prompts | {axes.past: Range(0, 0, 2)})
        room = length - (for_prompts[axes.past].max if past else 0)
        for_prompts |= {name: _up_to(first[name], room) for name in axes.prompt}
        if axes.past in free - axes.source:
            profiles[-1][axes.past] = _up_to(profiles[-1][axes.past], length - 1)
        yield replace(space, profiles=tuple(profiles))
        length //= 2


def static_length(graph: Graph) -> int:
    """Return the length of the caches that the graph writes into, or 0 if there is no one such."""
    written = (graph.types[name].shape for name in graph.updates)
    # The heads may come before the length or after it, and there are fewer of them.
    inner = (shape[1:3] for shape in written if len(shape) == 4)
    lengths = {max(a, b) if isinstance(a, int) and isinstance(b, int) else 0 for a, b in inner}
    return lengths.pop() if len(lengths) == 1 else 0


def _up_to(span: Range, size: int) -> Range:
    return replace(span, max=span.max + max(size - span.max, 0) // span.step * span.step)


def _longest_text(model: object) -> int:
    config = getattr(model, "config", None)
    stated = (getattr(config, name, None) for name in LONGEST_TEXT)
    return next((n for n in stated if isinstance(n, int) and n > 0), limits.DECODING_TOKENS)


def _memory_at(graph: Graph, point: Point) -> float:
    """Estimate a call's bytes: its inputs and results, and twice the largest tensor in between."""
    if any(op.binds for op in graph.ops):
        return math.inf
    sizes = {n: kind.numel_at(point) * kind.dtype.itemsize for n, kind in graph.types.items()}
    inside = [sizes[name] for op in graph.ops for name in op.results]
    for op in graph.ops:
        if op.target is torch.ops.aten.scaled_dot_product_attention.default:
            query, key = (graph.types[x.name].shape_at(point) for x in op.args[:2])
            inside.append(4 * math.prod(query[:-1]) * key[-2])  # its scores, if it is not fused
    ends = {*graph.inputs, *graph.needed_at_end} - set(graph.updates.values())
    return sum(sizes[name] for name in ends) + 2 * max(inside, default=0)
