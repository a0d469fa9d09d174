"""Reads and writes what each kind of Python object holds, so that it can be copied or restored."""

from __future__ import annotations

import array
import contextlib
import enum
import functools
import random
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils import data

from nbtrt.core import user_code
from nbtrt.core.errors import UnsupportedError
from nbtrt.core.structure import slots_of
from nbtrt.core.torch_private import dynamo, module_internals, script_internals

Contents = dict[Any, Any]
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
INHERITED = object()  # in place of a method that a class does not have of its own
GENERATORS = (random.Random, np.random.RandomState, np.random.BitGenerator, torch.Generator)
BOUND_BUILT_INS = (types.BuiltinMethodType, types.MethodWrapperType)
# The types written in C whose contents Python shows in full, and that can be made empty.
_TRANSPARENT = frozenset(
    {object, dict, OrderedDict, defaultdict, list, tuple, set, frozenset, deque}
    | {types.SimpleNamespace, functools.partial}
)
_PLAIN_STANDARD = ("builtins", "collections", "types", "functools", "argparse")
_NOT_MODEL_STATE = (data.Dataset, data.DataLoader, data.Sampler, enum.Enum)
_SHARED_PACKAGES = ("nbtrt.", "torch._", "torch.fx.", "torch.jit.", "torch.distributed.", "sympy.")
_IMMUTABLE_TYPE = 1 << 8  # CPython's flag, which no class written in Python has
_FUNCTION_PARTS = (types.FunctionType, types.CellType, functools.partial)
_LARGEST_ARRAY = 2**28  # bytes; a larger one is taken for a data set


class Holder:
    """One place in `owner` where values are kept. This base is a place that cannot change."""

    is_fixed = True
    has_named_keys = True  # as against positions, which shift
    has_attributes = False  # code must spell a key's name to read it
    leads_outside = False  # to classes and globals, which a copy of the owner still uses

    def __init__(self, owner: Any, contents: Any = None) -> None:
        self.owner, self._source = owner, contents

    def read(self) -> Contents:
        """Return the values that are kept here, by key."""
        return self._source

    def write(self, contents: Contents) -> None:
        """Replace the values by contents such as `read` gives. Raises if the place is fixed."""
        raise TypeError(f"a {type(self.owner).__name__} cannot change")

    def put(self, key: Any, contents: Contents) -> None:
        """Make one key as it is in `contents`, with no value if it has none there."""
        others = {name: value for name, value in self.read().items() if name != key}
        self.write(self.read() | {key: contents[key]} if key in contents else others)

    def of(self, other: Any) -> Holder:
        """Return the same place in another object of the owner's class."""
        return type(self)(other, self._source)

    def label(self, key: Any) -> str:
        """Return how a key is spelt in a path, as in `.weight` or `[0]`."""
        return f".{key}" if isinstance(key, str) else f"[{key}]"


class Outside(Holder):
    """The classes of an object."""

    leads_outside = True


class Attributes(Holder):
    """An object's `__dict__`."""

    is_fixed = False
    has_attributes = True

    def of(self, other: Any) -> Holder:
        is_items = self._source is self.owner
        return type(self)(other, other if is_items else object.__getattribute__(other, "__dict__"))

    @property
    def table(self) -> Contents:
        """The live dict, of which `read` gives a copy."""
        return self._source

    def read(self) -> Contents:
        return dict(self._base.items(self._source))

    @property
    def _base(self) -> Any:  # past whatever a subclass overrides
        return OrderedDict if isinstance(self._source, OrderedDict) else dict

    def write(self, contents: Contents) -> None:
        base, table = self._base, self._source
        for key in [key for key in base.keys(table) if key not in contents]:
            base.__delitem__(table, key)
        if list(base.keys(table)) != list(contents)[: base.__len__(table)]:
            base.clear(table)
        for key, value in contents.items():
            base.__setitem__(table, key, value)

    def put(self, key: Any, contents: Contents) -> None:
        if key in contents:
            self._base.__setitem__(self._source, key, contents[key])
        else:
            self._base.pop(self._source, key, None)


