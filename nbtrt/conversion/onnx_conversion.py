"""Converts an ONNX file, with the file itself in ONNX Runtime as the reference."""

from __future__ import annotations

import fnmatch
import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from nbtrt.backend.fallback import RANDOM
from nbtrt.conversion import branches
from nbtrt.conversion.context import Context
from nbtrt.conversion.diagnosis import Diagnosis
from nbtrt.conversion.prepared import PreparedModel
from nbtrt.conversion.program_conversion import ProgramConversion
from nbtrt.conversion.reference_model import ReferenceModel
from nbtrt.conversion.work import growth
from nbtrt.core.calls import Call
from nbtrt.core.errors import AccuracyError, ExecutionError, OptionError, UnsupportedError
from nbtrt.core.notices import NOTHING_CONVERTED
from nbtrt.core.progress import Progress
from nbtrt.core.report import Report
from nbtrt.core.report_rows import OpRow, SegmentRow
from nbtrt.core.structure import flatten
from nbtrt.frontends import rows
from nbtrt.frontends.control_flow import BODY_IN_ENGINES, REFUSED_WHOLE, on_the_host
from nbtrt.frontends.onnx import origins
from nbtrt.frontends.onnx.expansions import is_dynamic_quantisation, reason_to_expand
from nbtrt.frontends.onnx.file import OnnxFile
from nbtrt.frontends.onnx.opening import has_blocks
from nbtrt.frontends.onnx.planner import GIVE_VALUES, FilePlanner, is_expanded
from nbtrt.frontends.onnx.probing import Probe
from nbtrt.frontends.onnx.shape_inputs import at_corner, ranges_of, total_lengths
from nbtrt.frontends.onnx.splitting import node_of
from nbtrt.frontends.onnx.standardising import branches_in, standardised
from nbtrt.frontends.onnx.work import work_by_shapes, work_inside
from nbtrt.frontends.refusals import TOO_SMALL
from nbtrt.frontends.stages import Stage
from nbtrt.ir.assignment import Assignment, Decision, Refusal, TranslationStrategy
from nbtrt.ir.blocks import blocks_in
from nbtrt.ir.engine_spec import Corners, Segment
from nbtrt.ir.flops import Work
from nbtrt.ir.graph import Op
from nbtrt.precision.tolerance import rounding_of
from nbtrt.runtime.compiled import CompiledModel
from nbtrt.runtime.input_guard import InputGuard
from nbtrt.runtime.steps import EngineStep, Step
from nbtrt.sandbox.isolation import Outcome
from nbtrt.shapes.ranges import corner
from nbtrt.shapes.space import ShapeSpace
from nbtrt.verify.checking import AccuracyAccumulator, VerificationInputs
from nbtrt.verify.reference import Sample, run_original

_NOT_COMPUTING_NODES = ("Constant", "Identity", "Shape")
_BLOCKED_NODE_CURE = (
    "Replace the node, or convert the torch model, whose ops nbtrt can often rewrite."
)
_RANDOM = Refusal(
    "it draws random numbers, and the result can be checked only if torch draws them",
    "With verify=False it stays in the engine.",
)
_FLOAT64 = Refusal(
    "it works in float64, which TensorRT would narrow unseen",
    "If float32 is enough, pass narrow_float64=True (--narrow-float64).",
)


