"""What a conversion found, as plain data. It holds no tensor and no engine."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from nbtrt.core import advice
from nbtrt.core.formatting import byte_size, percent, plural, text_table
from nbtrt.core.notices import Notice, kind_of_notice
from nbtrt.core.performance.bottlenecks import Bottlenecks, find_bottlenecks
from nbtrt.core.performance.floor import Floors, checked_sizes, floor_at
from nbtrt.core.performance.gpus import Gpu, gpu_named
from nbtrt.core.performance.kernels import EngineProfile, Kernel, Kernels
from nbtrt.core.report_rows import (
    OUTSIDE,
    STATUSES,
    Accuracy,
    MissRow,
    OpRow,
    PartRow,
    RankedLayer,
    SegmentRow,
    by_op,
)

_SITES_SHOWN = 3


@dataclass(frozen=True, repr=False)
class Report:
    """What a conversion built, op by op and engine by engine, and how accurate it is.

    Ops are counted as you wrote them, less size arithmetic, asserts, `detach` and dropout. Loops,
    branches and custom ops are counted by running them.

    Attributes:
        ops: Rows with `.op .count .status .reason .module .source .code .detail .cure .flops
            .are_flops_known .precision .precision_note`. The status is `native`, `rewritten`,
            `torch` or `onnxruntime`.
        segments: In running order, with `.runs_in .ops .inputs .outputs .plan_bytes
            .activation_bytes`. The last is None where the builder does not say.
        accuracy: Has `.passed .executor .shapes .notes`; `.outputs` with `.max_abs .max_rel .cosine
            .rtol .atol`; and when quantised, `.norm_error .norm_limit`.
        precision: The one in which most FLOPs run, as built.
        ranking: The layers that could be quantised, worst first, with `.module .op .source .error
            .precision`.
        kernels: Each `Kernel` that TensorRT built, in running order.
        parts: Where Python runs around engines, with `.name .calls .time_share .engines .shapes`.
        misses: Calls that ran in torch, with `.part .problem .count`.
        shapes: The profiles, as `convert` takes them.
        targets: The compute capabilities that the plans run on; empty for the default.
        executor: What runs the engines.
        hardware: What that runs on.
        notices: What you should know, each a `str` with a `.kind`.
        log: What the exporter and TensorRT printed.
        metadata: An ONNX file's own, such as its class names.
        builds: How often the builder ran; 0 if the cache had every plan.
        seconds: How long the conversion took.
    """

    model: str
    ops: tuple[OpRow, ...]
    segments: tuple[SegmentRow, ...] = ()
    accuracy: Accuracy = field(default_factory=Accuracy)
    shapes: tuple[dict[str, str], ...] = ()
    precision: str = "fp32"
    builder: str = ""
    executor: str = ""
    hardware: str = ""
    notices: tuple[str, ...] = ()
    log: tuple[str, ...] = ()
    builds: int = 0
    seconds: float = 0.0
    parts: tuple[PartRow, ...] = ()
    misses: tuple[MissRow, ...] = ()
    ranking: tuple[RankedLayer, ...] = ()
    targets: tuple[str, ...] = ()
    kernels: Kernels = field(default_factory=Kernels)  # by engine, then profile, in running order
    engine_profiles: tuple[EngineProfile, ...] = ()
    part_calls: tuple[tuple[int, ...], ...] = ()  # in a run: of each variant, in each profile
    tf32: bool = False  # whether float32 products may run on tensor cores
    metadata: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "notices", tuple(map(Notice, self.notices)))
        object.__setattr__(self, "kernels", Kernels(self.kernels))

    def counts(self, by_flops: bool = False) -> dict[str, float]:
        """Return the number of ops with each status, or with `by_flops`, their FLOPs."""
        totals = dict.fromkeys(STATUSES, 0.0)
        for row in self.ops:
            totals[row.status] += row.flops if by_flops else row.count
        return totals

    @property
    def coverage(self) -> float:
        """The share of the computing ops that run in engines; 1.0 only if all do."""
        counts = self.counts()
        return 1 - sum(map(counts.__getitem__, OUTSIDE)) / sum(counts.values()) if self.ops else 1.0

    @property
    def are_flops_known(self) -> bool:
        """Whether the work of every op could be counted."""
        return all(row.are_flops_known for row in self.ops)

    @property
    def flop_coverage(self) -> float:
        """The share of the estimated FLOPs that run in engines; `coverage` if there are none.

        It is NaN, and shown as unknown, if an op outside them does work that cannot be counted.
        """
        if not self.are_flops_known:
            return math.nan if self.engine_count else 0.0
        flops = self.counts(by_flops=True)
        outside = sum(map(flops.__getitem__, OUTSIDE))
        return 1 - outside / sum(flops.values()) if any(flops.values()) else self.coverage

    @property
    def engine_count(self) -> int:
        """The number of TensorRT engines."""
        return sum(segment.runs_in == "tensorrt" for segment in self.segments)

    @property
    def plan_bytes(self) -> int:
        """The total size of the engines' plans."""
        return sum(segment.plan_bytes for segment in self.segments)

    @property
    def activation_bytes(self) -> int | None:
        """The memory for activations, which the engines share: the largest need, if it is known."""
        sizes = [s.activation_bytes for s in self.segments if s.runs_in == "tensorrt"]
        return None if None in sizes or not sizes else max(filter(None, sizes), default=0)

    @property
    def precision_shares(self) -> dict[str, float]:
        """The share of the estimated FLOPs at each precision, largest first."""
        flops: dict[str, float] = {}
        for row in (row for row in self.ops if row.precision and row.flops):
            flops[row.precision] = flops.get(row.precision, 0.0) + row.flops
        ranked = sorted(flops, key=flops.__getitem__, reverse=True)
        return {name: flops[name] / sum(flops.values()) for name in ranked} or {self.precision: 1.0}

    @functools.cached_property
    def bottlenecks(self) -> Bottlenecks:
        """What most holds the engines back or makes them large, worst first (docs/kernels.md).

        Each has `.kind .module .source .problem .cost .cure .kernels`.
        """
        return find_bottlenecks(self)

    def floor(self, gpu: str | Gpu, sizes: Mapping[str, int] | None = None) -> float:
        """Estimate the seconds that the engines' arithmetic and memory traffic take on a GPU.

        It is no measurement (docs/kernels.md). It is for one call at the first profile's opt, or at
        `sizes`, as in `{"batch": 32}` or `{"x:0": 32}`. For a pipeline it is for the whole run.
        """
        return floor_at(self, gpu_named(gpu), checked_sizes(self, sizes)).seconds

    def floors(self, gpu: str | Gpu) -> Floors:
        """Estimate the floor along each axis, with launches and bytes beside eager torch's."""
        return Floors.of(self, gpu_named(gpu))

    @property
    def next_step(self) -> str:
        """Advice on the one thing that would most improve the conversion."""
        return advice.next_step(self)

    def to_dict(self) -> dict[str, Any]:
        """Return the report as JSON's types."""
        notices = {
            "notices": tuple(map(str, self.notices)),
            "notice_kinds": tuple(map(kind_of_notice, self.notices)),
        }
        kernels = tuple(kernel.to_dict() for kernel in self.kernels)
        return asdict(replace(self, kernels=Kernels())) | notices | {"kernels": kernels}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Report:
        """Make a report from what `to_dict` gave."""
        data = dict(data)
        segments = (
            SegmentRow(**{**s, "inputs": tuple(s["inputs"]), "outputs": tuple(s["outputs"])})
            for s in data["segments"]
        )
        nested = {
            "ops": tuple(OpRow(**row) for row in data["ops"]),
            "segments": tuple(segments),
            "parts": tuple(PartRow(**p | {"shapes": tuple(p["shapes"])}) for p in data["parts"]),
            "misses": tuple(MissRow(**miss) for miss in data["misses"]),
            "ranking": tuple(RankedLayer(**layer) for layer in data["ranking"]),
            "kernels": Kernels(map(Kernel.from_dict, data["kernels"])),
            "engine_profiles": tuple(map(EngineProfile.from_dict, data["engine_profiles"])),
            "accuracy": Accuracy.from_dict(data["accuracy"]),
            "notices": tuple(map(Notice, data["notices"], data.pop("notice_kinds"))),
            **{name: tuple(data[name]) for name in ("shapes", "log", "targets")},
            "part_calls": tuple(map(tuple, data["part_calls"])),
        }
        return cls(**{**data, **nested})

    def __repr__(self) -> str:
        return report_text(self)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        from nbtrt.widgets.report_html import report_html

        return {"text/plain": repr(self), "text/html": report_html(self)}


