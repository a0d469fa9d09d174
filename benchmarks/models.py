"""Converts real models, and compares each with torch on inputs that the conversion never saw.

    python -m benchmarks.models [NAME ...]

"Right" is within rtol 1e-2 and atol 2e-3. Untrained nets give outputs near zero, where any result
would pass, so their batch statistics are set from data and `visible` reports the share of output
elements that a result of all zeros would fail.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import timm
import torch
import torchvision
import transformers
from torch import nn

import nbtrt
from nbtrt.core.structure import tensors_in

RTOL, ATOL = 1e-2, 2e-3
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass
class Trial:
    model: nn.Module
    calls: list[dict[str, Any]]  # the example, then others
    shapes: dict[str, str] | None = None


def enliven(model: nn.Module, warm_up: Callable[[], Any]) -> nn.Module:
    """Give an untrained net outputs of ordinary size."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() > 1 and not parameter.any():
                parameter.normal_(std=0.05)
        model.eval()
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.train().momentum = 1.0
        warm_up()
    return model.eval()


def image_model(model: nn.Module, dynamic: bool = False, size: int = 224) -> Trial:
    enliven(model, lambda: model(torch.randn(4, 3, size, size)))
    sizes = [(2, size, size), (1, 97, 160), (3, 256, 131)] if dynamic else [(2, size, size)] * 2
    shapes = {"x": "1:2:4,3,64:224:320,64:224:320"} if dynamic else None
    return Trial(model, [{"x": torch.randn(n, 3, h, w)} for n, h, w in sizes], shapes)


def vision(name: str, dynamic: bool = False, **options: Any) -> Callable[[], Trial]:
    return lambda: image_model(torchvision.models.get_model(name, **options), dynamic)


def tokens(batch: int, length: int) -> dict[str, Any]:
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[1:, length // 2 + 1 :] = 0
    return {"input_ids": torch.randint(1000, (batch, length)), "attention_mask": mask}


def text(name: str, kind: Any = transformers.AutoModel, part: str = "") -> Callable[[], Trial]:
    shapes = {"input_ids": "batch=1:4:8,seq=2:32:128", "attention_mask": "batch,seq"}
    calls = [(4, 32), (1, 7), (8, 101)]
    return lambda: Trial(
        kind.from_pretrained(name).get_submodule(part).eval(), [tokens(*c) for c in calls], shapes
    )


def pretrained(name: str, part: str, argument: str, *shape: int) -> Callable[[], Trial]:
    return lambda: Trial(
        transformers.AutoModel.from_pretrained(name).get_submodule(part).eval(),
        [{argument: torch.randn(shape)} for _ in range(2)],
    )


def detector(name: str, **options: Any) -> Callable[[], Trial]:
    def make() -> Trial:
        model = torchvision.models.get_model(name, weights_backbone=None, **options)
        enliven(model, lambda: model(list(torch.rand(4, 3, 320, 320))))
        return Trial(model, [{"images": [torch.rand(3, 320, 320)]} for _ in range(2)])

    return make


def small_llama() -> Trial:
    config = transformers.LlamaConfig(
        vocab_size=1000,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    shapes = {"input_ids": "batch=1:2:4,seq=1:16:64", "attention_mask": "batch,seq"}
    calls = [tokens(2, 16), tokens(1, 1), tokens(4, 33)]
    return Trial(transformers.LlamaForCausalLM(config).eval(), calls, shapes)


TRIALS: dict[str, Callable[[], Trial]] = {
    "resnet50": vision("resnet50", dynamic=True),
    "deeplabv3_mobilenet_v3_large": vision(
        "deeplabv3_mobilenet_v3_large", dynamic=True, weights_backbone=None
    ),
    "mobilenet_v3_small": vision("mobilenet_v3_small"),
    "vit_b_16": vision("vit_b_16"),
    "swin_t": vision("swin_t"),
    "minilm": text(MINILM),
    "distilgpt2": text("distilbert/distilgpt2", transformers.AutoModelForCausalLM),
    "whisper_tiny_encoder": pretrained(
        "openai/whisper-tiny", "encoder", "input_features", 1, 80, 3000
    ),
    "ssdlite320_mobilenet_v3_large": detector("ssdlite320_mobilenet_v3_large"),
    "convnext_tiny": vision("convnext_tiny", dynamic=True),
    "shufflenet_v2_x0_5": vision("shufflenet_v2_x0_5", dynamic=True),
    "efficientvit_b0": lambda: image_model(timm.create_model("efficientvit_b0")),
    "t5_small_encoder": text("google-t5/t5-small", part="encoder"),
    "small_llama": small_llama,
    "dinov2_small": pretrained("facebook/dinov2-small", "", "pixel_values", 1, 3, 224, 224),
    "wav2vec2_base": pretrained("facebook/wav2vec2-base-960h", "", "input_values", 1, 16000),
}


def run(name: str) -> str:
    torch.manual_seed(0)
    trial = TRIALS[name]()
    started = time.perf_counter()
    fast = nbtrt.convert(trial.model, (), trial.calls[0], shapes=trial.shapes, cache=False)
    seconds = time.perf_counter() - started
    wrong = visible = total = 0
    for call in trial.calls:
        with torch.no_grad():
            expected = tensors_in(trial.model(**call))
        for actual, wanted in zip(tensors_in(fast(**call)), expected, strict=True):
            wrong += int((~torch.isclose(actual, wanted, RTOL, ATOL)).sum())
            visible += int((wanted.abs() * (1 - RTOL) > ATOL).sum())
            total += wanted.numel()
    report = fast.report
    return (
        f"{name:30} {f'{wrong} of {total} WRONG' if wrong else 'right'}  ops "
        f"{report.coverage:.1%}  FLOPs {report.flop_coverage:.1%}  engines {report.engine_count}  "
        f"visible {visible / total:.0%}  {seconds:.0f} s"
    )


if __name__ == "__main__":
    transformers.utils.logging.disable_progress_bar()
    transformers.utils.logging.set_verbosity_error()
    for chosen in sys.argv[1:] or TRIALS:
        try:
            print(run(chosen), flush=True)
        except nbtrt.NbtrtError as failure:
            print(f"{chosen:30} {type(failure).__name__}: {failure}", flush=True)