class FileConversion(ProgramConversion):
    """Converts the graph of an ONNX file.

    If TensorRT refuses nodes that cannot run in ONNX Runtime either, or fallback is off, it raises.
    With `report_only` it gives a program with no steps instead. `opened` has the places of the If
    and Loop nodes that the host steps through; running it raises MustOpen if more need to be.
    """

    planner: FilePlanner

    def __init__(
        self,
        context: Context,
        source: ReferenceModel,
        space: ShapeSpace,
        report_only: bool,
        opened: frozenset[str],
    ) -> None:
        settings = context.settings
        if settings.torch_ops or settings.torch_modules:
            raise OptionError(
                "An ONNX file has no torch to fall back on. Leave out torch_ops and torch_modules."
            )
        self.context, self._report_only, self._opened = context, report_only, opened
        self._file: OnnxFile = source.model
        self._notices: list[str] = []
        self.device = source.device
        self.guard = InputGuard.of(source.example, space, self.device, context.target.device)
        with context.stage("translate"):
            self._prepared = self._prepare(source, space)
            self.inputs = self._prepared.inputs_to_check(None) if self._prepared else None
            self._check_at_ends_of(values := ranges_of(self._file, settings.input_values))
            self._working = self._standardised(source)
            if self._working is not self._file:
                values = total_lengths(self._file, source.example, space) | values
            self.memory = context.memory_for(self._file, sorted(opened))
            feeds = functools.partial(
                _feeds, self._working, self._prepared, self.inputs, self._notices, context.progress
            )
            self.planner = FilePlanner(
                context,
                self._working,
                source.example,
                space,
                values,
                feeds,
                self.memory.passes,
                settings.fallback and self._prepared is not None,
            )
        if self.inputs:
            self.inputs.notes.insert(0, f"The reference is {self._file.name} in ONNX Runtime.")
        graph = self.planner.graph
        if self.inputs and branches_in(self._working):
            branches.turn_a_flag(self.inputs)
        self._unreached = branches.reach_branches(graph, self.inputs) if self.inputs else set()
        self._pins = branches.pins(graph, self._unreached)
        self.layout = flatten(0 if len(graph.outputs) == 1 else (0,) * len(graph.outputs))[1]
        dtypes = {kind.dtype for kind in graph.types.values()}
        self.rounding = rounding_of(settings.precision, dtypes, context.uses_tf32)

    def _prepare(self, source: ReferenceModel, space: ShapeSpace) -> PreparedModel | None:
        """Run the example. Return None if ONNX Runtime cannot load the file, as with plugin ops."""
        try:
            self._file.session  # noqa: B018
        except ExecutionError as error:
            source.start_in(space, self.context.settings.resize_example)
            self._notices.append(f"There is no reference to check against. {error}")
            return None
        return PreparedModel.of(source, self.context.settings, space)

    def _standardised(self, source: ReferenceModel) -> OnnxFile:
        if self._prepared is None:
            return self._file
        return standardised(self._file, source.example, self._opened)

    def _check_at_ends_of(self, ranges: dict[str, Corners]) -> None:
        if not (ranges and self._prepared and self.inputs):
            return
        example = self._prepared.example
        for label, which in (("the least input_values", 0), ("the greatest input_values", 2)):
            call = at_corner(self._file, example.call, ranges, which)
            self.inputs.ready.append(
                Sample(label, call, example.point, run_original(self._file, call))
            )

    def first_assignment(self) -> Assignment:
        graph, settings = self.planner.graph, self.context.settings
        wide = {name for name, kind in graph.types.items() if kind.dtype is torch.float64}
        at_the_ends = wide & {*graph.inputs, *graph.needed_at_end}
        if wide and not at_the_ends:
            self._notices.append(
                "The graph has float64 inside. TensorRT narrows it to float32; the CPU preview "
                "does not."
            )

        ends = blocks_in(graph.ops)
        firsts = {graph.ops[at]: graph.ops[b.start] for b in ends for at in b if at is not None}

        def decision(op: Op) -> Decision:
            if op in firsts:
                return Decision().in_torch(on_the_host(firsts[op], self._why_opened(op)))
            if at_the_ends.intersection((*op.inputs, *op.results)):
                return Decision().in_torch(_FLOAT64)
            if node_of(op).op_type in RANDOM and settings.verify and settings.fallback:
                return Decision().in_torch(_RANDOM)
            expansion = (TranslationStrategy.DECOMPOSED,) * bool(reason_to_expand(node_of(op)))
            # Tried as it is, it would get the node that makes its uint8 codes refused instead.
            usual = () if is_dynamic_quantisation(node_of(op)) else (TranslationStrategy.USUAL,)
            return Decision((*usual, *expansion), pin=self._pin_reason(op))

        decisions = {op: decision(op) for op in graph.ops}
        return Assignment(settings.precision, opened=self._opened).changed(decisions)

    def _why_opened(self, marker: Op) -> str:
        if self.planner.recipe.is_low_precision and marker.origin and marker.origin.op == "If":
            return "its branches are given their precision apart"
        return REFUSED_WHOLE

    def _pin_reason(self, op: Op) -> str:
        settings = self.context.settings
        if not (op.origin and self.planner.recipe.is_low_precision):
            return ""
        if op in self._pins:
            return self._pins[op]
        if op.origin.op in settings.fp32_ops:
            return "pinned by fp32_ops"
        named = (
            fnmatch.fnmatchcase(op.origin.module, f"{start}*") for start in settings.fp32_modules
        )
        return "pinned by fp32_modules" if any(named) else ""

    def inputs_for(self, compiled: CompiledModel) -> VerificationInputs | None:
        return self.inputs if self.plan.steps else None

    def check_further(self, compiled: CompiledModel, accumulator: AccuracyAccumulator) -> None:
        if self._unreached:
            branches.check_unreached(self, self._unreached, accumulator)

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
            is_last = not (assignment[found.op].is_narrowed or self.context.settings.fallback)
            if (at := found.op.origin) and (is_last or not assignment[found.op].in_engine):
                raise self.too_inaccurate(sample, mismatch, f"{at.op} at {at.line}")
        return diagnosis

    def too_inaccurate(self, sample: Sample, mismatch: str, where: str) -> AccuracyError:
        return AccuracyError(
            f"{self.describe(sample, mismatch)} The error grows too large at {where}. Use a higher "
            "precision, or widen rtol= and atol= (--rtol, --atol)."
        )

    def report(self, compiled: CompiledModel) -> Report:
        work, name = self._work(), self._file.name
        op_rows = self._rows(work)
        outside = [row for row in op_rows if not row.in_engine]
        if outside and not self.plan.steps:
            count, why = sum(row.count for row in outside), "ONNX Runtime cannot load the file"
            why = why if self._prepared is None else "fallback is off"
            summary = f"{count} node(s) of {name} cannot run in TensorRT, and {why}"
            if not self._report_only:
                raise UnsupportedError("\n".join([f"{summary}:", *(r.in_full() for r in outside)]))
            self._notices.append(f"{summary}.")
        elif self._prepared is None and not (self._report_only or self.context.target.gpu):
            self._check_that_it_runs(compiled)
        elif outside and not compiled.engines:
            self._notices.append(NOTHING_CONVERTED)
        pairs = zip(self.planner.stages, self.plan.steps, strict=False)
        segments = tuple(_segment_row(stage, step, work) for stage, step in pairs)
        return Report(
            name,
            op_rows,
            segments,
            notices=(*self._notices, *self.planner.notices),
            ranking=self.ranking(),
            metadata={each.key: each.value for each in self._file.graph.proto.metadata_props},
        )

    def _check_that_it_runs(self, compiled: CompiledModel) -> None:
        try:
            for engine in compiled.engines if self.context.settings.verify else ():
                engine.start()
        except ExecutionError as error:
            raise UnsupportedError(
                f"TensorRT builds {self._file.name}, but with no GPU it could not be run. {error} "
                "Convert it on a GPU; or pass verify=False (--no-verify), and save it for one."
            ) from None

    def _work(self) -> dict[Op, Work]:
        ops, space = self.planner.graph.ops, self.guard.space
        found = work_by_shapes(self._working, ops, space)
        if self._prepared:
            call = self._prepared.example.call
            factor = growth(call.shapes, space.shapes_at(corner(space.profiles[0], "opt")))
            inside = work_inside(self._working, ops, call)
            found |= {op: work.times(factor) for op, work in inside.items()}
            passes = branches.passes_of(self.planner.graph, self._prepared.example, {}, self.device)
            found = {op: work.times(passes.get(op, 1)) for op, work in found.items()}
        return found

    def _rows(self, work: dict[Op, Work]) -> tuple[OpRow, ...]:
        graph, assignment = self.planner.graph, self.plan.assignment
        reasons = {
            op: reason_to_expand(node_of(op))
            if is_expanded(assignment, op)
            else origins.reason_of(node_of(op)) or self.planner.rewriter.reasons.get(op.name, "")
            for op in graph.ops
        }
        marked = assignment.changed(
            {op: replace(assignment[op], rewrite=reasons[op]) for op in reasons}
        )
        cures = (_RANDOM.cure, _FLOAT64.cure, GIVE_VALUES, TOO_SMALL.cure, BODY_IN_ENGINES)
        return tuple(
            row
            if row.in_engine
            else replace(
                row,
                status="onnxruntime",
                cure=row.cure if row.cure in cures else _BLOCKED_NODE_CURE,
            )
            for row in rows.op_rows(graph, marked, work)
            if row.op not in _NOT_COMPUTING_NODES
            or not (row.in_engine or row.reason == TOO_SMALL.reason)
        )


