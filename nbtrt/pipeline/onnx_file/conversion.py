"""Converts an ONNX file, with the file itself in ONNX Runtime as the reference."""

from __future__ import annotations

import fnmatch
import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from nbtrt.backend.build_context import BuildContext
from nbtrt.capture.sandbox import Outcome
from nbtrt.core.errors import (
    AccuracyError,
    ExecutionError,
    OptionError,
    UnsupportedError,
)
from nbtrt.core.progress import Progress
from nbtrt.core.report import Report, unfused_attention_notice
from nbtrt.core.report_rows import OpRow, SegmentRow
from nbtrt.core.structure import flatten
from nbtrt.ir import flops
from nbtrt.ir.assignment import Assignment, Decision, Refusal
from nbtrt.ir.graph import Op
from nbtrt.partition import rows
from nbtrt.pipeline.accuracy_fallback import ProgramConversion
from nbtrt.pipeline.diagnosis import Diagnosis
from nbtrt.pipeline.onnx_file import measuring
from nbtrt.pipeline.onnx_file.file import OnnxFile
from nbtrt.pipeline.onnx_file.planner import FilePlanner
from nbtrt.pipeline.prepared import PreparedModel
from nbtrt.pipeline.sharing import memory_for
from nbtrt.pipeline.source import ModelSource
from nbtrt.runtime.compiled import CompiledModel
from nbtrt.runtime.input_guard import InputGuard
from nbtrt.shapes.space import ShapeSpace
from nbtrt.translate.assembly import Segment
from nbtrt.verify.checking import AccuracyAccumulator, VerificationInputs
from nbtrt.verify.reference import Sample
from nbtrt.verify.tolerance import rounding_of

_NOT_COMPUTING = ("Constant", "Identity", "Shape")
_CURE = "Replace the node, or convert the torch model, whose ops can stay in torch."
_FLOAT64 = Refusal("it works in float64, which TensorRT would narrow unseen")


