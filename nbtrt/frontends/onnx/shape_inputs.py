"""Reads the user's ranges for inputs whose values are a shape, such as the size to resize to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from nbtrt.core.calls import Call
from nbtrt.core.errors import OptionError, did_you_mean
from nbtrt.frontends.onnx.file import OnnxFile, declared_dtype, declared_shape
from nbtrt.ir.engine_spec import Corners
from nbtrt.shapes.ranges import corner
from nbtrt.shapes.space import ShapeSpace
from nbtrt.shapes.spec import parse_spec


def ranges_of(file: OnnxFile, given: Sequence[str]) -> dict[str, Corners]:
    """Parse each NAME=SPEC into min, opt and max values, by the input's name in the file."""
    inputs = file.arguments | {value.name: value for value in file.arguments.values()}
    found: dict[str, Any] = {}
    for name, _, text in (each.rpartition("=") for each in given):
        if name not in inputs:
            raise OptionError(
                f"input_values names {name}, but {file.name} has no such input."
                + did_you_mean(name, inputs)
            )
        spec, dims = parse_spec(text, name), declared_shape(inputs[name])
        is_whole = declared_dtype(inputs[name]) in (torch.int32, torch.int64)
        if not is_whole or (dims or [1]) != [len(spec)] or any(a.min is None for a in spec):
            raise OptionError(
                f"input_values takes one range for each element of a vector of integers, as in "
                f"{name}=8:32:64,8:32:64. In {file.name}, {name} has the shape {dims}."
            )
        ends = ((axis.min, axis.max if axis.opt is None else axis.opt, axis.max) for axis in spec)
        found[inputs[name].name] = tuple(zip(*ends, strict=True))
    return found


def total_lengths(file: OnnxFile, example: Call, space: ShapeSpace) -> dict[str, Corners]:
    """Return ranges for the inputs that tell a GroupQueryAttention how long its cache grows."""
    names = {name for node in file.cache_readers for name in node.input[6:7]}
    shapes = (x for p in space.profiles for x in space.shapes_at(corner(p, "max")).values())
    most = 2 * max((size for shape in shapes for size in shape), default=1)  # past and new tokens
    pairs = zip(file.arguments.values(), example.tensors.values(), strict=True)
    return {v.name: ((1,), (min(int(x), most),), (most,)) for v, x in pairs if v.name in names}


def at_corner(file: OnnxFile, call: Call, ranges: Mapping[str, Corners], which: int) -> Call:
    """Return the call with the inputs in `ranges` set to their min (0), opt (1) or max (2)."""
    pairs = zip(file.arguments.values(), call.tensors.values(), strict=True)
    return call.with_tensors(
        x.new_tensor(ranges[value.name][which]).reshape(x.shape) if value.name in ranges else x
        for value, x in pairs
    )
