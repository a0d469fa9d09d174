"""What each magic does: call nbtrt, bind the name, show a view."""

from __future__ import annotations

import keyword
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from IPython.display import display

from nbtrt import api
from nbtrt.compiled_graphs import refuse_compiled
from nbtrt.converted import compare, face_of, find_result, result_of
from nbtrt.core.cache import clear_cache
from nbtrt.core.errors import OptionError, TuningError, did_you_mean
from nbtrt.core.performance.comparison import Comparison
from nbtrt.core.performance.gpus import gpu_named
from nbtrt.core.performance.kernels import Kernels
from nbtrt.core.report import Report
from nbtrt.core.report_rows import Accuracy
from nbtrt.core.settings import Options, Settings
from nbtrt.frontends.model_files import MODEL_SUFFIXES
from nbtrt.magics.arguments import Arguments
from nbtrt.magics.cell import Body, Example, variable_name
from nbtrt.magics.outputs import Outputs
from nbtrt.magics.words import Word
from nbtrt.module import TRTModule
from nbtrt.result import Result
from nbtrt.sandbox.lines import users_traceback
from nbtrt.shapes.recording import Recording
from nbtrt.status import status
from nbtrt.tuning.benchmarking.runner import benchmark
from nbtrt.tuning.benchmarking.timings import Timings
from nbtrt.tuning.trials import Tuning
from nbtrt.tuning.tuner import run_tuning
from nbtrt.widgets.coverage import CoverageExplorer
from nbtrt.widgets.dashboard import Dashboard
from nbtrt.widgets.history import BuildHistory
from nbtrt.widgets.panel import Panel
from nbtrt.widgets.progress import showing_progress
from nbtrt.widgets.status_html import status_bundle
from nbtrt.widgets.workbench import Workbench, histories


class MagicsObject(Protocol):
    """What an action needs of the magics that call it."""

    shell: Any
    outputs: Outputs
    bench_seconds: Any

    def defaults(self) -> dict[str, Any]:
        """Return the options that `%config` has set, by name."""
        ...


