"""Watches the original module run: which submodules it calls, and which ops it uses."""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from nbtrt.capture.index_checks import checking_indices
from nbtrt.capture.lines import current_line
from nbtrt.capture.reading import op_name
from nbtrt.capture.snapshot import reference_mode, run_model, scratch_copy
from nbtrt.core import torch_private
from nbtrt.core.calls import Call, signature_of
from nbtrt.core.errors import NbtrtError
from nbtrt.core.structure import flatten
from nbtrt.ir.flops import flops
from nbtrt.ir.graph import OpOrigin, walk
from nbtrt.precision.census import precision_of

_NOT_COMPUTING = ("detach", "alias", "lift_fresh", "dropout", "sym_", "is_", "_assert", "profiler")


@contextlib.contextmanager
def _entering(
    modules: dict[str, nn.Module],
    enter: Callable[[str, Any, Any], None],
    leave: Callable[[str], None],
) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for path, module in modules.items():
            before = module.register_forward_pre_hook(
                lambda _, args, kwargs, path=path: enter(path, args, kwargs),
                with_kwargs=True,
            )
            after = module.register_forward_hook(
                lambda *_, path=path: leave(path), always_call=True
            )
            hooks.enter_context(before)
            hooks.enter_context(after)
        yield


@dataclass
class CallGroup:
    """The calls of one submodule that have the same form."""

    first_of_shape: dict[object, Call] = field(default_factory=dict)
    shapes: list[dict[str, tuple[int, ...]]] = field(default_factory=list)
    calibration: list[Call] = field(default_factory=list)


def outermost_calls(
    module: nn.Module, paths: Collection[str], calls: Iterable[Call], calibration: Iterable[Call]
) -> dict[str, list[CallGroup]]:
    """The calls of those submodules that no other of them is running around."""
    found: dict[str, dict[object, CallGroup]] = defaultdict(dict)
    depth, calibrating = 0, False

    def enter(path: str, args: Any, kwargs: Any) -> None:
        nonlocal depth
        depth += 1
        if depth > 1:
            return
        with contextlib.suppress(NbtrtError):  # arguments that cannot be taken apart
            call = Call(signature_of(module.get_submodule(path).forward), args, kwargs)
            if any(x.is_nested or x.layout is not torch.strided for x in call.tensors.values()):
                return
            kinds = [
                (x.dtype, x.dim()) if isinstance(x, torch.Tensor) else repr(x)
                for x in call.leaves.values()
            ]
            uses = found[path].setdefault((flatten((args, kwargs))[1], *kinds), CallGroup())
            uses.shapes.append(call.shapes)
            if calibrating:
                uses.calibration.append(call.copy(torch.device("cpu")))
            if (key := tuple(call.shapes.values())) not in uses.first_of_shape:
                uses.first_of_shape[key] = call.copy()

    def leave(path: str) -> None:
        nonlocal depth
        depth -= 1

    for calibrating, group in ((False, calls), (True, calibration)):  # noqa: B007
        for call in group:
            trial = scratch_copy(module)
            watched = {path: trial.get_submodule(path) for path in paths}
            # A call that explores other branches need not be valid.
            with (
                _entering(watched, enter, leave),
                reference_mode(),
                checking_indices(),
                contextlib.suppress(Exception),
            ):
                run_model(trial, call.copy())
    return {path: list(forms.values()) for path, forms in found.items()}


class TorchCall(NamedTuple):
    """One op that ran outside every converted part."""

    origin: OpOrigin
    flops: float
    precision: str


@dataclass
class OpTrace:
    """One run, in order: a part's path for each of its calls, and the ops outside any part."""

    events: list[str | TorchCall] = field(default_factory=list)
    part_flops: Counter[str] = field(default_factory=Counter)


class _Counting(torch_private.TorchDispatchMode):
    """Notes each op that runs, under the submodule that is running."""

    def __init__(self, trace: OpTrace, stack: list[str], parts: Collection[str]) -> None:
        super().__init__()
        self._trace, self._stack, self._parts = trace, stack, parts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = op_name(func)
        if name.startswith("prim.") or any(word in name for word in _NOT_COMPUTING):
            return result
        shapes = (
            [x.shape for x in walk(v) if torch.is_tensor(x) and not x.is_nested]
            for v in (args, result)
        )
        work = flops(name, *shapes)
        part = next((path for path in self._stack if path in self._parts), None)
        if part is None:
            origin = OpOrigin(name, self._stack[-1], current_line())
            dtypes = (x.dtype for x in walk((result, args)) if torch.is_tensor(x))
            self._trace.events.append(TorchCall(origin, work, precision_of(dtypes)))
        else:
            self._trace.part_flops[part] += work  # type: ignore[assignment]
        return result


def trace_ops(module: nn.Module, call: Call, parts: Collection[str]) -> OpTrace:
    trace, stack = OpTrace(), [""]

    def enter(path: str, args: Any, kwargs: Any) -> None:
        if path in parts and not any(outer in parts for outer in stack):
            trace.events.append(path)
        stack.append(path)

    def leave(path: str) -> None:
        stack.pop()

    # Only inference mode shows ops whole, as the user wrote them; a model may forbid it.
    for whole in (True, False):
        with torch.inference_mode(whole):
            trial, private = scratch_copy(module), call.copy()
            try:
                with (
                    _entering(dict(trial.named_modules()), enter, leave),
                    reference_mode(),
                    _Counting(trace, stack, parts),
                ):
                    run_model(trial, private)
                break
            except RuntimeError:
                if not whole:
                    raise
                trace = OpTrace()
    return trace
