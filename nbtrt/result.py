"""`Result`: what a conversion built, and the job that built it. Every feature works on this."""

from __future__ import annotations

import functools
import io
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch

from nbtrt.backend import activations
from nbtrt.backend.cuda_errors import entry_point
from nbtrt.backend.engine import Engine
from nbtrt.core.errors import FileError, OptionError
from nbtrt.core.files import as_path
from nbtrt.core.notices import Notice, of_kind
from nbtrt.core.progress import Progress, shown
from nbtrt.core.report import Report
from nbtrt.core.report_rows import LayerError
from nbtrt.core.settings import Settings, choice
from nbtrt.core.warning import warn
from nbtrt.deployment.storage import archive
from nbtrt.ir.quantised import FORMATS
from nbtrt.runtime.compiled import Compiled, CompiledModel
from nbtrt.runtime.gate import Gate
from nbtrt.runtime.origin import Origin, changed_since
from nbtrt.sandbox import offloading
from nbtrt.sandbox.following import Follower
from nbtrt.verify import kept_samples

if TYPE_CHECKING:  # loading a file must not import the converter
    from nbtrt.conversion.job import Job
    from nbtrt.conversion.source import ModelSource


@dataclass(eq=False)
class Result:
    """The engines that a conversion built, and the job that can build them again.

    A `TRTModule` and an accelerated object each wrap one. A loaded result has no job.
    """

    compiled: Compiled
    job: Job | None = None

    def __post_init__(self) -> None:
        # Of a converted module: what it has seen of the original's mutable weights, and those
        # that have changed since the job's snapshot.
        self._follower = self.source.follower.fork() if self.source else Follower()
        self._newer: dict[str, Any] = {}
        self.gate = Gate()  # that its calls pass, if it has mutable weights

    @classmethod
    def of(cls, job: Job, progress: Progress | None = None, **how: Any) -> Result:
        """Run a job, and return its result. `how` goes to `Job.run`."""
        kept, compiled = job.run(progress, **how)
        return cls(compiled, kept)

    @property
    def report(self) -> Report:
        """The report, with the calls that have missed the engines and any change to the model."""
        report = self.compiled.current_report()
        if self.origin and (change := self.origin.change()):
            notice = Notice(changed_since(report.model, change), "original_changed")
            return replace(report, notices=(notice, *report.notices))
        return report

    def change(self) -> str:
        """Say how the model differs by now from what the engines have built in, if it does."""
        if self.model or self.compiled.host is None:
            return self.origin.change() if self.origin else ""
        return next(filter(None, (p.staleness() for p in self.compiled.host.parts.values())), "")

    @property
    def origin(self) -> Origin | None:
        """The watch on the user's own model, of which `model` is a snapshot."""
        return self.source.origin if self.source else None

    @property
    def original_on(self) -> Callable[[torch.device], Any] | None:
        """A function that puts the snapshot on a device, to run in torch; None if it was loaded."""
        source = self.source
        return (lambda device: source.baseline(device).model) if source else None

    @property
    def model(self) -> CompiledModel | None:
        """The engines as a callable model; None for the result of `accelerate`."""
        return self.compiled if isinstance(self.compiled, CompiledModel) else None

    @property
    def source(self) -> ModelSource | None:
        """The copy of the original that `model` was converted from, unless it was loaded."""
        return cast("ModelSource", self.job.subject) if self.job and self.model else None

    def with_live_weights(self, run: Callable[..., Any], *args: Any) -> Any:
        """Make a call with the present mutable weights, which no `load_state_dict` may disturb."""
        with self.gate:
            self.follow()
            return run(*args)

    def follow(self) -> None:
        """Bring the mutable weights up to date with the model that holds them."""
        if (origin := self.origin) and origin.live:
            self._follower.follow(origin.live_values(), self.set_live)

    def set_live(self, values: Mapping[str, Any]) -> None:
        """Give a converted module's mutable weights these values."""
        cast(CompiledModel, self.compiled).set_live(values)
        self._newer |= values

    def borrowed(self) -> list[Any]:
        """Return each reference that it has to one of the original's own mutable weights."""
        earlier = self.source.follower.latest_values if self.source else ()
        return [*self._follower.latest_values, *self._newer.values(), *earlier]

    def up_to_date(self) -> Result:
        """Return this result, with the present mutable weights in its programs and in its job."""
        self.follow()
        for part in self.compiled.host.parts.values() if self.compiled.host else ():
            part.suited()
        if self._newer and self.job and (source := self.source):
            subject = replace(source.with_values(self._newer), follower=self._follower.fork())
            self.job, self._newer = replace(self.job, subject=subject), {}
        return self

    def own_job(self) -> Job:
        """Return the job, or raise if there is none."""
        self.up_to_date()
        if self.job is None:
            raise OptionError(
                "This was loaded from a file, which does not hold the original model. Convert or "
                "accelerate the original, with the options that you want."
            )
        return self.job

    @entry_point("Converting")
    def rebuilt(
        self, options: Mapping[str, Any], progress: Progress | None = None, add_misses: bool = False
    ) -> Result:
        """Build again with some options changed, and if asked, for the calls that missed too."""
        job = self.own_job().with_calls(self.compiled.missed_calls if add_misses else {})
        precision = choice("precision", options.get("precision", job.options.settings.precision))
        with shown(progress, is_long=precision in FORMATS) as progress:
            result = Result.of(job.changed(options, progress), progress)
        for notice in of_kind(result.report.notices, "original_changed"):
            warn(notice)
        return result

    @entry_point("Refitting")
    def refitted(self, source: Any, calibration: Any, progress: Progress | None = None) -> Result:
        """Build for the weights of `source`, or of the original. This result stays as it is."""
        from nbtrt.conversion.refitting import refitted  # not needed to load

        if self.job is None:
            mutable = " Its mutable weights can be set by load_state_dict." * bool(
                self.compiled.settings.mutable
            )
            raise OptionError(
                "This was loaded from a file, which does not hold the model and the calls that a "
                "refit needs. Load the new weights into the model, and convert or accelerate "
                f"that; the result can be refitted from then on.{mutable}"
            )
        with shown(progress, is_long=self.job.options.settings.precision in FORMATS) as progress:
            job, compiled = refitted(self.job, self.compiled, source, calibration, progress)
        for notice in of_kind(compiled.report.notices, "refit"):
            warn(notice)
        return Result(compiled, job)

    @entry_point("Checking the shapes")
    def check_shapes(self, shapes: Any) -> None:
        """Raise the error that a rebuild for these shapes would, without building."""
        self.own_job().changed({"shapes": shapes}).check_shapes()

    def error_by_module(self) -> list[LayerError]:
        """Measure the error after each submodule, in running order."""
        return self.own_job().error_by_module(self.compiled)

    @entry_point("Making the samples")
    def _to_write(self, samples: int | None) -> Compiled:
        compiled = self.up_to_date().compiled
        for site, part in compiled.host.parts.items() if compiled.host and not self.model else ():
            if why := part.staleness():
                raise FileError(
                    f"{site} has changed since its engines were built: {why}. Call nbtrt.refit "
                    "on it, or save what nbtrt.rebuild returns."
                )
        originals = self.job.subject.originals(compiled) if self.job else None
        return replace(compiled, samples=kept_samples.chosen(compiled, samples, originals))

    def save(self, path: str | os.PathLike[str], samples: int | None = None) -> None:
        """Write the result as one file, with up to `samples` real calls to check it on later."""
        archive.write(self._to_write(samples), path)

    def export(
        self,
        folder: str | os.PathLike[str],
        format: str = "plans",
        *,
        samples: int | None = None,
        rename: Mapping[str, str] | None = None,
        outputs: Sequence[str] | None = None,
        module: str | None = None,
        batching: bool = True,
        backend: str = "auto",
    ) -> Path:
        """Write plain plans, or a model for Triton."""
        from nbtrt.deployment.exporting import check_folder, write_export  # not needed to load

        check_folder(as_path(folder), self.source.files if self.source else ())
        return write_export(
            self._to_write(samples), folder, format, rename, outputs, module, batching, backend
        )

    @entry_point("Copying the engines")
    def __deepcopy__(self, memo: dict[int, Any]) -> Result:
        # Plans and weights never change, so the copy shares them; executors and state are its own.
        swap = functools.partial(Engine.clone, blocks=activations.by_device())
        self.up_to_date()
        return replace(self, compiled=self.compiled.clone(swap, self.compiled.device))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the saved file, and beside it any module whose Python is kept."""
        code = offloading.offloaded(self.up_to_date().compiled.code())
        return unpickled, (bytes(archive.to_buffer(self.compiled)), code)


def unpickled(file: bytes, code: Any) -> Result:
    """Rebuild a `Result` from its pickled parts. Users' pickles name this function."""
    # An accelerated object's weights are in the same pickle, and so need no check.
    return Result(archive.read(io.BytesIO(file), Settings(), code, checks_weights=False))
