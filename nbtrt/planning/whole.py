"""Converts a module that one graph can stand for."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from nbtrt.capture.attention import restate_attention
from nbtrt.errors import UnsupportedError
from nbtrt.graph import Graph, Op
from nbtrt.job import Job
from nbtrt.planning import calibration, refusals, rows
from nbtrt.planning.boundaries import port_labels, with_data_ranges
from nbtrt.planning.mending import Verifier
from nbtrt.planning.planner import Planner
from nbtrt.planning.subject import Subject
from nbtrt.report import Accuracy, OpRow, Report
from nbtrt.report_text import site_text, unfused_attention_notice
from nbtrt.rewrites import registry
from nbtrt.runtime.converted import Converted
from nbtrt.runtime.program import Program
from nbtrt.shapes.ranges import corner
from nbtrt.translate.assembly import Segment
from nbtrt.verify.checking import Checklist
from nbtrt.verify.converters import wrong_converters


class WholeConversion:
    def __init__(self, job: Job, subject: Subject) -> None:
        self.job, self.settings = job, job.settings
        with job.stage("capture"):
            self.subject, self.graph, self.layout, findings = subject.traced()
        if not findings.unstable:
            with job.stage("translate"):
                self.graph = restate_attention(
                    self.graph, self.subject.space.profiles, self._is_chosen
                )
        subject, graph = self.subject, self.graph
        self.notices = list(subject.notices)
        self.profiles = with_data_ranges(graph, subject.space.profiles)
        self.labels = port_labels(graph, self.layout, *subject.source.port_names)
        self.contract = subject.contract(job.target.device)
        self.checklist = subject.checklist(graph, findings.witnesses)
        activations = functools.partial(_activations, subject, graph, self.checklist)
        self.planner = Planner(job, graph, self.profiles, self.labels, activations)
        self.verifier = Verifier(job, subject, graph, self.planner, self.contract, self.checklist)
        with job.stage("translate"):
            self._set_aside(findings.unstable)
            self.planner.translate()

    def _is_chosen(self, op: Op) -> bool:
        """Whether the user has said how the op is to run."""
        has_converter = registry.converter_for(op.target) or registry.is_disabled(op.target)
        return bool(has_converter or (op.site and self.subject.kept(op.site)))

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
                accuracy = self.verifier.verdict(program)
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
        if unfused := sum(census.unfused_attention for census in self.planner.censuses):
            self.notices.append(unfused_attention_notice(unfused, self.settings.precision))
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


def _activations(subject: Subject, graph: Graph, checklist: Checklist, segment: Segment) -> Any:
    batches = list(subject.calibration)
    if subject.settings.precision != "int8":  # sums and positions grow with the sizes
        batches += checklist.small_calls(graph)
    return calibration.segment_inputs(graph, segment, batches, subject.source.home)


def _pin_reason(op: Op, graph: Graph, subject: Subject) -> str | None:
    if op.site and subject.pinned(op.site):
        return "pinned by " + ("fp32_ops" if subject.pinned.has_op(op.site.op) else "fp32_modules")
    reads_floats = any(graph.types[name].dtype is torch.float32 for name in op.inputs)
    if reads_floats and any(graph.types[name].dtype is torch.int64 for name in op.results):
        return "it yields indices, which rounding would change"
    return None
