"""The subject of `accelerate`: any object that holds modules, with a function that uses it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from nbtrt.conversion.call_log import CallLog, Form
from nbtrt.conversion.context import Context
from nbtrt.conversion.data import read_calibration
from nbtrt.conversion.exploring import Failure
from nbtrt.conversion.new_weights import differ
from nbtrt.conversion.op_trace import OpTrace, trace_run
from nbtrt.conversion.parts import PartsConversion
from nbtrt.conversion.recorder import Recorder
from nbtrt.conversion.run_timer import RunTimer
from nbtrt.conversion.shared_weights import share_equal, take_copies, take_from_lender
from nbtrt.conversion.site import PartRanges
from nbtrt.conversion.site_models import SiteModels
from nbtrt.conversion.subject import Subject, refuse_onnx_options
from nbtrt.conversion.whole_run import WholeRun
from nbtrt.conversion.workload import Watch, Workload
from nbtrt.core import log_capture
from nbtrt.core.calls import Call, signature_of
from nbtrt.core.compare import compare, norm_mismatch
from nbtrt.core.errors import AccuracyError, OptionError, UnsupportedError
from nbtrt.core.progress import Progress
from nbtrt.core.report import Report
from nbtrt.core.report_rows import Accuracy, Check, LayerError
from nbtrt.core.settings import Options
from nbtrt.core.spool import Spool
from nbtrt.core.structure import flatten, named_leaves
from nbtrt.core.tolerance import Tolerance
from nbtrt.ir.selection import as_names
from nbtrt.precision.recipe import recipe_for
from nbtrt.precision.tolerance import rounding_of, tolerance_for
from nbtrt.runtime.compiled import Compiled
from nbtrt.runtime.dispatch import Dispatch, Site
from nbtrt.runtime.parts import Host
from nbtrt.sandbox.callable_module import name_of
from nbtrt.sandbox.copying import faithful_copy
from nbtrt.sandbox.isolation import Outcome, sandbox
from nbtrt.sandbox.running import reference_mode, run_model
from nbtrt.sandbox.search import (
    device_of_modules_in,
    modules_by_every_path,
    modules_in,
    named_globals,
)
from nbtrt.sandbox.snapshot import inference_copy, set_for_inference, snapshot
from nbtrt.sandbox.tensor_copies import sharing_weights
from nbtrt.shapes.spec import Spec, format_spec, parse_profiles
from nbtrt.verify.kept_samples import Original
from nbtrt.verify.norms import NormError


@dataclass(eq=False)
class Pipeline(Subject):
    """The user's own object, and `run`, which makes real calls on it or on a copy of it."""

    original: Any
    run: Callable[[Any], Any]
    # It holds the autocast and the default device under which the run is to be made.
    modes: Call = field(
        default_factory=lambda: Call.of(signature_of(lambda subject: None), (None,))
    )

    lender: Any = None  # the object that was accelerated, where `original` is a copy of it by now
    state_buffers: frozenset[str] = frozenset()  # see `Compiled`
    # Whether the run's first call makes modules, which `original` then has; None until it is tried.
    makes_modules: bool | None = None

    def __post_init__(self) -> None:
        self.name = name_of(self.original)
        self.lender = self.original if self.lender is None else self.lender

    @property
    def sites(self) -> SiteModels:
        """The object's modules.

        The user may go on changing them, so each is converted from a snapshot.
        """
        return SiteModels(self.original, functools.partial(snapshot, zeroes_padding=True))

    @property
    def dtypes(self) -> set[torch.dtype]:
        modules = modules_in(named_globals(self.original), outermost=True).values()
        return {x.dtype for module in modules for x in module.parameters() if x.dim() > 1}

    @property
    def has_calibration(self) -> bool:
        return True  # the run's own calls

    def under(self, options: Options) -> tuple[Subject, Options]:
        refuse_onnx_options(options.settings)
        shapes = _as_text(_one_profile(options.shapes))
        subject = self._started() if self.makes_modules is None else self
        # The user may name a module by the object itself, which is not the copy's.
        settings = as_names(options.settings, subject.sites.modules | self.sites.modules)
        subject = replace(subject, device=device_of_modules_in(subject.original))
        return subject, replace(options, settings=settings, shapes=shapes)

    def _started(self) -> Pipeline:
        """Make the run on a copy, and if that leaves new modules in it, go on with that copy.

        Libraries make their predictor on the first call, and it is the predictor's model that runs.
        """
        copy = inference_copy(self.original)
        before = modules_in(root := named_globals(copy))
        with log_capture.collect([]), sandbox(self.run, [root, self.run]) as box:
            with reference_mode(), box.journalling():
                self.run_plainly(copy)
            known = set(map(id, before.values()))
            made = (module for module in modules_in(root).values() if id(module) not in known)
            if not any(next(module.parameters(), None) is not None for module in made):
                return replace(self, makes_modules=False)
            # What it has written into the weights that it shares must still be undone.
            started = inference_copy(copy)
        return replace(self, original=started, makes_modules=True)

    def calibrated_on(self, data: Any, sets_scales: bool, progress: Progress | None) -> Subject:
        """Read the data as further calls of the part that the run calls first."""
        with log_capture.collect([]):
            example = next(self.record(None)[0].each_form())[1].calls[0]
        try:
            return replace(self, calibration=read_calibration(example, data, sets_scales, progress))
        except OptionError as error:
            raise OptionError(
                f"{error} For prompts or other inputs of a whole pipeline, leave out "
                "calibration=, and make those calls in the run: it is calibrated on, too."
            ) from None

    def changed_shapes(self, built: Any, given: Any) -> Any:
        return _as_text(_one_profile(built) | _one_profile(given))

    def compile(
        self, context: Context, options: Options, report_only: bool
    ) -> tuple[Compiled, Any]:
        asked = PartRanges(_one_profile(options.shapes), options.profiles)
        compiled = PartsConversion(context, _UsersRun(self), asked).run()
        return replace(compiled, on_miss=options.on_miss), options.shapes

    def with_weights_of(self, source: Any, mutable: Sequence[str]) -> Pipeline:
        """Return the subject with a copy of its object, which has the new weights."""
        if self.makes_modules:  # they are made again, from the new weights
            fresh = replace(self, original=self.lender, makes_modules=False)
            return fresh.with_weights_of(source, mutable)._started()
        copy = inference_copy(self.original, self.state_buffers)
        if source is None or source is self.lender:
            weights = take_from_lender(copy, self.lender, self.state_buffers)
        else:
            weights = take_copies(copy, source)
        is_apart = differ(weights, self.lender, mutable)
        if mutable and not is_apart:  # it will follow the mutable ones, and so must the rest
            share_equal(copy, self.lender, self.state_buffers)
        return replace(self, original=copy, is_apart=is_apart)

    def check_shapes(self, options: Options) -> None:
        """Do nothing: `under` has parsed the shapes, and only a conversion finds their parts."""

    def error_by_module(self, context: Context, compiled: Compiled) -> list[LayerError]:
        return self.sites.error_by_module(context, compiled)

    def originals(self, compiled: Compiled) -> Iterator[Original]:
        return self.sites.originals(compiled)

    def run_plainly(self, subject: Any) -> Any:
        """Call `run` on `subject`, under the autocast and default device that the user had."""
        return run_model(self.run, replace(self.modes, args=(subject,)))

    def run_safely(self, subject: Any, watch: Watch = None) -> Any:
        """Call `run` on `subject` with a fixed seed and in eval mode, and undo what it changes."""
        root = named_globals(subject)
        with (
            sandbox(self.run, [root, self.run], subject is not self.original) as box,
            reference_mode(),
            box.journalling(),
        ):
            for module in modules_in(root, outermost=True).values():
                set_for_inference(module)
            with watch or contextlib.nullcontext():
                result = self.run_plainly(subject)
            return faithful_copy(result, sharing_weights)

    def record(self, spool: Spool | None, mutable: Sequence[str] = ()) -> tuple[CallLog, Recorder]:
        """Call `run` on a copy, and return its outermost module calls with their recorder.

        The calls are stored in `spool` too, if there is one.
        """
        copy, log = inference_copy(self.original), CallLog()
        recorder = Recorder(copy, (), mutable)
        self.run_safely(copy, recorder.recording(log, spool))
        if not log:
            raise OptionError(
                "The run called no module of the subject with tensors. It must use the object that "
                "it is given, as in: accelerate(pipe, lambda pipe: pipe(prompt)). It is made "
                "several times, so it must not use up an iterator or a generator either."
            )
        return log, recorder


