"""Reads what Dynamo notes on the nodes of a graph that it hands to a backend."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import fx

_WRAPPER, _WRAPPERS_MODULE = "compile_wrapper", "torch._dynamo.eval_frame"
_STEP = re.compile(r"\['(.+?)'\]|\[(\d+)\]|\.(?!_modules|_parameters|_buffers)(\w+)")


def traced_value(node: fx.Node) -> Any:
    """Return the fake tensor or the symbolic number that a node gave in the trace."""
    return node.meta.get("example_value")


def path_of(placeholder: fx.Node) -> list[str]:
    """Return the steps by which the code reached an input, from its variable's name on."""
    return _steps(placeholder.meta["grapharg"].source.name)


def module_path(node: fx.Node) -> list[str]:
    """Return the steps to the innermost module in which a node ran, likewise."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return _steps(paths[-1]) if paths else []


def _steps(source: str) -> list[str]:
    return ["".join(groups) for groups in _STEP.findall(source)]


def frames_of(node: fx.Node) -> list[tuple[str, int]]:
    """Return the file and the line of each frame in which a node ran, the outermost first."""
    found = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    return [(file, int(line)) for file, line in found]


def is_held_by_a_module(placeholder: fx.Node) -> bool:
    """Return whether an input is a module's parameter, buffer or tensor attribute."""
    return "_dynamo_static_input_type" in (placeholder.meta.get("tensor_dict") or {})


def is_float(placeholder: fx.Node) -> bool:
    """Return whether an input is a Python float, which Dynamo passes as a tensor."""
    return (
        placeholder.meta["grapharg"].pass_arg_as_tensor
        and not placeholder.meta["grapharg"].is_tensor
    )


def leaves_grad_mode_changed(graph: fx.Graph) -> bool:
    """Return whether running the graph turns gradients on or off for the code after it."""
    settings = [node.args[0] for node in graph.nodes if node.target is torch._C._set_grad_enabled]
    return bool(settings) and settings[-1] != torch.is_grad_enabled()


def name_of(size: int | torch.SymInt) -> str | None:
    """Return the expression of a size that may vary, or None if the trace has fixed it."""
    return None if isinstance(size, int) or size.node.expr.is_number else str(size.node.expr)


def bounds_of(size: Any) -> tuple[int, float]:
    """Return the least and the greatest value of a symbolic size that the trace's guards allow."""
    bounds = size.node.shape_env.bound_sympy(size.node.expr)
    return max(int(bounds.lower), 0), float(bounds.upper)


def value_at(size: int | torch.SymInt, symbols: Mapping[str, int]) -> int:
    """Evaluate a size. Raises KeyError if it depends on data."""
    if isinstance(size, int):
        return size
    return int(size.node.expr.xreplace({x: symbols[str(x)] for x in size.node.expr.free_symbols}))


def is_compiled(value: Any) -> bool:
    """Return whether `torch.compile` has returned this, or `.compile()` was called on it."""
    if isinstance(value, torch.nn.Module):
        return "_orig_mod" in value._modules or vars(value).get("_compiled_call_impl") is not None
    return "_torchdynamo_orig_callable" in getattr(value, "__dict__", {})


def compilation_of(compiled: Any) -> object:
    """Return the object that stands for the `torch.compile` that gave this module or function."""
    if isinstance(compiled, torch.nn.Module):
        if "_orig_mod" in compiled._modules:
            return compiled.dynamo_ctx
        compiled = compiled._compiled_call_impl
    wrapper = inspect.unwrap(compiled, stop=_is_wrapper)
    if not _is_wrapper(wrapper):  # `torch.compiler.disable` marks a function as `compile` does
        return compiled
    return wrapper.__closure__[wrapper.__code__.co_freevars.index("self")].cell_contents


def _is_wrapper(function: Any) -> bool:
    return hasattr(function, "__code__") and function.__code__.co_name == _WRAPPER


def running_calls() -> Iterator[tuple[object, object]]:
    """Yield each call of compiled code that this thread is in: its compilation, and a token.

    The token is the same for as long as that call lasts.
    """
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_name == _WRAPPER and frame.f_globals["__name__"] == _WRAPPERS_MODULE:
            # Kept in the frame, as to keep the frame would keep the call's arguments.
            yield frame.f_locals["self"], frame.f_locals.setdefault("nbtrt's token", object())
        frame = frame.f_back


def is_reading_a_global() -> bool:
    """Return whether the caller was called by Dynamo, as it traces the load of a global."""
    asker = inspect.currentframe().f_back.f_back  # type: ignore[union-attr]
    return asker is not None and asker.f_code.co_name == "_load_global"
