"""Finds the item that makes a sequence fail."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def first_failing(items: Sequence[Item], fails: Callable[[Sequence[Item]], bool]) -> Item:
    """The last item of the shortest prefix that fails, in log2(n) tries. The whole is known to."""
    index = bisect.bisect_left(range(len(items) - 1), True, key=lambda i: fails(items[: i + 1]))
    return items[index]
