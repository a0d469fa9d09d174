"""Reads an ONNX file, and runs it in ONNX Runtime."""

from __future__ import annotations

import functools
import inspect
import keyword
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
import torch

from nbtrt.backend.fallback import SeededSession
from nbtrt.backend.preview import from_numpy, to_numpy
from nbtrt.core.calls import Call
from nbtrt.core.errors import ExecutionError, FileError, UnsupportedError, first_line
from nbtrt.core.files import as_path
from nbtrt.frontends.onnx.external_data import load_external_data
from nbtrt.ir.onnx_graph import HELD_TYPES, OPSET, TORCH_TYPES, OnnxGraph
from nbtrt.ir.quantised import FP8

_FLOAT32, _FLOAT64_TYPE = onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE
_MODELOPT_FP8 = {f"TRT_FP8{op}": op for op in ("QuantizeLinear", "DequantizeLinear")}


@dataclass(eq=False)
class OnnxFile:
    """An ONNX model that can be called like a module."""

    name: str
    graph: OnnxGraph
    output_ranks: dict[str, int] = field(default_factory=dict)  # as run; a file need not say
    reference: OnnxFile | None = None  # as it was before it was narrowed, to give the results
    path: Path | None = None

    def narrowed(self) -> OnnxFile:
        """Return a copy with float32 in place of float64, in its inputs and outputs too."""
        graph = self.graph.without_inner_shapes()
        for tensor in [t for t in graph.proto.graph.initializer if t.data_type == _FLOAT64_TYPE]:
            weight = graph.constant(tensor).float()
            graph.proto.graph.initializer.remove(tensor)
            graph.add_constant(tensor.name, weight)
        _narrow(graph.proto.graph)
        return OnnxFile(self.name, graph, reference=self, path=self.path)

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
    def session(self) -> SeededSession:
        """The ONNX Runtime session that runs the file."""
        return SeededSession(self.graph)

    @functools.cached_property
    def cache_readers(self) -> list[onnx.NodeProto]:
        """The GroupQueryAttention nodes, each of which is told its cache's length."""
        return [n for n in self.graph.proto.graph.node if n.op_type == "GroupQueryAttention"]

    def feed(self, call: Call) -> dict[str, np.ndarray]:
        """Return the call's tensors as NumPy arrays, under the file's own input names."""
        return {value.name: to_numpy(call.tensors[name]) for name, value in self.arguments.items()}

    @property
    def signature(self) -> inspect.Signature:
        """The Python signature of a call, with one parameter for each input."""
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        return inspect.Signature([inspect.Parameter(name, kind) for name in self.arguments])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call, file = Call(self.signature, args, kwargs), self.reference or self
        if self.reference:
            typed = zip(
                call.tensors.values(), map(declared_dtype, file.arguments.values()), strict=True
            )
            call = call.with_tensors(x.to(dtype) for x, dtype in typed)
        _refuse_reads_past_a_cache(file.cache_readers, feed := file.feed(call))
        results = file.session.run(feed)
        pairs = list(zip(self.graph.proto.graph.output, map(from_numpy, results), strict=True))
        self.output_ranks |= {value.name: x.dim() for value, x in pairs}
        outputs = [x.to(declared_dtype(value)) for value, x in pairs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _refuse_reads_past_a_cache(nodes: list[onnx.NodeProto], feed: dict[str, np.ndarray]) -> None:
    """Raise if a GroupQueryAttention is told of more tokens than its cache and the call hold.

    A derived call can do that, and ONNX Runtime 1.23 would read beyond the cache's memory.
    """
    for node in nodes:
        keys, last = feed.get(node.input[3]), feed.get(node.input[5])
        new_tokens = max((x.shape[1] for x in feed.values() if x.ndim in (2, 3)), default=1)
        if keys is not None and last is not None and last.max() >= keys.shape[2] + new_tokens:
            raise ExecutionError(
                f"{node.input[5]} counts more tokens than {node.input[3]} and this call hold."
            )


def _narrow(graph: onnx.GraphProto) -> None:
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type == _FLOAT64_TYPE:
            value.type.tensor_type.elem_type = _FLOAT32
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == _FLOAT64_TYPE:
            array = onnx.numpy_helper.to_array(tensor).astype("float32")
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    for attribute in attributes:
        if attribute.name in ("to", "dtype") and attribute.i == _FLOAT64_TYPE:
            attribute.i = _FLOAT32
        if attribute.HasField("g"):
            _narrow(attribute.g)


def declared_dtype(value: onnx.ValueInfoProto) -> torch.dtype:
    """Return the torch dtype of an input or output. Raises FileError if a module cannot pass it."""
    if value.type.tensor_type.elem_type not in HELD_TYPES:
        raise FileError(
            f"{value.name} is {_type_text(value)}, and a module takes and "
            "returns only tensors of the usual numbers. Export the model without strings, "
            "sequences, maps or quantised codes at its ends."
        )
    return HELD_TYPES[value.type.tensor_type.elem_type]


def _type_text(value: onnx.ValueInfoProto) -> str:
    code = value.type.tensor_type.elem_type
    if code and code in onnx.TensorProto.DataType.values():
        return onnx.TensorProto.DataType.Name(code).lower()
    return "no tensor"


def declared_shape(value: onnx.ValueInfoProto) -> list[int | str]:
    """Return the value's declared shape, with a dynamic axis as its name, or "" if it has none."""
    dims = value.type.tensor_type.shape.dim
    return [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param for d in dims
    ]


def _is_well_formed(model: onnx.ModelProto) -> bool:
    """Return whether the model has an opset and outputs, and defines every value that it reads.

    This is looser than ONNX's checker, which refuses files that TensorRT takes.
    """
    graph = model.graph
    values = (*graph.input, *graph.output, *graph.initializer)
    made = [name for node in graph.node for name in node.output]
    texts = [value.name for value in values] + made
    texts += [text for node in graph.node for text in (node.name, node.op_type, node.domain)]
    known = {"", *made, *(value.name for value in (*graph.input, *graph.initializer))}
    wanted = [name for node in graph.node for name in node.input] + [v.name for v in graph.output]
    is_text = all(isinstance(text, str) for text in texts)  # bytes, if it is not UTF-8
    return bool(model.opset_import and graph.output) and is_text and known.issuperset(wanted)


def read_onnx(given: str | os.PathLike[str]) -> OnnxGraph:
    """Load an ONNX file with its weights, and inline its local functions.

    Raises FileError if it is missing or damaged.
    """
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
        load_external_data(model, path)
        graph = OnnxGraph.from_model(model)
        for initializer in graph.proto.graph.initializer:
            if initializer.data_type in TORCH_TYPES:
                graph.constant(initializer)  # raises if its bytes do not fit its shape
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
    _standardise_fp8(graph, path.name)
    _at_full_accuracy(graph.proto.graph)
    return graph


def _at_full_accuracy(graph: onnx.GraphProto) -> None:
    """Take away MatMulNBits's leave to round its input to int8, which would blur the reference."""
    for node in graph.node:
        for attribute in node.attribute:
            if node.op_type == "MatMulNBits" and attribute.name == "accuracy_level":
                attribute.i = 0
            elif attribute.HasField("g"):
                _at_full_accuracy(attribute.g)


def _standardise_fp8(graph: OnnxGraph, name: str) -> None:
    """Replace ModelOpt's FP8 operators by standard QuantizeLinear and DequantizeLinear.

    ModelOpt exports FP8 as operators of TensorRT's own, which ONNX Runtime cannot run.
    """
    if not graph.has(*_MODELOPT_FP8):
        return
    upgrade(graph, name)
    zero = graph.add_constant("nbtrt/fp8_zero", torch.zeros((), dtype=FP8.dtype))
    for node in (node for node in graph.proto.graph.node if node.op_type in _MODELOPT_FP8):
        node.op_type, node.domain = _MODELOPT_FP8[node.op_type], ""
        node.input.append(zero)
    del graph.proto.graph.value_info[:]  # it declares the codes to be uint8


def upgrade(graph: OnnxGraph, name: str) -> bool:
    """Raise the graph to the opset that added nodes are written in. Return whether it changed."""
    versions = (o.version for o in graph.proto.opset_import if o.domain in ("", "ai.onnx"))
    if (version := max(versions, default=0)) >= OPSET:
        return False
    try:
        graph.proto = onnx.version_converter.convert_version(graph.proto, OPSET)
    except Exception as error:  # it raises from C++, in several ways
        raise UnsupportedError(
            f"{name} has opset {version} and must be raised to {OPSET} "
            f"for this, which failed: {first_line(error)}. Export it with that opset."
        ) from None
    graph.proto.ir_version = 10
    del graph.proto.graph.value_info[:]
    return True
