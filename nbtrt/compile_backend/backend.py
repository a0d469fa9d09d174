"""The backend itself. It converts a graph at its first call, and again when it must."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx, nn

from nbtrt.api import Calls, run_request
from nbtrt.compile_backend import ranges
from nbtrt.compile_backend.aliases import Aliases
from nbtrt.compile_backend.graph_module import Inputs, module_of, number_in
from nbtrt.compile_backend.in_torch import NEEDS_GRADIENT, described, lasting_cause
from nbtrt.compiled_graphs import (
    ConvertedGraph,
    GraphInTorch,
    count_run,
    forget,
    forget_unused,
    keep,
    running_modules,
)
from nbtrt.core.errors import InputError, NbtrtError, OptionError, ShapeError
from nbtrt.core.notices import of_kind
from nbtrt.core.settings import Options, Settings
from nbtrt.core.torch_private.module_internals import unwrapped
from nbtrt.core.warning import warn
from nbtrt.ir.assignment import Refusal
from nbtrt.ir.selection import module_paths, mutable_weights
from nbtrt.module import TRTModule, conversion_of, result_of_module
from nbtrt.precision.recipe import recipe_for
from nbtrt.shapes.spec import parse_profiles

_Key = tuple[tuple[int, ...], tuple[str, ...]]  # the ids of a call's weights, and its numbers
_BY_PATH = ("mutable", "torch_modules", "fp32_modules")
_MOST_BUILDS = 8  # of one graph with one set of weights, for other sizes and numbers
_TOO_MANY_BUILDS = Refusal(
    f"its graph has needed {_MOST_BUILDS} builds for other sizes or numbers",
    'Pass a number that varies as a tensor, or give ranges in options={"shapes": ...}.',
)
_said: set[str] = set()


def compile_graph(
    graph: fx.GraphModule,
    _: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str = "",
) -> Callable[..., Any]:
    """Return a function that runs one of Dynamo's graphs. `options` are those of `convert`."""
    checked = Options().changed(**(options or {}))
    if mode:
        raise OptionError(
            f'mode="{mode}" is for Inductor. Pass nbtrt\'s own, as in '
            'options={"precision": "fp16", "cuda_graphs": True}.'
        )
    if "calibration" in (options or {}) or recipe_for(checked.settings.precision).needs_calibration:
        raise OptionError(
            "Calibration data is for a whole model, and torch.compile hands over pieces. Use "
            "nbtrt.convert or nbtrt.accelerate."
        )
    if not all(isinstance(x, str) for name in _BY_PATH for x in getattr(checked.settings, name)):
        raise OptionError(
            'Under torch.compile, name modules and weights by their paths, as in "layer4.*", or '
            '"*" for all.'
        )
    return _Graph(graph, checked)


def _for_this_graph(settings: Settings, module: nn.Module) -> Settings:
    """Leave out the paths that name nothing in this graph. They may be in another."""
    modules, kept = dict(module.named_modules()), {option: list[str]() for option in _BY_PATH}
    for option, paths in kept.items():
        for path in getattr(settings, option):
            with contextlib.suppress(OptionError):
                if option == "mutable":
                    mutable_weights([path], modules)
                else:
                    module_paths(path, modules)
                paths.append(path)
    changes: dict[str, Any] = {option: tuple(paths) for option, paths in kept.items()}
    return replace(settings, **changes)


def _warn_once(message: str) -> None:
    if message not in _said:
        _said.add(message)
        warn(message)