class FileConversion(ProgramConversion):
    """If any node is blocked it raises, or with `report_only` gives a result with no engine."""

    planner: FilePlanner

    def __init__(
        self, context: BuildContext, source: ModelSource, space: ShapeSpace, report_only: bool
    ) -> None:
        settings = context.settings
        if settings.torch_ops or settings.torch_modules:
            raise OptionError(
                "An ONNX file has no torch to fall back on. Leave out torch_ops and torch_modules."
            )
        self.context, self._report_only = context, report_only
        self._file: OnnxFile = source.model
        self._notices: list[str] = []
        self.memory = memory_for(self._file)
        self.guard = InputGuard.of(source.example, space, [context.target.device])
        with context.stage("translate"):
            self._prepared = self._prepare(source, space)
            self.inputs = self._prepared.inputs_to_check(None) if self._prepared else None
            feeds = functools.partial(
                _feeds, self._file, self._prepared, self.inputs, self._notices, context.progress
            )
            self.planner = FilePlanner(
                context, self._file, source.example, space, feeds, self.memory.passes
            )
        if self.inputs:
            self.inputs.notes.insert(0, f"The reference is {self._file.name} in ONNX Runtime.")
        graph = self.planner.graph
        self.layout = flatten(0 if len(graph.outputs) == 1 else (0,) * len(graph.outputs))[1]
        dtypes = {kind.dtype for kind in graph.types.values()}
        self.rounding = rounding_of(settings.precision, dtypes, context.uses_tf32)

    def _prepare(self, source: ModelSource, space: ShapeSpace) -> PreparedModel | None:
        """None if ONNX Runtime cannot load the file, as when it has plugin ops."""
        try:
            self._file.session  # noqa: B018
        except ExecutionError as error:
            source.start_in(space, self.context.settings.resize_example)
            self._notices.append(f"There is no reference to check against. {error}")
            return None
        return PreparedModel.of(source, self.context.settings, space)

    def first_assignment(self) -> Assignment:
        graph = self.planner.graph
        wide = {name for name, kind in graph.types.items() if kind.dtype is torch.float64}
        at_the_ends = wide & {*graph.inputs, *graph.needed_at_end}
        if wide and not at_the_ends:
            self._notices.append(
                "The graph has float64 inside. TensorRT narrows it to float32; the CPU preview "
                "does not."
            )
        decisions = {
            op: Decision().in_torch(_FLOAT64)
            if at_the_ends.intersection((*op.inputs, *op.results))
            else Decision(pin=self._pin_reason(op), rewrite=self.planner.rewrites.get(op.name, ""))
            for op in graph.ops
        }
        return Assignment(self.context.settings.precision).changed(decisions)

    def _pin_reason(self, op: Op) -> str:
        settings = self.context.settings
        if not (op.origin and self.planner.recipe.is_low_precision):
            return ""
        if op.origin.op in settings.fp32_ops:
            return "pinned by fp32_ops"
        named = (
            fnmatch.fnmatchcase(op.origin.module, f"{start}*") for start in settings.fp32_modules
        )
        return "pinned by fp32_modules" if any(named) else ""

    def inputs_for(self, compiled: CompiledModel) -> VerificationInputs | None:
        return self.inputs if self.plan.steps else None

    def new_accumulator(self) -> AccuracyAccumulator:
        assert self._prepared is not None
        return self._prepared.accumulator(self.rounding, self.inputs)

    def diagnose(
        self, compiled: CompiledModel, sample: Sample, outcome: Outcome | None, mismatch: str
    ) -> Diagnosis:
        graph, mismatch = self.planner.graph, mismatch.replace("torch's", "the file's")
        if any(name not in graph.types for op in graph.ops for name in op.inputs):
            raise self.too_inaccurate(sample, mismatch, "a node that cannot be run by itself")
        diagnosis, assignment = (
            super().diagnose(compiled, sample, outcome, mismatch),
            self.plan.assignment,
        )
        for found in diagnosis.findings:
            if (
                found.op.origin and not assignment[found.op].is_narrowed
            ):  # float32 is the last resort
                raise self.too_inaccurate(
                    sample, mismatch, f"{found.op.origin.op} at {found.op.origin.line}"
                )
        return diagnosis

    def too_inaccurate(self, sample: Sample, mismatch: str, where: str) -> AccuracyError:
        return AccuracyError(
            f"{self.describe(sample, mismatch)} The error grows too large at {where}. Use a higher "
            "precision, or widen rtol= and atol= (--rtol, --atol)."
        )

    def report(self, compiled: CompiledModel) -> Report:
        op_rows, name = self._rows(), self._file.name
        if blockers := [row for row in op_rows if row.status == "torch"]:
            summary = (
                f"{sum(row.count for row in blockers)} node(s) of {name} cannot run in TensorRT"
            )
            if not self._report_only:
                raise UnsupportedError("\n".join([f"{summary}:", *(r.in_full() for r in blockers)]))
            self._notices.append(
                f"{summary}. They are listed as torch, but a file has no torch to fall back on."
            )
        if layers := self.plan.unfused_attention:
            self._notices.append(unfused_attention_notice(layers, self.planner.recipe.is_narrow))
        segments = tuple(
            SegmentRow(
                "tensorrt",
                sum(row.count for row in op_rows),
                sum(row.flops for row in op_rows),
                name,
                name,
                tuple(port.name for port in engine.spec.inputs),
                tuple(port.name for port in engine.spec.outputs),
                len(engine.plan),
                engine.activation_bytes,
            )
            for engine in compiled.body.engines
        )
        return Report(name, op_rows, segments, notices=tuple(self._notices), ranking=self.ranking())

    def _rows(self) -> tuple[OpRow, ...]:
        graph, shapes = self.planner.graph, measuring.known_shapes(self._file, self.guard.space)
        work = {
            op: flops.flops(
                str(op.target),
                *(
                    [shapes[n] for n in side if n in shapes]
                    for side in (op.target.node.input, op.results)
                ),
            )
            for op in graph.ops
        }
        return tuple(
            replace(row, cure=_CURE) if row.status == "torch" else row
            for row in rows.op_rows(graph, self.plan.assignment, work)
            if row.status == "torch" or row.op not in _NOT_COMPUTING
        )


def _feeds(
    file: OnnxFile,
    prepared: PreparedModel | None,
    inputs: VerificationInputs | None,
    notices: list[str],
    progress: Progress,
    segment: Segment,
    label: str,
) -> Iterator[dict[str, np.ndarray]]:
    if prepared is None or inputs is None:
        raise UnsupportedError(
            f'Low precision is judged by running the file. {notices[0]} Use precision="fp32".'
        )
    return (file.feed(call) for call, _ in prepared.calls_to_measure(inputs, None, label, progress))
