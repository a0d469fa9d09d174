"""Keeps what the `torch.compile` backend has converted, and shows it as one result."""

from __future__ import annotations

import inspect
import itertools
import traceback
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any, NoReturn

from torch import nn

from nbtrt.core.errors import OptionError
from nbtrt.core.performance.kernels import Kernels
from nbtrt.core.report import Report
from nbtrt.core.report_rows import merged
from nbtrt.core.torch_private import dynamo
from nbtrt.core.torch_private.module_internals import unwrapped
from nbtrt.module import TRTModule, result_of_module
from nbtrt.result import Result
from nbtrt.runtime.compiled import Compiled
from nbtrt.runtime.dispatch import Site

_calls = itertools.count()


@dataclass(eq=False)
class ConvertedGraph:
    """One of Dynamo's graphs, with one set of weights and numbers."""

    module: nn.Module
    place: Hashable  # the code and the weights, which graphs for other sizes and numbers share
    keywords: dict[str, Any]  # the user's `options`
    fast: TRTModule | None = None  # None if it runs in torch
    result: Result | None = None  # of the last conversion, even if that gave no engine
    spans: dict[str, tuple[int, int]] = field(default_factory=dict)
    builds: int = 0
    callers: set[tuple[str, int]] = field(default_factory=set)  # where their code starts
    last_call: int = field(default_factory=_calls.__next__)

    def note_call(self) -> None:
        """Make this the graph that has run most recently."""
        self.last_call = next(_calls)


# Dynamo keeps a graph for as long as its code lives, so the user's modules own the engines.
_by_module = weakref.WeakKeyDictionary[nn.Module, list[ConvertedGraph]]()
_alive = weakref.WeakSet[ConvertedGraph]()
_views = weakref.WeakKeyDictionary[Any, "CompiledGraphs"]()


def running_modules() -> list[nn.Module]:
    """Return the modules whose calls this thread is inside, the outermost last."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    calls = (frame for frame in frames if frame.f_code is nn.Module.__call__.__code__)
    return list(dict.fromkeys(frame.f_locals["self"] for frame in calls))


def keep_with_callers(graph: ConvertedGraph) -> bool:
    """Note the modules and functions that are calling. Return whether a module keeps the graph."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    for module in (modules := running_modules()):
        _by_module.setdefault(module, []).append(graph)
    graph.callers = {_start_of(frame.f_code) for frame in frames}
    _alive.add(graph)
    return bool(modules)


def forget(graph: ConvertedGraph) -> None:
    """Drop a conversion that no call will use again."""
    _alive.discard(graph)
    for graphs in _by_module.values():
        graphs[:] = [each for each in graphs if each is not graph]


def _start_of(code: CodeType) -> tuple[str, int]:
    return code.co_filename, code.co_firstlineno


def result_of_compiled(value: Any) -> Result | None:
    """Return what has been converted for a compiled module or function, if anything has."""
    if not dynamo.is_compiled(value):
        return None
    if isinstance(value, nn.Module):
        graphs, name = _by_module.get(value, []), type(unwrapped(value)).__name__
    else:
        code = getattr(inspect.unwrap(value), "__code__", None)
        graphs, name = [x for x in _alive if code and _start_of(code) in x.callers], value.__name__
    graphs = sorted((x for x in graphs if x.result), key=lambda graph: graph.last_call)
    # A call runs one of a place's graphs, so sums over them all would count its work again.
    latest = sorted({x.place: x for x in graphs}.values(), key=lambda graph: graph.last_call)
    results = [result_of_module(x.fast) if x.fast else x.result for x in latest]
    if not results:
        return None
    if value not in _views or _views[value].results != results:
        others, keywords = len(graphs) - len(latest), latest[-1].keywords
        _views[value] = CompiledGraphs.of_graphs(name, [*filter(None, results)], others, keywords)
    return _views[value]


class CompiledGraphs(Result):
    """The results of several graphs, for reports. They cannot be called without Dynamo."""

    results: list[Result]
    keywords: dict[str, Any]

    @classmethod
    def of_graphs(
        cls, name: str, results: list[Result], others: int, keywords: dict[str, Any]
    ) -> CompiledGraphs:
        """Join the results. `others` counts the graphs that were left out of them."""
        named = {f"graph {number}": each.compiled for number, each in enumerate(results, 1)}
        sites = {
            Site(key): next(iter(each.sites.values())) for key, each in named.items() if each.sites
        }
        first, report = results[0].compiled, _joined(name, named)
        if others:
            notice = (
                f"This shows the graphs that ran last, and not the {others} for other sizes or "
                "numbers."
            )
            report = replace(report, notices=(*report.notices, notice))
        view = cls(
            Compiled(sites=sites, report=report, target=first.target, settings=first.settings)
        )
        view.results, view.keywords = results, keywords
        return view

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise OptionError(
            "A model from torch.compile can only be analysed: it builds its engines as it is "
            "called. To save, export, time or rebuild them, use nbtrt.convert or "
            "nbtrt.accelerate on the original."
        )

    own_job = refitted = save = export = _refuse


def _joined(name: str, named: dict[str, Compiled]) -> Report:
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
        ops=merged(row for each in every for row in each.ops),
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
            replace(profile, engine=profile.engine + start)
            for each, start in zip(every, before, strict=False)
            for profile in each.engine_profiles
        ),
    )
