"""A module with its shapes settled and its example run: where every conversion starts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from nbtrt.calls import Call
from nbtrt.errors import CaptureError
from nbtrt.graph import Graph
from nbtrt.planning.calibration import fitted
from nbtrt.runtime.contract import Contract
from nbtrt.selection import Selection
from nbtrt.settings import Settings
from nbtrt.shapes.ranges import Point
from nbtrt.shapes.space import ShapeSpace
from nbtrt.source import Source
from nbtrt.structure import Layout
from nbtrt.verify.allowed import RangeCheck
from nbtrt.verify.checking import Checklist
from nbtrt.verify.ranges import Findings, check_graph, implied_ties
from nbtrt.verify.reference import Sample, run_original
from nbtrt.verify.rounding import RoundingJudge
from nbtrt.verify.side_effects import SideEffects, observe
from nbtrt.verify.tolerance import DEFAULTS, Tolerance, arithmetic

_CALIBRATION_CHECKS, _FURTHER_CHECKS = 4, 8


@dataclass(frozen=True)
class Subject:
    source: Source
    settings: Settings
    space: ShapeSpace
    kept: Selection  # in torch
    pinned: Selection  # to float32
    example: Sample
    effects: SideEffects
    exact_tolerance: Tolerance  # between two runs in torch
    calibration: list[tuple[Call, Point]]
    notices: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        source: Source,
        settings: Settings,
        space: ShapeSpace,
        chosen: tuple[Selection, Selection] | None = None,
    ) -> Subject:
        """`chosen` gives `kept` and `pinned` for a part, which has paths of its own."""
        kept, pinned = chosen or (
            Selection.of(settings.torch_ops, settings.torch_modules, source.module),
            Selection.of(settings.fp32_ops, settings.fp32_modules, source.module),
        )
        call, point = source.example_in(space, settings.resize_example)
        exact = DEFAULTS[arithmetic(Settings(), source.dtypes, on_gpu=False)]
        label = "the example"
        if call is not source.example:
            label = "the example, resized"
            call = RangeCheck(source.module, source.example, space).sample(point).call
        is_own = call is source.example
        effects = (is_own and source.effects) or observe(source.module, call, exact)
        source.effects = effects if is_own else source.effects
        example = Sample(label, call, point, effects.outcome)
        batches = fitted(source.calibration, space)
        return cls(source, settings, space, kept, pinned, example, effects, exact, batches)

    def contract(self, device: torch.device) -> Contract:
        call = self.example.call
        contract = Contract.of(call, self.space, [self.source.home, device])
        contract.key_order = call.key_order if self.effects.reads_key_order else None
        return contract

    def judge(self, tolerance: Tolerance) -> RoundingJudge | None:
        """None under the user's own tolerance, and in INT8, which are held to the letter."""
        if not tolerance.slight:
            return None
        return RoundingJudge(tolerance, self.source.module, self.source.other_dtype(self.settings))

    def range_check(self, graph: Graph | None = None) -> RangeCheck:
        conditions = graph.conditions if graph else []
        return RangeCheck(self.source.module, self.example.call, self.space, conditions)

    def traced(self) -> tuple[Subject, Graph, Layout, Findings]:
        """The graph, known to hold over the ranges. The subject may come back with axes tied."""
        if self.effects.remembers:
            names = ", ".join(self.effects.attributes[:3])
            raise CaptureError(f"forward keeps state in plain attributes ({names})")
        call = self._call_to_trace()
        graph, layout = self.source.captured(call, self.space, self.kept)
        untracked = [n for n in self.effects.buffers if f"weight:{n}" not in graph.updates]
        if untracked and self.effects.buffers_matter:
            raise CaptureError(
                f"forward sets the buffer {untracked[0]} in a way that a trace misses"
            )
        if tied := self._tied(graph):
            return tied.traced()
        check, home = self.range_check(graph), self.source.home
        try:
            findings = check_graph(check, graph, layout, home, self.exact_tolerance)
        except CaptureError:
            # A trace kept from other ranges may have taken a branch that these never do.
            if not self.source.forget_trace_of_other_sizes(call, self.space, self.kept):
                raise
            return self.traced()
        return self, graph, layout, findings

    def _call_to_trace(self) -> Call:
        """At sizes of 2 or more: a trace at 0 or 1 would take the special case for the rule."""
        point = self.example.point
        if min(point.values(), default=2) >= 2:
            return self.example.call
        own = self.space.profiles[self.space.profile_for(point)]
        profile = max(
            (own, *self.space.profiles), key=lambda p: sum(s.max >= 2 for s in p.values())
        )
        wider = {
            name: span.nearest(
                point[name] if point[name] >= 2 else max(span.min + span.step * (span.min < 2), 2)
            )
            for name, span in profile.items()
        }
        return self.range_check().sample(wider).call

    def _tied(self, graph: Graph) -> Subject | None:
        space, notices = self.space, []
        for *pair, condition in implied_ties(graph, self.space):
            places = [self.space.places(name)[0] for name in pair]
            first, second = (str(space.axes[owner][axis]) for owner, axis in places)
            if first != second:
                notices.append(
                    f"{condition.line} needs {self.space.describe(pair[0])} and "
                    f"{self.space.describe(pair[1])} to be equal, so they are tied."
                )
                space = space.tied(first, second)
        point = space.point_of(self.example.call.shapes)
        if not notices or point is None:
            return None
        return replace(
            self,
            space=space,
            example=replace(self.example, point=point),
            calibration=fitted(self.source.calibration, space),
            notices=(*self.notices, *notices),
        )

    def _sample(self, label: str, call: Call, point: Point) -> Sample:
        call = call.placed_like(self.example.call)
        return Sample(label, call, point, run_original(self.source.module, call))

    def checklist(self, graph: Graph | None, witnesses: Sequence[Point] = ()) -> Checklist:
        check = self.range_check(graph)
        if self.settings.precision == "int8":
            return self._int8_checklist(check, graph, witnesses)
        distinct = list(dict.fromkeys(self.source.calls))
        others = ((call, self.space.point_of(call.shapes)) for call in distinct[1:_FURTHER_CHECKS])
        given = [self._sample("a further example", c, p) for c, p in others if p is not None]
        return Checklist.of(check, [self.example, *given], graph, witnesses)

    def _int8_checklist(
        self, check: RangeCheck, graph: Graph | None, witnesses: Sequence[Point]
    ) -> Checklist:
        """INT8 is right only on data like the calibration's, which a random example is not."""
        batches = self.calibration[:: -(len(self.calibration) // -_CALIBRATION_CHECKS)]
        given = [self._sample("calibration data", call, point) for call, point in batches]
        check = replace(check, example=given[0].call, vary=False)
        checklist = Checklist.of(check, given, graph, witnesses)
        del checklist.pending[0]
        checklist.notes.append(
            "INT8 was checked on calibration data; judge it on held-out data too."
        )
        return checklist
