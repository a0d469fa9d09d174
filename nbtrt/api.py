"""`convert`, `accelerate` and `analyze`: each makes a `Job` of its arguments, and runs it."""

from __future__ import annotations

import inspect
import os
import weakref
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.export import ExportedProgram

from nbtrt.backend.cuda_errors import entry_point
from nbtrt.compiled_graphs import refuse_compiled
from nbtrt.conversion.examples import private_call, same_form
from nbtrt.conversion.job import Job
from nbtrt.conversion.module_source import ModuleSource
from nbtrt.conversion.onnx_source import OnnxSource
from nbtrt.conversion.pipeline import Pipeline
from nbtrt.conversion.source import ModelSource
from nbtrt.converted import face_of, find_result
from nbtrt.core import interrupts, log_capture
from nbtrt.core.calls import Call, signature_of, with_the_same_arguments
from nbtrt.core.errors import OptionError
from nbtrt.core.files import as_path
from nbtrt.core.notices import of_kind
from nbtrt.core.progress import Progress, shown
from nbtrt.core.report import Report
from nbtrt.core.settings import Options, Settings
from nbtrt.core.torch_private.module_internals import unwrapped
from nbtrt.core.warning import warn
from nbtrt.frontends.model_files import kind_of_file
from nbtrt.frontends.onnx.file import OnnxFile, read_onnx
from nbtrt.frontends.torch import callables
from nbtrt.ir.quantised import FORMATS
from nbtrt.module import TRTModule
from nbtrt.result import Result
from nbtrt.sandbox.callable_module import CallableModule, name_of
from nbtrt.sandbox.snapshot import nesting_encoders, snapshot
from nbtrt.shapes.recording import Recording, latest_recording

Accelerated = TypeVar("Accelerated")
Convertible = Callable[..., Any] | ExportedProgram | str | os.PathLike[str]
EntryPoint = TypeVar("EntryPoint", bound=Callable[..., Any])


def _listing_the_options(function: EntryPoint) -> EntryPoint:
    """Spell out `**options` in the signature, for help and for completion in a notebook."""
    signature = inspect.signature(function)
    defaults = {"shapes": None, "calibration": None, **vars(Settings())}
    listed = [
        inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY, default=x) for n, x in defaults.items()
    ]
    own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    vars(function)["__signature__"] = signature.replace(parameters=[*own, *listed])
    return function


@_listing_the_options
def convert(
    module: Convertible, args: Any = None, kwargs: Mapping[str, Any] | None = None, **options: Any
) -> TRTModule:
    """Convert a model to TensorRT for calls like `module(*args, **kwargs)`, and verify it.

    The model is copied and converted as in eval mode; yours is not changed. Arguments and results
    may nest in lists, tuples, dicts, dataclasses and plain objects. An argument that is not a
    tensor is frozen at the example's value.

    Name an op as the report does (`"aten.sort"` or `"sort"`), or pass its function. Name a
    submodule by its path, a glob (`"layer4.*"`), its class or its class's name, or pass it.

    Args:
        module: A module, function, partial or bound method; TorchScript; an `ExportedProgram`,
            which brings its own example and ranges; or the path of one of those two or of an ONNX
            file. **Loading a .pt2 or TorchScript file can run code.**
        args: The example: one tensor, a tokenizer's output, or a tuple or list of arguments.
        kwargs: The example's keyword arguments.
        shapes: The sizes to accept (docs/shapes.md). By default, only the example's.
        resize_example: Derive an example if yours is outside `shapes`.
        precision: `"fp32"`, `"fp16"` or `"bf16"` (docs/accuracy.md); `"int8"`, `"fp8"` or `"int4"`
            (docs/quantisation.md). Inputs and outputs keep their dtypes.
        calibration: A DataLoader or iterable of real inputs, to set scales and to verify.
        fp32_ops: Ops to keep in float32.
        fp32_modules: Submodules to keep in float32.
        tf32: Allow TF32 in float32 products.
        fallback: Run in torch what TensorRT refuses. If False, one error lists it all.
        torch_ops: Ops to keep in torch.
        torch_modules: Submodules to keep in torch.
        mutable: Parameters that stay inputs of the engine, as in `"*lora_*"` (docs/refitting.md).
        verify: Compare the result with the original.
        check_values: Check indices, asserts and magnitudes in each call (docs/after-conversion.md).
        rtol: The relative tolerance; by default, the precision's.
        atol: The absolute tolerance, likewise.
        cache: Use the cache on disk.
        runtime: `"tensorrt"`, or `"onnxruntime"` for the CPU preview.
        flavour: Which TensorRT: `"rtx"` or `"classic"`.
        device: Where engines run; by default the model's GPU, or else the current one.
        workspace: The builder's limit on scratch memory, in bytes; by default the whole GPU.
        optimization_level: 0 to 5. TensorRT's default is 3, and higher levels build longer.
        target_gpus: Compute capabilities for an RTX plan, such as `"8.6"`. By default this GPU's;
            with no GPU, Ampere and later.
        input_values: Ranges for an ONNX input whose values are a shape (docs/onnx.md).
        narrow_float64: Read an ONNX file's float64 as float32.
        cuda_graphs: Replay each engine as a CUDA graph.
        timeout: The seconds allowed for each parse or build.

    Example:
        >>> fast = nbtrt.convert(model, x, shapes={"input": "batch=1:8:32,16"}, precision="fp16")
        >>> fast(torch.randn(20, 16)).shape
        torch.Size([20, 4])
    """
    result = run_request(Calls(module, [(args, kwargs)]), Options().changed(**options))
    for notice in of_kind(result.report.notices, "nothing_converted"):
        warn(f"{notice} Its .report says why.")
    return TRTModule(result)


