"""Private APIs for tracing: fake tensors, symbolic sizes, and patches to torch.export."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from nbtrt.core.torch_private import changes
from nbtrt.core.torch_private.op_schemas import named_arguments

with changes.explained():
    from torch import _meta_registrations
    from torch._dispatch.python import enable_python_dispatcher
    from torch._library.fake_impl import FakeImplCtx
    from torch._subclasses import fake_impls
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
    from torch.fx.experimental import _config as shape_config
    from torch.fx.experimental import proxy_tensor
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, statically_known_true

__all__ = ["FakeTensor", "FakeTensorMode", "statically_known_true"]


def size_oblivious() -> contextlib.AbstractContextManager[Any]:
    """Stop torch from assuming, without a guard, that a dynamic size is at least 2."""
    return shape_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def assume(condition: Any) -> None:
    """Tell torch that a condition on symbolic sizes holds."""
    torch._check(condition)


def assert_on_device(truth: torch.Tensor, message: str) -> None:
    """Raise if a tensor is false, without making the host wait for it."""
    torch._assert_async(truth, message)


def depends_on_data(value: Any) -> bool:
    """Return whether a symbolic number or truth rests on a tensor's values."""
    is_symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    return is_symbolic and not value.node.has_hint()


def expression_of(size: Any) -> Any:
    """Return the sympy expression behind a symbolic size."""
    return size.node.expr


def symbol_name(size: Any) -> str:
    """Return the symbol that a SymInt was created with, whatever torch has learnt it equals."""
    return str(size.node._expr)


def shape_env_of(tensor: torch.Tensor) -> Any:
    """Return the `ShapeEnv` that holds a fake tensor's symbols and guards."""
    return tensor.fake_mode.shape_env  # type: ignore[attr-defined]


@contextlib.contextmanager
def traced_with(kernels: dict[Any, Any], window_count: Callable[..., Any]) -> Iterator[None]:
    """While tracing, expand these composite ops, and count a pool's windows, in our own way."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    with contextlib.ExitStack() as patches:
        patches.enter_context(
            mock.patch.object(_meta_registrations, "pooling_output_shape_pad_lr", window_count)
        )
        patches.enter_context(slices_with_known_sizes())
        for op, kernel in kernels.items():
            patches.callback(op._dispatch_cache.clear)
            patches.enter_context(mock.patch.dict(op.py_kernels, {key: kernel}))
            op._dispatch_cache.clear()
        yield


def slices_with_known_sizes() -> contextlib.AbstractContextManager[Any]:
    """Patch torch so that a slice's size is an expression of known sizes, inside the block.

    Between torch 2.9 and 2.14, a slice that may pass the end gets a size that depends on data.
    """
    rules, op = fake_impls.op_implementations_dict, torch.ops.aten.slice.Tensor
    if op not in rules or torch.__version__ >= "2.14":
        return contextlib.nullcontext()
    theirs = rules[op]

    def place(index: Any, size: Any) -> Any:
        if statically_known_true(index >= 0):
            return size if statically_known_true(index >= 2**62) else _least(index, size)
        return -_least(-index - size, 0) if statically_known_true(index < 0) else None

    def rule(mode: Any, func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        _, dim, start, end, step = named_arguments(op, (x, *args), kwargs).values()
        sizes, strides = list(x.shape), list(x.stride())
        first = place(0 if start is None else start, sizes[dim])
        last = sizes[dim] if end is None else place(end, sizes[dim])
        if first is None or last is None:
            return theirs(mode, func, x, *args, **kwargs)
        offset = x.storage_offset() + first * strides[dim]
        sizes[dim], strides[dim] = (step - 1 - _least(first - last, 0)) // step, strides[dim] * step
        return x.as_strided(sizes, strides, offset)

    return mock.patch.dict(rules, {op: rule})


def _least(first: Any, second: Any) -> Any:
    if statically_known_true(first <= second):
        return first
    return second if statically_known_true(second <= first) else torch.sym_min(first, second)


@contextlib.contextmanager
def tagging_new_nodes(tag: dict[str, Any]) -> Iterator[None]:
    """Give the nodes traced inside the block `meta["custom"]`, which later passes carry along."""
    mode = proxy_tensor.get_proxy_mode()
    nodes: Any = mode.tracer.graph.nodes if mode else ()
    count = len(nodes)
    yield
    newest: Iterator[Any] = reversed(nodes)
    for node in itertools.islice(newest, max(len(nodes) - count, 0)):
        node.meta["custom"] = tag


def any_tf32_setting() -> contextlib.AbstractContextManager[Any]:
    """Patch torch so that export works however the user has set TF32, inside the block.

    torch.export reads cuDNN's older TF32 switch, which raises once a user has set the newer.
    """

    def switch_cudnn(enabled: bool, *others: Any, **more: Any) -> tuple[bool]:
        before = torch._C._get_cudnn_enabled()
        torch._C._set_cudnn_enabled(before if enabled is None else enabled)
        return (before,)

    return mock.patch.object(torch.backends.cudnn, "set_flags", switch_cudnn)


def data_sizes_from_zero() -> contextlib.AbstractContextManager[Any]:
    """Patch torch so that a size that depends on data may be 0 or 1, inside the block.

    An older way to declare such a size, which NMS uses, starts it at 2.
    """

    def new_size(context: Any, *, min: int = 0, max: int | None = None) -> Any:
        return context.new_dynamic_size(min=min, max=max)

    return mock.patch.object(FakeImplCtx, "create_unbacked_symint", new_size, create=True)


def before_each_node(notify: Callable[[], None]) -> contextlib.AbstractContextManager[Any]:
    """Call `notify` all through torch's passes over a graph, which can take many seconds."""
    run_node = torch.fx.Interpreter.run_node

    def notifying(interpreter: Any, node: Any) -> Any:
        notify()
        return run_node(interpreter, node)

    return mock.patch.object(torch.fx.Interpreter, "run_node", notifying)


