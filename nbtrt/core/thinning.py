"""Thins out calls of one form, without narrowing the range of any size or number."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from nbtrt.core.calls import Call


def sizes_of(call: Call) -> tuple[float, ...]:
    """Return every size and Python number of a call, in an order that its form fixes."""
    shapes = (shape for _, shape in sorted(call.shapes.items()))
    return *(size for shape in shapes for size in shape), *call.number_values.values()


def thinned(calls: Sequence[Call], limit: int) -> list[Call]:
    """Drop calls until `limit` are left: first those that repeat others' sizes, then the latest.

    The first call stays, and so do those at the ends of each range, even if that leaves more.
    """
    kept = list(calls)
    while len(kept) > limit:
        sizes = [sizes_of(call) for call in kept]
        needed = {
            end(group, key=lambda index: sizes[index][axis])
            for group in _by_numbers(kept, limit)
            for axis in range(len(sizes[0]))
            for end in (min, max)
        }
        spare = [index for index in range(1, len(sizes)) if index not in needed]
        if not spare:
            break
        counts = Counter(sizes)
        del kept[max(reversed(spare), key=lambda index: counts[sizes[index]])]
    return kept


def _by_numbers(calls: Sequence[Call], limit: int) -> list[list[int]]:
    """Group the calls' indices by their numbers, if there are so few that each may get engines."""
    groups = defaultdict[tuple[float, ...], list[int]](list)
    for index, call in enumerate(calls):
        groups[tuple(call.number_values.values())].append(index)
    return [*groups.values()] if len(groups) <= limit else [[*range(len(calls))]]
