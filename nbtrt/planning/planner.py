"""Decides how each op is translated, and takes TensorRT's refusals back to the op behind them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nbtrt import optimise
from nbtrt.blueprint import Blueprint, trivial_blueprint
from nbtrt.build.builder import Fault
from nbtrt.build.preflight import Target
from nbtrt.errors import BuildError
from nbtrt.graph import Graph, Op
from nbtrt.job import Job
from nbtrt.planning import refusals
from nbtrt.planning.partition import Stage, is_too_small, partition
from nbtrt.planning.refusals import Refusal
from nbtrt.planning.search import first_failing
from nbtrt.precision.census import Census
from nbtrt.precision.policy import Precision
from nbtrt.rewrites import registry
from nbtrt.runtime.engine import Engine
from nbtrt.runtime.program import EngineStep, Step
from nbtrt.shapes.ranges import Profile
from nbtrt.translate.assembly import Assembler, Segment, ops_named_in
from nbtrt.translate.fragments import Fragment, Translator, Untranslatable, Way
from nbtrt.translate.stored import StoredFragments

# Real inputs for a segment's graph, from which low precision is judged.
Activations = Callable[[Segment], Iterator[dict[str, np.ndarray]]]


class Planner:
    def __init__(
        self,
        job: Job,
        graph: Graph,
        profiles: Sequence[Profile],
        labels: Mapping[str, str],
        activations: Activations,
    ) -> None:
        self._job, self._graph, self._activations = job, graph, activations
        self._profiles = profiles
        self._translator = Translator(graph.types, profiles)
        self._assembler = Assembler(graph, profiles, labels)
        self._ways = {op: _ways_for(op) for op in graph.ops}
        self._segments: dict[Any, Segment] = {}
        self._parsed: set[Segment] = set()
        self._engines: dict[Segment, Engine] = {}
        self._censuses: dict[Segment, Census] = {}
        self._narrowed: set[str] = set()
        self._first_refusals: dict[Op, Refusal] = {}
        self.fragments: dict[Op, Fragment] = {}
        self.refusals: dict[Op, Refusal] = {}
        self.too_small: set[Op] = set()
        self.precision = Precision(job.settings.precision)
        self.pinned: dict[str, str] = {}  # ops that stay in float32, by name, with the reason

    # --- Choices for single ops

    def keep_in_torch(self, op: Op, refusal: Refusal) -> None:
        self.fragments.pop(op, None)
        self.refusals.setdefault(op, refusal)

    def reject_converter(self, op: Op, words: str) -> None:
        if Way.CONVERTER in self._ways[op]:
            self._ways[op].remove(Way.CONVERTER)
            self._first_refusals[op] = refusals.refused_at("converter", op, words)

    def converter_problem(self, op: Op) -> Refusal | None:
        """Why the user's converter for this op is not in use, if it is not."""
        has_one = registry.converter_for(op.target) is not None
        return self._first_refusals.get(op) if has_one else None

    def translate(self) -> None:
        translator = self._translator
        ops = [op for op in self._graph.ops if op not in self.refusals]
        # Only built-in ops: a converter, or a custom op's definition, may change unseen.
        usual = (translator.signature(op, Way.USUAL) for op in ops if op.is_built_in)
        stored = StoredFragments(self._job.cache, usual)
        translator.fragments |= stored.load(self._profiles)
        for op in ops:
            self._choose(op)
        stored.save(translator.fragments)

    def _choose(self, op: Op) -> None:
        """Move on to the op's next translation, or leave it to torch when there is none."""
        failed = self.fragments.pop(op, None)
        while self._ways[op]:
            way = self._ways[op].pop(0)
            result = self._translator.translate(op, way)
            if isinstance(result, Fragment):
                if failed is None or result.graph.node != failed.graph.node:
                    self.fragments[op] = result
                    return
            elif not (result.declined and way is Way.CONVERTER):
                self._first_refusals.setdefault(op, _untranslatable(op, way, result))
                if result.declined:
                    break
        self.refusals[op] = self._first_refusals[op]

    def runs_low(self, op: Op) -> bool:
        return op.name in self._narrowed and op.name not in self.pinned

    def blame(self, op: Op, stage: str, words: str) -> None:
        """Take one step back: to float32, to another translation, or to torch."""
        if op not in self.fragments:
            return
        if self.runs_low(op):
            cause = refusals.refused_at(stage, op, words).reason
            self.pinned[op.name] = f"in {self.precision.name} {cause}: {words}"
            return
        self._first_refusals.setdefault(op, refusals.refused_at(stage, op, words))
        self._choose(op)

    # --- Engines

    def plan(self) -> list[Step]:
        """Every engine built. The parser is asked about all of them first, as builds are dear."""
        while True:
            stages = self._stages()
            segments = {s: self._segment(s.ops, s.results) for s in stages if s.in_engine}
            if self._all_parse(list(segments.values())) and all(
                map(self._builds, segments.values())
            ):
                break
        self._engines = {segment: self._engines[segment] for segment in segments.values()}
        steps: list[Step] = []
        for stage in stages:
            segment = segments.get(stage)
            steps += [self._step(segment, self._engines[segment])] if segment else stage.ops
        return steps

    @property
    def censuses(self) -> list[Census]:
        """One for each engine of the last plan."""
        return [self._censuses[segment] for segment in self._engines]

    def _stages(self) -> list[Stage]:
        self.too_small = set()
        while True:
            stages = partition(self._graph, self.fragments.keys() - self.too_small)
            is_split = self._job.settings.fallback and any(op.site for op in self.refusals)
            small = [
                s
                for s in stages
                if s.in_engine
                and (not s.results or (is_split and is_too_small(op.site for op in s.ops)))
            ]
            if not small:
                return stages
            self.too_small.update(op for stage in small for op in stage.ops)

    def _segment(self, ops: Sequence[Op], results: Sequence[str]) -> Segment:
        chosen = {op: self.fragments[op] for op in ops}
        key = (*chosen.items(), *results, *(op.name in self.pinned for op in ops))
        if key not in self._segments:
            segment = self._assembler.assemble(chosen, results)
            blueprint = segment.blueprint.with_graph(optimise.simplified(segment.blueprint.graph))
            self._segments[key] = replace(segment, blueprint=blueprint)
        return self._segments[key]

    @staticmethod
    def _step(segment: Segment, engine: Engine) -> EngineStep:
        return EngineStep(engine, segment.feeds, segment.results, segment.ops)

    def _all_parse(self, segments: list[Segment]) -> bool:
        builder, is_fp32 = self._job.builder, self.precision.name == "fp32"
        if is_fp32 and len(segments) == 1:  # its build begins with the same parse
            return True
        faults = {}
        for segment in segments:
            is_known = segment in self._parsed or (
                is_fp32 and builder.is_cached(self._lowered(segment))
            )
            if not is_known and (fault := builder.parse(segment.blueprint)):
                faults[segment] = fault
            else:
                self._parsed.add(segment)
        culprits = [c for s, f in faults.items() for c in self._culprits(s, f, parse_only=True)]
        self._blame_all(culprits)
        return not faults

    def _builds(self, segment: Segment) -> bool:
        if segment not in self._engines:
            blueprint = self._lowered(segment)
            census = self._censuses[segment] = Census(blueprint.graph)
            if self.precision.name != "fp32":
                self._narrowed = self._narrowed - {op.name for op in segment.ops} | census.narrowed
            made = self._job.make_engine(blueprint)
            if isinstance(made, Fault):
                parse_only = made.stage == "parse" and self.precision.name == "fp32"
                self._blame_all(self._culprits(segment, made, parse_only))
                return False
            self._engines[segment] = made
        return True

    def _lowered(self, segment: Segment, also_pinned: Collection[str] = ()) -> Blueprint:
        graph = self.precision.apply(
            segment.blueprint.graph,
            lambda: self._activations(segment),
            lambda op: op in self.pinned or op in also_pinned,
        )
        return segment.blueprint.with_graph(
            optimise.tuned(graph, self._job.target.flavour == "rtx")
        )

    def _blame_all(self, culprits: list[tuple[Op, str, str]]) -> None:
        """Ops with the very same translation and shapes would meet the same refusal."""
        verdicts = {self.fragments[op]: (stage, words) for op, stage, words in culprits}
        for op, fragment in list(self.fragments.items()):
            if fragment in verdicts:
                self.blame(op, *verdicts[fragment])

    def _culprits(
        self, segment: Segment, fault: Fault, parse_only: bool
    ) -> list[tuple[Op, str, str]]:
        named = [(ops_named_in(place, segment.ops), words) for place, words in fault.complaints]
        # A complaint about a fusion of several ops does not say which one is at fault.
        sure = [(ops[0], fault.stage, words) for ops, words in named if len(ops) == 1]
        if sure:
            return sure
        if fault.stage in ("crash", "context"):
            self._check_the_machine(fault)

        def fails(ops: Sequence[Op]) -> bool:
            prefix = self._prefix(ops, segment.results)
            if parse_only:
                return self._job.builder.parse(prefix.blueprint) is not None
            return isinstance(self._job.make_engine(self._lowered(prefix), trial=True), Fault)

        return [(first_failing(segment.ops, fails), fault.stage, fault.words)]

    def _prefix(self, ops: Sequence[Op], wanted: Iterable[str]) -> Segment:
        """These ops alone, with all the results that the rest of the graph reads."""
        inside = set(ops)
        read = {name for op in self._graph.ops if op not in inside for name in op.inputs}
        read.update(wanted)
        return self._segment(ops, [name for op in ops for name in op.results if name in read])

    def _check_the_machine(self, fault: Fault) -> None:
        """If even the simplest engine fails, no op is to blame."""
        if isinstance(self._job.make_engine(trivial_blueprint(), trial=True), Fault):
            raise BuildError(
                f"TensorRT fails on any model on this machine: {fault.words}. "
                "Check the installation with %trtinfo."
            )

    # --- For the search after a wrong result

    def exposing(self, ops: Sequence[Op], every_result: bool) -> EngineStep | None:
        """An engine for these ops that may return its insides too; None if it will not build."""
        inside = [name for op in ops for name in op.results]
        segment = self._prefix(ops, inside if every_result else self._graph.needed_at_end)
        return self._trial_step(segment, self._job.target)

    def trial(
        self, target: Target, pinned: Collection[Op] = (), in_torch: Collection[Op] = ()
    ) -> list[Step] | None:
        """The steps if these ops were moved too; None if an engine will not build."""
        steps: list[Step] = []
        for stage in partition(self._graph, self.fragments.keys() - self.too_small - {*in_torch}):
            if not (stage.in_engine and stage.results):
                steps += stage.ops
            elif step := self._trial_step(self._segment(stage.ops, stage.results), target, pinned):
                steps.append(step)
            else:
                return None
        return steps

    def _trial_step(
        self, segment: Segment, target: Target, pinned: Collection[Op] = ()
    ) -> EngineStep | None:
        blueprint = self._lowered(segment, {op.name for op in pinned})
        if target.gpu is None:  # the preview needs no plan
            return self._step(segment, Engine(b"", blueprint, target, self._job.settings))
        engine = self._job.make_engine(blueprint, trial=True)
        return None if isinstance(engine, Fault) else self._step(segment, engine)


def _ways_for(op: Op) -> list[Way]:
    converter = [Way.CONVERTER] if registry.converter_for(op.target) else []
    return [*converter, Way.USUAL, *([] if registry.is_disabled(op.target) else [Way.DECOMPOSED])]


def _untranslatable(op: Op, way: Way, result: Untranslatable) -> Refusal:
    if way is Way.CONVERTER:
        return Refusal(
            "your converter cannot be translated",
            "Use only ops that convert, and no Python that depends on a tensor's values.",
            result.why,
        )
    if result.declined:
        return Refusal(result.why, "Use smaller sizes, or leave it in torch.")
    return refusals.refused_at("translate", op, result.why)
