"""Opens an ONNX file as a module that ONNX Runtime runs, so that it can be the reference."""

from __future__ import annotations

import functools
import inspect
import keyword
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import torch
from torch import nn

from nbtrt.calls import Call, dtype_name
from nbtrt.errors import FileError, OptionError, ShapeError, first_line
from nbtrt.onnx_graph import TORCH_TYPES, OnnxGraph
from nbtrt.precision.emulation import with_explicit_rounding
from nbtrt.runtime.preview import Session, to_numpy
from nbtrt.settings import Settings
from nbtrt.shapes.spec import AxisSpec, Spec, parse_profiles
from nbtrt.source import Source, private_call
from nbtrt.storage.files import as_path


@dataclass(eq=False)
class OnnxFile:
    name: str
    graph: OnnxGraph

    @functools.cached_property
    def arguments(self) -> dict[str, onnx.ValueInfoProto]:
        """The inputs, under names that Python can pass: `input.1` becomes `input_1`."""
        found: dict[str, onnx.ValueInfoProto] = {}
        for value in self.graph.proto.graph.input:
            name = re.sub(r"\W", "_", value.name)
            while not name.isidentifier() or keyword.iskeyword(name) or name in found:
                name = f"_{name}"
            found[name] = value
        return found

    @functools.cached_property
    def session(self) -> Session:
        return Session(with_explicit_rounding(self.graph))

    def feed(self, call: Call) -> dict[str, np.ndarray]:
        return {value.name: to_numpy(call.tensors[name]) for name, value in self.arguments.items()}


class OnnxModule(nn.Module):
    def __init__(self, file: OnnxFile) -> None:
        super().__init__()
        self.file = file

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        file = self.file
        results = file.session.run(file.feed(Call(_signature(file), args, kwargs)))
        typed = [
            x.to(dtype_of(v)) for x, v in zip(results, file.graph.proto.graph.output, strict=True)
        ]
        return typed[0] if len(typed) == 1 else tuple(typed)


@dataclass(eq=False)
class OnnxSource(Source):
    @property
    def file(self) -> OnnxFile:
        return vars(self.module)["file"]

    def other_dtype(self, settings: Settings) -> None:
        """A file has no torch model to run in another dtype."""

    def profiles_from(self, shapes: Any) -> list[dict[str, Spec]]:
        return _profiles(self.file, shapes)


def open_onnx(path: str | os.PathLike[str], args: Any, kwargs: Any, shapes: Any) -> OnnxSource:
    file = OnnxFile(as_path(path).name, _read(path))
    if args is None and not kwargs:
        call = Call(_signature(file), _made_up_inputs(file, _profiles(file, shapes)), {})
    else:
        call = _given_inputs(file, args, kwargs)
    return OnnxSource(OnnxModule(file), [call], name=file.name)


def dtype_of(value: onnx.ValueInfoProto) -> torch.dtype:
    if value.type.tensor_type.elem_type not in TORCH_TYPES:
        raise FileError(
            f"{value.name} is not a tensor of numbers, and an engine takes and returns only those. "
            "Export the model without strings, sequences or maps."
        )
    return TORCH_TYPES[value.type.tensor_type.elem_type]


def declared_shape(value: onnx.ValueInfoProto) -> list[int | str]:
    dims = value.type.tensor_type.shape.dim
    return [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param for d in dims
    ]


def _signature(file: OnnxFile) -> inspect.Signature:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature([inspect.Parameter(name, kind) for name in file.arguments])


def _is_well_formed(model: onnx.ModelProto) -> bool:
    """Looser than ONNX's checker, which refuses files that TensorRT takes."""
    graph = model.graph
    values = (*graph.input, *graph.output, *graph.initializer)
    made = [name for node in graph.node for name in node.output]
    texts = [value.name for value in values] + made
    texts += [text for node in graph.node for text in (node.name, node.op_type, node.domain)]
    known = {"", *made, *(value.name for value in (*graph.input, *graph.initializer))}
    wanted = [name for node in graph.node for name in node.input] + [v.name for v in graph.output]
    is_text = all(isinstance(text, str) for text in texts)  # bytes, if it is not UTF-8
    return bool(model.opset_import and graph.output) and is_text and known.issuperset(wanted)


def _read(given: str | os.PathLike[str]) -> OnnxGraph:
    path = as_path(given)
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except Exception:  # protobuf's errors differ between its implementations
        model = onnx.ModelProto()
    if not _is_well_formed(model):
        raise FileError(
            f"{path} is not an ONNX model, or is cut short. Give a file from torch.onnx.export or "
            "another exporter; open a saved nbtrt module with nbtrt.load."
        )
    try:
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
        onnx.load_external_data_for_model(model, str(path.parent))
        graph = OnnxGraph.from_model(model)
    except MemoryError:
        raise
    except Exception as error:
        raise FileError(
            f"The weights of {path} cannot be read: {first_line(error)}. Its external data files "
            "must lie beside it, under their original names."
        ) from None
    constants = {tensor.name for tensor in graph.proto.graph.initializer}
    inputs = [value for value in graph.proto.graph.input if value.name not in constants]
    del graph.proto.graph.input[:]
    graph.proto.graph.input.extend(inputs)
    graph.proto.ir_version = min(max(graph.proto.ir_version, 4), 10)
    return graph