class _Graph:
    """One graph, with its conversions. Dynamo uses a graph for every instance of a class."""

    def __init__(self, graph: fx.GraphModule, options: Options) -> None:
        self._graph, self._options, self._inputs = graph, options, Inputs(graph.graph)
        self._wanted = next(iter(parse_profiles(options.shapes)), {})
        self._aliases = Aliases(graph.graph, self._inputs)
        self._converted = weakref.WeakValueDictionary[_Key, ConvertedGraph]()
        self._in_torch: dict[Refusal, GraphInTorch] = {}
        self._lock = threading.RLock()
        self._lasting = lasting_cause(graph.graph, self._inputs)

    def __call__(self, *args: Any) -> Any:
        with self._lock:
            found, inputs = self._lasting or self._ready_for(args), self._inputs
        if isinstance(found, Refusal):
            return self._run_in_torch(found, args)
        if found.fast is None:  # its report says why it has no engine
            count_run(found)
            return self._graph(*args)
        try:
            with torch.no_grad():
                results = found.fast(*(args[place] for place in inputs.data.values()))
        except InputError as miss:
            return self._run_in_torch(_cause("the engines do not take the call", miss), args)
        count_run(found)
        return self._aliases.restored(results, args)

    def _run_in_torch(self, cause: Refusal, args: Sequence[Any]) -> Any:
        """Run the graph itself, with a warning for each reason that the user can remove."""
        key = replace(cause, detail="")
        if key not in self._in_torch:
            self._in_torch[key] = described(self._graph.graph, cause)
            if cause is NEEDS_GRADIENT:
                _warn_once(f"nbtrt runs in torch whatever needs a gradient. {cause.cure}")
            elif cause is not self._lasting:
                warn(f"Some compiled code runs in torch, as {self._in_torch[key].why}")
        count_run(self._in_torch[key])
        return self._graph(*args)

    def _ready_for(self, args: Sequence[Any]) -> ConvertedGraph | Refusal:
        """Return a conversion for this call's weights, numbers and sizes, or why there is none."""
        inputs = self._inputs
        weights = tuple(id(args[place]) for place in inputs.weights)
        # As text, since 0.0 equals -0.0, and NaN not even itself.
        key = weights, tuple(repr(number_in(args[place])) for place in inputs.numbers)
        known, sizes = self._converted.get(key), ranges.sizes_in(inputs, args)
        if known is None or not (known.result and ranges.fits(sizes, known.spans, known.batch)):
            return self._build(key, args, sizes) or self._ready_for(args)
        if known.fast and known.result.change():
            try:
                known.fast.refit()
                known.result = result_of_module(known.fast)
            except NbtrtError as error:  # such as NaN in a weight; a later change may mend that
                return _cause("its graph cannot be refitted", error)
        return known

    def _build(self, key: _Key, args: Sequence[Any], sizes: dict[str, int]) -> Refusal | None:
        """Take one step towards engines for this call, or return why that cannot be done."""
        known = self._converted.get(key)
        if known is None and (state := self._reassigned(key[0])):  # as a recurrent state is
            self._take_as_data(state)
            return None
        if known and known.failure:
            return known.failure
        if sum(x.builds for k, x in self._converted.items() if k[0] == key[0]) >= _MOST_BUILDS:
            return _TOO_MANY_BUILDS
        if known is None:
            forget_unused()
            callers = running_modules()
            caller = unwrapped(callers[-1]) if callers else None
            known = ConvertedGraph(module_of(self._graph, self._inputs, args, caller))
            self._converted[key] = known
            keep(known, self, callers)
        self._convert(known, args, sizes)
        return None

    def _convert(self, known: ConvertedGraph, args: Sequence[Any], sizes: dict[str, int]) -> None:
        """Build for this call, with the widest ranges that hold. If none does, keep the engines."""
        data = tuple(args[place].detach() for place in self._inputs.data.values())
        axes = ranges.Axes(self._inputs, sizes, self._wanted, known.batch)
        *wide, exact = axes.candidates(known.spans)
        settings = _for_this_graph(self._options.settings, known.module)
        for spans in (*wide, exact):
            options = replace(self._options, settings=settings, shapes=axes.specs(args, spans))
            try:
                fast = TRTModule(run_request(Calls(known.module, [(data, None)]), options))
                break
            except NbtrtError as error:
                if isinstance(error, ShapeError) and spans is not exact:
                    continue
                if isinstance(error, OptionError) or not options.settings.fallback:
                    raise
                known.builds += 1
                known.failure = _cause("its graph cannot be converted", error)
                return
        known.builds += 1
        if not conversion_of(fast).has_state:
            known.fast, known.result = fast if fast.engines else None, result_of_module(fast)
            known.spans, known.batch = (spans, axes.batch) if fast.engines else ({}, None)
        elif self._inputs.buffers:
            # Engines keep written buffers to themselves. As arguments, the model's own are written.
            self._take_as_data(self._inputs.buffers)
        else:
            known.failure = _why_stateful(fast)

    def _reassigned(self, weights: tuple[int, ...]) -> list[int]:
        """Return the buffers in which alone these weights differ from those of a conversion."""
        for earlier, _ in list(self._converted):
            places = zip(self._inputs.weights, earlier, weights, strict=True)
            changed = [place for place, old, new in places if old != new]
            if changed and {*changed} <= {*self._inputs.buffers}:
                return changed
        return []

    def _take_as_data(self, places: list[int]) -> None:
        self._inputs = self._inputs.with_data(places)
        for each in list(self._converted.values()):
            forget(each)
        self._converted.clear()


def _why_stateful(fast: TRTModule) -> Refusal:
    """Say why a conversion keeps state of its own, which the user's model would not see."""
    if conversion_of(fast).host is None:
        return Refusal("its graph writes into a parameter", "Register that as a buffer.")
    why = " ".join(of_kind(fast.report.notices, "general")[:1])
    return Refusal("its graph does not convert as a whole", detail=why)


def _cause(reason: str, error: NbtrtError) -> Refusal:
    return Refusal(reason, detail=str(error))
