"""What an engine's inputs and outputs need: names, and bounds on sizes that depend on data."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nbtrt.core.structure import TreeSpec
from nbtrt.ir.graph import Graph
from nbtrt.shapes.ranges import Profile, Range, bounds

# Ops whose result has no more rows than their largest input has elements.
_SELECTING = ("nonzero", "index", "masked_select", "unique", "nms", "argwhere", "where")


def with_data_ranges(graph: Graph, profiles: Sequence[Profile]) -> list[dict[str, Range]]:
    """The profiles, plus a range for each size that depends on data and has a bound."""
    full = [{**profile, **graph.data_ranges} for profile in profiles]
    for op in graph.ops:
        new = [name for name, _, axis in op.binds if axis is not None and name not in full[0]]
        if not (new and op.origin and any(word in op.origin.op for word in _SELECTING)):
            continue
        if not graph.symbols_of(op) - set(new) <= full[0].keys():
            continue
        counted = op.inputs[1:] if op.origin.op == "aten.index" else op.inputs  # the masks
        for profile in full:
            shapes = (graph.types[name].shape for name in counted)
            most = max(math.prod(bounds(size, profile)[1] for size in shape) for shape in shapes)
            profile.update(dict.fromkeys(new, Range(0, (most + 1) // 2, most)))
    return full


def port_labels(
    graph: Graph, layout: TreeSpec, inputs: Sequence[str], outputs: Sequence[str]
) -> dict[str, str]:
    """Names for the model's own inputs and outputs: those given, or else their paths."""
    labels = dict(zip(graph.inputs, inputs or graph.inputs, strict=True))
    for index, (path, value) in enumerate(graph.results(layout).items()):
        label = outputs[index] if index < len(outputs) else path
        labels.setdefault(value.name, f"output.{label}" if label in labels.values() else label)
    return labels