def _profiles(file: OnnxFile, shapes: Any) -> list[dict[str, Spec]]:
    """Specs by argument name. Axes that the file names alike share the range given for one."""
    arguments = {value.name: name for name, value in file.arguments.items()}
    profiles = [
        {arguments.get(k, k): spec for k, spec in p.items()} for p in parse_profiles(shapes)
    ]
    for profile in profiles:
        named: dict[str, AxisSpec] = {}
        for name, value in file.arguments.items():
            for index, (dim, axis) in enumerate(
                zip(declared_shape(value), profile.get(name, ()), strict=False)
            ):
                if (
                    isinstance(dim, int)
                    and axis.min is not None
                    and (axis.min, axis.max) != (dim, dim)
                ):
                    raise ShapeError(
                        f"{file.name} fixes axis {index} of {value.name} at {dim}, but the spec "
                        f"has {axis}. Write {dim} there, or export the model with that axis "
                        "dynamic.",
                        (name, index),
                    )
                if isinstance(dim, str) and dim and axis.min is not None:
                    named.setdefault(
                        dim, replace(axis, name=axis.name or re.sub(r"\W|^(?=\d)", "_", dim))
                    )
        for name, value in file.arguments.items():
            dims = declared_shape(value)
            if (
                name not in profile
                and any(dim in named for dim in dims)
                and all(isinstance(d, int) or d in named for d in dims)
            ):
                profile[name] = tuple(
                    AxisSpec(d, d, d) if isinstance(d, int) else named[d] for d in dims
                )
            elif name in profile and len(dims) == len(profile[name]):
                pairs = zip(dims, profile[name], strict=True)
                profile[name] = tuple(
                    named[d] if d in named and replace(named[d], name=None) == axis else axis
                    for d, axis in pairs
                )
    return profiles


def _made_up_inputs(file: OnnxFile, profiles: list[dict[str, Spec]]) -> tuple[torch.Tensor, ...]:
    profile = profiles[0] if profiles else {}
    sized = {a.name: a for spec in profile.values() for a in spec if a.min is not None}
    generator = torch.Generator().manual_seed(0)
    tensors = []
    for name, value in file.arguments.items():
        dims: list[Any] = declared_shape(value)
        if name in profile:
            axes = [
                axis if axis.min is not None else sized.get(axis.name, AxisSpec(1, 1, 1))
                for axis in profile[name]
            ]
            dims = [axis.max if axis.opt is None else axis.opt for axis in axes]
        if any(isinstance(dim, str) for dim in dims) or not (
            name in profile or value.type.tensor_type.HasField("shape")
        ):
            spec = (
                ",".join("1:8:32" if isinstance(dim, str) else str(dim) for dim in dims) or "SPEC"
            )
            raise ShapeError(
                f"{file.name} leaves the shape of {value.name} open: {dims}. Give its range, as in "
                f"--shape {name} {spec} (in Python, shapes=), or pass an example input."
            )
        dtype = dtype_of(value)
        # 1 is a valid token id, class and mask value alike.
        made = (
            torch.randn(dims, generator=generator) if dtype.is_floating_point else torch.ones(dims)
        )
        tensors.append(made.to(dtype))
    return tuple(tensors)


def _given_inputs(file: OnnxFile, args: Any, kwargs: Any) -> Call:
    names = {value.name: name for name, value in file.arguments.items()}
    args = (args,) if isinstance(args, np.ndarray) else args
    if isinstance(kwargs, Mapping):
        kwargs = {names.get(key, key): value for key, value in kwargs.items()}
    given = Call.of(_signature(file), args, kwargs).arguments
    tensors = []
    for name, value in file.arguments.items():
        tensor, dims = given[name], declared_shape(value)
        tensor = torch.from_numpy(tensor.copy()) if isinstance(tensor, np.ndarray) else tensor
        fits = isinstance(tensor, torch.Tensor) and tensor.dtype is dtype_of(value)
        if fits and value.type.tensor_type.HasField("shape"):
            fits = len(dims) == tensor.dim() and all(
                isinstance(dim, str) or dim == size
                for dim, size in zip(dims, tensor.shape, strict=True)
            )
        if not fits:
            raise OptionError(
                f"{file.name} takes {value.name} as {dtype_name(dtype_of(value))}{dims}. Pass such "
                "a tensor, or leave the example out."
            )
        tensors.append(tensor.cpu())
    return private_call(Call(_signature(file), tuple(tensors), {}))
