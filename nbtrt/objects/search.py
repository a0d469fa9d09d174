"""Finds the modules in any object, wherever they hang."""

from __future__ import annotations

import functools
import types
from typing import Any

from torch import nn

from nbtrt.objects.holders import Globals, holders_of
from nbtrt.objects.walk import walk


def named_globals(subject: Any) -> Any:
    """A function beside the modules that it and its helpers name as globals; all else as it is."""
    function = subject.func if isinstance(subject, functools.partial) else subject
    if type(function) is not types.FunctionType:
        return subject
    found: dict[str, Any] = {}
    waiting, seen = [function], {id(function)}
    while waiting:
        for holder in holders_of(waiting.pop()):
            for name, value in holder.read().items() if isinstance(holder, Globals) else ():
                if issubclass(type(value), nn.Module):
                    found[name] = value
                elif type(value) is types.FunctionType and id(value) not in seen:
                    seen.add(id(value))
                    waiting.append(value)
    return types.SimpleNamespace(**found, **{"": subject})  # copied as one, it names the copies


def without_globals(root: Any) -> Any:
    return vars(root).get("", root) if type(root) is types.SimpleNamespace else root


def modules_in(root: Any, outermost: bool = False) -> dict[str, nn.Module]:
    """By the shortest path to each. A copy's modules have the same paths."""
    found: dict[int, tuple[str, nn.Module]] = {}
    for visit in walk(root, outside=False):
        module = visit.holder.owner
        if issubclass(type(module), nn.Module):
            found.setdefault(id(module), (visit.path(), module))
    inner = {id(child) for _, module in found.values() for child in module.children()}
    return dict(entry for key, entry in found.items() if not (outermost and key in inner))
