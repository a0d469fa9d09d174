"""Explains a mismatch: a wrong op, a near-tie, or rounding that adds up.

Engines are made to return every value inside them, so one run shows each op's own error: the gap
between its result and what torch makes of the very same inputs.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nbtrt.core.bisection import first_failing
from nbtrt.core.compare import compare_tensors
from nbtrt.core.errors import ExecutionError, LimitError
from nbtrt.core.memory import running_out_stops
from nbtrt.core.tolerance import Tolerance, peak
from nbtrt.frontends.control_flow import findings_for_blocks
from nbtrt.frontends.planner import Planner
from nbtrt.frontends.refusals import blamed
from nbtrt.ir.assignment import Assignment, Finding
from nbtrt.ir.blocks import ops_in_loops
from nbtrt.ir.graph import Graph, Op
from nbtrt.ir.interpreter import Values, call_op, named_results, run_graph
from nbtrt.ir.provenance import ops_named_in
from nbtrt.runtime.input_guard import CheckedCall
from nbtrt.runtime.program import Program
from nbtrt.runtime.steps import EngineStep, Step
from nbtrt.sandbox.running import reference_mode
from nbtrt.verify.checking import AccuracyAccumulator
from nbtrt.verify.reference import Sample

# Ops whose result jumps, so that any rounding before them can change it by a whole step.
STEPPED_OPS = frozenset(
    {
        *("floor", "ceil", "round", "trunc", "sign", "sgn", "frac", "mod", "fmod", "remainder"),
        *("floor_divide", "heaviside", "threshold", "hardshrink"),
        *("fake_quantize_per_tensor_affine", "fake_quantize_per_channel_affine"),
    }
)
# One op has less room than the whole model, or a wrong one could hide behind the others.
_OWN_SHARE = 0.5
_CANCELLATION_ULPS = 32
_SHAKES = 32  # each turns a near-tie about half the time


@dataclass
class Diagnosis:
    """The cause of a mismatch: ops at fault, a harmless reason, or rounding that adds up."""

    findings: Sequence[Finding] = ()
    note: str | None = None  # with no findings, why the result is right after all
    expected: Any = (
        None  # with a note, what to measure the error from, if not the original's result
    )
    is_unverified: bool = False  # with a note: the result is far off, and nothing shows it right
    drifting: Op | None = None  # with neither, the first op that is too far off


class Replay:
    """One run of a program, with a copy on the host of every value that it read or made."""

    def __init__(self, program: Program, sample: Sample, profile: int) -> None:
        self.values: Values = dict(program.graph.constants)
        self.sizes: dict[str, Any] = dict(sample.point)
        self.result: Any = None
        self.failure: tuple[Step, ExecutionError] | None = None
        with reference_mode(), contextlib.suppress(ExecutionError, LimitError):
            tensors = list(sample.call.copy().tensors.values())
            self.result = program.clone(sample.engine).run(
                CheckedCall(tensors, profile, sample.point), self._watch
            )

    @contextlib.contextmanager
    def _watch(self, step: Step, values: Values, sizes: dict[str, Any]) -> Iterator[None]:
        self.values |= {
            name: values[name].to("cpu", copy=True)
            for name in step.inputs
            if name in values and name not in self.values
        }
        try:
            yield
        except ExecutionError as error:
            self.failure = step, error
            raise
        self.values |= {name: values[name].cpu() for name in step.results}
        self.sizes |= sizes


@dataclass
class MismatchLocator:
    """Finds the ops behind one sample's mismatch, by comparing each with its reference."""

    program: Program
    planner: Planner
    assignment: Assignment
    sample: Sample
    profile: int
    accumulator: AccuracyAccumulator  # with the user's tolerance
    rounding: Tolerance  # what the arithmetic alone accounts for

    @property
    def graph(self) -> Graph:
        """The program's graph."""
        return self.program.graph

    @property
    def tolerance(self) -> Tolerance:
        """The tolerance that the result must meet, which includes the user's own limits."""
        return self.accumulator.tolerance

    def diagnose(self) -> Diagnosis:
        """Replay the sample with every inner value exposed, and return the mismatch's cause."""
        engine_ops = [op for s in self.program.steps if isinstance(s, EngineStep) for op in s.ops]
        # An engine cannot return the values inside an If or a Loop.
        if found := findings_for_blocks(engine_ops, "inside an engine the result differs", ""):
            return Diagnosis(found)
        real = Replay(self.program, self.sample, self.profile)
        if real.failure and isinstance(real.failure[0], EngineStep):
            return self._failed_to_run(real, real.failure[0], str(real.failure[1]))
        exposed = Replay(self._exposed(), self.sample, self.profile)
        wrong = [
            blamed(op, "result", gap) for op in engine_ops if (gap := self._own_error(op, exposed))
        ]
        if wrong:
            return Diagnosis(wrong)
        if exposed.failure and isinstance(exposed.failure[0], EngineStep):
            return self._failed_to_run(exposed, exposed.failure[0], str(exposed.failure[1]))
        if real.failure:
            raise real.failure[1]
        diagnosis = self._follow(exposed)
        # Exposing values changes how an engine is fused, and so may hide a fault.
        if diagnosis.note == "" or (diagnosis.note and self._floats_differ(real, exposed)):
            diagnosis = self._fused_fault(real)
        return diagnosis

    def _exposed(self) -> Program:
        program = self.program
        steps = self.planner.trial(self.assignment, self.planner.context.target, self.sample.point)
        return Program(self.graph, steps or program.steps, program.layout, program.device)

    def _failed_to_run(self, replay: Replay, step: EngineStep, message: str) -> Diagnosis:
        named = ops_named_in(message, step.ops)
        op = (
            named[0]
            if named
            else first_failing(step.ops, lambda ops: self._run(ops, replay) is None)
        )
        return Diagnosis([blamed(op, "run", message)])

    def _run(self, ops: Sequence[Op], replay: Replay) -> Values | None:
        step = self.planner.trial_step(self.assignment, ops, self.planner.context.target)
        if step is None:
            return None
        try:
            results = self.sample.engine(step.engine).run(
                self.program.feed(step, replay.values, replay.sizes), self.profile
            )
        except ExecutionError:
            return None
        pairs = zip(step.results, results, strict=True)
        return {
            n: torch.view_as_complex(x) if self.graph.types[n].dtype.is_complex else x
            for n, x in pairs
        }

    def _own_error(self, op: Op, replay: Replay) -> str | None:
        values = replay.values
        if not all(name in values for name in (*op.inputs, *op.results)):
            return None
        try:
            with reference_mode(), running_out_stops():
                results = call_op(op, values, replay.sizes, self.program.device)
        except (RuntimeError, IndexError):  # its inputs are already wrong
            return None
        pairs = [(values[name], x.cpu()) for name, x in named_results(op, results).items()]
        if op.origin and op.origin.op == "aten.topk":  # any order among equal values is right
            picked = values[op.inputs[0]].gather(op.argument("dim"), values[op.results[1]])
            pairs = [(pairs[0][0], pairs[0][1]), (picked, pairs[0][1])]
            if not op.argument("sorted"):
                pairs = [tuple(x.sort(op.argument("dim")).values for x in pair) for pair in pairs]  # type: ignore[misc]
        if quantises(op, self.graph):  # a near-tie may go either way
            pairs = [(pairs[0][0], self._nearest_rounding(op, replay, *pairs[0]))]
        own = Tolerance(self.rounding.rtol, self.rounding.share * _OWN_SHARE, rms=self.rounding.rms)
        slack = _cancellation([values[name] for name in op.inputs])
        gaps = (_inner_gap(a, b, own, slack) for a, b in pairs)
        return next(filter(None, gaps), None)

    def _nearest_rounding(
        self, op: Op, replay: Replay, ours: torch.Tensor, theirs: torch.Tensor
    ) -> torch.Tensor:
        """Clamp our result to what the op can give on an input that is off by mere rounding."""
        name, room = op.inputs[0], self.rounding.rtol * peak(theirs)
        low, high = (
            call_op(op, replay.values | {name: replay.values[name] + x}, replay.sizes, None)[0]
            for x in (-room, room)
        )
        return ours.clamp(low, high)

    def _follow(self, replay: Replay) -> Diagnosis:
        """Run torch again, but adopt the engines' result at each near-tie."""
        ties: list[Op] = []
        drifted: list[Op] = []
        off: set[str] = set()
        repeated = ops_in_loops(self.graph.ops)  # the replay has only their last pass

        def after_op(op: Op, values: Values, sizes: dict[str, Any]) -> None:
            if op in repeated:
                return
            theirs = {name: replay.values[name] for name in op.results if name in replay.values}
            differing = [n for n, x in theirs.items() if _inner_gap(x, values[n], self.tolerance)]
            # Turned near-ties of a quantiser are each slight, but every one turns more of the next.
            if not (differing or (theirs and quantises(op, self.graph))):
                return
            slack = _cancellation([values[name] for name in op.inputs]) * (
                self.tolerance.atol is None
            )
            cancels = not any(
                _inner_gap(theirs[n], values[n], self.tolerance, slack) for n in differing
            )
            if off.isdisjoint(op.inputs) and (_is_discrete(op, self.graph) or cancels):
                values.update(theirs)
                ties.append(op)
            else:
                off.update(differing)
                drifted.append(op)

        tensors = list(self.sample.call.copy().tensors.values())
        with reference_mode():
            leaves = run_graph(
                self.graph, tensors, self.sample.point, self.program.device, after_op
            )
        expected = self.program.layout.build(iter(leaves))
        if self.accumulator.compare(replay.result, self.sample, expected).mismatch:
            return Diagnosis(drifting=next(iter(drifted), self.graph.ops[-1]))
        origin = next((op.origin for op in ties if op.origin), None)
        note = (
            origin
            and f"{origin.op} at {origin.line} is decided by near-ties, which count as equal."
        )
        # A quantiser's near-ties turn in every call, so what they add is the error to report.
        is_noise = any(quantises(op, self.graph) or _quantises_dynamically(op) for op in ties)
        return Diagnosis(note=note or "", expected=None if is_noise else expected)

    def _floats_differ(self, real: Replay, exposed: Replay) -> bool:
        """Return whether the engines disagree with their exposed forms before any near-tie."""
        stepped = [op for op in self.graph.ops if _is_discrete(op, self.graph)]
        after = {name for op in self.graph.downstream(stepped) for name in op.results}
        shared = (real.values.keys() & exposed.values.keys()) - after - self.graph.constants.keys()
        return any(_inner_gap(real.values[n], exposed.values[n], self.tolerance) for n in shared)

    def _fused_fault(self, real: Replay) -> Diagnosis:
        steps = (step for step in self.program.steps if isinstance(step, EngineStep))
        for step in (step for step in steps if real.values.keys() >= {*step.results}):
            truth = dict(real.values)
            with reference_mode():
                for op in step.ops:
                    results = call_op(op, truth, real.sizes, self.program.device)
                    truth |= {name: x.cpu() for name, x in named_results(op, results).items()}

            def gap(found: Values | None, truth: Values = truth) -> str | None:
                if found is None:
                    return "it does not run"
                gaps = (_inner_gap(x, truth[n], self.tolerance) for n, x in found.items())
                return next(filter(None, gaps), None)

            if message := gap({name: real.values[name] for name in step.results}):
                op = first_failing(step.ops, lambda ops: gap(self._run(ops, real)) is not None)
                chosen = self._run(step.ops[: step.ops.index(op) + 1], real)
                tie = chosen and self._as_near_tie(op, chosen, truth, real)
                return tie or Diagnosis([blamed(op, "result", message)])
        return Diagnosis(drifting=self.graph.ops[-1])

    def _as_near_tie(self, op: Op, chosen: Values, truth: Values, real: Replay) -> Diagnosis | None:
        """Excuse a choice that only the fused engine makes differently, if rounding can turn it.

        That engine does not show the floats behind it, so torch's are shaken by their tolerance.
        """
        floats = {name: truth[name] for name in op.inputs if truth[name].is_floating_point()}
        if op.binds or not (floats and _is_discrete(op, self.graph) and {*op.results} <= {*chosen}):
            return None
        ours = {name: chosen[name].cpu() for name in op.results}
        unexplained = {name: x != truth[name] for name, x in ours.items()}
        generator = torch.Generator().manual_seed(0)
        for _ in range(_SHAKES):
            shaken = {
                name: x + self.rounding.rtol * peak(x) * _noise_like(x, generator)
                for name, x in floats.items()
            }
            with reference_mode():
                results = call_op(op, truth | shaken, real.sizes, self.program.device)
            for name, x in named_results(op, results).items():
                unexplained[name] &= x.cpu() == truth[name]
        if any(mask.any() for mask in unexplained.values()):
            return None
        given_the_choice = copy.copy(real)
        given_the_choice.values = ours
        diagnosis = self._follow(given_the_choice)
        return diagnosis if diagnosis.note else None


