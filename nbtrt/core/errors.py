"""The errors that a user can cause or meet. Each message names the cause and the cure."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from typing import Any


class NbtrtError(Exception):
    """The base of all nbtrt's errors (docs/troubleshooting.md).

    An error that your model raises on your example comes out unchanged.

    Example:
        >>> try:
        ...     fast(torch.randn(100, 16))
        ... except nbtrt.NbtrtError as error:
        ...     print(error)
        Axis 0 of input is 100 (shape (100, 16)), but its spec allows 1 to 32. ...
    """

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of a traceback through nbtrt's own frames.
        return [f"\x1b[31m{type(self).__name__}\x1b[0m: {self}"]


class OptionError(NbtrtError):
    """An argument of a function, or a flag of a magic, is wrong."""


class ShapeError(NbtrtError):
    """A shape spec is malformed, or the model does not allow it."""

    def __init__(self, message: str, axis: tuple[str, int] | None = None) -> None:
        super().__init__(message)
        self.axis = axis


class InputError(NbtrtError):
    """A call does not fit what the module was converted for."""

    def __init__(self, problem: str, cure: str = "") -> None:
        super().__init__(f"{problem} {cure}".rstrip())
        self.problem, self.cure = problem, cure


class SizeError(InputError):
    """A call has the right form, but sizes outside the ranges."""


class LimitError(SizeError):
    """A call's values break a limit: an index, an assert, or what a low precision can hold."""


class StaleError(InputError):
    """A part's module has changed since its engines were built."""


class LengthError(InputError):
    """A list among a call's arguments has more or fewer items than the example's."""


class CaptureError(NbtrtError):
    """No single graph stands for the module."""


class TraceMismatchError(NbtrtError):
    """A graph was captured, but a run shows that it does not behave as the module does."""


class UnsupportedError(NbtrtError):
    """Some ops cannot run in TensorRT, and falling back is not allowed."""


class BuildError(NbtrtError):
    """The build failed through no op's fault."""


class AccuracyError(NbtrtError):
    """The converted module's result differs from the original's."""


class MachineError(NbtrtError):
    """This machine cannot do what was asked."""


class ExecutionError(NbtrtError):
    """An engine could not be loaded or run."""


class GuardError(InputError, ExecutionError):
    """A call fits the conversion, but breaks something that its trace assumed."""


class TuningError(NbtrtError):
    """No trial was accepted. `trials` has them all."""

    def __init__(self, message: str, trials: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.trials = list(trials)


class FileError(NbtrtError):
    """A file cannot be read or written."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the closest known word, or "" if none is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def first_line(error: BaseException | str, limit: int = 300) -> str:
    """Return the first line of another library's error, cut short enough for a table row."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[0] if len(lines[0]) <= limit else lines[0][:limit] + "…"