class Entries(Attributes):
    """A dict's items."""

    has_attributes = False

    def label(self, key: Any) -> str:
        return f"[{key!r:.40}]"


class Elements(Holder):
    """The items of a list, a deque or a set."""

    is_fixed = has_named_keys = False

    def read(self) -> Contents:
        return dict(enumerate(self._source.__iter__(self.owner)))

    def write(self, contents: Contents) -> None:
        base = self._source
        base.clear(self.owner)
        (base.update if base is set else base.extend)(self.owner, contents.values())


class Slots(Holder):
    """The values that descriptors hold: `__slots__`, a closure's cell, a defaultdict's factory."""

    is_fixed = False

    def read(self) -> Contents:
        found = {}
        for name, slot in self._source.items():
            with contextlib.suppress(AttributeError, ValueError):  # it is empty
                found[name] = slot.__get__(self.owner)
        return found

    def write(self, contents: Contents) -> None:
        for name in self.read().keys() - contents.keys():
            self._source[name].__delete__(self.owner)
        for name, value in contents.items():
            self._source[name].__set__(self.owner, value)


class ScriptMembers(Holder):
    """What a TorchScript module keeps in C++. Its code is not read, so any of it may matter."""

    is_fixed = False

    def read(self) -> Contents:
        return dict(script_internals.Members(self.owner))

    def write(self, contents: Contents) -> None:
        script_internals.Members(self.owner).update(contents)


class ClassAttributes(Holder):
    """The methods and class variables of one of the user's classes."""

    is_fixed = False

    def read(self) -> Contents:
        held = ((k, _unwrapped(v)) for k, v in vars(self.owner).items())
        own = ((k, v) for k, v in held if v is not INHERITED)
        return {k: v for k, v in own if k[:2] != "__" or isinstance(v, types.FunctionType)}

    def write(self, contents: Contents) -> None:
        now = self.read()
        for name in now.keys() - contents.keys():
            type.__delattr__(self.owner, name)
        for name in (n for n, value in contents.items() if n not in now or now[n] is not value):
            type.__setattr__(self.owner, name, contents[name])


def _unwrapped(method: Any) -> Any:
    """Return what the class itself has behind a recording's wrapper, which `replaces` names."""
    is_ours = type(method) is types.FunctionType and user_code.is_nbtrt(method.__code__.co_filename)
    return _unwrapped(method.replaces) if is_ours and hasattr(method, "replaces") else method


class Globals(Holder):
    """Those names of a namespace that a function mentions."""

    is_fixed = False
    leads_outside = True

    def read(self) -> Contents:
        return {name: self.owner[name] for name in self._source if name in self.owner}

    def write(self, contents: Contents) -> None:
        for name in self.read().keys() - contents.keys():
            del self.owner[name]
        self.owner.update(contents)


class Overlay(dict[str, Any]):
    """A copied function's globals: the copies of some, over the live namespace for the rest."""

    def __init__(self, under: dict[str, Any], copies: dict[str, Any]) -> None:
        super().__init__(under if isinstance(under, Overlay) else {}, **copies)
        self.under: dict[str, Any] = getattr(under, "under", under)
        self.update({n: under[n] for n in ("__builtins__", "__name__") if n in under})

    def __missing__(self, name: str) -> Any:
        return self.under[name]

    def __contains__(self, name: object) -> bool:
        # Dynamo keys its code on a function's code alone. What it compiled for the copy would serve
        # the user's own function too, with the copy's weights.
        if dynamo.is_reading_a_global():
            raise UnsupportedError(
                "A function that uses a global module cannot hold code that torch compiles, such "
                "as cond, scan or flex_attention. Make it the forward of an nn.Module."
            )
        return super().__contains__(name)


class WeightTable(dict[str, Any]):
    """A dict of nbtrt's that takes the place of a module's own, and so is part of the model."""


