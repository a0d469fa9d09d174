"""Private APIs for giving shape rules to the ops that fake tensors have none for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, cast
from unittest import mock

import torch

from nbtrt.core.torch_private import changes

with changes.explained():
    from torch._subclasses.fake_tensor import FakeTensorMode, UnsupportedOperatorException
    from torch.fx.experimental.symbolic_shapes import _constrain_range_for_size

# From an op's args and kwargs, and a maker of sizes that depend on data, to its fake results.
ShapeRule = Callable[[Any, Any, Callable[[], Any]], Any]


class NoShapeRule(BaseException):
    """An op cannot run on fake tensors. No `except Exception` in the model can hide this."""

    def __init__(self, op: Any) -> None:
        self.op = op


def with_rules(rules: Mapping[Any, ShapeRule]) -> contextlib.AbstractContextManager[Any]:
    """Use these rules for fake tensors inside the block. A missing one raises NoShapeRule."""
    usual = FakeTensorMode.dispatch

    def dispatch(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def new_size() -> Any:
            _constrain_range_for_size(size := mode.shape_env.create_unbacked_symint())
            return size

        if op in rules:
            with mode:
                return rules[op](args, kwargs or {}, new_size)
        try:
            return usual(mode, op, types, args, kwargs or {})
        except Exception as error:
            is_a_librarys = getattr(op, "namespace", "aten") not in ("aten", "prim", "nbtrt")
            if isinstance(error, UnsupportedOperatorException) or is_a_librarys:
                raise NoShapeRule(op) from error
            raise

    return mock.patch.object(FakeTensorMode, "dispatch", dispatch)


def example_size(size: int | torch.SymInt) -> int | None:
    """Return the number that a size is in the traced call, or None if it depends on data."""
    return size if isinstance(size, int) else cast("int | None", size.node.hint)
