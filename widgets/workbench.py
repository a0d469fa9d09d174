"""The state behind a dashboard: what is bound, the edits not yet built, and earlier builds."""

from __future__ import annotations

import weakref
from dataclasses import replace
from typing import Any

from nbtrt.compiled_graphs import CompiledGraphs, refuse_compiled
from nbtrt.conversion.onnx_source import OnnxSource
from nbtrt.converted import face_of, find_result, refit_in_place, result_as_it_is, result_of
from nbtrt.core.errors import OptionError
from nbtrt.core.flags import format_flags
from nbtrt.core.progress import Progress
from nbtrt.core.report_rows import LayerError
from nbtrt.core.settings import Options, Settings
from nbtrt.result import Result
from nbtrt.shapes.space import resolve
from nbtrt.shapes.spec import parse_profiles
from nbtrt.tuning.benchmarking.runner import benchmark
from nbtrt.tuning.benchmarking.timings import Timings
from nbtrt.tuning.trials import Trial
from nbtrt.widgets.editable_shapes import EditableShapes, Profiles
from nbtrt.widgets.history import BuildHistory

histories: weakref.WeakKeyDictionary[Result, BuildHistory] = weakref.WeakKeyDictionary()


class Workbench:
    """Edits and rebuilds a converted module or an accelerated object, which is bound to `name`.

    It holds that weakly, so that `del model_trt` frees it while the dashboard is open.
    """

    def __init__(
        self,
        name: str,
        converted: Any,
        namespace: dict[str, Any],
        defaults: Settings | None = None,
        bench_seconds: float = 5.0,
    ) -> None:
        self.name, self._namespace = name, namespace
        self._defaults, self.bench_seconds = defaults or Settings(), bench_seconds
        result = result_of(converted)
        known = histories.get(result)
        self.history = known or BuildHistory(["--name", name] * (name != "model_trt"))
        self.seen = result.source.seen if result.source else None
        self.is_file = isinstance(result.source, OnnxSource)  # which has no torch to keep ops in
        self.is_read_only = isinstance(result, CompiledGraphs)  # it builds as it is called
        self._follow(converted)
        if known is None:
            self.history.add(self.options, self.report)

    def _follow(self, converted: Any) -> None:
        result = result_of(converted)
        try:
            self._converted: Any = weakref.ref(converted)
        except TypeError:  # a dict or a list of modules; its variable finds it again
            self._converted = lambda: None
        self._result, self.shapes = weakref.ref(result), EditableShapes.of(result)
        saved = Options(
            result.compiled.settings, self.shapes.given, on_miss=result.compiled.on_miss
        )
        self.options = result.job.options if result.job else saved
        histories[result], self.has_gpu = self.history, result.compiled.target.gpu is not None
        self.edits: dict[str, Any] = {}
        self.timings: Timings | None = None
        self.layer_errors: list[LayerError] | None = None
        self._count_misses(result)

    def _count_misses(self, result: Result) -> None:
        self.report, self.can_widen = result.report, bool(result.compiled.missed_calls)
        self.change, self.can_refit = result.change(), result.job is not None

    def count_misses(self) -> None:
        """Bring the report up to date with later misses, and with any change to the model."""
        self._count_misses(result_of(self.converted))

    @property
    def converted(self) -> Any:
        """The module on show; or, if another panel has rebuilt it, what its variable holds."""
        converted = self._converted()
        converted = self._namespace.get(self.name) if converted is None else converted
        if find_result(converted) is None:
            refuse_compiled(converted)
            raise OptionError(f"{self.name} has been deleted. Run its cell again.")
        return converted

    def edit(self, option: str, value: Any) -> None:
        """Note a new value for an option. It waits for `rebuild`."""
        built = (
            self.options.shapes if option == "shapes" else getattr(self.options.settings, option)
        )
        self.edits[option] = value
        if value == built:
            del self.edits[option]

    def edit_shapes(self, edited: Profiles) -> None:
        """Check the editor's profiles against the model, and note them. Raises ShapeError."""
        shapes = self.shapes.after(edited)
        result_of(self.converted).check_shapes(shapes)
        self.edit("shapes", shapes)

    def chosen(self, option: str) -> Any:
        """Return an option's value, as edited if it has been."""
        return self.edits.get(option, getattr(self.options.settings, option))

    def magic_line(self) -> str:
        """Return the line that gives this state, edits included, on Restart and Run All."""
        options, example = self.options.changed(**self.edits), self.shapes.example
        if not self.shapes.is_by_axis:
            own = [
                {n: x for n, x in p.items() if n in example} for p in parse_profiles(options.shapes)
            ]
            options = options.changed(
                resize_example=resolve(own, example).point_of(example) is None
            )
        flags = format_flags(options, self._defaults)
        return " ".join(["%%trtconvert", *self.history.flags, *flags])

    def rebuild(self, progress: Progress | None = None, add_misses: bool = False) -> None:
        """Build the edits. The variable changes only once that has succeeded."""
        result = result_as_it_is(self.converted).rebuilt(self.edits, progress, add_misses)
        self.history.add(result.own_job().options, result.report)
        self._bind(result)

    def adopt(self, build: Trial, progress: Progress | None = None) -> None:
        """Make an earlier build again, in place of any edits. The cache usually has its plans."""
        job = replace(result_as_it_is(self.converted).own_job(), options=build.options)
        result = Result.of(job.changed({}), progress)
        self.history.current = build
        self._bind(result)

    def refit(self, progress: Progress, source: Any = None, calibration: Any = None) -> None:
        """Refit what is on show, in place. Edits that are not built yet are dropped."""
        converted = self.converted
        refit_in_place(converted, source, calibration, progress)
        self._follow(converted)
        self.history.add(self.options, self.report)

    def look_again(self) -> bool:
        """Return whether the model has changed, or has been refitted elsewhere, and take note."""
        if (converted := self._converted()) is None or (result := find_result(converted)) is None:
            return False
        if result is not self._result():
            self._follow(converted)
            return True
        if result.change() == self.change:
            return False
        self._count_misses(result)
        return True

    def _bind(self, result: Result) -> None:
        histories.pop(result_of(self.converted), None)  # it is no longer the current build
        self._namespace[self.name] = converted = face_of(result)
        self._follow(converted)

    def measure(self, **options: Any) -> None:
        """Run the benchmark, and note its figures with the current build."""
        self.timings = benchmark({self.name: self.converted}, **options)
        self.history.note(self.timings, self.has_gpu)

    def trace_error(self) -> None:
        """Measure the error along the model."""
        self.layer_errors = result_of(self.converted).error_by_module()
