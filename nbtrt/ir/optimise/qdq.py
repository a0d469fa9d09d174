"""Puts Q/DQ into the one form that TensorRT takes: signed codes, no zero point, equal blocks."""

from __future__ import annotations

import math

import onnx_ir as ir
import torch

from nbtrt.ir.onnx_edit import Edit, Node, attribute, dtype_of, is_kind, made_by, readers
from nbtrt.ir.onnx_graph import CODE_TYPES
from nbtrt.ir.quantised import INT4, INT8, spread

_INTEGERS = (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT32)
_SHIFTED = "its zero point is subtracted before Q and added after DQ"


def standardise(edit: Edit) -> dict[str, str]:
    """Rewrite Q/DQ nodes into TensorRT's form, and return what was done, by node name."""
    done: dict[str, str] = {}
    for node in edit.nodes("QuantizeLinear"):
        done |= dict.fromkeys(_shift(edit, node), _SHIFTED)
    for node in edit.nodes("DequantizeLinear"):
        if why := _recode(edit, node) or _decode_in_floats(edit, node):
            done[node.name or ""] = why
    for node in edit.nodes("QuantizeLinear", "DequantizeLinear"):
        if _even_out_blocks(edit, node):
            done[node.name or ""] = "its blocks are split into equal ones"
    return done


def _parameters(edit: Edit, node: Node) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Return a Q or DQ node's scale and zero point, or None if they are not constants."""
    given = [edit.tensor(value) for value in node.inputs[1:] if value]
    tensors = [x for x in given if x is not None]
    if len(tensors) < len(given):
        return None
    return tensors[0], tensors[1].float() if tensors[1:] else torch.zeros(())


def _shift(edit: Edit, node: Node) -> list[str]:
    """Make a Q and its DQs signed, with a zero point of 0; return the changed nodes' names.

    Signed codes stand for the same values once those are moved by a whole number of steps.
    """
    codes, found = node.outputs[0], _parameters(edit, node)
    later = readers(codes)
    if (
        found is None
        or found[0].numel() > 1
        or codes.dtype not in _INTEGERS
        or codes.is_graph_output()
    ):
        return []
    scale, zero = (x.reshape(()) for x in found)
    is_unsigned = codes.dtype == ir.DataType.UINT8
    theirs = (_parameters(edit, n) if is_kind(n, "DequantizeLinear") else None for n in later)
    if not (is_unsigned or zero) or not all(
        x and x[0].eq(scale).all() and x[1].eq(zero).all() for x in theirs
    ):
        return []
    offset = ((128 * is_unsigned - zero) * scale).to(scale.dtype)
    signed_zero = edit.constant(f"{node.name}/zero", torch.zeros((), dtype=torch.int8))
    for each in (node, *later):
        each.resize_inputs(3)
        each.replace_input_with(2, signed_zero)
    node.attributes.pop("output_dtype", None)
    codes.dtype = ir.DataType.INT8
    if offset:
        node.replace_input_with(0, edit.before(node, "Sub", node.inputs[0], offset))
        for reader in later:
            moved, name = reader.outputs[0], reader.outputs[0].name
            back = edit.follow(moved, "Add", edit.constant(f"{reader.name}/offset", offset))
            if moved.name == name:  # a graph may yet be cut at that name
                moved.name, back.name = back.name, name
    return [each.name or "" for each in (node, *later)]


def _recode(edit: Edit, node: Node) -> str | None:
    """Subtract the zero point from a DQ's constant codes, and return what was done, if any.

    Blocks of codes that fit INT4 are stored so: torch has no 4-bit type, so its INT4 weights arrive
    here as int8. Codes that do not fit int8 are decoded to floats.
    """
    value, found = node.inputs[0], _parameters(edit, node)
    codes = edit.tensor(value) if value and value.dtype in _INTEGERS else None
    if codes is None or found is None or not codes.numel():
        return None
    layout = codes.shape, attribute(node, "axis", 1), attribute(node, "block_size", 0)
    scale, zero = found
    is_plain = codes.dtype is torch.int8 and not zero.any()
    if is_plain and not layout[2]:
        return None
    centred = codes.double() - (spread(zero, *layout) if zero.any() else 0)
    fitting = (
        k
        for k in [INT4, INT8][not layout[2] :]
        if k.low <= centred.min() and centred.max() <= k.high
    )
    kind = None if codes.dtype is torch.int32 else next(fitting, None)
    if kind is None and not node.outputs[0].is_graph_output():
        values = (centred * spread(scale, *layout)).to(dtype_of(node.outputs[0]) or scale.dtype)
        old, weight = node.outputs[0], edit.constant(node.name, values)
        edit.replace(old, weight)
        old.name, weight.name = weight.name, old.name  # a graph may yet be cut at that name
        return "decoded to floats, as its codes less their zero point do not fit int8"
    if kind is None or (is_plain and kind is INT8):
        return None
    node.resize_inputs(2)
    node.replace_input_with(0, edit.codes(f"{node.name}/codes", centred.to(torch.int8), kind))
    return "its zero point is subtracted from the codes"


def _decode_in_floats(edit: Edit, node: Node) -> str | None:
    """Replace a DQ of unsigned or offset codes with float arithmetic; return what was done.

    This is for codes that no Q has made, such as the rows of an embedding table.
    """
    codes, found = node.inputs[0], _parameters(edit, node)
    if codes is None or found is None or found[0].numel() > 1 or edit.tensor(codes) is not None:
        return None
    is_byte = codes.dtype in (ir.DataType.INT8, ir.DataType.UINT8)
    is_taken = codes.dtype == ir.DataType.INT8 and not found[1].any()
    if is_taken or not is_byte or made_by(codes, "QuantizeLinear"):
        return None
    scale, zero = (x.reshape(()).to(dtype_of(node.outputs[0]) or found[0].dtype) for x in found)
    centred = edit.before(node, "Sub", edit.cast_before(node, codes, scale.dtype), zero)
    node.op_type = "Mul"
    node.attributes.clear()
    node.resize_inputs(2)
    node.replace_input_with(0, centred)
    node.replace_input_with(1, edit.constant(f"{node.name}/scale", scale))
    return "TensorRT takes no zero point; its codes are decoded as floats"


def _even_out_blocks(edit: Edit, node: Node) -> bool:
    """Split a weight's blocks into equal ones if the last is short; return whether it did.

    TensorRT ignores `block_size`, and divides a row equally among its scales.
    """
    block, axis = attribute(node, "block_size", 0), attribute(node, "axis", 1)
    source = (made_by(node.inputs[0], "QuantizeLinear") or node).inputs[0]
    weight = edit.tensor(source) if block else None
    if weight is None or not (width := weight.shape[axis]) % block:
        return False
    smaller = math.gcd(width, block)
    for index, value in enumerate(node.inputs[1:], 1):
        if value is not None and (tensor := edit.tensor(value)) is not None:
            places = torch.arange(width // smaller) * smaller // block
            name, split = f"{node.name}/blocks", tensor.index_select(axis, places)
            kind = CODE_TYPES.get(value.dtype or 0)
            node.replace_input_with(
                index, edit.codes(name, split, kind) if kind else edit.constant(name, split)
            )
    node.attributes["block_size"] = ir.AttrInt64("block_size", smaller)
    return True
