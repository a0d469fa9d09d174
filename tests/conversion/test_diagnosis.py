import pytest
import torch
from torch import nn

import nbtrt
from nbtrt.conversion.diagnosis import MismatchLocator
from nbtrt.frontends.torch.rewrites import registry
from nbtrt.runtime.program import Program
from tests.helpers import Function, Sandwich, assert_same, rows

aten = torch.ops.aten


@pytest.fixture
def wrong_tanh(monkeypatch, empty_cache):
    wrong = registry.Rewrite(lambda x: (2 * x).sigmoid() * 2.01 - 1, None)
    monkeypatch.setitem(registry.BUILT_IN, "aten::tanh", [wrong])


def test_a_wrong_translation_is_found_with_no_extra_build(wrong_tanh):
    layers = [layer for _ in range(10) for layer in (nn.Linear(8, 8), nn.ReLU())]
    model, x = nn.Sequential(*layers, nn.Tanh(), nn.Linear(8, 8)).eval(), torch.randn(2, 8)
    fast = nbtrt.convert(model, x, cache=False, runtime="onnxruntime")
    (row,) = rows(fast, "torch")
    assert (row.op, row.module, row.reason) == (
        "aten.tanh",
        "20",
        "its result differs from torch's",
    )
    assert fast.report.builds == 3  # the first try, and the two engines that remain
    assert_same(fast, model, x)
    with pytest.raises(nbtrt.NbtrtError, match=r"aten\.tanh"):
        nbtrt.convert(model, x, fallback=False, runtime="onnxruntime")


def test_error_by_module_names_the_first_to_diverge(wrong_tanh):
    model = nn.Sequential(Sandwich(), nn.Tanh(), nn.Linear(3, 3)).eval()
    fast = nbtrt.convert(model, torch.randn(2, 4), verify=False, tf32=False)
    errors = fast.error_by_module()
    assert [(e.module, e.diverges) for e in errors[-3:]] == [
        ("0.last", False),
        ("1", True),
        ("2", True),
    ]


def test_near_ties_are_no_mismatch():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(512, 1) + torch.randn(512, 64) * 1e-7)

        def forward(self, x):
            scores = (x.tanh() @ self.weight).sigmoid()
            return scores.argmax(1), scores.topk(3).indices

    fast = nbtrt.convert(Tied().eval(), torch.randn(64, 512) / 30)
    assert (fast.report.coverage, fast.report.accuracy.passed) == (1, True)
    assert "near-ties" in fast.report.accuracy.notes[0]


def test_a_result_that_cancels_to_zero_is_no_mismatch():
    fast = nbtrt.convert(
        Function(lambda x: (x - x.mean(1, keepdim=True)).mean(1)), torch.randn(8, 999)
    )
    assert (fast.report.coverage, fast.report.accuracy.passed) == (1, True)


def test_a_chaotic_model_still_comes_back_right():
    def chaos(x):
        for _ in range(30):
            x = (x * 9).sin()
        return x

    model, x = Function(chaos), torch.rand(500)
    fast = nbtrt.convert(model, x, tf32=False)
    assert any("amplifies" in row.reason for row in rows(fast, "torch"))
    assert_same(fast, model, x)


@pytest.mark.no_gpu
def test_a_kernel_that_only_onnx_runtime_lacks(tmp_path):
    model, x = Function(lambda x: torch.where(x > 0, x < 1, x < -1)), torch.randn(9)
    fast = nbtrt.convert(model, x, runtime="onnxruntime")
    assert (fast.report.coverage, fast.report.accuracy.passed) == (1, None)
    assert "unverified" in fast.report.accuracy.notes[0]
    fast.save(tmp_path / "saved")
    assert_same(nbtrt.load(tmp_path / "saved"), model, x)


def with_an_exact_trial(monkeypatch):
    """The engine that exposes its values rounds less than the real one, as unfused kernels may."""

    def exposed(self):
        program = self.program
        ops = [op for step in program.steps for op in getattr(step, "ops", [step])]
        return Program(self.graph, ops, program.layout, program.device)

    monkeypatch.setattr(MismatchLocator, "_exposed", exposed)


def labels_of_close_scores(gap):
    model = nn.Sequential(nn.Linear(8, 2), Function(lambda x: x.argmax(1).to(torch.uint8)))
    with torch.no_grad():
        model[0].weight[1], model[0].bias[1] = model[0].weight[0], model[0].bias[0] + gap
    return model.eval()


def test_a_near_tie_that_only_the_fused_engine_turns_is_no_fault(monkeypatch):
    with_an_exact_trial(monkeypatch)
    report = nbtrt.analyze(labels_of_close_scores(1e-5), torch.randn(64, 8), precision="fp16")
    assert report.coverage == 1 and any("near-ties" in note for note in report.accuracy.notes)


def test_a_wrong_choice_between_scores_far_apart_is_still_a_fault(monkeypatch, empty_cache):
    with_an_exact_trial(monkeypatch)
    wrong = registry.Rewrite(lambda x, dim, keepdim: x.argmin(dim, keepdim), None)
    monkeypatch.setitem(registry.BUILT_IN, "aten::argmax", [wrong])
    fast = nbtrt.convert(
        model := labels_of_close_scores(1), x := torch.randn(64, 8), precision="fp16"
    )
    assert torch.equal(fast(x), model(x)) and fast.report.builds > 1
