"""Accelerates whole programs on trained weights: python -m benchmarks.programs [NAME ...]"""

from __future__ import annotations

import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import nbtrt
from tests.cases import programs  # noqa: F401 (it fills PROGRAMS)
from tests.cases.program import PROGRAMS
from tests.helpers import assert_close_results


def counted(calls: Callable[[Any], Any], subject: Any) -> tuple[Any, int]:
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        return calls(subject), counter.get_total_flops()


def run(name: str) -> str:
    program, started = PROGRAMS[name](), time.perf_counter()
    fast = nbtrt.accelerate(program.subject, program.examples, cache=False)
    seconds = time.perf_counter() - started
    (ours, left), (theirs, flops) = (counted(program.inside, x) for x in (fast, program.subject))
    assert_close_results(ours, theirs)
    report = nbtrt.analyze(fast)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert_close_results(program.outside(fast), program.outside(program.subject))
    parts = ", ".join(f"{part.name} ({part.engines})" for part in report.parts)
    notices = (notice for notice in report.notices if "Attention is unfused" not in notice)
    return "\n    ".join(
        [
            f"{name:20} right  {left / flops:.1%} of FLOPs in torch  {seconds:.0f} s  {parts}",
            *notices,
            *(f"missed inside: {miss.part}: {miss.problem}" for miss in report.misses),
        ]
    )


if __name__ == "__main__":
    transformers.utils.logging.disable_progress_bar()
    transformers.utils.logging.set_verbosity_error()
    for chosen in sys.argv[1:] or PROGRAMS:
        print(run(chosen), flush=True)
