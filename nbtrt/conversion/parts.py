"""Converts the outermost modules that can be captured, and keeps the Python around them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from nbtrt.conversion.call_log import CallLog, Form
from nbtrt.conversion.context import Context
from nbtrt.conversion.decoding_ranges import source_lengths
from nbtrt.conversion.exploring import Failure, calls_inside
from nbtrt.conversion.op_trace import OpTrace
from nbtrt.conversion.parts_report import PartsFound, parts_report
from nbtrt.conversion.recorder import Recorder
from nbtrt.conversion.site import PartRanges, SiteConverter
from nbtrt.conversion.specialised import joined_accuracy
from nbtrt.conversion.whole_run import RunMismatch
from nbtrt.conversion.workload import Workload
from nbtrt.core.bisection import fewest_that_suffice
from nbtrt.core.errors import AccuracyError, OptionError, ShapeError, UnsupportedError
from nbtrt.core.settings import Settings
from nbtrt.precision.recipe import recipe_for
from nbtrt.runtime.compiled import Compiled
from nbtrt.runtime.dispatch import Dispatch, Site
from nbtrt.sandbox.isolation import sandbox
from nbtrt.sandbox.running import as_called
from nbtrt.sandbox.state import Change

_FP16_NORM = 2e-3  # float16 itself errs by nearly this share of a norm
_TRIES = 12  # of the whole run, in the search for the parts that need float32


class PartsConversion:
    """Converts each site by itself, and then checks the whole. If that is off, it tries again.

    `trace` lists what the real calls ran, once `run` has returned.
    """

    trace: OpTrace

    def __init__(self, context: Context, workload: Workload, asked: PartRanges) -> None:
        self._context, self._workload, self._asked = context, workload, asked
        self._found = PartsFound()
        self._settings = context.settings  # of the parts, which may have to be held closer
        self._changes: dict[str, list[Change]] = defaultdict(list)

    def run(self) -> Compiled:
        """Convert, and return the whole with its report."""
        context, workload, found = self._context, self._workload, self._found
        while True:
            self._convert_sites()
            sites = {site: self._dispatch_of(site) for site in found.built}
            compiled = workload.assemble(context, sites, next(found.failure_notices(), ""))
            compiled.partial_sites = frozenset(found.failed.keys() & sites.keys())
            reports = [each.report for built in found.built.values() for each in built]
            try:
                accuracy = workload.verify(context, compiled, joined_accuracy(reports))
                break
            except RunMismatch as mismatch:
                self._retry_closer(mismatch)
        with context.stage("capture"):
            self.trace = workload.trace(compiled)
            if compiled.sites and not (self.trace.sites or workload.subject.has_example):
                raise OptionError(
                    "The run reached no engine when it was repeated, so nothing was checked. "
                    "nbtrt calls it several times, so it must not use up an iterator or a "
                    "generator: put the batches in a list first."
                )
            laps = workload.timer(*workload.hosted(compiled))(in_torch=True)
        order = dict.fromkeys([*self.trace.sites, *compiled.sites])
        compiled.sites = {site: compiled.sites[site] for site in order}
        report = parts_report(workload, context.settings, found, self.trace, laps)
        calls = (
            tuple(
                self.trace.calls[id(v.program.graph), n] for n in range(len(v.guard.space.profiles))
            )
            for v in compiled.variants
        )
        compiled.report = replace(report, accuracy=accuracy, part_calls=tuple(calls))
        return compiled

    def _dispatch_of(self, site: Site) -> Dispatch:
        built = self._found.built.get(site, ())
        return Dispatch(tuple(variant for each in built for variant in each.variants))

    # --- Finding the parts

    def _convert_sites(self) -> None:
        """Convert the outermost site first. Where a form fails, go on with the sites inside it."""
        found = self._found
        found.failed.clear()
        with self._context.stage("capture"):
            pending, failures, recorder = self._workload.first_calls(self._context)
        self._note_changes(recorder)
        found.outermost = {*pending, *(failure.site for failure in failures)}
        self._look_inside(failures, pending)
        self._asked.source_lengths = source_lengths(pending, self._workload.subject.extra_calls)
        while pending:
            site = min(
                pending, key=lambda s: (bool(s.path) + s.path.count("."), s.method == "forward")
            )
            for call in self._workload.subject.extra_calls.get(site, ()):
                pending.add(site, Form.of(call))
            self._look_inside(self._convert_site(site, pending.pop(site).values()), pending)
        if unused := self._asked.wanted.keys() - self._asked.used:
            raise ShapeError(
                f"A shape is given for {min(unused)}, but no part has an input or an axis of that "
                f"name. Choose among {', '.join(sorted(self._asked.known))}. An axis takes one "
                "range, such as '1:16'."
            )

    def _convert_site(self, site: Site, forms: Iterable[Form]) -> list[Failure]:
        found, models = self._found, self._workload.sites
        settings = models.settings_at(site, self._settings_for(site))
        found.reached.add(site)
        new = [form for form in forms if not self._is_served(site, form)]
        if "" in settings.torch_modules or not new:
            return []
        converter = SiteConverter(
            replace(self._context, settings=settings),
            site,
            models.model_at(site),
            self._asked,
            self._changes[site.path],
            has_own_data=bool(self._workload.subject.calibration),
        )
        built, failures = converter.convert(new)
        if built:
            found.built.setdefault(site, []).extend(built)
        return failures

    def _settings_for(self, site: Site) -> Settings:
        is_wide = site in self._found.in_float32
        return replace(self._context.settings, precision="fp32") if is_wide else self._settings

    def _is_served(self, site: Site, form: Form) -> bool:
        """Return whether the site has engines for these calls already."""
        dispatch = self._dispatch_of(site)
        with as_called(form.calls[0]):
            return all(dispatch.variant_for(call.args, call.kwargs) for call in form.calls)

    def _look_inside(self, failures: list[Failure], pending: CallLog) -> None:
        """Add to `pending` the calls that the failed forms make of the sites inside them."""
        for failure in failures:
            self._found.failed.setdefault(failure.site, failure.why)
            if not self._context.settings.fallback:
                raise UnsupportedError(
                    f"{next(self._found.failure_notices())} Change that, or leave out "
                    "fallback=False (--no-fallback) to convert what lies inside it."
                )
            if failure.site in self._found.outermost:
                failure = failure.with_other_branches()
            with self._context.stage("capture"):
                copy = self._workload.private_copy()
                recorder = Recorder(copy, self._found.failed, self._context.settings.mutable)
                method = self._workload.method_at(copy, recorder.modules, failure.site)
                with sandbox(method, copy) as box:
                    pending.merge(calls_inside(failure, box, recorder))
            self._note_changes(recorder)

    def _note_changes(self, recorder: Recorder | None) -> None:
        for path, changes in recorder.changes.items() if recorder else ():
            self._changes[path] += changes

    # --- When the whole is off

    def _retry_closer(self, mismatch: RunMismatch) -> None:
        """Drop the parts that are too coarse, to convert them more exactly; or else raise."""
        found, settings = self._found, self._settings
        if recipe_for(settings.precision).is_quantised:
            # The errors of quantised parts add up.
            reports = [each.report for built in found.built.values() for each in built]
            limit = mismatch.factor * max(
                (r.accuracy.norm_error or 0.0 for r in reports), default=0
            )
            is_last = limit < _FP16_NORM or settings.atol is not None
            in_fp16 = replace(self._context.settings, precision="fp16")
            self._settings = in_fp16 if is_last else replace(settings, rtol=limit)
            found.built.clear()
            return
        narrow = [site for site in found.built if site not in found.in_float32]
        if not (recipe_for(settings.precision).is_low_precision and narrow):
            raise AccuracyError(
                f"{mismatch} Each part is right by itself, so the Python around them amplifies "
                "their rounding. If that difference is acceptable, pass a wider rtol= and atol= "
                "(--rtol, --atol); or keep a part in torch with torch_modules= (--torch-modules). "
                f"The parts: {', '.join(map(str, found.built))}."
            )
        narrow.sort(key=lambda site: sum(r.flops for b in found.built[site] for r in b.report.ops))
        with self._context.stage("verify"):
            chosen = fewest_that_suffice(narrow, mismatch.passes_without, _TRIES) or narrow
        for site in chosen:
            found.in_float32[site] = f"in {settings.precision} the whole was off. {mismatch}"
            del found.built[site]
