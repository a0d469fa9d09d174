"""The result of a benchmark, as plain data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbtrt.core.errors import OptionError, did_you_mean
from nbtrt.core.formatting import format_shapes, text_table
from nbtrt.core.performance.kernels import Kernel
from nbtrt.shapes.ranges import Range

PREVIEW_NOTE = "These are CPU times of ONNX Runtime. They say nothing about TensorRT's speed."
_RESAMPLES, _RUNS_BEYOND = 1000, 2


def percentile(values: Sequence[float], p: float) -> float:
    """Return the `p`th percentile as trtexec takes it: one of the values, not interpolated."""
    return sorted(values)[
        max(len(values) - 1 - math.floor(round((1 - p / 100) * len(values), 9)), 0)
    ]


@dataclass(frozen=True)
class Series:
    """One of the things that a benchmark times."""

    name: str
    executor: str
    precision: str
    is_converted: bool = False
    peer: str = ""  # the series that is torch at this one's precision, if that is not the first

    @property
    def label(self) -> str:
        """The series' name, executor and precision, for a legend."""
        return f"{self.name}: {self.executor}, {self.precision}"


@dataclass(frozen=True)
class Measurement:
    """The times of every series at one shape.

    Run i of each series belongs to the same interleaved round.
    """

    shapes: dict[str, tuple[int, ...]]
    ms: dict[str, tuple[float, ...]]
    batch: int = 1  # the size of the first input's axis 0

    def median(self, name: str) -> float:
        """Return one series' median time in milliseconds."""
        return float(np.median(self.ms[name]))


@dataclass(frozen=True)
class Sweep:
    """The measurements along one ranged axis, from end to end, with the other axes held."""

    axis: str
    ranges: tuple[Range, ...]
    points: dict[int, Measurement]


@dataclass(frozen=True)
class Speedup:
    """The baseline's median over the series', with a 95 % bootstrap interval."""

    ratio: float
    low: float
    high: float

    def in_words(self) -> str:
        """Say whether it is faster, slower or not clearly different, and give the interval."""
        if self.low <= 1 <= self.high:
            return (
                f"no clear difference ({self.ratio:.2f}×, 95% interval {self.low:.2f} to "
                f"{self.high:.2f})"
            )
        if self.ratio > 1:
            return f"{self.ratio:.2f}× faster (95% interval {self.low:.2f} to {self.high:.2f})"
        return (
            f"{1 / self.ratio:.2f}× SLOWER (95% interval {1 / self.high:.2f} to {1 / self.low:.2f})"
        )


