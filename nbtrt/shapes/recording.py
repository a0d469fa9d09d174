"""Watches real calls of a model, and proposes profiles from them."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from nbtrt.core import limits
from nbtrt.core.calls import Call, signature_of
from nbtrt.core.errors import OptionError, ShapeError
from nbtrt.shapes.learning import learn
from nbtrt.shapes.spec import format_spec

_latest: weakref.WeakKeyDictionary[nn.Module, Recording] = weakref.WeakKeyDictionary()


class Recording:
    """The shapes of each call. Pass it as `shapes=`; it holds no tensor."""

    def __init__(self) -> None:
        self.calls: list[dict[str, tuple[int, ...]]] = []

    def __len__(self) -> int:
        return len(self.calls)

    def __repr__(self) -> str:
        return f"<Recording of {len(self)} calls{f': {self.profiles()[0]}' if self.calls else ''}>"

    def sizes(self, name: str, axis: int) -> Counter[int]:
        """How often each size came on one axis of one input."""
        return Counter(call[name][axis] for call in self.calls if axis < len(call.get(name, ())))

    def profiles(self, count: int = 1) -> list[dict[str, str]]:
        """Up to `count` profiles that cover every call, each with opt at its most common sizes."""
        if not self.calls:
            raise ShapeError(
                "No call was recorded. Call the model inside `with nbtrt.record(model)`."
            )
        if not isinstance(count, int) or not 1 <= count <= limits.MAX_PROFILES:
            raise OptionError(f"count must be 1 to {limits.MAX_PROFILES}; got {count!r}.")
        if any(call.keys() != self.calls[0].keys() for call in self.calls):
            raise ShapeError(
                "The recorded calls pass different tensors. Record each kind of call by itself."
            )
        overall = learn(self.calls)
        return [
            {
                # Axes are tied by what all calls show, not by a coincidence within one group.
                name: format_spec(
                    tuple(replace(a, name=b.name) for a, b in zip(spec, overall[name], strict=True))
                )
                for name, spec in learn(group).items()
            }
            for group in self._groups(count)
        ]

    def _groups(self, count: int) -> list[list[dict[str, tuple[int, ...]]]]:
        """Cut at the widest gaps in volume, by ratio, since that is what tuning depends on."""
        volumes = [sum(map(math.prod, call.values())) + 1 for call in self.calls]
        distinct = sorted(set(volumes))
        widest = sorted(range(1, len(distinct)), key=lambda i: distinct[i - 1] / distinct[i])
        cuts = [distinct[i] for i in widest[: count - 1]]
        groups: list[list[dict[str, tuple[int, ...]]]] = [[] for _ in range(len(cuts) + 1)]
        for call, volume in zip(self.calls, volumes, strict=True):
            groups[sum(volume >= cut for cut in cuts)].append(call)
        return groups


@contextlib.contextmanager
def record(model: nn.Module) -> Iterator[Recording]:
    """Note the shapes of every call of `model` inside the block."""
    if not isinstance(model, nn.Module):
        raise OptionError(f"record takes an nn.Module; got {type(model).__name__}.")
    seen, signature = Recording(), signature_of(model.forward)

    def note(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        seen.calls.append(Call(signature, args, kwargs).shapes)

    with model.register_forward_pre_hook(note, with_kwargs=True, prepend=True):
        yield seen
    _latest[model] = seen


def latest_recording(model: Any) -> Recording | None:
    return _latest.get(model) if isinstance(model, nn.Module) else None
