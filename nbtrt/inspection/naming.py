"""Gives a kernel its kind and a plain name, from the nodes that are fused into it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import onnx

from nbtrt.backend.layer_listing import Layer
from nbtrt.core.performance.kernels import QUANTISED, Kind

PRODUCTS: dict[str, Kind] = {
    **dict.fromkeys(("MatMul", "Gemm", "Einsum", "LSTM", "GRU", "RNN"), "matmul"),
    **dict.fromkeys(("Conv", "ConvTranspose", "DeformConv"), "convolution"),
    "Attention": "attention",
}
# Nodes that do no arithmetic.
MOVING = frozenset(
    {
        *("Cast", "CastLike", "Concat", "Constant", "ConstantOfShape", "DepthToSpace", "Expand"),
        *("Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Pad", "Reshape"),
        *("Shape", "Size", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose"),
        *("Unsqueeze", "QuantizeLinear", "DequantizeLinear"),
    }
)
_REDUCING = re.compile(r"Reduce|Pool|Softmax|(Layer|Group|Instance|RMS|Lp)Norm|ArgM|TopK|CumSum")
_HAS_PRODUCT = re.compile(
    r"(?i:gemm|gemv|correlation|conv(?!er)|matmul|matrix|fusion|mha)|Fc[A-Z_]"
)
_WORDS = {
    **{word.lower(): word for word in ("GELU", "ReLU", "ReLU6", "SiLU", "ELU", "LSTM", "GRU")},
    **dict.fromkeys(("addmm", "gemm"), "linear"),
    **dict.fromkeys(("mm", "bmm", "baddbmm", "mat mul"), "matmul"),
    "conv": "convolution",
    "conv transpose": "transposed convolution",
    "layer normalization": "layer norm",
    "batch normalization": "batch norm",
    "rms norm": "RMS norm",
    "quantize linear": "quantise",
    "dequantize linear": "dequantise",
    "mul": "multiply",
    "sub": "subtract",
    "div": "divide",
    "pow": "power",
}
_MOVES = {"Concat": "concatenation", "Pad": "padding", "Tile": "repeat", "Expand": "repeat"}
_WITH_BIAS = ("linear", "convolution", "transposed convolution")
_LAYOUT, _NAMED = "change of layout", 3


class Description(NamedTuple):
    """A kernel's kind and name, and the nodes that say most about it, the most telling first."""

    kind: Kind
    name: str
    main_nodes: list[onnx.NodeProto]


def is_fused_attention(layer: Layer) -> bool:
    """Return whether the layer is one of TensorRT's attention kernels."""
    return bool(re.search(r"_mha_|^f?mha|attention", f"{layer.tactic} {layer.kind}", re.I))


def can_multiply(layer: Layer) -> bool:
    """Return whether a product runs in this layer, and is not only prepared or finished there."""
    return bool(_HAS_PRODUCT.search(f"{layer.kind} {layer.tactic}"))


def described(
    layer: Layer, nodes: Sequence[onnx.NodeProto], op_of: Callable[[onnx.NodeProto], str]
) -> Description:
    """Describe a layer, given the nodes whose work is done in it."""
    computing = [node for node in nodes if node.op_type not in (*MOVING, "Range")]
    products = [node for node in computing if node.op_type in PRODUCTS]
    reductions = [node for node in computing if _REDUCING.search(node.op_type)]
    if is_fused_attention(layer):
        return Description("attention", "fused attention", [*reductions, *products])
    gathers = (node for node in nodes if node.op_type == "Gather")
    lookups = [n for n in gathers if layer.constants and _word(op_of(n)) in ("embedding", "gather")]
    if not (computing or lookups):
        return Description(*_without_arithmetic(layer, nodes), [])
    # What is left of a layer whose product ran in an earlier kernel is its bias.
    biases = [n for n in computing if not products and _word_for(n, op_of(n)) in _WITH_BIAS]

    def words_for(nodes: Iterable[onnx.NodeProto]) -> list[str]:
        return [*dict.fromkeys("bias" if n in biases else _word_for(n, op_of(n)) for n in nodes)]

    # Before a lookup, as attention's scores outweigh a table of biases that is added to them.
    softmaxes = [node for node in reductions if node.op_type == "Softmax"]
    rest = (node for node in computing if node not in biases)
    main = [*products, *softmaxes, *lookups, *reductions, *rest]
    words = words_for([*products, *lookups, *computing])
    light: Kind = "reduction" if reductions else "lookup" if lookups else "elementwise"
    kind = PRODUCTS[products[0].op_type] if products else light
    if kind == "elementwise" and any(node.op_type == "Transpose" for node in nodes):
        words.insert(0, _LAYOUT)
    if len(words) > _NAMED:  # a norm says more than the additions before it
        kept = [*dict.fromkeys([*(w for w in words if w == _LAYOUT), *words_for(main), *words])]
        words = [*(word for word in words if word in kept[:_NAMED]), "…"]
    return Description(kind, " + ".join(words), main)


def _without_arithmetic(layer: Layer, nodes: Sequence[onnx.NodeProto]) -> tuple[Kind, str]:
    sides = (layer.inputs, layer.outputs)
    read, written = ({x.dtype for x in side if set(x.shape) - {1}} for side in sides)
    if written.difference(read).intersection(QUANTISED):
        return "copy", "quantise"
    if any(node.op_type == "DequantizeLinear" for node in nodes):
        return "copy", "dequantise"
    if layer.nodes and not nodes and re.search("gemm|fusion", layer.kind):  # in a loop or a branch
        return "matmul", "matmul"
    if re.search("Mean|Sum|Maxr|Minr", layer.tactic) and not nodes:
        return "reduction", "partial reduction"
    if not nodes and re.search("Tanh|Sigm|Exp|Div|Relu|Erf", layer.tactic):
        return "elementwise", "arithmetic"
    if layer.constants and re.search("Add|Mul", layer.tactic):  # the rest of a product's node
        return "elementwise", "bias"
    moves = [_MOVES[node.op_type] for node in nodes if node.op_type in _MOVES]
    is_cut = any(node.op_type in ("Slice", "Split", "Gather") for node in nodes)
    wide, narrow = ({x.shape[-1] for x in side if x.shape} for side in sides)
    is_narrowed = any(a % 8 == 0 and 0 < a - b < 8 and b > 1 for a in wide for b in narrow)
    if is_narrowed and not is_cut:  # TensorRT had widened a product to a multiple of 8
        return "copy", "cut of padding"
    has_cast = any(node.op_type == "Cast" for node in nodes)
    is_cast = written - read or (has_cast and read - written)
    return "copy", next(iter(moves), "cast" if is_cast else _LAYOUT)


def _word_for(node: onnx.NodeProto, op: str) -> str:
    """Name a node by the user's op; or by its own type, if it is a piece of unfused attention."""
    return _word(op if op and "attention" not in op else node.op_type)


def _word(op: str) -> str:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", op.rpartition(".")[2]).lower()
    name = re.sub(r"^_*(native_|safe_)?|_?[123]d(_with_indices)?$|_+$", "", name).replace("_", " ")
    return _WORDS.get(name, name)
