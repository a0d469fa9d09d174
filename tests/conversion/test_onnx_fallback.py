"""Files with nodes that TensorRT refuses: rewritten, or run in ONNX Runtime between engines."""

import json
from collections import UserDict

import onnxruntime
import pytest
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch import nn

import nbtrt
from nbtrt.core.errors import UnsupportedError
from nbtrt.module import conversion_of
from tests.cases.onnx_files import CASES
from tests.conversion.test_onnx_file import agrees, write  # noqa: F401
from tests.helpers import rows

# ruff: noqa: F811
SPLIT = {"double_input_and_constants", "output_size_given_as_input"}
AROUND_DET = """(float[n, 3, 3] x) => (float[n, 1] y) {
    a = MatMul(x, x)
    [culprit] det = Det(a)
    axis = Constant<value = int64[1] {1}>()
    column = Unsqueeze(det, axis)
    w = Constant<value = float[1, 1] {2.0}>()
    y = MatMul(column, w)
}"""


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_reported_files(name, tmp_path):
    path, shapes, feeds = CASES[name](tmp_path)
    order = [port.name for port in onnxruntime.InferenceSession(path).get_inputs()]
    calls = [[torch.as_tensor(feed[port]) for port in order] for feed in feeds]
    fast = nbtrt.convert(path, tuple(calls[0]), shapes=shapes, tf32=False)
    assert (fast.report.coverage == 1) == (name not in SPLIT)
    for call in calls:
        agrees(fast, path, *call)


def test_a_refused_node_runs_between_engines_and_the_result_is_saved_and_exported(write, tmp_path):
    path, shapes = write(AROUND_DET), {"x": "1:2:4,3,3"}
    fast = nbtrt.convert(path, shapes=shapes, tf32=False)
    assert [(row.op, row.module) for row in rows(fast, "onnxruntime")] == [("Det", "culprit")]
    assert [s.runs_in for s in fast.report.segments] == ["tensorrt", "onnxruntime", "tensorrt"]
    fast.save(tmp_path / "saved")
    for module in (fast, nbtrt.load(tmp_path / "saved")):
        agrees(module, path, torch.randn(4, 3, 3))
    fast.export(tmp_path / "out")
    steps = json.loads((tmp_path / "out/model.json").read_text())["wiring"]["steps"]
    (between,) = (step for step in steps if "onnx" in step and "plan" not in step)
    session = onnxruntime.InferenceSession(tmp_path / "out" / between["onnx"])
    assert session.run(None, {"a": 2 * torch.eye(3)[None].cpu().numpy()})[0] == pytest.approx(8)
    with pytest.raises(UnsupportedError, match=r"(?s)1 node.*fallback is off.*Det"):
        nbtrt.convert(path, shapes=shapes, fallback=False)


def test_a_size_from_data_is_right_past_the_range_seen(write):
    path = write(
        """(float[1, 4] x, int64[2] size) => (float[m, 4] y) {
            rows = Expand(x, size)
            w = Constant<value = float[4, 4] {1,2,3,4, 1,2,3,4, 0,1,0,1, 2,2,2,2}>()
            y = MatMul(rows, w)
        }"""
    )
    x = torch.randn(1, 4)
    fast = nbtrt.convert(path, (x, torch.tensor([6, 4])), tf32=False)
    assert [row.op for row in rows(fast, "onnxruntime")] == ["Expand"]
    assert fast.report.next_step.startswith("This op (Expand) stays out of TensorRT.")
    agrees(fast, path, x, torch.tensor([9, 4]))
    with pytest.warns(UserWarning, match="outside an engine's range"):
        agrees(fast, path, x, torch.tensor([500, 4]))


def test_a_sequence_of_known_length_is_unrolled(write):
    path = write(
        """(float[2, 3] x) => (float[6, 3] y) {
            a = Relu(x)
            two = SequenceConstruct(x, a)
            b = Tanh(x)
            three = SequenceInsert(two, b)
            y = ConcatFromSequence<axis = 0>(three)
        }"""
    )
    agrees(nbtrt.convert(path, fallback=False), path, torch.randn(2, 3))


