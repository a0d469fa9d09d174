"""One conversion from start to finish."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from nbtrt import chatter
from nbtrt.build.machine import this_machine
from nbtrt.build.preflight import choose_target
from nbtrt.capture.snapshot import plain_attributes
from nbtrt.errors import CaptureError, OptionError, UnsupportedError
from nbtrt.job import Job, Progress, start_job
from nbtrt.onnx_file.conversion import FileConversion
from nbtrt.onnx_file.source import OnnxSource
from nbtrt.planning.by_parts import PartwiseConversion
from nbtrt.planning.subject import Subject
from nbtrt.planning.whole import WholeConversion
from nbtrt.report import Report
from nbtrt.report_text import percent, precision_text
from nbtrt.runtime.converted import Converted
from nbtrt.selection import Selection, op_patterns
from nbtrt.settings import Settings
from nbtrt.shapes.space import ShapeSpace, learn, resolve
from nbtrt.source import Source

NOTHING_CONVERTED = (
    "NOTHING RUNS IN TENSORRT: the module has no engine, and will be no faster than torch."
)
_LOG_LINES = 2000
_EXPECTED_SHARE = 0.9  # of FLOPs, at the precision asked for


def space_for(source: Source, shapes: Any) -> ShapeSpace:
    """Where `shapes` is silent about an input, the example calls decide."""
    learnt = learn([call.shapes for call in source.calls]) if len(source.calls) > 1 else {}
    profiles = [learnt | profile for profile in source.profiles_from(shapes) or [{}]]
    return resolve(profiles, source.calls[0].shapes)


def run_conversion(
    source: Source,
    shapes: Any,
    settings: Settings,
    progress: Progress | None = None,
    report_only: bool = False,
) -> Converted:
    started = time.perf_counter()
    if settings.precision == "int8" and not source.calibration:
        raise OptionError(
            "INT8 needs data to set its scales from. Pass calibration= (--calibration $loader): a "
            "DataLoader or any iterable of inputs like those that the model will see."
        )
    target = choose_target(this_machine(), settings, source.dtypes, source.home)
    space = space_for(source, shapes)
    with start_job(settings, target, progress) as job:
        if isinstance(source, OnnxSource):
            converted = FileConversion(job, source, space).run(report_only)
        else:
            converted = _convert_module(job, source.at_home(), space)
    report = replace(converted.report, precision=settings.precision)
    notices = [*source.notices, *report.notices, *_missed_precision(settings, report)]
    if not isinstance(source, OnnxSource):
        notices = [NOTHING_CONVERTED] * (not converted.body.engines) + notices
        notices += _unused_choices(settings, report)
    converted.report = replace(
        report,
        shapes=tuple(converted.contract.space.as_text()),
        precision=next(iter(report.precision_shares)),
        builder=target.builder,
        executor=target.executor,
        hardware=target.hardware,
        notices=tuple(dict.fromkeys(notices)),
        log=tuple(dict.fromkeys(job.log))[-_LOG_LINES:],
        builds=job.builder.builds,
        seconds=time.perf_counter() - started,
    )
    converted.source = source.parked()
    return converted


def _convert_module(job: Job, source: Source, space: ShapeSpace) -> Converted:
    with job.stage("capture"):
        subject = Subject.of(source, job.settings, space)
    converted = why = None
    try:
        converted = WholeConversion(job, subject).run()
    except CaptureError as error:
        why = str(error)
    if converted is not None:
        notices = (*converted.report.notices, *_lost_effects(subject))
        converted.report = replace(converted.report, notices=notices)
    elif job.settings.fallback:
        converted = PartwiseConversion(job, subject, str(why)).run()
    else:
        raise UnsupportedError(
            f"The model cannot be captured as one graph: {why}. Change that line, narrow the "
            "ranges, or leave out fallback=False (--no-fallback) to convert its submodules and "
            "keep the Python around them."
        )
    converted.attributes = plain_attributes(source.module)
    return converted


def _missed_precision(settings: Settings, report: Report) -> Iterator[str]:
    asked, share = settings.precision, report.precision_shares.get(settings.precision, 0.0)
    if asked != "fp32" and share < _EXPECTED_SHARE:
        yield (
            f"Only {percent(share)} of FLOPs run in {asked}, the precision asked for: the model is "
            f"{precision_text(report)}. The report gives each op's precision, and why it was kept."
        )


def _lost_effects(subject: Subject) -> Iterator[str]:
    if names := subject.effects.attributes:
        yield f"forward sets {', '.join(names[:3])}; the converted module does not."
    if subject.effects.changes_arguments:
        yield "forward changes an object that it is given; the converted module leaves it as it is."


def _unused_choices(settings: Settings, report: Report) -> Iterator[str]:
    for option in ("torch_ops", "fp32_ops"):
        for op in getattr(settings, option):
            chosen = Selection(op_patterns(op))
            if not any(chosen.has_op(row.op) for row in report.ops):
                yield f"{option} names {op}, which the model does not use."


def check_shapes(source: Source, shapes: Any, settings: Settings) -> ShapeSpace:
    """Raise the ShapeError that a conversion to these shapes would, without building."""
    space = space_for(source, shapes)
    settings = replace(settings, resize_example=True, fp32_ops=(), fp32_modules=())
    with chatter.collect([]), torch.inference_mode(False):
        subject = Subject.of(source.at_home(), settings, space)
        if not isinstance(source, OnnxSource):
            # What cannot be captured converts by parts, at any size that the model takes.
            with contextlib.suppress(CaptureError):
                return subject.traced()[0].space
        list(subject.checklist(None))
    return space
