"""Proposes profiles that suit the shapes of real calls."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from nbtrt.core import limits
from nbtrt.core.errors import ShapeError
from nbtrt.shapes.learning import History, histories_of, learn, varies
from nbtrt.shapes.space import Place, Shapes
from nbtrt.shapes.spec import AxisSpec, format_spec
from nbtrt.shapes.traffic import Sizes, clusters

_ONE_SHAPE: dict[Sizes, list[Sizes]] = {(): [()]}


class Proposed(dict[str, str]):
    """A proposed profile, which maps each input's name to its spec.

    `optional` names the tensors that some calls left out, as an example may.
    """

    optional: frozenset[str] = frozenset()
    # The same in steps, for a model that needs them; under its own items, in case it is edited.
    stepped: Mapping[tuple[tuple[str, str], ...], Proposed] = {}


def completed(calls: Sequence[Shapes]) -> list[Shapes]:
    """Return the calls' shapes, with one filled in for each tensor that a call lacks.

    Each axis of such a tensor follows an axis that it equals in the other calls, or else takes its
    commonest size.
    """
    names = dict.fromkeys(name for call in calls for name in call)
    filled = [dict(call) for call in calls]
    for name in names:
        having = [call for call in calls if name in call]
        if len({len(call[name]) for call in having}) > 1:
            raise ShapeError(
                f"The rank of {name} differs from call to call, and an engine takes one rank for "
                "each input. Convert once for each kind of call: seen.forms has a recording for "
                "each."
            )
        lacking = [call for call in filled if name not in call]
        if lacking:
            axes = [_sizes_for((name, i), having, lacking) for i in range(len(having[0][name]))]
            for number, call in enumerate(lacking):
                call[name] = tuple(sizes[number] for sizes in axes)
    return [{name: call[name] for name in names} for call in filled]


def _sizes_for(place: Place, having: Sequence[Shapes], lacking: Sequence[Shapes]) -> list[int]:
    own = [call[place[0]][place[1]] for call in having]
    others = [(name, i) for name, shape in having[0].items() for i in range(len(shape))]
    for name, index in sorted(others, key=lambda other: other[1] != place[1]):
        if all(len(call.get(name, ())) > index for call in (*having, *lacking)):
            is_equal = own == [call[name][index] for call in having]
            if is_equal and (index == place[1] or len(set(own)) > 1):
                return [call[name][index] for call in lacking]
    return [Counter(own).most_common(1)[0][0]] * len(lacking)


def propose(
    seen: Sequence[Shapes], count: int, steps: bool, headroom: float, close_gaps: bool
) -> list[dict[str, str]]:
    """Return up to `count` profiles that cover the shapes seen, one for each cluster of calls.

    `steps` keeps the spacing that the sizes show, and `headroom` raises each max by that share.
    With `close_gaps`, the profile of the largest calls takes every size that no other does.
    """
    calls = completed(seen)
    histories, overall = histories_of(calls), learn(calls)
    # Axes are tied by what all calls show, not by a coincidence within one group.
    axes = list(dict.fromkeys(filter(varies, histories.values())))
    batches = {history for (_, index), history in histories.items() if index == 0}
    strides = [1 if axis in batches else _step(axis) for axis in axes]
    groups = clusters(Counter(zip(*axes, strict=True)), count) if axes else _ONE_SHAPE
    if close_gaps and axes:
        largest = max(groups, key=lambda opt: max(map(math.prod, groups[opt])))
        groups[largest] = [sizes for group in groups.values() for sizes in group]

    def entry(place: Place, opt: Sizes, group: list[Sizes], steps: bool) -> AxisSpec:
        usual = overall[place[0]][place[1]]
        if histories[place] not in axes:
            return usual
        at = axes.index(histories[place])
        low, high = (end(sizes[at] for sizes in group) for end in (min, max))
        step = strides[at] if steps else 1
        high += math.ceil(min(high * headroom, limits.MAX_AXIS_SIZE) / step) * step
        middle = min(max(opt[at], low), high)
        return replace(usual, min=low, opt=middle, max=high, step=step if low < high else 1)

    optional = frozenset(name for name in calls[0] if not all(name in call for call in seen))

    def profile(opt: Sizes, steps: bool) -> Proposed:
        made = Proposed()
        for name, shape in calls[0].items():
            spec = (entry((name, i), opt, groups[opt], steps) for i in range(len(shape)))
            made[name] = format_spec(tuple(spec))
        made.optional = optional
        if not steps and (stepped := profile(opt, True)) != made:
            made.stepped = {tuple(made.items()): stepped}
        return made

    return [profile(opt, steps) for opt in groups]


def _step(history: History) -> int:
    return math.gcd(*(size - history[0] for size in set(history)))


def in_steps(shapes: Any) -> list[dict[str, str]] | None:
    """Return proposed profiles with the steps that their calls show; None if that changes none."""
    profiles = shapes if isinstance(shapes, list | tuple) else [shapes]
    stepped = [
        p.stepped.get(tuple(p.items())) if isinstance(p, Proposed) else None for p in profiles
    ]
    return (
        [each or own for each, own in zip(stepped, profiles, strict=True)] if any(stepped) else None
    )