def test_random_nodes_draw_from_torch_so_that_the_rest_is_checked(write):
    path = write(
        "(float[3, 3] x) => (float[3, 3] y) "
        "{ r = RandomNormalLike(x) a = Add(x, r) y = MatMul(a, a) }"
    )
    fast = nbtrt.convert(path, tf32=False)
    assert fast.report.accuracy.passed and len(fast.engines) == 1
    x = torch.zeros(3, 3)
    assert not torch.equal(fast(x), fast(x))


def test_ranges_for_an_input_whose_values_are_a_shape(tmp_path):
    path, x = CASES["output_size_given_as_input"](tmp_path)[0], torch.randn(1, 4, 8, 8)
    assert "--input-values" in repr(nbtrt.analyze(path, (x, torch.tensor([9, 9]))))
    fast = nbtrt.convert(path, input_values={"size": "4:20:64,4:30:64"}, fallback=False, tf32=False)
    fast.save(tmp_path / "saved")
    for module in (fast, nbtrt.load(tmp_path / "saved")):
        agrees(module, path, x, torch.tensor([64, 5]))
        with pytest.warns(UserWarning, match="outside an engine's range"):
            agrees(module, path, x, torch.tensor([65, 5]))
    for bad, words in (("sise=1:2", "Did you mean size"), ("size=1:2", "one range for each")):
        with pytest.raises(nbtrt.NbtrtError, match=words):
            nbtrt.convert(path, input_values=bad)


def test_float64_is_narrowed_when_asked_and_checked_against_the_file_as_it_is(tmp_path):
    path, shapes, feeds = CASES["double_input_and_constants"](tmp_path)
    x = torch.tensor(feeds[0]["x"])
    assert "narrow_float64" in repr(nbtrt.analyze(path, shapes=shapes))
    fast = nbtrt.convert(path, x, shapes=shapes, narrow_float64=True, fallback=False, tf32=False)
    agrees(lambda x: fast(x.float()), path, x)
    assert fast.report.accuracy.max_abs > 0
    wide = nbtrt.convert(path, x, shapes=shapes, calibration=[x], tf32=False)
    narrow = wide.rebuild(narrow_float64=True)
    assert wide.report.coverage < narrow.report.coverage == 1
    agrees(lambda x: narrow(x.float()), path, x)
    agrees(narrow.rebuild(narrow_float64=False), path, x)


@pytest.mark.cpu_models
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_dynamically_quantised_file(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(), nn.Linear(4, 9), nn.Linear(9, 2))
    x, path = torch.randn(2, 3, 8, 8), tmp_path / "small.onnx"
    torch.onnx.export(model, x, tmp_path / "float.onnx", dynamo=False)
    quantize_dynamic(tmp_path / "float.onnx", path, weight_type=QuantType.QUInt8)
    fast = nbtrt.convert(path, x, fallback=False, tf32=False)
    assert {"MatMulInteger", "ConvInteger"} < {row.op for row in rows(fast, "rewritten")}
    for other in (x * 3, x * 0):
        agrees(fast, path, other)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_quantised_embedding_table_stays_in_the_engine_and_noise_is_reported(tmp_path):
    layers = (layer for _ in range(3) for layer in (nn.LayerNorm(64), nn.Linear(64, 64)))
    model, ids = nn.Sequential(nn.Embedding(50, 64), *layers), torch.randint(50, (4, 32))
    torch.onnx.export(model, ids, tmp_path / "float.onnx", dynamo=False)
    quantize_dynamic(tmp_path / "float.onnx", path := tmp_path / "small.onnx")
    fast = nbtrt.convert(path, ids, fallback=False, tf32=False)
    assert "DequantizeLinear" in {row.op for row in rows(fast, "rewritten")}
    assert fast.report.accuracy.max_abs < 1e-5
    half = nbtrt.convert(path, ids, precision="fp16", rtol=1e-2, atol=1e-2)
    assert any("near-ties" in note for note in half.report.accuracy.notes)
    assert half.report.accuracy.max_abs >= (half(ids) - fast(ids)).abs().max() - 1e-5 > 1e-2


