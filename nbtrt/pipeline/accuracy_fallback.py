"""Conversions that make one program, in which a mismatch can be traced to the ops behind it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from nbtrt.backend.preflight import Target
from nbtrt.capture.sandbox import Outcome
from nbtrt.core.errors import AccuracyError
from nbtrt.core.report import Report
from nbtrt.core.structure import TreeSpec
from nbtrt.core.tolerance import Tolerance
from nbtrt.ir.assignment import Assignment, Finding, Refusal
from nbtrt.ir.graph import Op
from nbtrt.partition.planner import Plan, Planner
from nbtrt.pipeline import drift
from nbtrt.pipeline.diagnosis import Diagnosis, MismatchLocator
from nbtrt.pipeline.loop import Conversion
from nbtrt.runtime.compiled import CompiledModel
from nbtrt.runtime.input_guard import InputGuard
from nbtrt.runtime.program import Program, Step
from nbtrt.verify.reference import Sample


class ProgramConversion(Conversion):
    """The routes with a planner: a torch model captured whole, and an ONNX file."""

    planner: Planner
    guard: InputGuard
    layout: TreeSpec  # of the result
    rounding: Tolerance  # what the arithmetic alone accounts for
    plan: Plan  # the last that was built

    def program(self, steps: Sequence[Step], target: Target | None = None) -> Program:
        return Program(
            self.planner.graph, steps, self.layout, (target or self.context.target).device
        )

    def _compiled(self, program: Program, assignment: Assignment) -> CompiledModel:
        target, settings = self.context.target, self.context.settings
        return CompiledModel(self.guard, program, Report("", ()), target, settings, {}, assignment)

    def build(self, assignment: Assignment) -> CompiledModel:
        self.plan = self.planner.plan(assignment)
        return self._compiled(self.program(self.plan.steps), self.plan.assignment)

    def diagnose(
        self, compiled: CompiledModel, sample: Sample, outcome: Outcome | None, mismatch: str
    ) -> Diagnosis:
        accumulator = self.new_accumulator()
        found = MismatchLocator(
            self.program(self.plan.steps),
            self.planner,
            self.plan.assignment,
            sample,
            self.guard.space.profile_for(sample.point),
            accumulator,
            self.rounding,
        ).diagnose()
        if found.findings or (found.note and outcome):
            return found
        judge = accumulator.judge
        if judge and outcome and judge.accepts_but_for_padding(outcome.result, sample):
            return Diagnosis(note="No op is wrong, and only padded positions miss the tolerance.")
        if judge and outcome and judge.is_inconclusive(outcome.result, sample):
            return Diagnosis(
                note=f"On {sample.label}, an input that nbtrt derived, {mismatch}. No op is "
                "wrong, so it is put down to rounding; check real inputs of that size."
            )
        origin = found.drifting.origin if found.drifting else None
        where = (
            f"{origin.op} in {origin.module or 'the top module'} at {origin.line}"
            if origin
            else None
        )
        cure = judge and self._cure_for_drift(sample, where or "the output")
        if not cure:
            raise self.too_inaccurate(sample, mismatch, where or "the output")
        return Diagnosis(cure)

    def too_inaccurate(self, sample: Sample, mismatch: str, where: str) -> AccuracyError:
        advice = (
            "pin that part with fp32_modules= (--fp32-modules)"
            if any(decision.is_narrowed for decision in self.plan.assignment.decisions.values())
            else "keep that part in torch with torch_modules= (--torch-modules)"
        )
        return AccuracyError(
            f"{self.describe(sample, mismatch)} No single op is wrong; the error grows too large "
            f"at {where}. Either {advice}, or widen rtol= and atol= (--rtol, --atol). With "
            "verify=False, .error_by_module() shows the error along the model."
        )

    def _cure_for_drift(self, sample: Sample, where: str) -> list[Finding]:
        """The fewest ops to pin to float32 or, if that is the precision, to keep in torch."""
        planner, target, assignment = self.planner, self.context.target, self.plan.assignment
        accumulator = self.new_accumulator()
        refusal = Refusal(
            "the model amplifies its rounding errors beyond the tolerance",
            "If that difference is acceptable, pass a wider rtol= or atol=.",
            f"the results part at {where}",
        )

        def findings(ops: Sequence[Op]) -> list[Finding]:
            return [Finding(op, refusal, skips_other_strategies=True) for op in ops]

        def passes(ops: Sequence[Op], on: Target) -> bool:
            if (steps := planner.trial(assignment.amended(findings(ops)), on)) is None:
                return False
            trial = self._compiled(self.program(steps, on), assignment).clone(sample.engine)
            outcome, comparison = accumulator.run(trial, sample)
            judge = accumulator.judge
            return not comparison.mismatch or bool(
                judge and outcome and judge.accepts_but_for_padding(outcome.result, sample)
            )

        # Builds are dear, so the preview is searched wherever it shows the same trouble.
        preview = replace(target, gpu=None, device=torch.device("cpu"))
        on = target if target.gpu and passes((), preview) else preview
        to_torch = planner.can_fall_back and not planner.recipe.is_low_precision
        ops = [op for op in planner.graph.ops if assignment[op].in_engine]
        cure = drift.cheapest_cure(
            planner.graph,
            [op for op in ops if to_torch or assignment[op].is_narrowed],
            lambda some: passes(some, on),
            drift.BUILD_TRIES if on.gpu else drift.PREVIEW_TRIES,
        )
        return findings(cure)
