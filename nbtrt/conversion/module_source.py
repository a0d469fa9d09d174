"""The user's module as a subject: captured whole if it can be, and in parts if not."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from nbtrt.conversion.context import Context
from nbtrt.conversion.module_parts import convert_in_parts
from nbtrt.conversion.new_weights import differ, load_into, new_weights, weights_in
from nbtrt.conversion.prepared import PreparedModel
from nbtrt.conversion.ranges import ModuleRanges, refuse_axes_of_parts
from nbtrt.conversion.site_models import SiteModels
from nbtrt.conversion.source import Baseline, ModelSource
from nbtrt.conversion.specialised import convert_whole
from nbtrt.conversion.subject import Subject, refuse_onnx_options
from nbtrt.conversion.torch_source import TorchSource
from nbtrt.conversion.tracing import specialisations
from nbtrt.core.conventions import MODEL_PROPERTIES
from nbtrt.core.devices import CPU
from nbtrt.core.errors import (
    CaptureError,
    NbtrtError,
    OptionError,
    TraceMismatchError,
    UnsupportedError,
    first_line,
)
from nbtrt.core.notices import NOTHING_CONVERTED
from nbtrt.core.report import Report
from nbtrt.core.report_rows import LayerError
from nbtrt.core.settings import Options, Settings
from nbtrt.core.torch_private.module_internals import plain_attributes, unwrapped
from nbtrt.ir.selection import Selection, as_names, op_patterns
from nbtrt.runtime.compiled import WHOLE, Compiled, CompiledModel
from nbtrt.runtime.origin import Origin
from nbtrt.sandbox import offloading
from nbtrt.sandbox.callable_module import CallableModule
from nbtrt.sandbox.following import Follower
from nbtrt.sandbox.lines import line_of
from nbtrt.sandbox.places import put_into, value_at, weights_of
from nbtrt.sandbox.search import modules_by_every_path
from nbtrt.sandbox.snapshot import scratch_copy, snapshot
from nbtrt.sandbox.views import is_dense
from nbtrt.shapes import samples
from nbtrt.shapes.space import ShapeSpace
from nbtrt.verify.faithfulness import outcome_of_users, prove_copy, unfaithful
from nbtrt.verify.side_effects import SideEffects

_QUICK_ELEMENTS = 2**20  # in the largest tensor of a call that costs next to nothing to repeat


@dataclass(eq=False)
class ModuleSource(TorchSource, ModelSource):
    """A snapshot of the user's module. On a GPU it borrows the weights until it is offloaded."""

    is_offloaded: bool = False
    on_host: nn.Module | None = None  # the offloaded model, once that has been made
    original: nn.Module | None = None  # the user's, until the snapshot has proved to be like it
    exported: Callable[[], Any] | None = None  # gives the ExportedProgram or its path, if it is one

    def __post_init__(self) -> None:
        if not self.is_offloaded:
            super().__post_init__()
        self.name = self.name or type(self.model).__name__

    def under(self, options: Options) -> tuple[Subject, Options]:
        refuse_onnx_options(options.settings)
        # The user may name a module by the object itself, which is in the original.
        modules = modules_by_every_path(self.original or self.model)
        return super().under(replace(options, settings=as_names(options.settings, modules)))

    def convert(self, context: Context, ranges: ModuleRanges, report_only: bool) -> CompiledModel:
        context.shared.traces[WHOLE] = self.traces
        with context.stage("capture"):
            prepared = self._proven(context.settings, ranges.space)
        try:
            compiled, why = convert_whole(context, prepared), ""
        except (CaptureError, TraceMismatchError) as error:
            compiled, why = None, str(error)
        if compiled is None and not context.settings.fallback:
            raise UnsupportedError(
                f"The model cannot be captured as one graph: {why}. Change that line, narrow the "
                "ranges, or leave out fallback=False (--no-fallback) to convert its submodules and "
                "keep the Python around them."
            )
        if compiled:
            refuse_axes_of_parts(ranges)
        lost = [*_lost_effects(prepared.effects)] if compiled else []
        compiled = compiled or convert_in_parts(context, self, prepared, ranges.of_parts, why)
        report, warning = compiled.report, [] if compiled.engines else [NOTHING_CONVERTED]
        notices = (*warning, *self.notices, *report.notices, *lost)
        notices += tuple(_unused_choices(context.settings, report))
        attributes = _attributes_of(self.offloaded().model)
        inside = (site.inside(p) for site, each in compiled.sites.items() for p in each.live_paths)
        live = tuple(dict.fromkeys((*prepared.live, *sorted(inside))))
        self._follow(live)
        report = replace(report, notices=notices)
        return replace(compiled, report=report, attributes=attributes, live_paths=live)

    def _follow(self, live: tuple[str, ...]) -> None:
        """From now on, take a change at one of these paths of the original for a new input."""
        if self.origin is None or self.is_apart or set(live) == set(self.origin.live):
            return
        new = {path: value_at(self.model, path) for path in live if path not in self.origin.live}
        self.origin, self.follower = self.origin.following(live), self.follower.fork()
        self.follower.note(new)

    def with_weights_of(self, source: Any, mutable: Sequence[str]) -> ModuleSource:
        ours = self.offloaded().model
        original = self.origin.model(ours) if self.origin and not self.exported else None
        is_original = source is None or source is original
        if source is None and (source := self.exported() if self.exported else original) is None:
            raise OptionError(
                f"The original {self.name} has been deleted. Pass the new weights: a model, a "
                "state dict or a checkpoint's path."
            )
        source = unwrapped(source) if isinstance(source, nn.Module) else source
        weights = new_weights(source, weights_in(ours), is_original)
        if type(source) is type(ours):
            model = snapshot(source)
            _place_like(ours, model)
        else:
            model = offloading.restored(ours)
            load_into(model, weights)
        made = self._of(model)
        if self.origin and original is not None:
            made.origin, made.follower = self.origin.again(original, is_original), Follower()
            made.is_apart = not is_original and differ(weights, original, mutable)
        return made

    def with_values(self, values: Mapping[str, Any]) -> ModuleSource:
        model = scratch_copy(self.on_its_devices().model)
        put_into(model, values)
        return self._of(model).offloaded()

    def _of(self, model: nn.Module) -> ModuleSource:
        """Return the subject with this snapshot, which differs from its own in its weights."""
        traces = self.traces.for_other_weights()
        return replace(
            self, model=model, traces=traces, effects=None, is_offloaded=False, on_host=None
        )

    def _proven(self, settings: Settings, space: ShapeSpace) -> PreparedModel:
        """Prepare the snapshot, and the first time, prove that it behaves as the original does."""
        original = self.original
        try:
            prepared = PreparedModel.of(self, settings, space)
        except Exception as error:
            if isinstance(error, RuntimeError) and "does not require grad" in str(error):
                raise UnsupportedError(
                    f"{line_of(error)} takes a gradient, and a converted module runs without them. "
                    "Inside forward, use `with torch.enable_grad():` and `requires_grad_()`."
                ) from None
            is_models = not isinstance(error, NbtrtError | MemoryError | torch.OutOfMemoryError)
            if is_models and original is not None and outcome_of_users(original, self.example):
                if isinstance(error.__context__, UnsupportedError):  # Dynamo wraps and extends it
                    raise UnsupportedError(first_line(error.__context__)) from None
                raise unfaithful(f"{line_of(error)} raises {first_line(error)}") from error
            raise
        if original is not None:
            example = prepared.example
            smallest = space.shapes_at(space.with_fewest_rows(example.point))
            # A value that has frozen in the copy may still be the example's own.
            other = samples.varied(samples.resized(example.call, smallest))
            proof = functools.partial(prove_copy, original, self.model, prepared.exact_tolerance)
            if not proof(other) or prepared.effects.largest_tensor < _QUICK_ELEMENTS:
                proof(example.call, example.expected)
            effects, self.original = prepared.effects, None
            own_state = (*effects.attributes, *effects.weights)
            self.origin = Origin(original, effects.names_read, own_state)
        return prepared

    def check_shapes(self, options: Options) -> None:
        prepared = PreparedModel.of(self, options.settings, self.ranges_for(options.shapes).space)
        try:
            specialisations(prepared)
        except (CaptureError, TraceMismatchError):
            # It converts in parts, at any size that the model takes.
            list(prepared.inputs_to_check(None))

    def error_by_module(self, context: Context, compiled: Compiled) -> list[LayerError]:
        if compiled.host:
            return SiteModels(self.model, scratch_copy).error_by_module(context, compiled)
        return self.errors_in(context, compiled.variants)

    def baseline(self, device: torch.device) -> Baseline:
        # It runs outside any sandbox, so it must not borrow the user's weights.
        model = offloading.restored(self.offloaded().model, {self.device: device})
        return Baseline("torch", "eager torch", model)

    def offloaded(self) -> ModuleSource:
        if self.device == CPU or self.is_offloaded:
            return self
        if self.on_host is None:
            self.on_host = offloading.offloaded(self.model)
        return replace(self, model=self.on_host, effects=None, is_offloaded=True)

    def on_its_devices(self) -> ModuleSource:
        if not self.is_offloaded:
            return self
        model = offloading.restored(self.model, borrows=True)
        return replace(self, model=model, is_offloaded=False)


