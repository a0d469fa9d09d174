"""Chooses ranges for the sizes that Dynamo has left dynamic, to which it gives no bounds."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nbtrt.compile_backend.graph_module import Inputs
from nbtrt.core.torch_private import dynamo
from nbtrt.shapes.spec import AxisSpec, Spec

Spans = dict[str, tuple[int, int]]  # by the expression of a size
_ROOM, _BATCH_ROOM, _LEAST_BATCH, _LEAST_TOKENS = 2, 4, 32, 128


def sizes_in(inputs: Inputs, args: Sequence[Any]) -> dict[str, int]:
    """Return the value of each dynamic size in a call."""
    return {name: args[place].shape[axis] for name, (place, axis) in inputs.axes.items()}


def fits(sizes: Mapping[str, int], spans: Spans) -> bool:
    """Return whether these sizes lie within the spans."""
    return all(low <= sizes[name] <= high for name, (low, high) in spans.items())


def candidates(
    inputs: Inputs, sizes: Mapping[str, int], earlier: Spans, wanted: Mapping[str, Spec]
) -> Iterator[Spans]:
    """Yield spans to try: with room to grow, with the sizes so far, and with this call's alone.

    `wanted` are the user's specs. A range among them replaces the room, if it holds the call.
    """
    roomy, seen = Spans(), Spans()
    for tensor, shape in inputs.shapes.items():
        for axis, symbolic in enumerate(shape):
            if (name := dynamo.name_of(symbolic)) is None or name in roomy:
                continue
            size, (least, most) = sizes[name], dynamo.bounds_of(symbolic)
            low, high = earlier.get(name, (size, size))
            seen[name] = min(low, size), max(high, size)
            is_batch = name == _batch(inputs)
            own = _asked(wanted, tensor, axis, is_batch)
            room = max(_BATCH_ROOM * size, _LEAST_BATCH) if is_batch else _ROOM * size
            if not (
                is_batch
                or dynamo.traced_value(inputs.nodes[inputs.data[tensor]]).is_floating_point()
            ):
                room = max(room, _LEAST_TOKENS)
            if own and own[0].min is not None and own[0].min <= size <= (own[0].max or 0):
                least, room = max(least, own[0].min), own[0].max or 0
            elif name in earlier and size <= high:
                room = high
            roomy[name] = min(max(least, 1), size), int(min(room, most))
    exact = {name: (size, size) for name, size in sizes.items()}
    yield from {str(spans): spans for spans in (roomy, seen, exact)}.values()


def _asked(wanted: Mapping[str, Spec], tensor: str, axis: int, is_batch: bool) -> Spec:
    """Return the user's spec for one axis, in a tuple that is empty if there is none."""
    return wanted.get("batch", ())[:is_batch] or wanted.get(tensor, ())[axis : axis + 1]


def _batch(inputs: Inputs) -> str | None:
    firsts = (shape[0] for shape in inputs.shapes.values() if shape)
    return dynamo.name_of(next(firsts, 0))


def specs_for(
    inputs: Inputs, args: Sequence[Any], spans: Spans, wanted: Mapping[str, Spec]
) -> dict[str, Spec]:
    """Return `convert`'s shapes for these spans, tuned for the user's opt or else for the call."""
    opts: dict[str | None, int] = {}
    for tensor, shape in inputs.shapes.items():
        for at, name in enumerate(map(dynamo.name_of, shape)):
            for own in _asked(wanted, tensor, at, name == _batch(inputs)):
                opts |= {name: own.opt} if own.opt else {}

    def axis(symbolic: Any, real: int) -> AxisSpec:
        name = dynamo.name_of(symbolic)
        if name is None or spans[name] == (real, real):
            return AxisSpec(real, real, real)
        label = "batch" if name == _batch(inputs) else re.sub(r"\W+|^(?=\d)", "_", name)
        low, high = spans[name]
        return AxisSpec(low, min(max(opts.get(name, real), low), high), high, label)

    shapes = inputs.shapes.items()
    specs = {n: tuple(map(axis, shape, args[inputs.data[n]].shape)) for n, shape in shapes}
    return {name: spec for name, spec in specs.items() if any(each.name for each in spec)}