def functionalised(program: Any) -> Any:
    """Return an exported program with its in-place ops made functional."""
    return program.run_decompositions({})


def release_export(shape_env: Any) -> None:
    """Drop torch's references to an exported graph, so that its memory can be freed.

    torch keeps each exported graph in a global, and its shape environment in method caches.
    """
    getattr(proxy_tensor, "_FAKE_TENSOR_ID_TO_PROXY_MAP_FOR_EXPORT", {}).clear()
    if shape_env is not None:
        shape_env.guards, shape_env.tracked_fakes = [], []


def watch_guards(shape_env: Any, notify: Callable[[Any], None]) -> None:
    """Call `notify` with each new guard's expression, while the line that caused it runs."""

    class Watched(list[Any]):
        """A list of guards that reports each one that is appended."""

        def append(self, guard: Any) -> None:
            super().append(guard)
            notify(guard.expr)

    shape_env.guards = Watched(shape_env.guards)


def data_range(shape_env: Any, name: str) -> tuple[float, float]:
    """Return the bounds that torch knows for a size that depends on data."""
    span = next(span for s, span in shape_env.var_to_range.items() if s.name == name)
    return float(span.lower), float(span.upper)


class FakeWorld:
    """Makes fake tensors over sizes of our choosing, and records what is assumed about them."""

    def __init__(self) -> None:
        self._env = ShapeEnv(duck_shape=False, specialize_zero_one=False)
        self._mode = FakeTensorMode(shape_env=self._env, allow_non_fake_inputs=True)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Make the tensors that are created inside the block fake."""
        # Without autograd, composite ops reach a dispatch mode whole.
        with torch.inference_mode(), size_oblivious(), enable_python_dispatcher(), self._mode:
            yield

    def new_int(self, hint: int, low: int, high: int) -> torch.SymInt:
        """Return a new symbolic size from `low` to `high`, whose example value is `hint`."""
        from torch._dynamo.source import ConstantSource

        source = ConstantSource(f"size{len(self._env.var_to_range)}")
        created = self._env.create_symbol(
            hint, source, DimDynamic.DYNAMIC, positive=None, do_not_specialize_zero_one=True
        )
        # torch would replace a symbol whose range is one number, and lose the link to its size.
        self._env.constrain_symbol_range(created, low, max(high, low + 1))
        return self._env.create_symintnode(created, hint=hint)  # type: ignore[return-value]

    def new_float(self) -> torch.SymFloat:
        """Return a new symbolic float, of which nothing is known."""
        with self._env.ignore_fresh_unbacked_symbols():
            return self._env.create_unbacked_symfloat()

    def without_guards(self) -> contextlib.AbstractContextManager[Any]:
        """Record no assumptions about sizes inside the block."""
        return self._env.suppress_guards()

    @property
    def guards(self) -> list[Any]:
        """The assumptions made about sizes so far, as sympy expressions."""
        return [guard.expr for guard in self._env.guards]


def is_real(value: Any) -> bool:
    """Return whether the value is a tensor with data, and not a fake one or a symbolic size."""
    return isinstance(value, torch.Tensor) and not isinstance(value, FakeTensor)


@functools.cache
def numpy_in_torch() -> Any:
    """Return `torch._numpy`, the imitation of NumPy on tensors that torch.compile uses."""
    return importlib.import_module("torch._numpy")


def is_numpy_in_torch(frame: Any) -> bool:
    """Return whether the frame was called from `torch._numpy`."""
    return str(frame.f_back.f_globals.get("__name__")).startswith("torch._numpy")


@functools.cache
def check_torch() -> None:
    """Raise MachineError unless the private APIs that tracing needs work in this torch.

    A failure in the middle of a trace would pass for a fault of the model's.
    """
    op = torch.ops.aten.relu.default
    heard: list[Any] = []
    with changes.explained():
        with traced_with({op: op}, print), any_tf32_setting():
            fakes = FakeWorld()
        with fakes.active(), tagging_new_nodes({}):
            size = fakes.new_int(5, 1, 9)
            tensor = torch.empty(size)
            watch_guards(shape_env_of(tensor), heard.append)
            name, span = symbol_name(size), data_range(shape_env_of(tensor), symbol_name(size))
            works = bool(size > 3) and heard and (str(expression_of(size)), span) == (name, (1, 9))
    if not works:
        raise changes.changed("its guards on sizes go unrecorded")


def input_ranges(program: Any) -> Iterator[list[tuple[int, tuple[str, int, int] | None]]]:
    """Yield the axes of each tensor input of an exported program.

    Each axis is a pair: the example's size, and (name, min, max) if it is a symbol with a finite
    range, or else None.
    """
    ranges = {str(name): span for name, span in program.range_constraints.items()}
    wanted = set(program.graph_signature.user_inputs)

    def axis(size: Any) -> tuple[int, tuple[str, int, int] | None]:
        span = None if isinstance(size, int) else ranges.get(str(size))
        if span is None or not str(size).isidentifier() or span.upper > 2**31 - 1:
            return size if isinstance(size, int) else size.node.hint, None
        return size.node.hint, (str(size), int(span.lower), int(span.upper))

    for node in program.graph.nodes:
        if node.name in wanted and isinstance(node.meta.get("val"), torch.Tensor):
            yield [axis(size) for size in node.meta["val"].shape]
