"""The record of one build, and the result of a tuning. They hold no engine but the best."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbtrt.core.flags import format_flags
from nbtrt.core.formatting import byte_size, duration, plural, text_table
from nbtrt.core.report import Report
from nbtrt.core.settings import Options, Settings


@dataclass(frozen=True, repr=False)
class Trial:
    """The record of one build. Times are in milliseconds; those measured need a GPU."""

    options: Options  # with the shapes as text
    report: Report | None = None  # None if it failed
    score: float | None = None  # by the user's metric
    latency: float | None = None  # the mean over the real calls
    tail_latency: float | None = None  # their 95th percentile
    throughput: float | None = None  # samples (axis 0) a second
    accepted: bool = True
    reason: str = ""  # why it is not
    seconds: float = 0.0
    floor: float | None = None  # the mean over the real calls, estimated where there is no GPU

    @property
    def settings(self) -> Settings:
        """The options that it was built with, less the shapes."""
        return self.options.settings

    @property
    def shapes(self) -> list[dict[str, str]]:
        """The profiles, as `convert` takes them."""
        return self.options.shapes

    @property
    def precision(self) -> str:
        """The precision that was asked for."""
        return self.settings.precision

    @property
    def plan_bytes(self) -> int | None:
        """The size of its plans; None if it failed."""
        return self.report.plan_bytes if self.report else None

    @property
    def activation_bytes(self) -> int | None:
        """The memory that its engines need to run; None if that is not known."""
        return self.report.activation_bytes if self.report else None

    @property
    def is_all_spared(self) -> bool:
        """Whether mixed precision has left nothing quantised."""
        ranking = self.report.ranking if self.report else ()
        return bool(ranking) and all(layer.precision != self.precision for layer in ranking)

    @property
    def label(self) -> str:
        """A few words that tell it from the other trials."""
        ranking = self.report.ranking if self.report else ()
        level = self.settings.optimization_level
        spared = sum(layer.precision != self.precision for layer in ranking)
        layers = "every layer" if self.is_all_spared else plural(spared, "layer")
        is_module = bool(self.report.shapes if self.report else self.shapes)
        profiles = max(len(self.shapes), self.options.profiles)
        words = (
            self.precision,
            spared and f"mixed ({layers} in fp16)",
            plural(profiles, "profile") if profiles > 1 or is_module else None,
            self.settings.cuda_graphs and "CUDA graphs",
            level is not None and f"level {level}",
        )
        return ", ".join(word for word in words if isinstance(word, str))

    def __repr__(self) -> str:
        return f"<Trial {self.label}: {'accepted' if self.accepted else self.reason}>"


def trial_cells(trials: Sequence[Trial]) -> dict[str, list[str]]:
    """Return the columns of a table of builds, by heading, less those that are empty."""

    def error(trial: Trial) -> str | None:
        if trial.report is None:
            return None
        accuracy = trial.report.accuracy
        return f"{accuracy.max_abs:.1e}" if accuracy.checks else "unverified"

    def formatted(name: str, show: Callable[[Any], str]) -> list[str | None]:
        values = (getattr(trial, name) for trial in trials)
        return [None if value is None else show(value) for value in values]

    columns = {
        "Plan": formatted("plan_bytes", byte_size),
        "Activations": formatted("activation_bytes", byte_size),
        "Largest error": [*map(error, trials)],
        "Score": formatted("score", "{:.6g}".format),
        "Floor (estimate)": formatted("floor", lambda ms: duration(ms / 1e3)),
        "Latency": formatted("latency", "{:.3g} ms".format),
        "p95": formatted("tail_latency", "{:.3g} ms".format),
        "Samples/s": formatted("throughput", "{:,.0f}".format),
        "Took": formatted("seconds", "{:.1f} s".format),
    }
    return {name: [cell or "" for cell in cells] for name, cells in columns.items() if any(cells)}


def trials_text(trials: Sequence[Trial], chosen: Trial | None, word: str = "best") -> str:
    """Format the trials as a text table, with `word` as the verdict of the chosen one."""
    columns = trial_cells(trials)
    verdicts = [word if t is chosen else "accepted" if t.accepted else t.reason for t in trials]
    rows = zip((t.label for t in trials), *columns.values(), verdicts, strict=True)
    return text_table(("Build", *columns, "Verdict"), list(rows))


@dataclass(repr=False)
class Tuning:
    """The result of `tune`.

    Attributes:
        best: The best module. After an interrupt it is None, if no trial was accepted.
        winner: The trial that it comes from.
        trials: Each with `.precision .shapes .score .plan_bytes .activation_bytes .latency
            .tail_latency .throughput .accepted .reason .seconds .report`. Latencies are in
            milliseconds, and need a GPU.
        baseline: The original's score.
        notes: How the best was chosen, and how the data was read.
        is_interrupted: Whether an interrupt ended it early. The trials so far are kept.
    """

    best: Any = None
    winner: Trial | None = None
    trials: list[Trial] = field(default_factory=list)
    baseline: float | None = None
    max_drop: float = 0.0
    notes: list[str] = field(default_factory=list)
    is_interrupted: bool = False
    flags: list[str] = field(default_factory=list)  # of the line, that no setting records
    defaults: Settings = field(default_factory=Settings)  # which the line need not repeat

    @property
    def line(self) -> str:
        """The magic line that reproduces the winner. Its `$data` stands for your variable."""
        if self.winner is None:
            return ""
        flags = format_flags(self.winner.options, self.defaults)
        return " ".join(["%%trtconvert", *self.flags, *flags])

    @property
    def summary(self) -> str:
        """A sentence that names the winner, and with a metric, one that gives its score."""
        if self.winner is None:
            return f"None of {plural(len(self.trials), 'trial')} was accepted."
        score = (
            f" It scores {self.winner.score:.6g}; the original, {self.baseline:.6g}."
            if self.baseline is not None
            else ""
        )
        return f"Best of {plural(len(self.trials), 'trial')}: {self.winner.label}.{score}"

    def __repr__(self) -> str:
        parts = (self.summary, *self.notes, trials_text(self.trials, self.winner))
        return "\n".join([*parts, *[f"To reproduce: {self.line}"] * bool(self.line)])

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        from nbtrt.widgets.builds_html import tuning_html

        return {"text/plain": repr(self), "text/html": tuning_html(self)}
