"""Finds the line of the user's model that is running."""

from __future__ import annotations

import inspect
import linecache
import os
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from types import TracebackType

from nbtrt.core import cells
from nbtrt.core.user_code import TORCH, installed_path, is_model_code
from nbtrt.sandbox.running import run_model

_LAYERS = os.path.join(TORCH, "nn", "modules", "")
# The frame that hands control to the user's module; what lies above it is not the model.
_ENTRY_CODE = run_model.__code__


@dataclass(frozen=True)
class Line:
    """A line of the user's model."""

    source: str = ""
    code: str = ""

    def __str__(self) -> str:
        return f"{self.source} (`{self.code}`)" if self.code else self.source or "an unknown line"


def current_line() -> Line:
    """Return the line of the user's model that is running in this thread."""
    frames = []
    for frame, number in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is _ENTRY_CODE:
            break
        frames.append((frame.f_code.co_filename, number))
    return line_among(frames)


def line_of(error: BaseException) -> Line:
    """Return the line of the user's model at which the error was raised."""
    frames: list[tuple[str, int]] = []
    for frame, number in traceback.walk_tb(error.__traceback__):
        if frame.f_code is _ENTRY_CODE:
            frames.clear()
        frames.append((frame.f_code.co_filename, number))
    return line_among(reversed(frames))


def line_among(innermost_first: Iterable[tuple[str, int]]) -> Line:
    """Return the user's innermost line; for a model made only of torch's layers, the layer's."""
    frames = list(innermost_first)
    own = (frame for frame in frames if is_model_code(frame[0]))
    layers = (f for f in frames if f[0].startswith(_LAYERS) and not f[0].endswith("module.py"))
    found = next(own, None) or next(layers, None)
    if found is None:
        return Line()
    return Line(f"{_display_name(found[0])}:{found[1]}", linecache.getline(*found).strip())


def _display_name(path: str) -> str:
    if (number := cells.number_of(path)) is not None:
        return f"Cell In[{number}]"
    return installed_path(path) or path.removeprefix(os.getcwd() + os.sep)


def users_traceback(error: BaseException) -> TracebackType | None:
    """Return the traceback from where the user's model was entered; all of it if it was not."""
    found = at = error.__traceback__
    while at is not None:
        found = at.tb_next if at.tb_frame.f_code is _ENTRY_CODE else found
        at = at.tb_next
    return found
