"""Records which function stands for which op: the built-in rewrites and the user's converters."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from nbtrt.core.calls import signature_of
from nbtrt.core.errors import OptionError
from nbtrt.core.structure import same_value
from nbtrt.core.torch_private import op_schemas
from nbtrt.ir.selection import find_op

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rewrite:
    """A built-in function that computes an op with other torch ops.

    `function` takes the op's arguments by name, with the first tensor as `x`. It returns
    NotImplemented where the op needs no help. Without a `reason` it only spells the op for ONNX,
    and the op counts as native.
    """

    function: Callable[..., Any]
    reason: str | None

    def __call__(self, op: Any, args: Any, kwargs: Any) -> Any:
        return call_by_name(self.function, op, args, kwargs)


def call_by_name(function: Callable[..., Any], op: Any, args: Any, kwargs: Any, **more: Any) -> Any:
    """Pass `function` those arguments of the op that it names; `op` is the op itself."""
    named = op_schemas.named_arguments(op, args, kwargs)
    offered = {("x" if k in ("self", "input") else k): v for k, v in named.items()}
    offered |= {"op": op, "arguments": (args, kwargs), **more}
    wanted = inspect.signature(function).parameters
    return function(**{name: value for name, value in offered.items() if name in wanted})


BUILT_IN: dict[str, list[Rewrite]] = defaultdict(list)
FOR_COMPLEX: dict[str, list[Rewrite]] = defaultdict(list)
_converters: dict[Any, Callable[..., Any]] = {}
_disabled: set[Any] = set()


def rewrite(
    *ops: Any, reason: str | None = None, table: dict[str, list[Rewrite]] = BUILT_IN
) -> Callable[[Function], Function]:
    """Return a decorator that registers a function as a `Rewrite` of these ops.

    An op of a library that may not be installed is given by its name.
    """

    def register(function: Function) -> Function:
        found = (op_schemas.overloads(op) for op in ops if not isinstance(op, str))
        pure = (op for each in found for op in each if not op_schemas.writes_in_place(op))
        for name in (*map(_key, pure), *(op for op in ops if isinstance(op, str))):
            table[name].append(Rewrite(function, reason))
        return function

    return register


def _overloads(op: Any) -> list[Any]:
    found = op_schemas.overloads(find_op(op))
    functional = [op_schemas.out_of_place(o) if op_schemas.writes_in_place(o) else o for o in found]
    return [overload for overload in functional if overload is not None]


def _key(overload: Any) -> str:
    # By name: defining a custom op again makes new objects for it.
    return overload.name()


def converter(op: Any) -> Callable[[Function], Function]:
    """Return a decorator that registers a function of plain torch as the way to compute an op.

    The function takes the op's arguments, less any trailing ones that have their default, and may
    return `NotImplemented` to pass. Its Python may depend on sizes, but not on values. It applies
    where the model calls the op itself. Each conversion compares it with the op, even with
    `verify=False`, and does not use one that differs. Registering again replaces it.

    Args:
        op: An ATen op, a `torch.library` op, or the name of one.

    Example:
        >>> @nbtrt.converter(torch.ops.aten.relu)
        ... def relu(x):
        ...     return x.clamp(min=0)
        >>> [row.op for row in nbtrt.analyze(model, x).ops if row.status == "rewritten"]
        ['aten.relu']
    """
    overloads = _overloads(op)

    def register(function: Function) -> Function:
        if not callable(function):
            raise OptionError("@nbtrt.converter(op) goes above a function.")
        _converters.update(dict.fromkeys(map(_key, overloads), function))
        return function

    return register


def remove_converter(op: Any) -> None:
    """Forget the converter that was registered for an op.

    Args:
        op: As for `converter`.

    Example:
        >>> nbtrt.remove_converter("relu")
    """
    removed = [_converters.pop(_key(overload), None) for overload in _overloads(op)]
    if not any(removed):
        raise OptionError(
            f"No converter is registered for {op}. To switch off a built-in one, call "
            "nbtrt.disable_rewrite."
        )


def disable_rewrite(op: Any) -> None:
    """Switch off nbtrt's own rewrite of an op. If TensorRT then refuses it, it stays in torch.

    Args:
        op: As for `converter`.

    Example:
        >>> nbtrt.disable_rewrite("cumprod")
    """
    _disabled.update(map(_key, _overloads(op)))


def enable_rewrite(op: Any) -> None:
    """Undo `disable_rewrite`.

    Args:
        op: As for `converter`.

    Example:
        >>> nbtrt.enable_rewrite("cumprod")
    """
    _disabled.difference_update(map(_key, _overloads(op)))


def is_disabled(op: Any) -> bool:
    """Return whether `disable_rewrite` has switched off the rewrites of this overload."""
    return _key(op) in _disabled


def converter_for(op: Any) -> Callable[..., Any] | None:
    """Return the user's converter for this overload, or None."""
    return _converters.get(_key(op))


def call_converter(function: Callable[..., Any], op: Any, args: Any, kwargs: Any) -> Any:
    """Call a user's converter, leaving out trailing defaults that it has no parameter for."""
    given = op_schemas.named_arguments(op, args, kwargs)
    defaults = op_schemas.named_arguments(op, (), {})
    parameters = signature_of(function).parameters
    kinds = [parameter.kind for parameter in parameters.values()]
    room = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
    count = op_schemas.positional_count(op)
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        count = min(count, room)
    names = list(given)
    keywords = {
        name: given[name]
        for name in names[count:]
        if name in parameters or not same_value(given[name], defaults[name])
    }
    return function(*(given[name] for name in names[:count]), **keywords)
