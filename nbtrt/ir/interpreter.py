"""Runs a graph's ops in torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch

from nbtrt.core import interrupts
from nbtrt.ir.graph import Graph, Op, RunDevice, Value, transform, walk
from nbtrt.shapes.sizes import Size, evaluate

Values = dict[str, torch.Tensor]


class Step(Protocol):
    """Anything that reads and writes named values: an op, or an engine."""

    @property
    def inputs(self) -> Sequence[str]: ...
    @property
    def results(self) -> Sequence[str]: ...


def resolve(
    leaf: Any, values: Mapping[str, Any], sizes: Mapping[str, Any], device: torch.device
) -> Any:
    if isinstance(leaf, Value):
        return values[leaf.name]
    if isinstance(leaf, Size):
        return evaluate(leaf, sizes)
    return device if isinstance(leaf, RunDevice) else leaf


def call_op(
    op: Op, values: Mapping[str, Any], sizes: Mapping[str, Any], device: torch.device
) -> list[Any]:
    args, kwargs = transform((op.args, op.kwargs), lambda x: resolve(x, values, sizes, device))
    return list(walk(op.target(*args, **kwargs)))


def named_results(op: Op, results: Sequence[Any]) -> Values:
    pairs = zip(op.outputs, results, strict=False)
    return {name: result for name, result in pairs if name and name not in op.unused}


def run_op(op: Op, values: Values, sizes: dict[str, Any], device: torch.device) -> None:
    """Run one op, adding its results to `values` and the sizes that it reveals to `sizes`."""
    interrupts.checkpoint()
    results = call_op(op, values, sizes, device)
    if op.results and len(results) != len(op.outputs):
        raise ValueError(f"{op.target} gives {len(results)} results, not {len(op.outputs)}")
    values.update(named_results(op, results))
    for name, index, axis in op.binds:
        sizes[name] = results[index] if axis is None else results[index].shape[axis]


def last_uses(steps: Sequence[Step], kept: Iterable[str]) -> list[list[str]]:
    """For each step, the values that can be freed after it."""
    seen, freed = set(kept), []
    for step in reversed(steps):
        freed.append([n for n in dict.fromkeys((*step.inputs, *step.results)) if n not in seen])
        seen.update(freed[-1])
    return freed[::-1]


def run_graph(
    graph: Graph,
    inputs: Sequence[torch.Tensor],
    point: Mapping[str, int],
    device: torch.device,
    after_op: Callable[[Op, Values, dict[str, Any]], None] | None = None,
) -> list[Any]:
    """The graph's outputs, all computed by torch. `after_op` may read or replace results."""
    values = {name: tensor.to(device) for name, tensor in graph.constants.items()}
    values.update(zip(graph.inputs, (x.to(device) for x in inputs), strict=True))
    sizes = dict(point)
    for op, freed in zip(graph.ops, last_uses(graph.ops, graph.needed_at_end), strict=True):
        run_op(op, values, sizes, device)
        if after_op:
            after_op(op, values, sizes)
        for name in freed:
            del values[name]
    return [resolve(leaf, values, sizes, device) for leaf in graph.outputs]
