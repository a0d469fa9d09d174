"""Makes a conversion run on another target, rebuilding the plans that do not fit it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from nbtrt.build.builder import Fault
from nbtrt.build.machine import this_machine
from nbtrt.build.preflight import Target, choose_target
from nbtrt.errors import BuildError, ExecutionError
from nbtrt.job import Job, start_job
from nbtrt.report import SegmentRow
from nbtrt.runtime.converted import Converted
from nbtrt.runtime.engine import Engine
from nbtrt.runtime.program import Program


def moved_to(converted: Converted, device: torch.device) -> Converted:
    is_there = converted.body.device == device == converted.target.device
    if is_there or converted.settings.runtime == "onnxruntime":
        return replace(converted, contract=converted.contract.on(device))
    settings = replace(converted.settings, device=device)
    target = choose_target(this_machine(), settings)
    return retargeted(replace(converted, settings=settings), converted.target.stamp(), target)


def retargeted(converted: Converted, built_for: dict[str, Any], target: Target) -> Converted:
    """`built_for` is the stamp of the present plans."""
    fits = target.can_use_plans_of(built_for)
    rebuilt = 0
    with contextlib.ExitStack() as stack:
        jobs: list[Job] = []

        def swap(engine: Engine) -> Engine:
            nonlocal rebuilt
            if fits:
                twin = engine.twin(target)
                with contextlib.suppress(ExecutionError):  # the stamp does not tell all
                    if target.gpu:
                        twin.start()
                    return twin
            if not jobs:
                jobs.append(stack.enter_context(start_job(converted.settings, target)))
            made = jobs[0].make_engine(engine.blueprint)
            if isinstance(made, Fault):
                raise BuildError(
                    f"{target.builder} cannot rebuild this module's engine for {target.hardware}: "
                    f"{made.words}. Convert the original model on this machine."
                )
            rebuilt += 1
            return made

        moved = converted.twin(swap, target.device)
    report, notices = converted.report, []
    if rebuilt:
        was = f"{built_for['flavour']} {built_for['version']}, {built_for['gpu'] or 'no GPU'}"
        notices.append(
            f"The plans were built for another setup ({was}), so {rebuilt} engine(s) were rebuilt "
            f"from ONNX with {target.builder} for {target.hardware}."
        )
    elif target.flavour == "rtx":
        target = replace(target, capabilities=tuple(built_for["targets"]))
    if report.accuracy.checks and (rebuilt or report.accuracy.executor != target.executor):
        notices.append(f"Accuracy was measured earlier, on {report.accuracy.executor}, not here.")
    if rebuilt:
        report = replace(report, segments=tuple(_resized(report.segments, moved)))
    moved.target = target
    moved.report = replace(
        report,
        builder=target.builder,
        executor=target.executor,
        hardware=target.hardware,
        notices=tuple(dict.fromkeys((*report.notices, *notices))),
    )
    return moved


def _resized(segments: Sequence[SegmentRow], moved: Converted) -> Iterator[SegmentRow]:
    """The rows with the sizes of the rebuilt plans."""
    # Around kept Python, the rows are in another order than the engines.
    engines = iter(moved.body.engines if isinstance(moved.body, Program) else ())
    for row in segments:
        engine = next(engines, None) if row.runs_in == "tensorrt" else None
        if engine is None:
            yield replace(row, activation_bytes=None)
        else:
            yield replace(
                row, plan_bytes=len(engine.plan), activation_bytes=engine.activation_bytes
            )
