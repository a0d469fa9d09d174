"""Shows float16 and bfloat16 on a CPU: computes in float32, and rounds after every node.

ONNX Runtime lacks most bfloat16 kernels, and runs float16 chains in float32 without rounding in
between, which would hide an overflow.
"""

from __future__ import annotations

import onnx
from onnx import TensorProto

from nbtrt.onnx_edit import Edit, only_reader
from nbtrt.onnx_graph import LOW, ONNX_TYPES, OnnxGraph, cast_node, mentioned_types
from nbtrt.optimise.attention import find_scores
from nbtrt.precision.half import MOVING

_LOW_TYPES = {ONNX_TYPES[dtype] for dtype in LOW}


def _rounded(source: str, result: str, low_type: int, name: str) -> list[onnx.NodeProto]:
    return [
        cast_node(source, f"{result}/narrow", low_type, f"{name}/narrow"),
        cast_node(f"{result}/narrow", result, TensorProto.FLOAT, f"{name}/widen"),
    ]


def with_explicit_rounding(model: OnnxGraph) -> OnnxGraph:
    """A float32 graph with the same roundings; `model` itself if it has no low precision."""
    if _LOW_TYPES.isdisjoint(mentioned_types(model.proto.graph)):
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
    # The fused attention kernel reads its scores straight from a float32 accumulator.
    exact = set()
    for scores in find_scores(Edit(model)) if model.has("Softmax") else ():
        if only_reader(scores.product.outputs[0], "Cast"):
            exact.add(scores.product.outputs[0].name)
    nodes = []
    for node in graph.node:
        nodes.append(node)
        _widen_attributes(node, model)
        for index, name in enumerate(node.output if node.op_type not in MOVING else ()):
            if types.get(name) in _LOW_TYPES and name not in exact:
                node.output[index] = f"{name}/exact"
                nodes += _rounded(node.output[index], name, types[name], f"{node.name}/{index}")
    result.set_nodes(nodes)
    return result


def _widen_attributes(node: onnx.NodeProto, model: OnnxGraph) -> None:
    for attribute in node.attribute:
        if attribute.name in ("to", "dtype") and attribute.i in _LOW_TYPES:
            attribute.i = TensorProto.FLOAT
        if attribute.HasField("t") and attribute.t.data_type in _LOW_TYPES:
            wide = model.constant(attribute.t).float().numpy()
            attribute.t.CopyFrom(onnx.numpy_helper.from_array(wide))
