"""The backend itself. It converts a graph at its first call, and again when it must."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx, nn

from nbtrt.api import Calls, run_request
from nbtrt.compile_backend import ranges
from nbtrt.compile_backend.aliases import Aliases
from nbtrt.compile_backend.graph_module import Inputs, module_of, number_in, variable_paths
from nbtrt.compiled_graphs import (
    ConvertedGraph,
    count_run,
    forget,
    keep,
    running_modules,
)
from nbtrt.core.errors import InputError, NbtrtError, OptionError, ShapeError, first_line
from nbtrt.core.settings import Options, Settings
from nbtrt.core.torch_private import dynamo
from nbtrt.core.torch_private.module_internals import unwrapped
from nbtrt.core.warning import warn
from nbtrt.ir.selection import module_paths, mutable_weights
from nbtrt.module import TRTModule, conversion_of, result_of_module
from nbtrt.precision.recipe import recipe_for
from nbtrt.sandbox.views import is_dense
from nbtrt.shapes.spec import parse_profiles

_BY_PATH = ("mutable", "torch_modules", "fp32_modules")
_MOST_BUILDS = 8  # of one graph with one set of weights, for other sizes and numbers
_NEEDS_GRADIENT = (
    "nbtrt runs in torch whatever needs a gradient. For inference, call the model under "
    "torch.no_grad()."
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
        raise OptionError('Under torch.compile, name modules by their paths, as in "layer4.*".')
    made = (dynamo.traced_value(node) for node in graph.graph.output_node().all_input_nodes)
    if any(x.grad_fn is not None for x in made if isinstance(x, torch.Tensor)):
        _warn_once(_NEEDS_GRADIENT, _said)
        return graph.forward
    return graph.forward if dynamo.leaves_grad_mode_changed(graph.graph) else _Graph(graph, checked)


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


def _warn_once(message: str, said: set[str]) -> None:
    if message not in said:
        said.add(message)
        warn(message)


class _Graph:
    """One graph, with its conversions. Dynamo uses a graph for every instance of a class."""

    def __init__(self, graph: fx.GraphModule, options: Options) -> None:
        self._graph, self._options, self._inputs = graph, options, Inputs(graph.graph)
        self._wanted = next(iter(parse_profiles(options.shapes)), {})
        self._aliases, self._said = Aliases(graph.graph, self._inputs), set[str]()
        self._converted = weakref.WeakValueDictionary[
            tuple[tuple[int, ...], Hashable], ConvertedGraph
        ]()
        self._lock = threading.RLock()

    def __call__(self, *args: Any) -> Any:
        with self._lock:
            fast, inputs = self._ready_for(args), self._inputs
        if fast is None:
            return self._graph(*args)
        try:
            with torch.no_grad():
                results = fast(*(args[place] for place in inputs.data.values()))
        except InputError as miss:
            _warn_once(f"A call of a compiled graph runs in torch: {first_line(miss)}", self._said)
            return self._graph(*args)
        return self._aliases.restored(results, args)

    def _ready_for(self, args: Sequence[Any]) -> TRTModule | None:
        """Return engines for this call's weights, numbers and sizes; None to run it in torch."""
        inputs = self._inputs
        if not inputs.data:
            return None
        weights = tuple(id(args[place]) for place in inputs.weights)
        key = weights, tuple(number_in(args[place]) for place in inputs.numbers)
        known, sizes = self._converted.get(key), ranges.sizes_in(inputs, args)
        for place, alias in known.aliases.items() if known else ():
            if not alias.is_set_to(args[place]):  # its `.data` has been assigned
                alias.data = args[place].data
        if known is None and (state := self._reassigned(weights)):  # as a recurrent state is
            self._take_as_data(state)
            return self._ready_for(args)
        if known is None or (known.fast and not ranges.fits(sizes, known.spans)):
            others = (x.builds for k, x in self._converted.items() if k[0] == weights)
            if sum(others) >= _MOST_BUILDS:
                return self._in_torch(f"its sizes or numbers have needed {_MOST_BUILDS} builds")
            callers = running_modules()
            known = known or self._unconverted(args, unwrapped(callers[-1]) if callers else None)
            if self._convert(known, args, sizes):
                return self._ready_for(args)
            if key not in self._converted:
                self._converted[key] = known
                keep(known, callers or [self], (args[place] for place in known.aliases))
        count_run(known)
        if known.fast and result_of_module(known.fast).change():
            try:
                known.fast.refit()
            except NbtrtError as error:  # such as NaN in a weight; a later change may mend that
                return self._in_torch(str(error))
        return known.fast

    def _unconverted(self, args: Sequence[Any], caller: nn.Module | None) -> ConvertedGraph:
        """Return the graph as a module that shares this call's parameters, but lets them go."""
        aliases = {
            place: nn.Parameter(x.detach(), requires_grad=False)
            for place in self._inputs.weights
            if type(x := args[place]) is nn.Parameter and is_dense(x)
        }
        given = [aliases.get(place, x) for place, x in enumerate(args)]
        starts = variable_paths(self._inputs, args, caller)
        return ConvertedGraph(module_of(self._graph, self._inputs, given, starts), aliases)

    def _convert(self, known: ConvertedGraph, args: Sequence[Any], sizes: dict[str, int]) -> bool:
        """Build for this call, with the widest ranges that hold. Return whether to start again."""
        data = tuple(args[place].detach() for place in self._inputs.data.values())
        *wide, exact = ranges.candidates(self._inputs, sizes, known.spans, self._wanted)
        known.builds += 1
        settings = _for_this_graph(self._options.settings, known.module)
        for spans in (*wide, exact):
            shapes = ranges.specs_for(self._inputs, args, spans, self._wanted)
            options = replace(self._options, settings=settings, shapes=shapes)
            try:
                fast = TRTModule(run_request(Calls(known.module, [(data, None)]), options))
                break
            except NbtrtError as error:
                if isinstance(error, ShapeError) and spans is not exact:
                    continue
                if isinstance(error, OptionError) or not options.settings.fallback:
                    raise
                known.fast = self._in_torch(str(error))
                return False
        known.spans, known.result = spans, result_of_module(fast)
        has_state = conversion_of(fast).has_state
        # Engines keep written buffers to themselves. As arguments, the model's own are written.
        if has_state and self._inputs.buffers:
            self._take_as_data(self._inputs.buffers)
            return True
        known.fast = fast if fast.engines and not has_state else None
        return False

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

    def _in_torch(self, why: str) -> TRTModule | None:
        _warn_once(f"A compiled graph runs in torch: {why}", self._said)
        return None
