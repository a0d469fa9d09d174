"""Converts the largest submodules that can be captured, and keeps the Python around them."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from nbtrt import torch_private
from nbtrt.calls import Call
from nbtrt.capture.snapshot import scratch_copy
from nbtrt.errors import AccuracyError, CaptureError, InputError, ShapeError
from nbtrt.job import Job
from nbtrt.planning import refusals
from nbtrt.planning.observing import Census, Uses, outermost_calls, take_census
from nbtrt.planning.partition import is_too_small
from nbtrt.planning.rows import refused_row
from nbtrt.planning.subject import Subject
from nbtrt.planning.whole import WholeConversion
from nbtrt.report import Accuracy, OpRow, Report, SegmentRow, merged
from nbtrt.report_text import format_shapes
from nbtrt.runtime.converted import Converted
from nbtrt.runtime.stitched import Stitched
from nbtrt.selection import is_inside
from nbtrt.shapes import samples
from nbtrt.shapes.ranges import corner
from nbtrt.shapes.space import learn, resolve
from nbtrt.source import Source
from nbtrt.verify.checking import Tally, affordability, unverified_notes
from nbtrt.verify.compare import compare
from nbtrt.verify.reference import Sample, outcome_of
from nbtrt.verify.tolerance import arithmetic, tolerance_for

_MOST_VARIANTS = 8


class PartwiseConversion:
    def __init__(self, job: Job, subject: Subject, why: str) -> None:
        self.job, self.subject, self.module = job, subject, subject.source.module
        self.checklist = subject.checklist(None)
        self.parts: dict[str, list[Converted]] = {}
        self.uncaptured = {"": why}
        self.small: set[str] = set()
        self.unreached: list[str] = []

    def run(self) -> Converted:
        job, subject = self.job, self.subject
        self._convert_parts()
        body = Stitched(scratch_copy(self.module), self.parts, subject.source.home)
        converted = Converted(
            subject.contract(job.target.device), body, Report("", ()), job.target, job.settings
        )
        with job.stage("verify"):
            accuracy = self._verify(converted) if job.settings.verify else Accuracy()
            census = take_census(self.module, subject.example.call, self.parts)
        converted.report = Report(
            subject.source.name,
            merged(self._rows(census)),
            tuple(self._segments(census)),
            accuracy,
            notices=tuple(self._notices()),
        )
        return converted

    # --- Finding the parts

    def _convert_parts(self) -> None:
        subject = self.subject
        with self.job.stage("capture"):
            calls = [sample.call for sample in self.checklist]
            calls += self._one_axis_at_a_time()
        # These reach branches that the example does not take.
        calls += [samples.scaled(calls[0], factor) for factor in (-1, 0, 30)]
        calibration = [call.placed_like(calls[0]) for call, _ in subject.calibration]
        while True:
            settled = {*self.uncaptured, *self.small}
            candidates = [
                path
                for path, _ in self.module.named_modules()
                if path not in settled
                and not any(is_inside(path, done) for done in (*self.parts, *self.small))
            ]
            with self.job.stage("capture"):
                found = outermost_calls(self.module, candidates, calls, calibration)
            if not found:
                self.unreached = [
                    p
                    for p in candidates
                    if next(self.module.get_submodule(p).parameters(False), None) is not None
                ]
                return
            for path, forms in found.items():
                self._convert_part(path, forms)

    def _one_axis_at_a_time(self) -> list[Call]:
        """A model that resizes its input gives its parts new shapes only at a new aspect ratio."""
        subject = self.subject
        is_affordable = affordability(subject.space, subject.example.point, None)
        points = [
            corner(profile, others) | {name: getattr(profile[name], own)}
            for profile in subject.space.profiles
            for name in (profile if len(profile) > 1 else ())
            for own, others in (("max", "min"), ("min", "max"))
        ]
        distinct = {str(point): point for point in points if is_affordable(point)}
        return [subject.range_check().sample(point).call for point in distinct.values()]

    def _convert_part(self, path: str, forms: list[Uses]) -> None:
        if self.subject.kept.has_module(path) or self._is_small(path, forms[0]):
            self.small.add(path)
            return
        try:
            variants = [v for uses in forms[:_MOST_VARIANTS] for v in self._variants(path, uses)]
        except (CaptureError, ShapeError) as error:
            self.uncaptured[path] = str(error)
            return
        except AccuracyError as error:
            raise AccuracyError(f"In the submodule {path}, converted by itself: {error}") from None
        self.parts[path] = variants

    def _submodule(self, path: str) -> Any:
        module = scratch_copy(self.module.get_submodule(path))
        torch_private.clear_forward_hooks(module)  # they still run, around the converted forward
        return module

    def _is_small(self, path: str, uses: Uses) -> bool:
        with self.job.stage("capture"):
            census = take_census(
                self._submodule(path), next(iter(uses.first_of_shape.values())), ()
            )
        return is_too_small(event.site for event in census.events if isinstance(event, tuple))

    def _variants(self, path: str, uses: Uses) -> list[Converted]:
        calls = list(uses.first_of_shape.values())
        try:
            return [self._convert(path, calls, uses.calibration, [learn(uses.shapes)])]
        except (CaptureError, ShapeError):
            # A head that serves several feature maps may hold for each size but not between them.
            is_static = not self.subject.space.profiles[0]
            if not (is_static and 1 < len(calls) <= _MOST_VARIANTS):
                raise
        return [
            self._convert(
                path, [call], [c for c in uses.calibration if c.shapes == call.shapes], []
            )
            for call in calls
        ]

    def _convert(
        self, path: str, calls: list[Call], calibration: list[Call], specs: Any
    ) -> Converted:
        job, outer = self.job, self.subject
        if job.settings.precision == "int8" and not calibration:
            raise CaptureError("the calibration data never reaches it")
        if written := [
            n for n in (*outer.effects.attributes, *outer.effects.buffers) if is_inside(n, path)
        ]:
            raise CaptureError(f"the model changes {written[0]} as it runs")
        source = Source(self._submodule(path), calls, calibration)
        space = resolve(specs, calls[0].shapes)
        with job.stage("capture"):
            subject = Subject.of(
                source, job.settings, space, (outer.kept.within(path), outer.pinned.within(path))
            )
        effects = subject.effects
        if effects.attributes or effects.buffers or effects.changes_arguments:
            changed = ", ".join([*effects.attributes, *effects.buffers][:3]) or "its arguments"
            raise CaptureError(f"forward changes {changed}, which the Python around it may read")
        return WholeConversion(job, subject).run()

    # --- Checking the whole

    def _verify(self, converted: Converted) -> Accuracy:
        job = self.job
        name = arithmetic(job.settings, self.subject.source.dtypes, job.target.gpu is not None)
        tolerance = tolerance_for(job.settings, name)
        tally = Tally(tolerance, self.subject.judge(tolerance))
        for sample in self.checklist.on(job.target):
            outcome, comparison = tally.run(converted.twin(sample.engine), sample)
            note = None
            if comparison.mismatch and outcome:
                expected = self._given_the_parts(sample, tally)
                comparison = tally.compare(outcome.result, sample, expected)
                note = "The Python around the engines picks among near-ties, which count as equal."
            if comparison.mismatch:
                raise AccuracyError(
                    f"On {sample.label} ({format_shapes(sample.call.shapes)}) in "
                    f"{job.target.executor}, {comparison.mismatch}. Keep the submodule behind it "
                    "in torch with torch_modules= (--torch-modules); converted: "
                    f"{', '.join(self.parts)}."
                )
            tally.add(sample, comparison, note)
        return tally.accuracy(
            job.target.executor, self.checklist.notes, unverified_notes(converted.body.engines)
        )

    def _given_the_parts(self, sample: Sample, tally: Tally) -> Any:
        """The original's result when each part, if it is within tolerance, returns its engine's."""
        module = scratch_copy(self.module)
        for path, variants in self.parts.items():
            part = module.get_submodule(path)

            def forward(
                *args: Any, own: Any = part.forward, variants: Any = variants, **kwargs: Any
            ) -> Any:
                call = Call(variants[0].contract.signature, args, kwargs).copy()
                result = own(*args, **kwargs)
                for variant in variants:
                    with contextlib.suppress(InputError):
                        theirs = variant(*call.args, **call.kwargs)
                        return (
                            result if compare(theirs, result, tally.tolerance).mismatch else theirs
                        )
                return result

            part.forward = forward
        return outcome_of(module, sample.call).result

    # --- The report

    def _refusal(self, site: Any) -> refusals.Refusal:
        if self.subject.kept(site):
            return refusals.kept_by(self.subject.kept, site)
        if any(is_inside(site.module, path) for path in self.small):
            return refusals.TOO_SMALL
        owner = max((path for path in self.uncaptured if is_inside(site.module, path)), key=len)
        return refusals.Refusal(
            f"it is in the Python of {owner or 'the model'}, which cannot be captured",
            "Tensor code converts once it is in a submodule of its own, apart from that cause.",
            self.uncaptured[owner],
        )

    def _rows(self, census: Census) -> Iterator[OpRow]:
        for event in census.events:
            if isinstance(event, tuple):
                row = refused_row(event.site, self._refusal(event.site), event.flops)
                yield replace(row, precision=event.precision)
        calls = Counter(event for event in census.events if isinstance(event, str))
        for path, variants in self.parts.items():
            report = variants[0].report
            total = sum(row.flops for row in report.ops)
            scale = census.part_flops[path] / total if total else 0.0
            for row in report.ops:
                module = ".".join(filter(None, (path, row.module)))
                yield replace(
                    row,
                    module=module,
                    count=row.count * max(calls[path], 1),
                    flops=row.flops * scale,
                )

    def _segments(self, census: Census) -> Iterator[SegmentRow]:
        shown: set[str] = set()
        for is_part, run in itertools.groupby(
            [*census.events, *self.parts], lambda e: isinstance(e, str)
        ):
            events: list[Any] = list(run)
            if not is_part:
                ends = [
                    " in ".join(filter(None, (site.op, site.module)))
                    for site in (events[0].site, events[-1].site)
                ]
                yield SegmentRow("torch", len(events), sum(e.flops for e in events), *ends)  # type: ignore[arg-type]
                continue
            for path in (p for p in dict.fromkeys(events) if p not in shown):
                shown.add(path)
                for segment in (s for variant in self.parts[path] for s in variant.report.segments):
                    yield replace(segment, first=f"{path}: {segment.first}")

    def _notices(self) -> Iterator[str]:
        yield (
            f"The model cannot be captured whole: {self.uncaptured['']}. Its own Python runs "
            f"around {len(self.parts)} converted submodule(s); one that meets a shape it has not "
            "seen runs in torch."
        )
        if self.unreached:
            yield (
                f"No call of {', '.join(self.unreached[:5])} was seen, so it stays in torch. To "
                "convert it, add an example call that reaches it."
            )
        for path, variants in self.parts.items():
            yield from (f"{path}: {notice}" for notice in variants[0].report.notices)
