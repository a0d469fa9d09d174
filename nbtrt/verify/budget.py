"""Limits what a check may cost. docs/methods.md states the limits."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import torch

from nbtrt.core.memory import elements_that_fit
from nbtrt.ir.graph import Graph
from nbtrt.shapes.ranges import Point, corner
from nbtrt.shapes.sizes import symbols_in
from nbtrt.shapes.space import ShapeSpace

# The most elements that one check may compute: in all (ResNet-50 on 32 images), and in one tensor.
_TOTAL_ELEMENTS, _TENSOR_ELEMENTS = 2**30 * 1.25, 2**26
_INPUT_ELEMENTS = 2**23  # where there is no graph to tell what becomes of them
# How many of its size are alive at once: for a value inside, and for one that is kept and compared.
_INNER_COPIES, _OUTER_COPIES = 6, 24
# The share of those limits for the samples of which there are many, or that are measured closely.
# Without a graph, an input may be token ids, each of which becomes thousands of elements.
SMALL_SHARE, SMALL_INPUT_SHARE = 2**-5, 2**-12
# For a size at which the model must be run, or else the range be refused.
UTMOST_SHARE = 4


def tensor_limit(device: torch.device, share: float = 1.0) -> float:
    """Return the most elements that one tensor may have in a check on that device."""
    return min(_TENSOR_ELEMENTS * share, elements_that_fit(_INNER_COPIES, device))


def affordability(
    space: ShapeSpace, example: Point, graph: Graph | None, device: torch.device, share: float = 1.0
) -> Callable[[Point], bool]:
    """Return a function that says whether a check at a point is affordable.

    It is if it stays within `share` of the limits, or within twice the example's cost.
    """
    inner, outer = tensor_limit(device, share), elements_that_fit(_OUTER_COPIES, device)

    def cost(point: Point) -> float:
        given = sum(map(math.prod, space.shapes_at(point).values()))
        if graph is None:
            return given / min(_INPUT_ELEMENTS * share, outer)
        counts = element_counts(graph, point)
        every = [*counts.values(), *_score_counts(graph, point)]
        returned = sum(counts.get(name, 0) for name in graph.needed_at_end)
        return max(
            sum(every) / (_TOTAL_ELEMENTS * share),
            max(every, default=0) / inner,
            max(given, returned) / outer,
        )

    limit = max(1.0, 2 * cost(example))
    return lambda point: cost(point) <= limit


def element_counts(graph: Graph, point: Point) -> dict[str, int]:
    """Return the number of elements in each input and each op's result, at that point.

    A size that depends on data counts at its max, and a value of unknown size as 0.
    """
    sizes = point | corner(graph.data_ranges, "max")
    names = (*graph.inputs, *(name for op in graph.ops for name in op.results))
    counts = {
        kind: kind.numel_at(sizes)
        for kind in {graph.types[name] for name in names}
        if set().union(*map(symbols_in, kind.shape)) <= sizes.keys()
    }
    return {name: counts.get(graph.types[name], 0) for name in names}


def _score_counts(graph: Graph, point: Point) -> Iterator[int]:
    """Yield the number of scores in each attention op: one for each query and key.

    Attention is one op, but the preview holds its scores in memory.
    """
    for op in graph.ops:
        is_attention = op.is_built_in and "attention" in str(op.target) and op.argument("key")
        if is_attention and graph.symbols_of(op) <= point.keys():
            query, key = (
                graph.types[op.argument(n).name].shape_at(point) for n in ("query", "key")
            )
            yield math.prod(query[:-1]) * key[-2]
