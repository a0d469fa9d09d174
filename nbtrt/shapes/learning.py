"""Learns ranges, names and relations for axes from the shapes of real calls."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from nbtrt.core.conventions import is_cache, is_mask
from nbtrt.core.errors import ShapeError
from nbtrt.shapes.space import Place, Shapes
from nbtrt.shapes.spec import AxisSpec, Spec

CACHE_AXIS = "past"  # the name of the length of a cache
History = tuple[int, ...]  # an axis's size in each call
Sum = tuple[tuple[Place, ...], int]  # of those axes, and a number


def histories_of(calls: Sequence[Shapes]) -> dict[Place, History]:
    """Return each axis's size in every call. Raises ShapeError if an input's rank varies."""
    for owner, shape in calls[0].items():
        if any(len(call[owner]) != len(shape) for call in calls):
            raise ShapeError(
                f"The rank of {owner} differs from call to call, and an engine takes one rank for "
                "each input. Convert once for each rank."
            )
    return {
        (owner, index): tuple(call[owner][index] for call in calls)
        for owner, shape in calls[0].items()
        for index in range(len(shape))
    }


def varies(history: History) -> bool:
    """Return whether an axis has had more than one size."""
    return min(history) < max(history)


def sum_for(wanted: History, known: Mapping[Place, History]) -> Sum | None:
    """Find one or two varying axes that add up to `wanted` in every call, plus a constant."""
    distinct = {history: place for place, history in reversed([*known.items()]) if varies(history)}
    for count in (1, 2):
        for terms in itertools.combinations(distinct, count):
            rest = set((np.array(wanted) - np.sum(terms, axis=0)).tolist())
            # A few calls fit almost any line, so an odd number takes more of them.
            points = len(set(zip(*terms, strict=True)))
            if len(rest) == 1 and (abs(min(rest)) + count <= 2 or points >= count + 3):
                return tuple(distinct[term] for term in terms), min(rest)
    return None


def learn(calls: Sequence[Shapes], in_full: bool = False) -> dict[str, Spec]:
    """Return ranges that span the calls, with opt at the most common size.

    Axes that vary and are equal in every call are tied. `in_full` also finds axes that are sums
    of others, and names all that a user may want to widen.
    """
    histories = histories_of(calls)
    # In a few calls, two kinds of axis may be equal by chance. A trace ties them if it must.
    kinds = {place: _kind(place, calls[0]) if in_full else "" for place in histories}
    groups: dict[tuple[History, str], list[Place]] = {}
    for place, history in histories.items():
        groups.setdefault((history, kinds[place]), []).append(place)
    varying = [places for (history, _), places in groups.items() if varies(history)]
    sums: dict[Place, Sum] = {}
    free: dict[Place, History] = {}
    for places in sorted(varying, key=lambda places: sum(histories[places[0]])):
        alike = {p: history for p, history in free.items() if kinds[p] == kinds[places[0]]}
        if in_full and (found := sum_for(histories[places[0]], alike)):
            sums |= dict.fromkeys(places, found)
        else:
            free[places[0]] = histories[places[0]]
    names: dict[Place, str] = {}
    for places in (p for p in varying if p[0] in free and (in_full or len(p) > 1)):
        names |= dict.fromkeys(places, _unused(_role(places, calls[0], free[places[0]]), names))
    if in_full and histories:
        names |= _names_of_fixed_axes(histories, calls[0], names)

    def entry(place: Place) -> AxisSpec:
        sizes = histories[place]
        if place in sums:
            terms, number = sums[place]
            return AxisSpec(
                terms=(*sorted(map(names.__getitem__, terms)), *[number] * bool(number))
            )
        opt = Counter(sizes).most_common(1)[0][0]
        return AxisSpec(min(sizes), opt, max(sizes), names.get(place))

    return {
        owner: tuple(entry((owner, index)) for index in range(len(shape)))
        for owner, shape in calls[0].items()
    }


def _kind(place: Place, shapes: Shapes) -> str:
    shape = tuple(shapes[place[0]])
    if place[1] == 0 and shape[1:] not in ((), (0,)):
        return "batch"
    is_width = len(shape) == 4 and place[1] == 3 and not is_mask(place[0])
    return "width" if is_width else "length"


def _role(places: Sequence[Place], shapes: Shapes, history: History) -> str:
    """Return the usual word for such an axis, such as "batch", "seq" or "height"."""
    owner, index = places[0]
    rank = len(shapes[owner])
    if tuple(shapes[owner][1:]) == (0,):  # it stands for a Python number
        return re.sub(r"\W|^(?=\d)", "_", owner.rpartition(".")[2])
    if index == 0:
        return "batch"
    # A cache starts empty, or is many tensors that are alike in their last axis but one.
    if min(history) == 0 or (
        len(places) > 1
        and {(len(shapes[o]), i) for o, i in places if i} == {(4, 2)}
        and "." in owner
    ):
        return CACHE_AXIS
    if rank <= 3 or is_cache(owner):
        return "seq"
    return ("width", "height", "depth")[rank - index - 1] if 1 < index >= rank - 3 else "channels"


def _unused(word: str, names: Mapping[Place, str]) -> str:
    numbered = (f"{word}{number if number > 1 else ''}" for number in itertools.count(1))
    return next(name for name in numbered if name not in names.values())


def _names_of_fixed_axes(
    histories: Mapping[Place, History], shapes: Shapes, names: Mapping[Place, str]
) -> dict[Place, str]:
    """Name the first input's fixed axes, and like axes of others, so that a user can widen them."""
    owner = next(iter(histories))[0]
    found: dict[Place, str] = {}
    for index in {2: (0, 1), 3: (0, 1), 4: (0, 2, 3)}.get(len(shapes[owner]), (0,)):
        history = histories[owner, index]
        word = _role([(owner, index)], shapes, history)
        if not varies(history) and word not in names.values():
            alike = (p for p, h in histories.items() if p[1] == index and h == history)
            rank = len(shapes[owner])
            found |= {p: word for p in alike if index == 0 or len(shapes[p[0]]) == rank}
    return found
