"""Finds what most holds a conversion back, from its kernels and segments, and gives each a cure.

Those that cost time come first, by their floor on a middling GPU; then those that cost memory.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from nbtrt.core import advice
from nbtrt.core.formatting import axis_name, byte_size, percent, plural
from nbtrt.core.performance.floor import kernel_floor, kernels_run
from nbtrt.core.performance.gpus import USUAL_GPU
from nbtrt.core.performance.kernels import HEAVY_KINDS, Kernel

if TYPE_CHECKING:
    from nbtrt.core.report import Report

Kind = Literal[
    "attention", "copies", "float32", "quantisation", "trips", "small engines", "memory", "weights"
]
# Of the floor: what a kind of waste must take to be listed. Healthy transformers spend up to an
# eighth on the copy before attention.
_COPY_SHARE, _SHARE = 0.2, 0.1
_LEAST_BYTES = 2**18  # that wasteful kernels must move; less is lost in their launches
_LEAST_MEMORY, _TIMES_THE_WEIGHTS = 2**26, 2
_LAUNCH, _TRIP = 5e-6, 3e-5  # seconds, roughly; they only rank, and are never shown
_UNFUSED = {
    "float32": (
        "it runs in float32, for which TensorRT has no fused kernel",
        'Convert with precision="fp16" (--precision fp16).',
    ),
    "kept in float32": (
        "it was kept in float32, for which TensorRT has no fused kernel",
        'Take it out of fp32_modules and fp32_ops. If it overflows fp16, use precision="bf16".',
    ),
    "small head": (
        "its head size is {size}, and TensorRT fuses 10 to 256",
        "Pad q, k and v with zeros to 16, keep the scale at {size} ** -0.5, and cut the result "
        "back. That needs no training.",
    ),
    "large head": (
        "its head size is {size}, and TensorRT fuses 10 to 256",
        "Use more heads, each of at most 256. That needs training.",
    ),
    "one head": (
        "it has only one head",
        "Call F.scaled_dot_product_attention on (batch, heads, length, size) with that head "
        "repeated as two, and keep the first result. That needs no training.",
    ),
    "tanh": (
        "its scores go through tanh",
        "Remove the cap on the scores, if your metric allows it.",
    ),
    "its form": (
        "TensorRT does not recognise its form",
        "Write it with F.scaled_dot_product_attention. Do not return its weights, and scale its "
        "result in place of them.",
    ),
}
_COMPARE = 'Convert with precision="fp16" too, and see both with nbtrt.compare.'
_COPY_CURES = {
    "quantise": _COMPARE,
    "dequantise": _COMPARE,
    "cast": "Convert model.half() on half inputs, so that nothing is cast on the way in or out.",
    "cut of padding": "Make the layer's width a multiple of 8, as with pad_to_multiple_of=8.",
    "change of layout": "Keep one order of axes from layer to layer, or move this elsewhere.",
    "concatenation": "Apply the next layer to each piece and add up, or return the pieces.",
}
# TensorRT makes such copies of its own too, which no change to the model removes.
_AS_WRITTEN = {
    "change of layout": re.compile(r"(?i)transpose|permute|movedim|swap|\.(t|mT|numpy_T)$"),
    "concatenation": re.compile(r"(?i)cat|stack"),
}


@dataclass(frozen=True)
class Bottleneck:
    """One thing that makes a conversion slow or large: where it is, what it costs, and its cure."""

    kind: Kind
    module: str
    source: str
    problem: str
    cost: str
    cure: str
    kernels: tuple[Kernel, ...] = field(default=(), repr=False)

    def to_dict(self) -> dict[str, str]:
        """Return its fields, less the kernels."""
        return {name: value for name, value in vars(self).items() if name != "kernels"}

    def __str__(self) -> str:
        return " ".join(filter(None, (self.problem, self.cost, self.cure)))


class Bottlenecks(tuple[Bottleneck, ...]):
    """Bottlenecks, the worst first, which show themselves as a list."""

    are_all_known = True  # they are not, if the report has engines but no kernels

    def __repr__(self) -> str:
        none = "No bottlenecks." if self.are_all_known else "Unknown: the report lists no kernels."
        return "\n".join(f"{n}. {each}" for n, each in enumerate(self, 1)) or none


Ranked = tuple[float, Bottleneck]


def find_bottlenecks(report: Report) -> Bottlenecks:
    """Return a report's bottlenecks."""
    finder = _Finder(report)
    slow = [
        *finder.trips(),
        *finder.unfused_attention(),
        *finder.float32_islands(),
        *finder.lost_quantisation(),
        *finder.copies(),
        *finder.small_engines(),
    ]
    large = [*finder.peak_memory(), *finder.repeated_weights()]
    ranked = (each for sort in (slow, large) for each in sorted(sort, key=lambda x: -x[0]))
    found = Bottlenecks(bottleneck for _, bottleneck in ranked)
    found.are_all_known = bool(report.kernels or not report.engine_count)
    return found


