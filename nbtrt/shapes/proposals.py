"""Profiles for the shapes of real calls."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from nbtrt.core import limits
from nbtrt.core.errors import ShapeError
from nbtrt.shapes.learning import History, histories_of, learn, varies
from nbtrt.shapes.space import Place, Shapes
from nbtrt.shapes.spec import AxisSpec, format_spec
from nbtrt.shapes.traffic import Sizes, clusters

# Fewer sizes, or a finer step, may well be chance.
_SIZES_FOR_A_STEP, _LEAST_STEP = 4, 8
_ONE_SHAPE: dict[Sizes, list[Sizes]] = {(): [()]}


class Proposed(dict[str, str]):
    """A profile. `optional` names the tensors that some calls left out, as an example may."""

    optional: frozenset[str] = frozenset()


def completed(calls: Sequence[Shapes]) -> list[Shapes]:
    """Each with every tensor. One that it lacks follows the axes that it equals elsewhere."""
    names = dict.fromkeys(name for call in calls for name in call)
    filled = [dict(call) for call in calls]
    for name in names:
        having = [call for call in calls if name in call]
        if len({len(call[name]) for call in having}) > 1:
            raise ShapeError(
                f"{name} has another rank from call to call, and an engine has one. Take each kind "
                "of call by itself, as in seen.forms[0].profiles(), or pass shapes=seen."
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
    seen: Sequence[Shapes], count: int, steps: bool | None, headroom: float, close_gaps: bool
) -> list[dict[str, str]]:
    """With `close_gaps`, the profile of the largest calls takes every size that no other does."""
    calls = completed(seen)
    histories, overall = histories_of(calls), learn(calls)
    # Axes are tied by what all calls show, not by a coincidence within one group.
    axes = list(dict.fromkeys(filter(varies, histories.values())))
    batches = {history for (_, index), history in histories.items() if index == 0}
    is_sure = count > 1 and steps is None
    strides = [
        _step(axis, is_sure) if (steps or is_sure) and axis not in batches else 1 for axis in axes
    ]
    groups = clusters(Counter(zip(*axes, strict=True)), count) if axes else _ONE_SHAPE
    if close_gaps and axes:
        largest = max(groups, key=lambda opt: max(map(math.prod, groups[opt])))
        groups[largest] = [sizes for group in groups.values() for sizes in group]

    def entry(place: Place, opt: Sizes, group: list[Sizes]) -> AxisSpec:
        usual = overall[place[0]][place[1]]
        if histories[place] not in axes:
            return usual
        at = axes.index(histories[place])
        low, high = (end(sizes[at] for sizes in group) for end in (min, max))
        high += math.ceil(min(high * headroom, limits.MAX_AXIS_SIZE) / strides[at]) * strides[at]
        middle = min(max(opt[at], low), high)
        return replace(usual, min=low, opt=middle, max=high, step=strides[at] if low < high else 1)

    optional = frozenset(name for name in calls[0] if not all(name in call for call in seen))
    found: list[dict[str, str]] = []
    for opt, group in groups.items():
        profile = Proposed(
            (name, format_spec(tuple(entry((name, i), opt, group) for i in range(len(shape)))))
            for name, shape in calls[0].items()
        )
        profile.optional = optional
        found.append(profile)
    return found


def _step(history: History, only_if_sure: bool) -> int:
    step = math.gcd(*(size - history[0] for size in set(history)))
    is_sure = len(set(history)) >= _SIZES_FOR_A_STEP and step >= _LEAST_STEP
    return step if is_sure or not only_if_sure else 1
