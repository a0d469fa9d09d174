"""Tells which of a few values in a model have changed, quickly enough for every call."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any

from nbtrt.core.user_code import NamesRead
from nbtrt.sandbox.marks import Marks, mark_of
from nbtrt.sandbox.watch import Watch


class Follower:
    """Hands on each value that is not as it last was, however it was written or replaced.

    It keeps the latest values alive, and nothing else of the model.
    """

    def __init__(self, seen: Mapping[str, str] | None = None) -> None:
        self._seen = dict(seen or {})
        self._held: dict[str, Any] = {}
        self._watch, self._lock = Watch(NamesRead(), outside=False), threading.Lock()
        self._latest: Marks | None = None

    @property
    def latest_values(self) -> list[Any]:
        """The values that it keeps alive."""
        return list(self._held.values())

    def fork(self) -> Follower:
        """Return another follower, which has seen what this one has."""
        other = Follower(self._seen)
        other._held = dict(self._held)
        return other

    def note(self, values: Mapping[str, Any]) -> None:
        """Count these values as seen."""
        self._seen |= {key: mark_of(value) for key, value in values.items()}

    def follow(self, values: Mapping[str, Any], take: Callable[[dict[str, Any]], object]) -> None:
        """Give `take` the values that have changed, if any. If it raises, they count as unseen."""
        with self._lock:
            self._held.update(values)
            if (now := self._watch.changes(self._held)) is self._latest:
                return
            marks = {key: mark_of(value) for key, value in self._held.items()}
            if changed := [key for key in marks if marks[key] != self._seen.get(key)]:
                take({key: self._held[key] for key in changed})
            self._seen, self._latest = self._seen | marks, now