class Data(Holder):
    """The numbers in an array, or the position of a random generator."""

    is_fixed = has_named_keys = False

    def read(self) -> Contents:
        owner = self.owner
        if isinstance(owner, np.ndarray | bytearray | array.array):
            return {"": bytes(owner) if isinstance(owner, bytearray) else owner.tobytes()}
        if isinstance(owner, torch.Generator):
            return {"": owner.get_state().numpy().tobytes()}
        if isinstance(owner, random.Random):
            return {"": _Position(owner.getstate())}
        return {"": _Position(owner.state if hasattr(owner, "state") else owner.get_state(False))}

    def as_bytes(self) -> bytes:
        """Return the contents in a form that can be hashed."""
        data = self.read()[""]
        return data if isinstance(data, bytes) else repr(data.state).encode()

    def write(self, contents: Contents) -> None:
        owner, saved = self.owner, contents[""]
        if isinstance(owner, np.ndarray):
            owner[...] = np.frombuffer(saved, owner.dtype).reshape(owner.shape)
        elif isinstance(owner, bytearray):
            owner[:] = saved
        elif isinstance(owner, array.array):
            owner[:] = array.array(owner.typecode, saved)
        elif isinstance(owner, torch.Generator):
            owner.set_state(torch.frombuffer(bytearray(saved), dtype=torch.uint8))
        elif isinstance(owner, np.random.BitGenerator):
            owner.state = saved.state
        else:
            (owner.setstate if isinstance(owner, random.Random) else owner.set_state)(saved.state)


class _Position:
    """A generator's state, which may hold arrays, in a form that can be compared."""

    def __init__(self, state: Any) -> None:
        self.state = state

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Position) and repr(self.state) == repr(other.state)


@functools.lru_cache(maxsize=4096)
def built_in_base(kind: Any) -> Any:
    """Return the nearest base class that is written in C."""
    return next(
        base
        for base in kind.__mro__
        if base.__flags__ & _IMMUTABLE_TYPE
        or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    )


@functools.lru_cache(maxsize=4096)
def is_transparent(kind: Any) -> bool:
    """Return whether a class's instances are copied and watched.

    The rest are resources, data or machinery.
    """
    if issubclass(kind, WeightTable):
        return True
    if issubclass(kind, nn.Module):
        return True
    if built_in_base(kind) not in _TRANSPARENT or issubclass(kind, _NOT_MODEL_STATE):
        return False
    home = str(kind.__module__)
    if hasattr(kind, "__del__") or home.startswith(_SHARED_PACKAGES):
        return False
    is_standard = home.partition(".")[0] in sys.stdlib_module_names
    return kind is not object and (home in _PLAIN_STANDARD or not is_standard)


@functools.lru_cache(maxsize=4096)
def _is_users_resource(kind: Any) -> bool:
    """Return whether an opaque class is the user's: a data set, or one with a finaliser.

    Like a global, such an object is watched but not copied.
    """
    is_plain = built_in_base(kind) in _TRANSPARENT and not issubclass(kind, enum.Enum)
    return is_plain and user_code.is_users_module(str(kind.__module__))


@functools.lru_cache(maxsize=4096)
def _users_classes(kind: type) -> Contents:
    return {c.__name__: c for c in kind.__mro__ if user_code.is_users_module(str(c.__module__))}


def holders_of(value: Any) -> list[Holder]:
    """Return the places in which a value keeps other values.

    The list is empty for a value with nothing inside, and for one that nbtrt does not look into.
    """
    kind: Any = type(value)
    if issubclass(kind, torch.jit.ScriptModule):
        return [ScriptMembers(value)]
    if is_transparent(kind):
        return _instance_holders(value, kind)
    if _is_users_resource(kind):
        found = _instance_holders(value, kind)
        for holder in found:
            holder.leads_outside = True
        return found
    if issubclass(kind, torch.Tensor):
        return [Attributes(value, vars(value))] if vars(value) else []
    if kind is types.FunctionType:
        return _function_holders(value)
    if kind is types.CellType:
        return [Slots(value, {"": vars(kind)["cell_contents"]})]
    if issubclass(kind, type):
        is_users = user_code.is_users_module(str(value.__module__))
        return [ClassAttributes(value), Outside(value, _users_classes(value))] if is_users else []
    if has_data(value):
        return [Data(value)]
    inside = _fixed_contents(value, kind)
    return [Holder(value, inside)] if inside else []


