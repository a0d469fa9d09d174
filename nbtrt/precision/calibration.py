"""Real inputs for each engine, from which low precision is judged or calibrated."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from nbtrt.backend.preview import to_numpy
from nbtrt.capture.running import reference_mode
from nbtrt.core.calls import Call
from nbtrt.core.errors import OptionError
from nbtrt.ir.graph import Graph, Value
from nbtrt.ir.interpreter import resolve, run_op
from nbtrt.shapes import samples
from nbtrt.shapes.mismatch import explain_mismatch
from nbtrt.shapes.ranges import Point
from nbtrt.shapes.space import ShapeSpace
from nbtrt.translate.assembly import Segment


def fitted(calls: Sequence[Call], space: ShapeSpace) -> list[tuple[Call, Point]]:
    """The batches at sizes that the profiles allow: a DataLoader's are rarely the engine's."""
    found = []
    for call in calls:
        for piece in _pieces(call, space):
            point = space.point_of(piece.shapes)
            if point is None:
                raise OptionError(
                    f"A calibration batch does not fit. {explain_mismatch(space, piece.shapes)[0]} "
                    "Only axis 0 may differ: resize the data, or widen --shape."
                )
            found.append((piece, point))
    return found


def _pieces(call: Call, space: ShapeSpace) -> Iterator[Call]:
    batched = {name: x for name, x in call.tensors.items() if x.dim()}
    if space.point_of(call.shapes) is not None or not batched:
        yield call
        return
    first, axis = next((len(x), space.axes[name][0]) for name, x in batched.items())
    size = space.profiles[0][axis].nearest(first) if isinstance(axis, str) else axis
    size = size if isinstance(size, int) else first
    for start in range(0, first, max(size, 1)):
        rows = {n: x[start : start + size] for n, x in batched.items() if len(x) == first}
        piece = call.with_tensors((call.tensors | rows).values())
        yield samples.resized(
            piece, piece.shapes | {n: (size, *x.shape[1:]) for n, x in rows.items()}
        )


def segment_inputs(
    graph: Graph, segment: Segment, batches: Sequence[tuple[Call, Point]], device: torch.device
) -> Iterator[dict[str, np.ndarray]]:
    wanted = {feed.name for feed in segment.feeds if isinstance(feed, Value)}
    before = graph.upstream(op for op in graph.ops if op.binds or wanted.intersection(op.results))
    read = wanted.union(*(op.inputs for op in before))
    constants = {name: x.to(device) for name, x in graph.constants.items() if name in read}
    for call, point in batches:
        values = {n: x.to(device) for n, x in (constants | call.tensors).items()}
        sizes = dict(point)
        with reference_mode():
            for op in before:
                run_op(op, values, sizes, device)
        feed = {}
        for source, port in zip(segment.feeds, segment.spec.inputs, strict=True):
            tensor = torch.as_tensor(resolve(source, values, sizes, device))
            tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
            feed[port.name] = to_numpy(tensor.to(port.dtype))
        yield feed
