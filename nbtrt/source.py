"""A private copy of the model and its example call, from which it is converted and reconverted."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from nbtrt.calls import Call, describe, same_value
from nbtrt.capture.export import capture
from nbtrt.capture.snapshot import copy_to
from nbtrt.errors import OptionError, ShapeError
from nbtrt.graph import Graph
from nbtrt.limits import MAX_CALIBRATION_BATCHES, MAX_RANK
from nbtrt.onnx_graph import LOW
from nbtrt.precision import half
from nbtrt.selection import Selection
from nbtrt.settings import Settings
from nbtrt.shapes import samples
from nbtrt.shapes.misfit import explain_misfit
from nbtrt.shapes.ranges import Point
from nbtrt.shapes.recording import Recording
from nbtrt.shapes.space import ShapeSpace
from nbtrt.shapes.spec import Spec, parse_profiles
from nbtrt.structure import Layout
from nbtrt.verify.side_effects import SideEffects

_CAPTURES_KEPT = 2


@dataclass(eq=False)
class Source:
    module: nn.Module
    calls: list[Call]  # the example first
    calibration: list[Call] = field(default_factory=list)
    name: str = ""
    notices: list[str] = field(default_factory=list)
    port_names: tuple[Sequence[str], Sequence[str]] = ((), ())  # for the ONNX inputs and outputs
    seen: Recording | None = None  # real calls, for the shape editor
    effects: SideEffects | None = None  # of the example, once it has been run
    home: Any = None  # the model's device
    is_parked: bool = False
    _captures: dict[Any, tuple[tuple[Graph, Layout], Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        held = (*self.module.parameters(), *self.module.buffers(), *self.example.tensors.values())
        self.home = self.home or next((x.device for x in held if not x.is_cpu), torch.device("cpu"))
        self.name = self.name or type(self.module).__name__

    @property
    def example(self) -> Call:
        return self.calls[0]

    @functools.cached_property
    def dtypes(self) -> set[torch.dtype]:
        """Of the weights, or for a model without any, of the inputs."""
        weights = [x for x in self.module.parameters() if x.dim() > 1]
        return {x.dtype for x in weights or self.example.tensors.values()}

    def other_dtype(self, settings: Settings) -> torch.dtype | None:
        """The dtype in which the model shows how much rounding the conversion may add."""
        if not self.dtypes.isdisjoint(LOW):
            return torch.float32
        return half.DTYPES.get(settings.precision, torch.float64)

    def profiles_from(self, shapes: Any) -> list[dict[str, Spec]]:
        return parse_profiles(shapes)

    def at_home(self) -> Source:
        """Undoes `parked`."""
        if not self.is_parked:
            return self
        return replace(self, module=copy_to(self.module, self.home), is_parked=False)

    def parked(self) -> Source:
        """With the weights on the CPU, so that the GPU holds only the engines."""
        if self.home.type == "cpu":
            return self
        module = copy_to(self.module, torch.device("cpu"))
        return replace(self, module=module, effects=None, is_parked=True)

    def captured(self, call: Call, space: ShapeSpace, kept: Selection) -> tuple[Graph, Layout]:
        """Traced once for each choice of dynamic axes, whatever their ranges."""
        key = (tuple(space.axes.items()), kept)
        if key not in self._captures:
            for old in list(self._captures)[: 1 - _CAPTURES_KEPT]:
                del self._captures[old]
            self._captures[key] = capture(self.module, call, space, kept), call.shapes
        return self._captures[key][0]

    def forget_trace_of_other_sizes(self, call: Call, space: ShapeSpace, kept: Selection) -> bool:
        key = (tuple(space.axes.items()), kept)
        return self._captures[key][1] != call.shapes and bool(self._captures.pop(key))

    def example_in(self, space: ShapeSpace, may_resize: bool) -> tuple[Call, Point]:
        """The example, or if it lies outside every profile, one derived from it at opt."""
        point = space.point_of(self.example.shapes)
        if point is not None:
            return self.example, point
        if not may_resize:
            raise ShapeError(
                "The example does not fit the shapes. "
                f"{explain_misfit(space, self.example.shapes)[0]} Correct one of them, or pass "
                "resize_example=True (--resize-example) to derive an example from this one."
            )
        point = {name: span.opt for name, span in space.profiles[0].items()}
        return samples.resized(self.example, space.shapes_at(point)), point


def private_call(call: Call) -> Call:
    """A copy of the user's call, checked for tensors that no engine can take."""
    for name, tensor in call.tensors.items():
        if tensor.dim() > MAX_RANK:
            raise ShapeError(
                f"{name} has {tensor.dim()} axes; TensorRT allows {MAX_RANK}. Merge axes before "
                "the call."
            )
        if tensor.is_meta or tensor.layout is not torch.strided or tensor.is_nested:
            raise OptionError(f"{name} must be a dense tensor with data, on the CPU or a GPU.")
    return call.copy()


def same_form(example: Call, other: Call) -> Call:
    """A further example, with its arguments in the order of the first."""
    first, second = (
        {name: x.dtype if isinstance(x, torch.Tensor) else x for name, x in call.leaves.items()}
        for call in (example, other)
    )
    for name in first | second:
        if name not in first or name not in second or not same_value(first[name], second[name]):
            raise OptionError(
                f"The example calls differ in {name}, and only the shapes of tensors may. "
                "Convert once for each kind of call."
            )
    return example.with_tensors(other.leaves[name] for name in example.tensors)


def calibration_calls(example: Call, items: Any) -> list[Call]:
    """Batches of a DataLoader or any iterable, as calls on the CPU."""
    if isinstance(items, torch.Tensor):
        items = [items]
    if not isinstance(items, Iterable) or isinstance(items, str | bytes):
        raise OptionError(
            f"calibration must be a DataLoader or another iterable of inputs such as "
            f"{describe(example.tensors)}; got {type(items).__name__}."
        )
    batches = itertools.islice(items, MAX_CALIBRATION_BATCHES)
    calls = [example.like(item).copy(torch.device("cpu")) for item in batches]
    if not calls:
        raise OptionError("calibration is empty. If it is a generator, it may be used up already.")
    return calls
