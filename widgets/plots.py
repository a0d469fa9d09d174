"""Matplotlib figures. None is registered with pyplot, so each is freed with its last reference."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullFormatter, PercentFormatter

from nbtrt.benchmarking.timings import Sweep, Timings, percentile
from nbtrt.core.errors import OptionError, did_you_mean
from nbtrt.core.report import Report
from nbtrt.core.report_rows import LayerError
from nbtrt.ir.quantised import FORMATS

# Okabe and Ito's colours, which stay distinct to colour-blind readers; markers differ too.
_COLOURS = ("#009E73", "#0072B2", "#CC79A7", "#56B4E9", "#E69F00")
_GREYS = ("#6b6b6b", "#a08a5a", "#9a9a9a")
_TORCH, _MARKERS = "#D55E00", "osD^vP"
_BARS = 15
_LARGEST_ERROR = 10.0  # an infinite one has no bar
Draw = Callable[[Any], None]


class Plot(Figure):
    """Shows itself in a notebook without `%matplotlib inline`."""

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png", dpi=130)
        return file.getvalue()


def _plain(text: str) -> str:
    return text.replace("$", r"\$")  # or matplotlib reads it as mathematics


def _tail(text: str, length: int) -> str:
    return _plain(text if len(text) <= length else "…" + text[1 - length :])


def _style(axes: Any, title: str, x: str, y: str = "") -> None:
    axes.set_title(_plain(title), loc="left", fontsize=10, fontweight="bold")
    axes.set_xlabel(_plain(x), fontsize=9)
    axes.set_ylabel(y, fontsize=9)
    axes.tick_params(which="both", labelsize=8.5, length=2)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color("#999")
    axes.grid(axis="y" if y else "x", alpha=0.25)
    axes.set_axisbelow(True)


def _looks(timings: Timings) -> dict[str, dict[str, str]]:
    looks = {}
    for index, series in enumerate(timings.series):
        palette = _COLOURS if series.is_converted else _GREYS
        alike = sum(other.is_converted == series.is_converted for other in timings.series[:index])
        looks[series.name] = {
            "color": palette[alike % len(palette)],
            "marker": _MARKERS[index % len(_MARKERS)],
        }
    return looks


def _distribution(timings: Timings, axes: Any) -> None:
    jitter = np.random.default_rng(0)
    for row, (name, look) in enumerate(_looks(timings).items()):
        ms = timings.main.ms[name]
        axes.scatter(
            ms, row + jitter.uniform(-0.14, 0.14, len(ms)), s=12, alpha=0.45, linewidths=0, **look
        )
        marks = [percentile(ms, p) for p in (50, 90, 99)]
        axes.vlines(
            marks, row - 0.22, row + 0.22, colors="#222", linestyles=["-", "--", ":"], linewidth=1.2
        )
        label = "   ".join(f"p{p} {mark:.3g}" for p, mark in zip((50, 90, 99), marks, strict=True))
        axes.text(0.01, row - 0.27, label, transform=axes.get_yaxis_transform(), fontsize=8.5)
    axes.set_yticks(range(len(timings.series)), [_plain(series.name) for series in timings.series])
    axes.set_ylim(len(timings.series) - 0.6, -0.6)
    axes.set_xlim(0, 1.15 * max(percentile(ms, 99) for ms in timings.main.ms.values()))
    _style(axes, f"Latency {timings.subject}"[:60], "milliseconds")


def _sweep(timings: Timings, sweep: Sweep, throughput: bool, axes: Any) -> None:
    for name, look in _looks(timings).items():
        points = {size: m for size, m in sweep.points.items() if name in m.ms}
        quartiles = [np.percentile(m.ms[name], [25, 50, 75]) for m in points.values()]
        if throughput:
            quartiles = [1e3 * m.batch / q for m, q in zip(points.values(), quartiles, strict=True)]
        low, middle, high = np.reshape(quartiles, (-1, 3)).T
        axes.plot(list(points), middle, markersize=4, **look)
        axes.fill_between(list(points), low, high, color=look["color"], alpha=0.15, linewidth=0)
    marks = {
        size: word
        for word in ("min", "max", "opt")
        for span in sweep.ranges
        for size in [getattr(span, word)]
    }
    for size, word in marks.items():
        axes.axvline(size, color="#888", linestyle="--" if word == "opt" else ":", linewidth=1)
        axes.annotate(
            word,
            (size, 0.02),
            xycoords=axes.get_xaxis_transform(),
            xytext=(2, 0),
            textcoords="offset points",
            fontsize=8,
            color="#555",
        )
    if min(marks) > 0 and max(marks) > 16 * min(marks):
        axes.set_xscale("log")
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xticks(list(sweep.points), map(str, sweep.points))
    axes.set_ylim(bottom=0)
    what, unit = (
        ("Throughput", "samples (axis 0) per second") if throughput else ("Latency", "milliseconds")
    )
    _style(axes, f"{what} along {sweep.axis}", "size", unit)


def _bars(title: str, times: dict[str, dict[str, float]], axes: Any) -> None:
    rows = [
        (f"{name}: {label}" if len(times) > 1 else label, ms)
        for name, parts in times.items()
        for label, ms in parts.items()
    ]
    slowest = {label for label, _ in sorted(rows, key=lambda row: -row[1])[:_BARS]}
    if len(rows) > _BARS:
        rest = sum(ms for label, ms in rows if label not in slowest)
        rows = [*(row for row in rows if row[0] in slowest), ("all others", rest)]
    for index, (label, ms) in enumerate(rows):
        look = {"color": _TORCH, "hatch": "///"} if "torch" in label else {"color": _COLOURS[0]}
        axes.bar_label(
            axes.barh(index, ms, 0.6, edgecolor="white", **look),
            fmt="%.3g",
            fontsize=8.5,
            padding=3,
        )
    axes.set_yticks(range(len(rows)), [_tail(label, 36) for label, _ in rows])
    axes.set_ylim(max(len(rows), 3) - 0.4, -0.6)
    axes.margins(x=0.15)
    _style(axes, title, "milliseconds")


def timings_figure(timings: Timings, kind: str = "all") -> Plot:
    def swept(throughput: bool) -> list[Draw]:
        return [functools.partial(_sweep, timings, sweep, throughput) for sweep in timings.sweeps]

    panels: dict[str, list[Draw]] = {
        "distribution": [functools.partial(_distribution, timings)],
        "segments": [functools.partial(_bars, "Time by segment", timings.segments)],
        "latency": swept(False),
        "throughput": swept(True),
        "layers": [functools.partial(_bars, "TensorRT's layer times by module", timings.layers)]
        * bool(timings.layers),
    }
    pairs = [
        draw for pair in zip(panels["latency"], panels["throughput"], strict=True) for draw in pair
    ]
    panels["all"] = [*panels["distribution"], *panels["segments"], *pairs, *panels["layers"]]
    if kind not in panels:
        raise OptionError(
            f"There is no plot {kind!r}.{did_you_mean(str(kind), panels)} Plots: "
            f"{', '.join(panels)}."
        )
    if not panels[kind]:
        raise OptionError(
            "Layer times need a GPU."
            if kind == "layers"
            else "No ranged axis was swept. Convert with shapes=."
        )
    columns = min(len(panels[kind]), 2)
    rows = -(len(panels[kind]) // -columns)
    figure = Plot(
        figsize=(2 + 4.25 * columns, 0.8 + 2.45 * rows), layout="constrained", facecolor="white"
    )
    for index, draw in enumerate(panels[kind], 1):
        draw(figure.add_subplot(rows, columns, index))
    figure.suptitle(_plain(timings.title), fontsize=11, x=0.005, ha="left")
    handles = [Line2D([], [], **look) for look in _looks(timings).values()]  # type: ignore[arg-type]
    labels = [_plain(series.label) for series in timings.series]
    figure.legend(
        handles, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize=9
    )
    return figure


def error_figure(errors: Sequence[LayerError], executor: str) -> Plot:
    figure = Plot(figsize=(10.5, 3), layout="constrained", facecolor="white")
    axes = figure.add_subplot()
    relative = [max(error.relative, 1e-9) for error in errors]
    axes.semilogy(relative, color=_COLOURS[1], marker=".", markersize=4)
    first = next((index for index, error in enumerate(errors) if error.diverges), None)
    if first is not None:
        label = _plain(f"first to diverge: {errors[first].module or '(top)'}")
        axes.scatter(
            [first], [relative[first]], color=_TORCH, marker="X", s=80, zorder=3, label=label
        )
        axes.legend(frameon=False, fontsize=9)
    ticks = range(0, len(errors), len(errors) // 12 + 1)
    axes.set_xticks(
        ticks, [_tail(errors[i].module or "(top)", 26) for i in ticks], rotation=25, ha="right"
    )
    _style(axes, f"Error along the model, in {executor}", "", "relative error")
    return figure


def ranking_figure(report: Report) -> Plot:
    """The layers that cause most error when quantised, and which of them were spared."""
    layers, limit = report.ranking[:_BARS], report.accuracy.norm_limit
    figure = Plot(figsize=(10.5, 1.1 + 0.2 * len(layers)), layout="constrained", facecolor="white")
    axes = figure.add_subplot()
    for precision in dict.fromkeys(layer.precision or "torch" for layer in layers):
        rows = [i for i, layer in enumerate(layers) if (layer.precision or "torch") == precision]
        look: dict[str, Any] = (
            {"color": _COLOURS[1]}
            if precision in FORMATS
            else {"color": _COLOURS[4], "hatch": "//"}
        )
        errors = [min(layers[i].error, _LARGEST_ERROR) for i in rows]
        bars = axes.barh(
            rows, errors, 0.72, label=f"runs in {precision}", edgecolor="white", **look
        )
        axes.bar_label(bars, [f"{layers[i].error:.2%}" for i in rows], padding=3, fontsize=8)
    if limit and layers[0].error > limit / 4:
        axes.axvline(
            limit, color=_GREYS[0], ls="--", lw=1, zorder=0, label="limit for all together"
        )
    axes.set_yticks(range(len(layers)), [_tail(x.module or x.source or x.op, 44) for x in layers])
    axes.set_ylim(len(layers) - 0.5, -0.5)
    axes.margins(x=0.08)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=True, edgecolor="none", fontsize=9, loc="lower right")
    some = f": the worst {len(layers)} of {len(report.ranking)}" * (len(report.ranking) > _BARS)
    title = f"Error when one layer alone is quantised{some}"
    _style(axes, title, "share of the output's norm, simulated on the CPU")
    return figure
