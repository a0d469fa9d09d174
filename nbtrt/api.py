"""`convert`, `analyze` and `load`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from nbtrt.backend.build_context import Progress
from nbtrt.capture.snapshot import nesting_encoders, snapshot
from nbtrt.core import interrupts
from nbtrt.core.calls import Call, signature_of
from nbtrt.core.errors import OptionError
from nbtrt.core.report import Report
from nbtrt.core.settings import Settings, settings_from
from nbtrt.core.torch_private import unwrapped
from nbtrt.ir.selection import as_names
from nbtrt.module import TRTModule
from nbtrt.pipeline.conversion import run_conversion
from nbtrt.pipeline.examples import calibration_calls, private_call, same_form
from nbtrt.pipeline.module_source import NOTHING_CONVERTED, ModuleSource
from nbtrt.pipeline.onnx_file.source import open_onnx
from nbtrt.pipeline.source import ModelSource
from nbtrt.shapes.recording import Recording, latest_recording
from nbtrt.storage import archive

Model = nn.Module | str | os.PathLike[str]


def convert(
    module: Model,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    shapes: Any = None,
    precision: str = "fp32",
    fallback: bool = True,
    torch_ops: Any = (),
    torch_modules: Any = (),
    cache: bool = True,
    verify: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    tf32: bool = True,
    runtime: str = "auto",
    flavour: str = "auto",
    device: Any = None,
    calibration: Iterable[Any] | None = None,
    fp32_ops: Any = (),
    fp32_modules: Any = (),
    workspace: int | None = None,
    optimization_level: int | None = None,
    target_gpus: Any = (),
    cuda_graphs: bool = False,
    timeout: float | None = None,
    resize_example: bool = False,
) -> TRTModule:
    """Convert `module`, or an ONNX file, for calls like `module(*args, **kwargs)`.

    `args` is one tensor, or a tuple or list of the positional arguments. `shapes` maps arguments
    to specs, as in `{"x": "1:8:32,3,224,224"}`; a list of such maps gives several profiles. The
    result is checked against the original, which is left as it was. docs/reference.md explains
    every option.
    """
    options = {
        name: value for name, value in locals().items() if name not in ("module", "args", "kwargs")
    }
    converted = convert_calls(module, [(args, kwargs)], options)
    if NOTHING_CONVERTED in converted.report.notices:
        warnings.warn(f"{NOTHING_CONVERTED} Its .report says why.", stacklevel=2)
    return converted


def analyze(
    module: Model, args: Any = None, kwargs: Mapping[str, Any] | None = None, **options: Any
) -> Report:
    """The report of `convert(module, args, kwargs, **options)`, with no engine kept."""
    return analyze_calls(module, [(args, kwargs)], options)


def analyze_calls(
    module: Model,
    calls: Sequence[tuple[Any, Any]],
    options: dict[str, Any],
    progress: Progress | None = None,
) -> Report:
    source, shapes, settings = prepare(module, calls, options)
    return run_conversion(source, shapes, settings, progress, report_only=True).report


def convert_calls(
    module: Model,
    calls: Sequence[tuple[Any, Any]],
    options: dict[str, Any],
    progress: Progress | None = None,
) -> TRTModule:
    """`convert` for several example calls, from which the ranges are learnt."""
    return TRTModule(run_conversion(*prepare(module, calls, options), progress))


def prepare(
    module: Model, calls: Sequence[tuple[Any, Any]], options: dict[str, Any]
) -> tuple[ModelSource, Any, Settings]:
    options = dict(options)
    shapes, calibration = options.pop("shapes", None), options.pop("calibration", None)
    settings = settings_from(options)
    with interrupts.held(), torch.inference_mode(False):
        if isinstance(module, str | os.PathLike):
            source: ModelSource = open_onnx(module, *calls[0], shapes)
        else:
            source, settings = _source_of(module, calls), as_names(settings, _checked(module))
        source.seen = shapes if isinstance(shapes, Recording) else latest_recording(module)
        if calibration is not None:
            source.calibration = calibration_calls(source.calls[0], calibration)
    return source, shapes, settings


def _checked(module: Any) -> nn.Module:
    if isinstance(module, TRTModule):
        raise OptionError(
            "This module is converted already. Use .with_shapes(), or pass the original."
        )
    if isinstance(module, torch.jit.ScriptModule):
        raise OptionError(
            "A TorchScript module cannot be captured. Pass the nn.Module that it was made from, or "
            "export it to ONNX and pass the file's path."
        )
    if not isinstance(module, nn.Module):
        cure = (
            "Create an instance first."
            if isinstance(module, type)
            else "Wrap a function in an nn.Module."
        )
        raise OptionError(
            f"Expected an nn.Module or the path of an ONNX file; got {module!r:.60}. {cure}"
        )
    return unwrapped(module)


def _source_of(module: nn.Module, calls: Sequence[tuple[Any, Any]]) -> ModelSource:
    module = _checked(module)
    signature = signature_of(module.forward)
    distinct = {id(call): call for call in calls}  # a loop's calls of one shape share an entry
    copies = {key: private_call(Call.of(signature, *call)) for key, call in distinct.items()}
    copies = {key: same_form(copies[id(calls[0])], call) for key, call in copies.items()}
    source = ModuleSource(snapshot(module), [copies[id(call)] for call in calls], original=module)
    inputs = list(source.example.tensors.values())
    if nesting_encoders(module) and (
        len(inputs) > 1 or not all(x.is_floating_point() for x in inputs)
    ):
        source.notices.append(
            "At padded positions, nn.TransformerEncoder gives the values that torch computes "
            "with gradients on, not the zeros of its nested-tensor shortcut."
        )
    if any(part.training for part in module.modules()):
        source.notices.append(
            "The module is in training mode. It was converted as in eval mode, and is itself "
            "unchanged."
        )
    return source


def load(
    path: str | os.PathLike[str],
    module: nn.Module | None = None,
    *,
    runtime: str = "auto",
    flavour: str = "auto",
    device: Any = None,
) -> TRTModule:
    """Open a file written by `TRTModule.save`. A plan is native code: load only files you trust.

    Plans that do not fit this TensorRT or GPU are rebuilt from the stored ONNX. `module`, an
    instance of the original class, is needed only if Python was kept around converted submodules.
    """
    placement = Settings(runtime=runtime, flavour=flavour, device=device)
    return TRTModule(archive.read(path, placement, module))
