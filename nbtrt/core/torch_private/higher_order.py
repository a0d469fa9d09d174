"""Private APIs for torch's higher-order ops: `cond`, the loops, and `flex_attention`."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch

from nbtrt.core.torch_private import changes

with changes.explained():
    from torch._higher_order_ops.associative_scan import associative_scan_op
    from torch._higher_order_ops.cond import cond_op
    from torch._higher_order_ops.flex_attention import flex_attention
    from torch._higher_order_ops.map import map_impl
    from torch._higher_order_ops.scan import scan_op
    from torch._higher_order_ops.while_loop import while_loop_op
    from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

__all__ = ["tree_flatten", "tree_leaves", "tree_unflatten"]

_OPS = {
    "cond": cond_op,
    "while_loop": while_loop_op,
    "scan": scan_op,
    "associative_scan": associative_scan_op,
    "map": map_impl,
    "flex_attention": flex_attention,
}
_HOMES = ("torch._higher_order_ops.", "torch.nn.attention.flex_attention")


@contextlib.contextmanager
def replaced_by(functions: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Inside the block, this thread calls these functions in place of the ops of their names.

    They get the user's own Python functions, which torch would first hand to Dynamo.
    """
    thread, is_compiling = threading.get_ident(), torch.compiler.is_dynamo_compiling

    def is_past_dynamo() -> bool:
        caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
        is_theirs = str(caller.f_globals.get("__name__")).startswith(_HOMES)
        return (is_theirs and threading.get_ident() == thread) or is_compiling()

    def replacement(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
        def call(op: Any, *args: Any, **kwargs: Any) -> Any:
            is_tracing = threading.get_ident() == thread
            return ours(*args, **kwargs) if is_tracing else theirs(op, *args, **kwargs)

        return call

    with contextlib.ExitStack() as patches:
        patches.enter_context(
            mock.patch.object(torch.compiler, "is_dynamo_compiling", is_past_dynamo)
        )
        for name, function in functions.items():
            kind = type(_OPS[name])
            patched = replacement(function, kind.__call__)
            patches.enter_context(mock.patch.object(kind, "__call__", patched))
        yield


def is_transform(target: Any) -> bool:
    """Return whether a traced function belongs to `vmap`, `jvp` or another of torch.func's."""
    return str(getattr(target, "__module__", "")).startswith("torch._functorch")
