"""Writes plain plan and ONNX files, for use from C++."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Any

import safetensors.torch

from nbtrt.backend.engine import Engine
from nbtrt.backend.flavours import THIS_GPU
from nbtrt.backend.target import Target
from nbtrt.core.errors import FileError
from nbtrt.core.files import refuse_other_kind, replacing, start_of
from nbtrt.core.settings import Settings
from nbtrt.core.warning import warn
from nbtrt.deployment.folder import publish
from nbtrt.deployment.ports import Ports
from nbtrt.deployment.samples import ExportedSamples
from nbtrt.deployment.wiring import Wiring, described, described_limits
from nbtrt.ir.engine_spec import EngineSpec
from nbtrt.runtime.compiled import Compiled, CompiledModel
from nbtrt.runtime.steps import EngineStep

PLAN_SUFFIXES = (".plan", ".engine", ".trt")
_MUTABLE = ".mutable.safetensors"
_CORNERS = ("min", "opt", "max")
SCRIPT = """\
#!/bin/sh
# Builds each ONNX file as nbtrt did, and checks the plan if there are samples.
set -e
cd "$(dirname "$0")"
"""


def write_plans(converted: Compiled, path: Path, ports: Ports | None) -> None:
    """Write each engine as a plan and as ONNX, with `model.json` to say how they are wired."""
    names = (
        ["model"]
        if len(converted.engines) == 1
        else map("engine{}".format, range(len(converted.engines)))
    )
    stems = dict(zip(names, converted.engines, strict=True))
    engines = [_engine_description(stem, engine.spec, converted) for stem, engine in stems.items()]
    wiring = Wiring({engine: f"{stem}.plan" for stem, engine in stems.items()})
    samples = ExportedSamples.of(converted, ports, {e: stem for stem, e in stems.items()})
    description: dict[str, Any] = {
        "model": converted.report.model,
        "precision": converted.report.precision,
        "built_for": converted.target.stamp(),
        "complete": _is_complete(converted),
        **({"metadata": converted.report.metadata} if converted.report.metadata else {}),
        "engines": engines,
        **({} if ports else {"segments": converted.report.to_dict()["segments"]}),
        "wiring": wiring.of(converted, ports),
        **({"samples": samples.described} if samples.described else {}),
    }

    def fill(draft: Path) -> None:
        for stem, engine in stems.items():
            engine.portable().write(draft / f"{stem}.onnx")
            (draft / f"{stem}.plan").write_bytes(engine.plan)
            if values := _mutable_values(converted, engine):
                (draft / f"{stem}{_MUTABLE}").write_bytes(values)
        script = SCRIPT + "".join(f"{engine['trtexec']}\n" for engine in engines)
        script += samples.checks("{}.rebuilt.plan", converted.target.flavour == "rtx")
        samples.write(draft)
        (draft / "trtexec.sh").write_bytes(script.encode())
        for name, graph in wiring.graphs.items():
            graph.write(draft / name)
        if wiring.constants:
            (draft / "constants.safetensors").write_bytes(safetensors.torch.save(wiring.constants))

    publish(path, description, fill)
    if not _is_complete(converted):
        if len(converted.graphs) > 1:
            why = "This model has engines for each of several sets of sizes"
        elif converted.report.coverage == 1 and not converted.graphs:
            why = "This model's own Python calls its engines"
        else:
            why = f"Part of this model runs in {'ONNX Runtime' if wiring.graphs else 'torch'}"
        warn(
            f"{why}, so no exported engine computes it alone. "
            "model.json gives the wiring; nbtrt.save keeps the whole."
        )


def _is_complete(converted: Compiled) -> bool:
    """Return whether one plan is the model, or the only module that an accelerated object calls."""
    if isinstance(converted, CompiledModel):
        return converted.is_one_engine
    programs = [variant.program.is_one_engine for variant in converted.variants]
    return programs == [True] and converted.report.coverage == 1


def check_place_of_plan(path: Path) -> None:
    """Raise if writing a plan to this path would replace a file of another kind."""
    refuse_other_kind(path, "a TensorRT plan", lambda old: start_of(old)[1:4] == b"trt")


def write_plan(converted: Compiled, path: Path) -> None:
    """Write the plan alone, as trtexec does; or raise if no single plan computes the model."""
    if not converted.is_one_engine:
        raise FileError(
            f"{path} would be one plan, but no single engine computes this model. Write "
            "model.nbtrt for nbtrt.load, or a folder with --format plans."
        )
    try:
        check_place_of_plan(path)
        with replacing(path) as file:
            file.write(converted.engines[0].plan)
            if values := _mutable_values(converted, converted.engines[0]):
                with replacing(path.with_suffix(_MUTABLE)) as beside:
                    beside.write(values)
    except OSError as error:
        raise FileError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None


def _mutable_values(converted: Compiled, engine: Engine) -> bytes:
    """Return a safetensors file of the engine's mutable inputs, as it takes them; or nothing."""
    values = {
        port.name: live.staged(name, port, engine.device).cpu()
        for variant in converted.variants
        if (live := variant.program.live)
        for step in variant.program.steps
        if isinstance(step, EngineStep) and step.engine is engine
        for _, name, port in step.live_feeds
    }
    return safetensors.torch.save(values) if values else b""


def _engine_description(stem: str, spec: EngineSpec, converted: Compiled) -> dict[str, Any]:
    return {
        "plan": f"{stem}.plan",
        "onnx": f"{stem}.onnx",
        "inputs": [*map(described, spec.inputs)],
        "outputs": [*map(described, spec.outputs)],
        "profiles": [
            {name: dict(zip(_CORNERS, corners, strict=True)) for name, corners in profile.items()}
            for profile in spec.profiles
        ],
        "limits": described_limits(spec),
        "trtexec": build_command(
            stem, f"{stem}.rebuilt.plan", spec, converted.settings, converted.target
        ),
    } | ({"mutable": f"{stem}{_MUTABLE}"} if any(port.is_live for port in spec.inputs) else {})


def build_command(
    stem: str, plan: str, spec: EngineSpec, settings: Settings, target: Target
) -> str:
    """Return the trtexec command that builds this engine again from its ONNX file.

    RTX has a tool of its own, which takes trtexec's flags and is always strongly typed.
    """
    files = [f"--onnx={stem}.onnx", f"--saveEngine={plan}", "--skipInference"]
    is_rtx = target.flavour == "rtx"
    words = ["tensorrt_rtx", *files] if is_rtx else ["trtexec", *files, "--stronglyTyped"]
    if THIS_GPU in target.capabilities:
        words.append("--useGpu")
    elif target.capabilities:
        words.append("--computeCapabilities=" + ",".join(target.capabilities).replace(".", ""))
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
