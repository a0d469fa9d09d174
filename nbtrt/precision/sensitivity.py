"""Finds the nodes that low precision would spoil, by trying each one on real activations."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper

from nbtrt.calls import dtype_name
from nbtrt.onnx_graph import ONNX_TYPES, OnnxGraph
from nbtrt.precision.emulation import rounded
from nbtrt.precision.half import MOVING, data_inputs
from nbtrt.runtime.preview import Session

# Inputs that were not seen may be this much larger than those that were.
_HEADROOM = 4
# A node may lose this many units in the last place of its largest result.
_ALLOWED_ULPS = 8
_PASSING_ON = MOVING | {"Sqrt", "Pow", "Reciprocal"}


class _Probe:
    """The graph plus, for each node, a twin on rounded inputs, and the distance between them."""

    def __init__(
        self, model: OnnxGraph, types: dict[str, int], nodes: Sequence[onnx.NodeProto], low: int
    ) -> None:
        self.model = model.copy()
        self._types, self._low = types, low
        self._nodes: list[onnx.NodeProto] = []
        self._rounded: set[str] = set()
        self.measures: dict[str, str] = {}
        self._zero = self.model.add_constant("probe/zero", torch.tensor(0.0))
        self._huge = self.model.add_constant("probe/huge", torch.tensor(torch.finfo().max))
        self._lost = self.model.add_constant("probe/lost", torch.tensor(1e30))
        wanted = {node.name for node in nodes}
        for node in model.proto.graph.node:
            self._nodes.append(node)
            if node.name in wanted:
                self._measure(node)
        graph = self.model.proto.graph
        del graph.output[:], graph.value_info[:]
        graph.output.extend(
            helper.make_tensor_value_info(name, TensorProto.FLOAT, [])
            for name in self.measures.values()
        )
        self.model.set_nodes(self._nodes)

    def _add(self, kind: str, *inputs: str, **attributes: int) -> str:
        name = f"probe/{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))  # type: ignore[arg-type]
        return name

    def _largest(self, magnitudes: str, of: str) -> str:
        """Ignores elements at which `of` is inf or NaN in float32 already."""
        finite = self._add("LessOrEqual", self._add("Abs", of), self._huge)
        return self._add(
            "ReduceMax", self._add("Where", finite, magnitudes, self._zero), keepdims=0
        )

    def _round(self, name: str) -> str:
        if name not in self._rounded:
            self._rounded.add(name)
            self._nodes += rounded(name, f"{name}/probe", self._low, f"probe/{len(self._nodes)}")
        return f"{name}/probe"

    def _measure(self, node: onnx.NodeProto) -> None:
        places = data_inputs(node, self._types)
        for name in (*(node.input[index] for index in places), *filter(None, node.output)):
            if name not in self.measures:
                self.measures[name] = self._largest(self._add("Abs", name), name)
        if node.op_type in MOVING:
            return
        twin = onnx.NodeProto()
        twin.CopyFrom(node)
        twin.name += "/twin"
        for index in places:
            twin.input[index] = self._round(node.input[index])
        twin.output[:] = [name and f"{name}/twin" for name in node.output]
        self._nodes.append(twin)
        gap = self._add("Abs", self._add("Sub", self._round(twin.output[0]), node.output[0]))
        gap = self._add("Where", self._add("IsNaN", gap), self._lost, gap)
        self.measures[f"error of {node.name}"] = self._largest(gap, node.output[0])


def sensitive_nodes(
    model: OnnxGraph,
    types: dict[str, int],
    nodes: Sequence[onnx.NodeProto],
    dtype: torch.dtype,
    feeds: Iterable[dict[str, np.ndarray]],
) -> dict[str, str]:
    """Which of `nodes` must stay in float32, and why."""
    probe = _Probe(model, types, nodes, ONNX_TYPES[dtype])
    session = Session(probe.model, optimise=False)
    seen = dict.fromkeys(probe.measures, 0.0)
    for feed in feeds:
        for key, value in zip(probe.measures, session.run(feed), strict=True):
            seen[key] = max(seen[key], float(value))
    limits, name = torch.finfo(dtype), dtype_name(dtype)
    producers = {output: node for node in nodes for output in node.output}
    kept: dict[str, str] = {}
    for node in nodes:
        result = seen[node.output[0]]
        peak = max(result, *(seen[node.input[index]] for index in data_inputs(node, types)))
        error = seen.get(f"error of {node.name}", 0.0)
        if peak > limits.max / _HEADROOM:
            kept[node.name] = f"its values reach {peak:.1e}, and {name} ends at {limits.max:.1e}"
        elif 0 < result < limits.tiny * _HEADROOM:
            kept[node.name] = f"its values stay below {result:.1e}, too small for {name}"
        elif error > _ALLOWED_ULPS * limits.eps * result:
            kept[node.name] = f"in {name} it is off by {error:.1e} on values up to {result:.1e}"
            _keep_sources(node, result * _ALLOWED_ULPS, producers, seen, kept)
    return _guarded_by_epsilon(model, nodes, seen, dtype) | kept


def _guarded_by_epsilon(
    model: OnnxGraph, nodes: Sequence[onnx.NodeProto], seen: dict[str, float], dtype: torch.dtype
) -> dict[str, str]:
    """An epsilon matters only on inputs that are rarely seen, so no probe would show its loss.

    What it guards stays in float32 as far as the division or product that brings it back in range.
    """
    scalars = (
        tensor.name for tensor in model.proto.graph.initializer if math.prod(tensor.dims) == 1
    )
    guarded = {
        name: seen[name] for name in scalars if 0 < seen.get(name, 0) < torch.finfo(dtype).tiny
    }
    sources, kept = set(guarded), {}
    for node in nodes:
        if name := next((name for name in node.input if name in guarded), None):
            kept[node.name] = (
                f"it relies on a constant of {guarded[name]:.1e}, too small for {dtype_name(dtype)}"
            )
            if name in sources or node.op_type in _PASSING_ON:
                guarded |= dict.fromkeys(node.output, guarded[name])
    return kept


def _keep_sources(
    node: onnx.NodeProto,
    large: float,
    producers: dict[str, onnx.NodeProto],
    seen: dict[str, float],
    kept: dict[str, str],
) -> None:
    """Where small differences of large values matter, those values must never be rounded."""
    pending, visited = list(node.input), set()
    while pending:
        source = producers.get(name := pending.pop())
        if source is not None and name not in visited and seen[name] > large:
            visited.add(name)
            kept.setdefault(source.name, "a later op needs every digit of its result")
            pending += source.input
