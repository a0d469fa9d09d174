"""Converts an ONNX file into one engine. With no torch model behind it, nothing can fall back."""

from __future__ import annotations

import fnmatch
import functools
from collections.abc import Iterator
from dataclasses import replace

import onnx
import onnx.version_converter
import torch

from nbtrt import optimise
from nbtrt.blueprint import Blueprint, Port
from nbtrt.build.builder import Fault
from nbtrt.errors import AccuracyError, ExecutionError, OptionError, UnsupportedError, first_line
from nbtrt.graph import Graph, Value
from nbtrt.job import Job
from nbtrt.onnx_file import measuring, pools
from nbtrt.onnx_file.blockers import BlockerSearch, owner_of
from nbtrt.onnx_file.source import OnnxSource, declared_shape, dtype_of
from nbtrt.onnx_graph import OPSET, TORCH_TYPES, OnnxGraph
from nbtrt.planning import flops
from nbtrt.planning.refusals import STAGES
from nbtrt.planning.subject import Subject
from nbtrt.precision.census import Census
from nbtrt.precision.policy import Precision
from nbtrt.report import Accuracy, OpRow, Report, SegmentRow, merged
from nbtrt.report_text import format_shapes, site_text, unfused_attention_notice
from nbtrt.runtime.contract import Contract
from nbtrt.runtime.converted import Converted
from nbtrt.runtime.engine import Engine
from nbtrt.runtime.program import EngineStep, Program
from nbtrt.shapes.ranges import corner
from nbtrt.shapes.space import ShapeSpace
from nbtrt.structure import flatten
from nbtrt.translate.fragments import Untranslatable
from nbtrt.verify.checking import Checklist, Tally
from nbtrt.verify.tolerance import arithmetic, tolerance_for

_NOT_COMPUTING = ("Constant", "Identity", "Shape")
_CURE = "Replace the node, or convert the torch model, whose ops can stay in torch."


