"""What fp16 builds from trained weights. `benchmarks.engines` has more, and the plain route."""

import copy

import pytest
import torch

import nbtrt
from tests.plan_figures import figures
from tests.trained import WORKLOADS, errors


@pytest.mark.parametrize(
    ("name", "steps", "activation_mib"),
    [
        ("resnet18", 24, 26.2),
        ("minilm", 51, 31.9),
        ("minilm_eager", 52, 31.9),
        ("distilgpt2", 51, 425),
    ],
)
def test_fp16_is_one_fused_engine(name, steps, activation_mib):
    work = WORKLOADS[name]()
    options = {"shapes": work.shapes, "precision": "fp16", "verify": name != "distilgpt2"}
    fast = nbtrt.convert(work.model, (), work.example, cache=False, **options)
    report, built = fast.report, figures(fast.engines[0].plan)
    assert (report.builds, report.coverage, report.notices) == (1, 1, ())
    assert report.precision_shares["fp16"] > 0.999
    assert built["fused_attention"] == work.attention_layers
    assert built["causal_kernel"] == (name == "distilgpt2")
    assert built["steps"] <= steps
    assert report.activation_bytes <= activation_mib * 2**20
    assert report.plan_bytes <= 0.6 * work.weight_bytes
    error, torchs_error = errors(fast, work)
    assert error <= 2 * torchs_error


def test_float32_rounding_does_not_cost_the_engine():
    model = WORKLOADS["whisper_tiny_encoder"]().model
    torch.manual_seed(0)
    report = nbtrt.analyze(model, torch.randn(1, 80, 3000) * 0.3)
    assert (report.engine_count, report.coverage, report.accuracy.passed) == (1, 1, True)


@pytest.mark.parametrize(("dtype", "name"), [(torch.float16, "fp16"), (torch.bfloat16, "bf16")])
def test_a_narrow_model_converts_whole_and_says_what_it_is(resnet18, dtype, name):
    x = torch.randn(1, 3, 64, 64, dtype=dtype)
    fast = nbtrt.convert(copy.deepcopy(resnet18).to(dtype), x)
    report = fast.report
    assert (report.coverage, report.accuracy.passed, report.notices) == (1, True, ())
    assert (report.precision, report.precision_shares) == (name, {name: 1.0})
    assert name in repr(fast) and "fp32" not in repr(fast) + repr(report)
