"""Moves a float32 graph to float16 or bfloat16, node by node, keeping its inputs and outputs."""

from __future__ import annotations

from collections.abc import Set

import onnx
import torch
from onnx import TensorProto

from nbtrt.onnx_graph import ONNX_TYPES, OnnxGraph, cast_node

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_BFLOAT16_OPSET = 22  # the first in which Conv and the pools take it

# Nodes that move or select values without changing them.
MOVING = frozenset(
    [
        "Concat",
        "DepthToSpace",
        "Expand",
        "Flatten",
        "Gather",
        "GatherElements",
        "GatherND",
        "Identity",
        "MaxPool",
        "Pad",
        "ReduceMax",
        "ReduceMin",
        "Relu",
        "Reshape",
        "Slice",
        "SpaceToDepth",
        "Split",
        "Squeeze",
        "Tile",
        "Transpose",
        "Unsqueeze",
        "Where",
    ]
)
_COMPUTING = frozenset(
    [
        "Abs",
        "Add",
        "AveragePool",
        "BatchNormalization",
        "Clip",
        "Conv",
        "ConvTranspose",
        "Div",
        "Einsum",
        "Elu",
        "Erf",
        "Exp",
        "Gelu",
        "Gemm",
        "GlobalAveragePool",
        "GlobalMaxPool",
        "HardSigmoid",
        "HardSwish",
        "InstanceNormalization",
        "LayerNormalization",
        "LeakyRelu",
        "MatMul",
        "Max",
        "Min",
        "Mul",
        "Neg",
        "Pow",
        "PRelu",
        "Reciprocal",
        "ReduceMean",
        "ReduceSum",
        "Resize",
        "Selu",
        "Sigmoid",
        "Softmax",
        "Softplus",
        "Sqrt",
        "Sub",
        "Tanh",
    ]
)


def data_inputs(node: onnx.NodeProto, types: dict[str, int]) -> list[int]:
    """Which of the node's inputs change type with it. Resize's scales are float32 by definition."""
    names = node.input[:1] if node.op_type == "Resize" else node.input
    return [index for index, name in enumerate(names) if types.get(name) == TensorProto.FLOAT]


def candidates(model: OnnxGraph, types: dict[str, int]) -> list[onnx.NodeProto]:
    """The nodes that may run in low precision.

    Coordinates and masks that come from sizes alone stay float32: float16 cannot count past 2048.
    """
    graph = model.proto.graph
    data = {value.name for value in graph.input if value.type.tensor_type.shape.dim}
    weights = {tensor.name for tensor in graph.initializer if len(tensor.dims) > 1}
    found = []
    for node in graph.node:
        is_layout = node.op_type in MOVING and node.input[0] in weights
        if node.op_type in ("Shape", "Size") or not (is_layout or data.intersection(node.input)):
            continue
        (data if data.intersection(node.input) else weights).update(node.output)
        is_float = all(types.get(name) == TensorProto.FLOAT for name in node.output if name)
        if is_float and node.op_type in MOVING | _COMPUTING:
            found.append(node)
    return found


def narrowed(
    model: OnnxGraph, types: dict[str, int], low: Set[str], dtype: torch.dtype
) -> OnnxGraph:
    """The graph with the nodes named in `low` running in `dtype`."""
    result = model.copy()
    graph = result.proto.graph
    del graph.value_info[:]
    constants = {tensor.name: tensor for tensor in model.proto.graph.initializer}
    narrow: dict[str, str] = {}
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        if node.name not in low:
            if node.op_type in ("Shape", "Size"):
                node.input[0] = narrow.get(node.input[0], node.input[0])
            nodes.append(node)
            continue
        for index in data_inputs(node, types):
            name = node.input[index]
            if name not in narrow:
                narrow[name] = f"{name}/low"
                if name in constants:
                    result.add_constant(narrow[name], model.constant(constants[name]).to(dtype))
                else:
                    nodes.append(
                        cast_node(name, narrow[name], ONNX_TYPES[dtype], f"{node.name}/in{index}")
                    )
            node.input[index] = narrow[name]
        nodes.append(node)
        # Each result also gets a float32 form, which is dropped again if nothing reads it.
        for index, name in enumerate(node.output):
            if name:
                node.output[index] = narrow[name] = f"{name}/low"
                nodes.append(
                    cast_node(narrow[name], name, TensorProto.FLOAT, f"{node.name}/out{index}")
                )
    result.set_nodes(nodes)
    if dtype is torch.bfloat16:
        allow_bfloat16(result)
    return result


def allow_bfloat16(model: OnnxGraph) -> None:
    for opset in model.proto.opset_import:
        if opset.domain in ("", "ai.onnx"):
            opset.version = max(opset.version, _BFLOAT16_OPSET)