class FileConversion:
    def __init__(self, job: Job, source: OnnxSource, space: ShapeSpace) -> None:
        if job.settings.torch_ops or job.settings.torch_modules:
            raise OptionError(
                "An ONNX file has no torch to fall back on. Leave out torch_ops and torch_modules."
            )
        self.job, self.source, self.space, self.file = job, source, space, source.file
        self.nodes = {f"op{i}": node for i, node in enumerate(self.file.graph.proto.graph.node)}
        self.types = measuring.element_types(source)
        self.notices: list[str] = []
        self.rewrites: dict[str, str] = {}
        self.blocked: dict[str, tuple[str, str]] = {}  # the reason, and TensorRT's words
        self.precision = Precision(job.settings.precision)
        self.measure = functools.partial(measuring.measure, source, space)

    def run(self, report_only: bool) -> Converted:
        job = self.job
        with job.stage("translate"):
            subject = self._subject()
            checklist = subject.checklist(None) if subject else None
            blueprint = self._blueprint(subject)
        with job.stage("build"):
            engine = self._engine(blueprint, subject, checklist)
        census = Census((engine.blueprint if engine else blueprint).graph)
        rows = merged(self._rows(census.by_op))
        if census.unfused_attention:
            self.notices.append(
                unfused_attention_notice(census.unfused_attention, self.precision.name)
            )
        if engine is None:
            self._refuse(rows, report_only)
        contract = Contract.of(self.source.example, self.space, [job.target.device])
        report = Report(self.file.name, rows, (self._segment(engine, rows),) if engine else ())
        program = self._program(blueprint, engine)
        converted = Converted(contract, program, report, job.target, job.settings)
        if engine and subject and checklist and job.settings.verify:
            with job.stage("verify"):
                report = replace(report, accuracy=self._verify(converted, subject, checklist))
        converted.report = replace(report, notices=tuple(self.notices))
        return converted

    def _engine(
        self, blueprint: Blueprint, subject: Subject | None, checklist: Checklist | None
    ) -> Engine | None:
        """None if any node is blocked."""
        job = self.job
        made: Engine | Fault | None = None
        # Judging a precision is slow, so the parser is asked first.
        if self.precision.name != "fp32" and not (made := job.builder.parse(blueprint)):
            blueprint = replace(blueprint, graph=self._lowered(blueprint.graph, subject, checklist))
        made = made or job.make_engine(blueprint)
        if isinstance(made, Fault):
            found = BlockerSearch(job.builder, blueprint, self.types, self.measure).run(made)
            self.blocked |= {node: (STAGES[stage], words) for node, (stage, words) in found.items()}
            return None
        return None if self.blocked else made

    def _program(self, blueprint: Blueprint, engine: Engine | None) -> Program:
        inputs = list(self.file.arguments)
        results = tuple(f"out:{port.name}" for port in blueprint.outputs)
        steps = [EngineStep(engine, tuple(map(Value, inputs)), results, ())] if engine else []
        layout = flatten(results[0] if len(results) == 1 else results)[1]
        graph = Graph(inputs, [], list(map(Value, results)), {}, {})
        return Program(graph, steps, layout, self.job.target.device)

    def _segment(self, engine: Engine, rows: tuple[OpRow, ...]) -> SegmentRow:
        return SegmentRow(
            "tensorrt",
            sum(row.count for row in rows),
            sum(row.flops for row in rows),
            self.file.name,
            self.file.name,
            tuple(port.name for port in engine.blueprint.inputs),
            tuple(port.name for port in engine.blueprint.outputs),
            len(engine.plan),
            engine.activation_bytes,
        )

    def _subject(self) -> Subject | None:
        """None if ONNX Runtime cannot load the file, as when it has plugin ops."""
        try:
            self.file.session  # noqa: B018
        except ExecutionError as error:
            self.source.example_in(self.space, self.job.settings.resize_example)
            self.notices.append(f"There is no reference to check against. {error}")
            return None
        return Subject.of(
            self.source, replace(self.job.settings, fp32_ops=(), fp32_modules=()), self.space
        )

    def _blueprint(self, subject: Subject | None) -> Blueprint:
        model = self.file.graph.copy()
        for owner, node in zip(self.nodes, model.proto.graph.node, strict=True):
            node.name = f"{owner}/{node.op_type}"
        for value, axes in zip(model.proto.graph.input, self.space.axes.values(), strict=True):
            measuring.set_shape(value, axes)
        del model.proto.graph.value_info[:]
        self._rewrite_pools(model)
        self._look_for_float64()
        graph = model.proto.graph
        inputs = tuple(_port(value, declared_shape(value)) for value in graph.input)
        results = (
            flatten(subject.example.expected.result)[0] if subject else [None] * len(graph.output)
        )
        outputs = []
        for value, result in zip(graph.output, results, strict=True):
            rank = len(declared_shape(value)) if result is None else result.dim()
            outputs.append(_port(value, [""] * rank))
            value.type.tensor_type.ClearField("shape")
        profiles = tuple(
            {
                port.name: tuple(
                    self.space.shapes_at(corner(profile, which))[name]
                    for which in ("min", "opt", "max")
                )
                for name, port in zip(self.space.axes, inputs, strict=True)
                if -1 in port.shape
            }
            for profile in self.space.profiles
        )
        return Blueprint(model, inputs, tuple(outputs), profiles if any(profiles) else ())  # type: ignore[arg-type]

    def _rewrite_pools(self, model: OnnxGraph) -> None:
        reasons = {
            owner: why
            for owner, node in self.nodes.items()
            if (why := pools.reason_to_rewrite(node))
        }
        if not (reasons or self.precision.name != "fp32") or not self._upgrade(model):
            return
        shapes = self.measure({self.nodes[owner].input[0] for owner in reasons})
        nodes: list[onnx.NodeProto] = []
        for node in model.proto.graph.node:
            made: list[onnx.NodeProto] | Untranslatable = [node]
            if owner_of(node) in reasons and pools.reason_to_rewrite(node):
                dtype = TORCH_TYPES.get(self.types.get(node.input[0], 0), torch.float32)
                made = pools.rewritten(model, node, dtype, shapes[node.input[0]])
                if not isinstance(made, Untranslatable):
                    self.rewrites[owner_of(node)] = reasons[owner_of(node)]
            nodes += [node] if isinstance(made, Untranslatable) else made
        model.set_nodes(nodes)

    def _upgrade(self, model: OnnxGraph) -> bool:
        """Bring the graph to the opset that the added nodes are written in."""
        version = max(
            (o.version for o in model.proto.opset_import if o.domain in ("", "ai.onnx")), default=0
        )
        if version >= OPSET:
            return True
        try:
            model.proto = onnx.version_converter.convert_version(model.proto, OPSET)
        except Exception as error:  # it raises from C++, in several ways
            raise UnsupportedError(
                f"{self.file.name} has opset {version} and must be raised to {OPSET} "
                f"for this, which failed: {first_line(error)}. Export it with that opset."
            ) from None
        model.proto.ir_version = 10
        del model.proto.graph.value_info[:]
        owner = next(reversed(self.nodes))
        for index, node in reversed(list(enumerate(model.proto.graph.node))):
            node.name = node.name or f"{owner}/upgrade{index}"
            owner = owner_of(node)
        return True

    def _look_for_float64(self) -> None:
        graph = self.file.graph.proto.graph
        wide = {name for name, kind in self.types.items() if kind == onnx.TensorProto.DOUBLE}
        at_the_ends = wide & {value.name for value in (*graph.input, *graph.output)}
        for owner, node in self.nodes.items():
            if at_the_ends.intersection((*node.input, *node.output)):
                self.blocked[owner] = "it works in float64, which TensorRT would narrow unseen", ""
        if wide and not at_the_ends:
            self.notices.append(
                "The graph has float64 inside. TensorRT narrows it to float32; the CPU preview "
                "does not."
            )

    def _is_pinned(self, name: str) -> bool:
        node, settings = self.nodes[name], self.job.settings
        by_name = any(
            fnmatch.fnmatchcase(node.name, f"{pattern}*") for pattern in settings.fp32_modules
        )
        return by_name or node.op_type in settings.fp32_ops

    def _lowered(
        self, model: OnnxGraph, subject: Subject | None, checklist: Checklist | None
    ) -> OnnxGraph:
        if subject is None or checklist is None:
            raise UnsupportedError(
                f"Low precision is judged by running the file. {self.notices[0]} "
                'Use precision="fp32".'
            )
        calls = [call for call, _ in subject.calibration]
        calls += (
            []
            if self.precision.name == "int8"
            else [call for call, _ in checklist.small_calls(None)]
        )
        model = self.precision.apply(
            optimise.simplified(model), lambda: map(self.file.feed, calls), self._is_pinned
        )
        # RTX's passes rest on shapes and conventions that only a torch model's graph is sure of.
        return optimise.tuned(model, for_rtx=False)

    def _rows(self, built: dict[str, str]) -> Iterator[OpRow]:
        shapes = measuring.known_shapes(self.source, self.space)
        notes = self.precision.notes
        for index, (owner, node) in enumerate(self.nodes.items()):
            if node.op_type in _NOT_COMPUTING and owner not in self.blocked:
                continue
            sides = [
                [shapes[name] for name in side if name in shapes]
                for side in (node.input, node.output)
            ]
            work = flops.flops({"Gemm": "mm"}.get(node.op_type, node.op_type.lower()), *sides)
            row = OpRow(
                node.op_type,
                1,
                "native",
                module=node.name,
                source=f"{self.file.name}:node {index}",
                flops=work,
                precision=built.get(owner, ""),
            )
            if owner in self.blocked:
                reason, words = self.blocked[owner]
                yield replace(row, status="torch", reason=reason, detail=words, cure=_CURE)
            elif owner in self.rewrites:
                yield replace(row, status="rewritten", reason=self.rewrites[owner])
            else:
                yield replace(row, precision_note=notes.get(owner, ""))

    def _refuse(self, rows: tuple[OpRow, ...], report_only: bool) -> None:
        summary = f"{len(self.blocked)} node(s) of {self.file.name} cannot run in TensorRT"
        if not report_only:
            listed = "\n".join(site_text(row) for row in rows if row.status == "torch")
            raise UnsupportedError(f"{summary}:\n{listed}")
        self.notices.append(
            f"{summary}. They are listed as torch, but a file has no torch to fall back on."
        )

    def _verify(self, converted: Converted, subject: Subject, checklist: Checklist) -> Accuracy:
        settings, target = self.job.settings, self.job.target
        dtypes = {TORCH_TYPES[kind] for kind in self.types.values() if kind in TORCH_TYPES}
        tolerance = tolerance_for(settings, arithmetic(settings, dtypes, target.gpu is not None))
        tally = Tally(tolerance, subject.judge(tolerance))
        for sample in checklist.on(target):
            comparison = tally.run(converted.twin(sample.engine), sample)[1]
            if comparison.mismatch:
                mismatch = comparison.mismatch.replace("torch's", "the file's")
                raise AccuracyError(
                    f"On {sample.label} ({format_shapes(sample.call.shapes)}) in "
                    f"{target.executor}, {mismatch}. Use a higher precision, or widen rtol= and "
                    "atol= (--rtol, --atol)."
                )
            tally.add(sample, comparison)
        note = f"The reference is {self.file.name} in ONNX Runtime."
        return tally.accuracy(target.executor, [note, *checklist.notes], [])


def _port(value: onnx.ValueInfoProto, dims: list[int | str] | list[str]) -> Port:
    return Port(value.name, dtype_of(value), tuple(d if isinstance(d, int) else -1 for d in dims))
