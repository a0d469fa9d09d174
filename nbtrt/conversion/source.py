"""The base of the subjects of `convert`, which come with example calls: modules and ONNX files."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from nbtrt.conversion.context import Context
from nbtrt.conversion.data import blaming_bad_batches, read_calibration
from nbtrt.conversion.ranges import ModuleRanges, ranges_of_module, with_axes_changed
from nbtrt.conversion.reference_model import ReferenceModel
from nbtrt.conversion.subject import Subject
from nbtrt.core.errors import OptionError, ShapeError
from nbtrt.core.progress import Progress
from nbtrt.core.settings import Options
from nbtrt.runtime.compiled import Compiled, CompiledModel
from nbtrt.runtime.origin import Origin
from nbtrt.sandbox.following import Follower
from nbtrt.shapes.proposals import Proposed, in_steps
from nbtrt.shapes.recording import Recording
from nbtrt.shapes.spec import Spec, parse_profiles
from nbtrt.verify.kept_samples import Original


class Baseline(NamedTuple):
    """The original model as a benchmark times it, with the labels for its row."""

    name: str
    executor: str
    model: Callable[..., Any]


@dataclass(eq=False)
class ModelSource(ReferenceModel, Subject):
    """A private copy of a model, with its example calls, for which the user gives the shapes."""

    has_example = True

    notices: list[str] = field(default_factory=list)
    seen: Recording | None = None  # real calls, for the shape editor
    origin: Origin | None = None  # the watch on the user's own model
    follower: Follower = field(
        default_factory=Follower
    )  # has seen its mutable weights of that time

    @property
    def files(self) -> list[Path]:
        """The files that the model was read from, which no output may replace."""
        return []

    @abc.abstractmethod
    def convert(self, context: Context, ranges: ModuleRanges, report_only: bool) -> CompiledModel:
        """Build and verify the engines for these ranges."""

    @abc.abstractmethod
    def baseline(self, device: torch.device) -> Baseline:
        """Return the original on that device, with weights of its own."""

    def with_values(self, values: Mapping[str, Any]) -> ModelSource:
        """Return the subject with these values for its mutable weights."""
        return self

    def under(self, options: Options) -> tuple[Subject, Options]:
        if options.on_miss != "torch" or options.profiles != 1:
            raise OptionError(
                "on_miss and profiles (--on-miss, --profiles) are for a method or a pipeline, "
                "under nbtrt.accelerate. Leave them out: a converted module raises on a call "
                "outside its ranges, and takes its profiles from shapes=."
            )
        return self, options

    def calibrated_on(self, data: Any, sets_scales: bool, progress: Progress | None) -> Subject:
        return replace(
            self, calibration=read_calibration(self.example, data, sets_scales, progress)
        )

    def ranges_for(self, shapes: Any) -> ModuleRanges:
        """Resolve the user's shapes. Where they are silent, the example calls decide."""
        given = self.profiles_from(self.for_the_example(shapes))
        return ranges_of_module([call.shapes for call in self.calls], given)

    def changed_shapes(self, built: Any, given: Any) -> Any:
        return with_axes_changed(parse_profiles(built), given, self.example.shapes)

    def compile(
        self, context: Context, options: Options, report_only: bool
    ) -> tuple[Compiled, Any]:
        shapes, ranges = options.shapes, self.ranges_for(options.shapes)
        with blaming_bad_batches(self.model, self.example, self.calibration):
            try:
                compiled = self.convert(context, ranges, report_only)
            except ShapeError:
                # The model may take only sizes in the steps that its calls show, as a U-Net does.
                is_recording = isinstance(shapes, Recording)
                proposed = self.for_the_example(shapes).profiles() if is_recording else shapes
                if (stepped := in_steps(proposed)) is None:
                    raise
                compiled = self.convert(context, self.ranges_for(stepped), report_only)
        space = compiled.guard.space
        compiled.report = replace(compiled.report, shapes=tuple(space.as_text()))
        compiled.example = self.example
        return compiled, ModuleRanges(space, ranges.of_parts).as_text()

    def originals(self, compiled: Compiled) -> Iterator[Original]:
        yield Original(self.on_its_devices().model, [*self.calls, *self.calibration])

    def profiles_from(self, shapes: Any) -> list[dict[str, Spec]]:
        """Parse the user's shapes into specs by argument name."""
        return parse_profiles(shapes)

    def for_the_example(self, shapes: Any) -> Any:
        """Drop from recorded shapes the tensors that this form of call lacks."""
        own = self.example.shapes
        if isinstance(shapes, Recording):
            return shapes.like(own) or shapes
        profiles = shapes if isinstance(shapes, list | tuple) else [shapes]
        if not (profiles and all(isinstance(profile, Proposed) for profile in profiles)):
            return shapes
        return [{n: x for n, x in p.items() if n in own or n not in p.optional} for p in profiles]
