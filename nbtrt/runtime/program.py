"""Runs a captured graph as a sequence of engines and torch ops."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from nbtrt.backend.engine import Engine
from nbtrt.backend.preview import MissingKernel
from nbtrt.core.calls import dtype_name
from nbtrt.core.devices import CPU
from nbtrt.core.errors import ExecutionError, GuardError, first_line
from nbtrt.core.structure import RESULT, ResultAndArguments, TreeSpec
from nbtrt.core.torch_private import tensor_internals
from nbtrt.core.warning import warn
from nbtrt.ir.blocks import in_running_order, is_marker
from nbtrt.ir.engine_spec import Feed
from nbtrt.ir.graph import Graph, Op, Value
from nbtrt.ir.interpreter import Values, device_for, last_uses, run_op, value_of
from nbtrt.ir.value_checks import has_failed
from nbtrt.runtime.input_guard import CheckedCall
from nbtrt.runtime.live_inputs import LiveInputs
from nbtrt.runtime.steps import DirectRun, EngineStep, Step, caches_of
from nbtrt.runtime.torch_modes import plain_torch
from nbtrt.runtime.updates import refuse_shared_memory, write_back
from nbtrt.runtime.value_limits import PendingVerdicts, Verdict, any_failed, spoilt_if
from nbtrt.sandbox.copying import faithful_copy
from nbtrt.sandbox.holders import holders_of
from nbtrt.shapes.sizes import Size, evaluate

_OVERFLOW = "A size that depends on data is outside an engine's range, so that part ran in {}."
_NOT_FINITE = "An engine overflowed its low precision, so that part ran in {}."


# Wraps each step of a call, to time it or to look at its values.
Watcher = Callable[[Step, Values, dict[str, Any]], contextlib.AbstractContextManager[Any]]


class Program:
    """A graph as engines and torch ops in a fixed order, with the buffers that its calls update.

    Its torch ops run on the GPU that a call's tensors are on, or else on `device`, the original's
    main one. A program that is only `for_trials` keeps none of their weights on a GPU.
    """

    def __init__(
        self,
        graph: Graph,
        steps: Sequence[Step],
        layout: TreeSpec,
        device: torch.device,
        state: Values | None = None,
        for_trials: bool = False,
    ) -> None:
        self.graph, self.steps, self.layout, self.device = graph, list(steps), layout, device
        torch_ops = [step for step in steps if isinstance(step, Op)]
        held = graph.constants | (state or {})
        self.state = {
            name: held[name].to(device, copy=True) for name in graph.updates if name in held
        }
        self.live = LiveInputs(graph, held, device) if graph.mutable else None
        # Their shape rules may have been learnt from a few calls, and an engine trusts them.
        self._libraries_ops = {
            op for op in torch_ops if not (op.is_built_in or op.target.namespace.startswith("onnx"))
        }
        self._for_trials, self._constants = for_trials, dict[torch.device, Values]()
        self.overflows = Counter[str]()  # the steps that have left their engine, by cause
        self._not_finite: set[EngineStep] = set()  # steps whose results may rightly be NaN
        self.pending = PendingVerdicts()
        kept = {*graph.needed_at_end, *graph.updates}
        self._freed, self._places = last_uses(self.steps, kept), range(len(self.steps))
        self._has_blocks = any(map(is_marker, self.steps))
        self._complex = {name for name, kind in graph.types.items() if kind.dtype.is_complex}
        self._written_inputs = [name for name in graph.updates if name in graph.inputs]
        self._in_place = {s: caches_of(s, graph) for s in steps if isinstance(s, EngineStep)}
        # Results that are no tensors are constants, and the caller may write into an array.
        self._fresh = [i for i, x in enumerate(graph.outputs) if holders_of(x) and not callable(x)]
        self._computed = [i for i, x in enumerate(graph.outputs) if isinstance(x, Value | Size)]
        self._lock = threading.Lock() if self.state else None
        made_by_engines = {n for s in steps if isinstance(s, EngineStep) for n in s.results}
        self._returns_only_results = all(
            not isinstance(x, Value) or x.name in made_by_engines for x in graph.outputs
        )
        self._is_plain = self._returns_only_results and not (torch_ops or graph.updates)
        self._direct = DirectRun.of(graph, self.steps) if self._is_plain else None

    @property
    def engines(self) -> list[Engine]:
        """The engines, in running order."""
        return [step.engine for step in self.steps if isinstance(step, EngineStep)]

    @property
    def held(self) -> Values:
        """The present values of the constants that change: its state, and the live ones."""
        return self.state | (self.live.values if self.live else {})

    @property
    def is_one_engine(self) -> bool:
        """Whether it is a single engine, with no torch op and no write to a buffer or an input."""
        return len(self.steps) == len(self.engines) == 1 and not self.graph.updates

    @property
    def has_state(self) -> bool:
        """Whether its calls update buffers, which the next call then sees."""
        return bool(self.state)

    @property
    def is_repeatable(self) -> bool:
        """Whether a call changes nothing and draws no random numbers, so it can be made again."""
        is_random = any(isinstance(step, Op) and step.is_random for step in self.steps)
        return not (self.graph.updates or is_random or self.layout.kind is ResultAndArguments)

    def clone(
        self,
        swap: Callable[[Engine], Engine] = lambda engine: engine,
        device: torch.device | None = None,
    ) -> Program:
        """Return a copy whose state starts from this one's, and is its own from then on.

        `swap` gives its engines. With no `device`, it is only for trials.
        """
        steps = [
            replace(s, engine=swap(s.engine)) if isinstance(s, EngineStep) else s
            for s in self.steps
        ]
        return Program(
            self.graph, steps, self.layout, device or self.device, self.held, device is None
        )

    def _constants_for(self, main: torch.device) -> Values:
        """Return the constants that torch ops read or that are returned, each on its device."""
        if (found := self._constants.get(main)) is None:
            ops = (step for step in reversed(self.steps) if isinstance(step, Op))
            places = dict.fromkeys(self.graph.needed_at_end, main) | {
                name: device_for(op, name, main) for op in ops for name in op.inputs
            }
            with torch.inference_mode(False):
                found = self._constants[main] = {
                    name: x if self._for_trials else x.to(places[name])
                    for name, x in self.graph.constants.items()
                    if name in places and name not in self.held
                }
        return found

    def run(
        self, checked: CheckedCall, watch: Watcher | None = None, buffers: Values | None = None
    ) -> Any:
        """Run a call that a guard has checked and taken apart, and return the model's result.

        `buffers` are a live module's, which the call then reads and writes in place of `state`.
        """
        callers, objects, given = checked.device or self.device, checked.objects, checked.tensors
        if checked.has_subclasses:
            checked = checked._replace(tensors=[*map(tensor_internals.as_plain, given)])
        if self._direct and watch is None:
            leaves = self._run_directly(self._direct, checked)
        elif self._is_plain:
            leaves = self._run(checked, callers, watch)
        else:
            with self._lock or contextlib.nullcontext(), plain_torch():
                main = self.device if callers == CPU else callers
                leaves = self._run(checked, main, watch, buffers)
        for index in self._computed:
            if isinstance(leaf := leaves[index], torch.Tensor):
                device = self.graph.output_devices.get(index, callers)
                leaves[index] = leaf if leaf.device == device else leaf.to(device)
        if checked.has_subclasses:
            self._as_subclasses(leaves, given)
        for index in self._fresh:
            leaves[index] = faithful_copy(leaves[index])
        if objects is None:
            return self.layout.build(iter(leaves))
        for start, layout in self._to_fill:
            result = layout.build(iter(leaves[start:]), objects)
        return result

    def _as_subclasses(self, leaves: list[Any], tensors: Sequence[torch.Tensor]) -> None:
        """Let a tensor subclass see each result as that of one torch function of its sources.

        It then passes on what it carries, as MONAI's does its spacing.
        """
        for index, places in self._sources.items():
            if torch.overrides.has_torch_function(sources := [tensors[place] for place in places]):
                function = functools.partial(_result_of, leaves[index])
                function.__name__ = "forward"  # type: ignore[attr-defined]
                leaves[index] = torch.overrides.handle_torch_function(function, sources, *sources)

    @functools.cached_property
    def _sources(self) -> dict[int, list[int]]:
        """For each output that is a tensor, the places of the inputs that it is computed from."""
        behind = {name: {place} for place, name in enumerate(self.graph.inputs)}
        for step in self.steps:
            for each in (step.ops or [step]) if isinstance(step, EngineStep) else [step]:
                read = set().union(*(behind.get(name, ()) for name in each.inputs))
                behind |= dict.fromkeys(each.results, read)
        outputs = ((i, x) for i, x in enumerate(self.graph.outputs) if isinstance(x, Value))
        return {index: sorted(behind.get(value.name, ())) for index, value in outputs}

    @functools.cached_property
    def _to_fill(self) -> list[tuple[int, TreeSpec]]:
        """The layouts to build after a call, each with the index of its first leaf.

        They are those of each changed argument that the result does not hold, and then the
        result's.
        """
        if self.layout.kind is not ResultAndArguments:
            return [(0, self.layout)]
        returned, start, found = dict(self.layout.items)[RESULT].given_within(), 0, []
        for name, layout in self.layout.items:
            found += [(start, layout)] if name == RESULT or layout.given not in returned else []
            start += len(layout.paths())
        return found

    def _run_directly(self, direct: DirectRun, checked: CheckedCall) -> list[Any]:
        """Run a program that is one engine on the call's own tensors, with no table of values."""
        step, tensors = direct.step, checked.tensors
        if (
            checked.device == CPU and not self._for_trials and step.has_magnitudes
        ):  # see `_run_step`
            return self._run(checked, CPU, None)
        try:
            results, code = step.engine.run_checked(direct.feeds_among(tensors), checked.profile)
        except MissingKernel:
            return self._run(checked, checked.device or self.device, None)
        if code is not None:
            verdict = Verdict(step.engine.spec.limits, code)
            if self._for_trials or checked.device == CPU or code.is_cpu:
                verdict.check()
            else:
                self.pending.add(verdict)
        return [*direct.leaves_among(results + direct.constants)]

    def _run(
        self,
        checked: CheckedCall,
        main: torch.device,
        watch: Watcher | None,
        buffers: Values | None = None,
    ) -> list[Any]:
        graph, tensors, profile = self.graph, checked.tensors, checked.profile
        constants, sizes = self._constants_for(main), dict(checked.point)
        given = dict(zip(graph.inputs, tensors, strict=True))
        given |= buffers or {}
        if self._written_inputs or buffers:
            refuse_shared_memory(given, (*self._written_inputs, *(buffers or ())))
        live = self.live.values if self.live else {}
        values = constants | self.state | live | given
        # A trial must know now, and results that go to the CPU make the host wait in any case.
        waits, unread = self._for_trials or checked.device == CPU, list[Verdict]()
        places = in_running_order(self.steps, values, sizes) if self._has_blocks else self._places
        for place in places:
            step, freed = self.steps[place], self._freed[place]
            if watch is None:
                verdict = self._run_step(step, values, sizes, profile, main)
            else:
                with watch(step, values, sizes):
                    verdict = self._run_step(step, values, sizes, profile, main)
            if verdict and (waits or verdict.code.is_cpu):
                verdict.check()
            elif verdict:
                self.pending.add(verdict)
                unread.append(verdict)
            for name in freed:
                values.pop(name, None)
        leaves = list(graph.outputs)
        for index in self._computed:
            leaves[index] = value_of(leaves[index], values, sizes)
        failed = any_failed(unread) if unread and not self.is_one_engine else None
        # An engine spoils its own results. Later steps may turn NaN into numbers again.
        if failed is not None and len(self.steps) > 1:
            caches = set(map(id, (*given.values(), *self.state.values())))
            leaves = [x if id(x) in caches else spoilt_if(failed, x) for x in leaves]
        if self._is_plain:
            return leaves
        write_back(graph.updates, values, given, self.state, failed)
        return leaves if self._returns_only_results else _apart_from(constants | live, leaves)

    def _run_step(
        self, step: Step, values: Values, sizes: dict[str, Any], profile: int, main: torch.device
    ) -> Verdict | None:
        """Run one step, and return what it says of its limits, if it has any."""
        if isinstance(step, Op):
            _run_in_torch(step, values, sizes, main)
            if step in self._libraries_ops:
                _check_shapes(step, self.graph, values, sizes)
            return None
        if not all(low <= sizes[name] <= high for name, low, high in step.assumed):
            if all(sizes[name] for name, _, _ in step.assumed):  # an empty one costs nothing
                self._note_overflow(_OVERFLOW, "torch")
            self._run_ops_of(step, values, sizes, main)
            return None
        feeds: list[Any] = self.feed(step, values, sizes)
        try:
            if step.may_overflow and not step.engine.takes(feeds, profile):
                self._note_overflow(_OVERFLOW, "ONNX Runtime on the CPU")
                results, code = step.engine.unbounded(main, *feeds), None
            else:
                results, code = step.engine.run_checked(feeds, profile, self._in_place[step])
        except MissingKernel:
            if not step.ops:
                raise
            self._run_ops_of(step, values, sizes, main)
            return None
        if self._may_check_results(step, values) and _has_overflowed(results, code):
            self._run_ops_of(step, values, sizes, main)
            if _has_overflowed([values[name] for name in step.results], code):
                self._not_finite.add(step)  # so it is in torch, and the engine is not to blame
            else:
                self._note_overflow(_NOT_FINITE, "torch")
            return None
        for name, result in zip(step.results, results, strict=True):
            values[name] = torch.view_as_complex(result) if name in self._complex else result
        for size, name, axis in step.binds:
            sizes[size] = values[name].shape[axis]
        return None if code is None else Verdict(step.engine.spec.limits, code)

    def _may_check_results(self, step: EngineStep, values: Values) -> bool:
        """Return whether a narrow engine's results go to the CPU, where looking costs no wait."""
        if self._for_trials or not step.ops or step in self._not_finite:
            return False
        return step.has_magnitudes and all(
            values[feed.name].is_cpu for feed in step.feeds if isinstance(feed, Value)
        )

    def _note_overflow(self, what: str, runs_in: str) -> None:
        problem = what.format(runs_in)
        self.overflows[problem] += 1
        if self.overflows[problem] == 1:
            warn(
                f"{problem} To keep it in TensorRT, convert again with such a call as the example."
            )

    def _run_ops_of(
        self, step: EngineStep, values: Values, sizes: dict[str, Any], main: torch.device
    ) -> None:
        weights = (n for n in step.inputs if n not in values and n in self.graph.constants)
        values |= {name: self.graph.constants[name].to(main) for name in weights}
        with plain_torch():
            for place in in_running_order(step.ops, values, sizes):
                _run_in_torch(step.ops[place], values, sizes, main)

    def feed(self, step: EngineStep, values: Values, sizes: Mapping[str, Any]) -> list[Feed]:
        """Gather an engine's inputs: sizes as numbers, and complex tensors as pairs of reals."""
        feeds: list[Feed] = [
            evaluate(feed, sizes)
            if isinstance(feed, Size)
            else torch.view_as_real(values[feed.name].resolve_conj())
            if feed.name in self._complex
            else values[feed.name]
            for feed in step.feeds
        ]
        if self.live:
            device = step.engine.device
            for place, name, port in step.live_feeds:
                feeds[place] = self.live.staged(name, port, device)
        return feeds


