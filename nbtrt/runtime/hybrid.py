"""Runs the model's own Python around submodules that were converted one by one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from nbtrt.backend.engine import Engine
from nbtrt.core.errors import InputError
from nbtrt.core.warning import warn
from nbtrt.objects.copying import faithful_copy
from nbtrt.runtime.compiled import CompiledModel
from nbtrt.runtime.in_torch import call_on
from nbtrt.runtime.input_guard import CheckedCall
from nbtrt.runtime.parts import Part
from nbtrt.runtime.program import Watcher

Parts = Mapping[str, Sequence[CompiledModel]]


class _WarnOnce:
    """Says, the first time, that a submodule's own code runs."""

    def __init__(self, path: str) -> None:
        self._path, self._has_warned = path, False

    def __call__(self, miss: InputError, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = f"The submodule {self._path} runs in torch for this call. {miss.problem}"
            warn(message)


class HybridModule:
    """A model whose own Python runs in torch, and calls engines where its submodules were."""

    steps = ()
    is_one_engine = False
    has_state = True

    def __init__(self, module: nn.Module, parts: Parts, device: torch.device) -> None:
        """`module` is not copied: its parts are replaced, and calls change its state."""
        self.python, self._parts, self.device = module, parts, device
        self._forwards = {
            path: Part(module.get_submodule(path), "forward", variants, _WarnOnce(path))
            for path, variants in parts.items()
        }
        for forward in self._forwards.values():
            forward.start_watching()

    def __del__(self) -> None:
        for forward in getattr(self, "_forwards", {}).values():
            forward.stop_watching()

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
            forward.remove_from(module.get_submodule(path))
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
