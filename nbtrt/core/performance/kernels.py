"""The records of what TensorRT made of each engine, as plain data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import log
from typing import Any, Literal, NamedTuple

from nbtrt.core.formatting import byte_size, flop_count, text_table

Kind = Literal[
    "attention", "matmul", "convolution", "reduction", "elementwise", "lookup", "copy", "check"
]
HEAVY_KINDS = ("attention", "matmul", "convolution")  # those that run on tensor cores
QUANTISED = ("int8", "fp8", "int4")
_DERIVED = ("flops", "bytes", "ops", "modules", "sources")
_COLUMNS = ("#", "kernel", "precision", "FLOPs", "moved", "module", "source")


class Axis(NamedTuple):
    """The range of one axis in one profile."""

    name: str
    min: int
    opt: int
    max: int


class Growth(NamedTuple):
    """How a quantity follows the axes.

    It is `fixed`, plus a part that is `at_opt` there. `ends` has that part at each axis's min and
    max, with the other axes at opt.
    """

    fixed: float = 0.0
    at_opt: float = 0.0
    ends: tuple[tuple[float, float], ...] = ()

    def at(self, axes: Sequence[Axis], point: Mapping[str, int]) -> float:
        """Return the quantity at these sizes, with the axes that `point` lacks at opt.

        Between the known sizes it follows a power of each, which is exact for a product of sizes.
        """
        value = self.at_opt
        for axis, (least, most) in zip(axes, self.ends, strict=False):
            size = point.get(axis.name, axis.opt)
            end, there = (axis.min, least) if size < axis.opt else (axis.max, most)
            if size == axis.opt or end == axis.opt or not self.at_opt:
                continue
            ratio = there / self.at_opt
            if min(size, end, axis.opt, ratio) > 0:
                value *= ratio ** (log(size / axis.opt) / log(end / axis.opt))
            else:
                value *= 1 + (ratio - 1) * (size - axis.opt) / (end - axis.opt)
        return self.fixed + value

    @property
    def usual(self) -> float:
        """The quantity at opt."""
        return self.fixed + self.at_opt


class KernelTensor(NamedTuple):
    """A tensor of a kernel. A dynamic size is -1, and `bytes` is the part touched at opt."""

    role: Literal["input", "weight", "output"]
    dtype: str
    shape: tuple[int, ...]
    bytes: float

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join('?' if n < 0 else str(n) for n in self.shape)}]"


class SourceLine(NamedTuple):
    """One op as the user wrote it."""

    op: str
    module: str
    source: str
    code: str


@dataclass(frozen=True)
class Kernel:
    """One step of an engine, and all that TensorRT has fused into it.

    Attributes:
        name: A plain name, such as "linear + GELU".
        tensorrt_name: TensorRT's own.
        kind: `matmul`, `convolution`, `attention` (fused), `reduction`, `elementwise`, `lookup`,
            `copy`, or `check` for nbtrt's checks of values.
        engine: Its engine's number.
        profile: Its profile's number. An engine with fixed shapes has only profile 0.
        precision: For a product, its narrower operand's; otherwise its largest tensor's. INT4
            weights count as `int4`, though they compute in half.
        asked_precision: For a product, the precision in its graph.
        lines: Your lines in it. The first does most of its work, and sums by module charge that
            one.
        tensors: Each with `.role .dtype .shape .bytes`. A dynamic size is -1.
        live_bytes: The activations that exist while it runs, at the profile's max.
        is_estimate: Whether a size depends on data, or it is in a loop, a branch or an RNN. Those
            are counted once, and products inside a branch not at all.
    """

    name: str
    kind: Kind
    engine: int
    profile: int
    precision: str
    tensorrt_name: str
    lines: tuple[SourceLine, ...]
    tensors: tuple[KernelTensor, ...]
    work: Growth  # FLOPs
    traffic: Growth  # bytes
    live_bytes: float = 0.0
    is_estimate: bool = False
    asked_precision: str = ""
    unfused_for: str = ""  # of attention's softmax: "float32", "head size", "one head", "tanh"...
    head_size: int = 0  # of the same

    @property
    def flops(self) -> float:
        """Its arithmetic at the profile's opt. A multiply-add counts two."""
        return self.work.usual

    @property
    def bytes(self) -> float:
        """What it reads and writes at the profile's opt, weights included.

        An embedding or a slice counts only the part that it touches.
        """
        return self.traffic.usual

    @property
    def ops(self) -> tuple[str, ...]:
        """The model's ops that are fused into it."""
        return tuple(dict.fromkeys(line.op for line in self.lines))

    @property
    def modules(self) -> tuple[str, ...]:
        """The paths of the modules that those are in. That of the model itself is ""."""
        return tuple(dict.fromkeys(line.module for line in self.lines))

    @property
    def sources(self) -> tuple[str, ...]:
        """Their lines, as in "model.py:12"."""
        return tuple(dict.fromkeys(line.source for line in self.lines if line.source))

    @property
    def module(self) -> str:
        """The module that it is charged to."""
        return self.lines[0].module if self.lines else ""

    @property
    def source(self) -> str:
        """The line that it is charged to."""
        return self.lines[0].source if self.lines else ""

    def to_dict(self) -> dict[str, Any]:
        """Return the kernel as JSON's types, with the figures that follow from its fields."""
        return vars(self) | {name: getattr(self, name) for name in _DERIVED}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Kernel:
        """Make a kernel from what `to_dict` gave."""
        data = {name: value for name, value in data.items() if name not in _DERIVED}
        tensors = (KernelTensor(r, dtype, tuple(s), n) for r, dtype, s, n in data["tensors"])
        nested = {
            "lines": tuple(SourceLine(*line) for line in data["lines"]),
            "tensors": tuple(tensors),
            **{name: _growth(data[name]) for name in ("work", "traffic")},
        }
        return cls(**{**data, **nested})