def flops_text(report: Report) -> str:
    """Give the share of the FLOPs that run in engines, or say that it is unknown."""
    share = report.flop_coverage
    return f"{'an unknown share' if math.isnan(share) else percent(share)} of FLOPs"


def precision_text(report: Report) -> str:
    """Name the precision, or if there are several, each with its share of the FLOPs."""
    shares = report.precision_shares
    if len(shares) == 1:
        return next(iter(shares))
    return " + ".join(f"{percent(share)} {name}" for name, share in shares.items())


def builder_text(report: Report) -> str:
    """Name the builder, and any compute capabilities that it built for."""
    return report.builder + (
        f" for capability {', '.join(report.targets)}" if report.targets else ""
    )


def kept_heading(report: Report) -> str:
    """Return the heading for the ops with a `precision_note`."""
    is_quantised = any(row.precision in ("int8", "fp8", "int4") for row in report.ops)
    return "Kept in a wider precision" if is_quantised or report.ranking else "Kept in float32"


def memory_text(sized: Report | SegmentRow) -> str:
    """Give the size of the plan, and of the activations if that is known."""
    plan = f"plan {byte_size(sized.plan_bytes)}"
    size = sized.activation_bytes
    return plan if size is None else f"{plan}, activations {byte_size(size)}"


def engines_text(report: Report) -> str:
    """Give the number of engines, and their memory."""
    return f"{plural(report.engine_count, 'engine')} ({memory_text(report)})"