@dataclass(frozen=True, repr=False)
class Timings:
    """The result of `benchmark`.

    Attributes:
        segments: For each series, milliseconds by segment.
        kernels: For each series on a GPU, milliseconds by kernel.
    """

    series: tuple[Series, ...]
    main: Measurement
    sweeps: tuple[Sweep, ...] = ()
    segments: dict[str, dict[str, float]] = field(default_factory=dict)
    kernels: dict[str, dict[Kernel, float]] = field(default_factory=dict)
    hardware: str = ""
    notes: tuple[str, ...] = ()

    @property
    def layers(self) -> dict[str, dict[str, float]]:
        """For each series on a GPU, milliseconds by module. A kernel's modules share its time."""
        sums: dict[str, dict[str, float]] = {name: {} for name in self.kernels}
        for name, times in self.kernels.items():
            for kernel, ms in times.items():
                for module in (modules := [m or "(top)" for m in kernel.modules or [""]]):
                    sums[name][module] = sums[name].get(module, 0.0) + ms / len(modules)
        return sums

    @property
    def title(self) -> str:
        """A heading that names the executors and the hardware."""
        executors = dict.fromkeys(s.executor for s in self.series if s.is_converted)
        return f"{' and '.join(executors)} on {self.hardware}"

    @property
    def subject(self) -> str:
        """The words that say what was timed: "at" some shapes, or "of the whole run"."""
        return f"at {format_shapes(self.main.shapes)}" if self.main.shapes else "of the whole run"

    @property
    def samples(self) -> list[dict[str, Any]]:
        """One record for each timed call, ready for `pandas.DataFrame`."""
        places = [(None, None, self.main)]
        places += [(s.axis, size, m) for s in self.sweeps for size, m in s.points.items()]  # type: ignore[misc]
        return [
            {
                "series": s.name,
                "executor": s.executor,
                "precision": s.precision,
                "axis": axis,
                "size": size,
                "shapes": m.shapes,
                "ms": ms,
            }
            for axis, size, m in places
            for s in self.series
            for ms in m.ms.get(s.name, ())
        ]

    def speedup(self, name: str | None = None, baseline: str | None = None) -> Speedup:
        """Return the speed-up of one series over another: `.ratio`, between `.low` and `.high`.

        By default it is that of the first converted module over eager torch.
        """
        name = name or next(s.name for s in self.series if s.is_converted)
        baseline = baseline or self.series[0].name
        for wanted in (name, baseline):
            if wanted not in self.main.ms:
                raise OptionError(
                    f"There is no series {wanted}.{did_you_mean(wanted, self.main.ms)}"
                )
        ours, theirs = np.array(self.main.ms[name]), np.array(self.main.ms[baseline])
        rounds = np.random.default_rng(0).integers(len(ours), size=(_RESAMPLES, len(ours)))
        ratios = np.median(theirs[rounds], axis=1) / np.median(ours[rounds], axis=1)
        low, high = np.quantile(ratios, [0.025, 0.975])
        return Speedup(float(np.median(theirs) / np.median(ours)), float(low), float(high))

    def verdicts(self) -> list[str]:
        """Return sentences that compare each series with the first, and with its `peer`."""
        peers = {s.peer for s in self.series}
        return [
            f"{s.name} ({s.executor}, {s.precision}) against {base.name} ({base.precision}): "
            f"{self.speedup(s.name, base.name).in_words()}"
            for s in self.series[1:]
            for base in self.series
            if s.name not in peers and (base is self.series[0] or base.name == s.peer)
        ]

    @property
    def percentiles(self) -> list[int]:
        """The percentiles that there are enough runs for.

        Of 17, "p99" would be just the slowest.
        """
        runs = min(map(len, self.main.ms.values()))
        return [p for p in (50, 90, 99) if p == 50 or runs * (100 - p) >= 100 * _RUNS_BEYOND]

    def rows(self) -> list[tuple[str, ...]]:
        """Return the table of percentiles as text: a header, and then a row for each series."""
        header = ("series", "runs in", "precision", *(f"p{p} ms" for p in self.percentiles), "runs")
        return [header] + [
            (
                s.name,
                s.executor,
                s.precision,
                *(f"{percentile(ms, p):.3f}" for p in self.percentiles),
                str(len(ms)),
            )
            for s in self.series
            for ms in [self.main.ms[s.name]]
        ]

    def __repr__(self) -> str:
        header, *rows = self.rows()
        lines = [f"{self.title}, {self.subject}", text_table(header, rows), *self.verdicts()]
        if not self.main.shapes and self.segments:
            parts = next(iter(self.segments.values()))
            times = [(p, *(f"{ms[p]:.3f}" for ms in self.segments.values())) for p in parts]
            lines.append(text_table(("part", *(f"{name} ms" for name in self.segments)), times))
        return "\n".join([*lines, *self.notes])

    def plot(self, kind: str = "all") -> Any:
        """Return a matplotlib figure.

        `kind` is `"all"`, `"distribution"`, `"latency"`, `"throughput"`, `"segments"` or
        `"layers"`.
        """
        from nbtrt.widgets.plots import timings_figure

        return timings_figure(self, kind)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        from nbtrt.widgets.latency import timings_html

        return {"text/plain": repr(self), "text/html": timings_html(self)}
