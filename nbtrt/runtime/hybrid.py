"""Runs the model's own Python around submodules that were converted one by one."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from nbtrt.backend.engine import Engine
from nbtrt.core import torch_private
from nbtrt.core.errors import InputError
from nbtrt.objects.copying import faithful_copy
from nbtrt.objects.state import State
from nbtrt.runtime.compiled import CompiledModel
from nbtrt.runtime.dispatcher import Dispatcher
from nbtrt.runtime.in_torch import call_on
from nbtrt.runtime.input_guard import CheckedCall
from nbtrt.runtime.program import Watcher

Parts = Mapping[str, Sequence[CompiledModel]]


class _PartForward:
    """A submodule's forward: the first conversion that takes the call, or else its own code."""

    def __init__(self, path: str, module: nn.Module, variants: Sequence[CompiledModel]) -> None:
        self.own = vars(module).get("forward")
        self._in_torch = _InTorch(path, module, self.own)
        self._dispatcher = Dispatcher(variants, self._in_torch)
        self.watch: Watcher | None = None
        # False once the Python around it has changed something that its engines have baked in.
        self.is_current: Callable[[], bool] = lambda: False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch_private.is_differentiating():
            problem = "The model takes a gradient through it, which an engine cannot give."
        elif not self.is_current():
            problem = "Its weights, attributes or globals have changed since the conversion."
        else:
            return self._dispatcher.run(args, kwargs, self.watch)
        return self._in_torch(InputError(problem), args, kwargs)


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


class HybridModule:
    """A model whose own Python runs in torch, and calls engines where its submodules were."""

    steps = ()
    is_one_engine = False
    has_state = True

    def __init__(self, module: nn.Module, parts: Parts, device: torch.device) -> None:
        """`module` is not copied: its parts are replaced, and calls change its state."""
        self.python, self._parts, self.device = module, parts, device
        self._forwards = {p: _PartForward(p, module.get_submodule(p), v) for p, v in parts.items()}
        for path, forward in self._forwards.items():
            module.get_submodule(path).forward = forward
        for path, forward in self._forwards.items():
            part = module.get_submodule(path)
            for tensor in (*part.parameters(), *part.buffers()):
                torch_private.report_data_writes(tensor)
            # Its own hooks run around the engines, and may change what they like.
            forward.is_current = State(part, torch_private.forward_hooks(part)).is_unchanged

    def __del__(self) -> None:
        for forward in getattr(self, "_forwards", {}).values():
            forward.is_current = lambda: False  # it holds the part, which holds the engines

    @property
    def parts(self) -> Parts:
        """The converted submodules, less any whose weights or attributes have since changed."""
        return {path: v for path, v in self._parts.items() if self._forwards[path].is_current()}

    @property
    def engines(self) -> list[Engine]:
        return [e for variants in self._parts.values() for v in variants for e in v.body.engines]

    def kept_python(self, device: torch.device | None = None) -> nn.Module:
        """A copy of the module as it stands, in torch alone. On `device`, it owns its weights."""
        module = faithful_copy(self.python, device=device, share_weights=device is None)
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
            return HybridModule(self.kept_python(device), parts, device or self.device)

    def run(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        checked: CheckedCall,
        watch: Watcher | None,
    ) -> Any:
        for forward in self._forwards.values():
            forward.watch = watch
        return call_on(self.device, self.python, args, kwargs, checked.tensors)
