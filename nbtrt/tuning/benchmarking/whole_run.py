"""Times the run of an accelerated object, end to end and by part, against the same in torch."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch

from nbtrt.compiled_graphs import ONLY_ANALYSED
from nbtrt.conversion.pipeline import Pipeline
from nbtrt.conversion.run_timer import Laps, RunTimer
from nbtrt.converted import result_of
from nbtrt.core import log_capture
from nbtrt.core.errors import OptionError
from nbtrt.core.formatting import plural
from nbtrt.precision.census import precision_of
from nbtrt.sandbox.search import modules_in, named_globals
from nbtrt.tuning.benchmarking.stopwatch import INTERVAL_ROUNDS, MAX_ROUNDS, MIN_ROUNDS
from nbtrt.tuning.benchmarking.timings import PREVIEW_NOTE, Measurement, Series, Timings

_BASELINE = "torch"


def timer_of(accelerated: Any, run: Any = None) -> RunTimer:
    """Return a timer of `run` on an accelerated object; by default, of its own run."""
    result = result_of(accelerated)
    if result.compiled.host is None:
        raise OptionError(ONLY_ANALYSED)
    if run is None and result.job:
        pipeline = cast(Pipeline, result.job.subject)
        return RunTimer(pipeline.run_plainly, accelerated, result.compiled.host, pipeline.run)
    if not callable(run):
        raise OptionError(
            "An accelerated object is timed on a function that uses it. Pass one as args= "
            "(--args $run), as in args=lambda pipe: pipe(prompt)."
        )
    return RunTimer(run, accelerated, result.compiled.host)


def time_run(
    named: Mapping[str, Any], run: Any, seconds: float, progress: Callable[[float, str], None]
) -> Timings:
    """Time accelerated objects by turns, against the first one's own code in torch."""
    if _BASELINE in named:
        raise OptionError(f"Two series are named {_BASELINE}. Give one another name.")
    with log_capture.collect([]):
        timers = {name: timer_of(accelerated, run) for name, accelerated in named.items()}
    built = {name: result_of(accelerated).compiled for name, accelerated in named.items()}
    first = next(iter(named))
    timers, built = {_BASELINE: timers[first], **timers}, {_BASELINE: built[first], **built}
    rounds: dict[str, list[Laps]] = {name: [] for name in timers}
    deadline = time.perf_counter() + seconds
    for number in range(-1, MAX_ROUNDS):  # the first round warms up
        late = time.perf_counter() - deadline
        if (number >= INTERVAL_ROUNDS and late > 0) or (
            number >= MIN_ROUNDS and late > 5 * seconds
        ):
            break
        progress(min(1 - (deadline - time.perf_counter()) / seconds, 0.95), "timing the run")
        for series in sorted(rounds, reverse=bool(number % 2)):
            with log_capture.collect([]):
                laps = timers[series](in_torch=series == _BASELINE)
            rounds[series] += [laps] if number >= 0 else []

    def by_part(name: str) -> dict[str, float]:
        runs, sites = rounds[name], dict.fromkeys(s for each in built.values() for s in each.sites)
        times = {str(site): [laps.parts[site] for laps in runs] for site in sites}
        times["the Python around them"] = [laps.total - sum(laps.parts.values()) for laps in runs]
        return {label: statistics.median(each) * 1e3 for label, each in times.items()}

    compiled = built[first]
    on_gpu = compiled.target.gpu is not None
    modules = modules_in(named_globals(named[first]), outermost=True).values()
    own = precision_of(x.dtype for module in modules for x in module.parameters()) or "fp32"
    progress(1.0, "done")
    return Timings(
        (
            Series(_BASELINE, "eager torch", own),
            *(Series(n, built[n].report.executor, built[n].report.precision, True) for n in named),
        ),
        Measurement(
            {}, {key: tuple(laps.total * 1e3 for laps in runs) for key, runs in rounds.items()}
        ),
        segments={name: by_part(name) for name in (*named, _BASELINE)},
        hardware=compiled.report.hardware
        if on_gpu
        else plural(torch.get_num_threads(), "CPU thread"),
        notes=() if on_gpu else (PREVIEW_NOTE,),
    )
