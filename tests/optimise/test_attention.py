import pytest
import torch
from torch import nn

import nbtrt
from tests.attention_models import CAUSAL, OTHERS, SHAPES, Attention, padded
from tests.helpers import assert_same, rows, whole
from tests.plan_figures import figures


@pytest.mark.parametrize("form", CAUSAL | OTHERS)
def test_every_mask_gives_torchs_result(form):
    model = Attention(form)
    fast = whole(model, *padded(16), shapes=SHAPES)
    for length in (2, 7, 130):
        assert_same(fast, model, *padded(length))


@pytest.mark.parametrize("form", CAUSAL | OTHERS)
def test_every_mask_is_fused_and_accumulates_in_float32(form):
    model = Attention(form)
    fast = whole(model, *padded(16), shapes=SHAPES, precision="fp16", tolerance=1e-2)
    built = figures(fast.engines[0].plan)
    assert (built["fused_attention"], built["attention_accumulates_in"]) == (1, ["FP32"])
    assert built["causal_kernel"] or form not in CAUSAL
    assert (fast.report.builds, fast.report.notices) == (1, ())
    assert not any(row.precision_note for row in fast.report.ops)


@pytest.mark.parametrize("form", ["flag", "lowest_float"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_model_that_is_narrow_already(form, dtype):
    x, mask = padded(16)
    fast = nbtrt.convert(Attention(form).to(dtype), (x.to(dtype), mask), shapes=SHAPES)
    built = figures(fast.engines[0].plan)
    assert (built["fused_attention"], built["attention_accumulates_in"]) == (1, ["FP32"])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("form", ["flag", "tril", "window", "padded", "buffer", "two_fills"])
def test_no_mask_is_stored_in_the_plan(form, precision):
    model, length = Attention(form, longest=2048), 2048
    args = torch.randn(1, length, 128), torch.ones(1, length, dtype=torch.int64)
    report = nbtrt.analyze(model, args, precision=precision, verify=False)
    assert report.coverage == 1
    assert report.plan_bytes < length * length / 2


def test_a_window_that_only_long_inputs_reach_is_not_taken_for_causal():
    model = Attention("window")
    assert_same(whole(model, *padded(4), shapes=SHAPES), model, *padded(40))


def test_the_users_choices_outrank_the_restated_mask():
    model = Attention("tril")
    fast = nbtrt.convert(model, padded(16), shapes=SHAPES, torch_ops=["tril"])
    assert "aten.tril" in {row.op for row in rows(fast, "torch")}


@pytest.mark.parametrize("form", ["padded", "window", "keys", "grouped"])
def test_restated_attention_runs_in_torch_too(form, monkeypatch):
    monkeypatch.setitem(nbtrt.rewrites.registry.BUILT_IN, torch.ops.nbtrt.attention.default, [])
    model = Attention(form)
    fast = nbtrt.convert(model, padded(16), shapes=SHAPES, verify=False, cache=False)
    assert rows(fast, "torch") or form == "grouped"
    assert_same(fast, model, *padded(9))


def test_float32_says_that_attention_is_unfused():
    full, half = (
        nbtrt.analyze(Attention("plain"), padded(16), shapes=SHAPES, precision=p, verify=False)
        for p in ("fp32", "fp16")
    )
    assert "unfused" in full.notices[0] and "--precision fp16" in full.notices[0]
    assert full.segments[0].activation_bytes > 2 * half.segments[0].activation_bytes


class Stacked(nn.Module):
    """Queries, keys and values from one layer, taken apart as timm or GPT-2 does."""

    def __init__(self, split):
        super().__init__()
        self.qkv, self.split = nn.Linear(64, 192), split

    def forward(self, x):
        mixed = nn.functional.scaled_dot_product_attention(*self.split(self.qkv(x)))
        return mixed.transpose(1, 2).flatten(2)


def stack(qkv):
    return qkv.reshape(*qkv.shape[:2], 3, 2, 32).permute(2, 0, 3, 1, 4)


def by_head(pieces):
    return [x.unflatten(-1, (2, 32)).transpose(1, 2) for x in pieces]


@pytest.mark.parametrize(
    "split",
    [
        lambda qkv: stack(qkv).unbind(0),
        lambda qkv: (lambda parts: (parts[2], parts[0], parts[1]))(stack(qkv)),
        lambda qkv: by_head(qkv.split(64, 2)),
        lambda qkv: by_head(qkv.chunk(3, -1)[::-1]),
    ],
)
def test_projections_share_one_copy(split):
    shapes = {"x": "1:2:4,2:64:256,64"}
    model, x = Stacked(split).eval(), torch.randn(2, 9, 64)
    fast = whole(model, x, shapes=shapes, precision="fp16", tolerance=1e-2)
    # A cast in, the product, one copy, attention, and a cast out.
    assert figures(fast.engines[0].plan)["steps"] == 5
