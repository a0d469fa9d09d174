"""Writes one model's folder in a Triton repository."""

from __future__ import annotations

import json
import re
import sys
import sysconfig
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nbtrt.core.calls import dtype_name
from nbtrt.core.errors import FileError, OptionError
from nbtrt.core.user_code import is_users_module
from nbtrt.core.warning import warn
from nbtrt.deployment.batching import obstacle_to_batching
from nbtrt.deployment.folder import publish
from nbtrt.deployment.plans import SCRIPT, build_command
from nbtrt.deployment.ports import Ports
from nbtrt.deployment.pruning import pruned
from nbtrt.deployment.samples import ExportedSamples
from nbtrt.deployment.storage import archive
from nbtrt.deployment.wiring import described, described_limits
from nbtrt.ir.codec import encode
from nbtrt.ir.engine_spec import TensorSpec
from nbtrt.ir.graph import Op, Value
from nbtrt.runtime.compiled import CompiledModel
from nbtrt.runtime.steps import EngineStep

_TYPES = {
    torch.float64: "FP64",
    torch.float32: "FP32",
    torch.float16: "FP16",
    torch.bfloat16: "BF16",
    torch.int64: "INT64",
    torch.int32: "INT32",
    torch.int16: "INT16",
    torch.int8: "INT8",
    torch.uint8: "UINT8",
    torch.bool: "BOOL",
}
_PLAN = "1/model.plan"
_NOT_RTX = (
    'the TensorRT backend does not load a plan of TensorRT-RTX, though with backend="tensorrt" '
    "the server's container builds its own"
)
_NO_PLAN_YET = (
    "The model has no plan yet. In the server's container, on its GPU, run: sh trtexec.sh"
)
_KNOWN_OPS = ("aten", "nbtrt", "onnxruntime", "torchvision")
_UNSAFE_NAME = (
    "The Python backend hands a model's path to a shell unquoted, so it cannot load this folder. "
    "Export into one whose name has only ASCII letters, digits, dots, dashes and underscores."
)
_MODEL_PY = '''\
"""Triton's Python backend runs this. It serves model.nbtrt, as ports.json says."""

import importlib.util
import json
import site
import sys
from pathlib import Path

if not all(map(importlib.util.find_spec, ("nbtrt", "torch"))):
    # Triton embeds a Python that sees no virtual environment. Try the one that exported this.
    exporter = json.loads(Path(__file__).with_name("ports.json").read_bytes())["exporter"]
    if exporter["python"] == list(sys.version_info[:2]):
        others = sys.path[:]
        for folder in exporter["path"]:
            site.addsitedir(folder)
        sys.path.sort(key=others.__contains__)

from nbtrt.deployment.serving import TritonPythonModel
'''


