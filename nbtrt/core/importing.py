"""Finds what a user names as `package.module:name`, on a command line or for a server."""

from __future__ import annotations

import functools
import importlib
import os
import re
import sys
from pathlib import Path
from typing import Any

from nbtrt.core.errors import OptionError, did_you_mean

_NAME = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_REFERENCE = re.compile(rf"(.+\.py|{_NAME})(?::({_NAME}))?")


def is_reference(text: str) -> bool:
    return bool((match := _REFERENCE.fullmatch(text)) and match[2])


def split_reference(reference: object) -> tuple[str, str | None]:
    """The module or the file, and the name in it, if there is one."""
    if not (match := isinstance(reference, str) and _REFERENCE.fullmatch(reference)):
        raise OptionError(f"Expected a name such as package.module:factory; got {reference!r:.60}.")
    return match[1], match[2]


def imported(reference: str, folder: os.PathLike[str]) -> Any:
    """None if it names only a module. `folder` is searched first, as by `python -m`."""
    place, name = split_reference(reference)
    if place.endswith(".py"):
        folder, place = Path(folder, place).parent, Path(place).stem
    if (root := os.path.abspath(folder)) not in sys.path:
        sys.path.insert(0, root)
    try:
        module = importlib.import_module(place)
    except ModuleNotFoundError as error:
        if not f"{place}.".startswith(f"{error.name}."):  # it is the module's own import that fails
            raise
        raise OptionError(f"There is no module {place}, in {root} or installed.") from None
    try:
        return name and functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        hint = did_you_mean(str(name), vars(module))
        raise OptionError(f"{place} has no {name}.{hint}") from None


def made_by(reference: str, folder: os.PathLike[str]) -> Any:
    """What the factory returns; or what is named, if that is a model or data already."""
    found = imported(reference, folder)
    is_factory = callable(found) and (isinstance(found, type) or not hasattr(found, "forward"))
    return found() if is_factory else found


def instance_from(reference: str, folder: os.PathLike[str]) -> Any:
    """The model alone, from a factory that may return its example too."""
    made = made_by(reference, folder)
    return made[0] if isinstance(made, tuple) and made else made
