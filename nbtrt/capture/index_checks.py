"""Checks indices on the host while the model is tried on inputs that may not be valid.

On a GPU an index out of range is a device-side assert, which ruins the kernel's CUDA context.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from nbtrt.core import torch_private

_ALONG_DIM = ("gather", "scatter", "index_select", "index_add", "index_copy", "index_reduce")


def _limits(op: Any, args: Any) -> Iterator[tuple[Any, int, int]]:
    """Each index tensor, with its least value and the size that it indexes."""
    name = op.overloadpacket.__name__.strip("_")
    if name.startswith("embedding") and "renorm" not in name:
        yield args[1], 0, len(args[0])
    elif name.startswith(_ALONG_DIM) and args[0].dim():
        yield args[2], 0, args[0].shape[args[1]]
    elif name == "index" or name.startswith("index_put"):
        dim = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, -args[0].shape[dim], args[0].shape[dim]
            dim += index.dim() if is_mask else 1
    elif name.startswith("max_unpool"):
        yield args[1], 0, torch.Size(args[2]).numel()
    elif name in ("take", "put"):
        yield args[1], -args[0].numel(), args[0].numel()


class IndexChecks(torch_private.TorchDispatchMode):
    """Raises on an index out of range, before a GPU kernel could assert on it."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for index, low, size in _limits(func, args) if func.namespace == "aten" else ():
            if index.numel() and not low <= int(index.min()) <= int(index.max()) < size:
                raise IndexError(f"an index is out of range for a size of {size}")
        return func(*args, **(kwargs or {}))


def checking_indices() -> contextlib.AbstractContextManager[Any]:
    return IndexChecks() if torch.cuda.is_initialized() else contextlib.nullcontext()