class Actions:
    """One run of one magic, with its parsed flags."""

    def __init__(
        self, magics: MagicsObject, arguments: Arguments, local_names: dict[str, Any] | None
    ) -> None:
        self._magics, self._arguments, self._local_names = magics, arguments, local_names
        self._shell: Any = magics.shell
        self._options = dict(arguments.options)
        self._awaited: Example | None = None

    @property
    def _names(self) -> dict[str, Any]:
        return {**self._shell.user_ns, **(self._local_names or {})}

    def trtconvert(self, cell: str | None) -> Any:
        """Convert the cell's or the line's call, bind the result, and show its dashboard."""
        __tracebackhide__ = True
        name = self._chosen_name()
        example, result = self._convert(cell, report_only=False)
        name = name or example.name
        self._shell.user_ns[name] = converted = face_of(result)
        dashboard = Dashboard(self._workbench(name, converted, example.name))
        self._magics.outputs.show("trtconvert", name, dashboard)
        return converted

    def trtcoverage(self, cell: str | None) -> Report:
        """Show the coverage of a converted module, or convert a call for its report alone."""
        __tracebackhide__ = True
        rest = self._arguments.rest
        named = self._names.get(rest[0].text) if cell is None and len(rest) == 1 else None
        if find_result(named):
            if self._options:
                raise OptionError(
                    f"{rest[0].text} is converted already, so flags have no effect on it."
                )
            name, module = self._converted(rest[0])
            report = api.analyze(module)
            panel: Panel = Dashboard(self._workbench(name, module))
        else:
            refuse_compiled(named)
            example, result = self._convert(cell, report_only=True)
            report = result.report
            name, panel = example.name, CoverageExplorer(report)
        self._magics.outputs.show("trtcoverage", name, panel)
        return report

    def trttune(self, cell: None) -> Tuning:
        """Tune the named model, bind the best build, and show the trials."""
        __tracebackhide__ = True
        rest, name = self._arguments.rest, self._chosen_name()
        if len(rest) != 1:
            raise OptionError("Name one model, as in: %trttune model --data $data")
        path, word = self._path(rest), rest[0].text.removeprefix("$")
        model = path or Word(word, f"${word}").value(self._names)
        is_converted = find_result(model) is not None
        fresh = variable_name(Path(path).stem if path else word)
        name = name or (word.replace(".", "_") if is_converted else fresh)
        data, defaults = self._options.pop("data", None), self._magics.defaults()
        options = {k: v for k, v in defaults.items() if k != "precision" and not is_converted}
        try:
            with showing_progress() as bar:
                result = run_tuning(
                    model, data, options | self._options, bar.stage, self._defaults()
                )
        except TuningError as error:
            display(Tuning(trials=error.trials))
            raise
        self._show_tuning(result, name, fresh)
        return result

    def _show_tuning(self, result: Tuning, name: str, usual_name: str) -> None:
        if result.best is None:
            display(result)
            return
        self._shell.user_ns[name], variables = result.best, self._arguments.variables
        data = variables[variables.index("--data") + 1] if "--data" in variables else "$data"
        flags = [data if flag == "$data" else flag for flag in result.flags]
        result.flags = ["--name", name] * (name != usual_name) + flags
        histories[result_of(result.best)] = BuildHistory.of(result)
        dashboard = Dashboard(self._workbench(name, result.best), "Builds")
        self._magics.outputs.show("trttune", name, dashboard)

    def trtrefit(self, cell: None) -> Any:
        """Refit the named module or accelerated object, and show its dashboard."""
        __tracebackhide__ = True
        bench = self._workbench(*self._only_module("trtrefit"))
        if isinstance(source := self._options.get("source"), str) and not os.path.exists(source):
            self._options["source"] = self._names.get(source, source)  # it lacked its $
        with showing_progress() as bar:
            bench.refit(bar.stage, **self._options)
        self._magics.outputs.show("trtrefit", bench.name, Dashboard(bench))
        return bench.converted

    def trtshapes(self, cell: None) -> Any:
        """Open a converted module's dashboard at the shape editor."""
        bench = self._workbench(*self._only_module("trtshapes"))
        bench.seen = self._options.get("seen", bench.seen)
        if not isinstance(bench.seen, Recording | None):
            raise OptionError("--seen takes what `with nbtrt.record(model) as seen:` gives.")
        self._magics.outputs.show("trtshapes", bench.name, Dashboard(bench, "Shapes"))
        return bench.converted

    def trtaccuracy(self, cell: None) -> Accuracy:
        """Open a converted module's dashboard at its errors, tracing them first if asked to."""
        bench = self._workbench(*self._only_module("trtaccuracy"))
        if self._options.get("trace"):
            bench.trace_error()
        self._magics.outputs.show("trtaccuracy", bench.name, Dashboard(bench, "Accuracy"))
        return bench.report.accuracy

    def trtkernels(self, cell: None) -> Kernels | Comparison:
        """Open a converted module's dashboard at its kernels; or for two, show what differs."""
        gpu = gpu_named(self._options["gpu"]) if "gpu" in self._options else None
        if len(self._arguments.rest) > 2:
            raise OptionError("Name one converted module, or two to compare: %trtkernels a b")
        if len(self._arguments.rest) == 2:
            (first, a), (second, b) = map(self._converted, self._arguments.rest)
            comparison = replace(compare(a, b, gpu=gpu), names=(first, second))
            display(comparison)
            return comparison
        bench = self._workbench(*self._only_module("trtkernels"))
        dashboard = Dashboard(bench, "Kernels")
        if gpu:
            dashboard.kernels.gpu.value = gpu.name
        self._magics.outputs.show("trtkernels", bench.name, dashboard)
        return bench.report.kernels

    def trtbench(self, cell: None) -> Timings:
        """Time the named modules, show the timings, and bind them if `--name` is given."""
        if not self._arguments.rest:
            raise OptionError("Name the modules to time, as in: %trtbench model_trt")
        name, modules = self._chosen_name(), dict(map(self._converted, self._arguments.rest))
        options = {"seconds": self._magics.bench_seconds, **self._options}
        with showing_progress() as bar:
            timings = benchmark(modules, progress=bar.advance, **options)
        if name:
            self._shell.user_ns[name] = timings
        display(timings)
        return timings

    def trtinfo(self, cell: None) -> None:
        """Show the status of the machine, after emptying the cache if asked to."""
        if self._arguments.rest:
            raise OptionError(f"%trtinfo takes no argument; got {self._arguments.rest[0].raw}.")
        if self._options.get("clear_cache"):
            clear_cache()
        display(status_bundle(status(self._defaults(), self._names)), raw=True)

    def _defaults(self) -> Settings:
        return Options().changed(**self._magics.defaults()).settings

    def _chosen_name(self) -> str | None:
        name = self._options.pop("name", None)
        if name is not None and (not str(name).isidentifier() or keyword.iskeyword(name)):
            raise OptionError(f"--name takes a variable name, such as fast; got {name!r:.60}.")
        return name

    def _convert(self, cell: str | None, report_only: bool) -> tuple[Example, Result]:
        __tracebackhide__ = True
        options = self._conversion_options()
        example = self._example(cell)
        with showing_progress() as bar:
            try:
                return example, api.run_request(example.request(), options, bar.stage, report_only)
            except Exception as error:
                raise error.with_traceback(users_traceback(error))  # noqa: B904

    def _conversion_options(self) -> Options:
        """Check the flags. That is done before the body runs, which may be long."""
        keywords = self._magics.defaults() | self._options
        keywords.pop("name", None)
        return Options().changed(**keywords)

    async def await_body(self, cell: str) -> None:
        """Run a body that has a top-level `await`, ahead of the action that needs it."""
        __tracebackhide__ = True
        self._conversion_options()
        self._awaited = await self._body(cell).run_async()

    def _body(self, cell: str) -> Body:
        __tracebackhide__ = True
        if rest := self._arguments.rest:
            raise OptionError(
                f"Unexpected {rest[0].raw.strip()} after %%trtconvert. The call goes in the "
                "cell's body, every flag on the first line, a spec with spaces needs quotes or "
                "brackets, and --name sets the variable."
            )
        return Body(self._shell, cell, 2)

    def _example(self, cell: str | None) -> Example:
        __tracebackhide__ = True
        rest = self._arguments.rest
        if cell is not None:
            return self._awaited or self._body(cell).run()
        if not rest:
            raise OptionError(
                "Give a call or a file, as in: %trtconvert model(x). --help says more."
            )
        if (path := self._path(rest)) is not None:
            return Example(variable_name(Path(path).stem), path, [(None, None)])
        return Body(self._shell, " ".join(word.raw for word in rest), 1, self._local_names).run(
            self._local_names
        )

    def _path(self, words: list[Word]) -> Any:
        if len(words) == 1 and (
            words[0].raw[0] in "$'\""
            or isinstance(self._names.get(words[0].raw), str | os.PathLike)
        ):
            value = self._names.get(words[0].raw) or words[0].value(self._names)
            if not isinstance(value, str | os.PathLike):
                raise OptionError(
                    f"{words[0].raw} is not a path. To convert a module, write a call: model(x)."
                )
            return value
        text = " ".join(word.text for word in words)
        is_path = text.lower().endswith(MODEL_SUFFIXES) or os.path.isfile(text)
        return " ".join(str(word.value(self._names)) for word in words) if is_path else None

    def _converted(self, word: Word) -> tuple[str, Any]:
        name, names = word.text.removeprefix("$"), self._names
        value = Word(name, f"${name}").value(names) if name.partition(".")[0] in names else None
        if find_result(value) is None:
            refuse_compiled(value)
            known = [
                key for key, held in names.items() if isinstance(held, TRTModule) and key[0] != "_"
            ]
            cure = (
                f"Those in the kernel: {', '.join(known)}." if known else "Run %%trtconvert first."
            )
            raise OptionError(
                f"{name} is not a converted module.{did_you_mean(name, known)} {cure}"
            )
        return name, value

    def _only_module(self, magic: str) -> tuple[str, Any]:
        if len(self._arguments.rest) != 1 or "." in self._arguments.rest[0].text:
            raise OptionError(
                f"Name one variable that holds a converted module: %{magic} model_trt"
            )
        return self._converted(self._arguments.rest[0])

    def _workbench(self, name: str, module: Any, usual_name: str | None = None) -> Workbench:
        bench = Workbench(
            name, module, self._shell.user_ns, self._defaults(), self._magics.bench_seconds
        )
        if usual_name is not None:
            naming = ["--name", name] * (name != usual_name)
            bench.history.flags = naming + self._arguments.variables
        return bench
