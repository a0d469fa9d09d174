"""Each kind of bottleneck is found at its line, and goes when its cure is followed."""

from pathlib import Path

import pytest
import torch
import transformers
from torch import nn, randn

import nbtrt
from nbtrt.deployment.storage.archive import report_in
from tests.helpers import Function, Sandwich, off_by
from tests.inspection.models import (
    SHAPES,
    Block,
    X,
    capped,
    convolutions,
    gated_result,
    gated_weights,
)


def report_of(model, x=X, shapes=SHAPES, **options):
    return nbtrt.analyze(
        model, x, shapes=shapes, **{"precision": "fp16", "verify": False} | options
    )


def kinds(report):
    return [bottleneck.kind for bottleneck in report.bottlenecks]


def test_a_healthy_model_has_none():
    assert kinds(report_of(Block())) == []
    assert kinds(report_of(convolutions(), randn(4, 3, 128, 128), None)) == []


@pytest.mark.parametrize(
    ("ill", "why", "cured", "is_same"),
    [
        (Block(4, gated_weights), "its form", Block(4, gated_result), True),
        (Block(2, width=1024), "head size is 512", Block(4, width=1024), False),
        (Block(4, capped), "tanh", Block(4), False),
    ],
)
def test_unfused_attention(ill, why, cured, is_same):
    one = {"x": X[:1], "shapes": {"x": "1,8:96:256,128"}}
    report = report_of(ill, **one)
    (found,) = (each for each in report.bottlenecks if each.kind == "attention")
    assert why in found.problem and found.source.startswith("test")
    assert "attention" in [kernel.kind for kernel in report_of(cured, **one).kernels]
    assert not is_same or off_by(cured(X), ill(X)) < 1e-5


@pytest.mark.parametrize(("heads", "why"), [(16, "head size is 8"), (1, "one head")])
def test_heads_that_only_a_torch_model_gets_padded(heads, why, tmp_path):
    x, path = X[:1].cpu(), tmp_path / "block.onnx"
    torch.onnx.export(Block(heads).cpu(), (x,), path, verbose=False)
    assert why in report_of(path, x, None).next_step
    assert kinds(report_of(Block(heads), X[:1], None)) == []


def test_the_one_unfused_layer_is_named_and_leads():
    model = nn.Sequential(Block(), Block(16, capped)).eval()
    report = report_of(model, shapes={"input": "1:4:32,8:96:1024,128"})
    first, memory = report.bottlenecks
    assert (first.module, memory.module) == ("1", "1") and report.next_step == str(first)
    assert "axis 1 of input at its max of 1024" in memory.problem
    assert "1.1 GB of the 2.2 GB" in memory.cost
    assert "memory" not in kinds(report_of(model, shapes={"input": "1:4:32,8:96:96,128"}))


def test_unfused_attention_is_not_charged_to_its_table_of_biases():
    config = transformers.T5Config(vocab_size=99, d_model=64, d_kv=16, d_ff=64, num_layers=1)
    model, ids = transformers.T5EncoderModel(config).eval(), torch.randint(99, (2, 64))
    report = report_of(model, ids, {"input_ids": "2,8:64:128"}, precision="fp32")
    (found,) = (each for each in report.bottlenecks if each.kind == "attention")
    assert found.module == "encoder.block.0.layer.0.SelfAttention"


def test_float32_attention():
    assert 'precision="fp16"' in report_of(Block(), precision="fp32").next_step


def test_an_island_of_float32():
    (found,) = report_of(Block(), fp32_modules=["up"]).bottlenecks
    assert (found.kind, found.module) == ("float32", "up") and "fp32_modules" in found.cure


class Shuffling(nn.Module):
    def __init__(self, turn):
        super().__init__()
        self.layers, self.turn = nn.ModuleList(nn.Conv2d(32, 32, 3, 1, 1) for _ in range(4)), turn
        self.eval()

    def forward(self, x):
        for layer in self.layers:
            x = self.turn(layer(x))
        return x.mean()


def test_copies():
    x = randn(4, 32, 32, 32).half()
    turning = report_of(Shuffling(lambda x: x.transpose(1, 2)).half(), x, None)
    assert kinds(turning) == ["copies"] and "change of layout" in turning.next_step
    assert kinds(report_of(Shuffling(lambda x: x).half(), x, None)) == []


def test_a_width_that_tensorrt_must_pad():
    x = randn(512, 64).half()
    odd, even = (report_of(nn.Linear(64, n).half().eval(), x, None) for n in (8191, 8192))
    assert "a multiple of 8" in odd.next_step and kinds(even) == []


def test_a_cast_of_a_large_input():
    model, x = nn.Sequential(nn.Linear(4096, 8)).eval(), randn(512, 4096)
    assert "model.half()" in report_of(model, x, None).next_step
    assert kinds(report_of(model.half(), x.half(), None)) == []


@pytest.mark.no_gpu
def test_int8_results_that_leave_in_float32():
    x = randn(4, 3, 128, 128)
    report = report_of(convolutions(), x, None, precision="int8", calibration=[x])
    assert kinds(report) == ["quantisation"]
    assert report_of(convolutions(), x, None).floor("A10") < report.floor("A10")


def test_a_trip_to_torch_between_small_engines():
    report = nbtrt.analyze(Sandwich(torch.special.bessel_j0), randn(2, 4))
    trip, small = report.bottlenecks
    assert (trip.kind, trip.cost, small.kind) == (
        "trips",
        "That is 1 trip to torch.",
        "small engines",
    )
    assert "helpers.py:" in trip.source and report.next_step == str(trip)


class Twice(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.shared, self.between = nn.Linear(512, 512), between
        self.eval()

    def forward(self, x):
        return self.shared(self.between(self.shared(x)))


def test_weights_in_two_engines():
    x = randn(64, 512)
    split = nbtrt.analyze(Twice(torch.special.bessel_j0), x)
    (found,) = (each for each in split.bottlenecks if each.kind == "weights")
    assert found.module == "shared" and "1.0 MB" in found.cost
    whole = nbtrt.analyze(Twice(torch.sin), x)
    assert kinds(whole) == [] and whole.plan_bytes < 0.7 * split.plan_bytes


def test_weights_that_are_only_alike_are_not_stored_twice():
    layers = [nn.Linear(512, 512, bias=False) for _ in range(2)]
    for number, layer in enumerate(layers):
        nn.init.eye_(layer.weight).data[9, 9] = number
    model = nn.Sequential(layers[0], Function(torch.special.bessel_j0), layers[1]).eval()
    assert "weights" not in kinds(nbtrt.analyze(model, randn(64, 512)))


def test_the_axis_that_drives_memory_may_be_at_its_max_already():
    report = report_of(
        Block(16, capped), shapes={"x": "batch=1:1:2,length=8:1024:1024,128"}, x=X[:1]
    )
    assert "driven by length" in report.bottlenecks[-1].problem


def test_a_file_with_no_kernels_claims_nothing():
    report = report_in(Path(__file__).parents[1] / "storage" / "format_4.nbtrt")
    assert not report.bottlenecks.are_all_known and not report.kernels
