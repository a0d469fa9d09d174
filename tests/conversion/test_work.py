"""The report's share of FLOPs is what runs in engines, or else says that it is unknown."""

import math

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from torch import nn, randn

import nbtrt
from nbtrt.cli.thresholds import Thresholds
from tests.cases.fault import Net
from tests.helpers import mlp, off_by

pytestmark = pytest.mark.no_gpu
WIDE, X = randn(16, 1024), randn(4, 16)
STEM = 2 * 4 * 16 * 32 * 2  # FLOPs of the part that converts
STEP = 2 * 4 * 16 * 1024 * 2


@torch.library.custom_op("nbtrt_tests::in_torch", mutates_args=())
def in_torch(x: torch.Tensor) -> torch.Tensor:
    return x @ WIDE @ WIDE.T


@torch.library.custom_op("nbtrt_tests::in_numpy", mutates_args=())
def in_numpy(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() @ WIDE.numpy() @ WIDE.numpy().T)


for op in (in_torch, in_numpy):
    op.register_fake(torch.empty_like)


def looped(s, x):
    start = (torch.tensor(0), s.stem(x))
    return torch.while_loop(lambda i, h: i < 8, lambda i, h: (i + 1, s.step(h)), start)[1]


def branching(s, x):
    return torch.cond(x.sum() > -1e9, lambda h: s.step(h), lambda h: h.clone(), (s.stem(x),))


def mapped(s, x):
    return s.stem(x), torch.vmap(s.step)(x + torch.linspace(-1, 1, 9).view(9, 1, 1))


def fused(s, x):
    return s.layer(s.stem(x)[None]) if x.sum() > -1e9 else x


@pytest.mark.filterwarnings("ignore:.*runs in torch")
@pytest.mark.parametrize(
    ("forward", "outside"),
    [
        pytest.param(looped, 8 * STEP, marks=pytest.mark.slow),
        pytest.param(branching, STEP, marks=pytest.mark.slow),
        (mapped, 9 * STEP),
        (fused, STEP + 2 * 4 * 16 * 64),
        (lambda s, x: in_torch(s.stem(x)), STEP),
        (lambda s, x: torch.tensordot(s.stem(x), WIDE, 1), STEP / 2),
    ],
)
def test_work_outside_the_engines_is_counted_by_running(forward, outside):
    layer = nn.TransformerEncoderLayer(16, 2, 1024, batch_first=True)
    model = Net(forward, stem=mlp(16, 32, 16), step=mlp(16, 1024, 16), layer=layer)
    report = nbtrt.analyze(model, X, torch_modules=["layer", "step"], torch_ops="aten.tensordot")
    assert report.flop_coverage == pytest.approx(STEM / (STEM + outside), rel=0.1)


def test_work_that_cannot_be_counted_is_unknown_and_passes_no_threshold():
    report = nbtrt.analyze(Net(lambda s, x: in_numpy(s.stem(x)), stem=mlp(16, 32, 16)), X)
    assert math.isnan(report.flop_coverage) and "unknown share" in report.next_step
    assert all("an unknown share of FLOPs" in text for text in report._repr_mimebundle_().values())
    assert "% native" not in report._repr_mimebundle_()["text/html"]
    assert "not measured" in next(Thresholds({"min_flop_coverage": 0.01}).missed(report))


@pytest.mark.parametrize(("place", "coverage"), [("", 1), (", front", 0)])
def test_a_files_loop_counts_once_for_each_turn(place, coverage, tmp_path):
    """A list that grows at its end is stacked in the engine; one that grows in front is not."""
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["": 17]> g (float[1,8] x) => (float[1,4] y) {
        start = MatMul(x, w_in)  none = SequenceEmpty()
        last, kept = Loop(steps, yes, start, none) <body = body
            (int64 i, bool go, float[1,256] h, seq(float) l)
            => (bool on, float[1,256] h2, seq(float) l2) {
                on = Identity(go)  z = MatMul(h, w)  h2 = Tanh(z)
                l2 = SequenceInsert(l, h2 PLACE) }>
        all = ConcatFromSequence<axis=0>(kept)  mean = ReduceMean<axes=[0]>(all)
        y = MatMul(mean, w_out) }""".replace("PLACE", place)
    )
    weights = {
        "w_in": randn(8, 256),
        "w": randn(256, 256) / 32,
        "w_out": randn(256, 4),
        "steps": 6,
        "yes": True,
        "front": 0,
    }
    for name, value in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    onnx.save(model, tmp_path / "loop.onnx")
    report = nbtrt.analyze(tmp_path / "loop.onnx", randn(1, 8))
    (loop,) = (row for row in report.ops if row.op == "Loop")
    assert loop.flops == pytest.approx(6 * 2 * 256 * 256, rel=0.02)
    assert report.flop_coverage == pytest.approx(coverage, abs=0.02)


@pytest.mark.slow
def test_the_advice_agrees_with_the_headline():
    from torchvision.transforms import v2

    model = nn.Sequential(v2.Resize(72), v2.CenterCrop(64), nn.Conv2d(3, 8, 3)).eval()
    shapes = {"input": "1,3,96:120:240,96:160:320"}
    report = nbtrt.analyze(model, torch.rand(1, 3, 120, 160), shapes=shapes)
    assert report.coverage < 1 and "Every op" not in report.next_step


@pytest.mark.filterwarnings("ignore:.*runs in torch")
@pytest.mark.parametrize(("rows", "why"), [(100, "missed the engines"), (0, "ran no engine")])
def test_a_metric_that_never_meets_the_engine_accepts_no_int8(rows, why):
    model, held_out, data = mlp(32, 64), randn(100, 32), list(randn(8, 8, 32))
    fast = nbtrt.accelerate(model, lambda m: [m(x) for x in data])

    def metric(tried):
        return -off_by((tried if rows else model)(held_out), model(held_out))

    with pytest.raises(nbtrt.NbtrtError, match=why):
        nbtrt.tune(fast, metric=metric, precisions="int8", profiles=1)
