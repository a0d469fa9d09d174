"""Raises a clear error when the installed torch has changed an API that tracing needs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from nbtrt.core.errors import MachineError
from nbtrt.core.version import NEWEST_TORCH


def changed(problem: object) -> MachineError:
    """Return the error for a private API that is not as nbtrt expects."""
    return MachineError(
        f"nbtrt relies on a part of torch that {torch.__version__} has changed ({problem}), so it "
        f"cannot trace models safely. Upgrade nbtrt, or run: pip install torch=={NEWEST_TORCH}"
    )


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Blame the version of torch for a missing name or a wrong call inside the block."""
    try:
        yield
    except (AttributeError, ImportError, TypeError, KeyError) as error:
        raise changed(error) from None