def write_triton_model(
    converted: CompiledModel,
    path: Path,
    ports: Ports,
    module: str | None,
    batching: bool,
    backend: str,
) -> None:
    """Write a model for one of Triton's backends. "auto" is TensorRT's if it can load the plan.

    It warns of each limit, such as that requests are not batched.
    """
    for port in (*ports.inputs.values(), *ports.outputs.values()):
        if port.dtype not in _TYPES:
            raise OptionError(
                f"Triton has no type for {port.name}, which is {dtype_name(port.dtype)}. Convert "
                "a module that takes and returns real numbers, or leave it out of outputs=."
            )
    why_python, is_rtx = _why_python(converted, ports, backend), converted.target.flavour == "rtx"
    if converted.python is None:
        converted = pruned(converted, ports, renames_engines=not why_python)
    why_unbatched = obstacle_to_batching(converted, list(ports.outputs)) if batching else ""
    engine, samples = converted.engines[0], ExportedSamples()
    if why_python:
        _check_code(converted, module)
    else:
        samples = ExportedSamples.of(converted, ports, {engine: "model"})
        if batching and not why_unbatched:
            why_unbatched = _obstacle_in_profiles(converted)
        fed = {port.name for port in converted.engines[0].spec.inputs}
        ports = Ports({k: p for k, p in ports.inputs.items() if p.name in fed}, ports.outputs)
    name, is_batched = path.resolve().name, batching and not why_unbatched
    config = _config(converted, name, ports, not why_python, is_batched)

    def fill(draft: Path) -> None:
        (draft / "config.pbtxt").write_text(config, encoding="ascii")
        (version := draft / "1").mkdir()
        if not why_python:
            engine.portable().write(draft / "model.onnx")
            (draft / "trtexec.sh").write_bytes(_script(converted, samples).encode())
            samples.write(draft)
            if not is_rtx:
                (version / "model.plan").write_bytes(engine.plan)
            return
        archive.write(converted, version / "model.nbtrt")
        (version / "model.py").write_text(_MODEL_PY, encoding="ascii")
        serving = _serving(ports, is_batched, module)
        (version / "ports.json").write_text(json.dumps(serving, indent=2), encoding="ascii")

    notes = [
        why_python and f"It is served by Triton's Python backend, which needs nbtrt: {why_python}.",
        why_python and module and f"The server must be able to import {module.partition(':')[0]}.",
        _NO_PLAN_YET * (is_rtx and not why_python),
        why_unbatched and f"Requests are not batched: {why_unbatched}.",
        why_python and ("" if re.fullmatch(r"[\w.+-]+", name, re.ASCII) else _UNSAFE_NAME),
    ]
    description = {
        "model": converted.report.model,
        "built_for": converted.target.stamp(),
        **({"metadata": converted.report.metadata} if converted.report.metadata else {}),
        "engines": [] if why_python else [{"plan": _PLAN, "onnx": "model.onnx"}],
        **({"samples": samples.described} if samples.described else {}),
        "limits": [each for engine in converted.engines for each in described_limits(engine.spec)],
        "notes": [*filter(None, notes)],
    }
    publish(path, description, fill)
    for note in filter(None, notes):
        warn(note)


def _why_python(converted: CompiledModel, ports: Ports, backend: str) -> str:
    """Return why the model goes to the Python backend; "" if it goes to TensorRT's."""
    obstacle = _obstacle_to_a_plan(converted, ports)
    if obstacle and backend == "tensorrt":
        raise OptionError(
            f"Triton's TensorRT backend cannot serve this: {obstacle}. Leave out backend=."
        )
    if backend == "python":
        return "that was asked for"
    if not obstacle and backend == "auto" and converted.target.flavour == "rtx":
        return _NOT_RTX
    return obstacle


def _script(converted: CompiledModel, samples: ExportedSamples) -> str:
    """Return the script that builds the plan in the server's container, with its own TensorRT."""
    classic = replace(converted.target, flavour="classic", capabilities=())
    build = build_command("model", _PLAN, converted.engines[0].spec, converted.settings, classic)
    steps = ('PATH="$PATH:/usr/src/tensorrt/bin"', "mkdir -p 1", build)
    return SCRIPT + "".join(f"{step}\n" for step in steps) + samples.checks(_PLAN, is_rtx=False)


def _obstacle_to_a_plan(converted: CompiledModel, ports: Ports) -> str:
    """Return why the TensorRT backend cannot serve the model, or ""."""
    if not converted.is_one_engine:
        return "no single engine computes the whole model"
    program = converted.variants[0].program
    (step,), results = program.steps, program.graph.results(program.layout)
    assert isinstance(step, EngineStep)
    returned, spec = [results[path].name for path in ports.outputs], step.engine.spec
    if not all(isinstance(x, Value) and x.name in program.graph.inputs for x in step.feeds):
        return "its engine takes more than the model's inputs"
    if step.may_overflow:
        return "an input's values are a shape, and may leave the engine's range"
    if len({*returned} & {*step.results}) < len(returned):
        return "an output is not one of its engine's own"
    if not all(port.shape for port in (*spec.inputs, *ports.outputs.values())):
        return "the TensorRT backend takes no scalars"
    return ""