PART_COLUMNS = ("part", "calls", "share of the time", "engines", "ranges")


def part_cells(report: Report) -> list[tuple[str, ...]]:
    """Return a row of text for each part, in the order of `PART_COLUMNS`."""

    def ranges(part: PartRow) -> str:
        spans: dict[str, list[int]] = {}
        for spec in (spec for profile in part.shapes for spec in profile.values()):
            for name, sizes in re.findall(r"(\w+)=([0-9:]+)", spec):
                spans.setdefault(name, []).extend(map(int, sizes.split(":")))
        return ", ".join(f"{name} {min(s)}:{max(s)}" for name, s in spans.items()) or "fixed"

    return [
        (p.name, f"{p.calls:,}", percent(p.time_share), str(p.engines), ranges(p))
        for p in report.parts
    ]


def report_text(report: Report) -> str:
    """Format the whole report as plain text, which is its `repr`."""
    is_brief = bool(report.parts) and not report.shapes  # a pipeline has the checks of every part
    lines = [
        f"{report.model}: {percent(report.coverage)} of ops and {flops_text(report)} "
        f"in {engines_text(report)}, {precision_text(report)}",
        f"Built by {builder_text(report)}; runs in {report.executor}",
        f"Accuracy: {report.accuracy.verdict}" if is_brief else str(report.accuracy),
        *(f"  {note}" for note in report.accuracy.notes if is_brief),
        *(f"Notice: {notice}" for notice in report.notices),
        f"Next: {report.next_step}",
    ]
    others = [each for each in report.bottlenecks if str(each) != report.next_step]
    lines += [f"Also: {bottleneck}" for bottleneck in others]
    lines += ["", text_table(PART_COLUMNS, part_cells(report))] if report.parts else []
    lines += [f"Missed {plural(m.count, 'call')} of {m.part}: {m.problem}" for m in report.misses]
    groups, is_mixed = by_op(report.ops), len(report.precision_shares) > 1
    rows = [
        (
            sites[0].op,
            str(sum(site.count for site in sites)),
            sites[0].status,
            *["+".join(sorted({site.precision for site in sites} - {""}))] * is_mixed,
            (sites[0].module or "(top)") + (f" +{len(sites) - 1}" if len(sites) > 1 else ""),
            sites[0].source,
            sites[0].reason,
        )
        for sites in groups
    ]
    header = ("op", "count", "status", *["precision"] * is_mixed, "module", "source", "reason")
    lines += ["", text_table(header, rows)]
    causes: dict[tuple[str, str], list[OpRow]] = {}
    for row in (row for row in report.ops if not row.in_engine):
        causes.setdefault((row.reason, row.detail), []).append(row)
    lines += ["", "Not in TensorRT:"] if causes else []
    for sites in causes.values():
        lines += map(OpRow.in_full, sites[:_SITES_SHOWN])
        if len(sites) > _SITES_SHOWN:
            lines.append(f"... and {len(sites) - _SITES_SHOWN} more with this cause, in report.ops")
    kept = [row for row in report.ops if row.precision_note]
    lines += ["", f"{kept_heading(report)}:"] if kept else []
    reasons: dict[tuple[str, str], list[OpRow]] = {}
    for row in kept:  # each layer that mixed precision spares has a reason of its own
        reasons.setdefault((row.op, row.precision_note if report.ranking else ""), []).append(row)
    for sites in sorted(reasons.values(), key=lambda sites: -len(sites)):
        where = f"in {sites[0].module or '(top)'}" + (
            f" +{len(sites) - 1}" if len(sites) > 1 else ""
        )
        lines.append(f"{sites[0].op} {where} at {sites[0].source}: {sites[0].precision_note}")
    return "\n".join(lines)