def _place_like(ours: nn.Module, model: nn.Module) -> None:
    """Undo any cast or move of the model's weights, as training may have made."""
    known = weights_of(ours)
    for path, x in weights_of(model).items():
        if path in known and is_dense(x):
            x.data = x.detach().to(offloading.home_of(known[path]), known[path].dtype)


def _attributes_of(model: nn.Module) -> dict[str, Any]:
    """Return the plain attributes, and the properties that the code around a model reads."""
    owner: Any = model.owner if isinstance(model, CallableModule) else model
    found = plain_attributes(owner) if owner is not None else {}
    for name in MODEL_PROPERTIES:
        if isinstance(getattr(type(owner), name, None), property):
            with contextlib.suppress(Exception):  # a property may raise anything
                found[name] = getattr(owner, name)
    return found


def _lost_effects(effects: SideEffects) -> Iterator[str]:
    if effects.attributes:
        yield (
            f"forward sets {', '.join(effects.attributes[:3])}, which no later result depends on; "
            "the converted module does not."
        )


def _unused_choices(settings: Settings, report: Report) -> Iterator[str]:
    for option in ("torch_ops", "fp32_ops"):
        for op in getattr(settings, option):
            chosen = Selection(op_patterns(op))
            if not any(chosen.has_op(row.op) for row in report.ops):
                yield f"{option} names {op}, which the model does not use."
