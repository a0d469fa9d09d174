"""The error along the model, to show where a result starts to go wrong."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from nbtrt.capture.snapshot import reference_mode
from nbtrt.errors import OptionError
from nbtrt.graph import Op
from nbtrt.job import start_job
from nbtrt.onnx_file.source import OnnxSource
from nbtrt.planning.subject import Subject
from nbtrt.planning.whole import WholeConversion
from nbtrt.runtime.converted import Converted
from nbtrt.runtime.interpreter import Values, run_graph
from nbtrt.runtime.program import Program
from nbtrt.runtime.stitched import Stitched
from nbtrt.source import Source
from nbtrt.structure import tensors_in
from nbtrt.verify.compare import compare_tensors
from nbtrt.verify.diagnosis import Replay, exposed
from nbtrt.verify.reference import outcome_of
from nbtrt.verify.tolerance import DEFAULTS, Tolerance, arithmetic


@dataclass(frozen=True)
class LayerError:
    """How far the last result of one run of a module is from torch's."""

    module: str
    op: str
    source: str
    max_abs: float
    relative: float  # the error's norm over the result's
    diverges: bool  # beyond the default tolerance of the precision, or a stricter one of the user's


def error_by_module(converted: Converted, source: Source) -> list[LayerError]:
    if isinstance(source, OnnxSource):
        raise OptionError(
            "An ONNX file has no torch submodules. See .report.accuracy for its outputs."
        )
    settings = replace(converted.settings, resize_example=True)
    with start_job(settings, converted.target) as job:
        with job.stage("capture"):
            subject = Subject.of(source.at_home(), settings, converted.contract.space)
        if isinstance(converted.body, Stitched):
            name = arithmetic(settings, source.dtypes, converted.target.gpu is not None)
            return _by_part(converted.body, subject, DEFAULTS[name])
        # The plan is made again, from the cache, to get engines that show their insides.
        conversion = WholeConversion(job, subject)
        program = conversion.run().body
        assert isinstance(program, Program)
        with job.stage("verify"):
            return _by_op(conversion, program)


def _row(
    place: tuple[str, str, str], actual: torch.Tensor, expected: torch.Tensor, *limits: Tolerance
) -> LayerError | None:
    found = [
        compare_tensors("", actual, expected, limit, limit.inner_slack(expected))
        for limit in limits
    ]
    if found[0][0] is None or not expected.is_floating_point():
        return None
    a, b = (x.double().cpu().nan_to_num(0, 0, 0) for x in (actual, expected))
    relative = float((a - b).norm() / b.norm().clamp(min=1e-30))
    return LayerError(*place, found[0][0].max_abs, relative, any(mismatch for _, mismatch in found))


def _by_op(conversion: WholeConversion, program: Program) -> list[LayerError]:
    sample = next(iter(conversion.checklist))
    profile = conversion.subject.space.profile_for(sample.point)
    replay = Replay(exposed(program, conversion.planner), sample, profile)
    rows: list[LayerError] = []

    def compare_results(op: Op, values: Values, sizes: dict[str, Any]) -> None:
        name = next((name for name in op.results if name in replay.values), None)
        if name is None or op.site is None:
            return
        place = (op.site.module, op.site.op, op.site.line.source)
        if row := _row(
            place,
            replay.values[name],
            values[name],
            conversion.verifier.rounding,
            conversion.verifier.tolerance,
        ):
            if rows and rows[-1].module == row.module and not rows[-1].diverges:
                rows.pop()
            rows.append(row)

    with reference_mode():
        run_graph(
            program.graph,
            list(sample.call.tensors.values()),
            sample.point,
            program.device,
            compare_results,
        )
    return rows


def _by_part(body: Stitched, subject: Subject, tolerance: Tolerance) -> list[LayerError]:
    def results_of(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
        seen: list[tuple[str, torch.Tensor]] = []
        for path in body.parts:

            def note(_: Any, __: Any, result: Any, path: str = path) -> None:
                seen.extend((path, tensor.clone()) for tensor in tensors_in(result))

            module.get_submodule(path).register_forward_hook(note)
        outcome_of(module, subject.example.call.moved(body.device))
        return seen

    actual, expected = results_of(body.twin().module), results_of(body.plain_module())
    pairs = zip(actual, expected, strict=False)
    rows = (_row((path, "", ""), a, b, tolerance) for (path, a), (_, b) in pairs)
    return [row for row in rows if row]
