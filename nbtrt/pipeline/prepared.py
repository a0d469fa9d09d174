"""A module with its shapes settled and its example run: where every conversion starts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from nbtrt.core.calls import Call
from nbtrt.core.settings import Settings
from nbtrt.core.tolerance import Tolerance
from nbtrt.ir.graph import Graph
from nbtrt.ir.selection import Selection
from nbtrt.pipeline.source import ModelSource
from nbtrt.precision.calibration import fitted
from nbtrt.precision.recipe import recipe_for
from nbtrt.runtime.input_guard import InputGuard
from nbtrt.shapes.ranges import Point
from nbtrt.shapes.space import ShapeSpace
from nbtrt.verify.allowed import RangeCheck
from nbtrt.verify.checking import AccuracyAccumulator, VerificationInputs
from nbtrt.verify.reference import Sample, run_original
from nbtrt.verify.rounding import RoundingJudge
from nbtrt.verify.side_effects import SideEffects
from nbtrt.verify.tolerance import rounding_of, tolerance_for

_CALIBRATION_CHECKS, _FURTHER_CHECKS = 4, 8


@dataclass(frozen=True)
class PreparedModel:
    """A source with its shapes settled and its example run: where every route starts."""

    source: ModelSource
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
        source: ModelSource,
        settings: Settings,
        space: ShapeSpace,
        chosen: tuple[Selection, Selection] | None = None,
    ) -> PreparedModel:
        """`chosen` gives `kept` and `pinned` for a part, which has paths of its own."""
        kept, pinned = chosen or source.selections(settings)
        call, point = source.example_in(space, settings.resize_example)
        exact = rounding_of("fp32", source.dtypes, tf32=False)
        label = "the example"
        if call is not source.example:
            label = "the example, resized"
            call = RangeCheck(source.model, source.example, space).sample(point).call
        effects = source.observe(call, exact)
        example = Sample(label, call, point, effects.outcome)
        batches = fitted(source.calibration, space)
        return cls(source, settings, space, kept, pinned, example, effects, exact, batches)

    def guard(self, device: torch.device) -> InputGuard:
        call = self.example.call
        guard = InputGuard.of(call, self.space, [self.source.device, device])
        guard.key_order = call.key_order if self.effects.reads_key_order else None
        return guard

    def accumulator(self, rounding: Tolerance) -> AccuracyAccumulator:
        """The user's own tolerance, and a quantised model's, leave no room for a judge."""
        tolerance, dtype = (
            tolerance_for(self.settings, rounding),
            self.source.other_dtype(self.settings),
        )
        judge = RoundingJudge(tolerance, self.source.model, dtype) if tolerance.slight else None
        return AccuracyAccumulator(tolerance, judge)

    def calls_to_measure(
        self, inputs: VerificationInputs, graph: Graph | None
    ) -> list[tuple[Call, Point]]:
        """Those on which a precision is calibrated, or each node's values are measured."""
        if recipe_for(self.settings.precision).needs_calibration:
            return self.calibration
        return [*self.calibration, *inputs.small_calls(graph)]

    def range_check(self, graph: Graph | None = None) -> RangeCheck:
        conditions = graph.conditions if graph else []
        return RangeCheck(self.source.model, self.example.call, self.space, conditions)

    def _sample(self, label: str, call: Call, point: Point) -> Sample:
        call = call.placed_like(self.example.call)
        return Sample(label, call, point, run_original(self.source.model, call))

    def inputs_to_check(
        self, graph: Graph | None, witnesses: Sequence[Point] = ()
    ) -> VerificationInputs:
        check = self.range_check(graph)
        if recipe_for(self.settings.precision).needs_calibration:
            return self._calibration_inputs(check, graph, witnesses)
        distinct = list(dict.fromkeys(self.source.calls))
        others = ((call, self.space.point_of(call.shapes)) for call in distinct[1:_FURTHER_CHECKS])
        given = [self._sample("a further example", c, p) for c, p in others if p is not None]
        return VerificationInputs.of(check, [self.example, *given], graph, witnesses)

    def _calibration_inputs(
        self, check: RangeCheck, graph: Graph | None, witnesses: Sequence[Point]
    ) -> VerificationInputs:
        """A quantised model is right only on data like the calibration's, not on a random one."""
        batches = self.calibration[:: -(len(self.calibration) // -_CALIBRATION_CHECKS)]
        given = [self._sample("calibration data", call, point) for call, point in batches]
        check = replace(check, example=given[0].call, vary=False)
        inputs_to_check = VerificationInputs.of(check, given, graph, witnesses)
        del inputs_to_check.pending[0]
        inputs_to_check.notes.append(
            f"{self.settings.precision.upper()} was checked on calibration data; judge it on "
            "held-out data too."
        )
        return inputs_to_check
