"""Private copies of the user's module, so that converting never changes it."""

from __future__ import annotations

import contextlib
import copy
import enum
import functools
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from nbtrt.core.calls import Call
from nbtrt.core.errors import OptionError
from nbtrt.core.torch_private import forget_compiled_call


def is_helper(value: Any) -> bool:
    """A small object of the user's own, in which forward may keep state."""
    kind = type(value)
    if callable(value) or isinstance(value, enum.Enum) or not hasattr(value, "__dict__"):
        return False
    if hasattr(kind, "__len__") or hasattr(kind, "__del__"):  # a data set, or a resource
        return False
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    is_library = "-packages" in file or kind.__module__.partition(".")[0] in (
        *sys.stdlib_module_names,
        "nbtrt",
    )
    return kind is types.SimpleNamespace or not is_library


def snapshot(module: nn.Module) -> nn.Module:
    """A copy in eval mode that owns its weights."""
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise OptionError(f"{name} is not initialised yet. Call the module once, then convert.")
        if tensor.is_meta:
            raise OptionError(f"{name} is on the meta device. Load the weights, then convert.")
    copied = _Copier(_cloned).copy(module).eval()
    for encoder in nesting_encoders(copied):
        encoder.use_nested_tensor = False
    return copied


def nesting_encoders(module: nn.Module) -> list[nn.TransformerEncoder]:
    """Those that, given a padding mask and no gradient, switch to nested tensors."""
    encoders = (part for part in module.modules() if isinstance(part, nn.TransformerEncoder))
    return [encoder for encoder in encoders if getattr(encoder, "use_nested_tensor", False)]


def scratch_copy(module: nn.Module) -> nn.Module:
    """A copy that shares the weights but has its own buffers and attributes, for one run."""
    return _Copier(lambda x: x if isinstance(x, nn.Parameter) else _cloned(x)).copy(module)


def copy_to(module: nn.Module, device: torch.device) -> nn.Module:
    """A copy on `device`. Unlike `Module.to`, it also moves tensors held as plain attributes."""
    return _Copier(lambda x: x if x.device == device else _cloned(x, device)).copy(module)


def copy_as(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    """A copy with every float tensor in `dtype`, those held as plain attributes included."""

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return _cloned(tensor, dtype=dtype if tensor.is_floating_point() else None)

    return _Copier(cast).copy(module)


def _cloned(
    tensor: torch.Tensor, device: torch.device | None = None, dtype: torch.dtype | None = None
) -> torch.Tensor:
    clone = tensor.detach().to(device or tensor.device, dtype or tensor.dtype, copy=True)
    return nn.Parameter(clone, requires_grad=False) if isinstance(tensor, nn.Parameter) else clone


class _Copier:
    """Copies modules, tensors and the containers that hold them, and shares all else.

    `copy.deepcopy` fails on locks and on weight_norm's tensors, duplicates any data set that the
    module refers to, and leaves closures pointing at the original.
    """

    def __init__(self, copy_tensor: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._copy_tensor = copy_tensor
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any) -> Any:
        if value is None or isinstance(value, int | float | str):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value  # ends cycles through containers
            self._copies[id(value)] = self._new(value)
        return self._copies[id(value)]

    def _new(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._copy_tensor(value)
        if isinstance(value, nn.Module):
            made = self._copies[id(value)] = object.__new__(type(value))
            vars(made).update({name: self.copy(held) for name, held in vars(value).items()})
            forget_compiled_call(made)
            return made
        if is_helper(value):
            helper = self._copies[id(value)] = copy.copy(value)
            vars(helper).update({name: self.copy(held) for name, held in vars(value).items()})
            return helper
        if type(value) is deque:
            return deque(map(self.copy, value), value.maxlen)
        if type(value) in (list, tuple, set):
            return type(value)(map(self.copy, value))
        if isinstance(value, dict) and type(value).__module__ in ("builtins", "collections"):
            filled = copy.copy(value)
            filled.update({key: self.copy(held) for key, held in value.items()})
            return filled
        if isinstance(value, types.MethodType) and isinstance(value.__self__, nn.Module):
            return types.MethodType(value.__func__, self.copy(value.__self__))
        if type(value) is functools.partial:
            keywords = {key: self.copy(held) for key, held in value.keywords.items()}
            return functools.partial(self.copy(value.func), *map(self.copy, value.args), **keywords)
        if isinstance(value, types.FunctionType) and value.__closure__:
            return self._with_copied_closure(value)
        return value

    def _with_copied_closure(self, function: types.FunctionType) -> types.FunctionType:
        def copied(cell: types.CellType) -> types.CellType:
            with contextlib.suppress(ValueError):  # an empty cell
                if isinstance(cell.cell_contents, nn.Module | torch.Tensor | types.MethodType):
                    return types.CellType(self.copy(cell.cell_contents))
            return cell

        cells = tuple(map(copied, function.__closure__ or ()))
        made = types.FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, cells
        )
        made.__kwdefaults__ = function.__kwdefaults__
        vars(made).update(vars(function))
        return made


def run_model(model: Callable[..., Any], call: Call) -> Any:
    """The one place that calls the user's code, so that a traceback shows where it starts."""
    return model(*call.args, **call.kwargs)


@contextlib.contextmanager
def reference_mode() -> Iterator[None]:
    """No gradients, no TF32, and the same random numbers each time; the user's are restored."""
    gpus = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    exact = _without_tf32() if gpus else contextlib.nullcontext()
    with torch.random.fork_rng(devices=gpus), torch.no_grad(), exact:
        torch.default_generator.manual_seed(0)
        if gpus:
            torch.cuda.manual_seed_all(0)
        yield


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """torch has two sets of switches, and reading the older raises once the two are mixed."""
    cudnn: Any = torch.backends.cudnn
    with contextlib.ExitStack() as restore:
        try:
            products, convolutions = torch.get_float32_matmul_precision(), cudnn.allow_tf32
        except RuntimeError:
            for backend in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn):
                restore.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        else:
            restore.callback(torch.set_float32_matmul_precision, products)
            restore.callback(setattr, cudnn, "allow_tf32", convolutions)
            torch.set_float32_matmul_precision("highest")
            cudnn.allow_tf32 = False
        yield
