"""The decisions of a conversion as one immutable value: where and how each op runs, and why."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType

from nbtrt.ir.graph import Op


class TranslationStrategy(enum.Enum):
    """The ways to translate an op, in the order that they are tried."""

    CONVERTER = "the user's converter"
    AS_IT_IS = "onnxscript's translation, on a TensorRT that has been seen to build it"
    USUAL = "a built-in rewrite where one applies, else onnxscript's translation"
    DECOMPOSED = "torch's decomposition into core ops"


@dataclass(frozen=True)
class Refusal:
    """Why an op cannot run as it was meant to, in the report's words."""

    reason: str
    cure: str = ""
    detail: str = ""
    is_blocker: bool = True  # False where staying in torch is a choice
    is_about_rounding: bool = False  # and so may not hold in another precision


@dataclass(frozen=True)
class Finding:
    """An op that the builder or the verification has found at fault."""

    op: Op
    refusal: Refusal
    skips_other_strategies: bool = False  # they would fare no better


@dataclass(frozen=True)
class Decision:
    """How one op runs. The fields from `is_too_small` on record what the last plan made of it."""

    # The first is in use and the rest are in reserve. With none, the op runs in torch.
    strategies: tuple[TranslationStrategy, ...] = (TranslationStrategy.USUAL,)
    converter: Callable[..., object] | None = None  # as registered then; the user may replace it
    refusal: Refusal | None = None  # why it runs in torch
    first_failure: Refusal | None = None  # of a translation
    pin: str = ""  # why it must stay in float32
    spared: str = ""  # why it must not be quantised
    rewrite: str = ""  # why it counts as rewritten
    is_too_small: bool = False  # it could run in an engine, but not in one worth launching
    precision: str = ""
    is_narrowed: bool = False  # some node of it is below float32
    is_quantised: bool = False  # by nbtrt, and so it can be spared
    precision_note: str = ""

    @property
    def in_engine(self) -> bool:
        """Whether the op runs in an engine, and not in torch."""
        return bool(self.strategies) and not self.is_too_small

    def in_torch(self, refusal: Refusal) -> Decision:
        """Return a copy in which the op runs in torch, for that reason."""
        return replace(self, strategies=(), refusal=refusal)

    def with_next_strategy(self, failure: Refusal | None) -> Decision:
        """Return a copy that uses the next translation, or torch if none is left."""
        first, rest = self.first_failure or failure, self.strategies[1:]
        return replace(self, strategies=rest, first_failure=first, refusal=None if rest else first)


@dataclass(frozen=True)
class Assignment:
    """A decision for each op, by its name, so it also fits a new trace of the same model."""

    precision: str
    decisions: Mapping[str, Decision] = field(default_factory=dict)
    # The places of a file's nodes whose subgraphs are ops here.
    opened: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        object.__setattr__(self, "decisions", MappingProxyType(dict(self.decisions)))

    def __getitem__(self, op: Op) -> Decision:
        return self.decisions.get(op.name) or Decision()

    def changed(self, decisions: Mapping[Op, Decision]) -> Assignment:
        """Return a copy with these ops' decisions replaced."""
        named = {op.name: decision for op, decision in decisions.items()}
        return replace(self, decisions={**self.decisions, **named})

    def with_refusals_of(self, other: Assignment) -> Assignment:
        """Return a copy that skips the translations that failed in `other`.

        `other` is for another precision, so its refusals about rounding are not taken over.
        """
        decisions = dict(self.decisions)
        for name, its in other.decisions.items():
            if name in decisions and not (its.refusal and its.refusal.is_about_rounding):
                taken = {
                    key: getattr(its, key) for key in ("strategies", "refusal", "first_failure")
                }
                decisions[name] = replace(decisions[name], **taken)
        return replace(self, decisions=decisions)

    def amended(self, findings: Iterable[Finding]) -> Assignment:
        """Return a copy in which each op at fault takes one step back.

        The steps are: to float16, to float32, to another translation, and to torch.
        """
        return self.changed({found.op: self._after(found) for found in findings})

    def _after(self, found: Finding) -> Decision:
        decision, refusal = self[found.op], found.refusal
        if not decision.strategies:
            return decision
        reason, detail = refusal.reason, refusal.detail
        cause = detail if detail.startswith(reason) else f"{reason}: {detail}"
        why = f"in {self.precision} {cause}"
        if decision.is_quantised:
            return replace(decision, spared=why, is_quantised=False)
        if decision.is_narrowed:
            return replace(decision, pin=why, is_narrowed=False)
        if found.skips_other_strategies:
            return decision.in_torch(refusal)
        return decision.with_next_strategy(refusal)
