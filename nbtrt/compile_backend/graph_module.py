"""Makes an ordinary module of one of Dynamo's graphs, whose weights and sizes are all inputs."""

from __future__ import annotations

import copy
import functools
import inspect
import keyword
import operator
import re
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx, nn

from nbtrt.core.torch_private import dynamo
from nbtrt.core.user_code import is_model_code

_CALL = (lambda run: run()).__code__


class Inputs:
    """The places of a graph's inputs, by what they are.

    It must be made while Dynamo is compiling, which afterwards forgets where inputs came from.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self.nodes = list(graph.find_nodes(op="placeholder", sort=False))
        self.paths = [*map(dynamo.path_of, self.nodes)]
        self.weights, self.numbers, self.data = list[int](), list[int](), dict[str, int]()
        self.axes: dict[str, tuple[int, int]] = {}  # a place and an axis with each dynamic size
        for place, node in enumerate(self.nodes):
            value = dynamo.traced_value(node)
            if not isinstance(value, torch.Tensor) or dynamo.is_float(node):
                self.numbers.append(place)
            elif dynamo.is_held_by_a_module(node) or isinstance(value, nn.Parameter):
                self.weights.append(place)
            else:
                self._add_data(place)
        values = {place: dynamo.traced_value(self.nodes[place]) for place in self.numbers}
        named = {p: dynamo.name_of(x) for p, x in values.items() if isinstance(x, torch.SymInt)}
        self.symbols = {name: place for place, name in named.items() if name}
        # The numbers that are a size of the data, each with its tensor's place and its axis.
        self.sizes = {at: self.axes[name] for at, name in named.items() if name in self.axes}
        self.numbers = [place for place in self.numbers if place not in self.sizes]

    def _add_data(self, place: int) -> None:
        names = map(dynamo.name_of, dynamo.traced_value(self.nodes[place]).shape)
        self.axes = {name: (place, axis) for axis, name in enumerate(names) if name} | self.axes
        name = "_".join(self.paths[place]).removeprefix("kwargs_")
        self.data = self.data | {_unused(name, self.data): place}

    @property
    def buffers(self) -> list[int]:
        """The places of the weights that are not parameters."""
        values = {place: dynamo.traced_value(self.nodes[place]) for place in self.weights}
        return [place for place, x in values.items() if not isinstance(x, nn.Parameter)]

    def with_data(self, places: Collection[int]) -> Inputs:
        """Return a copy in which these weights count as data."""
        made = copy.copy(self)
        made.weights = [place for place in self.weights if place not in places]
        for place in places:
            made._add_data(place)
        return made

    @property
    def shapes(self) -> dict[str, torch.Size]:
        """The symbolic shape of each tensor of data."""
        return {name: dynamo.traced_value(self.nodes[at]).shape for name, at in self.data.items()}


def _unused(text: str, taken: Collection[str]) -> str:
    name = re.sub(r"\W", "_", text)
    while name in taken or not name.isidentifier() or keyword.iskeyword(name) or name == "self":
        name = f"_{name}"
    return name


class Scope(nn.Module):
    """Stands for one of the user's modules, so that its ops and weights keep their paths."""

    def forward(self, run: Callable[[], Any]) -> Any:
        return run()

    def inside(self, path: Sequence[str]) -> Scope:
        """Return the scope at a path, made if need be."""
        name = _attribute(path[0]) if path else ""
        if name and name not in dict(self.named_children()):
            self.add_module(name, Scope())
        return getattr(self, name).inside(path[1:]) if name else self


def _attribute(step: str) -> str:
    return step.replace(".", "_") + "_" * hasattr(Scope, step)


def module_of(
    graph: fx.GraphModule, inputs: Inputs, args: Sequence[Any], caller: nn.Module | None
) -> nn.Module:
    """Return a module that takes the graph's data. It has this call's weights and numbers.

    Its paths start from `caller`, the outermost module that is running, as far as weights show.
    """
    starts = _starts(inputs, args, caller)

    def whole(path: Sequence[str]) -> list[str]:
        return [*starts.get(path[0], ()), *path[1:]] if path else []

    scopes = {node: whole(dynamo.module_path(node)) for node in graph.graph.nodes}
    paths: dict[int, str] = {}
    numbers = {place: number_in(args[place]) for place in inputs.numbers}

    def forward(module: Scope, *given: torch.Tensor, **named: torch.Tensor) -> Any:
        data = dict(zip(inputs.data, given, strict=False)) | named
        values: dict[int, Any] = {
            at: _Float(x) if isinstance(x, float) else x for at, x in numbers.items()
        }
        values |= {place: operator.attrgetter(path)(module) for place, path in paths.items()}
        values |= {place: data[name] for name, place in inputs.data.items()}
        values |= {place: values[at].shape[axis] for place, (at, axis) in inputs.sizes.items()}
        return _InScopes(graph, module, scopes).run(*(values[place] for place in sorted(values)))

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind) for name in ("self", *inputs.data)]
    vars(forward)["__signature__"] = inspect.Signature(parameters)
    module = type("Graph", (Scope,), {"forward": forward})()
    for scope in scopes.values():
        module.inside(scope)
    for place in inputs.weights:
        *path, name = inputs.paths[place]
        owner = module.inside(whole(path))
        name = _unused(_attribute(name), dir(owner))
        is_parameter = isinstance(args[place], nn.Parameter)
        (owner.register_parameter if is_parameter else owner.register_buffer)(name, args[place])
        paths[place] = ".".join([*map(_attribute, whole(path)), name])
    return module.eval()


def _starts(inputs: Inputs, args: Sequence[Any], caller: nn.Module | None) -> dict[str, list[str]]:
    """Return the path in `caller` of each variable through which the code reached a weight."""
    held = (*caller.named_parameters(), *caller.named_buffers()) if caller is not None else ()
    names, found = {id(x): name.split(".") for name, x in held}, {}
    for place in inputs.weights:
        (variable, *rest), name = inputs.paths[place], names.get(id(args[place]), [])
        if rest and name[-len(rest) :] == rest:
            found[variable] = name[: -len(rest)]
    return found


def number_in(given: Any) -> Any:
    """Return the Python number that an input stands for."""
    return given.item() if isinstance(given, torch.Tensor) else given


class _Float(float):
    """A float in place of the tensor that Dynamo wraps it in."""

    def item(self) -> float:
        return float(self)


class _InScopes(fx.Interpreter):
    """Runs each node in its module's scope, and from a frame with its line of the user's code."""

    def __init__(
        self, graph: fx.GraphModule, root: Scope, scopes: dict[fx.Node, list[str]]
    ) -> None:
        super().__init__(graph)
        self._root, self._scopes, self.extra_traceback = root, scopes, False

    def run_node(self, node: fx.Node) -> Any:
        run: Callable[[], Any] = functools.partial(super().run_node, node)
        if frames := [each for each in dynamo.frames_of(node) if is_model_code(each[0])]:
            code = _CALL.replace(co_filename=frames[-1][0], co_firstlineno=frames[-1][1])
            run = functools.partial(types.FunctionType(code, {}), run)
        path = self._scopes[node]
        return (
            operator.attrgetter(".".join(map(_attribute, path)))(self._root)(run) if path else run()
        )
