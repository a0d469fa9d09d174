"""Keeps what the `torch.compile` backend has converted, and shows it as one result."""

from __future__ import annotations

import inspect
import itertools
import sys
import traceback
from collections import Counter
from collections.abc import Collection, Sequence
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
from nbtrt.ir.assignment import Refusal
from nbtrt.module import TRTModule
from nbtrt.result import Result
from nbtrt.runtime.compiled import Compiled
from nbtrt.runtime.dispatch import Site

ONLY_ANALYSED = (
    "A model from torch.compile can only be analysed: it builds its engines as it is called. To "
    "save, export, time or rebuild them, use nbtrt.convert or nbtrt.accelerate on the original."
)


@dataclass(eq=False)
class GraphInTorch:
    """One of Dynamo's graphs, where it runs with no conversion."""

    cause: Refusal
    report: Report

    @property
    def why(self) -> str:
        """The reason, its detail and its cure, as one text."""
        return " ".join(filter(None, (f"{self.cause.reason}.", self.cause.detail, self.cause.cure)))


@dataclass(eq=False)
class ConvertedGraph:
    """One of Dynamo's graphs, with one set of weights and numbers."""

    module: nn.Module
    fast: TRTModule | None = None  # None if it has no engine
    result: Result | None = None  # of the last conversion, even if that gave no engine
    spans: dict[str, tuple[int, int]] = field(default_factory=dict)
    batch: frozenset[str] | None = None  # the sizes that its engines take as one axis
    failure: Refusal | None = None  # of a build, after which it tries no other
    builds: int = 0


@dataclass
class _Usage:
    """The graphs that the calls of one compiled module or function have run."""

    every: WeakSet[ConvertedGraph] = field(default_factory=WeakSet)
    last_call: object = None
    # How often the last call ran each, in running order.
    runs: WeakKeyDictionary[ConvertedGraph | GraphInTorch, int] = field(
        default_factory=WeakKeyDictionary
    )


_Runs = dict[Result | GraphInTorch, int]

# Dynamo keeps a graph for as long as its code lives, so the user's modules own the engines.
_by_owner = WeakKeyDictionary[object, WeakKeyDictionary[object, set[ConvertedGraph]]]()
_by_compilation = WeakKeyDictionary[object, _Usage]()
_views = WeakKeyDictionary[Any, "CompiledGraphs"]()


def running_modules() -> list[nn.Module]:
    """Return the modules whose calls this thread is inside, the outermost last."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    calls = (frame for frame in frames if frame.f_code is nn.Module.__call__.__code__)
    return list(dict.fromkeys(frame.f_locals["self"] for frame in calls))


def keep(graph: ConvertedGraph, source: object, callers: Sequence[object]) -> None:
    """Keep a conversion for as long as its `source` lives, and one of its callers if it has any."""
    for owner in callers or [source]:
        _by_owner.setdefault(owner, WeakKeyDictionary()).setdefault(source, set()).add(graph)


def _kept() -> list[set[ConvertedGraph]]:
    return [graphs for each in list(_by_owner.values()) for graphs in list(each.values())]


def forget(graph: ConvertedGraph) -> None:
    """Drop a conversion that no call will use again."""
    for graphs in _kept():
        graphs.discard(graph)


def forget_unused() -> None:
    """Drop each conversion with a parameter that only conversions hold, as after its replacement.

    A weak reference would tell that sooner, but torch refuses to swap a tensor that has one.
    """
    counts = {graph: _references(graph.module) for graph in set().union(*_kept())}
    ours = Counter(key for each in counts.values() for key in each)
    ours.update(id(x) for graph in counts if graph.result for x in graph.result.borrowed())
    (alone,) = _references(nn.ParameterList([nn.Parameter()])).values()
    for graph, each in counts.items():
        if any(count - alone < ours[key] for key, count in each.items()):
            forget(graph)


def _references(module: nn.Module) -> dict[int, int]:
    return {id(x): sys.getrefcount(x) for x in module.parameters()}


def count_run(graph: ConvertedGraph | GraphInTorch) -> None:
    """Note that the present call of a compiled module or function runs this graph."""
    for compilation, call in dynamo.running_calls():
        usage = _by_compilation.get(compilation) or _by_compilation.setdefault(
            compilation, _Usage()
        )
        if call is not usage.last_call:
            usage.last_call, usage.runs = call, WeakKeyDictionary()
        usage.runs[graph] = usage.runs.get(graph, 0) + 1
        if isinstance(graph, ConvertedGraph):
            usage.every.add(graph)


def _usage_of(value: Any) -> _Usage:
    found = dynamo.is_compiled(value) and _by_compilation.get(dynamo.compilation_of(value))
    return found or _Usage()


def result_of_compiled(value: Any) -> Result | None:
    """Return what the last call of a compiled module or function ran, if any was converted."""
    usage = _usage_of(value)
    runs: _Runs = {
        each: count
        for graph, count in list(usage.runs.items())
        if (each := graph.result if isinstance(graph, ConvertedGraph) else graph)
    }
    if not any(isinstance(each, Result) for each in runs):
        return None
    if value not in _views or _views[value].runs != runs:
        name = type(unwrapped(value)).__name__ if isinstance(value, nn.Module) else value.__name__
        others = sum(graph not in usage.runs for graph in usage.every)
        _views[value] = CompiledGraphs.of_graphs(name, runs, others)
    return _views[value]


def refuse_compiled(value: Any) -> None:
    """Raise if a value that has no result is a compiled module or function, and say why."""
    if not dynamo.is_compiled(value):
        return
    for graph in list(_usage_of(value).runs):
        if isinstance(graph, GraphInTorch):
            raise OptionError(f"The last call ran wholly in torch, as {graph.why}")
    raise OptionError(
        'No graph of this has been converted. Compile it with backend="nbtrt", and call it; for a '
        "method such as generate, compile with model.compile(...). If Dynamo makes no graph, as "
        "for nn.LSTM, use nbtrt.convert."
    )


class CompiledGraphs(Result):
    """The results of several graphs, for reports. They cannot be called without Dynamo."""

    runs: _Runs

    @classmethod
    def of_graphs(cls, name: str, runs: _Runs, others: int) -> CompiledGraphs:
        """Join the graphs that a call has run so many times. `others` graphs did not run."""
        named = {f"graph {number}": each for number, each in enumerate(runs, 1)}
        built = {key: each.compiled for key, each in named.items() if isinstance(each, Result)}
        sites = {Site(key): next(iter(x.sites.values())) for key, x in built.items() if x.sites}
        reports = {key: built.get(key, each).report for key, each in named.items()}
        converted = [each.report for each in built.values()]
        first, report = next(iter(built.values())), _joined(name, reports, converted, runs.values())
        if others:
            graphs = plural(others, "graph")
            notice = f"This is the last call to reach nbtrt. It leaves out {graphs} of other calls."
            report = replace(report, notices=(*report.notices, notice))
        view = cls(
            Compiled(sites=sites, report=report, target=first.target, settings=first.settings)
        )
        view.runs = runs
        return view

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise OptionError(ONLY_ANALYSED)

    own_job = refitted = save = export = _refuse


def _joined(
    name: str, reports: dict[str, Report], converted: list[Report], counts: Collection[int]
) -> Report:
    """Join the graphs' reports. Only those that were `converted` have an accuracy and a builder."""
    every, checked = reports.values(), [each.accuracy for each in converted]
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
    before = [0, *itertools.accumulate(each.engine_count for each in every)]
    return replace(
        converted[0],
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