def _obstacle_in_profiles(converted: CompiledModel) -> str:
    """Return why the profiles rule out batching, or "".

    The TensorRT backend cannot part requests again if together they fit no profile.
    """
    space = converted.guard.space
    batch = str(next(iter(space.axes.values()))[0])
    for wide in space.profiles:
        spans = ((wide[name], span) for profile in space.profiles for name, span in profile.items())
        is_widest = all(outer.min <= span.min and span.max <= outer.max for outer, span in spans)
        if is_widest and wide[batch].min == wide[batch].step == 1:
            return ""
    return "no one profile takes every batch from 1 up, at all the other sizes"


def _check_code(converted: CompiledModel, module: str | None) -> None:
    """Raise if the model needs code of the user's that `module` does not name.

    A saved file holds no code, so the server must import it.
    """
    if (python := converted.python) is not None and ":" not in (module or ""):
        raise FileError(
            f"This model runs the Python of {type(python).__name__} around its engines. Pass "
            'module="package.module:factory": a function that the server can import, and that '
            "makes an instance."
        )
    programs = [variant.program for variant in converted.variants]
    ops = (step for program in programs for step in program.steps if isinstance(step, Op))
    custom = (op for op in ops if op.target.namespace not in _KNOWN_OPS)
    held = json.dumps(encode([converted.guard.layouts, converted.guard.frozen]))
    classes = (
        f"{m}.{c}"
        for m, c in re.findall(r'"class": \["(.+?)", "(.+?)"', held)
        if is_users_module(m)
    )
    if module is None and (name := next(classes, None) or next((op.target for op in custom), None)):
        raise FileError(
            f"This model uses {name}, so the server must import what defines it. Pass "
            'module="package.module".'
        )


def _serving(ports: Ports, is_batched: bool, module: str | None) -> dict[str, Any]:
    folders = [sysconfig.get_path("purelib"), str(Path(__file__).resolve().parents[2])]
    return {
        "inputs": [described(port) for port in ports.inputs.values()],
        "outputs": [described(port) | {"path": path} for path, port in ports.outputs.items()],
        "is_batched": is_batched,
        "module": module,
        "exporter": {"python": sys.version_info[:2], "path": list(dict.fromkeys(folders))},
    }


def _config(converted: CompiledModel, name: str, ports: Ports, is_plan: bool, batches: bool) -> str:
    space = converted.guard.space
    batch = str(next(iter(space.axes.values()))[0]) if batches else ""
    most = max(profile[batch].max for profile in space.profiles) if batches else 0
    lines = [
        f"name: {_quoted(name)}",
        f'backend: "{"tensorrt" if is_plan else "python"}"',
        f"max_batch_size: {most}",
        *(_port("input", port, batches) for port in ports.inputs.values()),
        *(_port("output", port, batches) for port in ports.outputs.values()),
        *["dynamic_batching { }"] * batches,
    ]
    if is_plan and (count := len(converted.engines[0].spec.profiles)) > 1:
        numbers = ", ".join(f'"{number}"' for number in range(count))
        lines.append(f"instance_group [{{ kind: KIND_GPU profile: [{numbers}] }}]")
    return "".join(f"{line}\n" for line in lines)


def _port(side: str, port: TensorSpec, is_batched: bool) -> str:
    """Return one input's or output's line of config.pbtxt.

    Triton leaves the batch axis out of `dims`, and allows no empty `dims`.
    """
    dims = list(port.shape[is_batched:])
    reshape = " reshape { shape: [] }" * (is_batched and not dims)
    kind = f"data_type: TYPE_{_TYPES[port.dtype]}"
    return f"{side} {{ name: {_quoted(port.name)} {kind} dims: {dims or [1]}{reshape} }}"


def _quoted(text: str) -> str:
    """Quote the text as a string of protobuf's text format."""
    is_plain = (32 <= byte < 127 and byte not in b'"\\' for byte in text.encode())
    pieces = zip(text.encode(), is_plain, strict=True)
    return '"' + "".join(chr(byte) if plain else f"\\{byte:03o}" for byte, plain in pieces) + '"'