class Peak(NamedTuple):
    """The largest activation at the moment when an engine holds most, at the profile's max."""

    bytes: float
    kernel: int  # that writes it, counted within the engine and the profile
    axis: str  # whose max does most to its size, if any does


@dataclass(frozen=True)
class EngineProfile:
    """One engine in one of its profiles."""

    engine: int
    profile: int
    axes: tuple[Axis, ...] = ()
    variant: int = 0  # the trace or the form of call that the engine is for
    calls: float = 0.0  # in one call at the first opt, or in a pipeline's whole run
    weight_bytes: int = 0
    repeated_bytes: int = 0  # of weights that an earlier engine has too
    repeated_weight: str = ""  # the largest of those
    peak: Peak | None = None
    torch_launches: int = 0  # of the same ops in eager torch, one for each that is no view
    torch_traffic: Growth = field(default_factory=Growth)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> EngineProfile:
        """Make one from what `dataclasses.asdict` gave, or from that as JSON."""
        nested = {
            "axes": tuple(Axis(*axis) for axis in data["axes"]),
            "peak": data["peak"] and Peak(*data["peak"]),
            "torch_traffic": _growth(data["torch_traffic"]),
        }
        return cls(**{**data, **nested})


def _growth(row: Sequence[Any]) -> Growth:
    fixed, at_opt, ends = row
    return Growth(fixed, at_opt, tuple((least, most) for least, most in ends))


class Kernels(tuple[Kernel, ...]):
    """Kernels in running order, which show themselves as a table."""

    def __repr__(self) -> str:
        if not self:
            return "No kernels are listed."
        rows = [
            (
                str(number),
                kernel.name,
                kernel.precision,
                "~" * kernel.is_estimate + flop_count(kernel.flops),
                "~" * kernel.is_estimate + byte_size(kernel.bytes),
                kernel.module or "(top)",
                kernel.source,
                f"{kernel.engine}/{kernel.profile}",
            )
            for number, kernel in enumerate(self)
        ]
        return text_table((*_COLUMNS, "engine/profile"), rows)


class ModuleCost(NamedTuple):
    """The sums over the kernels that are charged to one module."""

    kernels: float = 0
    flops: float = 0.0
    bytes: float = 0.0
    precisions: tuple[str, ...] = ()


def by_module(weighted: Iterable[tuple[Kernel, float]]) -> dict[str, ModuleCost]:
    """Sum kernels, each with its number of calls, by module and in running order."""
    sums: dict[str, ModuleCost] = {}
    for kernel, calls in weighted:
        so_far = sums.get(kernel.module, ModuleCost())
        sums[kernel.module] = ModuleCost(
            so_far.kernels + calls,
            so_far.flops + calls * kernel.flops,
            so_far.bytes + calls * kernel.bytes,
            tuple(sorted({*so_far.precisions, *[kernel.precision] * bool(kernel.flops)})),
        )
    return sums
