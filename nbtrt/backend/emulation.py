"""Edits that make ONNX Runtime compute low precisions on a CPU as the graph says.

It lacks most bfloat16 kernels, and runs float16 chains in float32 without rounding in between,
which would hide an overflow. So those are computed in float32, and rounded after every node.
"""

from __future__ import annotations

import onnx_ir as ir
import torch

from nbtrt.ir.onnx_edit import Edit, Node, OnnxValue, attribute, dtype_of, only_reader, onnx_type
from nbtrt.ir.onnx_graph import LOW, MOVING, ONNX_TYPES, OnnxGraph, mentioned_types
from nbtrt.ir.optimise.attention import find_scores
from nbtrt.ir.quantised import dequantise

_LOW_TYPES = {ONNX_TYPES[dtype] for dtype in LOW}
_FLOAT = ONNX_TYPES[torch.float32]
# The places of an integer product's inputs: one with the activations' type, the weights, and their
# zero point.
_INTEGER_PRODUCTS = {
    **dict.fromkeys(("MatMulInteger", "ConvInteger", "DynamicQuantizeMatMul"), (0, 1, 3)),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QGemm"), (2, 3, 5)),
    "MatMulIntegerToFloat": (0, 1, 5),
}


def with_explicit_rounding(model: OnnxGraph) -> OnnxGraph:
    """Return a float32 graph that rounds wherever `model` computes in float16 or bfloat16.

    A model with no low precision is returned itself.
    """
    if _LOW_TYPES.isdisjoint(mentioned_types(model.proto.graph)):
        return model
    edit = Edit(model)
    # The fused attention kernel reads its scores straight from a float32 accumulator.
    products = (scores.product for scores in find_scores(edit) if scores.is_fusable)
    exact = {node for node in products if only_reader(node.outputs[0], "Cast")}
    # So does a quantised product its operands, which are never stored as floats.
    exact.update(edit.nodes("DequantizeLinear"))
    for node in list(edit.graph):
        _widen_attributes(node)
        for value in node.outputs:
            if (dtype := dtype_of(value)) in LOW:
                value.dtype = onnx_type(torch.float32)
                if node.op_type not in MOVING and node not in exact and value.name:
                    narrow = edit.follow(value, "Cast", dtype=dtype, to=ONNX_TYPES[dtype])
                    edit.follow(narrow, "Cast", dtype=torch.float32, to=_FLOAT)
    for value in (
        x for x in (*edit.graph.inputs, *edit.graph.initializers.values()) if dtype_of(x) in LOW
    ):
        if (tensor := edit.tensor(value)) is None:
            value.dtype = onnx_type(torch.float32)
        else:
            edit.replace(value, edit.constant(value.name, tensor.float()))
    return edit.finish().without_inner_shapes()


def with_float_weights(model: OnnxGraph) -> OnnxGraph:
    """Return the graph with each large quantised weight decoded to floats.

    ONNX Runtime would otherwise decode it in every run.
    """
    edit = Edit(model)
    for node in edit.nodes("DequantizeLinear"):
        codes, scale, *zero = (edit.tensor(value) for value in node.inputs if value)
        is_plain = all(x is not None and not x.float().any() for x in zero)
        is_large = node.inputs[0] is not None and node.inputs[0].name in model.weights
        if is_large and is_plain and scale is not None:
            layout = attribute(node, "axis", 1), attribute(node, "block_size", 0)
            weight = edit.constant(node.name, dequantise(codes, scale, *layout))
            edit.replace(
                node.outputs[0],
                edit.before(node, "Identity", weight)
                if node.outputs[0].is_graph_output()
                else weight,
            )
    return edit.finish()


def with_unsigned_weights(model: OnnxGraph) -> OnnxGraph:
    """Return the graph with the int8 weights of its integer products shifted to uint8.

    Without VNNI, ONNX Runtime saturates a product of uint8 and int8, but not of two uint8.
    """
    if not model.has(*_INTEGER_PRODUCTS):
        return model
    edit = Edit(model)

    def unsigned(node: Node, codes: OnnxValue | None) -> OnnxValue:
        if (tensor := edit.tensor(codes)) is not None or codes is None:
            moved = torch.tensor(128) if tensor is None else tensor.int() + 128
            return edit.constant(f"{node.name}/unsigned", moved.to(torch.uint8))
        wide = edit.cast_before(node, codes, torch.int64)
        return edit.cast_before(
            node, edit.before(node, "Add", wide, torch.tensor(128)), torch.uint8
        )

    for node in [node for node in edit.graph if node.op_type in _INTEGER_PRODUCTS]:
        activations, weights, zero = _INTEGER_PRODUCTS[node.op_type]
        is_signed = dtype_of(node.inputs[activations]) is torch.int8
        if dtype_of(node.inputs[weights]) is torch.int8 and not is_signed:
            node.resize_inputs(max(len(node.inputs), zero + 1))
            for index in (weights, zero):
                node.replace_input_with(index, unsigned(node, node.inputs[index]))
    return edit.finish()


def _widen_attributes(node: Node) -> None:
    for name in list(node.attributes):
        value = attribute(node, name)
        if name in ("to", "dtype") and value in _LOW_TYPES:
            node.attributes[name] = ir.AttrInt64(name, _FLOAT)
        elif isinstance(value, ir.TensorProtocol) and value.dtype in _LOW_TYPES:
            node.attributes[name] = ir.AttrTensor(name, ir.tensor(value.numpy().astype("float32")))
