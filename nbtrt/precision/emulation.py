"""Shows float16 and bfloat16 on a CPU: computes in float32, and rounds after every node.

ONNX Runtime lacks most bfloat16 kernels, and runs float16 chains in float32 without rounding in
between, which would hide an overflow.
"""

from __future__ import annotations

import onnx
import torch
from onnx import TensorProto

from nbtrt.onnx_graph import ONNX_TYPES, OnnxGraph, cast_node

LOW = (torch.float16, torch.bfloat16)
_LOW_TYPES = {ONNX_TYPES[dtype] for dtype in LOW}


def _mentions_low_precision(graph: onnx.GraphProto) -> bool:
    declared = [value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)]
    casts = [a.i for node in graph.node if node.op_type == "Cast" for a in node.attribute]
    stored = [tensor.data_type for tensor in graph.initializer]
    return not _LOW_TYPES.isdisjoint(declared + casts + stored)


def rounded(source: str, result: str, low_type: int, name: str) -> list[onnx.NodeProto]:
    """Nodes that round a float32 tensor to a low type and widen it again."""
    return [
        cast_node(source, f"{result}/narrow", low_type, f"{name}/narrow"),
        cast_node(f"{result}/narrow", result, TensorProto.FLOAT, f"{name}/widen"),
    ]


def with_explicit_rounding(model: OnnxGraph) -> OnnxGraph:
    """A float32 graph with the same roundings; `model` itself if it has no low precision."""
    if not _mentions_low_precision(model.proto.graph):
        return model
    types = model.element_types()
    result = model.copy()
    graph = result.proto.graph
    del graph.value_info[:], graph.initializer[:]
    result.weights.clear()
    for initializer in model.proto.graph.initializer:
        tensor = model.constant(initializer)
        result.add_constant(initializer.name, tensor.float() if tensor.dtype in LOW else tensor)
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type in _LOW_TYPES:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    nodes = []
    for node in graph.node:
        nodes.append(node)
        _widen_attributes(node, model)
        for index, name in enumerate(node.output):
            if types.get(name) in _LOW_TYPES:
                node.output[index] = f"{name}/exact"
                nodes += rounded(node.output[index], name, types[name], f"{node.name}/{index}")
    result.set_nodes(nodes)
    return result


def _widen_attributes(node: onnx.NodeProto, model: OnnxGraph) -> None:
    for attribute in node.attribute:
        if attribute.name in ("to", "dtype") and attribute.i in _LOW_TYPES:
            attribute.i = TensorProto.FLOAT
        if attribute.HasField("t") and attribute.t.data_type in _LOW_TYPES:
            wide = model.constant(attribute.t).float().numpy()
            attribute.t.CopyFrom(onnx.numpy_helper.from_array(wide))
