"""Real models whose sizes depend on data: python -m benchmarks.data_sizes [piper|mask_rcnn]

Each is compared with its original on calls that the conversion never saw.
"""

from __future__ import annotations

import json
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnxruntime
import skimage.data
import torch
import torchvision
from huggingface_hub import hf_hub_download

import nbtrt
from benchmarks.models import ATOL, RTOL, enliven
from nbtrt.core.structure import tensors_in

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PHRASES = (
    "ðə kwˈɪk bɹˈaʊn fˈɑːks.",  # noqa: RUF001
    "həlˈoʊ wˈɜːld.",  # noqa: RUF001
    "ðə bˈɜːtʃ kənˈuː slˈɪd ɔnðə smˈuːð plˈæŋks.",  # noqa: RUF001
)


def measure(
    convert: Callable[[], Any], original: Callable[..., Any], calls: Sequence[tuple[Any, ...]]
) -> str:
    started = time.perf_counter()
    fast = convert()
    seconds = time.perf_counter() - started
    wrong = total = 0
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.simplefilter("always")
        for call in calls:
            pairs = zip(tensors_in(fast(*call)), tensors_in(original(*call)), strict=True)
            for actual, wanted in pairs:
                assert actual.shape == wanted.shape, (actual.shape, wanted.shape)
                wrong += int((~torch.isclose(actual, wanted, RTOL, ATOL)).sum())
                total += wanted.numel()
    report = fast.report
    return (
        f"{wrong} of {total} elements wrong  ops {report.coverage:.1%}  FLOPs "
        f"{report.flop_coverage:.1%}  engines {report.engine_count}  {seconds:.0f} s"
        + "".join(f"\n  warning: {warning.message}" for warning in caught)
    )


def piper() -> str:
    """Its noise is scaled to zero, so that the two sides can be compared."""
    path, config = (hf_hub_download("rhasspy/piper-voices", VOICE + end) for end in ("", ".json"))
    ids = json.loads(Path(config).read_text(encoding="utf-8"))["phoneme_id_map"]
    session = onnxruntime.InferenceSession(path)

    def call(phrase: str) -> tuple[torch.Tensor, ...]:
        padded = "_".join(f"^{phrase}$")
        tokens = torch.tensor([[number for phoneme in padded for number in ids[phoneme]]])
        return tokens, torch.tensor([tokens.shape[1]]), torch.tensor([0.0, 1.0, 0.0])

    def original(*args: torch.Tensor) -> list[torch.Tensor]:
        feed = {port.name: x.numpy() for port, x in zip(session.get_inputs(), args, strict=True)}
        return [torch.from_numpy(y) for y in session.run(None, feed)]

    example, *others = map(call, PHRASES)
    shapes = {"input": "1,16:128"}
    return measure(
        lambda: nbtrt.convert(path, example, shapes=shapes, cache=False), original, others
    )


def mask_rcnn() -> str:
    """Untrained. The example is one photograph; the other calls have other sizes, and two."""

    def photograph(name: str, height: int, width: int) -> torch.Tensor:
        pixels = torch.from_numpy(getattr(skimage.data, name)()).permute(2, 0, 1) / 255
        return torch.nn.functional.interpolate(pixels[None], (height, width), mode="area")[0]

    model = torchvision.models.detection.maskrcnn_resnet50_fpn(
        weights_backbone=None,
        num_classes=3,
        min_size=128,
        max_size=192,
        rpn_post_nms_top_n_test=50,
        box_detections_per_img=10,
    )
    example = [photograph("astronaut", 128, 160)]
    calls = [
        ([photograph("coffee", 128, 160)],),
        ([photograph("chelsea", 100, 140), photograph("rocket", 150, 120)],),
    ]
    enliven(model, lambda: model(example + calls[0][0]))
    shapes = {"images.*": "3,96:128:160,96:160:192"}
    return measure(
        lambda: nbtrt.convert(model, (example,), shapes=shapes, cache=False), model, calls
    )


if __name__ == "__main__":
    for job in (piper, mask_rcnn):
        if job.__name__ in sys.argv or len(sys.argv) == 1:
            torch.manual_seed(0)
            print(f"{job.__name__:10} {job()}", flush=True)
