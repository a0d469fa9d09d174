"""What a conversion found, as plain data. It holds no tensor and no engine."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

STATUSES = ("torch", "rewritten", "native")  # blockers first


@dataclass(frozen=True)
class OpRow:
    """The calls of one op from one line of one module."""

    op: str
    count: int
    status: str
    reason: str = ""
    module: str = ""
    source: str = ""
    code: str = ""  # the text of the source line
    detail: str = ""  # the words of TensorRT, or of whatever else refused
    cure: str = ""
    flops: float = 0.0
    precision_note: str = ""  # why it stays in float32 under a lower precision
    precision: str = ""  # as built; none for an op on integers, or one with nothing left to compute


@dataclass(frozen=True)
class SegmentRow:
    """A stretch of the model that runs in one place; `runs_in` is "tensorrt" or "torch"."""

    runs_in: str
    ops: int
    flops: float
    first: str
    last: str
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    plan_bytes: int = 0
    activation_bytes: int | None = None  # at the profiles' maxima; None if the builder is silent


@dataclass(frozen=True)
class OutputError:
    """The worst of one output over every check. `histogram[i]` counts errors up to `edges[i]`."""

    name: str
    max_abs: float
    max_rel: float
    cosine: float
    rtol: float
    atol: float
    histogram: tuple[int, ...] = ()

    edges = tuple(10.0**power for power in range(-9, 3))


@dataclass(frozen=True)
class Check:
    label: str
    shapes: dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Accuracy:
    """`passed` is None if verification was off, or if any engine's graph was not really run."""

    passed: bool | None = None
    executor: str = ""
    outputs: tuple[OutputError, ...] = ()
    checks: tuple[Check, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def shapes(self) -> list[dict[str, tuple[int, ...]]]:
        return [check.shapes for check in self.checks]

    @property
    def max_abs(self) -> float:
        return max((output.max_abs for output in self.outputs), default=0.0)

    @property
    def verdict(self) -> str:
        if not self.checks:
            return "not verified"
        word = {True: "passed", False: "failed", None: "partly unverified"}[self.passed]
        return (
            f"{word} on {self.executor}: {len(self.checks)} checks, largest error "
            f"{self.max_abs:.1e}"
        )

    def __str__(self) -> str:
        from nbtrt.report_text import accuracy_text

        return accuracy_text(self)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Accuracy:
        return cls(
            data["passed"],
            data["executor"],
            tuple(
                OutputError(**{**o, "histogram": tuple(o["histogram"])}) for o in data["outputs"]
            ),
            tuple(
                Check(c["label"], {name: tuple(shape) for name, shape in c["shapes"].items()})
                for c in data["checks"]
            ),
            tuple(data["notes"]),
        )


@dataclass(frozen=True, repr=False)
class Report:
    model: str
    ops: tuple[OpRow, ...]
    segments: tuple[SegmentRow, ...] = ()
    accuracy: Accuracy = Accuracy()
    shapes: tuple[dict[str, str], ...] = ()  # the profiles, as `convert` takes them
    precision: str = "fp32"  # the one in which most FLOPs run
    builder: str = ""
    executor: str = ""
    hardware: str = ""
    notices: tuple[str, ...] = ()
    log: tuple[str, ...] = ()  # what the exporter and TensorRT printed
    builds: int = 0  # how often NVIDIA's builder ran; 0 if the cache had every plan
    seconds: float = 0.0

    def counts(self, by_flops: bool = False) -> dict[str, float]:
        totals = dict.fromkeys(STATUSES, 0.0)
        for row in self.ops:
            totals[row.status] += row.flops if by_flops else row.count
        return totals

    @property
    def coverage(self) -> float:
        """The share of the computing ops that run in engines; 1.0 only if all do."""
        counts = self.counts()
        return 1 - counts["torch"] / sum(counts.values()) if self.ops else 1.0

    @property
    def flop_coverage(self) -> float:
        flops = self.counts(by_flops=True)
        return 1 - flops["torch"] / sum(flops.values()) if any(flops.values()) else self.coverage

    @property
    def engine_count(self) -> int:
        return sum(segment.runs_in == "tensorrt" for segment in self.segments)

    @property
    def plan_bytes(self) -> int:
        return sum(segment.plan_bytes for segment in self.segments)

    @property
    def activation_bytes(self) -> int | None:
        """Of all the engines, each of which has memory of its own."""
        sizes = [s.activation_bytes for s in self.segments if s.runs_in == "tensorrt"]
        return None if None in sizes or not sizes else sum(filter(None, sizes))

    @property
    def precision_shares(self) -> dict[str, float]:
        """The share of the estimated FLOPs at each precision, largest first."""
        flops: dict[str, float] = {}
        for row in (row for row in self.ops if row.precision and row.flops):
            flops[row.precision] = flops.get(row.precision, 0.0) + row.flops
        ranked = sorted(flops, key=flops.__getitem__, reverse=True)
        return {name: flops[name] / sum(flops.values()) for name in ranked} or {self.precision: 1.0}

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Report:
        segments = (
            SegmentRow(**{**s, "inputs": tuple(s["inputs"]), "outputs": tuple(s["outputs"])})
            for s in data["segments"]
        )
        nested = {
            "ops": tuple(OpRow(**row) for row in data["ops"]),
            "segments": tuple(segments),
            "accuracy": Accuracy.from_dict(data["accuracy"]),
            **{name: tuple(data[name]) for name in ("shapes", "notices", "log")},
        }
        return cls(**{**data, **nested})

    def __repr__(self) -> str:
        from nbtrt.report_text import report_text

        return report_text(self)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        from nbtrt.widgets.report_html import report_html

        return {"text/plain": repr(self), "text/html": report_html(self)}


def merged(rows: Iterable[OpRow]) -> tuple[OpRow, ...]:
    """Rows that differ only in their totals become one; blockers come first."""
    counts: Counter[OpRow] = Counter()
    flops: dict[OpRow, float] = {}
    for row in rows:
        key = replace(row, count=0, flops=0.0)
        counts[key] += row.count
        flops[key] = flops.get(key, 0.0) + row.flops
    joined = (replace(key, count=count, flops=flops[key]) for key, count in counts.items())
    return tuple(sorted(joined, key=lambda row: STATUSES.index(row.status)))


def by_op(rows: Iterable[OpRow]) -> list[list[OpRow]]:
    """The call sites of each op and status: blockers first, then the most frequent."""
    groups: dict[tuple[str, str], list[OpRow]] = {}
    for row in rows:
        groups.setdefault((row.status, row.op), []).append(row)
    return sorted(
        groups.values(),
        key=lambda sites: (
            STATUSES.index(sites[0].status),
            -sum(s.count for s in sites),
            sites[0].op,
        ),
    )
