"""`TRTModule`: a conversion as an `nn.Module`."""

from __future__ import annotations

import io
import os
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from nbtrt.backend.cuda_errors import entry_point
from nbtrt.backend.engine import Engine
from nbtrt.core.errors import ExecutionError, FileError, MachineError, OptionError, first_line
from nbtrt.core.formatting import percent
from nbtrt.core.progress import Progress
from nbtrt.core.report import Report, engines_text, precision_text
from nbtrt.core.report_rows import LayerError
from nbtrt.core.settings import Settings
from nbtrt.core.warning import warn
from nbtrt.deployment.storage import archive
from nbtrt.result import Result
from nbtrt.runtime.attributes import ModelAttributes
from nbtrt.runtime.compiled import CompiledModel
from nbtrt.runtime.module_call import ModuleCall
from nbtrt.runtime.moving import moved_to

_STATE_KEY = "archive"
_alive: weakref.WeakSet[TRTModule] = weakref.WeakSet()


class TRTModule(nn.Module):
    """An `nn.Module` that stands in for the original, and computes in TensorRT engines.

    It takes the original's arguments and returns the same structure. A call with a wrong rank,
    dtype, size or device raises, as does a changed frozen argument. Calls from several threads are
    safe. `TRTModule()` is an empty one, for `load_state_dict`.

    `.eval()`, `.train()`, `.to(device)` and `.cuda()` work, also through a parent, and `.half()`
    raises. The original's plain attributes, `.config` and `.dtype` stay readable. Its methods and
    submodules do not: for `generate`, use `accelerate`. `rebuild`, `refit`, `error_by_module`,
    `save` and `export` are methods too.

    Example:
        >>> fast.check_shapes({"batch": "1:64"})
        >>> fast.report.accuracy.passed, len(fast.engines)
        (True, 1)
    """

    def __init__(self, _result: Result | None = None) -> None:
        super().__init__()
        self.training = False
        self._result: Result | None = None
        self._is_closed = False
        if _result is not None:
            self._adopt(_result)

    def _adopt(self, result: Result) -> None:
        if not isinstance(result, Result):
            raise OptionError("TRTModule() takes no argument. Use nbtrt.convert or nbtrt.load.")
        if (converted := result.model) is None:
            raise FileError("That is the file of an accelerated object. Open it with nbtrt.load.")
        source = result.source
        attributes = ModelAttributes(converted, source and source.model)
        forward = ModuleCall(
            converted, attributes, result.original_on, result.origin, result.with_live_weights
        )
        vars(self).update(_result=result, _attributes=attributes, forward=forward, _is_closed=False)
        _alive.add(self)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the engines, or raise if the module is closed or empty."""
        return conversion_of(self)(*args, **kwargs)

    @property
    def report(self) -> Report:
        """The report on what was built, op by op, and how accurate it is."""
        return result_of_module(self).report

    @property
    def runtime(self) -> str:
        """The runtime in use: "tensorrt" or, for the CPU preview, "onnxruntime"."""
        return conversion_of(self).target.runtime

    @property
    def engines(self) -> list[Engine]:
        """The engines, each with `.plan` and `.onnx` as bytes, and `.write_onnx(path)`.

        Those have no checks of values, so `.plan` may take a build at its first use.
        """
        return conversion_of(self).engines

    @property
    def device(self) -> torch.device:
        """The device on which the engines run."""
        return conversion_of(self).target.device

    def __getattr__(self, name: str) -> Any:
        attributes = vars(self).get("_attributes")
        if attributes is not None and name in attributes:
            return attributes.get(name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        attributes = vars(self).get("_attributes")
        is_ours = name in vars(self) or hasattr(type(self), name)
        if is_ours or attributes is None or not attributes.set(name, value):
            super().__setattr__(name, value)

    def extra_repr(self) -> str:
        """Return a one-line summary: the model, its engines, coverage, precision and executor."""
        if self._result is None:
            return "closed" if self._is_closed else "empty"
        report = self.report
        return (
            f"{report.model}, {engines_text(report)}, {percent(report.coverage)} of ops, "
            f"{precision_text(report)}, {report.executor}"
        )

    # --- Converting again

    def with_shapes(self, shapes: Any) -> TRTModule:
        """Return a new module for other profiles. This one stays as it is."""
        return self.rebuild(shapes=shapes)

    def rebuild(self, *, add_misses: bool = False, **options: Any) -> TRTModule:
        """Return a new module with some of `convert`'s options changed. See `nbtrt.rebuild`."""
        return TRTModule(result_of_module(self).rebuilt(options, add_misses=add_misses))

    def refit(self, source: Any = None, *, calibration: Any = None) -> TRTModule:
        """Bring the engines up to date with new weights, in place. See `nbtrt.refit`."""
        refit_module(self, source, calibration, None)
        return self

    def check_shapes(self, shapes: Any) -> None:
        """Raise the error that `with_shapes(shapes)` would for these shapes, without building."""
        result_of_module(self).check_shapes(shapes)

    def error_by_module(self) -> list[LayerError]:
        """Measure the error after each submodule on the example, in running order."""
        return result_of_module(self).error_by_module()

    # --- Files

    def save(self, path: str | os.PathLike[str], *, samples: int | None = None) -> None:
        """Write one file that `nbtrt.load` opens anywhere. See `nbtrt.save`."""
        result_of_module(self).save(path, samples)

    def export(self, folder: str | os.PathLike[str], format: str = "plans", **options: Any) -> Path:
        """Write plain plan and ONNX files, or a model for Triton. See `nbtrt.export`."""
        return result_of_module(self).export(folder, format, **options)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # One tensor of bytes, which `torch.load` takes with weights_only=True.
        if self._result is not None:
            data = archive.to_buffer(self._result.up_to_date().compiled)
            # Copies, since they may be the original's own.
            for path, value in conversion_of(self).live_values().items():
                destination[prefix + path] = torch.as_tensor(value).detach().clone()
            destination[prefix + _STATE_KEY] = torch.frombuffer(data, dtype=torch.uint8)

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        _, _, missing, unexpected, _ = rest
        key = prefix + _STATE_KEY
        if key in state:
            self._restore(state[key])
        live = conversion_of(self).live_values() if self._result else {}
        given = {path: state[prefix + path] for path in live if prefix + path in state}
        known = {key, *(prefix + path for path in given)}
        unexpected += [name for name in state if name.startswith(prefix) and name not in known]
        if given and self._result:
            with self._result.gate.closed():
                self._result.follow()  # or an earlier change to the original would come later
                self._result.set_live({path: _own_copy(x) for path, x in given.items()})
        elif key not in state:
            missing.append(key)

    @entry_point("Loading")
    def _restore(self, value: Any) -> None:
        old = self._result and self._result.model
        python = old and old.code()
        data = value.cpu().numpy().tobytes() if isinstance(value, torch.Tensor) else b""
        placement = old.settings if old else Settings()
        if old and old.target.gpu:
            placement = replace(placement, device=old.target.device)
        loaded = archive.read(io.BytesIO(data), placement, python)
        if old and self._result and self._result.job and old.settings.mutable:
            if loaded.is_same_build_as(old) and not old.has_state:
                return  # all that may differ is the mutable weights, which have their own entries
            warn(
                "That state dict has replaced the module's engines, so it no longer follows the "
                "original's mutable weights. To load just those, leave out its `archive` entry."
            )
        self._adopt(Result(loaded))

    def __reduce__(self) -> Any:
        """Copy or pickle the module by way of its `Result`, which defines both."""
        return type(self), (self._result,)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state)  # pickles from before format 5 hold the state dict

    # --- nn.Module's ways

    def train(self, mode: bool = True) -> TRTModule:
        """Do nothing: an engine has no training mode, so a parent's `.train()` passes it by."""
        return self

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> TRTModule:
        """Carry out a `.to()`, `.cuda()` or `.half()` of this module or of a parent."""
        if self._result is None:
            return self
        converted = conversion_of(self)
        dtypes = [d for d in converted.guard.dtypes.values() if d.is_floating_point]
        probe = torch.empty(0, dtype=next(iter(dtypes), torch.float32), device="cpu")
        try:
            changed = fn(probe)
        except (AssertionError, RuntimeError) as error:  # torch's ways to say that there is no GPU
            raise MachineError(
                f"The module cannot move there: {first_line(error)} See %trtinfo."
            ) from None
        if changed.dtype is not probe.dtype:
            raise OptionError(
                f"An engine's types are set when it is built, so it cannot become {changed.dtype}. "
                'Convert again with precision="fp16" or "bf16" (--precision).'
            )
        if changed.device.type == "cuda":  # on the CPU it takes CPU tensors already
            self._result.compiled = moved_to(converted, changed.device)
            self._adopt(self._result)
        return self

    def close(self) -> None:
        """Free the engines now, as `del` does. The module cannot be called afterwards."""
        result = self._result
        vars(self).pop("forward", None)
        vars(self).update(_result=None, _attributes=None, _is_closed=True)
        _alive.discard(self)
        for engine in result.compiled.engines if result else ():
            engine.close()


