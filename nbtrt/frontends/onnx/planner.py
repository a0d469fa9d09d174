"""Makes engines of an ONNX file. Nodes that TensorRT refuses run in ONNX Runtime between them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import torch
from onnx import TensorProto

from nbtrt.backend.build_context import BuildContext
from nbtrt.backend.builder import BuildFailure
from nbtrt.backend.engine import Engine
from nbtrt.backend.fallback import OnnxKernel
from nbtrt.core.calls import Call
from nbtrt.core.devices import CPU
from nbtrt.core.errors import UnsupportedError
from nbtrt.frontends.onnx import opening, origins
from nbtrt.frontends.onnx.blockers import BlockerSearch
from nbtrt.frontends.onnx.cutting import Cutter
from nbtrt.frontends.onnx.file import OnnxFile
from nbtrt.frontends.onnx.nodes import graph_of_file
from nbtrt.frontends.onnx.rewriting import Rewriter
from nbtrt.frontends.onnx.splitting import Flow, node_of
from nbtrt.frontends.onnx.value_types import element_types
from nbtrt.frontends.onnx.watching import watched_in
from nbtrt.frontends.planner import Passes, Plan, Planner, Reference, SegmentFeeds, step_of
from nbtrt.frontends.refusals import blamed
from nbtrt.frontends.stages import SMALLEST_ENGINE, Stage
from nbtrt.ir import optimise
from nbtrt.ir.assignment import Assignment, Finding, Refusal, TranslationStrategy
from nbtrt.ir.engine_spec import Corners, EngineSpec, Segment, Watched
from nbtrt.ir.graph import Op, Value
from nbtrt.ir.onnx_graph import TORCH_TYPES, OnnxGraph
from nbtrt.precision.census import PrecisionCensus
from nbtrt.runtime.steps import Step
from nbtrt.shapes.space import ShapeSpace

_NOT_AT_ENDS = (None, torch.float64, torch.int16)
_HEAVY = (*opening.HEAVY, "Loop", "Scan")
GIVE_VALUES = (
    "If an input's values are that shape, give their ranges: --input-values NAME=8:32:64,8:32:64."
)
Built = tuple[Segment, Engine | BuildFailure, PrecisionCensus, OnnxGraph]


class MustOpen(Exception):
    """TensorRT refuses the If and Loop nodes at these places whole, but may take their insides."""

    def __init__(self, places: set[str]) -> None:
        self.places = places


class FilePlanner(Planner):
    """Plans and builds the engines of an ONNX file, and the stages that run outside them.

    Without `can_run_outside`, a plan has one step, or none if any node is blocked. `values` has
    the ranges of the inputs whose values are shapes.
    """

    can_fall_back = False  # for the sake of accuracy, as an op of torch's can

    def __init__(
        self,
        context: BuildContext,
        file: OnnxFile,
        example: Call,
        space: ShapeSpace,
        values: dict[str, Corners],
        activations: SegmentFeeds,
        passes: Passes,
        can_run_outside: bool,
    ) -> None:
        self.types = element_types(file)
        super().__init__(context, graph_of_file(file, self.types), activations, passes)
        self._file, self._can_run_outside = file, can_run_outside
        self._cutter = cutter = Cutter(file, example, space, self.types, values)
        self.rewriter = Rewriter(
            file, self.graph.ops, space, self.types, cutter.measure, self.recipe.is_low_precision
        )
        # An engine's codes are signed and have no zero point, so only its own DQ can read them.
        quantisers = (x for x in file.graph.proto.graph.node if x.op_type == "QuantizeLinear")
        self._shifted = {node.output[0] for node in quantisers} - self.graph.types.keys()
        self._outputs = [value.name for value in self.graph.outputs]
        self._built: dict[Hashable, Built] = {}
        self.stages: list[Stage] = []  # of the last plan

    def plan(self, assignment: Assignment) -> Plan:
        ops = self.graph.ops
        assignment = assignment.changed(
            {op: replace(assignment[op], is_too_small=False) for op in ops}
        )
        while True:
            self._open_what_is_refused(assignment)
            flow = self._flow(assignment)
            is_whole = all(assignment[op].in_engine for op in ops)
            whole = Stage(tuple(ops), True, tuple(self._outputs), tuple(self.graph.inputs))
            self.stages = [whole] if is_whole else flow.stages()
            if not is_whole and (moved := self._moved_out(assignment, flow)) is not assignment:
                assignment = moved
                continue
            steps: dict[Stage, Step] = {}
            findings: list[Finding] = []
            for stage in (stage for stage in self.stages if stage.in_engine):
                segment, made, census, graph = self._build(assignment, stage, flow, is_whole)
                assignment = self.with_built_precisions(assignment, stage.ops, census)
                if isinstance(made, BuildFailure):
                    findings += self._blamed(assignment, segment, graph, made, flow)
                else:
                    steps[stage] = replace(
                        step_of(segment, made),
                        may_overflow=bool(self._cutter.values) or not is_whole,
                    )
            if not findings:
                break
            assignment = assignment.amended(findings)
        self._built.clear()
        if not (is_whole or self._can_run_outside):
            return Plan(assignment, ())
        return Plan(assignment, [steps.get(s) or self._cutter.outside(s) for s in self.stages])

    def _flow(self, assignment: Assignment) -> Flow:
        outside = {op for op in self.graph.ops if not assignment[op].in_engine}
        refused = {op for op in outside if not assignment[op].is_too_small}
        return Flow(self.graph.ops, self.graph.inputs, self._outputs, outside, refused)

    def _open_what_is_refused(self, assignment: Assignment) -> None:
        places = {
            origins.place_in(op.origin)
            for op in self.graph.ops
            if op.origin and not assignment[op].in_engine and opening.is_worth_opening(node_of(op))
        }
        if self._can_run_outside and (new := places - assignment.opened):
            raise MustOpen(new)

    def _moved_out(self, assignment: Assignment, flow: Flow) -> Assignment:
        """Move out of the engines the nodes that must follow their neighbours out.

        Returns the same assignment object if there are none.
        """
        engines = [stage for stage in self.stages if stage.in_engine]
        found = [*self._shaped_by_data(flow), *(f for s in engines for f in self._at_ends(s, flow))]
        if found := [finding for finding in found if assignment[finding.op].in_engine]:
            return assignment.changed({f.op: assignment[f.op].in_torch(f.refusal) for f in found})
        small = [op for stage in engines if self._is_too_small(stage) for op in stage.ops]
        if not (small and self._can_run_outside):
            return assignment
        return assignment.changed({op: replace(assignment[op], is_too_small=True) for op in small})

    @staticmethod
    def _is_too_small(stage: Stage) -> bool:
        kinds = [node_of(op).op_type for op in stage.ops]
        return len(kinds) < SMALLEST_ENGINE and not any(h in kind for kind in kinds for h in _HEAVY)

    def _shaped_by_data(self, flow: Flow) -> Iterator[Finding]:
        floats = {name for name, kind in self.graph.types.items() if kind.dtype.is_floating_point}
        for op, name in flow.shaped_by.items():
            maker = [flow.makers[name]] if name in flow.makers else []
            sources = {name} | {n for each in self.graph.upstream(maker) for n in each.inputs}
            cure = GIVE_VALUES * floats.isdisjoint(sources.intersection(self.graph.inputs))
            reason = "its result's shape depends on values, and an engine's must follow from shapes"
            yield Finding(op, Refusal(reason, cure, f"it depends on {name}"), True)

    def _at_ends(self, stage: Stage, flow: Flow) -> Iterator[Finding]:
        """Yield a finding for each node that passes an engine's port a type it cannot carry."""
        ends = (*stage.inputs, *stage.results)
        odd = {name for name in ends if TORCH_TYPES.get(self.types.get(name, 0)) in _NOT_AT_ENDS}
        odd |= self._shifted.intersection(ends)
        for op in (*stage.ops, *stage.repeated) if odd else ():
            for name in sorted(odd.intersection((*flow.reads(op), *node_of(op).output))):
                code = self.types.get(name)
                kind = TensorProto.DataType.Name(code).lower() if code else "no tensor"
                yield Finding(op, Refusal(f"{name} is {kind}, which cannot pass an engine's ends"))

    def _build(self, assignment: Assignment, stage: Stage, flow: Flow, is_whole: bool) -> Built:
        own = {*stage.ops, *stage.repeated}
        ops = [op for op in self.graph.ops if op in own]  # in an order in which they can run
        key = (
            stage,
            *((assignment[op].strategies, assignment[op].pin, assignment[op].spared) for op in ops),
        )
        if key in self._built:
            return self._built[key]
        # Room beyond the sizes seen may not suit the nodes, and then those sizes must do.
        is_open = not (is_whole or flow.unbounded.isdisjoint(stage.inputs))
        for unbounded in [flow.unbounded] * is_open + [set()]:
            segment = self._segment(assignment, None if is_whole else ops, stage.results, unbounded)
            if self.context.settings.check_values:
                segment = replace(segment, watched=())
            # Judging a precision is slow, so the parser is asked first.
            refused = self.recipe.is_low_precision and self.context.builder.parse(segment.spec)
            spec = segment.spec if refused else self.spec_to_build(assignment, segment)
            made = refused or self.make_engine(segment, spec)
            if not isinstance(made, BuildFailure) or made.stage == "parse":
                break
        self._built[key] = segment, made, PrecisionCensus(spec.graph), spec.graph
        return self._built[key]

    def _blamed(
        self,
        assignment: Assignment,
        segment: Segment,
        graph: OnnxGraph,
        failure: BuildFailure,
        flow: Flow,
    ) -> list[Finding]:
        own, spec = set(segment.ops), segment.spec.with_graph(graph)
        # The builder names no node for these, and a search would take a build for each guess.
        shaped = [finding for finding in self._shaped_by_data(flow) if finding.op in own]
        if shaped and failure.stage != "parse":
            return shaped
        waiting = {op.name: op for op in segment.ops if len(assignment[op].strategies) > 1}
        holders = [op for op in segment.ops if opening.is_worth_opening(node_of(op))]
        if holders and failure.stage != "parse" and self._can_run_outside:  # the likeliest cause
            return [blamed(op, failure.stage, failure.message) for op in holders]
        # A fusion that fails names no node, and a search would end at the last one in it.
        fused = [op for op in waiting.values() if node_of(op).op_type.startswith("Conv")]
        if fused and failure.stage == "build" and "convolution" in failure.message:
            return [blamed(op, failure.stage, failure.message) for op in fused]
        search = BlockerSearch(self.context.builder, spec, self.types, self._cutter.measure)
        named = search.run(failure, until=waiting.keys())
        # What another form may cure is first tried in that form, with the nodes that are like it.
        for name in named.keys() & waiting.keys():
            kind = node_of(waiting[name]).op_type
            named |= {n: named[name] for n, op in waiting.items() if node_of(op).op_type == kind}
        if found := [blamed(op, *named[op.name]) for op in segment.ops if op.name in named]:
            return found
        if not segment.ops:
            raise UnsupportedError(
                f"TensorRT refuses {self._file.name} as a whole, and blames none of its nodes: "
                f"{failure.message}. Check the types of its inputs and outputs."
            )
        return [blamed(op, failure.stage, failure.message) for op in segment.ops]

    def parsed(self, assignment: Assignment) -> Assignment | None:
        if not all(assignment[op].in_engine for op in self.graph.ops):
            return None
        segment = self._segment(assignment, None, self._outputs)
        return None if self.context.builder.parse(segment.spec) else assignment

    def segment(self, assignment: Assignment, ops: Sequence[Op], results: Sequence[str]) -> Segment:
        # What no output depends on may have been pruned, and is at fault for nothing.
        ends = self.graph.needed_at_end
        live = self.graph.upstream(op for op in self.graph.ops if ends.intersection(op.results))
        needed = ends.union(*(op.inputs for op in live))
        return self._segment(assignment, ops, [name for name in results if name in needed])

    def _watched(self, segment: Segment, spec: EngineSpec) -> Sequence[Watched]:
        return list(watched_in(spec))

    def _reference(self, segment: Segment) -> Reference:
        kernel, ports = OnnxKernel(segment.spec.graph), segment.spec.inputs
        return lambda values, sizes, device: kernel(CPU, *(values[port.name] for port in ports))

    def tuned(self, graph: OnnxGraph) -> OnnxGraph:
        # RTX's passes rest on shapes and conventions that only a torch model's graph is sure of.
        return optimise.tuned(graph, for_rtx=False) if self.recipe.is_low_precision else graph

    def _segment(
        self,
        assignment: Assignment,
        ops: Sequence[Op] | None,
        results: Sequence[str],
        unbounded: set[str] | None = None,
    ) -> Segment:
        expanded = frozenset(op.name for op in self.graph.ops if is_expanded(assignment, op))
        model = self.rewriter.model(expanded, ops is None)
        spec = self._cutter.engine(model, ops, results, unbounded or ())
        spec = spec.with_graph(self.rewriter.with_wide_integers(spec.graph))
        if self.recipe.is_low_precision:
            spec = spec.with_graph(optimise.simplified(spec.graph))
        feeds = tuple(Value(port.name) for port in spec.inputs)
        return Segment(tuple(self.graph.ops if ops is None else ops), feeds, tuple(results), spec)


def is_expanded(assignment: Assignment, op: Op) -> bool:
    """Return whether the node is to be decomposed into simpler ones."""
    return assignment[op].strategies[:1] == (TranslationStrategy.DECOMPOSED,)
