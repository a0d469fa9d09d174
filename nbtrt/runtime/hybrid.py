"""Runs the model's own Python around submodules that were converted one by one."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from nbtrt.backend.engine import Engine
from nbtrt.capture.snapshot import copy_to, scratch_copy
from nbtrt.core.calls import same_value
from nbtrt.core.errors import InputError
from nbtrt.core.structure import map_tensors
from nbtrt.core.torch_private import module_tables, plain_attributes, version_of
from nbtrt.runtime.compiled import CompiledModel
from nbtrt.runtime.dispatcher import Dispatcher
from nbtrt.runtime.input_guard import CheckedCall
from nbtrt.runtime.program import Watcher, plain_torch

Parts = Mapping[str, Sequence[CompiledModel]]


class _PartForward:
    """A submodule's forward: the first conversion that takes the call, or else its own code."""

    def __init__(self, path: str, module: nn.Module, variants: Sequence[CompiledModel]) -> None:
        self.own = vars(module).get("forward")
        self._in_torch = _InTorch(path, module, self.own)
        self._module, self._dispatcher = weakref.ref(module), Dispatcher(variants, self._in_torch)
        self.watch: Watcher | None = None
        self._held = [_holdings(part) for part in module.modules()]
        self._versions = [(x, version_of(x)) for x in (*module.parameters(), *module.buffers())]

    def is_current(self) -> bool:
        """False once the Python around it has changed something that its engines have baked in."""
        module: Any = self._module()
        if any(version_of(tensor) != version for tensor, version in self._versions):
            return False
        for part, (attributes, tensors) in zip(module.modules(), self._held, strict=False):
            now, (parameters, buffers) = vars(part), module_tables(part)
            if not all(now.get(k) is v or same_value(now.get(k), v) for k, v in attributes):
                return False
            if not all(parameters.get(k, buffers.get(k)) is x for k, x in tensors):
                return False
        return True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_current():
            return self._dispatcher.run(args, kwargs, self.watch)
        return self._in_torch(
            InputError("The model has changed it since the conversion."), args, kwargs
        )


class _InTorch:
    """Runs a submodule's own code, and warns the first time."""

    def __init__(self, path: str, module: nn.Module, own: Callable[..., Any] | None) -> None:
        self._path, self._own, self._has_warned = path, own, False
        self._module = weakref.ref(module)  # a cycle would keep the engines past `del`

    def __call__(self, miss: InputError, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._has_warned:
            self._has_warned = True
            message = f"The submodule {self._path} runs in torch for this call. {miss.problem}"
            warnings.warn(message, stacklevel=3)
        module: Any = self._module()
        return (self._own or type(module).forward.__get__(module))(*args, **kwargs)


def _holdings(module: nn.Module) -> tuple[list[tuple[str, Any]], list[tuple[str, Any]]]:
    attributes = plain_attributes(module)
    attributes.pop("forward", None)
    parameters, buffers = module_tables(module)
    return list(attributes.items()), [*parameters.items(), *buffers.items()]


class HybridModule:
    """A model whose own Python runs in torch, and calls engines where its submodules were."""

    steps = ()
    is_one_engine = False

    def __init__(self, module: nn.Module, parts: Parts, device: torch.device) -> None:
        """`module` is not copied: its parts are replaced, and calls change its state."""
        self.module, self._parts, self.device = module, parts, device
        self._forwards = {p: _PartForward(p, module.get_submodule(p), v) for p, v in parts.items()}
        for path, forward in self._forwards.items():
            module.get_submodule(path).forward = forward

    @property
    def parts(self) -> Parts:
        """The converted submodules, less any whose weights or attributes have since changed."""
        return {path: v for path, v in self._parts.items() if self._forwards[path].is_current()}

    @property
    def engines(self) -> list[Engine]:
        return [e for variants in self._parts.values() for v in variants for e in v.body.engines]

    def kept_python(self) -> nn.Module:
        """A copy of the module as it stands, running in torch alone."""
        module = scratch_copy(self.module)
        for path, forward in self._forwards.items():
            attributes = vars(module.get_submodule(path))
            del attributes["forward"]
            attributes.update({"forward": forward.own} if forward.own else {})
        return module

    def clone(
        self,
        swap: Callable[[Engine], Engine] = lambda engine: engine,
        device: torch.device | None = None,
    ) -> HybridModule:
        parts = {path: [v.clone(swap, device) for v in found] for path, found in self.parts.items()}
        with torch.inference_mode(False):  # inference tensors have no version to watch
            module = copy_to(self.kept_python(), device) if device else self.kept_python()
        return HybridModule(module, parts, device or self.device)

    def run(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        checked: CheckedCall,
        watch: Watcher | None,
    ) -> Any:
        # If any input is on our device, the others stay put: a model may want lengths on the CPU.
        tensors = checked[0]
        is_elsewhere = bool(tensors) and all(x.device != self.device for x in tensors)
        if is_elsewhere:
            args, kwargs = map_tensors(lambda x: x.to(self.device), (args, kwargs))
        for forward in self._forwards.values():
            forward.watch = watch
        with plain_torch(self.device):
            result = self.module(*args, **kwargs)
        return map_tensors(lambda x: x.to(tensors[0].device), result) if is_elsewhere else result
