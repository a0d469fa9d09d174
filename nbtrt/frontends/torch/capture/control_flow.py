"""Traces `torch.cond`, `while_loop`, `scan` and their kin as blocks of ordinary ops.

Their bodies are called as any Python is, so each op in them keeps its module and its line.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nbtrt.core.errors import CaptureError
from nbtrt.core.torch_private import higher_order, symbolic
from nbtrt.core.torch_private.higher_order import tree_flatten, tree_leaves, tree_unflatten
from nbtrt.frontends.torch.capture.flex import flex_attention
from nbtrt.ir.blocks import ENTER_IF, ENTER_LOOP, LEAVE_IF, LEAVE_LOOP, OTHERWISE

Body = Callable[..., Any]


def traced_inline() -> contextlib.AbstractContextManager[None]:
    """Trace torch's higher-order ops by the functions here, inside the block."""
    functions = (cond, while_loop, scan, associative_scan, flex_attention)
    return higher_order.replaced_by({f.__name__: f for f in functions} | {"map": map_rows})


def cond(test: Any, first: Body, second: Body, operands: Sequence[Any]) -> Any:
    """Trace both branches; or for a test of sizes, the one that it takes."""
    if not (isinstance(test, Tensor) or symbolic.depends_on_data(test)):
        return (first if test else second)(*operands)
    test = _as_flag(test)
    ENTER_IF(test, True)
    firsts, layout = tree_flatten(first(*operands))
    OTHERWISE(test)
    seconds = tree_leaves(second(*operands))
    places = [place for place, leaf in enumerate(firsts) if isinstance(leaf, Tensor)]
    if any(
        str(a) != str(b) for a, b in zip(firsts, seconds, strict=True) if not torch.is_tensor(a)
    ):
        raise CaptureError("the branches of torch.cond return different Python numbers")
    chosen = LEAVE_IF(test, *([side[place] for place in places] for side in (firsts, seconds)))
    for place, tensor in zip(places, chosen, strict=True):
        firsts[place] = tensor
    return tree_unflatten(firsts, layout)


def while_loop(goes_on: Body, body: Body, carried: Sequence[Any], more: Sequence[Any]) -> Any:
    """Trace the test, the body, and the test again. Python numbers are carried as tensors."""
    device = next((x.device for x in carried if isinstance(x, Tensor)), None)
    starts = [x if isinstance(x, Tensor) else torch.full((), x, device=device) for x in carried]
    entered = ENTER_LOOP(None, _as_flag(goes_on(*starts, *more)), starts, [])
    ends, layout = tree_flatten(body(*entered[1:], *more))
    ends = LEAVE_LOOP(None, _as_flag(goes_on(*ends, *more)), entered, ends, [])
    return tree_unflatten(ends, layout)


def scan(body: Body, starts: Sequence[Tensor], xs: Sequence[Tensor], additional_inputs: Any) -> Any:
    """Trace one pass over a row of each of `xs`."""
    return _over_rows(lambda _, state, rows: body(*state, *rows, *additional_inputs), starts, xs)


def associative_scan(combine: Body, xs: Sequence[Tensor], additional_inputs: Any) -> Any:
    """Trace it as a scan from the first row on, which gives the same by associativity."""

    def body(number: Tensor, carried: Sequence[Tensor], rows: Sequence[Tensor]) -> Any:
        pairs = zip(rows, combine(*carried, *rows, *additional_inputs), strict=True)
        return ([torch.where(number == 0, first, later) for first, later in pairs],) * 2

    return _over_rows(body, [x[0] for x in xs], xs)[1]


def map_rows(body: Body, xs: Sequence[Tensor], more: Sequence[Any]) -> Any:
    """Trace `map` as a scan that carries nothing."""
    return _over_rows(lambda _, carried, rows: ((), body(*rows, *more)), [], xs)[1]


def _over_rows(body: Body, starts: Sequence[Tensor], xs: Sequence[Tensor]) -> tuple[Any, Any]:
    count = xs[0].shape[0]
    number, *carried = entered = ENTER_LOOP(count, None, list(starts), list(xs))
    ends, made = body(number, carried, [_row_of(x, number) for x in xs])
    (ends, layout), (leaves, stacked) = tree_flatten(ends), tree_flatten(made)
    results = LEAVE_LOOP(count, None, entered, ends, [x for x in leaves if x is not None])
    stacks = iter(results[len(ends) :])
    return (
        tree_unflatten(results[: len(ends)], layout),
        tree_unflatten([x if x is None else next(stacks) for x in leaves], stacked),
    )


def _row_of(x: Tensor, number: Tensor) -> Tensor:
    return x.index_select(0, number.reshape(1)).squeeze(0)


def _as_flag(test: Any) -> Tensor:
    is_tensor = isinstance(test, Tensor)
    return (test.reshape(()) if is_tensor else torch.full((), torch.sym_ite(test, 1, 0))).bool()