def quantises(op: Op, graph: Graph) -> bool:
    """Return whether the op quantises an activation.

    In an ONNX file, the DequantizeLinear node stands for the whole Q/DQ pair.
    """
    is_pair = str(op.target) == "dequantizelinear" and op.target.is_pair
    is_rounding = is_pair or op.target is torch.ops.nbtrt.fake_quantise.default
    return is_rounding and op.inputs[0] not in graph.constants


def _quantises_dynamically(op: Op) -> bool:
    return str(op.target).startswith("dynamicquantize")


def _is_discrete(op: Op, graph: Graph) -> bool:
    """Return whether the op's result jumps: it is no float, or it rounds or quantises."""
    name = op.origin.op.removeprefix("aten.").lower() if op.origin else ""
    gives_floats = all(graph.types[result].dtype.is_floating_point for result in op.results)
    return not gives_floats or name in STEPPED_OPS or quantises(op, graph)


def _noise_like(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return torch.empty_like(x, device="cpu").uniform_(-1, 1, generator=generator).to(x.device)


def _cancellation(inputs: Sequence[torch.Tensor]) -> float:
    """Return the error that float32 leaves where values of the inputs' size cancel."""
    return _CANCELLATION_ULPS * torch.finfo(torch.float32).eps * max(map(peak, inputs), default=0.0)


def _inner_gap(
    actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance, slack: float = 0.0
) -> str | None:
    return compare_tensors(
        "its result", actual, expected, tolerance, slack + tolerance.inner_slack(expected)
    )[1]