def _own_copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def live_modules() -> list[TRTModule]:
    """Return every module in this process that still holds engines."""
    return list(_alive)


def refit_module(
    module: TRTModule, source: Any, calibration: Any, progress: Progress | None
) -> None:
    """Carry out the module's `refit`, and tell `progress`."""
    if isinstance(source, TRTModule):
        raise OptionError("refit takes a torch model or its weights; got TRTModule.")
    result = result_of_module(module).refitted(source, calibration, progress)
    place = conversion_of(module).device
    if place.type == "cuda" and place != result.compiled.device:  # it has been moved there
        result.compiled = moved_to(cast(CompiledModel, result.compiled), place)
    result.compiled.misses.take_calls_of(conversion_of(module).misses)
    module._adopt(result)


def result_of_module(module: TRTModule) -> Result:
    """Return the result behind a module, or raise if it is closed or empty."""
    if module._result is not None:
        return module._result
    if module._is_closed:
        raise ExecutionError("This module is closed. Convert the model again, or load a saved one.")
    raise ExecutionError(
        "This TRTModule is empty. Fill it with load_state_dict, or use nbtrt.load."
    )


def conversion_of(module: TRTModule) -> CompiledModel:
    """Return the engines behind a module, or raise if it is closed or empty."""
    return cast(CompiledModel, result_of_module(module).compiled)
