"""Runs the model's own Python around submodules that were converted one by one."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from nbtrt.calls import same_value
from nbtrt.capture.snapshot import copy_to, plain_attributes, scratch_copy
from nbtrt.errors import InputError
from nbtrt.runtime.engine import Engine
from nbtrt.runtime.program import Watcher, plain_torch
from nbtrt.structure import map_tensors
from nbtrt.torch_private import module_tables, version_of

if TYPE_CHECKING:
    from nbtrt.runtime.converted import Converted

Parts = Mapping[str, Sequence["Converted"]]


class _Switch:
    """A submodule's forward: the first conversion that takes the call, or else its own code."""

    def __init__(self, path: str, module: nn.Module, variants: Sequence[Converted]) -> None:
        self._path, self._has_warned = path, False
        self._module = weakref.ref(module)  # a cycle would keep the engines past `del`
        self.own, self._variants = vars(module).get("forward"), variants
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
        misfit = "The model has changed it since the conversion."
        for variant in self._variants if self.is_current() else ():
            try:
                variant.contract.admit(args, kwargs)
            except InputError as error:
                misfit = str(error).partition(" To allow it")[0]
                continue
            return variant.run(args, kwargs, self.watch)
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The submodule {self._path} runs in torch for this call. {misfit}", stacklevel=2
            )
        module: Any = self._module()
        return (self.own or type(module).forward.__get__(module))(*args, **kwargs)


def _holdings(module: nn.Module) -> tuple[list[tuple[str, Any]], list[tuple[str, Any]]]:
    attributes = plain_attributes(module)
    attributes.pop("forward", None)
    parameters, buffers = module_tables(module)
    return list(attributes.items()), [*parameters.items(), *buffers.items()]


class Stitched:
    def __init__(self, module: nn.Module, parts: Parts, device: torch.device) -> None:
        """Takes `module` for its own: it is run, and its state moves on."""
        self.module, self._parts, self.device = module, parts, device
        self._switches = {p: _Switch(p, module.get_submodule(p), v) for p, v in parts.items()}
        for path, switch in self._switches.items():
            module.get_submodule(path).forward = switch

    @property
    def parts(self) -> Parts:
        """Those that still stand for their submodule."""
        return {path: v for path, v in self._parts.items() if self._switches[path].is_current()}

    @property
    def engines(self) -> list[Engine]:
        return [e for variants in self._parts.values() for v in variants for e in v.body.engines]

    def plain_module(self) -> nn.Module:
        """A copy of the module as it stands, running in torch alone."""
        module = scratch_copy(self.module)
        for path, switch in self._switches.items():
            attributes = vars(module.get_submodule(path))
            del attributes["forward"]
            attributes.update({"forward": switch.own} if switch.own else {})
        return module

    def twin(
        self, swap: Callable[[Engine], Engine] = lambda engine: engine, device: Any = None
    ) -> Stitched:
        parts = {path: [v.twin(swap, device) for v in found] for path, found in self.parts.items()}
        with torch.inference_mode(False):  # inference tensors have no version to watch
            module = copy_to(self.plain_module(), device) if device else self.plain_module()
        return Stitched(module, parts, device or self.device)

    def run(
        self, args: Any, kwargs: Any, tensors: Sequence[torch.Tensor], watch: Watcher | None
    ) -> Any:
        # With any input in place, the others are where the model wants them, as lengths may be.
        is_elsewhere = bool(tensors) and all(x.device != self.device for x in tensors)
        if is_elsewhere:
            args, kwargs = map_tensors(lambda x: x.to(self.device), (args, kwargs))
        for switch in self._switches.values():
            switch.watch = watch
        with plain_torch(self.device):
            result = self.module(*args, **kwargs)
        return map_tensors(lambda x: x.to(tensors[0].device), result) if is_elsewhere else result
