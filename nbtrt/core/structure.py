"""Takes nested arguments and results apart, and puts them together again.

torch's pytree knows only registered classes; models also return dataclasses and cache objects.
Objects are rebuilt without calling their constructors, so a saved layout can run no code.
"""

from __future__ import annotations

import enum
import types
from collections import OrderedDict, UserDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from nbtrt.core import limits
from nbtrt.core.errors import OptionError

_OPAQUE = (type, types.ModuleType, types.FunctionType, enum.Enum, torch.nn.Module, torch.Tensor)


@dataclass(frozen=True)
class TreeSpec:
    """A container's class, keys and attributes, down to its leaves (`kind` None)."""

    kind: type | None = None
    items: tuple[tuple[Any, TreeSpec], ...] = ()
    attributes: tuple[tuple[str, TreeSpec], ...] = ()
    mirrored: tuple[str, ...] = ()  # attributes that are also items, as in Hugging Face outputs

    def paths(self, prefix: str = "") -> list[str]:
        if self.kind is None:
            return [prefix]
        fields = getattr(self.kind, "_fields", None) or getattr(self.kind, "__match_args__", None)
        named = fields if fields and issubclass(self.kind, tuple) else None
        children = [(named[key] if named else key, child) for key, child in self.items]
        return [
            path
            for key, child in (*children, *self.attributes)
            for path in child.paths(f"{prefix}.{key}" if prefix else str(key))
        ]

    def build(self, leaves: Iterator[Any]) -> Any:
        kind: Any = self.kind
        if kind is None:
            return next(leaves)
        if issubclass(kind, tuple | list):
            made = _sequence(kind, [child.build(leaves) for _, child in self.items])
        else:
            made = _mapping_or_object(kind, {k: child.build(leaves) for k, child in self.items})
        for name, child in self.attributes:
            slot = getattr(kind, name, None)
            if isinstance(slot, types.MemberDescriptorType):
                slot.__set__(made, child.build(leaves))
            else:  # past any property
                vars(made)[name] = child.build(leaves)
        for name in self.mirrored:
            vars(made)[name] = dict.__getitem__(made, name)
        return made

    def collect(self, value: Any, leaves: list[Any]) -> bool:
        """Append the leaves of `value`; False if it is nested in another way."""
        if self.kind is None:
            leaves.append(value)
            return True
        items = _items(value)
        if len(items) != len(self.items) or (not items and not _same_family(value, self.kind)):
            return False
        return all(
            key in items and child.collect(items[key], leaves) for key, child in self.items
        ) and all(
            hasattr(value, name) and child.collect(getattr(value, name), leaves)
            for name, child in self.attributes
        )


def _same_family(value: Any, kind: type) -> bool:
    return isinstance(value, (tuple, list) if issubclass(kind, tuple | list) else kind)


def _sequence(kind: Any, values: list[Any]) -> Any:
    if issubclass(kind, list):
        made = list.__new__(kind)
        list.extend(made, values)
        return made
    if kind.__module__ == "torch.return_types":
        return kind(values)
    return tuple.__new__(kind, values)


def _mapping_or_object(kind: Any, items: dict[Any, Any]) -> Any:
    if issubclass(kind, dict):
        base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
        made = base.__new__(kind)
        for key, value in items.items():
            base.__setitem__(made, key, value)
        return made
    made = object.__new__(kind)
    if issubclass(kind, UserDict):
        vars(made)["data"] = items
    return made


def _items(value: Any) -> dict[Any, Any]:
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return dict(dict.items(value)) if type(value) is dict else dict(value.items())
    return value.data if isinstance(value, UserDict) else {}


def _attributes(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", {}))
    if not isinstance(value, tuple):
        slots = (name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ()))
        found |= {n: getattr(value, n) for n in slots if n[:2] != "__" and hasattr(value, n)}
    if isinstance(value, UserDict):
        del found["data"]
    return found


def _holds_tensor(value: Any, seen: set[int], depth: int = 0) -> bool:
    if isinstance(value, _OPAQUE) or id(value) in seen or depth > limits.MAX_NESTING:
        return isinstance(value, torch.Tensor)
    seen.add(id(value))
    inside = (*_items(value).values(), *_attributes(value).values())
    return any(_holds_tensor(child, seen, depth + 1) for child in inside)


def flatten(value: Any) -> tuple[list[Any], TreeSpec]:
    """Leaves in order, tensors and all else alike, and how they were nested."""
    leaves: list[Any] = []
    return leaves, _visit(value, leaves, 0)


def _visit(value: Any, leaves: list[Any], depth: int) -> TreeSpec:
    if depth > limits.MAX_NESTING:
        raise OptionError(
            f"An argument or result is nested more than {limits.MAX_NESTING} deep, or contains "
            "itself. Pass and return its tensors in plain lists or dicts."
        )
    is_container = isinstance(value, tuple | list | dict | UserDict)
    if isinstance(value, _OPAQUE) or not (is_container or _holds_tensor(value, set())):
        leaves.append(value)
        return LEAF
    items, attributes = _items(value), _attributes(value)
    mirrored = tuple(
        name
        for name, held in attributes.items()
        if isinstance(value, dict) and name in items and items[name] is held
    )
    own = {name: held for name, held in attributes.items() if name not in mirrored}
    return TreeSpec(
        tuple if isinstance(value, torch.Size) else type(value),
        tuple((key, _visit(child, leaves, depth + 1)) for key, child in items.items()),
        tuple((name, _visit(child, leaves, depth + 1)) for name, child in own.items()),
        mirrored,
    )


LEAF = TreeSpec()


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in flatten(value)[0] if isinstance(leaf, torch.Tensor)]


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    leaves, layout = flatten(value)
    return layout.build(function(x) if isinstance(x, torch.Tensor) else x for x in leaves)


def mappings_in(value: Any) -> list[Any]:
    """The plain dicts nested in lists, tuples and dicts."""
    inside = [found for child in _items(value).values() for found in mappings_in(child)]
    return [value, *inside] if type(value) in (dict, OrderedDict) else inside


def named_leaves(result: Any) -> dict[str, Any]:
    """The leaves of a model's result, by the names that the report gives them."""
    leaves, layout = flatten(result)
    is_mapping = isinstance(result, dict) or (layout.kind and not isinstance(result, tuple | list))
    return dict(zip(layout.paths("" if is_mapping else "output"), leaves, strict=True))
