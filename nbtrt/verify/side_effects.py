"""Finds what forward does besides computing tensors, since a graph would not do it."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from nbtrt.capture.index_checks import checking_indices
from nbtrt.capture.snapshot import is_helper, reference_mode, run_model, scratch_copy
from nbtrt.core.calls import Call, same_value
from nbtrt.core.structure import flatten, named_leaves
from nbtrt.core.tolerance import Tolerance
from nbtrt.core.torch_private import module_tables, plain_attributes, version_of
from nbtrt.shapes.samples import varied
from nbtrt.verify.compare import compare
from nbtrt.verify.reference import Outcome, outcome_of

# A value to try in a counter: past any warm-up, and a multiple of every period up to 16.
_LATE_COUNT = 720_720
Key = tuple[str, str]  # a submodule's path, and a name in it


@dataclass(frozen=True)
class SideEffects:
    """What one call did besides returning its result."""

    outcome: Outcome
    attributes: Sequence[str] = ()  # plain attributes that the call set
    buffers: Sequence[str] = ()  # buffers that it replaced or wrote into
    changes_arguments: bool = False  # it appended to a list that it was given, or filled a cache
    remembers: bool = False  # the attributes change what later calls return
    buffers_matter: bool = False  # the buffers do
    reads_key_order: bool = False  # the order of a dict among the arguments does


def observe(module: nn.Module, call: Call, tolerance: Tolerance) -> SideEffects:
    """Runs a copy of the module. An error in the user's code comes out as it is."""
    trial, private = scratch_copy(module), call.copy()
    before, tensors, given = (
        _attributes(trial),
        private.tensors,
        flatten((private.args, private.kwargs))[0],
    )
    with reference_mode():
        outcome = Outcome(run_model(trial, private), tensors)
    left = flatten((private.args, private.kwargs))[0]
    attributes = [
        k for k, marks in _attributes(trial).items() if not _alike(before.get(k, []), marks)
    ]
    old = _buffers(module)
    buffers = [key for key, new in _buffers(trial).items() if not _same_buffer(old.get(key), new)]
    probe = _Probe(module, trial, call, outcome, tolerance)
    return SideEffects(
        outcome,
        [".".join(filter(None, key)) for key in attributes],
        [".".join(filter(None, key)) for key in buffers],
        not _alike(left, given),
        probe.depends_on(attributes),
        probe.depends_on(buffers),
        probe.depends_on_key_order(),
    )


def _marks(value: Any, depth: int = 0) -> list[Any]:
    """Enough to notice that the value was replaced or changed in place."""
    if isinstance(value, torch.Tensor):
        return [value, version_of(value)]
    value = vars(value) if is_helper(value) else value
    if isinstance(value, list | dict | deque) and depth < 3:
        inside = value.values() if isinstance(value, dict) else value
        return [len(value), *(mark for x in inside for mark in _marks(x, depth + 1))]
    return [value]


def _attributes(module: nn.Module) -> dict[Key, list[Any]]:
    parts = module.named_modules()
    return {(p, n): _marks(x) for p, part in parts for n, x in plain_attributes(part).items()}


def _buffers(module: nn.Module) -> dict[Key, torch.Tensor | None]:
    parts = module.named_modules()
    return {(p, n): x for p, part in parts for n, x in module_tables(part)[1].items()}


def _alike(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and all(map(same_value, old, new))


def _same_buffer(old: torch.Tensor | None, new: torch.Tensor | None) -> bool:
    if old is None or new is None or old.layout is not torch.strided:
        return (old is None) == (new is None)
    if version_of(new) or (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
        return False
    # A write through `.data` leaves the version as it was.
    return torch.equal(old, new) or torch.equal(old.nan_to_num(), new.nan_to_num())


@dataclass
class _Probe:
    """Finds whether a change that a call made alters the results of later calls."""

    module: nn.Module
    used: nn.Module  # after the first call
    call: Call
    first: Outcome
    tolerance: Tolerance

    def _differs(self, model: nn.Module, call: Call) -> bool:
        with checking_indices():
            result = outcome_of(model, call).result
        sides = (dict(sorted(named_leaves(x).items())) for x in (result, self.first.result))
        return compare(next(sides), next(sides), self.tolerance).mismatch is not None

    def depends_on(self, changed: list[Key]) -> bool:
        """Whether a call ends differently after an earlier one. A cached table does not make it."""
        if not changed:
            return False
        other = scratch_copy(self.module)
        # Other values need not be valid for this model.
        with contextlib.suppress(Exception), checking_indices():
            outcome_of(other, varied(self.call))
        for earlier, late in ((self.used, False), (other, False), (self.used, True)):
            again, earlier = scratch_copy(self.module), scratch_copy(earlier)
            for path, name in changed:
                value = getattr(earlier.get_submodule(path), name, None)
                value = _LATE_COUNT - 1 if late and type(value) is int else value
                setattr(again.get_submodule(path), name, value)
            try:
                if self._differs(again, self.call):
                    return True
            except Exception:  # then the state matters; a counter set out of range may not
                if not late:
                    return True
        return False

    def depends_on_key_order(self) -> bool:
        reordered = self.call.with_keys_reversed()
        try:
            return reordered is not None and self._differs(scratch_copy(self.module), reordered)
        except Exception:  # it works in only one order
            return True
