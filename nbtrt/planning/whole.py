"""Converts a module that one graph can stand for."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import torch

from nbtrt.capture.snapshot import scratch_copy
from nbtrt.errors import AccuracyError, CaptureError, UnsupportedError, first_line
from nbtrt.graph import Graph, Op, Value
from nbtrt.job import Job
from nbtrt.onnx_graph import raw_bytes
from nbtrt.planning import calibration, refusals, rows
from nbtrt.planning.planner import Planner
from nbtrt.planning.subject import Subject
from nbtrt.report import Accuracy, OpRow, Report
from nbtrt.report_text import format_shapes, site_text
from nbtrt.runtime.contract import Contract
from nbtrt.runtime.converted import Converted
from nbtrt.runtime.interpreter import run_graph
from nbtrt.runtime.program import Program
from nbtrt.shapes.ranges import Profile, Range, bounds_over, corner
from nbtrt.storage.cache import key_of
from nbtrt.structure import Layout
from nbtrt.verify.checking import Checklist, Tally, unverified_notes
from nbtrt.verify.compare import compare, named_leaves
from nbtrt.verify.converters import wrong_converters
from nbtrt.verify.diagnosis import Diagnosis, Examiner
from nbtrt.verify.reference import Sample, outcome_of
from nbtrt.verify.tolerance import DEFAULTS, arithmetic, tolerance_for

# Ops whose result has no more rows than their largest input has elements.
_SELECTING = ("nonzero", "index", "masked_select", "unique", "nms", "argwhere", "where")
_DRIFT_ROUNDS = 4


class WholeConversion:
    def __init__(self, job: Job, subject: Subject) -> None:
        self.job, self.settings = job, job.settings
        with job.stage("capture"):
            self.subject, self.graph, self.layout, findings = subject.traced()
        subject, graph = self.subject, self.graph
        self.notices = list(subject.notices)
        self.profiles = _with_data_ranges(graph, subject.space.profiles)
        self.labels = _labels(graph, self.layout, subject.source.port_names)
        self.contract = Contract.of(
            subject.example.call, subject.space, [subject.source.home, job.target.device]
        )
        dtypes = {kind.dtype for kind in graph.types.values()}
        name = arithmetic(self.settings, dtypes, job.target.gpu is not None)
        self.rounding, self.tolerance = DEFAULTS[name], tolerance_for(self.settings, name)
        self.checklist = subject.checklist(graph, findings.witnesses)
        self.planner = Planner(
            job, graph, self.profiles, self.labels, _Activations(subject, graph, self.checklist)
        )
        self._drifts = 0
        with job.stage("translate"):
            self._set_aside(findings.unstable)
            self.planner.translate()

    def _set_aside(self, unstable: dict[Op, str]) -> None:
        graph, planner, subject = self.graph, self.planner, self.subject
        for op in graph.ops:
            if refusal := refusals.before_translation(op, graph, self.profiles[0], subject.kept):
                planner.keep_in_torch(op, refusal)
            elif self.settings.precision != "fp32" and (why := _pin_reason(op, graph, subject)):
                planner.pinned[op.name] = why
        for op in graph.downstream(unstable):
            reason = "its shape follows another rule at some sizes in the range"
            cure = "Name the axes, as in squeeze(-1), or narrow the range."
            planner.keep_in_torch(
                op, refusals.Refusal(reason, cure, unstable.get(op, "so does its input's"))
            )
        tolerance = subject.exact_tolerance
        for op, words in wrong_converters(
            graph, self.checklist, subject.source.home, tolerance
        ).items():
            planner.reject_converter(op, words)

    def run(self) -> Converted:
        accuracy = None
        while accuracy is None:
            with self.job.stage("build"):
                program = Program(
                    self.graph, self.planner.plan(), self.layout, self.job.target.device
                )
            if not self.settings.verify:
                accuracy = Accuracy(notes=("Verification was switched off.",))
                break
            with self.job.stage("verify"):
                accuracy = self._cached_verdict(program)
        point = corner(self.profiles[0], "opt")
        work = rows.op_flops(self.graph, point)
        op_rows = rows.op_rows(self.graph, self.planner, work)
        self._refuse_blockers(op_rows)
        for op in self.graph.ops:
            if problem := self.planner.converter_problem(op):
                self.notices.append(
                    f"For {op.target.overloadpacket}, {problem.reason}, so it was not used: "
                    f"{problem.detail}"
                )
        segments = rows.segment_rows(self.graph, program.steps, work, self.labels)
        report = Report(
            self.subject.source.name, op_rows, segments, accuracy, notices=tuple(self.notices)
        )
        return Converted(self.contract, program, report, self.job.target, self.settings)

    def _refuse_blockers(self, op_rows: Sequence[OpRow]) -> None:
        blocking = {r.reason for r in self.planner.refusals.values() if r.is_blocker}
        blockers = [row for row in op_rows if row.status == "torch" and row.reason in blocking]
        if blockers and not self.settings.fallback:
            raise UnsupportedError(
                f"{sum(row.count for row in blockers)} op(s) cannot run in TensorRT, and fallback "
                "is off:\n" + "\n".join(map(site_text, blockers)) + "\nLeave out fallback=False "
                "(--no-fallback) to run them in torch."
            )

    def _cached_verdict(self, program: Program) -> Accuracy | None:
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
        """The verdict; or None once the plan has been changed to mend a mismatch."""
        tally = Tally(self.tolerance)
        for sample in self.checklist:
            outcome, comparison = tally.run(self._callable(program.twin()), sample)
            excuse = None
            if comparison.mismatch:
                self._check_capture(sample)
                profile = self.subject.space.profile_for(sample.point)
                found = Examiner(
                    program, self.planner, sample, profile, self.tolerance, self.rounding
                ).diagnose()
                if not (found.excuse and outcome):
                    self._mend(found, sample, comparison.mismatch)
                    return None
                excuse, comparison = (
                    found.excuse,
                    compare(outcome.result, found.expected, self.tolerance),
                )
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
        outcome_of(original, example.call), outcome_of(converted, example.call)
        second = replace(
            example, label="a second call", expected=outcome_of(original, example.call)
        )
        comparison = tally.run(converted, second)[1]
        if comparison.mismatch:
            raise CaptureError(f"on a second call, with its buffers updated, {comparison.mismatch}")
        tally.add(second, comparison)

    def _check_capture(self, sample: Sample) -> None:
        """If the graph itself, run in torch, differs from the module, no engine is at fault."""
        home = self.subject.source.home

        def in_torch(*args: Any, **kwargs: Any) -> Any:
            tensors = self.contract.admit(args, kwargs)[0]
            return self.layout.build(iter(run_graph(self.graph, tensors, sample.point, home)))

        try:
            result = outcome_of(in_torch, sample.call).result
            gap = compare(result, sample.expected.result, self.subject.exact_tolerance).mismatch
        except (RuntimeError, IndexError) as error:
            gap = first_line(error)
        if gap:
            raise CaptureError(f"its trace does not behave as it does on {sample.label}: {gap}")

    def _mend(self, found: Diagnosis, sample: Sample, mismatch: str) -> None:
        planner = self.planner
        for op, stage, words in found.culprits:
            planner.blame(op, stage, words)
        if found.culprits:
            return
        self._drifts += 1
        start = found.drifting
        # Mending the ops before it moves the drift further on, so the last round takes them all.
        is_last = self._drifts == _DRIFT_ROUNDS and self.settings.precision == "fp32"
        suspects = self.graph.ops if is_last else self.graph.upstream([start] if start else [])
        before = [op for op in suspects if op in planner.fragments]
        where = f"{start.site.op} at {start.site.line}" if start and start.site else "the output"
        may_mend = self.tolerance is self.rounding and self._drifts <= _DRIFT_ROUNDS
        low = [op for op in before if planner.runs_low(op) and op.name not in planner.pinned]
        if may_mend and low and self.settings.precision != "int8":
            why = f"in {self.settings.precision}, rounding adds up to too much by {where}"
            planner.pinned |= dict.fromkeys((op.name for op in low), why)
        elif may_mend and before and self.settings.precision == "fp32":
            refusal = refusals.Refusal(
                "the model amplifies its rounding errors beyond the tolerance",
                "If that difference is acceptable, pass a wider rtol= or atol=.",
                f"the results part at {where}",
            )
            for op in before:
                planner.keep_in_torch(op, refusal)
        else:
            cures = (
                "pin that part with fp32_modules= (--fp32-modules)"
                if low
                else "keep that part in torch with torch_modules= (--torch-modules)"
            )
            raise AccuracyError(
                f"On {sample.label} ({format_shapes(sample.call.shapes)}) in "
                f"{self.job.target.executor}, {mismatch}. No single op is wrong; the error grows "
                f"too large at {where}. Either {cures}, or widen rtol= and atol= (--rtol, --atol)."
            )


class _Activations:
    """Not a method of the conversion: the planner holds it, and a cycle would hold the engines."""

    def __init__(self, subject: Subject, graph: Graph, checklist: Checklist) -> None:
        self._subject, self._graph, self._checklist = subject, graph, checklist

    def __call__(self, segment: Any) -> Any:
        subject = self._subject
        batches = list(subject.calibration)
        if subject.settings.precision != "int8":  # sums and positions grow with the sizes
            batches += [(sample.call, sample.point) for sample in self._checklist]
        return calibration.segment_inputs(self._graph, segment, batches, subject.source.home)


def _pin_reason(op: Op, graph: Graph, subject: Subject) -> str | None:
    if op.site and subject.pinned(op.site):
        return "pinned by " + ("fp32_ops" if subject.pinned.has_op(op.site.op) else "fp32_modules")
    reads_floats = any(graph.types[name].dtype is torch.float32 for name in op.inputs)
    if reads_floats and any(graph.types[name].dtype is torch.int64 for name in op.results):
        return "it yields indices, which rounding would change"
    return None


def _with_data_ranges(graph: Graph, profiles: Sequence[Profile]) -> list[dict[str, Range]]:
    """The profiles, plus a range for each size that depends on data and has a bound."""
    full = [{**profile, **graph.data_ranges} for profile in profiles]
    for op in graph.ops:
        is_selecting = op.site is not None and any(word in op.site.op for word in _SELECTING)
        new = [name for name, _, axis in op.binds if axis is not None and name not in full[0]]
        shapes = [graph.types[name].shape for name in op.inputs]
        if is_selecting and new and graph.symbols_of(op) - set(new) <= full[0].keys():
            if op.site and op.site.op == "aten.index":  # the rows that a mask picks
                shapes = shapes[1:]
            for profile in full:
                most = max(
                    math.prod(bounds_over(n, [profile])[1] for n in shape) for shape in shapes
                )
                profile.update(dict.fromkeys(new, Range(0, (most + 1) // 2, most)))
    return full


def _labels(
    graph: Graph, layout: Layout, wanted: tuple[Sequence[str], Sequence[str]]
) -> dict[str, str]:
    """Names for the model's own inputs and outputs, as the ONNX files show them."""
    labels = dict(zip(graph.inputs, graph.inputs, strict=True)) | dict(
        zip(graph.inputs, wanted[0], strict=False)
    )
    leaves = named_leaves(layout.build(iter(graph.outputs)))
    values = {path: leaf.name for path, leaf in leaves.items() if isinstance(leaf, Value)}
    for index, (path, name) in enumerate(values.items()):
        label = wanted[1][index] if index < len(wanted[1]) else path
        labels.setdefault(name, f"output.{label}" if label in labels.values() else label)
    return labels
