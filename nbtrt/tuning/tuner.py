"""`nbtrt.tune`: checks its options, runs the search, and reports the best build."""

from __future__ import annotations

import inspect
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from nbtrt import api
from nbtrt.backend.builder import shared_worker
from nbtrt.backend.cuda_errors import entry_point
from nbtrt.backend.machine import this_machine
from nbtrt.backend.preflight import choose_target
from nbtrt.converted import find_result, result_as_it_is
from nbtrt.core import limits
from nbtrt.core.errors import OptionError, TuningError, did_you_mean
from nbtrt.core.formatting import plural
from nbtrt.core.progress import Progress, shown, silent
from nbtrt.core.settings import Options, Settings, choice, parse_bytes
from nbtrt.ir.quantised import FORMATS
from nbtrt.tuning.goal import Goal, check_number
from nbtrt.tuning.module_trials import ModuleTrials
from nbtrt.tuning.pipeline_trials import PipelineTrials, with_data
from nbtrt.tuning.search import Search
from nbtrt.tuning.trial_maker import TrialMaker
from nbtrt.tuning.trials import Tuning

_CHOSEN = {"precision": "precisions=", "calibration": "data"}


def tune(
    model: Any,
    data: Any = None,
    *,
    precisions: Iterable[str] | str | None = None,
    profiles: Iterable[int] | int = (1, 2, 4),
    metric: Callable[[Any], float] | None = None,
    max_drop: float = 0.0,
    max_memory: int | str | None = None,
    max_latency: float | None = None,
    objective: str = "latency",
    seconds: float | None = None,
    headroom: float = 0.0,
    **options: Any,
) -> Tuning:
    """Build a model in several ways, and keep the best build that is good enough.

    With a GPU the best is the fastest. With none, it has the lowest floor (docs/tuning.md).

    Args:
        model: What `convert` takes, or what `convert` or `accelerate` returned.
        data: A recording, a DataLoader or any iterable of calls. A converted model has its own.
        precisions: In the order tried. By default fp16 and fp32, and with a metric int8 too.
        profiles: The numbers of profiles to try, unless `shapes` fixes them.
        metric: A function from a model to its score, higher being better. A model in training mode
            is scored as a copy in eval mode.
        max_drop: How far a score may fall below the original's, as a difference.
        max_memory: A limit on the plan and its activations, such as `"2G"`.
        max_latency: A limit on the calls' 95th percentile, in milliseconds.
        objective: `"latency"`, or `"throughput"` in samples (axis 0) a second.
        seconds: No trial starts after this time, except the first.
        headroom: The share by which to raise each max, where the model allows.
        **options: Those of `convert`, for every trial.

    Example:
        >>> tuning = nbtrt.tune(model, [x[:1], x[:2], x], profiles=1)
        Best of 2 trials: ...
        >>> tuning.best(x[:5]).shape
        torch.Size([5, 4])
    """
    given = {name: value for name, value in locals().items() if name not in ("model", "data")}
    with shown(None, is_long=True) as progress:
        result = run_tuning(model, data, given.pop("options") | given, progress or silent)
    print(result.summary, *result.notes, *filter(None, [result.line]), sep="\n")
    return result


