"""Applies the chosen precision to an engine's graph, and remembers what stayed in float32."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np
import onnx

from nbtrt.onnx_graph import OnnxGraph
from nbtrt.precision import half, int8
from nbtrt.precision.sensitivity import sensitive_nodes
from nbtrt.runtime.preview import MissingKernel

Feeds = Callable[[], Iterable[dict[str, np.ndarray]]]


class Precision:
    def __init__(self, name: str) -> None:
        self.name = name
        self.kept: dict[str, str] = {}  # node names, with the reason
        self.lowered: set[str] = set()
        self._judged: set[str] = set()

    def apply(self, model: OnnxGraph, feeds: Feeds, is_pinned: Callable[[str], bool]) -> OnnxGraph:
        """`feeds` gives real inputs of the float32 graph; `is_pinned` takes a node's name."""
        if self.name == "fp32":
            return model
        types = model.element_types()
        nodes = [node for node in half.candidates(model, types) if not is_pinned(node.name)]
        if self.name == "int8":
            nodes = [node for node in nodes if node.op_type in int8.QUANTISED]
        self.lowered -= {node.name for node in model.proto.graph.node}
        if not nodes:
            return model
        if self.name != "int8":
            self._judge(model, types, nodes, feeds)
        low = {node.name for node in nodes if node.name not in self.kept}
        self.lowered |= low
        if self.name == "int8":
            return int8.quantised(model, low, feeds())
        return half.narrowed(model, types, low, half.DTYPES[self.name])

    def _judge(
        self, model: OnnxGraph, types: dict[str, int], nodes: list[onnx.NodeProto], feeds: Feeds
    ) -> None:
        if self._judged.issuperset(node.name for node in nodes):
            return
        try:
            self.kept |= sensitive_nodes(model, types, nodes, half.DTYPES[self.name], feeds())
        except MissingKernel:
            why = "ONNX Runtime cannot run its engine's graph, so its values are unknown"
            self.kept |= dict.fromkeys((node.name for node in nodes), why)
        self._judged.update(node.name for node in nodes)
