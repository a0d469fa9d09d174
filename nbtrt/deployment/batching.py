"""Whether a server may join requests along axis 0, which is wrong if rows affect each other."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from nbtrt.runtime.compiled import CompiledModel
from nbtrt.shapes import samples
from nbtrt.verify.compare import compare
from nbtrt.verify.kept_samples import NoResult, example_for, results_on, tolerance_of

Results = dict[str, torch.Tensor]
_ROWS = 4


def obstacle_to_batching(converted: CompiledModel, outputs: Sequence[str]) -> str:
    """Why not, or nothing. Only the outputs at these paths matter."""
    space = converted.guard.space
    batch, *others = {axes[0] if axes else None for axes in space.axes.values()} or {None}
    if others or not isinstance(batch, str):
        return "the inputs do not share one ranged axis 0"
    inner = (axis for axes in space.axes.values() for axis in axes[1:])
    if batch in inner:
        return "the size of axis 0 is that of another axis too"
    if converted.body.python is not None:
        return "it runs its own Python, which may branch on a whole batch or keep state"
    if converted.body.has_state:
        return "it keeps state from call to call"
    try:
        return _Trial(converted, batch, outputs).obstacle()
    except NoResult as error:
        return f"it could not be tried: {error}"


class _Trial:
    """Runs the converted model on batches that differ in their other rows, order and size."""

    def __init__(self, converted: CompiledModel, batch: str, outputs: Sequence[str]) -> None:
        self._converted, self._outputs = converted, outputs
        space, example = converted.guard.space, example_for(converted)
        point = space.point_of(example.shapes) or {}
        most = max(profile[batch].max for profile in space.profiles)
        sizes = (
            n for n in range(1, most + 1) if space.point_of(space.shapes_at(point | {batch: n}))
        )
        self._sizes = [size for size, _ in zip(sizes, range(_ROWS), strict=False)]
        shapes = space.shapes_at(point | {batch: self._sizes[-1]})
        self._call = samples.resized(example, shapes)

    def _run(self, tensors: Sequence[torch.Tensor]) -> Results:
        results = results_on(self._converted, self._call.derived(tensors))
        return {path: results[path] for path in self._outputs}

    def _other_rows(self) -> Iterator[list[torch.Tensor]]:
        """Some as like real ones as can be, and some far off, to move any maximum or mean."""
        tensors = list(self._call.tensors.values())
        yield list(samples.varied(self._call).tensors.values())
        yield [torch.zeros_like(x) for x in tensors]
        for scale in (37, -37):
            yield [x * scale + 5 if x.is_floating_point() else x // 2 for x in _numbers(tensors)]
        for at, x in enumerate(tensors):  # each by itself, as one may mask out another
            yield [*tensors[:at], torch.ones_like(x), *tensors[at + 1 :]]

    def obstacle(self) -> str:
        rows, tensors = self._sizes[-1], list(self._call.tensors.values())
        if len(self._sizes) < 2:
            return "it takes only one size of axis 0 with the example's other sizes"
        usual, is_tried = self._run(tensors), False
        if odd := [path for path, x in usual.items() if x.shape[:1] != (rows,)]:
            return f"{odd[0]} does not have the inputs' axis 0"
        for others in self._other_rows():
            others = [y.to(x.dtype) for x, y in zip(tensors, others, strict=True)]
            for row in (0, rows - 1):
                mixed = [y.clone() for y in others]
                for x, y in zip(tensors, mixed, strict=True):
                    y[row] = x[row]
                with contextlib.suppress(NoResult):  # those rows may not be valid inputs
                    found = self._run(mixed)
                    is_tried |= not all(map(torch.equal, mixed, tensors))
                    # Equal shapes run the same kernels, so the row must be the same to the bit.
                    if odd := [p for p, x in found.items() if not _same_row(x, usual[p], row)]:
                        return f"a row of {odd[0]} depends on the other rows"
        if not is_tried:
            return "it could not be tried on other values"
        return self._obstacle_in_place(tensors, usual)

    def _obstacle_in_place(self, tensors: list[torch.Tensor], usual: Results) -> str:
        """Other sizes may run other kernels, so here rounding is allowed."""
        tolerance = tolerance_of(self._converted)
        for size in self._sizes:
            order = torch.arange(self._sizes[-1]).flip(0)[:size]
            found = self._run([x[order] for x in tensors])
            for path, x in usual.items():
                if compare(found[path], x[order], tolerance).mismatch:
                    return f"a row of {path} depends on its place in the batch, or on its size"
        return ""


def _numbers(tensors: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    return (x.int() if x.dtype is torch.bool else x for x in tensors)


def _same_row(first: torch.Tensor, second: torch.Tensor, row: int) -> bool:
    return first.shape == second.shape and bool(
        torch.isclose(first[row], second[row], 0, 0, equal_nan=True).all()
    )