@entry_point("Tuning")
def run_tuning(
    model: Any,
    data: Any,
    options: dict[str, Any],
    progress: Progress,
    defaults: Settings | None = None,
) -> Tuning:
    """Carry out `tune`. The magic line in the result leaves out what `defaults` say already."""
    options = dict(options)
    metric, seconds, memory = (options.pop(n, None) for n in ("metric", "seconds", "max_memory"))
    goal = Goal(
        options.pop("objective", "latency"),
        options.pop("max_drop", 0.0),
        parse_bytes(memory, "max_memory") if isinstance(memory, str) else memory,
        options.pop("max_latency", None),
    )
    precisions = _precisions(options.pop("precisions", None), metric)
    profiles, headroom = _counts(options.pop("profiles", (1, 2, 4))), options.pop("headroom", 0.0)
    _check(metric, goal, seconds, options)
    deadline = time.perf_counter() + (seconds or math.inf)
    maker = _maker_for(
        model, data, headroom, not FORMATS.keys().isdisjoint(precisions), options, progress
    )
    if headroom and isinstance(maker, PipelineTrials):
        maker.notes.append("headroom has no effect on a pipeline. Widen its axes with shapes=.")
    settings = replace(maker.job.options.settings, precision="fp32")
    target = choose_target(this_machine(), settings, model_device=maker.job.subject.device)
    search = Search(maker, goal, metric, target.gpu is not None, deadline, progress)
    result = search.result
    result.defaults, result.max_drop = defaults or Settings(), goal.max_drop
    try:
        with shared_worker(target):
            search.run(precisions, profiles)
    except KeyboardInterrupt:
        result.is_interrupted = True
    result.flags = maker.flags
    result.notes += [*goal.notes(search.has_gpu), *maker.notes]
    result.notes += ["It was interrupted, so these are the trials so far."] * result.is_interrupted
    if search.untried:
        result.notes.append(
            f"Time ran out before {plural(search.untried, 'more trial')}; raise seconds=."
        )
    if not (result.winner or result.is_interrupted):
        raise TuningError(" ".join([search.nearest_miss(), *maker.notes]), result.trials)
    return result


def _maker_for(
    model: Any,
    data: Any,
    headroom: float,
    sets_scales: bool,
    keywords: dict[str, Any],
    progress: Progress,
) -> TrialMaker:
    """Choose how to make the trials. What is converted already brings its own options."""
    options = Options()
    if find_result(model):
        result = result_as_it_is(model)
        job = result.own_job()
        if (source := result.source) is None:
            return PipelineTrials(with_data(job, data, keywords, progress))
        model, options = source.baseline(source.device).model, Options(job.options.settings)
        if data is None:  # then its own calls and ranges are all there is to go by
            data = [
                (c.args, c.kwargs)
                for c in (*source.calls, *(s.as_it_was() for s in source.calibration))
            ]
            options = replace(options, shapes=job.options.shapes)
    options = options.changed(**keywords)
    if callable(data):
        return PipelineTrials(api.job_for(api.Run(model, data), options, progress))
    return ModuleTrials(model, data, headroom, sets_scales, options, progress)


def _several(value: Any) -> list[Any]:
    is_one = isinstance(value, str) or not isinstance(value, Iterable)
    return [value] if is_one else list(value)


def _precisions(given: Any, metric: Any) -> list[str]:
    """Return the precisions to try. Only a metric can tell if a quantised one is good enough."""
    usual = ("fp16", "int8", "fp32") if metric else ("fp16", "fp32")
    names = [choice("precision", name) for name in _several(usual if given is None else given)]
    if not names:
        raise OptionError('precisions is empty. Give some, as in ("fp16", "int8").')
    return list(dict.fromkeys(names))


def _counts(given: Any) -> list[int]:
    counts = [int(n) if isinstance(n, str) and n.isdecimal() else n for n in _several(given)]
    if not counts or not all(type(n) is int and 1 <= n <= limits.MAX_PROFILES for n in counts):
        raise OptionError(
            f"profiles must be numbers of profiles from 1 to {limits.MAX_PROFILES}, as in "
            f"(1, 2, 4); got {given!r:.60}. For ranges of your own, pass shapes=."
        )
    return counts


def _check(metric: Any, goal: Goal, seconds: Any, options: dict[str, Any]) -> None:
    if metric is not None and not callable(metric):
        raise OptionError(
            f"metric must be a function from a model to its score; got {metric!r:.60}."
        )
    if goal.max_drop and metric is None:
        raise OptionError("max_drop limits the drop of a score. Pass metric= (--metric $metric).")
    if seconds is not None:
        check_number("seconds", seconds, "a positive number")
    for name in _CHOSEN.keys() & options.keys():
        raise OptionError(f"tune chooses {name}= itself. Give {_CHOSEN[name]} instead.")
    for name in options.keys() - vars(Settings()).keys():
        if hint := did_you_mean(name, inspect.signature(tune).parameters):
            raise OptionError(f"There is no option {name}.{hint}")
