"""Runs the model's own Python around submodules that were converted one by one."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from nbtrt.capture.snapshot import copy_to, run_model, scratch_copy
from nbtrt.errors import InputError
from nbtrt.runtime.engine import Engine
from nbtrt.structure import map_tensors

if TYPE_CHECKING:
    from nbtrt.runtime.contract import Contract
    from nbtrt.runtime.converted import Converted
    from nbtrt.runtime.program import Watcher

Parts = Mapping[str, Sequence["Converted"]]


class _Switch:
    """A submodule's forward: the first conversion that takes the call, or else its own code."""

    def __init__(
        self, module: nn.Module, variants: Sequence[Converted], watch: Watcher | None
    ) -> None:
        self._module = weakref.ref(module)  # a cycle would keep the engines past `del`
        self._own = vars(module).get("forward")
        self._variants, self._watch = variants, watch

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for variant in self._variants:
            try:
                admitted = variant.contract.admit(args, kwargs)
            except InputError:
                continue
            return variant.body(*admitted, self._watch)
        module: Any = self._module()
        return (
            self._own(*args, **kwargs)
            if self._own
            else type(module).forward(module, *args, **kwargs)
        )


class Stitched:
    def __init__(
        self, module: nn.Module, parts: Parts, contract: Contract, device: torch.device
    ) -> None:
        """Takes `module` for its own: it is run, and its state moves on."""
        self.module, self.parts, self._contract, self.device = module, parts, contract, device
        self._own_forwards = {
            path: vars(module.get_submodule(path)).get("forward") for path in parts
        }
        self._install(None)

    def _install(self, watch: Watcher | None) -> None:
        self._restore(self.module)
        for path, variants in self.parts.items():
            submodule = self.module.get_submodule(path)
            submodule.forward = _Switch(submodule, variants, watch)

    def _restore(self, module: nn.Module) -> None:
        for path, own in self._own_forwards.items():
            attributes = vars(module.get_submodule(path))
            attributes.pop("forward", None)
            attributes.update({"forward": own} if own else {})

    def plain_module(self) -> nn.Module:
        """A copy of the module as it stands, running in torch alone."""
        module = scratch_copy(self.module)
        self._restore(module)
        return module

    @property
    def engines(self) -> list[Engine]:
        return [e for variants in self.parts.values() for v in variants for e in v.body.engines]

    def twin(
        self, swap: Callable[[Engine], Engine] = lambda engine: engine, device: Any = None
    ) -> Stitched:
        parts = {path: [v.twin(swap, device) for v in found] for path, found in self.parts.items()}
        module = copy_to(self.plain_module(), device) if device else self.plain_module()
        return Stitched(module, parts, self._contract, device or self.device)

    def __call__(
        self,
        tensors: Sequence[torch.Tensor],
        profile: int,
        point: Mapping[str, int],
        watch: Watcher | None = None,
    ) -> Any:
        moved = [tensor.to(self.device) for tensor in tensors]
        if watch:
            self._install(watch)
        try:
            with torch.no_grad():
                result = run_model(self.module, self._contract.call_with(moved))
        finally:
            if watch:
                self._install(None)
        home = tensors[0].device if tensors else self.device
        return result if home == self.device else map_tensors(lambda x: x.to(home), result)
