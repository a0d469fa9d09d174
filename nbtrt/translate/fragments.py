"""Translates one op into a fragment of ONNX. Ops that are alike share one fragment."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import torch

from nbtrt import torch_private
from nbtrt.errors import first_line
from nbtrt.graph import Op, RunDevice, TensorType, Value, transform, walk
from nbtrt.rewrites import registry, tools
from nbtrt.shapes.ranges import Profile, bounds_over, corner, counterexample
from nbtrt.shapes.sizes import TESTS, Size, evaluate, from_sympy, is_float


class Way(enum.Enum):
    """The ways to translate an op, in the order that they are tried."""

    CONVERTER = "the user's converter"
    USUAL = "a built-in rewrite where one applies, else onnxscript's translation"
    DECOMPOSED = "torch's decomposition into core ops"


@dataclass(frozen=True, eq=False)
class Fragment:
    """A graph whose inputs are the op's tensors and then `sizes`."""

    graph: onnx.GraphProto
    sizes: tuple[Size, ...]
    reason: str | None  # why it counts as rewritten


@dataclass(frozen=True)
class Untranslatable:
    why: str
    declined: bool = False  # a rewrite chose torch; `why` is then fit to show as the reason


class Translator:
    def __init__(self, types: dict[str, TensorType], profiles: Sequence[Profile]) -> None:
        self._types, self._profiles = types, profiles
        self._done: dict[Any, Fragment | Untranslatable] = {}

    def translate(self, op: Op, way: Way) -> Fragment | Untranslatable:
        def described(leaf: Any) -> Any:
            if isinstance(leaf, Value):
                return op.inputs.index(leaf.name), self._types[leaf.name]
            return leaf

        key = (op.target, way, repr(transform((op.args, op.kwargs), described)))
        if key not in self._done:
            self._done[key] = self._attempt(op, way)
        return self._done[key]

    def _attempt(self, op: Op, way: Way) -> Fragment | Untranslatable:
        try:
            return _Attempt(op, self._types, self._profiles).run(way)
        except tools.Declined as declined:
            return Untranslatable(str(declined), declined=True)
        except MemoryError:
            raise
        except Exception as error:  # rewrites, decompositions and converters may raise anything
            while error.__cause__ is not None and isinstance(error.__cause__, Exception):
                error = error.__cause__
            return Untranslatable(first_line(error))


class _Attempt:
    def __init__(self, op: Op, types: dict[str, TensorType], profiles: Sequence[Profile]) -> None:
        self._op, self._types, self._profiles = op, types, profiles
        self._world = torch_private.FakeWorld()
        self._symbolic: dict[Size, Any] = {}
        self._meaning: dict[str, Size] = {}

    def _to_torch(self, size: Any) -> Any:
        """A new symbol for each expression: what is assumed about it is checked afterwards."""
        if not isinstance(size, Size):
            return size
        if size not in self._symbolic:
            if size.op in TESTS:
                raise NotImplementedError("a flag depends on a dynamic size")
            if is_float(size):
                made: Any = self._world.new_float()
            else:
                hint = evaluate(size, corner(self._profiles[0], "max"))
                made = self._world.new_int(hint, *bounds_over(size, self._profiles))
            self._symbolic[size] = made
            self._meaning[torch_private.symbol_name(made)] = size
        return self._symbolic[size]

    def _from_torch(self, symbolic: Any) -> Any:
        if isinstance(symbolic, int):
            return symbolic
        return from_sympy(torch_private.expression_of(symbolic), self._meaning)

    def _fake(self, name: str) -> torch.Tensor:
        kind = self._types[name]
        return torch.empty([self._to_torch(size) for size in kind.shape], dtype=kind.dtype)

    def run(self, way: Way) -> Fragment:
        # Imported here because onnxscript takes a second to load.
        from nbtrt.translate.emitter import Emitter
        from nbtrt.translate.lowering import Lowering

        op = self._op
        emitter = Emitter(self._from_torch)
        rewrites = not registry.is_disabled(op.target)
        lowering = Lowering(self._world, emitter, rewrites, to_core=way is Way.DECOMPOSED)
        token = tools.BOUNDS.set(lambda size: bounds_over(self._from_torch(size), self._profiles))
        try:
            with self._world.active():
                results = self._lower(way, emitter, lowering)
        finally:
            tools.BOUNDS.reset(token)
        self._check(results)
        graph = emitter.finish(results)
        reasons = {
            Way.CONVERTER: "computed by your converter",
            Way.DECOMPOSED: "decomposed into simpler ops",
        }
        reason = reasons.get(way) or next(reversed(lowering.reasons), None)
        return Fragment(graph, tuple(emitter.sizes), reason)

    def _lower(self, way: Way, emitter: Any, lowering: Any) -> list[torch.Tensor]:
        op = self._op
        fakes = {name: self._fake(name) for name in op.inputs}
        for fake in fakes.values():
            emitter.add_input(fake)

        def argument(leaf: Any) -> Any:
            if isinstance(leaf, RunDevice):
                return torch.device("cpu")
            return fakes[leaf.name] if isinstance(leaf, Value) else self._to_torch(leaf)

        args, kwargs = transform((op.args, op.kwargs), argument)
        if way is Way.CONVERTER:
            results = _run_converter(op.target, args, kwargs, lowering)
        else:
            known = [self._fake(name) for name in op.results]
            results = lowering.lower(op.target, args, kwargs, known)
        return [x for x in walk(results) if isinstance(x, torch.Tensor)]

    def _check(self, results: list[torch.Tensor]) -> None:
        claims = [from_sympy(guard, self._meaning) for guard in self._world.guards]
        if not all(map(self._always, claims)):
            raise NotImplementedError("its translation does not hold at every size in the range")
        if len(results) != len(self._op.results):
            raise TypeError(f"it gives {len(results)} tensors in place of {len(self._op.results)}")
        for result, name in zip(results, self._op.results, strict=True):
            wanted = self._types[name]
            shape = tuple(map(self._from_torch, result.shape))
            same_shape = len(shape) == len(wanted.shape) and all(
                a == b or self._always(Size("eq", (a, b)))
                for a, b in zip(shape, wanted.shape, strict=True)
            )
            if not same_shape or result.dtype != wanted.dtype:
                raise TypeError(f"it gives {TensorType(result.dtype, shape)} in place of {wanted}")

    def _always(self, claim: Any) -> bool:
        return all(counterexample(claim, profile) is None for profile in self._profiles)


def _run_converter(target: Any, args: Any, kwargs: Any, lowering: Any) -> Any:
    from nbtrt.translate.lowering import WriteThroughView

    function = registry.converter_for(target)
    assert function is not None

    def run(*args: Any, **kwargs: Any) -> Any:
        return registry.call_converter(function, target, args, kwargs)

    with lowering:
        try:
            results = run(*args, **kwargs)
        except WriteThroughView:
            results = torch.func.functionalize(run)(*args, **kwargs)
    if results is NotImplemented:
        raise tools.Declined("your converter returned NotImplemented")
    return transform(results, lowering.current)
