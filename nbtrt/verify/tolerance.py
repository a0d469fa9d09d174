"""How far a result may be from torch's. docs/accuracy.md gives the reasons."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass, replace

import torch

from nbtrt.settings import Settings

MASK_VALUE = 1e30  # a magnitude from here on stands for "masked", and is no measure of the rest


@dataclass(frozen=True)
class Tolerance:
    """An element may be off by `rtol` of itself, plus `share` of the output's typical magnitude."""

    rtol: float
    share: float
    atol: float | None = None  # the user's, which takes the place of `share`
    rms: float | None = None  # a limit on the error's norm, relative to the output's
    slight: float = 0.0  # up to this share of the output's norm, an error may be mere rounding

    def absolute(self, expected: torch.Tensor) -> float:
        return self.share * typical_magnitude(expected) if self.atol is None else self.atol

    def inner_slack(self, expected: torch.Tensor) -> float:
        """More room for a value inside the model, where a few channels dwarf the typical one."""
        return self.share * peak(expected) / 4 if self.atol is None else 0.0


DEFAULTS = {
    "fp32": Tolerance(1e-3, 1e-4, slight=1e-3),
    "tf32": Tolerance(5e-3, 1e-2, slight=2e-2),
    "fp16": Tolerance(1e-2, 3e-2, slight=5e-2),
    "bf16": Tolerance(5e-2, 2e-1, slight=2e-1),
    "int8": Tolerance(1e-1, 1.0, rms=0.2),
}


def arithmetic(settings: Settings, dtypes: Set[torch.dtype], on_gpu: bool) -> str:
    """The coarsest arithmetic in play, as a key of DEFAULTS."""
    used = [settings.precision, "tf32" if on_gpu and settings.tf32 else "fp32"]
    used += [
        n for n, dtype in (("fp16", torch.float16), ("bf16", torch.bfloat16)) if dtype in dtypes
    ]
    return max(used, key=list(DEFAULTS).index)


def tolerance_for(settings: Settings, name: str) -> Tolerance:
    default = DEFAULTS[name]
    if settings.rtol is None and settings.atol is None:
        return default
    rtol = default.rtol if settings.rtol is None else settings.rtol
    return replace(default, rtol=rtol, atol=settings.atol, rms=None, slight=0.0)


def typical_magnitude(tensor: torch.Tensor) -> float:
    """The 90th percentile of the non-zero magnitudes: blind to mask values, and to sparsity."""
    flat = tensor.reshape(-1)
    for sample in (flat[:: len(flat) // 4096 | 1], flat):
        magnitudes = sample.abs().double()
        magnitudes = magnitudes[(magnitudes > 0) & (magnitudes < MASK_VALUE)]
        if len(magnitudes) >= 64 or (len(magnitudes) and sample is flat):
            return float(magnitudes.kthvalue(len(magnitudes) - len(magnitudes) // 10).values)
    return 0.0


def peak(tensor: torch.Tensor) -> float:
    """The largest magnitude of a float tensor, mask values aside; 0 for any other tensor."""
    if not tensor.numel() or not (tensor.is_floating_point() or tensor.is_complex()):
        return 0.0
    magnitudes = tensor.abs().float()
    return float(magnitudes.where(magnitudes < MASK_VALUE, 0).max())
