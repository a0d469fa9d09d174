"""Raises for a call whose values broke an engine's limit, and never makes the host wait for it."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from nbtrt.core.errors import LimitError
from nbtrt.ir.engine_spec import Limit
from nbtrt.ir.value_checks import broken_limit, has_failed


class Verdict(NamedTuple):
    """What one run of an engine says of its limits. `code` is one number, which may be on a GPU."""

    limits: Sequence[Limit]
    code: torch.Tensor

    def check(self, is_late: bool = False) -> None:
        """Raise LimitError if a limit was broken. This waits for a code that is on a GPU."""
        if found := broken_limit(self.limits, self.code.item()):
            problem, cure = _explained(*found)
            late = "An earlier call broke a limit, and its float results are NaN. " * is_late
            raise LimitError(late + problem, cure)


class PendingVerdicts:
    """The verdicts of earlier calls, which a GPU delivers in its own time."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[torch.cuda.Event, Verdict]] = deque()

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, verdict: Verdict) -> None:
        """Have the GPU send a verdict to the host, once it gets there."""
        if torch.cuda.is_current_stream_capturing():  # a replay of the user's graph has only NaN
            return
        code, arrived = verdict.code.to("cpu", non_blocking=True), torch.cuda.Event()
        arrived.record(torch.cuda.current_stream(verdict.code.device))
        self._waiting.append((arrived, verdict._replace(code=code)))

    def check(self) -> None:
        """Raise for the first broken limit among the verdicts that have arrived."""
        while not torch.cuda.is_current_stream_capturing():
            try:
                arrived, verdict = self._waiting.popleft()
            except IndexError:  # another thread may have taken the last
                return
            if not arrived.query():
                self._waiting.appendleft((arrived, verdict))
                return
            verdict.check(is_late=True)


def any_failed(verdicts: Sequence[Verdict]) -> torch.Tensor:
    """Return a scalar on the GPU that is true if any of these runs has broken a limit."""
    return has_failed(torch.stack([verdict.code for verdict in verdicts])).any()


def spoilt_if(condition: torch.Tensor, result: Any) -> Any:
    """Return a float tensor as all NaN if the condition holds, and any other result as it is."""
    if not (isinstance(result, torch.Tensor) and result.is_floating_point()):
        return result
    return result.masked_fill(condition.to(result.device), math.nan)


def _explained(limit: Limit, is_too_small: bool) -> tuple[str, str]:
    if limit.kind == "assert":
        return f"The values fail {limit.subject}.", "torch would raise too."
    if limit.kind == "index":
        span = f"outside {limit.low:.0f} to {limit.high:.0f}" if limit.is_known else "out of range"
        source = f"{limit.input} holds an index" if limit.input else "An index is"
        return f"{source} {span}, for {limit.subject}.", "torch would raise too."
    problem = (
        f"No value of {limit.subject} reaches {limit.least_peak:.3g}"
        if is_too_small
        else f"{limit.subject} holds a value beyond ±{limit.high:.3g}"
    )
    return (
        f"{problem}. At that scale the engine's low precision gives wrong results.",
        "Scale the input as the example was; or convert again with such a call as the example, or "
        "in calibration=.",
    )