@_listing_the_options
def analyze(
    module: Any, args: Any = None, kwargs: Mapping[str, Any] | None = None, **options: Any
) -> Report:
    """Return the report that `convert` would give, and keep no engine.

    Args:
        module: What `convert` takes. Or, alone, what `convert`, `accelerate` or `torch.compile` has
            returned, for the report of that.
        args: The example, as for `convert`.
        kwargs: Its keyword arguments.
        **options: Those of `convert`.

    Example:
        >>> nbtrt.analyze(model, x).coverage
        1.0
    """
    if args is None and kwargs is None and not options and (result := find_result(module)):
        return result.report
    if args is None and kwargs is None:
        refuse_compiled(module)
    return run_request(
        Calls(module, [(args, kwargs)]), Options().changed(**options), report_only=True
    ).report


@_listing_the_options
def accelerate(
    subject: Accelerated,
    run: Callable[[Accelerated], Any],
    *,
    on_miss: str = "torch",
    profiles: int = 1,
    **options: Any,
) -> Accelerated:
    """Return a copy of a model or pipeline that runs its heavy modules in engines.

    The copy has the subject's class, is in eval mode, and shares the subject's weights, which take
    no gradient through it (docs/pipelines.md).

    Args:
        subject: Any object that holds modules: a model, a pipeline or a function.
        run: A function that uses the subject as you will, and returns the results for comparison.
            It is called about seven times, so it must not use up an iterator.
        on_miss: For a call that no engine takes: `"torch"` runs it there, and `"raise"` raises.
        profiles: How many profiles each part may learn from its calls.
        **options: Those of `convert`. The run's own calls calibrate and verify; `calibration` adds
            inputs for the first part that it calls. A pipeline's prompts go in the run.

    Example:
        >>> accelerated = nbtrt.accelerate(model, lambda model: [model(x[:1]), model(x)])
        >>> accelerated(x[:5]).shape, nbtrt.analyze(accelerated).misses
        (torch.Size([5, 4]), ())
    """
    checked = Options(on_miss=on_miss, profiles=profiles).changed(**options)
    return face_of(run_request(Run(subject, run), checked))


class Calls(NamedTuple):
    """A request to convert: a model, and example calls, each a pair of args and kwargs."""

    model: Any
    calls: Sequence[tuple[Any, Any]]
    is_made_up: bool = False  # the values in the calls are random


class Run(NamedTuple):
    """A request to accelerate: any object, and a function that uses it."""

    subject: Any
    run: Any


Request = Calls | Run


@entry_point("Converting")
def run_request(
    request: Request, options: Options, progress: Progress | None = None, report_only: bool = False
) -> Result:
    """Run a request to convert or to accelerate, and return its result.

    The functions above, the magics and the command line all call this.
    """
    with shown(progress, is_long=options.settings.precision in FORMATS) as progress:
        return Result.of(job_for(request, options, progress), progress, report_only=report_only)


