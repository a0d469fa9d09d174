"""Private APIs for a tensor's storage and its count of writes."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch

_storage_address = torch._C._data_address  # type: ignore[attr-defined]
_is_copy_on_write = torch._C._is_cow_tensor  # type: ignore[attr-defined]
CAN_SWAP_MEMORY = hasattr(torch.UntypedStorage, "_swap_data_ptr_")  # torch 2.11 cannot


def storage_id(tensor: torch.Tensor) -> int:
    """Return a number that identifies the tensor's storage, which its views share."""
    return tensor.untyped_storage()._cdata


def version_of(tensor: torch.Tensor) -> int:
    """Return how often the tensor has been written; 0 for an inference tensor, with no count."""
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, version: int) -> None:
    """Set the tensor's count of writes, unless it is an inference tensor."""
    if not tensor.is_inference():
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def alias_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a plain tensor over the same memory, which no mode or subclass sees being made."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return torch._C.TensorBase.data.__get__(tensor)  # type: ignore[attr-defined]


def as_plain(tensor: torch.Tensor) -> torch.Tensor:
    """Return a subclass's tensor as a plain one, with the same memory and count of writes."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(torch.Tensor)


def forbid_reading(tensor: torch.Tensor, message: str) -> None:
    """Make any kernel that reads the tensor's memory raise a RuntimeError with this message."""
    torch._C._set_storage_data_ptr_access_error_msg(tensor.untyped_storage()._cdata, message)


def address_of(tensor: torch.Tensor) -> int:
    """Return `data_ptr()`, without asking for writable memory as that does."""
    return _storage_address(tensor) + int(tensor.storage_offset()) * tensor.element_size()


def storage_addresses(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Return the address of each tensor's storage."""
    return list(map(_storage_address, tensors))


def is_trapped(tensor: torch.Tensor) -> bool:
    """Return whether nothing has asked to write the tensor's storage since `trap_writes`."""
    return _is_copy_on_write(tensor)


def are_trapped_at(tensors: Sequence[torch.Tensor], addresses: list[int]) -> bool:
    """Return whether the tensors are all still trapped, with their storages at these addresses."""
    return all(map(_is_copy_on_write, tensors)) and storage_addresses(tensors) == addresses


def trap_writes(tensor: torch.Tensor) -> bool:
    """Mark the storage as copy-on-write, and return whether that could be done.

    It cannot for memory that torch did not allocate. A trapped storage must not grow: torch then
    fails an internal assert on every later write.
    """
    with contextlib.suppress(RuntimeError):
        torch._lazy_clone(alias_of(tensor))  # which goes at once, so a write copies nothing
    return is_trapped(tensor)


def swap_memory(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    """Exchange the memory of two storages of one size. Their tensors follow."""
    first._swap_data_ptr_(second)  # type: ignore[attr-defined]


def copy_each(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Copy the second tensor of each pair into the first, in one call and unseen by autograd."""
    if pairs:
        with torch.no_grad():
            torch._foreach_copy_([to for to, _ in pairs], [source for _, source in pairs])


def announce_writes(tensors: Sequence[torch.Tensor]) -> None:
    """Tell torch that these tensors are about to be written by their address.

    That ends any sharing of their memory, counts a version, and shows in any dispatch mode.
    """
    if torch._C._len_torch_dispatch_stack():
        for tensor in tensors:
            tensor.detach()[:0].zero_()
    for _ in map(torch.Tensor.data_ptr, tensors):
        pass
    torch.autograd.graph.increment_version(tensors)


def addresses_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Return the `address_of` each tensor."""
    if any(map(torch.Tensor.storage_offset, tensors)):
        return [*map(address_of, tensors)]
    return storage_addresses(tensors)
