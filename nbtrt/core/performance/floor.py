"""Estimates the time that an engine's arithmetic and memory traffic alone would take."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from nbtrt.core.errors import OptionError
from nbtrt.core.formatting import axis_name, byte_size, duration, text_table
from nbtrt.core.performance.gpus import Gpu
from nbtrt.core.performance.kernels import HEAVY_KINDS, Axis, EngineProfile, Kernel

if TYPE_CHECKING:
    from nbtrt.core.report import Report

LABEL = "an estimate of the floor, not a measurement"
_POINTS = 9
Choice = tuple[int, int]  # a variant, and one of its profiles


class Floor(NamedTuple):
    """What the engines cost at some sizes, beside the same ops in eager torch."""

    seconds: float
    launches: float
    bytes: float
    torch_launches: float
    torch_bytes: float


def peak_rate(kernel: Kernel, gpu: Gpu, tf32: bool) -> float:
    """Return the most FLOPs a second that the GPU could give this kernel."""
    if kernel.kind not in HEAVY_KINDS:
        return gpu.rate("fp32") * (2 if kernel.precision in ("fp16", "bf16") else 1)
    return gpu.rate("tf32" if tf32 and kernel.precision == "fp32" else kernel.precision)


def kernel_floor(kernel: Kernel, gpu: Gpu, tf32: bool) -> float:
    """Return the seconds of a kernel's arithmetic or of its traffic at opt, whichever is more."""
    return _seconds(kernel.flops, kernel.bytes, peak_rate(kernel, gpu, tf32), gpu)


def _seconds(flops: float, moved: float, rate: float, gpu: Gpu) -> float:
    return max(flops / rate, moved / (gpu.bandwidth * 1e9))


def kernels_run(report: Report, choice: Choice | None = None) -> list[tuple[Kernel, float]]:
    """Return the kernels of a call at opt or of a pipeline's run, each with how often it runs.

    With a `choice`, they are those of one call of that variant in that profile.
    """
    rows = report.engine_profiles
    calls = {(row.engine, row.profile): row.calls for row in rows}
    if choice is not None:
        last = {r.engine: min(r.profile, choice[1]) for r in rows if r.variant == choice[0]}
        calls = dict.fromkeys(last.items(), 1.0)
    return [(k, n) for k in report.kernels if (n := calls.get((k.engine, k.profile)))]


def checked_sizes(report: Report, sizes: Mapping[str, int] | None) -> Mapping[str, int] | None:
    """Return the user's sizes, or raise OptionError if the report has no floor there."""
    if not report.engine_count:
        raise OptionError(f"{report.model} has no engine, and so no floor. Its report says why.")
    if not report.kernels:
        raise OptionError(
            f"{report.model} has no floor, as its report lists no kernels. If it was saved by an "
            "earlier release, convert it again."
        )
    if not isinstance(sizes, Mapping | None):
        raise OptionError(f'sizes maps axes to sizes, as in {{"batch": 8}}; got {sizes!r:.60}.')
    axes = {axis.name: axis for axis in ranged_axes(report)}
    for name, size in (sizes or {}).items():
        if name not in axes:
            known = f"These vary: {', '.join(axes)}." if axes else "Its shapes are fixed."
            raise OptionError(f"{report.model} has no axis {name!r}. {known}")
        if size not in _spans_of(report, name):
            raise OptionError(f"{name} is {_spans_of(report, name)}; got {size!r}.")
    return sizes or None


class _Spans(tuple[range, ...]):
    """The sizes that some profile takes."""

    def __contains__(self, size: object) -> bool:
        return any(size in span for span in self)

    def __str__(self) -> str:
        return " or ".join(f"from {span[0]} to {span[-1]}" for span in self)


def _spans_of(report: Report, name: str) -> _Spans:
    axes = (axis for row in report.engine_profiles for axis in row.axes if axis.name == name)
    return _Spans(dict.fromkeys(range(axis.min, axis.max + 1) for axis in axes))


def floor_at(report: Report, gpu: Gpu, point: Mapping[str, int] | None = None) -> Floor:
    """Return the floor at the first profile's opt, or with the sizes in `point` instead."""
    runs = {(row.engine, row.profile): (row, calls, at) for row, calls, at in _runs(report, point)}
    seconds = launches = moved = 0.0
    for kernel in (k for k in report.kernels if (k.engine, k.profile) in runs):
        row, calls, at = runs[kernel.engine, kernel.profile]
        work, traffic = kernel.work.at(row.axes, at), kernel.traffic.at(row.axes, at)
        seconds += calls * _seconds(work, traffic, peak_rate(kernel, gpu, report.tf32), gpu)
        launches, moved = launches + calls, moved + calls * traffic
    return Floor(
        seconds,
        launches,
        moved,
        sum(calls * row.torch_launches for row, calls, _ in runs.values()),
        sum(calls * row.torch_traffic.at(row.axes, at) for row, calls, at in runs.values()),
    )


