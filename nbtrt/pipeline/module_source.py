"""An `nn.Module` as a model source: captured whole if it can be, and by parts if not."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import nn

from nbtrt.backend.build_context import BuildContext, build_context
from nbtrt.capture.snapshot import copy_to, scratch_copy
from nbtrt.core.calls import Call
from nbtrt.core.errors import CaptureError, TraceMismatchError, UnsupportedError
from nbtrt.core.report import Report
from nbtrt.core.report_rows import LayerError
from nbtrt.core.settings import Settings
from nbtrt.core.tolerance import Tolerance
from nbtrt.core.torch_private import plain_attributes
from nbtrt.ir.onnx_graph import LOW
from nbtrt.ir.selection import Selection, as_names, op_patterns
from nbtrt.pipeline import error_profile
from nbtrt.pipeline.by_parts import PartwiseConversion
from nbtrt.pipeline.prepared import PreparedModel
from nbtrt.pipeline.source import Baseline, ModelSource
from nbtrt.pipeline.tracing import traced
from nbtrt.pipeline.whole import WholeConversion
from nbtrt.precision.recipe import recipe_for
from nbtrt.runtime.compiled import CompiledModel
from nbtrt.shapes.space import ShapeSpace
from nbtrt.verify.side_effects import SideEffects, observe

NOTHING_CONVERTED = (
    "NOTHING RUNS IN TENSORRT: the module has no engine, and will be no faster than torch."
)


@dataclass(eq=False)
class ModuleSource(ModelSource):
    """A snapshot of the user's module. `device` is where it runs, even while it is offloaded."""

    model: nn.Module
    effects: SideEffects | None = None  # of the example, once it has been run
    is_offloaded: bool = False

    def __post_init__(self) -> None:
        held = (*self.model.parameters(), *self.model.buffers(), *self.example.tensors.values())
        self.device = next((x.device for x in held if not x.is_cpu), self.device)
        self.name = self.name or type(self.model).__name__

    def convert(self, context: BuildContext, space: ShapeSpace, report_only: bool) -> CompiledModel:
        with context.stage("capture"):
            prepared = PreparedModel.of(self._on_device(), context.settings, space)
        try:
            compiled, why = WholeConversion(context, prepared).run(), ""
        except (CaptureError, TraceMismatchError) as error:
            compiled, why = None, str(error)
        if compiled is None and not context.settings.fallback:
            raise UnsupportedError(
                f"The model cannot be captured as one graph: {why}. Change that line, narrow the "
                "ranges, or leave out fallback=False (--no-fallback) to convert its submodules and "
                "keep the Python around them."
            )
        lost = [*_lost_effects(prepared.effects)] if compiled else []
        compiled = compiled or PartwiseConversion(context, prepared, why).run()
        report, warning = compiled.report, [] if compiled.body.engines else [NOTHING_CONVERTED]
        notices = (*warning, *self.notices, *report.notices, *lost)
        notices += tuple(_unused_choices(context.settings, report))
        attributes = plain_attributes(prepared.source.model)
        return replace(compiled, report=replace(report, notices=notices), attributes=attributes)

    def check_shapes(self, settings: Settings, space: ShapeSpace) -> ShapeSpace:
        prepared = PreparedModel.of(self._on_device(), settings, space)
        # What cannot be captured converts by parts, at any size that the model takes.
        with contextlib.suppress(CaptureError, TraceMismatchError):
            return traced(prepared)[0].space
        list(prepared.inputs_to_check(None))
        return space

    def error_by_module(self, compiled: CompiledModel) -> list[LayerError]:
        settings = replace(compiled.settings, resize_example=True)
        with build_context(settings, compiled.target) as context:
            with context.stage("capture"):
                prepared = PreparedModel.of(self._on_device(), settings, compiled.guard.space)
            if compiled.assignment is None:
                return error_profile.by_part(context, prepared, compiled)
            return error_profile.by_op(WholeConversion(context, prepared), compiled.assignment)

    def baseline(self, device: torch.device) -> Baseline:
        return Baseline("torch", "eager torch", copy_to(scratch_copy(self.model), device))

    @functools.cached_property
    def dtypes(self) -> set[torch.dtype]:
        """Of the weights, or for a model without any, of the inputs."""
        return {x.dtype for x in self.model.parameters() if x.dim() > 1} or super().dtypes

    def other_dtype(self, settings: Settings) -> torch.dtype:
        recipe = recipe_for(settings.precision)
        if not self.dtypes.isdisjoint(LOW):
            return torch.float32
        return recipe.dtype if recipe.is_narrow else torch.float64

    def with_names(self, settings: Settings) -> Settings:
        return as_names(settings, self.model)

    def selections(self, settings: Settings) -> tuple[Selection, Selection]:
        return (
            Selection.of(settings.torch_ops, settings.torch_modules, self.model),
            Selection.of(settings.fp32_ops, settings.fp32_modules, self.model),
        )

    def observe(self, call: Call, tolerance: Tolerance) -> SideEffects:
        if call is not self.example:
            return observe(self.model, call, tolerance)
        self.effects = self.effects or observe(self.model, call, tolerance)
        return self.effects

    def offloaded(self) -> ModuleSource:
        if self.device.type == "cpu":
            return self
        model = copy_to(self.model, torch.device("cpu"))
        return replace(self, model=model, effects=None, is_offloaded=True)

    def _on_device(self) -> ModuleSource:
        if not self.is_offloaded:
            return self
        return replace(self, model=copy_to(self.model, self.device), is_offloaded=False)


def _lost_effects(effects: SideEffects) -> Iterator[str]:
    if effects.attributes:
        yield f"forward sets {', '.join(effects.attributes[:3])}; the converted module does not."
    if effects.changes_arguments:
        yield "forward changes an object that it is given; the converted module leaves it as it is."


def _unused_choices(settings: Settings, report: Report) -> Iterator[str]:
    for option in ("torch_ops", "fp32_ops"):
        for op in getattr(settings, option):
            chosen = Selection(op_patterns(op))
            if not any(chosen.has_op(row.op) for row in report.ops):
                yield f"{option} names {op}, which the model does not use."
