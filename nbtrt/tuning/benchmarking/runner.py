"""`nbtrt.benchmark`: times converted modules against torch, at one shape and along the ranges."""

from __future__ import annotations

import numbers
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from nbtrt.accelerated import is_accelerated_dict
from nbtrt.backend.cuda_errors import entry_point
from nbtrt.backend.engine import Engine
from nbtrt.conversion.source import Baseline, ModelSource
from nbtrt.converted import find_result, result_of
from nbtrt.core import log_capture
from nbtrt.core.calls import Call
from nbtrt.core.devices import CPU
from nbtrt.core.errors import InputError, OptionError, did_you_mean, first_line
from nbtrt.core.formatting import format_shapes, plural
from nbtrt.core.memory import RanOut
from nbtrt.core.structure import map_tensors
from nbtrt.ir.quantised import FORMATS
from nbtrt.precision.census import NAMES
from nbtrt.runtime.compiled import CompiledModel
from nbtrt.sandbox.copying import faithful_copy
from nbtrt.sandbox.isolation import sandbox, with_own_objects
from nbtrt.sandbox.running import as_called
from nbtrt.sandbox.screening import Refused
from nbtrt.sandbox.snapshot import scratch_copy
from nbtrt.sandbox.tensor_copies import casting
from nbtrt.shapes import samples
from nbtrt.shapes.ranges import Point, Range, corner, distance_to_opt
from nbtrt.shapes.space import Shapes
from nbtrt.tuning.benchmarking.segment_times import kernel_times, segment_times
from nbtrt.tuning.benchmarking.stopwatch import INTERVAL_ROUNDS, device_to_time_on, interleaved
from nbtrt.tuning.benchmarking.timings import PREVIEW_NOTE, Measurement, Series, Sweep, Timings
from nbtrt.tuning.benchmarking.whole_run import time_run
from nbtrt.verify.kept_samples import example_for

_SWEEP_POINTS = 5
_NARROW = {"fp16": torch.float16, "bf16": torch.bfloat16}
OnProgress = Callable[[float, str], None]


@entry_point("Timing")
def benchmark(
    *modules: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    axes: Any = None,
    compile: bool = False,
    baselines: Mapping[str, Callable[..., Any]] | None = None,
    seconds: float = 5.0,
    progress: OnProgress | None = None,
) -> Timings:
    """Time converted modules against eager torch (docs/dashboard.md has the method).

    Args:
        *modules: Converted modules, singly or as `{name: module}`. Or accelerated objects, which
            take only `args` and `seconds`, and are timed end to end and by part.
        args: The inputs; by default the example at opt. For an accelerated object, another run.
        kwargs: The keyword inputs.
        axes: The axes to sweep, by name or as `"x:0"`. By default all, and `()` for none.
        compile: Time `torch.compile` too.
        baselines: Other callables to time, by name.
        seconds: The time budget.
        progress: A function that is told the share that is done, and a label.

    Example:
        >>> timings = nbtrt.benchmark({"fast": fast}, seconds=1)
        >>> timings.speedup("fast")
        Speedup(ratio=..., low=..., high=...)
    """
    if not isinstance(seconds, numbers.Real) or not 0 < seconds < 1e6:
        raise OptionError(f"seconds must be a positive number; got {seconds!r}.")
    progress, given = progress or (lambda done, label: None), _named(modules)
    results = {name: find_result(each) for name, each in given.items()}
    named = {name: result.model for name, result in results.items() if result and result.model}
    if not given or not all(results.values()) or len(named) not in (0, len(given)):
        raise OptionError(
            "benchmark takes modules from nbtrt.convert, or else objects from nbtrt.accelerate. "
            "Pass inputs as args=, and other models as baselines=."
        )
    if not named:
        if kwargs or axes or compile or baselines:
            raise OptionError("An accelerated object takes only args= and seconds=.")
        return time_run(given, args, float(seconds), progress)
    device = next(iter(named.values())).target.device
    if any(converted.target.device != device for converted in named.values()):
        raise OptionError(
            "The modules run on different devices. Move them to one with .to(device)."
        )
    bench = _Bench(
        named, result_of(next(iter(given.values()))).up_to_date().source, device, progress
    )
    call = bench.main_call(args, kwargs)
    swept = bench.axes_named(axes)
    bench.enter(compile, baselines or {}, call)
    with torch.inference_mode():
        return bench.run(call, swept, float(seconds))


