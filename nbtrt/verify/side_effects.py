"""Finds what forward does besides computing tensors, since a graph would not do it."""

from __future__ import annotations

import contextlib
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from nbtrt.calls import Call, same_value
from nbtrt.capture.snapshot import reference_mode, run_model, scratch_copy
from nbtrt.shapes.samples import varied
from nbtrt.structure import flatten
from nbtrt.torch_private import module_tables, version_of
from nbtrt.verify.compare import compare
from nbtrt.verify.reference import Outcome, outcome_of
from nbtrt.verify.tolerance import Tolerance

_TORCHS_OWN = frozenset([*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"])
# Large, and a multiple of every period up to 16, so that a counter which matters shows it.
_LATE_COUNT = 720_720


@dataclass(frozen=True)
class SideEffects:
    outcome: Outcome
    attributes: list[str]  # plain attributes that the call set
    buffers: list[str]  # buffers that it replaced or wrote into
    changes_arguments: bool  # it appended to a list that it was given, or filled a cache
    remembers: bool  # the attributes change what later calls return


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _TORCHS_OWN}


def _marks(value: Any) -> list[Any]:
    """Enough to notice that the value was replaced or changed in place."""
    if isinstance(value, list | dict | deque):
        inside = value.values() if isinstance(value, dict) else value
        return [len(value), *(mark for x in inside for mark in _mark(x))]
    return _mark(value)


def _mark(value: Any) -> list[Any]:
    return [value, version_of(value)] if isinstance(value, torch.Tensor) else [value]


def _state(module: nn.Module, buffers: bool) -> dict[tuple[str, str], list[Any]]:
    return {
        (path, name): _marks(value)
        for path, part in module.named_modules()
        for name, value in (module_tables(part)[1] if buffers else plain_attributes(part)).items()
    }


def _changed(before: dict[Any, list[Any]], after: dict[Any, list[Any]]) -> list[tuple[str, str]]:
    def same(old: list[Any], new: list[Any]) -> bool:
        return len(old) == len(new) and all(map(same_value, old, new))

    return [key for key, marks in after.items() if not same(before.get(key, []), marks)]


def observe(module: nn.Module, call: Call, tolerance: Tolerance) -> SideEffects:
    """Runs a copy of the module. An error in the user's code comes out as it is."""
    trial, private = scratch_copy(module), call.copy()
    attributes, buffers = _state(trial, False), _state(trial, True)
    tensors, given = private.tensors, flatten((private.args, private.kwargs))[0]
    with reference_mode():
        outcome = Outcome(run_model(trial, private), tensors)
    left = flatten((private.args, private.kwargs))[0]
    changed = _changed(attributes, _state(trial, False))
    return SideEffects(
        outcome,
        [".".join(filter(None, key)) for key in changed],
        [".".join(filter(None, key)) for key in _changed(buffers, _state(trial, True))],
        len(left) != len(given) or not all(map(same_value, left, given)),
        bool(changed) and _remembers(module, trial, changed, call, outcome, tolerance),
    )


def _remembers(
    module: nn.Module,
    used: nn.Module,
    changed: list[tuple[str, str]],
    call: Call,
    first: Outcome,
    tolerance: Tolerance,
) -> bool:
    """Whether a call ends differently after an earlier one. A cached table does not make it."""
    other = scratch_copy(module)
    with contextlib.suppress(Exception):  # other values need not be valid for this model
        outcome_of(other, varied(call))
    for earlier, late in ((used, False), (other, False), (used, True)):
        again = scratch_copy(module)
        for path, name in changed:
            value = vars(earlier.get_submodule(path)).get(name)
            is_counter = late and type(value) is int
            vars(again.get_submodule(path))[name] = _LATE_COUNT - 1 if is_counter else value
        try:
            if compare(outcome_of(again, call).result, first.result, tolerance).mismatch:
                return True
        except Exception:  # then the attribute matters; a counter set out of range may not
            if not late:
                return True
    return False