def _has_overflowed(results: Sequence[torch.Tensor], code: torch.Tensor | None) -> bool:
    """Return whether a result is NaN or +inf, though no limit was broken. Masks hold -inf."""
    floats = (x for x in results if x.is_floating_point() and x.numel())
    return any(not x.max() < math.inf for x in floats) and not (code is None or has_failed(code))


def _result_of(result: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
    return result


def _run_in_torch(op: Op, values: Values, sizes: dict[str, Any], main: torch.device) -> None:
    try:
        run_op(op, values, sizes, main)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, IndexError, ValueError) as error:
        if op.origin is None:
            raise GuardError(
                f"A size that depends on data is not as the trace assumed: {first_line(error)}.",
                "Convert again with this call as the example.",
            ) from None
        where = f"{op.origin.op} at {op.origin.line}"
        raise ExecutionError(f"{where} failed in torch: {first_line(error)}") from error


def _check_shapes(op: Op, graph: Graph, values: Values, sizes: dict[str, Any]) -> None:
    for name in op.results:
        kind, made = graph.types[name], values[name]
        if (made.dtype, made.shape) != (kind.dtype, shape := kind.shape_at(sizes)):
            raise GuardError(
                f"{op.target} gave {dtype_name(made.dtype)}{list(made.shape)}, where "
                f"{dtype_name(kind.dtype)}{list(shape)} was expected.",
                "Give the op a shape rule with torch.library.register_fake, and convert again.",
            )


def _apart_from(constants: Values, leaves: list[Any]) -> list[Any]:
    """Return the results detached, and cloned where they share memory with a constant.

    The caller may write into a result, and that must not reach a weight.
    """
    ours = {tensor_internals.storage_id(x) for x in constants.values()}

    def own(x: torch.Tensor) -> torch.Tensor:
        if x.layout is torch.strided and tensor_internals.storage_id(x) in ours:
            return x.clone()
        return x.detach() if x.requires_grad else x

    return [own(x) if isinstance(x, torch.Tensor) else x for x in leaves]
