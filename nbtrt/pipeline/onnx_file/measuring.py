"""The shapes of a file's inner tensors at the corners of each profile."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence

import onnx
from onnx import TensorProto, helper

from nbtrt.backend.emulation import with_explicit_rounding
from nbtrt.backend.preview import Session
from nbtrt.core.calls import Call
from nbtrt.core.errors import ExecutionError
from nbtrt.ir.engine_spec import Corners, Shape
from nbtrt.ir.onnx_graph import OnnxGraph
from nbtrt.pipeline.onnx_file.file import OnnxFile, declared_shape
from nbtrt.shapes import samples
from nbtrt.shapes.ranges import corner
from nbtrt.shapes.space import ShapeSpace


def measure(
    file: OnnxFile, example: Call, space: ShapeSpace, names: Collection[str]
) -> dict[str, list[Corners]]:
    """For each tensor, its least, usual and greatest shape in each profile."""
    if not names:
        return {}
    inputs = [
        space.shapes_at(corner(p, which)) for p in space.profiles for which in ("min", "opt", "max")
    ]
    found = [_inferred(file, shapes, guess=False) for shapes in inputs]
    if not all(name in shapes for shapes in found for name in names):
        try:
            found = shapes_from_runs(file, example, list(names), inputs)
        except ExecutionError:
            found = [_inferred(file, shapes, guess=True) for shapes in inputs]
    return {
        name: [
            _ordered([shapes.get(name, (1,)) for shapes in found[i : i + 3]])
            for i in range(0, len(found), 3)
        ]
        for name in names
    }


def _ordered(shapes: Sequence[Shape]) -> Corners:
    axes = list(zip(*shapes, strict=False))
    return tuple(map(min, axes)), shapes[1], tuple(map(max, axes))


def shapes_from_runs(
    file: OnnxFile, example: Call, names: Sequence[str], inputs: list[dict[str, Shape]]
) -> list[dict[str, Shape]]:
    probe = file.graph.copy()
    graph = probe.proto.graph
    del graph.output[:]
    graph.output.extend(
        helper.make_tensor_value_info(f"{n}/shape", TensorProto.INT64, None) for n in names
    )
    probe.set_nodes([*graph.node, *(helper.make_node("Shape", [n], [f"{n}/shape"]) for n in names)])
    session = Session(with_explicit_rounding(probe))
    runs = (session.run(file.feed(samples.resized(example, shapes))) for shapes in inputs)
    return [{name: tuple(x.tolist()) for name, x in zip(names, run, strict=True)} for run in runs]


def _inferred(file: OnnxFile, shapes: dict[str, Shape], guess: bool) -> dict[str, Shape]:
    model = file.graph.copy()
    for value, shape in zip(model.proto.graph.input, shapes.values(), strict=True):
        set_shape(value, shape)
    values = _values(model, guess)
    dims = {
        v.name: declared_shape(v) for v in values.values() if v.type.tensor_type.HasField("shape")
    }
    return {
        name: tuple(size if isinstance(size, int) else 1 for size in shape)
        for name, shape in dims.items()
        if guess or all(isinstance(size, int) for size in shape)
    }


def _values(model: OnnxGraph, guess: bool) -> dict[str, onnx.ValueInfoProto]:
    """With `guess`, an op that ONNX does not know is taken to keep its first input's type."""
    proto = model.proto
    while True:
        with contextlib.suppress(onnx.shape_inference.InferenceError):
            proto = onnx.shape_inference.infer_shapes(proto, data_prop=True)
        graph = proto.graph
        known = {
            v.name: v
            for v in (*graph.output, *graph.value_info, *graph.input)
            if v.type.tensor_type.HasField("shape")
        }
        gaps = [
            (name, n.input[0])
            for n in graph.node
            if n.input and n.input[0] in known
            for name in n.output
            if name and name not in known
        ]
        if not (guess and gaps):
            return known
        for name, like in gaps:
            graph.value_info.add(name=name, type=known[like].type)


def element_types(file: OnnxFile) -> dict[str, int]:
    guessed = _values(file.graph.copy(), guess=True)
    types = {name: value.type.tensor_type.elem_type for name, value in guessed.items()}
    return types | {name: kind for name, kind in file.graph.element_types().items() if kind}


def set_shape(value: onnx.ValueInfoProto, shape: Sequence[int | str]) -> None:
    value.CopyFrom(
        helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, shape)
    )


def known_shapes(file: OnnxFile, space: ShapeSpace) -> dict[str, Shape]:
    """At the first profile's opt, as far as inference and guesses reach: for counting FLOPs."""
    shapes = _inferred(file, space.shapes_at(corner(space.profiles[0], "opt")), guess=True)
    return shapes | {t.name: tuple(t.dims) for t in file.graph.proto.graph.initializer}
