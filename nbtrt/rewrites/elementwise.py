"""Elementwise ops that TensorRT lacks, or whose usual translation is wrong at the edges."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from nbtrt.rewrites.registry import rewrite
from nbtrt.rewrites.tools import aten


@rewrite(
    aten.bitwise_and.Scalar, reason="TensorRT has no integer bit ops; a low mask is a remainder"
)
def low_bits(x: Tensor, other: Any) -> Tensor:
    is_mask = isinstance(other, int) and 0 < other < 2**62 and other & (other + 1) == 0
    return x % (other + 1) if is_mask and x.dtype in (torch.int32, torch.int64) else NotImplemented


@rewrite(
    aten.__lshift__.Scalar,
    aten.__rshift__.Scalar,
    aten.bitwise_left_shift.Tensor_Scalar,
    aten.bitwise_right_shift.Tensor_Scalar,
    reason="TensorRT has no integer bit ops; a shift is a product or a division",
)
def shift(op: Any, x: Tensor, other: Any) -> Tensor:
    if not isinstance(other, int) or not 0 <= other < 8 * x.element_size() - 1:
        return NotImplemented
    return x * 2**other if "lshift" in str(op) or "left" in str(op) else x // 2**other


@rewrite(
    aten.floor_divide.default, aten.floor_divide.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode
)
def integer_division(x: Tensor, other: Any, rounding_mode: str | None = "floor") -> Tensor:
    """In integers throughout: by way of float32, quotients are wrong from 2**24."""
    dtype = torch.result_type(x, other)
    if rounding_mode is None or dtype.is_floating_point:
        return NotImplemented
    x = x.to(dtype)
    other = other.to(dtype) if isinstance(other, Tensor) else torch.full((), other, dtype=dtype)
    quotient = torch.ops.prims.div(*torch.broadcast_tensors(x, other))
    if rounding_mode == "trunc":
        return quotient
    return quotient - ((quotient * other != x) & ((x < 0) != (other < 0))).to(dtype)


@rewrite(aten.log1p.default)
def log1p(x: Tensor) -> Tensor:
    """log(1 + x) alone loses every digit of a small x."""
    return torch.where(x.abs() < 1e-2, x * (1 - x * (0.5 - x / 3)), (1 + x).log())


@rewrite(aten.expm1.default)
def expm1(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 1e-2, x * (1 + x * (0.5 + x / 6)), x.exp() - 1)


@rewrite(aten.log_sigmoid.default)
def log_sigmoid(x: Tensor) -> Tensor:
    return x.clamp(max=0) - (-x.abs()).exp().log1p()


@rewrite(aten.logaddexp.default)
def logaddexp(x: Tensor, other: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(x, other), -1).logsumexp(-1)


@rewrite(aten.atan2.default)
def atan2(x: Tensor, other: Tensor) -> Tensor:
    angle = torch.where((other == 0) & (x == 0), 0, x / other).atan()
    return torch.where(sign_bit(other), angle + torch.where(sign_bit(x), -math.pi, math.pi), angle)


@rewrite(aten.hypot.default, reason="written with a square root")
def hypot(x: Tensor, other: Tensor) -> Tensor:
    scale = torch.maximum(x.abs(), other.abs())  # keeps the squares from overflowing
    safe = torch.where((scale == 0) | scale.isinf(), 1, scale)
    return ((x / safe).square() + (other / safe).square()).sqrt() * safe


@rewrite(aten.fmax.default, aten.fmin.default, reason="written as a choice that skips NaN")
def extreme_without_nan(op: Any, x: Tensor, other: Tensor) -> Tensor:
    better = x > other if op is aten.fmax.default else x < other
    return torch.where(better | other.isnan(), x, other)


@rewrite(aten.signbit.default, torch.ops.prims.signbit.default)
def sign_bit(x: Tensor) -> Tensor:
    """The reciprocal tells -0 from 0."""
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() else x < 0
