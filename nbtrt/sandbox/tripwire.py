"""Notices any change inside an object, quickly enough for every call, and keeps nothing alive.

It remembers only the ids of what the object holds, level by level. `gc.get_referents` lists a whole
level again in one call, whatever its containers are.
"""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from nbtrt.core.structure import picker
from nbtrt.core.torch_private import tensor_internals
from nbtrt.sandbox import writes
from nbtrt.sandbox.deferred import Deferred
from nbtrt.sandbox.holders import ATOMS, ClassAttributes, Data, Globals, ScriptMembers, has_data
from nbtrt.sandbox.views import is_dense
from nbtrt.sandbox.walk import Visit

Pick = Callable[[Sequence[Any]], Sequence[Any]]
_VIEW = torch.Tensor.size, torch.Tensor.stride, torch.Tensor.storage_offset


class _Level(NamedTuple):
    """The objects at one depth, and functions that pick some of them from their list."""

    ids: bytes
    containers: Pick
    trapped: Pick  # tensors
    addresses: list[int]  # of their storages
    views: list[Any]  # an assignment to `.data` may give another view of the same storage
    stamps: dict[int, Any]  # of other tensors, and of arrays, by their places


class Tripwire:
    """A record of what the visits of a walk found. Their tensors must be trapped already."""

    def __init__(self, root: Any, visits: Sequence[Visit]) -> None:
        self._resets, self._levels = writes.resets(), list[_Level]()
        self._globals = [visit.holder for visit in visits if isinstance(visit.holder, Globals)]
        self._weak: list[weakref.ref[Any]] = []
        # The garbage collector does not see into these.
        scripts = (v.holder.owner for v in visits if isinstance(v.holder, ScriptMembers))
        self._scripts = list(map(weakref.ref, scripts))
        self._atoms: list[Any] = []  # held, so that no other value can take one's id
        owners = {id(v.holder.owner): v.holder.owner for v in visits if not _is_global(v)}
        tables = {id(_table_of(visit)) for visit in visits if not _is_global(visit)}
        tensors = {id(x) for v in visits for _, x in v.children() if isinstance(x, torch.Tensor)}
        unreached = self._record(root, {*owners, *tables, *tensors})
        for owner in (owners[number] for number in unreached if number in owners):
            with contextlib.suppress(TypeError):  # it is held by one that can be referred to
                self._weak += [] if isinstance(owner, torch.Tensor) else [weakref.ref(owner)]
        if self._weak:  # what the model itself holds only weakly
            self._record(root, {*owners, *tables, *tensors})

    def _roots(self, root: Any) -> list[Any]:
        if not (self._globals or self._weak or self._scripts):
            return [root]
        named = (value for holder in self._globals for value in holder.read().values())
        scripts = (script for each in self._scripts if (script := each()) is not None)
        members = (x for script in scripts for x in ScriptMembers(script).read().values())
        held = (x for x in members if isinstance(x, torch.Tensor | torch.nn.Module))
        return [root, *named, *held, *(reference() for reference in self._weak)]

    def _record(self, root: Any, watched: set[int]) -> set[int]:
        """Note each level, and return the watched ids that none of them holds."""
        self._levels, self._atoms, level = [], [], self._roots(root)
        while level:
            containers, trapped, stamps = [], [], {}
            for place, value in enumerate(level):
                if id(value) not in watched:
                    self._atoms += [value] * _is_atom(value)
                    containers += [place] * (type(value) is tuple)  # such as a closure's cells
                    continue
                watched.remove(id(value))
                is_tensor = isinstance(value, torch.Tensor)
                if is_tensor and is_dense(value) and tensor_internals.is_trapped(value):
                    trapped.append(place)
                if (stamp := _stamp(value)) is not None:
                    stamps[place] = stamp
                if not is_tensor or not is_dense(value) or vars(value):
                    containers.append(place)
            inner, tensors = picker(containers), picker(trapped)
            found = tensors(level)
            addresses, views = tensor_internals.storage_addresses(found), _views(found)
            self._levels.append(_Level(_ids(level), inner, tensors, addresses, views, stamps))
            level = gc.get_referents(*inner(level))
        return watched

    def is_intact(self, root: Any) -> bool:
        """Return whether nothing has been replaced or written. An equal value trips it too."""
        if self._resets != writes.resets():
            return False
        level = self._roots(root)
        for ids, containers, trapped, addresses, views, stamps in self._levels:
            if _ids(level) != ids:
                return False
            if addresses and not (
                tensor_internals.are_trapped_at(tensors := trapped(level), addresses)
                and _views(tensors) == views
            ):
                return False
            for place, stamp in stamps.items():
                if _stamp(level[place]) != stamp:
                    return False
            level = gc.get_referents(*containers(level))
        return not level


def _ids(values: list[Any]) -> bytes:
    """Return the values' ids. An array of objects holds just those, and is made in one call."""
    return np.fromiter(values, object, len(values)).tobytes()


def _views(tensors: Sequence[torch.Tensor]) -> list[Any]:
    return [[*map(fact, tensors)] for fact in _VIEW]


def _is_global(visit: Visit) -> bool:
    return isinstance(visit.holder, Globals)


def _table_of(visit: Visit) -> Any:
    """Return the dict in which the holder keeps its values, if it has one."""
    if isinstance(visit.holder, ClassAttributes):
        return gc.get_referents(vars(visit.holder.owner))[0]  # behind the read-only proxy
    return getattr(visit.holder, "table", visit.holder.owner)


def _is_atom(value: Any) -> bool:
    return not (gc.is_tracked(value) or isinstance(value, np.ndarray | dict))


def _stamp(value: Any) -> Any:
    """Return what shows a change in an object's own data; None if it has none, or a trap does."""
    if isinstance(value, torch.jit.ScriptModule):
        return [x for x in ScriptMembers(value).read().values() if type(x) in ATOMS]
    if not isinstance(value, torch.Tensor):
        return hash(Data(value).as_bytes()) if has_data(value) else None
    if isinstance(value, Deferred):  # to ask for its version would load it
        return Deferred
    if not is_dense(value):
        return tensor_internals.version_of(value)
    if writes.needs_a_stamp(value):
        return (
            tensor_internals.address_of(value),
            value.shape,
            value.stride(),
            writes.stamp_of(value),
        )
    return None
