"""One function for each command, which gets the positional words and the flags' values."""

from __future__ import annotations

import itertools
import platform
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from nbtrt import api
from nbtrt.cli.models import NamedModel
from nbtrt.cli.selftest.running import run_checks
from nbtrt.cli.selftest.summary import summary
from nbtrt.cli.thresholds import Thresholds
from nbtrt.converted import result_of
from nbtrt.core.cache import clear_cache
from nbtrt.core.errors import FileError, OptionError, did_you_mean
from nbtrt.core.files import as_path, refuse_other_kind, replacing, start_of
from nbtrt.core.performance.gpus import gpu_for, gpu_named
from nbtrt.core.report import Report
from nbtrt.core.settings import Settings
from nbtrt.deployment import plans
from nbtrt.deployment.exporting import EXPORT_FORMATS, check_backend
from nbtrt.deployment.importing import is_reference
from nbtrt.deployment.storage import container
from nbtrt.status import status
from nbtrt.tuning.benchmarking.runner import benchmark
from nbtrt.verify.kept_samples import check_count, example_for
from nbtrt.widgets import markup
from nbtrt.widgets.floor_html import floors_body
from nbtrt.widgets.latency import timings_body
from nbtrt.widgets.progress import showing_progress
from nbtrt.widgets.report_html import report_html
from nbtrt.widgets.status_html import status_bundle

Flags = dict[str, Any]
_BODY = '<body style="max-width:1100px;margin:2em auto;padding:0 1em">'  # a report is known by it


@dataclass
class CommandOutput:
    """What a command prints, and its failures. `--json` prints `data` in place of `text`."""

    text: str
    data: dict[str, Any]
    failures: Sequence[str] = ()


def inspect(words: list[str], options: Flags) -> CommandOutput:
    """Report on a model and check the thresholds, without saving any engine."""
    thresholds, page = Thresholds(options), _page_path(words, options)
    gpu = gpu_named(options.pop("gpu")) if "gpu" in options else None
    with showing_progress() as bar:
        report = _model(words, options).report(bar.stage)
    missed = [*thresholds.missed(report)]
    if not (report.kernels or gpu):
        _write_page(page, report)
        return _report_output(report, missed)
    floors = report.floors(gpu or gpu_for(report.hardware))
    _write_page(page, report, floors_body(floors))
    floor = {"gpu": floors.gpu.name, "estimated_seconds": floors.at_opt.seconds}
    return _report_output(report, missed, repr(report.kernels), repr(floors), floor=floor)


def convert(words: list[str], options: Flags) -> CommandOutput:
    """Convert a model, and save or export it unless it misses a threshold."""
    thresholds, page = Thresholds(options), _page_path(words, options)
    writing = _Writing.of(options)
    model = _model(words, options)
    _keep_apart(page, writing.output, *words * (not model.is_saved))
    with showing_progress() as bar:
        made = model.converted(bar.stage, writing.module, anew=True)
    report = api.analyze(made)
    _write_page(page, report)
    if missed := [*thresholds.missed(report)]:
        return _report_output(report, [*missed, f"{writing.output} was not written"])
    # A model that keeps its Python gets it, on the server, from where it came from here.
    keeps_python = result_of(made).compiled.host is not None
    writing.write(made, model.name if keeps_python and is_reference(model.name) else None)
    return _report_output(report, [], f"Wrote {writing.output}", output=writing.output)


def bench(words: list[str], options: Flags) -> CommandOutput:
    """Convert or load a model, time it, and check the thresholds."""
    thresholds, page = Thresholds(options), _page_path(words, options)
    timing: Flags = {
        key: options.pop(key) for key in ("seconds", "compile", "axes") if key in options
    }
    module = options.pop("module", None)
    with showing_progress() as bar:
        model = _model(words, options)
        made = model.converted(bar.stage, module, anew=False)
        result = result_of(made)
        thresholds.require_a_gpu_for_speed(result.compiled.target.runtime)
        converted, is_made_up = result.model, False
        if converted and (is_made_up := not (converted.example or converted.samples)):
            call = example_for(converted)
            timing |= {"args": call.args, "kwargs": call.kwargs}
        elif not (converted or result.job):
            if model.run is None:
                raise OptionError(
                    "An accelerated object is timed on its run. Have the factory that --module "
                    "names return (subject, run)."
                )
            timing["args"] = model.run
        timings = benchmark(made, progress=bar.advance, **timing)
    _write_page(page, result.report, markup.heading("Latency"), timings_body(timings))
    notes = ["The file has no samples, so floats were random and integers 1."] * is_made_up
    data: dict[str, Any] = {
        "executor": result.report.executor,
        "hardware": result.report.hardware,
        "series": [
            asdict(series) | {"median_ms": timings.main.median(series.name)}
            for series in timings.series
            if series.name in timings.main.ms
        ],
        "verdicts": timings.verdicts(),
        "notes": [*timings.notes, *notes],
        "samples": timings.samples,
        "failures": [*thresholds.missed(result.report, timings)],
    }
    return CommandOutput("\n".join([repr(timings), *notes]), data, data["failures"])


def info(words: list[str], options: Flags) -> CommandOutput:
    """Describe the machine and the cache, after emptying the cache if asked to."""
    _take_no_words("info", words)
    if options.get("clear_cache"):
        clear_cache()
    found = status(Settings(), {})
    found.facts[:] = [fact for fact in found.facts if fact[0] != "live engines"]
    data = dict(found.facts) | {"problem": found.problem}
    failures = ["this machine cannot convert as it is"] * bool(found.problem)
    return CommandOutput(status_bundle(found)["text/plain"], data, failures)


