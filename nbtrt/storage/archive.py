"""Saves a conversion, and opens it again for the machine at hand."""

from __future__ import annotations

import io
import os
import warnings
from typing import Any, BinaryIO

import torch
from torch import nn

from nbtrt.backend.machine import this_machine
from nbtrt.backend.preflight import Target, choose_target
from nbtrt.core.errors import FileError, first_line
from nbtrt.core.files import as_path, replacing
from nbtrt.core.settings import Settings
from nbtrt.core.version import __version__
from nbtrt.runtime.compiled import CompiledModel
from nbtrt.runtime.moving import retargeted
from nbtrt.storage import manifest
from nbtrt.storage.container import Reader, Writer


def _write_to(converted: CompiledModel, file: BinaryIO) -> None:
    with Writer(file) as writer:
        writer.finish(
            {
                "nbtrt": __version__,
                "torch": torch.__version__,
                "built_for": converted.target.stamp(),
                "module": manifest.describe(converted, writer),
            }
        )


def write(converted: CompiledModel, path: str | os.PathLike[str]) -> None:
    try:
        with replacing(as_path(path)) as file:
            _write_to(converted, file)
    except OSError as error:
        raise FileError(
            f"Cannot write {path}: {error.strerror or error}. Any earlier file there is untouched. "
            "Choose a file in a writable folder with enough space."
        ) from None


def to_buffer(converted: CompiledModel) -> memoryview:
    file = io.BytesIO()
    _write_to(converted, file)
    return file.getbuffer()


def read(
    place: str | os.PathLike[str] | io.BytesIO, placement: Settings, module: nn.Module | None
) -> CompiledModel:
    target = choose_target(this_machine(), placement)
    name = "The state dict's entry" if isinstance(place, io.BytesIO) else str(as_path(place))
    try:
        file: BinaryIO = place if isinstance(place, io.BytesIO) else open(name, "rb")  # noqa: SIM115
    except OSError as error:
        raise FileError(f"Cannot read {name}: {error.strerror}. Check the path.") from None
    with file, torch.inference_mode(False):
        saved, built_for = _decode(file, name, target, placement, module)
        converted = retargeted(saved, built_for, target)
    for notice in converted.report.notices:
        if "rebuilt" in notice and notice not in saved.report.notices:
            warnings.warn(notice, stacklevel=3)
    return converted


def _decode(
    file: BinaryIO, name: str, target: Target, placement: Settings, module: nn.Module | None
) -> tuple[CompiledModel, dict[str, Any]]:
    try:
        reader = Reader(file, name)
        built_for = {key: reader.manifest["built_for"][key] for key in target.stamp()}
        built_for["targets"] = [str(capability) for capability in built_for["targets"]]
        return manifest.restore(
            reader.manifest["module"], reader, target, placement, module
        ), built_for
    except (FileError, MemoryError):
        raise
    except Exception as error:  # damage can surface in zip, JSON, protobuf or safetensors
        raise FileError(
            f"{name} is damaged or cut short ({type(error).__name__}: {first_line(error, 120)}). "
            "Copy it again, or save the module again."
        ) from None
