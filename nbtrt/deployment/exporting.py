"""Checks the options of an export, and hands it to the writer of its format."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nbtrt.backend.cuda_errors import entry_point
from nbtrt.core.errors import FileError, OptionError, did_you_mean
from nbtrt.core.files import as_path, refuse_inputs
from nbtrt.deployment import plans, triton
from nbtrt.deployment.folder import earlier_export
from nbtrt.deployment.importing import split_reference
from nbtrt.deployment.ports import ports_of
from nbtrt.deployment.pruning import pruned
from nbtrt.runtime.compiled import Compiled, CompiledModel

EXPORT_FORMATS = ("plans", "triton")
_BACKENDS = ("auto", "tensorrt", "python")


def check_backend(backend: Any, format: str) -> None:
    """Raise unless it names one of Triton's backends, for that format, or is "auto"."""
    if backend not in _BACKENDS:
        hint = did_you_mean(str(backend), _BACKENDS)
        raise OptionError(f'backend must be "tensorrt" or "python"; got {backend!r:.60}.{hint}')
    if backend != "auto" and format != "triton":
        raise OptionError(
            'backend= is only for Triton. Pass format="triton" (--format triton) too.'
        )


def check_folder(folder: Path, inputs: Sequence[Path]) -> None:
    """Raise if an export into this folder would replace a file that the model was read from."""
    refuse_inputs((folder / name for name in earlier_export(folder)), inputs)


@entry_point("Exporting")
def write_export(
    converted: Compiled,
    folder: str | os.PathLike[str],
    format: str,
    rename: Any,
    outputs: Any,
    module: str | None,
    batching: bool,
    backend: str,
) -> Path:
    """Write a folder of plain plans, or a model for Triton, and return its path."""
    path = as_path(folder)
    if format not in EXPORT_FORMATS:
        hint = did_you_mean(str(format), EXPORT_FORMATS)
        raise OptionError(f'format must be "plans" or "triton"; got {format!r:.60}.{hint}')
    if batching not in (True, False):
        raise OptionError(f"batching must be True or False; got {batching!r:.60}.")
    if not batching and format != "triton":
        raise OptionError('batching= is only for Triton. Leave it out, or pass format="triton".')
    check_backend(backend, format)
    if module is not None:
        split_reference(module)
    if not converted.engines:
        raise FileError("This module has no engine to export. Its .report says why.")
    if format == "plans" and rename is None and outputs is None:
        plans.write_plans(converted, path, None)
    elif not isinstance(converted, CompiledModel):
        raise OptionError(
            "An accelerated object has no inputs and outputs of its own, to serve or to rename. "
            "Convert a function of tensors that uses it, as in nbtrt.convert(lambda ids: "
            "model.generate(ids), ids), and export that. Its own engines export with "
            'format="plans".'
        )
    elif format == "triton":
        ports = ports_of(converted).chosen(rename, outputs)
        triton.write_triton_model(converted, path, ports, module, batching, backend)
    elif converted.python is None:
        ports = ports_of(converted).chosen(rename, outputs)
        plans.write_plans(pruned(converted, ports, renames_engines=True), path, ports)
    else:
        raise OptionError(
            "This model runs its own Python around its engines, so their inputs and outputs "
            "cannot be renamed or left out. Export it without rename= and outputs=, or with "
            'format="triton".'
        )
    return path