def test_codes_that_are_gathered_for_an_integer_product(write):
    path = write(
        """(int64[3] ids) => (float[3, 2] y) <uint8[2, 2] table = {1, 200, 3, 4}> {
            rows = Gather(table, ids)
            product = MatMulInteger(rows, table)
            y = Cast<to = 1>(product)
        }"""
    )
    agrees(nbtrt.convert(path, fallback=False, tf32=False), path, torch.tensor([1, 0, 1]))


@pytest.mark.parametrize("zero", [0, -3])
def test_the_reference_does_not_saturate_a_product_of_uint8_and_int8(write, zero):
    path = write(
        f"""(float[2, 8] x) => (int32[2, 1] y) <int8[8, 1] w = {{{", ".join(["127"] * 8)}}},
            int8 zero = {{{zero}}}> {{
            codes, step, own = DynamicQuantizeLinear(x)
            y = MatMulInteger(codes, w{", own, zero" * bool(zero)})
        }}"""
    )
    fast = nbtrt.convert(path, torch.ones(2, 8), fallback=False, tf32=False)
    assert fast(torch.ones(2, 8)).tolist() == [[8 * 255 * (127 - zero)]] * 2


@pytest.mark.parametrize(
    ("node", "x", "w"),
    [
        ("QLinearMatMul", (1, 8), (8, 1)),
        ("QLinearConv", (1, 8, 1, 1), (1, 8, 1, 1)),
    ],
)
def test_nor_does_it_saturate_a_product_of_static_codes(write, node, x, w):
    path = write(
        f"""(float{list(x)} x) => (float{[1] * len(x)} y) <int8{list(w)} w = {{{"127, " * 7}127}},
            float one = {{1}}, float step = {{2048}}, uint8 zero = {{0}}, int8 none = {{0}}> {{
            codes = QuantizeLinear(x, one, zero)
            sum = {node}(codes, one, zero, w, one, none, step, zero)
            y = DequantizeLinear(sum, step, zero)
        }}"""
    )
    fast = nbtrt.convert(path, torch.full(x, 254.0))
    assert fast(torch.full(x, 254.0)).item() == 2048 * round(8 * 254 * 127 / 2048)
    assert fast.report.accuracy.max_abs == 0


def test_an_engine_lists_the_nodes_that_it_repeats_before_their_readers(write):
    """Diagnosis runs them one by one."""
    path = write(AROUND_DET.replace("y = MatMul(column, w)", "v = Add(w, w) y = MatMul(column, v)"))
    fast = nbtrt.convert(path, shapes={"x": "2,3,3"})
    last = conversion_of(fast).variants[0].program.steps[-1]
    kinds = [op.origin.op for op in last.ops]
    assert kinds == ["Constant", "Unsqueeze", "Constant", "Add", "MatMul"]


def test_ranges_by_the_files_own_axis_names_and_a_mapping_as_the_example(write):
    path = write("(float[n, t] x, float[n, 1] b) => (float[n, t] y) { y = Add(x, b) }")
    fast = nbtrt.convert(path, shapes={"n": "1:2:4", "t": "3:5:9"})
    agrees(fast, path, torch.randn(4, 9), torch.randn(4, 1))
    example = UserDict(b=torch.ones(2, 1), x=torch.ones(2, 7))
    fast = nbtrt.convert(path, example, shapes={"n": "1:4"})
    agrees(fast, path, torch.randn(3, 7), torch.randn(3, 1))
    for shapes, words in (({"n": "1:4"}, "x open"), ({"n": "1:4,3"}, "takes one range")):
        with pytest.raises(nbtrt.NbtrtError, match=words):
            nbtrt.convert(path, shapes=shapes)
