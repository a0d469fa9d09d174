"""Respells a graph for classic TensorRT's parser, which reads less of ONNX than RTX's does.

The result computes the same. docs/engines.md lists each difference, and the releases with it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import cast

import onnx
import onnx_ir as ir
import torch

from nbtrt.ir.onnx_edit import Edit, Node, OnnxValue, attribute, dtype_of, onnx_type
from nbtrt.ir.onnx_graph import LOW, ONNX_TYPES, OnnxGraph, attributes_of, subgraphs
from nbtrt.ir.quantised import INT4, spread

INT4_BLOCKS = (128, 64)
_LAST_OPSET_WITH_BICUBIC = 19
# Since then, other ops have only gained types and attributes, which a check can see.
_CHANGED_IN_MEANING = ("DFT", "GroupNormalization")
# Where an attribute is left out, it takes another value than ONNX does.
_OTHER_DEFAULTS = {
    "Trilu": ("upper",),
    "RoiAlign": ("sampling_ratio",),
    "Selu": ("alpha", "gamma"),
}
_NO_BFLOAT16 = ("GridSample", "HardSwish", "IsInf", "Mish", "NonMaxSuppression", "RoiAlign")
# For these it may make float32 constants, whatever the node's own type.
_MIXES_IN_FLOAT32 = ("BatchNormalization", "Celu", "Gemm", "GRU", "IsInf", "LSTM", "RNN")


def for_classic(graph: OnnxGraph) -> OnnxGraph:
    """Return a copy of the graph that classic TensorRT parses, and that computes the same."""
    graph = with_classic_types(graph).copy()
    scales = {tensor.name for tensor in graph.proto.graph.initializer if math.prod(tensor.dims) > 1}
    for node in _nodes(graph.proto.graph):
        options = attributes_of(node)
        # It knows only the names that opset 20 replaced, and takes any other for "nearest".
        if node.op_type == "GridSample" and options.get("mode") == b"linear":
            _drop(node, "mode")  # the default, under either name
        if node.op_type == "ScatterND" and options.get("reduction") == b"none":
            _drop(node, "reduction")
        _state_defaults(node, _OTHER_DEFAULTS.get(node.op_type, ()))
        if node.op_type in ("QuantizeLinear", "DequantizeLinear") and node.input[1] in scales:
            _state_defaults(node, ["axis"])
    _spell_bicubic(graph.proto)
    _state_kernel_shapes(graph.proto)
    return graph


def with_classic_types(graph: OnnxGraph) -> OnnxGraph:
    """Apply only the part of `for_classic` that changes the type in which a node computes."""
    kinds = {"Pow", "DequantizeLinear", *_NO_BFLOAT16, *_MIXES_IN_FLOAT32}
    if not any(node.op_type in kinds for node in graph.proto.graph.node):
        return graph
    edit, is_changed = Edit(graph), False
    for node in edit.nodes(*kinds):
        if attribute(node, "block_size"):
            _fit_blocks(edit, node)
        elif _needs_float32(node):
            _widen(edit, node)
        elif _has_integer_exponent(node):
            _cast_input(edit, node, 1, cast(torch.dtype, dtype_of(node.inputs[0])))
        else:
            continue
        is_changed = True
    return edit.finish() if is_changed else graph


def _has_integer_exponent(node: Node) -> bool:
    if node.op_type != "Pow":
        return False
    base, exponent = map(dtype_of, node.inputs)
    return bool(base and exponent and base.is_floating_point and not exponent.is_floating_point)


def _needs_float32(node: Node) -> bool:
    dtypes = [dtype_of(value) for value in node.inputs]
    if dtypes[0] not in LOW:
        return False
    if dtypes[0] is torch.bfloat16 and node.op_type in _NO_BFLOAT16:
        return True
    match node.op_type:
        case "BatchNormalization":
            return len(set(dtypes)) > 1
        case "Gemm":
            return any(attribute(node, name, 1) != 1 for name in ("alpha", "beta"))
        case "IsInf":
            return not all(attribute(node, f"detect_{s}", 1) for s in ("negative", "positive"))
        case "LSTM" | "RNN":  # the zeros for an initial state that is left out
            return len([*filter(None, dtypes[5:7])]) < (2 if node.op_type == "LSTM" else 1)
    return node.op_type in ("Celu", "GRU")


def _widen(edit: Edit, node: Node) -> None:
    for index, value in enumerate(node.inputs):
        if dtype_of(value) in LOW:
            _cast_input(edit, node, index, torch.float32)
    for value in (value for value in node.outputs if value.name):
        if (narrow := dtype_of(value)) in LOW:
            edit.follow(value, "Cast", dtype=narrow, to=ONNX_TYPES[narrow])
            value.dtype = onnx_type(torch.float32)


def _cast_input(edit: Edit, node: Node, index: int, dtype: torch.dtype) -> None:
    value = cast(OnnxValue, node.inputs[index])
    if (stored := edit.tensor(value)) is None:
        node.replace_input_with(index, edit.cast_before(node, value, dtype))
    else:
        node.replace_input_with(index, edit.constant(value.name, stored.to(dtype)))


def _fit_blocks(edit: Edit, node: Node) -> None:
    """Give a block-quantised weight a block size that classic TensorRT takes, or decode it.

    Classic TensorRT has blocks only for INT4, and only of two sizes. Other weights become floats.
    """
    block, axis = attribute(node, "block_size"), attribute(node, "axis", 1)
    codes, scale, *zero = (edit.tensor(value) for value in node.inputs if value)
    is_int4 = node.inputs[0] is not None and node.inputs[0].dtype == INT4.element_type
    if codes is None or scale is None or any(x is None or x.any() for x in zero):
        return  # not a stored weight, so the parser's refusal must do
    smaller = next((size for size in INT4_BLOCKS if block % size == 0), None)
    if is_int4 and smaller == block:
        return
    if is_int4 and smaller and codes.shape[axis] % block == 0:
        node.resize_inputs(2)
        repeated = scale.repeat_interleave(block // smaller, axis)
        node.replace_input_with(1, edit.constant(f"{node.name}/scale", repeated))
        node.attributes["block_size"] = ir.AttrInt64("block_size", smaller)
        return
    dtype: torch.dtype = dtype_of(node.outputs[0]) or scale.dtype
    values = codes.float() * spread(scale.float(), codes.shape, axis, block)
    edit.replace(node.outputs[0], edit.constant(node.name, values.to(dtype)))


def _spell_bicubic(model: onnx.ModelProto) -> None:
    """Rename GridSample's mode "cubic" to "bicubic", which classic TensorRT knows.

    That name is valid up to opset 19, so the graph goes back to it if its other nodes allow.
    """
    nodes = list(_nodes(model.graph))
    samplers = (node for node in nodes if node.op_type == "GridSample")
    cubic = [a for node in samplers for a in node.attribute if a.s == b"cubic"]
    for mode in cubic:
        mode.s = b"bicubic"
    if not cubic or any(node.op_type in _CHANGED_IN_MEANING for node in nodes):
        return
    opset = next(each for each in model.opset_import if each.domain in ("", "ai.onnx"))
    newer, opset.version = opset.version, _LAST_OPSET_WITH_BICUBIC
    if not _is_valid(model, nodes):
        opset.version = newer


def _is_valid(model: onnx.ModelProto, nodes: list[onnx.NodeProto]) -> bool:
    try:
        for node in (node for node in nodes if not node.domain):
            schema = onnx.defs.get_schema(node.op_type, _LAST_OPSET_WITH_BICUBIC)
            if not attributes_of(node).keys() <= schema.attributes.keys():
                return False
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except (onnx.defs.SchemaError, onnx.shape_inference.InferenceError):
        return False
    return True


def _state_kernel_shapes(model: onnx.ModelProto) -> None:
    """Add `kernel_shape` to each Conv whose weight or bias is not a stored constant.

    Before 10.4, TensorRT cannot infer it from a weight that is computed, as a quantised one is.
    """
    stored = {tensor.name for tensor in model.graph.initializer}
    unstated = [
        node
        for node in model.graph.node
        if node.op_type == "Conv"
        and "kernel_shape" not in attributes_of(node)
        and not stored.issuperset(node.input[1:])
    ]
    if not unstated:
        return
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer} | {
        value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.value_info, *graph.output)
    }
    for node in unstated:
        if (kernel := shapes.get(node.input[1], [])[2:]) and all(kernel):
            node.attribute.append(onnx.helper.make_attribute("kernel_shape", kernel))


def _nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        yield from (inner for body in subgraphs(node) for inner in _nodes(body))


def _state_defaults(node: onnx.NodeProto, names: Iterable[str]) -> None:
    for name in (name for name in names if name not in attributes_of(node) and not node.domain):
        node.attribute.append(onnx.defs.get_schema(node.op_type).attributes[name].default_value)


def _drop(node: onnx.NodeProto, name: str) -> None:
    node.attribute.remove(next(each for each in node.attribute if each.name == name))
