"""Writes ONNX Runtime's attention nodes with standard ones, in the form that TensorRT fuses."""

from __future__ import annotations

from collections.abc import Callable

import onnxruntime
from onnx import NodeProto, TensorProto

from nbtrt.frontends.onnx.writing import NotWritten, Writer

_HIDDEN = -1e4  # what ONNX Runtime adds to a padded key's score, unless told otherwise


def _in_heads(w: Writer, x: str, heads: int, width: int) -> str:
    """Turn [batch, length, width] into [batch, heads, length, size]."""
    split = w.add("Reshape", x, [0, 0, heads, width // heads])
    return w.add("Transpose", split, perm=[0, 2, 1, 3])


def _joined(w: Writer, x: str, width: int) -> str:
    return w.add("Reshape", w.add("Transpose", x, perm=[0, 2, 1, 3]), [0, 0, width])


def _positions(w: Writer, x: str) -> str:
    return w.add("Range", 0, w.size(x, 2), 1)


def _attended(w: Writer, q: str, k: str, v: str, size: int, biases: list[str], sees: str) -> str:
    """Return the attention of heads of this size. `sees` says which keys count at all, if given."""
    scores = w.add("MatMul", q, w.add("Transpose", k, perm=[0, 1, 3, 2]))
    scores = w.add("Mul", scores, w.like(w.options.get("scale") or size**-0.5, q))
    if cap := w.options.get("softcap"):
        cap = w.like(cap, q)
        scores = w.add("Mul", w.add("Tanh", w.add("Div", scores, cap)), cap)
    for bias in filter(None, biases):
        scores = w.add("Add", scores, bias)
    if sees:
        scores = w.add("Where", sees, scores, w.like(float("-inf"), q))
    return w.add("MatMul", w.add("Softmax", scores, axis=-1), v)


def _padding_bias(w: Writer, mask: str, keys: str, rows: int) -> str:
    """Return the bias for a mask, or for each row's length, or for its end and then its start."""
    if not mask:
        return ""
    shape, places, mask = w.shape(mask), _positions(w, keys), w.whole(mask)
    if len(shape) == 1 and shape[0] in (rows, 2 * rows):
        limits = w.add("Reshape", mask, [shape[0] // rows, -1, 1, 1, 1])
        kept = w.add("Less", places, w.add("Gather", limits, 0))
        if shape[0] > rows:
            kept = w.add("And", kept, w.add("GreaterOrEqual", places, w.add("Gather", limits, 1)))
    elif len(shape) in (2, 3):
        kept = w.add("Unsqueeze", w.add("Greater", mask, 0), [1, 2][: 4 - len(shape)])
    else:
        raise NotWritten
    fill = w.options.get("mask_filter_value", _HIDDEN)
    return w.add("Where", kept, w.like(0, keys), w.like(max(fill, -6e4), keys))


def _causal(w: Writer, q: str, k: str) -> str:
    """Return which keys each query sees if the node is unidirectional; the queries come last."""
    if not w.options.get("unidirectional"):
        return ""
    own = w.add("Range", w.add("Sub", w.size(k, 2), w.size(q, 2)), w.size(k, 2), 1)
    return w.add("LessOrEqual", _positions(w, k), w.add("Unsqueeze", own, [1]))


def packed_attention(w: Writer) -> list[NodeProto]:
    """Write Attention, which holds its three projections."""
    x, weight, bias, mask, past, more = w.inputs(6)
    if w.options.get("do_rotary") or w.options.get("past_present_share_buffer"):
        raise NotWritten
    heads, widths = w.options["num_heads"], w.options.get("qkv_hidden_sizes")
    widths = widths or [w.shape(weight)[1] // 3] * 3
    parts = [w.add("MatMul", x, each) for each in w.tensor(weight).split(widths, 1)]
    if bias:
        pairs = zip(parts, w.tensor(bias).split(widths), strict=True)
        parts = [w.add("Add", *pair) for pair in pairs]
    q, k, v = (_in_heads(w, x, heads, width) for x, width in zip(parts, widths, strict=True))
    if past:
        k, v = (w.add("Concat", w.add("Gather", past, i), x, axis=2) for i, x in enumerate((k, v)))
    biases = [_padding_bias(w, mask, k, w.shape(x)[0]), more]
    result = _joined(
        w, _attended(w, q, k, v, widths[0] // heads, biases, _causal(w, q, k)), widths[2]
    )
    present = w.add("Concat", *(w.add("Unsqueeze", x, [0]) for x in (k, v)), axis=0)
    return w.finish(result, present)


def multi_head_attention(w: Writer) -> list[NodeProto]:
    """Write MultiHeadAttention. Its keys and values may be in heads already, as a cache's are."""
    query, key, value, bias, mask, more, *pasts = w.inputs(8)
    if not (key and value) or len(w.shape(query)) != 3:
        raise NotWritten
    heads, parts = w.options["num_heads"], [query, key, value]
    shapes = [w.shape(x) for x in parts]
    widths = [shape[-1] * (heads if len(shape) == 4 else 1) for shape in shapes]
    for at in (at for at, shape in enumerate(shapes) if len(shape) == 3):
        x = w.add("Add", parts[at], w.tensor(bias).split(widths)[at]) if bias else parts[at]
        parts[at] = _in_heads(w, x, heads, widths[at])
    q, *new = parts
    k, v = (w.add("Concat", a, b, axis=2) if a else b for a, b in zip(pasts, new, strict=True))
    biases = [_padding_bias(w, mask, k, shapes[0][0]), more]
    result = _attended(w, q, k, v, widths[0] // heads, biases, _causal(w, q, k))
    return w.finish(_joined(w, result, widths[2]), k, v)


def _rotated(w: Writer, x: str, size: int, places: str, tables: list[str], by_pairs: bool) -> str:
    """Rotate heads of this size by their [batch, length] positions."""
    half = w.shape(tables[0])[-1]
    cos, sin = (w.add("Unsqueeze", w.add("Gather", table, places), [1]) for table in tables)
    cuts = ((0, 2 * half, 2), (1, 2 * half, 2)) if by_pairs else ((0, half, 1), (half, 2 * half, 1))
    a, b = (w.add("Slice", x, [start], [end], [3], [step]) for start, end, step in cuts)
    halves = [
        w.add("Sub", w.add("Mul", a, cos), w.add("Mul", b, sin)),
        w.add("Add", w.add("Mul", b, cos), w.add("Mul", a, sin)),
    ]
    if by_pairs:
        paired = w.add("Concat", *(w.add("Unsqueeze", each, [4]) for each in halves), axis=4)
        halves = [w.add("Reshape", paired, [0, 0, 0, 2 * half])]
    rest = [w.add("Slice", x, [2 * half], [size], [3])] if size > 2 * half else []
    return w.add("Concat", *halves, *rest, axis=3)


def rotary_embedding(w: Writer) -> list[NodeProto]:
    """Write ONNX Runtime's RotaryEmbedding. One position is that of the first token."""
    x, places, *tables = w.inputs(4)
    shape, turned = w.shape(x), 2 * w.shape(tables[0])[-1]
    if w.options.get("rotary_embedding_dim", 0) not in (0, turned):
        raise NotWritten
    heads = shape[1] if len(shape) == 4 else w.options.get("num_heads") or shape[-1] // turned
    size = shape[-1] if len(shape) == 4 else shape[-1] // heads
    x = x if len(shape) == 4 else _in_heads(w, x, heads, shape[-1])
    if len(w.shape(places)) < 2:
        places = w.add("Unsqueeze", w.add("Add", _positions(w, x), places), [0])
    result = _rotated(w, x, size, places, tables, bool(w.options.get("interleaved")))
    return w.finish(result if len(shape) == 4 else _joined(w, result, shape[-1]))


def grouped_query_attention(w: Writer) -> list[NodeProto]:
    """Write GroupQueryAttention, whose cache may grow or be a buffer with room to spare."""
    query, key, value, *pasts, last, total, cos, sin, given_places, more = w.inputs(11)
    heads, shared = w.options["num_heads"], w.options["kv_num_heads"]
    if w.options.get("smooth_softmax", 0) > 0 or w.options.get("qk_output"):
        raise NotWritten
    size = w.shape(query)[-1] // (heads if key else heads + 2 * shared)
    if not key:
        ends = [0, heads * size, (heads + shared) * size, (heads + 2 * shared) * size]
        query, key, value = (w.add("Slice", query, [ends[i]], [ends[i + 1]], [2]) for i in range(3))
    q, k, v = (
        _in_heads(w, x, n, n * size) for x, n in ((query, heads), (key, shared), (value, shared))
    )
    # Each row's count of tokens, and of those in the cache. A first prompt may be padded.
    count = w.add("Add", w.add("Reshape", w.whole(last), [-1, 1]), 1)
    start = w.add("Max", w.add("Sub", count, w.size(q, 2)), 0)
    places = w.add("Add", start, _positions(w, q))
    if w.options.get("do_rotary"):
        by_pairs = bool(w.options.get("rotary_interleaved"))
        q, k = (_rotated(w, x, size, given_places or places, [cos, sin], by_pairs) for x in (q, k))
    presents = [k, v]
    if pasts[0]:
        k, v = (_after_cache(w, past, x, start) for past, x in zip(pasts, (k, v), strict=True))
        length = w.add("Max", w.whole(w.add("Reshape", total, [1])), w.size(pasts[0], 2))
        presents = [w.add("Slice", x, [0], length, [2]) for x in (k, v)]
    own, keys = w.add("Unsqueeze", places, [1, 3]), _positions(w, k)
    sees = w.add("LessOrEqual", keys, own)
    if (window := w.options.get("local_window_size", -1)) > 0:
        # ONNX Runtime 1.23 does not count the token itself towards its window.
        reach = window + 1 if onnxruntime.__version__.startswith("1.23.") else window
        sees = w.add("And", sees, w.add("Greater", keys, w.add("Sub", own, reach)))
    k, v = (_for_each_head(w, x, heads, shared, size) for x in (k, v))
    if more:
        more = w.add("Pad", more, w.add("Concat", [0] * 7, _missing(w, more, k), axis=0))
    return w.finish(_joined(w, _attended(w, q, k, v, size, [more], sees), heads * size), *presents)


def _missing(w: Writer, bias: str, keys: str) -> str:
    return w.add("Unsqueeze", w.add("Sub", w.size(keys, 2), w.size(bias, 3)), [0])


def _after_cache(w: Writer, past: str, new: str, start: str) -> str:
    """Return each row's first `start` entries of the cache, then the new ones, then zeros."""
    both = w.add("Concat", past, new, axis=2)
    places, start = w.add("Unsqueeze", _positions(w, both), [1]), w.add("Unsqueeze", start, [2, 3])
    later = w.add("Add", w.add("Sub", places, start), w.size(past, 2))
    source = w.add("Where", w.add("Less", places, start), places, later)
    is_used = w.add("Less", source, w.size(both, 2))
    source = w.add("Cast", w.add("Where", is_used, source, 0), to=TensorProto.INT32)
    rows = w.add("GatherElements", both, w.add("Expand", source, w.add("Shape", both)), axis=2)
    return w.add("Where", is_used, rows, w.like(0, new))


def _for_each_head(w: Writer, x: str, heads: int, shared: int, size: int) -> str:
    if heads == shared:
        return x
    copies = w.add("Expand", w.add("Unsqueeze", x, [2]), [1, 1, heads // shared, 1, 1])
    return w.add("Reshape", copies, [0, heads, -1, size])


FORMS: dict[str, Callable[[Writer], list[NodeProto]]] = {
    "Attention": packed_attention,
    "MultiHeadAttention": multi_head_attention,
    "GroupQueryAttention": grouped_query_attention,
    "RotaryEmbedding": rotary_embedding,
}
