"""One call of a converted module: the engines, and all that a caller's modes ask of them."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch

from nbtrt.core.errors import GuardError, UnsupportedError
from nbtrt.core.structure import tensors_in
from nbtrt.core.torch_private import thread_modes
from nbtrt.core.warning import warn
from nbtrt.runtime.attributes import ModelAttributes
from nbtrt.runtime.compiled import CompiledModel
from nbtrt.runtime.gradients import differentiable
from nbtrt.runtime.origin import Origin, changed_since
from nbtrt.runtime.original import OriginalInTorch

_TRANSFORMED = "The module is called under vmap, jvp or the like, which an engine cannot follow."


class ModuleCall:
    """The `forward` of a `TRTModule`. `original_on` puts its snapshot, if any, on a device."""

    __name__ = "forward"

    def __init__(
        self,
        compiled: CompiledModel,
        attributes: ModelAttributes,
        original_on: Callable[[torch.device], Any] | None,
        origin: Origin | None,
        with_live_weights: Callable[..., Any],
    ) -> None:
        self._with_live_weights = with_live_weights if compiled.settings.mutable else None
        self._compiled, self._attributes, self._origin = compiled, attributes, origin
        self.__signature__ = compiled.guard.signature  # libraries read it to decide what to pass
        is_stateless = original_on is not None and not compiled.has_state
        original = OriginalInTorch(compiled, original_on) if original_on and is_stateless else None
        self._in_torch = original if compiled.settings.fallback else None
        # Only a torch model has an origin, and only such a model can be differentiated.
        is_repeatable = origin and all(v.program.is_repeatable for v in compiled.variants)
        self._differentiated = original.run if original and is_repeatable else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (around := self._with_live_weights) is None:
            return self._call(args, kwargs)
        if torch.compiler.is_dynamo_compiling():
            around = torch.compiler.disable(around)
        return around(self._call, args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        started = time.perf_counter()
        if self._attributes.lent:
            self._attributes.check()
        if thread_modes.is_transforming():
            return self._transformed(args, kwargs)
        if torch.is_grad_enabled() and _has_gradient((*args, *kwargs.values())):
            result = differentiable(self._run, self._differentiated, args, kwargs)
        else:
            result = self._compiled.run(args, kwargs, None, self._in_torch)
        # After the engines are enqueued, so that a GPU works meanwhile.
        if self._origin and (change := self._origin.change_after_call(started)):
            self._origin = None
            warn(changed_since(self._compiled.report.model, change))
        return result

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._compiled.run(args, kwargs, None, self._in_torch)

    def _transformed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._compiled.host:  # each of its parts then runs in torch
            return self._run(args, kwargs)
        if self._in_torch and self._differentiated:
            return self._in_torch(GuardError(_TRANSFORMED), args, kwargs)
        raise UnsupportedError(
            f"{_TRANSFORMED} Apply that to the original model. In place of vmap, convert with a "
            "range for the batch, and pass one large batch."
        )


def _has_gradient(values: tuple[Any, ...]) -> bool:
    for value in values:
        if isinstance(value, torch.Tensor):
            if value.requires_grad:
                return True
        elif value is not None and any(x.requires_grad for x in tensors_in(value)):
            return True
    return False