def selftest(words: list[str], options: Flags) -> CommandOutput:
    """Run the self-test's checks, and summarise them with the facts of the machine."""
    _take_no_words("selftest", words)
    with showing_progress() as bar:
        results = list(run_checks(bar.advance))
    facts = {"system": platform.platform(), "Python": platform.python_version()}
    facts |= status(Settings(), {}).facts
    del facts["live engines"], facts["cache"]  # whose folder may name the user
    data = {"machine": facts, "checks": [*map(asdict, results)]}
    failures = [result.name for result in results if result.status == "failed"]
    return CommandOutput(summary(facts, results), data, failures)


def _take_no_words(command: str, words: list[str]) -> None:
    if words:
        raise OptionError(f"{command} takes no argument; got {words[0]}.")


@dataclass
class _Writing:
    """The flags about `convert`'s output. They are checked first, as a conversion may be long."""

    output: str
    format: str = "saved"
    samples: int | None = None
    rename: Sequence[str] = ()
    outputs: Sequence[str] | None = None
    module: str | None = None
    batching: bool = True
    backend: str = "auto"

    @classmethod
    def of(cls, options: Flags) -> _Writing:
        """Take the output flags out of `options`, and check them."""
        if "output" not in options:
            raise OptionError(
                "Say where to write it, as in -o model.nbtrt. inspect writes nothing."
            )
        return cls(**{f.name: options.pop(f.name) for f in fields(cls) if f.name in options})

    def __post_init__(self) -> None:
        if self.format not in (formats := ("saved", *EXPORT_FORMATS)):
            hint = did_you_mean(self.format, formats)
            raise OptionError(f"--format is saved, plans or triton; got {self.format}.{hint}")
        check_count(self.samples)
        if self.format == "saved":
            self._check_file(as_path(_writable(self.output)))
        if self.format == "saved" and (self.rename or self.outputs):
            raise OptionError("--rename and --outputs are for --format plans or triton.")
        if self.format != "triton" and not self.batching:
            raise OptionError("--no-batching is for --format triton.")
        check_backend(self.backend, self.format)
        for pair in (pair for pair in self.rename if "=" not in pair):
            raise OptionError(f"--rename takes OLD=NEW, as in x=images; got {pair}.")

    @property
    def _is_plan(self) -> bool:
        return self.format == "saved" and as_path(self.output).suffix.lower() in plans.PLAN_SUFFIXES

    def _check_file(self, path: Path) -> None:
        (plans.check_place_of_plan if self._is_plan else container.check_place)(path)
        if self._is_plan and self.samples:
            raise OptionError(
                "A plan holds no --samples. Write model.nbtrt, or a folder with --format plans."
            )
        if path.suffix.lower() in (".onnx", ".py", ".pt2") and not path.exists():
            raise OptionError(
                f"nbtrt does not write {path.suffix} files, so {path} would be misnamed. Write "
                "model.nbtrt or model.plan; --format plans writes a folder with the ONNX in it."
            )

    def write(self, made: Any, factory: str | None) -> None:
        """Save or export. `factory` makes the model, for a server that needs its Python."""
        result = result_of(made)
        if self._is_plan:
            plans.write_plan(result.compiled, as_path(self.output))
            return
        if self.format == "saved":
            result.save(self.output, self.samples)
            return
        result.export(
            self.output,
            self.format,
            samples=self.samples,
            rename=dict(pair.split("=", 1) for pair in self.rename) or None,
            outputs=self.outputs,
            module=self.module or factory,
            batching=self.batching,
            backend=self.backend,
        )


def _model(words: list[str], options: Flags) -> NamedModel:
    if len(words) != 1:
        got = f"; got {' '.join(words)}" * bool(words)
        raise OptionError(f"Name one model: a file, or package.module:factory{got}.")
    return NamedModel(words[0], options)


def _report_output(report: Report, failures: list[str], *lines: str, **more: Any) -> CommandOutput:
    figures = ("coverage", "flop_coverage", "engine_count", "plan_bytes", "activation_bytes")
    data = {name: getattr(report, name) for name in (*figures, "precision_shares", "next_step")}
    data["bottlenecks"] = [each.to_dict() for each in report.bottlenecks]
    data |= report.to_dict() | more | {"failures": failures}
    return CommandOutput("\n\n".join([repr(report), *lines]), data, failures)


def _page_path(words: list[str], options: Flags) -> str | None:
    _keep_apart(options.get("html"), *words[:1])
    if "html" not in options:
        return None
    page = _writable(options.pop("html"))
    refuse_other_kind(as_path(page), "a report of nbtrt's", _is_page)
    return page


def _is_page(path: Path) -> bool:
    return _BODY.encode() in start_of(path, 1024)


def _keep_apart(*paths: str | None) -> None:
    for first, second in itertools.combinations(filter(None, paths), 2):
        if as_path(first).resolve() == as_path(second).resolve():
            raise OptionError(f"Writing {first} would replace {second}. Choose another name.")


def _writable(path: str) -> str:
    if as_path(path).is_dir() or not as_path(path).parent.is_dir():
        raise FileError(f"Cannot write {path}. Name a file in a folder that exists.")
    return path


def _write_page(path: str | None, report: Report, *more: markup.Html) -> None:
    if path is None:
        return
    head = f'<!doctype html><meta charset="utf-8">{markup.tag("title", report.model)}'
    body = report_html(report, None, markup.join(more))
    page = f"{head}{_BODY}{body}</body>"
    try:
        with replacing(as_path(path)) as file:
            file.write(page.encode(errors="replace"))
    except OSError as error:
        raise FileError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
