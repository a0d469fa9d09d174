"""Tells whether a tensor's numbers have changed, however they were written.

A tensor's version misses writes through `.data`, through another tensor over the same memory, and
by some fused kernels. So its storage is *trapped*: marked copy-on-write, with nobody to copy for.
That costs nothing, and torch clears the mark as soon as anything asks for the memory in order to
write it. Only then are the numbers read again.
"""

from __future__ import annotations

import ctypes
import zlib
from collections.abc import Hashable, Iterable
from typing import Any

import psutil
import torch
from torch.utils.weak import WeakIdKeyDictionary

from nbtrt.core.torch_private import tensor_internals, thread_modes

_SAMPLED, _CHUNK = 16, 2**22  # elements
_SMALL_BYTES = 2**16  # on the CPU, so many can be read on every call
_mappings = WeakIdKeyDictionary()  # by storage, what it had before; an array may still view that
_checksums = WeakIdKeyDictionary()  # by storage, and then by the view and its stamp
_resets = 0


def resets() -> int:
    """Count the traps that were sprung and set again, which hides the write from other watchers."""
    return _resets


def checksum_of(tensor: torch.Tensor, keeps_its_size: bool = False) -> int:
    """Return a checksum of a dense tensor's numbers, and trap its storage if that is safe.

    The numbers are read only if they may have been written since the last time. A trapped storage
    cannot grow, as an observer's statistics do. So unless the tensor `keeps_its_size`, it is
    trapped only if a stamp would not do.
    """
    global _resets
    with (
        thread_modes.real_tensors(),
        thread_modes.without_function_modes(),
        thread_modes.outside_transforms(),
    ):
        storage = tensor.untyped_storage()
        was_trapped = tensor_internals.is_trapped(tensor)
        may_grow = not keeps_its_size and (tensor.numel() <= 1 or _is_small(tensor))
        if was_trapped or may_grow or not tensor_internals.trap_writes(tensor):
            known = _checksums.setdefault(storage, {})
        else:
            _resets += storage in _checksums
            known = _checksums[storage] = {}
        view = tensor.dtype, tensor.shape, tensor.stride(), tensor_internals.address_of(tensor)
        stamp = stamp_of(tensor) if needs_a_stamp(tensor) else None
        if view not in known or known[view][0] != stamp:
            known[view] = stamp, _checksum(tensor_internals.alias_of(tensor))
        return known[view][1]


def needs_a_stamp(tensor: torch.Tensor) -> bool:
    """Return whether a write could get past the trap: there is none, or NumPy has the memory."""
    return not (tensor_internals.is_trapped(tensor) and tensor.untyped_storage().resizable())


def _span(tensor: torch.Tensor) -> int:
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def _is_small(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and _span(tensor) * tensor.element_size() <= _SMALL_BYTES


def stamp_of(tensor: torch.Tensor) -> Hashable:
    """Return what shows a write that no trap does.

    That is the version and, where reading makes no GPU wait, the numbers or an even sample of them.
    """
    version = tensor_internals.version_of(tensor)
    if not (tensor.is_cpu and tensor.numel()):
        return version
    span = _span(tensor)
    if span * tensor.element_size() > tensor.untyped_storage().nbytes():  # freed, by an offloader
        return version
    if _is_small(tensor):
        data = ctypes.string_at(tensor_internals.address_of(tensor), span * tensor.element_size())
        return version, zlib.crc32(data)
    count = min(span, _SAMPLED)
    sample = tensor_internals.alias_of(tensor).as_strided((count,), (span // count,))
    return version, *(x if x == x else None for x in sample.tolist())


def unmap(tensors: Iterable[torch.Tensor]) -> None:
    """Move large tensors out of a privately mapped checkpoint, into memory that can be trapped.

    Their values, and all their views, stay as they are.
    """
    large = (x for x in tensors if x.is_cpu and not _is_small(x))
    foreign = [x for x in large if not x.untyped_storage().resizable()]
    # Only on Linux does psutil give a mapping's end.
    if not (foreign and psutil.LINUX and tensor_internals.CAN_SWAP_MEMORY):
        return
    maps = psutil.Process().memory_maps(grouped=False)
    files = (each.addr for each in maps if each.path.startswith("/") and each.perms.endswith("p"))
    spans = [range(*(int(end, 16) for end in span.split("-"))) for span in files]
    for tensor in foreign:
        if any(tensor_internals.address_of(tensor) in span for span in spans):
            storage = tensor.untyped_storage()
            _mappings[storage] = copy = storage.clone()
            tensor_internals.swap_memory(storage, copy)


def _checksum(tensor: torch.Tensor) -> int:
    flat, checksum = tensor.resolve_conj().resolve_neg().reshape(-1), 0
    for start in range(0, len(flat), _CHUNK):
        # A copy, as NumPy asks for writable memory, which would spring the trap.
        chunk = flat[start : start + _CHUNK]
        data: Any = torch.empty_like(chunk, device="cpu").copy_(chunk).view(torch.uint8).numpy()
        checksum = zlib.crc32(data, checksum)
    return checksum
