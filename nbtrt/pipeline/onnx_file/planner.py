"""Makes one engine of an ONNX file. With no torch model behind it, nothing can fall back."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import onnx
import torch

from nbtrt import optimise
from nbtrt.backend.build_context import BuildContext
from nbtrt.backend.builder import BuildFailure
from nbtrt.core.calls import Call
from nbtrt.core.errors import UnsupportedError
from nbtrt.ir.assignment import Assignment
from nbtrt.ir.engine_spec import EngineSpec, TensorSpec
from nbtrt.ir.graph import Op, Value
from nbtrt.ir.onnx_edit import Edit
from nbtrt.ir.onnx_graph import ONNX_TYPES, TORCH_TYPES, OnnxGraph
from nbtrt.ir.provenance import node_name, op_names_in
from nbtrt.optimise import qdq
from nbtrt.partition.planner import Activations, Passes, Plan, Planner, step_of
from nbtrt.partition.refusals import blamed
from nbtrt.pipeline.onnx_file import measuring, pools
from nbtrt.pipeline.onnx_file.blockers import BlockerSearch, owner_of
from nbtrt.pipeline.onnx_file.file import OnnxFile, declared_shape, dtype_of, upgrade
from nbtrt.pipeline.onnx_file.nodes import read_graph
from nbtrt.precision.census import PrecisionCensus
from nbtrt.shapes.ranges import corner
from nbtrt.shapes.space import ShapeSpace
from nbtrt.translate.assembly import Segment
from nbtrt.translate.fragments import Untranslatable


class FilePlanner(Planner):
    """A plan has one step, or none if any node is blocked."""

    can_fall_back = False

    def __init__(
        self,
        context: BuildContext,
        file: OnnxFile,
        example: Call,
        space: ShapeSpace,
        activations: Activations,
        passes: Passes,
    ) -> None:
        self.types = measuring.element_types(file)
        super().__init__(context, read_graph(file, self.types), activations, passes)
        self._file, self._example, self._space = file, example, space
        self._measure = functools.partial(measuring.measure, file, example, space)
        self.rewrites: dict[str, str] = {}  # by op name, with the reason
        self._model = self._with_standard_qdq(self._named_and_rewritten())

    def plan(self, assignment: Assignment) -> Plan:
        ops, builder = self.graph.ops, self.context.builder
        segment = self._segment(ops, list(self._file.graph.proto.graph.output))
        # Judging a precision is slow, so the parser is asked first.
        refused = builder.parse(segment.spec) if self.recipe.is_low_precision else None
        while True:
            spec = segment.spec if refused else self.spec_to_build(assignment, segment)
            made, census = refused or self.context.make_engine(spec), PrecisionCensus(spec.graph)
            assignment = self.with_built_precisions(assignment, ops, census)
            if isinstance(made, BuildFailure):
                found = BlockerSearch(builder, spec, self.types, self._measure).run(made)
                if not (blocked := [op for op in ops if op.name in found]):
                    raise UnsupportedError(
                        f"TensorRT refuses {self._file.name}, though none of its nodes: "
                        f"{made.message}. Check the types of its inputs and outputs."
                    )
                assignment = assignment.amended(blamed(op, *found[op.name]) for op in blocked)
            if not all(assignment[op].in_engine for op in ops):
                return Plan(assignment, ())
            if not isinstance(made, BuildFailure):
                return Plan(assignment, [step_of(segment, made)], census.unfused_attention)

    def parsed(self, assignment: Assignment) -> Assignment | None:
        ops = self.graph.ops
        segment = self._segment(ops, list(self._file.graph.proto.graph.output))
        is_whole = all(assignment[op].in_engine for op in ops)
        return assignment if is_whole and not self.context.builder.parse(segment.spec) else None

    def segment(self, assignment: Assignment, ops: Sequence[Op], results: Sequence[str]) -> Segment:
        """`ops` must begin at the inputs, as any prefix of the one engine does."""
        # What no output depends on may have been pruned, and is at fault for nothing.
        ends = self.graph.needed_at_end
        live = self.graph.upstream(op for op in self.graph.ops if ends.intersection(op.results))
        needed = ends.union(*(op.inputs for op in live))
        results = [name for name in results if name in needed]
        shapes = measuring.shapes_from_runs(
            self._file, self._example, results, [self._example.shapes]
        )[0]
        outputs = [
            onnx.helper.make_tensor_value_info(
                name, ONNX_TYPES[self.graph.types[name].dtype], [None] * len(shapes[name])
            )
            for name in results
        ]
        return self._segment(ops, outputs)

    def tuned(self, graph: OnnxGraph) -> OnnxGraph:
        # RTX's passes rest on shapes and conventions that only a torch model's graph is sure of.
        return optimise.tuned(graph, for_rtx=False) if self.recipe.is_low_precision else graph

    def _segment(self, ops: Sequence[Op], outputs: Sequence[onnx.ValueInfoProto]) -> Segment:
        model, space = self._model.copy(), self._space
        graph, ranks = model.proto.graph, self._file.output_ranks
        del graph.output[:]
        graph.output.extend(outputs)
        ports, declared = [], {value.name: value for value in graph.input}
        for value in graph.output:
            rank = ranks.get(value.name, len(declared_shape(value)))
            ports.append(TensorSpec(value.name, dtype_of(value), (-1,) * rank))
            value.type.tensor_type.ClearField("shape")
            if value.name in declared:  # one value cannot have two declarations
                value.CopyFrom(declared[value.name])
        inputs = tuple(map(_input, graph.input))
        dynamic = {
            name: port for name, port in zip(space.axes, inputs, strict=True) if -1 in port.shape
        }
        profiles = []
        for profile in space.profiles if dynamic else ():
            low, opt, high = (space.shapes_at(corner(profile, c)) for c in ("min", "opt", "max"))
            profiles.append({port.name: (low[n], opt[n], high[n]) for n, port in dynamic.items()})
        model = optimise.simplified(model) if self.recipe.is_low_precision else model
        spec = EngineSpec(model, inputs, tuple(ports), tuple(profiles))
        feeds = tuple(map(Value, self.graph.inputs))
        return Segment(tuple(ops), feeds, tuple(value.name for value in outputs), spec)

    def _named_and_rewritten(self) -> OnnxGraph:
        model, reasons = self._file.graph.copy(), {}
        graph = model.proto.graph
        for op, node in zip(self.graph.ops, graph.node, strict=True):
            node.name = node_name(op.name, node.op_type)
            if why := pools.reason_to_rewrite(node):
                reasons[op.name] = why, node.input[0]
        shapes: Any = self._space.axes.values()  # none is a sum
        for value, axes in zip(graph.input, shapes, strict=True):
            measuring.set_shape(value, axes)
        del graph.value_info[:]
        if not (reasons or self.recipe.is_low_precision):
            return model
        self._upgrade(model)
        shapes = self._measure({source for _, source in reasons.values()})
        nodes: list[onnx.NodeProto] = []
        for node in model.proto.graph.node:
            made: list[onnx.NodeProto] | Untranslatable = [node]
            if owner_of(node) in reasons and pools.reason_to_rewrite(node):
                dtype = TORCH_TYPES.get(self.types.get(node.input[0], 0), torch.float32)
                made = pools.rewritten(model, node, dtype, shapes[node.input[0]])
                if not isinstance(made, Untranslatable):
                    self.rewrites[owner_of(node)] = reasons[owner_of(node)][0]
            nodes += [node] if isinstance(made, Untranslatable) else made
        model.set_nodes(nodes)
        return model

    def _with_standard_qdq(self, model: OnnxGraph) -> OnnxGraph:
        if not model.has("DequantizeLinear"):
            return model
        edit = Edit(model)
        done = qdq.standardise(edit)
        self.rewrites |= {op_names_in(node)[0]: why for node, why in done.items()}
        return edit.finish().without_inner_shapes() if done else model

    def _upgrade(self, model: OnnxGraph) -> None:
        if not upgrade(model, self._file.name):
            return
        # A node that the upgrade adds belongs to the node that follows it.
        owner = self.graph.ops[-1].name if self.graph.ops else ""
        for index, node in reversed(list(enumerate(model.proto.graph.node))):
            node.name = node.name or node_name(owner, f"upgrade{index}")
            owner = owner_of(node)


def _input(value: onnx.ValueInfoProto) -> TensorSpec:
    shape = tuple(size if isinstance(size, int) else -1 for size in declared_shape(value))
    return TensorSpec(value.name, dtype_of(value), shape)
