"""Small FFTs as products with the DFT matrix."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from nbtrt.rewrites import registry
from nbtrt.rewrites.complex_numbers import joined, parts
from nbtrt.rewrites.tools import Declined, aten, largest

LONGEST = 1024


def _rewrite(op: Any) -> Any:
    reason = "TensorRT has no FFT; multiplied by the DFT matrix"
    return registry.rewrite(op, reason=reason, table=registry.FOR_COMPLEX)


def _waves(inputs: Any, outputs: Any, length: Any, normalization: int) -> tuple[Tensor, Tensor]:
    if largest(length) > LONGEST:
        raise Declined(f"TensorRT has no FFT, and over {LONGEST} points a matrix product is slower")
    # Reduced in integers first, so that the angles keep their precision.
    turns = (torch.arange(inputs)[:, None] * torch.arange(outputs)) % length
    points = torch.full((), length, dtype=torch.float32)
    angle = turns.float() * (2 * math.pi / points)
    scale = points ** (-normalization / 2)
    return angle.cos() * scale, angle.sin() * scale


def _transform(
    real: Tensor, imag: Tensor | None, dim: int, outputs: Any, normalization: int, forward: bool
) -> tuple[Tensor, Tensor]:
    length = real.shape[dim]
    cos, sin = _waves(length, outputs, length, normalization)
    sin = -sin if forward else sin
    a = real.movedim(dim, -1)
    out_real, out_imag = a @ cos, a @ sin
    if imag is not None:
        b = imag.movedim(dim, -1)
        out_real, out_imag = out_real - b @ sin, out_imag + b @ cos
    return out_real.movedim(-1, dim), out_imag.movedim(-1, dim)


@_rewrite(aten._fft_c2c.default)
def complex_to_complex(x: Tensor, dim: Any, normalization: int, forward: bool) -> Tensor:
    real, imag = parts(x)
    for axis in dim:
        real, imag = _transform(real, imag, axis, real.shape[axis], normalization, forward)
    return joined(real, imag)


@_rewrite(aten._fft_r2c.default)
def real_to_complex(x: Tensor, dim: Any, normalization: int, onesided: bool) -> Tensor:
    length = x.shape[dim[-1]]
    outputs = length // 2 + 1 if onesided else length
    last = joined(*_transform(x, None, dim[-1], outputs, normalization, True))
    return complex_to_complex(last, dim[:-1], normalization, True)


@_rewrite(aten._fft_c2r.default)
def complex_to_real(x: Tensor, dim: Any, normalization: int, last_dim_size: Any) -> Tensor:
    count = last_dim_size // 2 + 1
    spectrum = complex_to_complex(x, dim[:-1], normalization, False)
    real, imag = (part.movedim(dim[-1], -1).narrow(-1, 0, count) for part in parts(spectrum))
    cos, sin = _waves(count, last_dim_size, last_dim_size, normalization)
    # Each frequency but zero and Nyquist also stands for its mirror image.
    frequency = torch.arange(count)[:, None]
    times = 2.0 - ((frequency == 0) | (2 * frequency == last_dim_size)).float()
    return (real @ (cos * times) - imag @ (sin * times)).movedim(-1, dim[-1])
