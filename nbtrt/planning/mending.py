"""Verifies a program, and changes the plan behind it until the two results agree."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import torch

from nbtrt.build.preflight import Target
from nbtrt.capture.snapshot import scratch_copy
from nbtrt.errors import AccuracyError, CaptureError, first_line
from nbtrt.graph import Graph, Op
from nbtrt.job import Job
from nbtrt.onnx_graph import raw_bytes
from nbtrt.planning import drift, refusals
from nbtrt.planning.planner import Planner
from nbtrt.planning.subject import Subject
from nbtrt.report import Accuracy
from nbtrt.report_text import format_shapes
from nbtrt.runtime.contract import Contract
from nbtrt.runtime.interpreter import run_graph
from nbtrt.runtime.program import EngineStep, Program
from nbtrt.storage.cache import key_of
from nbtrt.verify.checking import Checklist, Tally, unverified_notes
from nbtrt.verify.compare import Comparison, compare, named_leaves
from nbtrt.verify.diagnosis import Diagnosis, Examiner
from nbtrt.verify.reference import Outcome, Sample, outcome_of
from nbtrt.verify.tolerance import DEFAULTS, arithmetic, tolerance_for


class Verifier:
    def __init__(
        self,
        job: Job,
        subject: Subject,
        graph: Graph,
        planner: Planner,
        contract: Contract,
        checklist: Checklist,
    ) -> None:
        self.job, self.settings, self.subject, self.graph = job, job.settings, subject, graph
        self.planner, self.contract, self.checklist = planner, contract, checklist
        dtypes = {kind.dtype for kind in graph.types.values()}
        name = arithmetic(self.settings, dtypes, job.target.gpu is not None)
        self.rounding, self.tolerance = DEFAULTS[name], tolerance_for(self.settings, name)
        self.judge = subject.judge(self.tolerance)

    def verdict(self, program: Program) -> Accuracy | None:
        """None once the plan has been changed to mend a mismatch."""
        key = self._verdict_key(program) if self.job.cache.enabled else None
        if key and (saved := self.job.cache.get(key)) is not None:
            return Accuracy.from_dict(json.loads(saved))
        accuracy = self._verify(program)
        if key and accuracy:
            self.job.cache.put(key, json.dumps(asdict(accuracy)).encode())
        return accuracy

    def _verdict_key(self, program: Program) -> str:
        import onnxruntime

        steps = [
            (str(s.target), s.args, s.kwargs)
            if isinstance(s, Op)
            else (self.job.builder.key(s.engine.blueprint), s.feeds, s.results)
            for s in program.steps
        ]
        in_torch = {name for step in program.steps if isinstance(step, Op) for name in step.inputs}
        held = in_torch | self.graph.needed_at_end | self.graph.updates.keys()
        tensors = [x for name, x in self.graph.constants.items() if name in held]
        for sample in self.checklist.ready:  # with torch's results, which stand for unseen code
            leaves = (*sample.call.tensors.values(), *named_leaves(sample.expected.result).values())
            tensors += [x for x in leaves if isinstance(x, torch.Tensor)]
        digest = hashlib.sha256()
        for tensor in tensors:
            digest.update(raw_bytes(tensor.detach().cpu().resolve_conj().resolve_neg()))
        versions = (torch.__version__, onnxruntime.__version__)
        setup = (self.job.target.executor, self.job.target.stamp(), self.settings.cuda_graphs)
        shapes = (
            self.subject.space.as_text(),
            [s.call.shapes for s in self.checklist.ready],
            self.checklist.pending,
        )
        return key_of(
            "verdict",
            steps,
            self.graph.outputs,
            digest.hexdigest(),
            self.tolerance,
            versions,
            setup,
            shapes,
        )

    def _verify(self, program: Program) -> Accuracy | None:
        tally = Tally(self.tolerance, self.judge)
        for sample in self.checklist.on(self.job.target):
            outcome, comparison = tally.run(self._callable(program.twin(sample.engine)), sample)
            excuse = None
            if comparison.mismatch:
                self._check_capture(program, sample)
                profile = self.subject.space.profile_for(sample.point)
                found = Examiner(
                    program, self.planner, sample, profile, tally, self.rounding
                ).diagnose()
                for op, stage, words in found.culprits:
                    self.planner.blame(op, stage, words)
                if found.culprits:
                    return None
                if found.excuse and outcome:
                    excuse = found.excuse
                    comparison = tally.compare(outcome.result, sample, found.expected)
                elif not (excuse := self._cure_drift(program, sample, outcome, comparison, found)):
                    return None
            tally.add(sample, comparison, excuse)
        if program.state:
            self._verify_state(program, tally)
        for engine in program.engines:
            engine.save_kernels()
        return tally.accuracy(
            self.job.target.executor, self.checklist.notes, unverified_notes(program.engines)
        )

    def _callable(self, program: Program) -> Any:
        return lambda *args, **kwargs: program(*self.contract.admit(args, kwargs))

    def _verify_state(self, program: Program, tally: Tally) -> None:
        example, converted = self.subject.example, self._callable(program.twin())
        original = scratch_copy(self.subject.source.module)
        for model in (original, converted):
            outcome_of(model, example.call)
        second = replace(
            example, label="a second call", expected=outcome_of(original, example.call)
        )
        comparison = tally.run(converted, second)[1]
        if comparison.mismatch:
            raise CaptureError(f"on a second call, with its buffers updated, {comparison.mismatch}")
        tally.add(second, comparison)

    def _check_capture(self, program: Program, sample: Sample) -> None:
        """If the graph itself, run in torch, differs from the module, no engine is at fault."""
        home = self.subject.source.home

        def in_torch(*args: Any, **kwargs: Any) -> Any:
            tensors = self.contract.admit(args, kwargs)[0]
            return program.layout.build(iter(run_graph(self.graph, tensors, sample.point, home)))

        try:
            result = outcome_of(in_torch, sample.call).result
            gap = compare(result, sample.expected.result, self.subject.exact_tolerance).mismatch
        except (RuntimeError, IndexError) as error:
            gap = first_line(error)
        if gap:
            raise CaptureError(f"its trace does not behave as it does on {sample.label}: {gap}")

    def _cure_drift(
        self,
        program: Program,
        sample: Sample,
        outcome: Outcome | None,
        comparison: Comparison,
        found: Diagnosis,
    ) -> str | None:
        """Move the fewest ops up a precision, or return a note on why none need move."""
        judge, precision = self.judge, self.settings.precision
        site = found.drifting.site if found.drifting else None
        where = f"{site.op} in {site.module or 'the top module'} at {site.line}" if site else ""
        where = where or "the output"
        if judge and outcome and judge.is_inconclusive(outcome.result, sample):
            return (
                f"On {sample.label}, an input that nbtrt derived, {comparison.mismatch}. No op is "
                "wrong, so it is put down to rounding; check real inputs of that size."
            )
        cure = self._find_cure(program, sample) if judge else None
        if cure is None:
            advice = (
                "pin that part with fp32_modules= (--fp32-modules)"
                if any(map(self.planner.runs_low, self.graph.ops))
                else "keep that part in torch with torch_modules= (--torch-modules)"
            )
            raise AccuracyError(
                f"On {sample.label} ({format_shapes(sample.call.shapes)}) in "
                f"{self.job.target.executor}, {comparison.mismatch}. No single op is wrong; the "
                f"error grows too large at {where}. Either {advice}, or widen rtol= and atol= "
                "(--rtol, --atol). With verify=False, .error_by_module() shows the error along "
                "the model."
            )
        refusal = refusals.Refusal(
            "the model amplifies its rounding errors beyond the tolerance",
            "If that difference is acceptable, pass a wider rtol= or atol=.",
            f"the results part at {where}",
        )
        for op in cure:
            if precision == "fp32":
                self.planner.keep_in_torch(op, refusal)
            else:
                self.planner.pinned[op.name] = (
                    f"in {precision} its rounding grows too large by {where}"
                )
        return None

    def _find_cure(self, program: Program, sample: Sample) -> list[Op] | None:
        """Ops to pin to float32, or if that is the precision, to keep in torch."""
        planner, target = self.planner, self.job.target
        is_low = self.settings.precision != "fp32"

        def passes(ops: Sequence[Op], on: Target) -> bool:
            steps = planner.trial(on, pinned=ops) if is_low else planner.trial(on, in_torch=ops)
            if steps is None:
                return False
            trial = Program(self.graph, steps, program.layout, on.device, program.state)
            return (
                not Tally(self.tolerance, self.judge)
                .run(self._callable(trial.twin(sample.engine)), sample)[1]
                .mismatch
            )

        # Builds are dear, so the preview is searched wherever it shows the same trouble.
        preview = replace(target, gpu=None, device=torch.device("cpu"))
        on = target if target.gpu and passes((), preview) else preview
        in_engines = [op for s in program.steps if isinstance(s, EngineStep) for op in s.ops]
        return drift.cheapest_cure(
            [op for op in in_engines if planner.runs_low(op) or not is_low],
            lambda ops: passes(ops, on),
            drift.BUILD_TRIES if on.gpu else drift.PREVIEW_TRIES,
        )
