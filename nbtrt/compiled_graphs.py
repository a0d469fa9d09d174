"""Keeps what the `torch.compile` backend has converted, and shows it as one result."""

from __future__ import annotations

import inspect
import itertools
import traceback
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn
from weakref import WeakKeyDictionary, WeakSet

from torch import nn

from nbtrt.core.errors import OptionError
from nbtrt.core.formatting import plural
from nbtrt.core.performance.kernels import Kernels
from nbtrt.core.report import Report
from nbtrt.core.report_rows import merged
from nbtrt.core.torch_private import dynamo
from nbtrt.core.torch_private.module_internals import unwrapped
from nbtrt.module import TRTModule, result_of_module
from nbtrt.result import Result
from nbtrt.runtime.compiled import Compiled
from nbtrt.runtime.dispatch import Site

ONLY_ANALYSED = (
    "A model from torch.compile can only be analysed: it builds its engines as it is called. To "
    "save, export, time or rebuild them, use nbtrt.convert or nbtrt.accelerate on the original."
)


@dataclass(eq=False)
class ConvertedGraph:
    """One of Dynamo's graphs, with one set of weights and numbers."""

    module: nn.Module
    aliases: dict[int, nn.Parameter]  # its views of the user's parameters, by their places
    fast: TRTModule | None = None  # None if it runs in torch
    result: Result | None = None  # of the last conversion, even if that gave no engine
    spans: dict[str, tuple[int, int]] = field(default_factory=dict)
    builds: int = 0
    parameters: list[weakref.ref[nn.Parameter]] = field(default_factory=list)  # the user's


@dataclass
class _Usage:
    """The graphs that the calls of one compiled module or function have run."""

    every: WeakSet[ConvertedGraph] = field(default_factory=WeakSet)
    last_call: object = None
    # How often the last call ran each, in running order.
    runs: WeakKeyDictionary[ConvertedGraph, int] = field(default_factory=WeakKeyDictionary)


# Dynamo keeps a graph for as long as its code lives, so the user's modules own the engines.
_by_owner = WeakKeyDictionary[object, set[ConvertedGraph]]()
_by_compilation = WeakKeyDictionary[object, _Usage]()
_views = WeakKeyDictionary[Any, "CompiledGraphs"]()


def running_modules() -> list[nn.Module]:
    """Return the modules whose calls this thread is inside, the outermost last."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    calls = (frame for frame in frames if frame.f_code is nn.Module.__call__.__code__)
    return list(dict.fromkeys(frame.f_locals["self"] for frame in calls))


def keep(
    graph: ConvertedGraph, owners: Iterable[object], parameters: Iterable[nn.Parameter]
) -> None:
    """Keep a conversion for as long as any of its owners lives, and all of its parameters do."""
    for owner in owners:
        _by_owner.setdefault(owner, set()).add(graph)
    kept = weakref.ref(graph)
    graph.parameters = [weakref.ref(each, lambda _: forget(kept())) for each in parameters]


def forget(graph: ConvertedGraph | None) -> None:
    """Drop a conversion that no call will use again."""
    for graphs in list(_by_owner.values()):
        graphs.discard(graph)


def count_run(graph: ConvertedGraph) -> None:
    """Note that the present call of a compiled module or function runs this graph."""
    for compilation, call in dynamo.running_calls():
        usage = _by_compilation.get(compilation) or _by_compilation.setdefault(
            compilation, _Usage()
        )
        if call is not usage.last_call:
            usage.last_call, usage.runs = call, WeakKeyDictionary()
        usage.runs[graph] = usage.runs.get(graph, 0) + 1
        usage.every.add(graph)


def result_of_compiled(value: Any) -> Result | None:
    """Return the engines that the last call of a compiled module or function ran, if any."""
    if not (
        dynamo.is_compiled(value) and (usage := _by_compilation.get(dynamo.compilation_of(value)))
    ):
        return None
    runs = {
        result_of_module(graph.fast) if graph.fast else graph.result: count
        for graph, count in list(usage.runs.items())
        if graph.result
    }
    if not runs:
        return None
    if value not in _views or _views[value].runs != runs:
        name = type(unwrapped(value)).__name__ if isinstance(value, nn.Module) else value.__name__
        _views[value] = CompiledGraphs.of_graphs(name, runs, len(usage.every) - len(usage.runs))
    return _views[value]


class CompiledGraphs(Result):
    """The results of several graphs, for reports. They cannot be called without Dynamo."""

    runs: dict[Result, int]

    @classmethod
    def of_graphs(cls, name: str, runs: dict[Result, int], others: int) -> CompiledGraphs:
        """Join the results that a call has run so many times. `others` graphs did not run."""
        named = {f"graph {number}": each.compiled for number, each in enumerate(runs, 1)}
        sites = {
            Site(key): next(iter(each.sites.values())) for key, each in named.items() if each.sites
        }
        first, report = next(iter(runs)).compiled, _joined(name, named, [*runs.values()])
        if others:
            notice = (
                f"This is the last call. It leaves out {plural(others, 'graph')} of other calls."
            )
            report = replace(report, notices=(*report.notices, notice))
        view = cls(
            Compiled(sites=sites, report=report, target=first.target, settings=first.settings)
        )
        view.runs = runs
        return view

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise OptionError(ONLY_ANALYSED)

    own_job = refitted = save = export = _refuse


def _joined(name: str, named: dict[str, Compiled], counts: list[int]) -> Report:
    reports = {key: each.report for key, each in named.items()}
    every, checked = reports.values(), [each.accuracy for each in reports.values()]
    accuracy = replace(
        checked[0],
        passed=all(each.passed for each in checked) or None,
        outputs=tuple(
            replace(error, name=f"{key}: {error.name}")
            for key, each in reports.items()
            for error in each.accuracy.outputs
        ),
        checks=tuple(check for each in checked for check in each.checks),
        notes=tuple(dict.fromkeys(note for each in checked for note in each.notes)),
    )
    before = [0, *itertools.accumulate(len(each.engines) for each in named.values())]
    return replace(
        next(iter(every)),
        model=name,
        ops=merged(
            replace(row, count=n * row.count, flops=n * row.flops)
            for each, n in zip(every, counts, strict=True)
            for row in each.ops
        ),
        segments=tuple(
            replace(row, first=f"{key}: {row.first}")
            for key, each in reports.items()
            for row in each.segments
        ),
        accuracy=accuracy,
        shapes=(),
        notices=tuple(f"{key}: {text}" for key, each in reports.items() for text in each.notices),
        builds=sum(each.builds for each in every),
        seconds=sum(each.seconds for each in every),
        kernels=Kernels(
            replace(kernel, engine=kernel.engine + start)
            for each, start in zip(every, before, strict=False)
            for kernel in each.kernels
        ),
        engine_profiles=tuple(
            replace(profile, engine=profile.engine + start, calls=n * profile.calls)
            for each, start, n in zip(every, before, counts, strict=False)
            for profile in each.engine_profiles
        ),
    )