def _one_profile(shapes: Any) -> dict[str, Spec]:
    profiles = parse_profiles(shapes)
    if len(profiles) > 1:
        raise OptionError(
            "accelerate chooses the profiles. Give one range for each axis or input, and their "
            "number as profiles= (--profiles)."
        )
    return next(iter(profiles), {})


def _as_text(profile: dict[str, Spec]) -> list[dict[str, str]]:
    return [{name: format_spec(spec) for name, spec in profile.items()}] if profile else []


class _UsersRun(Workload):
    """The run of a `Pipeline`, whose result is compared with the original's."""

    subject: Pipeline
    _recorder: Recorder  # of the run

    def __init__(self, pipeline: Pipeline) -> None:
        self.subject, self.sites = pipeline, pipeline.sites
        self._unsteady: set[int] = set()  # the places of the result's timings, among its leaves

    def private_copy(self) -> Any:
        return inference_copy(self.subject.original)

    def first_calls(self, context: Context) -> tuple[CallLog, list[Failure], Recorder | None]:
        is_quantised = recipe_for(context.settings.precision).is_quantised
        log, recorder = self.subject.record(
            Spool() if is_quantised else None, context.settings.mutable
        )
        _, form = next(log.each_form())
        example = form.calls[0]
        form.stored[:0] = self.subject.calibration  # first, so errors number them as the user does
        for stored in self.subject.calibration:
            form.absorb(Form.of(stored.load().placed_like(example)))
        self._recorder = recorder
        return log, [], recorder

    def assemble(self, context: Context, sites: dict[Site, Dispatch], why_none: str) -> Compiled:
        if not sites:
            why = why_none or "Its modules are too small to pay for one."
            raise UnsupportedError(f"Nothing in the run can become an engine. {why}")
        targets = (variant.target for each in sites.values() for variant in each.variants)
        # A part with FP8 weights is built for fewer GPUs, and so the whole runs on fewer.
        narrowest = min(targets, key=lambda target: len(target.capabilities) or float("inf"))
        target = replace(context.target, capabilities=narrowest.capabilities)
        report = Report(self.subject.name, ())
        changes = (change for each in self._recorder.changes.values() for change in each)
        return Compiled(
            sites=sites,
            report=report,
            target=target,
            settings=context.settings,
            state_buffers=frozenset(change.key for change in changes if change.is_weight),
            entry_methods=frozenset(self._recorder.entry_methods),
        )

    def hosted(self, compiled: Compiled) -> tuple[Any, Host]:
        copy, host = self.private_copy(), compiled.new_host()
        host.install(modules_by_every_path(named_globals(copy)), compiled.clone().sites)
        host.start_watching()
        return copy, host

    def run(self, copy: Any, watch: Watch = None) -> Outcome:
        return Outcome(self._steady(self.subject.run_safely(copy, watch)), {})

    def _steady(self, result: Any) -> Any:
        """Return the result with None for each of its timings."""
        if not self._unsteady:
            return result
        leaves, layout = flatten(result)
        return layout.build(None if at in self._unsteady else x for at, x in enumerate(leaves))

    def timer(self, copy: Any, host: Host) -> RunTimer:
        return RunTimer(self.subject.run_plainly, copy, host, self.subject.run)

    def trace(self, compiled: Compiled) -> OpTrace:
        copy, host = self.hosted(compiled)
        return trace_run(copy, functools.partial(self.run, copy), host)

    @functools.cached_property
    def _expected(self) -> Any:
        return self.subject.run_safely(self.subject.original)

    def verify(self, context: Context, compiled: Compiled, of_parts: Accuracy) -> Accuracy:
        settings = context.settings
        if not settings.verify:
            return of_parts
        dtypes = {dtype for variant in compiled.variants for dtype in variant.guard.dtypes.values()}
        rounding = rounding_of(settings.precision, dtypes | self.subject.dtypes, context.uses_tf32)
        whole = WholeRun(lambda: self.hosted(compiled), self.run, tolerance_for(settings, rounding))
        where = f"On the whole run in {context.target.executor}"
        with context.stage("verify"):
            outcome = self.run(self.hosted(compiled)[0])
            expected, notes = self._compare(whole, outcome, where)
        share, limit = _pooled_error(self._steady(outcome.result), expected), whole.tolerance.norm
        if limit is not None and share > limit:
            message = f"{where}, {norm_mismatch('the result', share, limit)}."
            raise whole.mismatch(message, 0.8 * limit / share)
        return replace(
            of_parts,
            checks=(*of_parts.checks, Check("the whole run", {})),
            notes=(*of_parts.notes, *notes),
            norm_error=of_parts.norm_error and max(of_parts.norm_error, share),
        )

    def _compare(self, whole: WholeRun, outcome: Outcome, where: str) -> tuple[Any, list[str]]:
        """Return the reference against which to measure the engines' result, and notes on it.

        Raises if the run is not repeatable in torch, or if the result is too far off.
        """
        expected, again = self._expected, None
        if compare(outcome.result, self._steady(expected), whole.tolerance).mismatch:
            again = self.subject.run_safely(self.subject.original)
            self._unsteady |= _timings(expected, again)
        outcome, expected = Outcome(self._steady(outcome.result), {}), self._steady(expected)
        mismatch = compare(outcome.result, expected, whole.tolerance).mismatch
        if not mismatch and expected is not None:
            names = (n for at, n in enumerate(named_leaves(expected)) if at in self._unsteady)
            note = f"Not compared, as it differs between runs in torch too: {next(names, '')}."
            return expected, [note] if self._unsteady else []
        if other := compare(self._steady(again), expected, whole.tolerance).mismatch:
            raise AccuracyError(
                f"Even in torch, the run gives another result the second time: {other}. nbtrt "
                "calls it several times, so it must not use up an iterator: put the batches in a "
                "list first."
            )
        followed = whole.follow(outcome)
        if followed.gap:
            raise whole.mismatch(f"{where}, {followed.gap}.")
        nothing = "The run returns nothing, so only each call of a part was compared."
        return followed.expected.result, [followed.note(mismatch) if mismatch else nothing]


def _timings(first: Any, second: Any) -> set[int]:
    """Return the places of the leaves, arrays aside, that differ between two runs in torch.

    Those are timings, dates and ids. If nothing else would be left to compare, there are none.
    """
    (ours, layout), (theirs, other) = flatten(first), flatten(second)
    if layout.paths() != other.paths():
        return set()
    exact, arrays = Tolerance(0.0, 0.0), torch.Tensor | np.ndarray
    pairs = enumerate(zip(ours, theirs, strict=True))
    found = {
        at for at, (a, b) in pairs if not isinstance(a, arrays) and compare(a, b, exact).mismatch
    }
    return found if len(found) < len(ours) else set()


def _pooled_error(actual: Any, expected: Any) -> float:
    """Return the error over all of a run's results, as a share of their norm."""
    error = NormError()
    for pair in zip(named_leaves(actual).values(), named_leaves(expected).values(), strict=True):
        error.add(*pair)
    return error.worst()[0]