def _place(module: str, source: str, others: int = 0) -> str:
    where = f" in {module}" * bool(module) + f" and {others} more" * bool(module and others)
    return where + f" at {source}" * bool(source)


class _Finder:
    """Has a method for each kind of bottleneck, which yields them with a figure for ranking."""

    def __init__(self, report: Report) -> None:
        self._report, run = report, kernels_run(report)
        self._kernels = [kernel for kernel, _ in run]
        self._seconds = {id(k): n * kernel_floor(k, USUAL_GPU, report.tf32) for k, n in run}
        self._floor = sum(self._seconds.values())
        self._unfused = {kernel.lines[:1] for kernel in report.kernels if kernel.unfused_for}

    def _is_in_unfused_attention(self, kernel: Kernel) -> bool:
        return any((line,) in self._unfused for line in kernel.lines)

    def _time(self, kernels: Sequence[Kernel]) -> float:
        return sum(self._seconds[id(kernel)] for kernel in kernels)

    def _grouped(self, key: Callable[[Kernel], Hashable]) -> list[list[Kernel]]:
        """Group the kernels that have a key, each group with its dearest first."""
        groups: dict[Hashable, list[Kernel]] = {}
        for kernel in sorted(self._kernels, key=lambda kernel: -self._seconds[id(kernel)]):
            if name := key(kernel):
                groups.setdefault(name, []).append(kernel)
        return list(groups.values())

    def _matters(self, kernels: Sequence[Kernel], share: float) -> bool:
        is_large = sum(kernel.bytes for kernel in kernels) >= _LEAST_BYTES
        return is_large and self._time(kernels) >= share * self._floor

    def _about(self, kind: Kind, kernels: Sequence[Kernel], problem: str, cure: str) -> Ranked:
        """Describe some kernels. `problem` has "{place}" where their place goes."""
        first, seconds = kernels[0], self._time(kernels)
        place = _place(first.module, first.source, len({k.module for k in kernels}) - 1)
        moved = byte_size(sum(kernel.bytes for kernel in kernels))
        cost = f"That moves {moved}, and is {percent(seconds / self._floor)} of the floor."
        problem = problem.replace("{place}", place)
        return seconds, Bottleneck(
            kind, first.module, first.source, problem, cost, cure, (*kernels,)
        )

    def trips(self) -> Iterator[Ranked]:
        """Ops outside the engines."""
        report = self._report
        if not (blockers := advice.blockers_of(report)):
            return
        first, problem, cure = advice.about_blockers(blockers, report)
        trips = [segment.runs_in for segment in report.segments if segment.runs_in != "tensorrt"]
        where = "the CPU" if "onnxruntime" in trips else "torch"
        cost = f"That is {plural(len(trips), 'trip')} to {where}." * bool(report.engine_count)
        seconds = _TRIP * len(trips) + sum(row.flops for row in blockers) / USUAL_GPU.rate("fp32")
        is_most = not report.flop_coverage >= 0.5
        rank = seconds + self._floor * is_most
        yield rank, Bottleneck("trips", first.module, first.source, problem, cost, cure)

    def unfused_attention(self) -> Iterator[Ranked]:
        """Attention whose scores go through memory."""
        for group in self._grouped(lambda k: k.unfused_for and (k.unfused_for, k.head_size)):
            first, is_narrow = group[0], self._report.precision != "fp32"
            reason = {
                "head size": "small head" if first.head_size < 16 else "large head",
                "float32": "kept in float32" if is_narrow else "float32",
            }.get(first.unfused_for, first.unfused_for)
            why, cure = (text.format(size=first.head_size) for text in _UNFUSED[reason])
            if not is_narrow and reason != "float32":
                cure += ' It also needs precision="fp16".'
            layers = {line for kernel in group for line in kernel.lines[:1]}
            around = (k for k in self._kernels if layers.intersection(k.lines[:1]))
            kernels = [*group, *(k for k in around if not k.unfused_for)]
            problem = f"Attention is unfused{{place}}: {why}."
            yield self._about("attention", kernels, problem, cure)

    def float32_islands(self) -> Iterator[Ranked]:
        """Products in float32, in a model that is otherwise narrower."""
        notes = {(r.op, r.module, r.source): r.precision_note for r in self._report.ops}
        is_mixed = any(k.kind in HEAVY_KINDS and k.precision != "fp32" for k in self._kernels)
        if not (is_mixed or any(notes.values())):
            return

        def is_wide(kernel: Kernel) -> bool:
            if kernel.asked_precision or self._is_in_unfused_attention(kernel) or not kernel.lines:
                return False
            return kernel.kind in HEAVY_KINDS and kernel.precision == "fp32"

        for group in self._grouped(is_wide):
            if self._matters(group, _SHARE):
                note = notes.get(group[0].lines[0][:3])
                problem = f"An island of float32 lies{{place}}{f': {note}' if note else ''}."
                cure = (
                    "Take it out of fp32_modules and fp32_ops, and remove any .float() before it. "
                    'If it overflows fp16, use precision="bf16".'
                )
                yield self._about("float32", group, problem, cure)

    def lost_quantisation(self) -> Iterator[Ranked]:
        """Quantised layers that run wider, or whose results are widened and narrowed again."""
        for group in self._grouped(lambda k: k.asked_precision not in ("", k.precision)):
            if self._matters(group, _SHARE):
                first = group[0]
                problem = (
                    f"{plural(len(group), 'quantised layer')} did not stay {first.asked_precision}"
                    f"{{place}}: TensorRT runs that in {first.precision}, as it does for "
                    "capability 7.5, or if activations are unquantised or have a zero point."
                )
                cure = (
                    'Convert with precision="fp16", which has less to do. Or quantise the float '
                    "model with nbtrt, for a newer GPU (target_gpus=)."
                )
                yield self._about("quantisation", group, problem, cure)
        pairs = zip(self._kernels, self._kernels[1:], strict=False)
        after = {id(b) for a, b in pairs if _is_widened(a) and b.kind not in HEAVY_KINDS}
        for group in self._grouped(lambda kernel: id(kernel) in after):
            if self._matters(group, _COPY_SHARE):
                problem = (
                    f"The result of {plural(len(group), 'quantised layer')} leaves in float32, "
                    "and a further kernel scales it{place}."
                )
                yield self._about("quantisation", group, problem, _COMPARE)

    def copies(self) -> Iterator[Ranked]:
        """Kernels that compute nothing, and that the model's code can do without."""
        pairs = zip(self._kernels, self._kernels[1:], strict=False)
        for_attention = {id(a) for a, b in pairs if b.kind == "attention"}

        def is_avoidable(kernel: Kernel) -> bool:
            if id(kernel) in for_attention or self._is_in_unfused_attention(kernel):
                return False
            if kernel.kind != "copy" or kernel.is_estimate or kernel.name not in _COPY_CURES:
                return False
            if "quantise" in kernel.name:  # it may be only a sign of that
                return not any(k.asked_precision not in ("", k.precision) for k in self._kernels)
            written = _AS_WRITTEN.get(kernel.name)
            return not written or any(map(written.search, kernel.ops))

        for group in self._grouped(lambda k: is_avoidable(k) and (k.name, k.source)):
            name = group[0].name
            if self._matters(group, _COPY_SHARE):
                subject = "A kernel does" if len(group) == 1 else f"{len(group)} kernels do"
                problem = f"{subject} nothing but {'a ' * ('quantise' not in name)}{name}{{place}}."
                yield self._about("copies", group, problem, _COPY_CURES[name])

    def small_engines(self) -> Iterator[Ranked]:
        """Engines, among several, whose work takes less time than launching them."""
        calls = Counter[int]()
        for row in self._report.engine_profiles:
            calls[row.engine] += round(row.calls)
        engines = self._grouped(lambda kernel: (kernel.engine,))
        small = [g for g in engines if self._time(g) < _LAUNCH * calls[g[0].engine]]
        launches = sum(calls[group[0].engine] for group in small)
        if len(engines) < 2 or _LAUNCH * launches < _SHARE * self._floor:
            return
        first = small[0][0]
        problem = (
            f"Launching takes longer than the work in {len(small)} of the {len(engines)} engines, "
            f"such as the one{_place(first.module, first.source)}."
        )
        cost = f"They are launched {plural(launches, 'time')}."
        cure = "Call with larger batches, or remove what splits them: an op in torch, or Python."
        kernels = tuple(kernel for group in small for kernel in group)
        found = Bottleneck(
            "small engines", first.module, first.source, problem, cost, cure, kernels
        )
        yield _LAUNCH * launches, found

    def peak_memory(self) -> Iterator[Ranked]:
        """The tensor that makes the activations far larger than the weights."""
        report = self._report
        rows = [(row.peak, row) for row in report.engine_profiles if row.peak]
        total = report.activation_bytes or 0
        if not rows or total < max(_LEAST_MEMORY, _TIMES_THE_WEIGHTS * report.plan_bytes):
            return
        peak, row = max(rows, key=lambda pair: pair[0].bytes)
        own = [k for k in report.kernels if (k.engine, k.profile) == (row.engine, row.profile)]
        kernel = own[peak.kernel]
        axis = next((axis for axis in row.axes if axis.name == peak.axis), None)
        problem = (
            f"The result of {kernel.name}{_place(kernel.module, kernel.source)} sets the peak of "
            "memory"
            + (f", driven by {axis_name(axis.name)} at its max of {axis.max}." if axis else ".")
        )
        cost = f"It takes {byte_size(peak.bytes)} of the {byte_size(total)} of activations."
        cure = (
            f"Lower the max of {axis_name(axis.name)} to what real calls need."
            if axis
            else "Convert it for smaller inputs, and call it on several batches or tiles."
        )
        if self._is_in_unfused_attention(kernel):
            cure = (
                f"Once that attention fuses, it has no such tensor. Or {cure[0].lower()}{cure[1:]}"
            )
        found = Bottleneck("memory", kernel.module, kernel.source, problem, cost, cure, (kernel,))
        yield peak.bytes, found

    def repeated_weights(self) -> Iterator[Ranked]:
        """Weights that several engines hold."""
        rows = [row for row in self._report.engine_profiles if not row.profile]
        repeated = sum(row.repeated_bytes for row in rows)
        if repeated < max(_LEAST_BYTES, _SHARE * sum(row.weight_bytes for row in rows)):
            return
        worst = max(rows, key=lambda row: row.repeated_bytes)
        module = worst.repeated_weight.rpartition(".")[0]
        users = (
            k for k in self._report.kernels if k.engine == worst.engine and module in k.modules
        )
        source = next((kernel.source for kernel in users), "")
        problem = f"Weights such as {worst.repeated_weight} are stored twice, in separate engines."
        cost = (
            f"That is {byte_size(repeated)} of the {byte_size(self._report.plan_bytes)} of plans."
        )
        cure = (
            "Let one engine have them: convert the op that splits the model, or remove the branch "
            "or the second form of call that needs an engine of its own. (A decoder that reads an "
            "encoder always has two.)"
        )
        yield repeated, Bottleneck("weights", module, source, problem, cost, cure)


def _is_widened(kernel: Kernel) -> bool:
    is_quantised = kernel.kind in HEAVY_KINDS and kernel.precision in ("int8", "fp8")
    return is_quantised and any(x.role == "output" and x.dtype == "fp32" for x in kernel.tensors)
