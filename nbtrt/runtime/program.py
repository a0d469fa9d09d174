"""Runs a captured graph as a sequence of engines and torch ops."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from nbtrt.backend.engine import Engine
from nbtrt.backend.preview import MissingKernel
from nbtrt.core import torch_private
from nbtrt.core.errors import ExecutionError, GuardError, InputError, first_line
from nbtrt.core.structure import RESULT, TreeSpec
from nbtrt.core.warning import warn
from nbtrt.ir.engine_spec import Feed
from nbtrt.ir.graph import Graph, Op, Value
from nbtrt.ir.interpreter import Values, last_uses, resolve, run_op
from nbtrt.objects.copying import faithful_copy
from nbtrt.objects.holders import holders_of
from nbtrt.objects.views import span
from nbtrt.runtime.input_guard import CheckedCall
from nbtrt.shapes.sizes import Size, evaluate

_OVERFLOW = (
    "A size that depends on data is outside an engine's range, so that part ran in {}. "
    "To keep it in TensorRT, convert again with such a call as the example."
)


@dataclass(frozen=True, eq=False)
class EngineStep:
    """An engine's place in a program: the values that it reads, and those that it makes."""

    engine: Engine
    feeds: tuple[Value | Size, ...]
    results: tuple[str, ...]
    ops: tuple[Op, ...]  # what it stands for; they run in torch if there can be no preview
    # Sizes that depend on data, each with the least and the most that the engine was built for.
    # For a call beyond those, the ops run in torch.
    assumed: tuple[tuple[str, int, int], ...] = ()
    may_overflow: bool = False  # the like for an ONNX file, where only the feeds' shapes tell

    @functools.cached_property
    def binds(self) -> list[tuple[str, Any, Any]]:
        """Each size that depends on data and first shows here, with its result and axis."""
        return [(size, op.outputs[at], axis) for op in self.ops for size, at, axis in op.binds]

    @functools.cached_property
    def inputs(self) -> tuple[str, ...]:
        made = {name for op in self.ops for name in op.results}
        read = [name for op in self.ops for name in op.inputs if name not in made]
        return tuple(dict.fromkeys([f.name for f in self.feeds if isinstance(f, Value)] + read))


Step = EngineStep | Op
# Wraps each step of a call, to time it or to look at its values.
Watcher = Callable[[Step, Values, dict[str, Any]], contextlib.AbstractContextManager[Any]]


