"""Chooses ranges for the sizes that Dynamo has left dynamic, to which it gives no bounds."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from nbtrt.compile_backend.graph_module import Inputs
from nbtrt.core.torch_private import dynamo
from nbtrt.shapes.spec import AxisSpec, Spec

Spans = dict[str, tuple[int, int]]  # by the expression of a size
_ROOM, _BATCH_ROOM, _LEAST_BATCH, _LEAST_TOKENS = 2, 4, 32, 128


def sizes_in(inputs: Inputs, args: Sequence[Any]) -> dict[str, int]:
    """Return the value of each dynamic size in a call."""
    return {name: args[place].shape[axis] for name, (place, axis) in inputs.axes.items()}


def fits(sizes: Mapping[str, int], spans: Spans, batch: Collection[str] | None) -> bool:
    """Return whether these sizes lie within the spans, and those of the batch are equal."""
    is_inside = all(low <= sizes[name] <= high for name, (low, high) in spans.items())
    return is_inside and len({sizes[name] for name in batch or ()}) <= 1


class Axes:
    """The dynamic axes of one call. `wanted` are the user's specs.

    Dynamo may give a mask's rows a size of their own, though the model needs them to equal the
    batch. So first axes count as the `batch` for as long as they have been equal to it: in this
    call, and in those of the `earlier` batch.
    """

    def __init__(
        self,
        inputs: Inputs,
        sizes: Mapping[str, int],
        wanted: Mapping[str, Spec],
        earlier: frozenset[str] | None,
    ) -> None:
        self._inputs, self._sizes, self._wanted = inputs, sizes, wanted
        firsts = [dynamo.name_of(shape[0]) for shape in inputs.shapes.values() if shape]
        self._first = next(iter(firsts), None)
        rows = sizes[self._first] if self._first else None
        equal = frozenset(name for name in firsts if name and sizes[name] == rows)
        self.batch = equal if earlier is None else equal & earlier
        self._places: dict[str, list[tuple[str, int]]] = {}
        for tensor, shape in inputs.shapes.items():
            for axis, name in enumerate(map(self._name_of, shape)):
                if name:
                    self._places.setdefault(name, []).append((tensor, axis))

    def _name_of(self, size: Any) -> str | None:
        name = dynamo.name_of(size)
        return self._first if name in self.batch else name

    def _asked(self, name: str) -> AxisSpec | None:
        """Return the user's spec for an axis, if there is one."""
        own = (self._wanted.get(tensor, ())[at : at + 1] for tensor, at in self._places[name])
        return next(chain(self._wanted.get("batch", ())[: name in self.batch], *own), None)

    def candidates(self, earlier: Spans) -> Iterator[Spans]:
        """Yield spans to try: with room to grow, with the sizes so far, and with this call's alone.

        A range of the user's replaces the room, if it holds the call.
        """
        roomy, seen, exact = Spans(), Spans(), Spans()
        for name, ((tensor, axis), *_) in self._places.items():
            traced = dynamo.traced_value(self._inputs.nodes[self._inputs.data[tensor]])
            size, (least, most) = self._sizes[name], dynamo.bounds_of(traced.shape[axis])
            low, high = earlier.get(name, (size, size))
            seen[name], exact[name] = (min(low, size), max(high, size)), (size, size)
            own = self._asked(name)
            if own and own.min is not None and own.min <= size <= (own.max or 0):
                least, room = max(least, own.min), own.max or 0
            elif name in earlier and size <= high:
                room = high
            elif name in self.batch:
                room = max(_BATCH_ROOM * size, _LEAST_BATCH)
            else:
                room = max(_ROOM * size, 0 if traced.is_floating_point() else _LEAST_TOKENS)
            roomy[name] = min(max(least, 1), size), int(min(room, most))
        yield from {str(spans): spans for spans in (roomy, seen, exact)}.values()

    def specs(self, args: Sequence[Any], spans: Spans) -> dict[str, Spec]:
        """Return `convert`'s shapes for these spans, tuned for the user's opt or for the call."""

        def axis(symbolic: Any, real: int) -> AxisSpec:
            name = self._name_of(symbolic)
            if name is None or spans[name] == (real, real):
                return AxisSpec(real, real, real)
            label = "batch" if name in self.batch else re.sub(r"\W+|^(?=\d)", "_", name)
            (low, high), own = spans[name], self._asked(name)
            return AxisSpec(low, min(max((own and own.opt) or real, low), high), high, label)

        specs = {
            name: tuple(map(axis, shape, args[self._inputs.data[name]].shape))
            for name, shape in self._inputs.shapes.items()
        }
        return {name: spec for name, spec in specs.items() if any(each.name for each in spec)}
