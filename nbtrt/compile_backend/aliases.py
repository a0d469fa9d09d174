"""Lays out a graph's results as torch does: later code may take a view of one, or write to it."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from nbtrt.compile_backend.graph_module import Inputs
from nbtrt.core.torch_private import dynamo
from nbtrt.core.torch_private.tensor_internals import storage_id

_Layout = tuple[tuple[int, ...], tuple[int, ...], int]  # the shape, the strides and the offset
_REMEMBERED = 4096


class _Group(NamedTuple):
    """Results that share memory."""

    source: int | None  # the place of the input whose memory it is
    start: int  # that input's offset in the trace
    layouts: dict[int, _Layout]  # by the results' places


class Aliases:
    """The strides of a graph's results, and which share memory with an input or one another."""

    def __init__(self, graph: fx.Graph, inputs: Inputs) -> None:
        self._symbols = inputs.symbols
        self._given = [*map(dynamo.traced_value, inputs.nodes)]
        results: Any = graph.output_node().args[0]
        self._made: list[Any] = [x and dynamo.traced_value(x) for x in results]
        sources = {storage_id(x): at for at, x in enumerate(self._given) if _is_dense(x)}
        groups = defaultdict[int, list[int]](list)
        for place in (place for place, x in enumerate(self._made) if _is_dense(x)):
            groups[storage_id(self._made[place])].append(place)
        self._groups = [(sources.get(key), places) for key, places in groups.items()]
        self._groups_at = functools.lru_cache(_REMEMBERED)(self._laid_out)  # sympy is slow

    def restored(self, results: Sequence[Any], args: Sequence[Any]) -> tuple[Any, ...]:
        """Return the results, with their strides, and with those that are views made so again."""
        results = list(results)
        for source, start, layouts in self._groups_at(*(args[at] for at in self._symbols.values())):
            if source is not None:
                base = args[source].detach()  # no result of an engine's graph has a gradient
                shift = base.storage_offset() - start
            elif len(layouts) > 1 or any(results[p].stride() != x[1] for p, x in layouts.items()):
                base, shift = _filled([results[place] for place in layouts], [*layouts.values()]), 0
            else:
                continue
            for place, (shape, strides, offset) in layouts.items():
                if results[place].dtype is base.dtype:
                    results[place] = base.as_strided(shape, strides, offset + shift)
        return tuple(results)

    def _laid_out(self, *sizes: int) -> list[_Group]:
        symbols, found = dict(zip(self._symbols, sizes, strict=True)), []
        for source, places in self._groups:
            with contextlib.suppress(KeyError):  # its layout depends on data
                start = 0 if source is None else _layout(self._given[source], symbols)[2]
                layouts = {place: _layout(self._made[place], symbols) for place in places}
                found.append(_Group(source, start, layouts))
        return found


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


def _layout(fake: torch.Tensor, symbols: dict[str, int]) -> _Layout:
    shape, strides = (
        tuple(dynamo.value_at(x, symbols) for x in xs) for xs in (fake.shape, fake.stride())
    )
    return shape, strides, dynamo.value_at(fake.storage_offset(), symbols)


def _filled(values: list[torch.Tensor], layouts: list[_Layout]) -> torch.Tensor:
    """Return new memory that holds each of the values in its layout."""
    ends = (
        offset + 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, strides, strict=True))
        for shape, strides, offset in layouts
    )
    base = values[0].new_empty(max(ends))
    for value, (shape, strides, offset) in zip(values, layouts, strict=True):
        once = tuple(slice(None if step else 1) for step in strides)  # of an expanded axis
        if value.dtype is base.dtype:
            base.as_strided(shape, strides, offset)[once].copy_(value[once])
    return base