def _segment_row(stage: Stage, step: Step, work: dict[Op, Work]) -> SegmentRow:
    engine = step.engine if isinstance(step, EngineStep) else None
    origins = [
        op.origin for op in stage.ops if op.origin and op.origin.op not in _NOT_COMPUTING_NODES
    ]
    ends = [" in ".join(filter(None, (origin.op, origin.module))) for origin in origins] or ["-"]
    return SegmentRow(
        "tensorrt" if engine else "onnxruntime",
        len(origins),
        sum(work[op].flops for op in stage.ops),
        ends[0],
        ends[-1],
        stage.inputs,
        stage.results,
        len(engine.running_plan) if engine else 0,
        engine.activation_bytes if engine else None,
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
            f"To choose which nodes can bear low precision, nbtrt must run the file. {notices[0]} "
            'Use precision="fp32".'
        )
    names = [port.name for port in segment.spec.inputs]
    # Its first result shows whether a call reaches it, and in how many passes.
    made = segment.results[:1] if has_blocks(file.graph) else ()
    probe = Probe(file, [*names, *made])

    def feeds(call: Call) -> Iterator[dict[str, np.ndarray]]:
        found = probe.read(call)
        for number in range(len(found.get(made[0], ())) if made else 1):
            yield {name: found[name][min(number, len(found[name]) - 1)] for name in names}

    calls = prepared.calls_to_measure(inputs, None, label, progress)
    return (feed for call, _ in calls for feed in feeds(call))
