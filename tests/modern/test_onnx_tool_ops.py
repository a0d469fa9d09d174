"""The nodes that ONNX Runtime's quantisers and optimisers write, against its own kernels."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime import quantization
from torch import nn, randn

import nbtrt
from tests.cases.modern_models import like_file, matrix, write

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated", "ignore:.*legacy")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_whole(fast):
    assert len(fast.engines) == 1 and fast.report.coverage == 1, fast.report


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=1)
        self.head, self.mix = nn.Linear(32, 10), nn.Parameter(matrix(10, 10))

    def forward(self, x):
        h = nn.functional.max_pool2d(self.first(x).relu(), 2)
        both = torch.cat([h + self.second(h), h * h.sigmoid()], 1)
        return self.head(nn.functional.adaptive_avg_pool2d(both, 1).flatten(1)) @ self.mix


class Batches(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = ({"x": randn(2, 3, 8, 8).numpy(force=True)} for _ in range(8))

    def get_next(self):
        return next(self.left, None)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("codes", ["QUInt8 QUInt8", "QInt8 QInt8", "QUInt8 QInt8"])
def test_a_file_of_integer_operators_is_one_engine(codes, per_channel):
    x, kinds = randn(2, 3, 8, 8), [quantization.QuantType[name] for name in codes.split()]
    torch.onnx.export(Residual().eval(), (x,), "floats.onnx", input_names=["x"], dynamo=False)
    quantization.quantize_static(
        *("floats.onnx", "model.onnx", Batches(), quantization.QuantFormat.QOperator),
        per_channel=per_channel,
        activation_type=kinds[0],
        weight_type=kinds[1],
    )
    kinds = {node.op_type for node in onnx.load("model.onnx").graph.node}
    assert kinds >= {"QLinearConv", "QLinearAdd", "QGemm", "QLinearMatMul", "QLinearConcat"}
    fast = nbtrt.convert("model.onnx", x)
    assert_whole(fast)
    options = onnxruntime.SessionOptions()
    if codes.startswith("QUInt8"):  # or its products with int8 saturate on some CPUs
        options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession("model.onnx", options)
    (want,) = session.run(None, {"x": x.numpy(force=True)})
    assert fast.report.accuracy.max_abs < 0.01
    assert np.linalg.norm(fast(x).numpy(force=True) - want) < 0.01 * np.linalg.norm(want)


def test_a_weight_that_is_decoded_to_floats_can_be_looked_at():
    codes = torch.randint(256, (16, 8), dtype=torch.uint8)
    path = write(
        "g (float[2,16] x) => (float[2,8] y) {"
        " w = DequantizeLinear(codes, scale, zero) h = MatMul(x, w) y = Tanh(h) }",
        codes=codes,
        scale=torch.tensor(0.01),
        zero=torch.tensor(3, dtype=torch.uint8),
    )
    rows = nbtrt.error_by_module(nbtrt.convert(path, randn(2, 16)))
    assert [(row.op, row.diverges) for row in rows] == [("Tanh", False)]


@pytest.mark.parametrize(
    ("bits", "depth", "zeros"),
    [(4, 64, None), (4, 64, "packed"), (4, 64, "float"), (4, 48, None), (8, 64, "packed")],
)
def test_few_bit_products(bits, depth, zeros):
    points = {
        "packed": torch.randint(256, (32 * bits // 4,), dtype=torch.uint8),
        "float": torch.rand(64) * 15,
    }
    path = write(
        f"""g (float[b,3,{depth}] x) => (float[b,3,32] y) {{
            y = com.microsoft.MatMulNBits<K={depth}, N=32, bits={bits}, block_size=32,
                accuracy_level=4>(x, codes, scales, {"zeros" if zeros else '""'}, "", bias) }}""",
        codes=torch.randint(256, (32, 2, 4 * bits), dtype=torch.uint8),
        scales=torch.rand(64) * 0.05,
        bias=randn(32),
        **({"zeros": points[zeros]} if zeros else {}),
    )
    fast = nbtrt.convert(path, randn(2, 3, depth), shapes={"b": "1:4"})
    assert_whole(fast)
    assert fast.report.ops[0].precision == ("int4" if bits == 4 else "fp32")


def masks(kind, rows, length):
    lengths = torch.arange(length, length - rows, -1).int()
    return {
        "[b]": lengths,
        "[b,s]": (torch.arange(length) < lengths[:, None]).int(),
        "[b,s,s]": torch.ones(rows, length, length).tril().int(),
    }[kind]


@pytest.mark.parametrize("mask", ["[b]", "[b,s]", "[b,s,s]"])
@pytest.mark.parametrize("options", ["", ", unidirectional=1, scale=0.2"])
def test_packed_attention(mask, options):
    path = write(
        f"""g (float[b,s,32] x, int32{mask} mask) => (float[b,s,32] y) {{
            y = com.microsoft.Attention<num_heads=4{options}>(x, qkv, bias, mask) }}""",
        qkv=matrix(32, 96),
        bias=randn(96),
    )
    example = randn(2, 8, 32), masks(mask, 2, 8)
    fast = nbtrt.convert(path, example, shapes={"b": "1:3", "s": "4:16"})
    assert_whole(fast)
    like_file(fast, path, (randn(3, 11, 32), masks(mask, 3, 11)))


def test_multi_head_attention_with_a_cache():
    path = write(
        """g (float[b,1,32] x, float[b,4,p,8] keys, float[b,4,p,8] values)
            => (float[b,1,32] y, float[b,4,t,8] keys2, float[b,4,t,8] values2) {
            k = MatMul(x, wk)  v = MatMul(x, wv)
            y, keys2, values2 = com.microsoft.MultiHeadAttention<num_heads=4>
                (x, k, v, bias, "", "", keys, values) }""",
        wk=matrix(32, 32),
        wv=matrix(32, 32),
        bias=randn(96),
    )
    fast = nbtrt.convert(path, shapes={"b": "1:2", "p": "1:4:16"})
    assert_whole(fast)
    like_file(fast, path, (randn(2, 1, 32), randn(2, 4, 7, 8), randn(2, 4, 7, 8)))


def tables(length, half):
    angles = torch.arange(length)[:, None] * 0.7 ** torch.arange(half)
    return {"cos": angles.cos(), "sin": angles.sin()}


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    path = write(
        f"""g (float[b,s,32] x, int64[b,s] places) => (float[b,s,32] y) {{ h = MatMul(x, w)
            y = com.microsoft.RotaryEmbedding<interleaved={interleaved}>(h, places, cos, sin) }}""",
        w=matrix(32, 32),
        **tables(32, 8),
    )
    fast = nbtrt.convert(path, shapes={"b": "1:2", "s": "1:4:16"})
    assert_whole(fast)
    like_file(fast, path, (randn(2, 5, 32), torch.randint(32, (2, 5))))


@pytest.mark.parametrize(
    "options",
    [
        "",
        ", do_rotary=1",
        ", do_rotary=1, rotary_interleaved=1",
        ", local_window_size=3, softcap=2.0",
    ],
)
def test_grouped_query_attention_as_a_language_model_has_it(options):
    """Its lengths come from the mask, and its three projections are one."""
    path = write(
        f"""g (float[1,s,64] x, int64[1,t] mask, float[1,2,p,16] keys, float[1,2,p,16] values)
            => (float[1,s,64] y, float[1,2,t,16] keys2, float[1,2,t,16] values2) {{
            sums = ReduceSum<keepdims=0>(mask, axes)  less = Sub(sums, one)  last = Cast<to=6>(less)
            shape = Shape(mask)  length = Gather(shape, one)  total = Cast<to=6>(length)
            qkv = MatMul(x, w)
            y, keys2, values2 = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2
                {options}>(qkv, "", "", keys, values, last, total
                {", cos, sin" * ("rotary" in options)}) }}""",
        w=matrix(64, 128),
        axes=np.int64([1]),
        one=np.int64(1),
        **tables(64, 8),
    )

    def call(past, new):
        cache = randn(1, 2, past, 16), randn(1, 2, past, 16)
        return randn(1, new, 64), torch.ones(1, past + new).long(), *cache

    fast = nbtrt.convert(path, call(5, 1), shapes={"p": "0:16", "s": "1:8", "mask": "1,p+s"})
    assert_whole(fast)
    like_file(fast, path, call(0, 6), call(9, 1), call(4, 3))


@pytest.mark.filterwarnings("ignore:NOTHING RUNS")
def test_a_file_can_be_split_after_codes_that_have_a_zero_point():
    path = write(
        """g (float[2,4,4] x) => (float[2] d, float[2,4,4] y) {
            h = MatMul(x, w)  q = QuantizeLinear(h, step, zero)  r = DequantizeLinear(q, step, zero)
            d = Det(r)  y = MatMul(r, w) }""",
        w=matrix(4, 4),
        step=np.float32(0.05),
        zero=np.uint8(100),
    )
    fast = nbtrt.convert(path, x := randn(2, 4, 4), verify=False)
    assert [row.op for row in fast.report.ops if not row.in_engine] == ["Det"]
    like_file(fast, path, x)