def has_data(value: Any) -> bool:
    """Return whether the value is an array or a random generator, whose holder is `Data`."""
    if type(value) is np.ndarray:
        return not value.dtype.hasobject and value.nbytes <= _LARGEST_ARRAY
    kind = type(value)
    return (
        issubclass(kind, (bytearray, array.array, *GENERATORS)) and kind is not random.SystemRandom
    )


def _instance_holders(value: Any, kind: Any) -> list[Holder]:
    base = built_in_base(kind)
    found: list[Holder] = []
    if issubclass(base, dict):
        found.append(Entries(value, value))
    elif base in (list, deque, set):
        found.append(Elements(value, base))
    elif base in (tuple, frozenset):
        found.append(Holder(value, dict(enumerate(base.__iter__(value)))))
    elif base is functools.partial:
        found.append(Holder(value, {n: getattr(value, n) for n in ("func", "args", "keywords")}))
    table = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else value
    if table is not value and (table or kind is not base or not found):
        found.append(Attributes(value, table))
    factory = {"default_factory": vars(defaultdict)["default_factory"]}
    if slots := slots_of(kind) | (factory if base is defaultdict else {}):
        found.append(Slots(value, slots))
    if classes := _users_classes(kind):
        found.append(Outside(value, classes))
    return found


def _function_holders(function: types.FunctionType) -> list[Holder]:
    code = function.__code__
    if user_code.is_nbtrt(code.co_filename) or module_internals.is_machinery(function):
        return []
    inside = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    inside |= {name: getattr(function, name) for name in ("__defaults__", "__kwdefaults__")}
    found = [Holder(function, inside), Attributes(function, vars(function))]
    if user_code.is_users_file(code.co_filename):
        used = Globals(function.__globals__, user_code.globals_used(code))
        if isinstance(names := function.__globals__, Overlay):
            found.append(Globals(names, user_code.globals_used(code)))
            used = Globals(names.under, [n for n in user_code.globals_used(code) if n not in names])
        modules = (x for x in used.read().values() if type(x) is types.ModuleType)
        own = (module for module in modules if user_code.is_users_module(module.__name__))
        found += [
            used,
            *(Globals(vars(module), sorted(user_code.attribute_names_in(code))) for module in own),
        ]
    return found


def globals_reached(function: Any) -> Contents:
    """Return the globals that a function names, or that its helpers and wrapped functions do."""
    found: Contents = {}
    waiting, seen = [function], set()
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        for holder in holders_of(value):
            contents = holder.read()
            found |= contents if isinstance(holder, Globals) else {}
            waiting += (x for x in contents.values() if type(x) in _FUNCTION_PARTS)
    return found


def is_with_globals(value: Any) -> bool:
    """Return whether the value is what `search.named_globals` makes of a function."""
    return type(value) is types.SimpleNamespace and "" in vars(value)


def _fixed_contents(value: Any, kind: type) -> Contents:
    if kind is types.MethodType:
        return {"__self__": value.__self__, "__func__": value.__func__}
    if kind in BOUND_BUILT_INS:  # such as `features.append`, used as a hook
        return {"__self__": value.__self__}
    if kind is weakref.ref:
        return {"()": value()}
    if kind in weakref.ProxyTypes:
        with contextlib.suppress(ReferenceError, AttributeError):
            return {"()": value.__repr__.__self__}
    if kind is np.random.Generator:
        return {"bit_generator": value.bit_generator}
    if kind in (staticmethod, classmethod):
        return {"__func__": value.__func__}
    return {"fget": value.fget} if kind is property else {}
