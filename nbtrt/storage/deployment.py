"""Writes plain plan and ONNX files, for use from C++ or an inference server."""

from __future__ import annotations

import json
import os
import shlex
import warnings
from pathlib import Path
from typing import Any

from nbtrt.core.calls import dtype_name
from nbtrt.core.errors import FileError
from nbtrt.core.files import as_path, replacing
from nbtrt.core.settings import Settings
from nbtrt.ir.engine_spec import EngineSpec, TensorSpec
from nbtrt.runtime.compiled import CompiledModel

_CORNERS = ("min", "opt", "max")


def write(converted: CompiledModel, folder: str | os.PathLike[str]) -> Path:
    path, body = as_path(folder), converted.body
    if not body.engines:
        raise FileError("This module has no engine to export. Its .report says why.")
    is_complete = body.is_one_engine
    stems = (
        ["model"] if len(body.engines) == 1 else [f"engine{i}" for i in range(len(body.engines))]
    )
    engines = [
        _describe(s, e.spec, converted.settings) for s, e in zip(stems, body.engines, strict=True)
    ]
    description = {
        "model": converted.report.model,
        "precision": converted.report.precision,
        "built_for": converted.target.stamp(),
        "complete": is_complete,
        "engines": engines,
        "segments": converted.report.to_dict()["segments"],
    }
    commands = "".join(f"{engine['trtexec']}\n" for engine in engines)
    files = {f"{stem}.plan": engine.plan for stem, engine in zip(stems, body.engines, strict=True)}
    files |= {
        "model.json": json.dumps(description, indent=2).encode(),
        "trtexec.sh": commands.encode(),
    }
    try:
        path.mkdir(parents=True, exist_ok=True)
        for stem, engine in zip(stems, body.engines, strict=True):
            engine.write_onnx(path / f"{stem}.onnx")
        for name, data in files.items():
            with replacing(path / name) as file:
                file.write(data)
    except OSError as error:
        raise FileError(
            f"Cannot write into {path}: {error.strerror}. Choose another folder."
        ) from None
    if not is_complete:
        warnings.warn(
            "Part of this model runs in torch, so the exported engines alone do not compute it. "
            "model.json lists the segments; .save() keeps the whole.",
            stacklevel=3,
        )
    return path


def _port(port: TensorSpec) -> dict[str, Any]:
    described = {"name": port.name, "dtype": dtype_name(port.dtype), "shape": port.shape}
    return described | ({"shape_input": True} if port.is_size else {})


def _describe(stem: str, spec: EngineSpec, settings: Settings) -> dict[str, Any]:
    return {
        "plan": f"{stem}.plan",
        "onnx": f"{stem}.onnx",
        "inputs": [_port(port) for port in spec.inputs],
        "outputs": [_port(port) for port in spec.outputs],
        "profiles": [
            {name: dict(zip(_CORNERS, corners, strict=True)) for name, corners in profile.items()}
            for profile in spec.profiles
        ],
        "trtexec": _trtexec(stem, spec, settings),
    }


def _trtexec(stem: str, spec: EngineSpec, settings: Settings) -> str:
    words = ["trtexec", f"--onnx={stem}.onnx", f"--saveEngine={stem}.plan", "--stronglyTyped"]
    for number, profile in enumerate(spec.profiles):
        words += [f"--profile={number}"] if len(spec.profiles) > 1 else []
        for index, which in enumerate(_CORNERS):
            names = [f"'{name}'" if ":" in name else name for name in profile]
            shapes = ("x".join(map(str, corners[index])) for corners in profile.values())
            words.append(
                f"--{which}Shapes=" + ",".join(map(":".join, zip(names, shapes, strict=True)))
            )
    if not settings.tf32:
        words.append("--noTF32")
    if settings.workspace is not None:
        words.append(f"--memPoolSize=workspace:{settings.workspace / 2**20:.10g}")
    if settings.optimization_level is not None:
        words.append(f"--builderOptimizationLevel={settings.optimization_level}")
    return shlex.join(words)
