"""What each float precision does to pretrained ResNet-18: python -m benchmarks.precision"""

from __future__ import annotations

import timm
import torch
import torchvision

import nbtrt
from nbtrt.core.tolerance import typical_magnitude
from tests.photographs import crops
from tests.verify.test_tolerance import with_tf32


@torch.no_grad()
def main() -> None:
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    calibration, held_out = crops(64, seed=0), crops(256, seed=1)
    expected = torch.cat([model(x) for x in held_out.split(16)])
    variants = {"tf32, emulated in torch": with_tf32(model)}
    for precision in ("fp32", "fp16", "bf16"):
        options = {"precision": precision, "calibration": calibration.split(16), "tf32": False}
        fast = nbtrt.convert(model, calibration[:16], cache=False, **options)  # type: ignore[arg-type]
        variants[
            f"{precision} in {fast.report.executor}, {fast.report.plan_bytes / 1e6:.1f} MB"
        ] = fast
    for name, variant in variants.items():
        actual = torch.cat([variant(x) for x in held_out.split(16)])
        agreeing = int((actual.argmax(1) == expected.argmax(1)).sum())
        error = float((actual - expected).abs().max())
        print(
            f"{name:50} top-1 agrees on {agreeing} of {len(held_out)}; largest error {error:.1e}, "
            f"{error / typical_magnitude(expected):.1e} of the typical magnitude"
        )
    resnet50, x = torchvision.models.resnet50().eval(), torch.randn(1, 3, 224, 224)
    full, half = (
        nbtrt.analyze(resnet50, x, precision=p, cache=False).plan_bytes for p in ("fp32", "fp16")
    )
    print(
        f"ResNet-50's plan: fp16 {half / 1e6:.1f} MB, fp32 {full / 1e6:.1f} MB, ratio "
        f"{half / full:.3f}"
    )


if __name__ == "__main__":
    main()
