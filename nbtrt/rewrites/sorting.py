"""Sorting and ranking with torch's order among ties, which TensorRT's TopK leaves open."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nbtrt.core.torch_private import named_arguments
from nbtrt.rewrites.registry import rewrite
from nbtrt.rewrites.tools import aten, largest, limit_work

TOPK_LIMIT = 3840


def _order_by_topk(x: Tensor, descending: bool) -> tuple[Tensor, Tensor]:
    size = x.shape[-1]
    values, index = x.topk(size, largest=descending)
    previous = values.index_select(-1, (torch.arange(size) - 1).clamp(min=0))
    run = (values != previous).long().cumsum(-1)
    # A second pass over keys that cannot tie; they stay below 2**24, so float32 holds them.
    keys = (run * size + index).float().topk(size, largest=False).values
    return values, keys.long() - run * size


def _order_by_counting(x: Tensor, descending: bool) -> tuple[Tensor, Tensor]:
    limit_work([*x.shape, x.shape[-1]], f"sort of more than {TOPK_LIMIT} elements")
    place = torch.arange(x.shape[-1])
    mine, other = x.unsqueeze(-1), x.unsqueeze(-2)
    before = (other > mine) if descending else (other < mine)
    rank = (before | ((other == mine) & (place < place[:, None]))).int().sum(-1)
    index = torch.zeros_like(rank).scatter(-1, rank, place.expand(x.shape))
    return x.gather(-1, index), index


@rewrite(aten.sort.default, aten.sort.stable, reason="TensorRT has no sort; ranked, ties in order")
def sort(x: Tensor, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    if x.dim() == 0:
        return x.clone(), torch.zeros((), dtype=torch.int64)
    rows = (x.int() if x.dtype is torch.bool else x).movedim(dim, -1)
    order = _order_by_topk if largest(x.shape[dim]) <= TOPK_LIMIT else _order_by_counting
    values, index = order(rows, descending)
    return values.movedim(-1, dim).to(x.dtype), index.movedim(-1, dim)


@rewrite(aten.topk.default, reason=f"TensorRT's TopK stops at k = {TOPK_LIMIT}; sorted and cut")
def long_topk(x: Tensor, k: Any, dim: int, arguments: Any, op: Any) -> Any:
    if x.dim() and largest(k) <= TOPK_LIMIT:
        return NotImplemented
    descending = named_arguments(op, *arguments)["largest"]
    ordered = x.sort(dim, descending)
    return tuple(part.narrow(dim, 0, k) if x.dim() else part for part in ordered)


@rewrite(aten.kthvalue.default, reason="taken from the sorted values")
def kth_value(x: Tensor, k: Any, dim: int, keepdim: bool) -> tuple[Tensor, ...]:
    if x.dim() == 0:
        return tuple(x.sort())
    parts = (part.index_select(dim, torch.full((1,), k - 1)) for part in x.sort(dim))
    return tuple(part if keepdim else part.squeeze(dim) for part in parts)


@rewrite(aten.median.dim, aten.median.default, reason="taken from the sorted values")
def median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return kth_value(x.reshape(-1), (x.numel() + 1) // 2, 0, False)[0]
    return kth_value(x, (x.shape[dim] + 1) // 2 if x.dim() else 1, dim, keepdim)


@rewrite(aten.searchsorted.Tensor, reason="TensorRT has no search; smaller entries are counted")
def search_sorted(
    sorted_sequence: Tensor, x: Tensor, out_int32: bool, right: bool, side: str | None = None
) -> Tensor:
    limit_work([*x.shape, sorted_sequence.shape[-1]], "sorted search")
    entries = sorted_sequence.unsqueeze(-2) if sorted_sequence.dim() > 1 else sorted_sequence
    wanted = x.unsqueeze(-1)
    after = entries > wanted if right or side == "right" else entries >= wanted
    return (~after).long().sum(-1).to(torch.int32 if out_int32 else torch.int64)


@rewrite(aten.bucketize.Tensor, reason="TensorRT has no search; smaller entries are counted")
def bucketize(x: Tensor, boundaries: Tensor, out_int32: bool, right: bool) -> Tensor:
    return search_sorted(boundaries, x, out_int32, right)