def job_for(request: Request, options: Options, progress: Progress | None = None) -> Job:
    """Check a request, copy its model if it is to be converted, and make a job of it."""
    if isinstance(request, Run):
        return Job.of(_pipeline_of(*request), options, progress)
    with interrupts.held(), torch.inference_mode(False):
        module, calls = opened(request.model), request.calls
        if isinstance(module, OnnxFile):
            source: ModelSource = OnnxSource.of(module, *calls[0])
        elif isinstance(module, ExportedProgram):
            is_bare = calls[0][0] is None and not calls[0][1] and module.example_inputs
            model = callables.module_of_program(module)
            source = _source_of(model, [module.example_inputs] if is_bare else calls)
            path = None if request.model is module else as_path(request.model).absolute()
            source.exported = (lambda: path) if path else weakref.ref(module)
            own = callables.shapes_of_program(module, list(source.example.tensors))
            source.name, options = "ExportedProgram", replace(options, shapes=options.shapes or own)
        else:
            source = _source_of(_as_module(module), calls)
            source.name = source.name if isinstance(module, nn.Module) else name_of(module)
    source.is_made_up |= request.is_made_up
    is_recorded = isinstance(options.shapes, Recording)
    source.seen = options.shapes if is_recorded else latest_recording(module)
    return Job.of(source, options, progress)


def opened(model: Any) -> Any:
    """Read the model at a path: ONNX, an exported program or TorchScript. Leave any other."""
    if not isinstance(model, str | os.PathLike):
        return model
    if (kind := kind_of_file(as_path(model))) != "onnx":
        with log_capture.collect([]):
            return (callables.read_program if kind == "program" else callables.read_script)(model)
    return OnnxFile(as_path(model).name, read_onnx(model), path=as_path(model).absolute())


def _pipeline_of(subject: Any, run: Any) -> Pipeline:
    if not callable(run) or isinstance(run, nn.Module):
        raise OptionError(
            "run must be a function that makes real calls, as in lambda pipe: pipe(prompt); got "
            f"{type(run).__name__}."
        )
    if find_result(subject):
        raise OptionError("This is converted already. Use nbtrt.rebuild, or pass the original.")
    return Pipeline(subject, run)


def _as_module(module: Any) -> nn.Module:
    """Return the module to convert for this callable, or raise if there can be none."""
    if isinstance(module, TRTModule):
        raise OptionError(
            "This module is converted already. Use nbtrt.rebuild, or pass the original."
        )
    if isinstance(module, type) or not callable(module):
        cure = (
            "Create an instance first." if callable(module) else "For a pipeline, use accelerate."
        )
        raise OptionError(
            f"Expected a callable of tensors, or the path of a model; got {module!r:.60}. {cure}"
        )
    if find_result(module):
        raise OptionError("This is accelerated already. Use nbtrt.rebuild, or pass the original.")
    return unwrapped(module) if isinstance(module, nn.Module) else CallableModule(module)


def _call_of(module: nn.Module, args: Any, kwargs: Any) -> Call:
    if isinstance(args, UserDict) and not kwargs:  # a tokenizer's output
        as_keywords = callables.takes_keywords_of(module.forward, args)
        args, kwargs = ((), args) if as_keywords else ((args,), None)
    call = Call.of(signature_of(module.forward), args, kwargs)
    if type(module).__call__ is not nn.Module.__call__ and not call.fits_signature:
        return replace(call, signature=signature_of(module.__call__))
    return call


def _source_of(module: nn.Module, calls: Sequence[tuple[Any, Any]]) -> ModuleSource:
    distinct = {id(call): call for call in calls}  # a loop's calls of one shape share an entry
    own = with_the_same_arguments([private_call(_call_of(module, *c)) for c in distinct.values()])
    copies = dict(zip(distinct, own, strict=True))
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
    # A frozen script has no `training`.
    if any(getattr(part, "training", False) for part in module.modules()):
        source.notices.append(
            "The module is in training mode. It was converted as in eval mode, and is itself "
            "unchanged."
        )
    return source