def _runs(
    report: Report, point: Mapping[str, int] | None
) -> Iterator[tuple[EngineProfile, float, Mapping[str, int]]]:
    """Yield each engine that runs, in its profile, with how often and at what sizes."""
    rows = report.engine_profiles
    usual = [row for row in rows if row.calls]
    if report.parts or not (point and rows):  # each call of a part stays in its own profile
        for row in usual:
            given = (axis for axis in row.axes if point and axis.name in point)
            yield (
                row,
                row.calls,
                {a.name: min(max((point or {})[a.name], a.min), a.max) for a in given},
            )
        return
    asked, at = point, {a.name: a.opt for row in usual for a in row.axes} | dict(point)

    def distance(row: EngineProfile) -> tuple[float, ...]:
        outside = [
            axis.name
            for axis in row.axes
            if not axis.min <= at.get(axis.name, axis.opt) <= axis.max
        ]
        ratios = ((at.get(axis.name, axis.opt) + 1) / (axis.opt + 1) for axis in row.axes)
        return sum(n in asked for n in outside), len(outside), sum(abs(math.log(r)) for r in ratios)

    ranked, runs = sorted(rows, key=distance), defaultdict[int, float](float)
    for row in usual:
        runs[row.engine] += row.calls
    for row in {r.engine: r for r in reversed(ranked) if r.variant == ranked[0].variant}.values():
        calls = max(runs[row.engine], 1.0)
        yield row, calls, {a.name: min(max(at.get(a.name, a.opt), a.min), a.max) for a in row.axes}


def ranged_axes(report: Report) -> list[Axis]:
    """Return each axis that varies, from its least size in any profile to its greatest."""
    spans: dict[str, Axis] = {}
    for axis in (axis for row in report.engine_profiles for axis in row.axes):
        first = spans.get(axis.name, axis)
        spans[axis.name] = first._replace(
            min=min(first.min, axis.min), max=max(first.max, axis.max)
        )
    return [axis for axis in spans.values() if axis.min < axis.max]


def _along(report: Report, gpu: Gpu, axis: Axis) -> Iterator[tuple[int, Floor]]:
    """Yield the floor at sizes across an axis, with the others at the first profile's opt."""
    low = max(axis.min, 1)
    sizes = {round(low * (axis.max / low) ** (step / (_POINTS - 1))) for step in range(_POINTS)}
    spans = _spans_of(report, axis.name)
    for size in sorted({*sizes, max(axis.opt, 1)}):
        if size in spans:
            yield size, floor_at(report, gpu, {axis.name: size})


@dataclass(frozen=True, repr=False)
class Floors:
    """The floor at opt and along each axis that varies, which shows itself as charts."""

    gpu: Gpu
    at_opt: Floor
    along: dict[str, list[tuple[int, Floor]]]  # by axis, each size with its floor

    @classmethod
    def of(cls, report: Report, gpu: Gpu) -> Floors:
        """Work them out for a report, or raise OptionError if it lists no kernels."""
        at_opt = floor_at(report, gpu, checked_sizes(report, None))
        return cls(gpu, at_opt, {a.name: [*_along(report, gpu, a)] for a in ranged_axes(report)})

    def __repr__(self) -> str:
        named = (
            (f"{axis_name(axis)} = {size}", floor)
            for axis, points in self.along.items()
            for size, floor in points
        )
        rows = [
            (
                name,
                duration(floor.seconds),
                f"{floor.launches:,.0f}",
                byte_size(floor.bytes),
                *(f"{floor.torch_launches:,.0f}", byte_size(floor.torch_bytes)),
            )
            for name, floor in (("opt", self.at_opt), *named)
        ]
        header = ("at", "floor", "launches", "moved", "in eager torch", "moved")
        count = None if self.at_opt.torch_launches else 4
        table = text_table(header[:count], [row[:count] for row in rows])
        return f"On {self.gpu.name}, {LABEL}:\n{table}"

    def _repr_html_(self) -> str:
        from nbtrt.widgets.floor_html import floors_html

        return floors_html(self)
