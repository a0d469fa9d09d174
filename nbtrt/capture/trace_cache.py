"""Keeps a module's latest traces, so that other ranges of the same axes need no new one."""

from __future__ import annotations

from collections.abc import Hashable

from torch import nn

from nbtrt.capture.export import capture
from nbtrt.core.calls import Call
from nbtrt.core.structure import TreeSpec
from nbtrt.ir.graph import Graph
from nbtrt.ir.selection import Selection
from nbtrt.shapes.space import Shapes, ShapeSpace

_KEPT = 2


class TraceCache:
    """One trace for each choice of dynamic axes, with the shapes at which it was made."""

    def __init__(self) -> None:
        self._traces: dict[Hashable, tuple[tuple[Graph, TreeSpec], Shapes]] = {}

    def get(
        self, module: nn.Module, call: Call, space: ShapeSpace, kept: Selection
    ) -> tuple[Graph, TreeSpec]:
        key = (tuple(space.axes.items()), kept)
        if key not in self._traces:
            for old in list(self._traces)[: 1 - _KEPT]:
                del self._traces[old]
            self._traces[key] = capture(module, call, space, kept), call.shapes
        return self._traces[key][0]

    def forget_if_of_other_sizes(self, call: Call, space: ShapeSpace, kept: Selection) -> bool:
        key = (tuple(space.axes.items()), kept)
        return self._traces[key][1] != call.shapes and bool(self._traces.pop(key))