class Program:
    """A graph as engines and torch ops in a fixed order, with the buffers that its calls update."""

    python = None

    def __init__(
        self,
        graph: Graph,
        steps: Sequence[Step],
        layout: TreeSpec,
        device: torch.device,
        state: Values | None = None,
    ) -> None:
        self.graph, self.steps, self.layout, self.device = graph, list(steps), layout, device
        torch_ops = [step for step in steps if isinstance(step, Op)]
        read = {name for op in torch_ops for name in op.inputs} | graph.needed_at_end
        held = graph.constants | (state or {})
        self.state = {
            name: held[name].to(device, copy=True) for name in graph.updates if name in held
        }
        self._constants = {
            name: x.to(device) for name, x in graph.constants.items() if name in read
        }
        kept = {*graph.needed_at_end, *graph.updates}
        self._freed = last_uses(self.steps, kept)
        self._complex = {name for name, kind in graph.types.items() if kind.dtype.is_complex}
        self._written_inputs = [name for name in graph.updates if name in graph.inputs]
        # Results that are no tensors are constants, and the caller may write into an array.
        self._fresh = [i for i, x in enumerate(graph.outputs) if holders_of(x) and not callable(x)]
        self._computed = [i for i, x in enumerate(graph.outputs) if isinstance(x, Value | Size)]
        self._lock = threading.Lock() if self.state else None
        made_by_engines = {n for s in steps if isinstance(s, EngineStep) for n in s.results}
        self._is_plain = not (torch_ops or graph.updates) and all(
            not isinstance(x, Value) or x.name in made_by_engines for x in graph.outputs
        )

    @property
    def engines(self) -> list[Engine]:
        return [step.engine for step in self.steps if isinstance(step, EngineStep)]

    @property
    def parts(self) -> dict[str, Any]:
        return {}

    @property
    def is_one_engine(self) -> bool:
        return len(self.steps) == len(self.engines) == 1 and not self.graph.updates

    @property
    def has_state(self) -> bool:
        return bool(self.state)

    def kept_python(self) -> None:
        return None

    def clone(
        self,
        swap: Callable[[Engine], Engine] = lambda engine: engine,
        device: torch.device | None = None,
    ) -> Program:
        """A program whose state starts from this one's and is its own from then on."""
        steps = [
            replace(s, engine=swap(s.engine)) if isinstance(s, EngineStep) else s
            for s in self.steps
        ]
        return Program(self.graph, steps, self.layout, device or self.device, self.state)

    def run(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        checked: CheckedCall,
        watch: Watcher | None,
    ) -> Any:
        """The guard has already taken the tensors out of `args` and `kwargs`."""
        tensors, profile, point, objects = checked
        if self._is_plain:
            leaves = self._run(tensors, profile, point, watch)
        else:
            with self._lock or contextlib.nullcontext(), plain_torch(self.device):
                leaves = self._run(tensors, profile, point, watch)
        callers_device = _device_of(tensors) if tensors else self.device
        if callers_device != self.device or self.graph.cpu_outputs:
            leaves = [
                x.to("cpu" if i in self.graph.cpu_outputs else callers_device)
                if isinstance(x, torch.Tensor)
                else x
                for i, x in enumerate(leaves)
            ]
        for index in self._fresh:
            leaves[index] = faithful_copy(leaves[index])
        if objects is None:
            return self.layout.build(iter(leaves))
        for start, layout in self._to_fill:
            result = layout.build(iter(leaves[start:]), objects)
        return result

    @functools.cached_property
    def _to_fill(self) -> list[tuple[int, TreeSpec]]:
        """Each changed argument that the result does not hold, then the result; by first leaf."""
        returned, start, found = dict(self.layout.items)[RESULT].given_within(), 0, []
        for name, layout in self.layout.items:
            found += [(start, layout)] if name == RESULT or layout.given not in returned else []
            start += len(layout.paths())
        return found

    def _run(
        self,
        tensors: Sequence[torch.Tensor],
        profile: int,
        point: Mapping[str, int],
        watch: Watcher | None,
    ) -> list[Any]:
        graph, device = self.graph, self.device
        values = self._constants | self.state
        for name, tensor in zip(graph.inputs, tensors, strict=True):
            values[name] = tensor if tensor.device == device else tensor.to(device)
        sizes = dict(point)
        for step, freed in zip(self.steps, self._freed, strict=True):
            if watch is None:
                self._run_step(step, values, sizes, profile)
            else:
                with watch(step, values, sizes):
                    self._run_step(step, values, sizes, profile)
            for name in freed:
                values.pop(name, None)
        leaves = list(graph.outputs)
        for index in self._computed:
            leaves[index] = resolve(leaves[index], values, sizes, device)
        if self._is_plain:
            return leaves
        self._apply_updates(tensors, values)
        return self._without_our_storage(leaves)

    def _run_step(self, step: Step, values: Values, sizes: dict[str, Any], profile: int) -> None:
        if isinstance(step, Op):
            self._run_in_torch(step, values, sizes)
            return
        if not all(low <= sizes[name] <= high for name, low, high in step.assumed):
            if all(sizes[name] for name, _, _ in step.assumed):  # an empty one costs nothing
                warn(_OVERFLOW.format("torch"))
            self._run_ops_of(step, values, sizes)
            return
        feeds: list[Any] = self.feed(step, values, sizes)
        try:
            if step.may_overflow and not step.engine.takes(feeds, profile):
                warn(_OVERFLOW.format("ONNX Runtime on the CPU"))
                results = step.engine.unbounded(self.device, *feeds)
            else:
                results = step.engine.run(feeds, profile)
        except MissingKernel:
            if not step.ops:
                raise
            self._run_ops_of(step, values, sizes)
            return
        for name, result in zip(step.results, results, strict=True):
            values[name] = torch.view_as_complex(result) if name in self._complex else result
        for size, name, axis in step.binds:
            sizes[size] = values[name].shape[axis]

    def _run_ops_of(self, step: EngineStep, values: Values, sizes: dict[str, Any]) -> None:
        weights = (n for n in step.inputs if n not in values and n in self.graph.constants)
        values |= {name: self.graph.constants[name].to(self.device) for name in weights}
        with plain_torch(self.device):
            for op in step.ops:
                self._run_in_torch(op, values, sizes)

    def feed(self, step: EngineStep, values: Values, sizes: Mapping[str, Any]) -> list[Feed]:
        return [
            evaluate(feed, sizes)
            if isinstance(feed, Size)
            else torch.view_as_real(values[feed.name].resolve_conj())
            if feed.name in self._complex
            else values[feed.name]
            for feed in step.feeds
        ]

    def _run_in_torch(self, op: Op, values: Values, sizes: dict[str, Any]) -> None:
        try:
            run_op(op, values, sizes, self.device)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError, ValueError) as error:
            if op.origin is None:
                raise GuardError(
                    f"The trace assumed of a size that depends on data that {first_line(error)}.",
                    "Convert again with this call as the example.",
                ) from None
            where = f"{op.origin.op} at {op.origin.line}"
            raise ExecutionError(f"{where} failed in torch: {first_line(error)}") from error

    def _apply_updates(self, tensors: Sequence[torch.Tensor], values: Values) -> None:
        given = dict(zip(self.graph.inputs, tensors, strict=True))
        for name in self._written_inputs:
            others = [n for n, x in given.items() if n != name and _overlap(x, given[name])]
            if others:
                raise InputError(
                    f"forward writes into {name}, which shares memory with {others[0]}; the "
                    f"converted module treats them as separate. Pass {name}.clone()."
                )
        # Cloned first, because a new value may be a view of another old one.
        for name, new in [(name, values[v].clone()) for name, v in self.graph.updates.items()]:
            if name in given:
                given[name].copy_(new)
            else:
                self.state[name] = new

    def _without_our_storage(self, leaves: list[Any]) -> list[Any]:
        """The caller may write into a result, which must not reach a weight."""
        ours = {torch_private.storage_id(x) for x in self._constants.values()}
        return [
            (
                x.clone()
                if torch_private.storage_id(x) in ours
                else x.detach()
                if x.requires_grad
                else x
            )
            if isinstance(x, torch.Tensor)
            else x
            for x in leaves
        ]


def _device_of(tensors: Sequence[torch.Tensor]) -> torch.device:
    """As in torch, a CPU scalar among CUDA inputs does not bring the result to the CPU."""
    for tensor in tensors:
        if tensor.is_cuda:
            return tensor.device
    return tensors[0].device


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    (a, b), (c, d) = span(first), span(second)
    return a < d and c < b


@contextlib.contextmanager
def plain_torch(device: torch.device) -> Iterator[None]:
    """Engines ignore the caller's autograd and autocast, so the ops between them must too."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield
