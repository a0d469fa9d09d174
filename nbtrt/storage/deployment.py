"""Writes plain plan and ONNX files, for use from C++ or an inference server."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
import warnings
from pathlib import Path
from typing import Any

from nbtrt.core.calls import dtype_name
from nbtrt.core.errors import FileError
from nbtrt.core.files import as_path, replacing_files
from nbtrt.core.settings import Settings
from nbtrt.ir.engine_spec import EngineSpec, TensorSpec
from nbtrt.runtime.compiled import CompiledModel

_CORNERS = ("min", "opt", "max")
_DESCRIPTION = "model.json"
_EXPORTED = re.compile(r"(model|engine\d+)\.(plan|onnx|onnx\.data)|model\.json|trtexec\.sh")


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
    description: dict[str, Any] = {
        "model": converted.report.model,
        "precision": converted.report.precision,
        "built_for": converted.target.stamp(),
        "complete": is_complete,
        "engines": engines,
        "segments": converted.report.to_dict()["segments"],
    }
    commands = "".join(f"{engine['trtexec']}\n" for engine in engines)
    files = {f"{stem}.plan": engine.plan for stem, engine in zip(stems, body.engines, strict=True)}
    files["trtexec.sh"] = commands.encode()
    try:
        path.mkdir(parents=True, exist_ok=True)
        earlier = _earlier_export(path)
        untouched = [n for n, digest in earlier.items() if digest in (None, _sha256(path / n))]
        with replacing_files(path, outdated=untouched) as draft:
            for stem, engine in zip(stems, body.engines, strict=True):
                engine.spec.graph.write(draft / f"{stem}.onnx")
            for name, data in files.items():
                (draft / name).write_bytes(data)
            description["sha256"] = {p.name: _sha256(p) for p in sorted(draft.iterdir())}
            (draft / _DESCRIPTION).write_text(json.dumps(description, indent=2))
            plans = (name for name in earlier if name.endswith(".plan"))  # trtexec.sh rewrites them
            _refuse_to_overwrite(path, {p.name for p in draft.iterdir()} - {*untouched, *plans})
    except OSError as error:
        raise FileError(
            f"Cannot write into {path}: {error.strerror}. What it held is untouched. Choose a "
            "writable folder with enough space."
        ) from None
    if not is_complete:
        why = (
            "This model has engines for each of several sets of sizes"
            if "" in body.parts
            else "Part of this model runs in torch"
        )
        warnings.warn(
            f"{why}, so no exported engine computes it alone. "
            "model.json lists the segments; .save() keeps the whole.",
            stacklevel=3,
        )
    return path


def _earlier_export(folder: Path) -> dict[str, str | None]:
    """The files that an export wrote there, each with its checksum if that was recorded."""
    try:
        described = json.loads((folder / _DESCRIPTION).read_bytes())
        onnx = [engine["onnx"] for engine in described["engines"]]
        plans = [engine["plan"] for engine in described["engines"]]
        names = [*onnx, *(f"{name}.data" for name in onnx), *plans, "trtexec.sh", _DESCRIPTION]
        digests = described.get("sha256", {})
        return {
            name: digests.get(name)
            for name in names
            if _EXPORTED.fullmatch(name)
            and (name in digests or name == _DESCRIPTION or not digests)
            and (folder / name).is_file()
        }
    except (OSError, ValueError, LookupError, TypeError, AttributeError):  # it is not an export's
        return {}


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(2**24):
            digest.update(piece)
    return digest.hexdigest()


def _refuse_to_overwrite(folder: Path, names: set[str]) -> None:
    if taken := sorted(name for name in names if (folder / name).exists()):
        raise FileError(
            f"{folder} holds {', '.join(taken)}, which no export wrote, or which was edited. "
            "Nothing was changed. Move that away, or export into another folder."
        )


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
