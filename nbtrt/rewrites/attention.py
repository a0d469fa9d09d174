"""Attention as the plain products and softmax that TensorRT fuses."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from nbtrt.rewrites.registry import rewrite
from nbtrt.rewrites.tools import aten


@rewrite(aten.scaled_dot_product_attention.default)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = (query * scale) @ key.transpose(-1, -2)
    if is_causal:
        future = torch.arange(key.shape[-2]) > torch.arange(query.shape[-2])[:, None]
        scores = scores + torch.where(future, -math.inf, 0.0).to(scores.dtype)
    if attn_mask is None:
        return scores.softmax(-1) @ value
    visible = attn_mask if attn_mask.dtype is torch.bool else attn_mask > -math.inf
    bias = torch.where(attn_mask, 0.0, -math.inf) if attn_mask.dtype is torch.bool else attn_mask
    # torch gives zeros for a row that may attend to nothing, where softmax gives NaN.
    sees_any = visible.any(-1, keepdim=True)
    bias = torch.where(sees_any, bias, 0).to(scores.dtype)
    return ((scores + bias).softmax(-1) @ value) * sees_any
