"""Rebuilds, refits, compares, saves, exports and loads what `convert` and `accelerate` return."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from nbtrt.accelerated import (
    accelerated_copy,
    note_own_weights,
    replace_engines,
    result_in,
    without_engines,
)
from nbtrt.compiled_graphs import refuse_compiled, result_of_compiled
from nbtrt.core.errors import OptionError
from nbtrt.core.performance.comparison import Comparison
from nbtrt.core.performance.gpus import Gpu, gpu_for, gpu_named
from nbtrt.core.progress import Progress
from nbtrt.core.report import Report
from nbtrt.core.report_rows import LayerError
from nbtrt.core.settings import Settings
from nbtrt.deployment.storage import archive
from nbtrt.deployment.storage.instances import refuse_other_weights
from nbtrt.module import TRTModule, refit_module, result_of_module
from nbtrt.result import Result

if TYPE_CHECKING:
    from nbtrt.conversion.pipeline import Pipeline

Converted = TypeVar("Converted")


def find_result(value: Any) -> Result | None:
    """Return the result behind a converted, accelerated or compiled object; else None."""
    if isinstance(value, TRTModule):
        return result_of_module(value)
    return result_in(value) or result_of_compiled(value)


def result_of(value: Any) -> Result:
    """Return the result behind a converted module or an accelerated object; else raise."""
    if (result := find_result(value)) is None:
        refuse_compiled(value)
        raise OptionError(
            "Expected what nbtrt.convert, accelerate or load returns; got "
            f"{type(value).__name__}. Convert it first."
        )
    return result


def face_of(result: Result, instance: Any = None) -> Any:
    """Wrap a result in the object that the user calls.

    That is a `TRTModule`, or an accelerated copy of the job's subject. A loaded result has no job,
    so `instance` is copied.
    """
    if result.job and not result.model:
        return accelerated_copy(cast("Pipeline", result.job.subject).original, result)
    face = TRTModule(result) if result.model else accelerated_copy(instance, result)
    if instance is not None and not result.model:
        refuse_other_weights(result.compiled.host, instance)
    return face


def result_as_it_is(converted: Any) -> Result:
    """Return the result with a job that starts from this very object, and not from its subject.

    An accelerated object may have been copied, given other weights, or had an attribute set.
    """
    result = result_of(converted)
    if result.model or result.job is None:
        return result
    plain, state = without_engines(converted, result), result.compiled.state_buffers
    subject = replace(cast("Pipeline", result.job.subject), original=plain, state_buffers=state)
    return replace(result, job=replace(result.job, subject=subject))


def rebuild(converted: Converted, *, add_misses: bool = False, **options: Any) -> Converted:
    """Build again with other options or shapes, and return the new result.

    Args:
        converted: What `convert` or `accelerate` returned. It stays as it is.
        add_misses: Also build for the calls that have missed the engines so far.
        **options: Those of `convert` that change. The name of an axis in `shapes` changes only that
            axis.

    Example:
        >>> nbtrt.rebuild(fast, shapes={"batch": "1:8:64"}).report.shapes
        ({'input': 'batch=1:8:64,16'},)
    """
    return face_of(result_as_it_is(converted).rebuilt(options, add_misses=add_misses))


def refit(converted: Converted, source: Any = None, *, calibration: Any = None) -> Converted:
    """Give the engines new weights, in place, and return what was passed in.

    The result is verified as a conversion is. If anything fails, the old engines keep answering
    (docs/refitting.md).

    Args:
        converted: What `convert` or `accelerate` returned.
        source: Another instance of the model, a state dict, or the path of a checkpoint or an ONNX
            file. By default, the original as it is now.
        calibration: Data to replace the calibration data that was kept.

    Example:
        >>> _ = nn.init.normal_(model[2].bias)
        >>> torch.allclose(nbtrt.refit(fast)(x), model(x), atol=0.01)
        True
    """
    refit_in_place(converted, source, calibration)
    return converted


def refit_in_place(
    converted: Any, source: Any, calibration: Any, progress: Progress | None = None
) -> None:
    """Carry out `refit`, and tell `progress`."""
    if isinstance(converted, TRTModule):
        refit_module(converted, source, calibration, progress)
        return
    note_own_weights(result_of(converted))
    new = result_as_it_is(converted).refitted(source, calibration, progress)
    replace_engines(converted, result_of(converted), new)


def error_by_module(converted: Any) -> list[LayerError]:
    """Measure the error after each submodule, or ONNX node, in running order.

    Args:
        converted: What `convert` or `accelerate` returned. Each part of a pipeline is measured from
            the inputs that torch gives it.

    Returns:
        Rows with `.module`, `.max_abs`, `.relative` and `.diverges`.

    Example:
        >>> [row.module for row in nbtrt.error_by_module(fast) if row.diverges]
        []
    """
    return result_of(converted).error_by_module()


def compare(first: Any, second: Any, *, gpu: str | Gpu | None = None) -> Comparison:
    """Show how two builds differ in precision, sizes, error and floor, and in their kernels.

    Args:
        first: A converted module, an accelerated object, a report or a trial.
        second: Another.
        gpu: The GPU whose floors to give.

    Returns:
        A table whose `.modules` have `.module`, `.before` and `.after`. Those whose memory traffic
        changed most come first.

    Example:
        >>> comparison = nbtrt.compare(fast, fast.rebuild(precision="fp32"), gpu="L4")
        >>> bool(comparison.modules)
        True
    """
    before, after = map(_report_of, (first, second))
    return Comparison(before, after, gpu_for(after.hardware) if gpu is None else gpu_named(gpu))


def _report_of(build: Any) -> Report:
    report = build if isinstance(build, Report) else getattr(build, "report", None)
    return report if isinstance(report, Report) else result_of(build).report


def save(converted: Any, path: str | os.PathLike[str], *, samples: int | None = None) -> None:
    """Write one file that `load` opens on any machine (docs/deployment.md).

    Args:
        converted: What `convert`, `accelerate` or `load` returned.
        path: The file.
        samples: How many calls to store with the original's results, for each engine of an
            accelerated object. Plans that are rebuilt elsewhere are checked on them. They are your
            data.

    Example:
        >>> nbtrt.save(fast, "model.nbtrt", samples=2)
    """
    result_of(converted).save(path, samples)


def export(
    converted: Any,
    folder: str | os.PathLike[str],
    format: str = "plans",
    *,
    samples: int | None = None,
    rename: Mapping[str, str] | None = None,
    outputs: Sequence[str] | None = None,
    module: str | None = None,
    batching: bool = True,
    backend: str = "auto",
) -> Path:
    """Write plain plans and ONNX (docs/deployment.md), or a Triton model (docs/triton.md).

    Args:
        converted: What `convert`, `accelerate` or `load` returned.
        folder: The folder to write, which is returned.
        format: `"plans"` or `"triton"`.
        samples: How many calls to write with the original's results. They are your data.
        rename: New names for inputs and outputs, by their old ones.
        outputs: The outputs to keep.
        module: For Triton, what the server must import if the model runs code of yours.
        batching: For Triton, False keeps it from joining requests.
        backend: For Triton, `"tensorrt"` or `"python"`.

    Example:
        >>> folder = nbtrt.export(fast, "deploy", rename={"output": "scores"})
        >>> sorted(path.name for path in folder.iterdir())
        ['model.json', 'model.onnx', 'model.plan', 'trtexec.sh']
    """
    return result_of(converted).export(
        folder,
        format,
        samples=samples,
        rename=rename,
        outputs=outputs,
        module=module,
        batching=batching,
        backend=backend,
    )


def load(
    path: str | os.PathLike[str],
    module: Any = None,
    *,
    runtime: str = "auto",
    flavour: str = "auto",
    device: Any = None,
    verify: bool = True,
) -> Any:
    """Open a file that `save` wrote. **A plan is native code: load only files you trust.**

    Plans that do not fit this TensorRT or GPU are rebuilt. The file does not hold the original
    model, so the result cannot be refitted, tuned or given other options.

    Args:
        path: The file.
        module: An instance of the original's class. It is needed for an accelerated object, and for
            a model that kept its Python.
        runtime: As for `convert`.
        flavour: As for `convert`.
        device: As for `convert`.
        verify: Check rebuilt plans on the file's samples.

    Example:
        >>> fast.save("model.nbtrt")
        >>> nbtrt.load("model.nbtrt")(x).shape
        torch.Size([8, 4])
    """
    placement = Settings(runtime=runtime, flavour=flavour, device=device, verify=verify)
    return face_of(Result(archive.read(path, placement, module)), module)