def _named(modules: tuple[Any, ...]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for number, entry in enumerate(modules, 1):
        named |= (
            entry
            if isinstance(entry, Mapping) and not is_accelerated_dict(entry)
            else {f"nbtrt {number}" if len(modules) > 1 else "nbtrt": entry}
        )
    return named


@dataclass
class _Bench:
    """The series of one benchmark, as they are gathered and then timed."""

    converted: dict[str, CompiledModel]
    source: ModelSource | None  # of the first
    device: torch.device  # the engines'
    progress: OnProgress
    series: list[Series] = field(default_factory=list)
    models: dict[str, Callable[..., Any]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    main: torch.device = CPU  # where the inputs and the models are put, once there is a call

    @property
    def first(self) -> CompiledModel:
        """The first converted model, whose ranges and example are used for all."""
        return next(iter(self.converted.values()))

    def main_call(self, args: Any, kwargs: Any) -> Call:
        """Return the call to time, by default the example at opt, and choose its device."""
        guard, source = self.first.guard, self.source
        if args is not None or kwargs:
            call = Call.of(guard.signature, args, kwargs)
            call = guard.call_with(guard.check(call.args, call.kwargs)[0])
        elif source is None and not self.first.samples:
            raise OptionError("A loaded module holds no example. Pass one as args= (--args $x).")
        else:
            shapes = guard.space.shapes_at(corner(guard.space.profiles[0], "opt"))
            example = source.example if source else example_for(self.first)
            example = guard.placed(example, self.first.device)
            call = self._resized(example, shapes) or example
        with as_called(call):
            for converted in self.converted.values():
                converted.guard.check(call.args, call.kwargs)
        self.main = device_to_time_on(self.first, source, call)
        if self.first.target.gpu and self.main != self.device:
            self.notes.append(
                f"The model does not run on {self.device}, so torch and the inputs are on "
                f"{self.main}, and the engines' times include the copies."
            )
        return guard.placed(call, self.main)

    def _resized(self, call: Call, shapes: Shapes) -> Call | None:
        """Derive a call of these shapes that the model takes; else add a note and return None."""
        model = self.first.clone()
        for resized in (samples.resized(call, shapes), *samples.refitted(call, shapes)):
            try:
                with sandbox(model, model.python) as box, log_capture.collect([]):
                    box.run(resized)
            except (Exception, Refused, RanOut) as error:  # its own Python may raise anything
                why = first_line(error)
            else:
                return resized
        self.notes.append(f"{format_shapes(shapes)} is left out: {why}")
        return None

    def axes_named(self, axes: Any) -> list[str]:
        """Resolve the user's `axes`, such as "batch" or "x:0", to the names of ranged axes."""
        space = self.first.guard.space
        known = {
            f"{owner}:{i}": name for name in space.profiles[0] for owner, i in space.places(name)
        }
        known |= {name: name for name in space.profiles[0]}
        wanted = (
            list(space.profiles[0]) if axes is None else [axes] if isinstance(axes, str) else axes
        )
        for name in wanted:
            if name not in known:
                raise OptionError(
                    f"{name} is not a ranged axis.{did_you_mean(str(name), known)} Ranged: "
                    f"{', '.join(known) or 'none'}."
                )
        return list(dict.fromkeys(known[name] for name in wanted))

    def _add(self, series: Series, model: Callable[..., Any]) -> None:
        if series.name in self.models:
            raise OptionError(f"Two series are named {series.name}. Give one another name.")
        self.series.append(series)
        self.models[series.name] = model

    def enter(self, compile: bool, baselines: Mapping[str, Callable[..., Any]], call: Call) -> None:
        """Add every series: the original and its other forms, baselines, and converted models."""
        source, on_gpu = self.source, self.device.type == "cuda"
        names = {NAMES[dtype] for dtype in (source.dtypes if source else ()) if dtype in NAMES}
        precision = "+".join(sorted(names)) or "fp32"
        original = source.baseline(self.main) if source else None
        if original:
            self._add(Series(original.name, original.executor, precision), original.model)
        if compile and original and isinstance(original.model, torch.nn.Module):
            self._add_compiled(scratch_copy(original.model), precision, call)
        elif compile or original is None:
            self.notes.append("There is no torch model to compare with; pass one in baselines=.")
        built = dict.fromkeys(converted.report.precision for converted in self.converted.values())
        peers = {each: self._add_narrow(original, each, precision, call) for each in built}
        for name, model in baselines.items():
            self._add(Series(name, "your baseline", "as given"), model)
        for name, converted in self.converted.items():
            self.progress(0.0, f"starting {name}")
            tf32 = " with TF32" if on_gpu and converted.settings.tf32 else ""
            own = converted.report.precision
            # A clone, so that state stays put and RTX finishes tuning each shape in the warm-up.
            clone = converted.clone(Engine.specialised, self.main)
            self._add(
                Series(
                    name, converted.target.executor, own + tf32 * (own == "fp32"), True, peers[own]
                ),
                clone,
            )
        if not on_gpu:
            self.notes.append(PREVIEW_NOTE)

    def _add_narrow(self, original: Baseline | None, built: str, own: str, call: Call) -> str:
        """Add torch at an engine's precision, or in fp16 for a quantised one.

        Returns the series' name, or "" if there is none to add.
        """
        precision = "fp16" if built in FORMATS else built
        name, dtype = f"torch {precision}", _NARROW.get(precision)
        if name in self.models:
            return name
        module = original.model if original else None
        if not (dtype and own == "fp32" and isinstance(module, torch.nn.Module)):
            return ""
        ways = {"eager torch": _cast, "eager torch under autocast": _under_autocast}
        for executor, make in ways.items():
            try:
                model = make(module, dtype, self.main)
                inputs = with_own_objects(call.copy())
                with as_called(call), log_capture.collect([]), torch.inference_mode():
                    model(*inputs.args, **inputs.kwargs)
            except Exception as error:  # it may make float32 tensors of its own, or lack a kernel
                why = first_line(error)
            else:
                self._add(Series(name, executor, precision), model)
                return name
        self.notes.append(f"torch cannot run the model in {precision}: {why}")
        return ""

    def _add_compiled(self, module: torch.nn.Module, precision: str, call: Call) -> None:
        self.progress(0.0, "torch.compile")
        compiled, inputs = torch.compile(module), call.copy()
        try:
            with as_called(call), log_capture.collect([]), torch.inference_mode():
                compiled(*inputs.args, **inputs.kwargs)
        except Exception as error:  # a missing compiler, or a model that it cannot take
            self.notes.append(f"torch.compile failed and is left out: {first_line(error)}")
        else:
            self._add(Series("torch.compile", "compiled torch", precision), compiled)

    def _measure(self, call: Call, seconds: float, **options: int) -> Measurement:
        models = {name: model for name, model in self.models.items() if _takes(model, call)}
        first = next(iter(call.shapes.values()), ())
        ms = interleaved(models, call, self.device, seconds, **options)
        return Measurement(call.shapes, ms, first[0] if first else 1)

    def _sweep_points(self, axis: str, start: Point) -> dict[int, Point]:
        """Choose the points at which to time one axis, by their size on it.

        The other axes stay as near to `start` as some profile allows.
        """
        profiles = self.first.guard.space.profiles
        low, high = min(p[axis].min for p in profiles), max(p[axis].max for p in profiles)
        spread = np.geomspace(max(low, 1), max(high, 1), _SWEEP_POINTS)
        points: dict[int, Point] = {}
        for size in (*(profile[axis].opt for profile in profiles), *spread):
            wanted = {name: Range.fixed(n) for name, n in (start | {axis: round(size)}).items()}
            near = (
                {n: span.nearest(wanted.get(n, span).opt) for n, span in p.items()}
                for p in profiles
            )
            point = min(
                near,
                key=lambda p: (abs(p[axis] - size), distance_to_opt(p, {**profiles[0], **wanted})),
            )
            points.setdefault(point[axis], point)
        return dict(sorted(points.items()))

    def run(self, call: Call, axes: list[str], seconds: float) -> Timings:
        """Time every series on the call, then along each axis, then by segment and by layer."""
        space = self.first.guard.space
        start = space.point_of(call.shapes) or {}
        planned = {axis: self._sweep_points(axis, start) for axis in axes}
        count = sum(map(len, planned.values()))
        self.progress(0.0, "timing one shape")
        main = self._measure(call, seconds * (0.4 if count else 1), min_rounds=INTERVAL_ROUNDS)
        sweeps, done = [], 0
        for axis, points in planned.items():
            measured: dict[int, Measurement] = {}
            deadline = time.perf_counter() + 2 * seconds / len(planned)
            for size, point in points.items():
                self.progress(0.4 + 0.55 * done / count, f"{space.describe(axis)} at {size}")
                done += 1
                if time.perf_counter() > deadline and len(measured) > 1:
                    self.notes.append(
                        f"Time ran out before {space.describe(axis)} reached {size}; raise "
                        "seconds=."
                    )
                    break
                deadline -= time.perf_counter()  # the budget is for timing
                resized = self._resized(call, space.shapes_at(point))
                deadline += time.perf_counter()
                if resized:
                    measured[size] = self._measure(resized, 0.6 * seconds / count)
            sweeps.append(
                Sweep(space.describe(axis), tuple(p[axis] for p in space.profiles), measured)
            )
        self.progress(0.95, "timing segments")
        clones: dict[str, Any] = {name: self.models[name] for name in self.converted}
        call = call.copy()
        segments = {name: segment_times(clone, call, self.device) for name, clone in clones.items()}
        kernels = {
            name: kernel_times(clone, call) for name, clone in clones.items() if clone.target.gpu
        }
        self.progress(1.0, "done")
        hardware = (
            self.first.target.hardware
            if self.first.target.gpu
            else plural(torch.get_num_threads(), "CPU thread")
        )
        return Timings(
            tuple(self.series), main, tuple(sweeps), segments, kernels, hardware, tuple(self.notes)
        )


def _cast(model: torch.nn.Module, dtype: torch.dtype, device: torch.device) -> Callable[..., Any]:
    """Return a copy of the model in `dtype`. It casts its inputs in each call, as engines do."""
    narrow = faithful_copy(model, casting(dtype))

    def run(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_tensors(
            lambda x: x.to(dtype) if x.is_floating_point() else x, (args, kwargs)
        )
        return narrow(*args, **kwargs)

    return run


def _under_autocast(
    model: torch.nn.Module, dtype: torch.dtype, device: torch.device
) -> Callable[..., Any]:
    return torch.autocast(device.type, dtype)(scratch_copy(model).__call__)


def _takes(model: Callable[..., Any], call: Call) -> bool:
    try:
        if isinstance(model, CompiledModel):
            with as_called(call):
                model.guard.check(call.args, call.kwargs)
    except InputError:
        return False
    return True
