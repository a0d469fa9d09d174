"""ONNX's own node tests, as the installed onnx generates them: python -m benchmarks.onnx_nodes

With a number N, it takes every Nth; with words, those whose names have one.
"""

from __future__ import annotations

import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx.backend.test.case.node import collect_testcases

import nbtrt
from nbtrt.backend.builder import shared_worker
from nbtrt.backend.machine import this_machine
from nbtrt.backend.preflight import choose_target
from nbtrt.core.errors import first_line
from nbtrt.core.settings import Settings
from nbtrt.core.structure import tensors_in

_RANDOM = ("bernoulli", "training_dropout")  # two runs of ONNX Runtime differ, too


def arrays(values: Any) -> list[np.ndarray] | None:
    """None if torch cannot hold one."""
    found = [
        onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values
    ]
    if not all(isinstance(x, np.ndarray | np.generic) for x in found):
        return None
    is_held = (x.dtype.kind in "biuf" and x.dtype.isbuiltin == 1 for x in found)
    return [np.array(x) for x in found] if all(is_held) else None


def cases(words: list[str]) -> Iterator[tuple[str, bytes, list[np.ndarray], list[np.ndarray]]]:
    """Those that ONNX Runtime runs and torch can hold, with ONNX Runtime's results."""
    onnxruntime.set_default_logger_severity(4)
    for case in sorted(collect_testcases(), key=lambda case: case.name):
        inputs, expected = map(arrays, case.data_sets[0])
        is_wanted = not words or any(word in case.name for word in words)
        if inputs is None or expected is None or not is_wanted:
            continue
        try:
            session = onnxruntime.InferenceSession(model := case.model.SerializeToString())
            names = (port.name for port in session.get_inputs())
            results = session.run(None, dict(zip(names, inputs, strict=True)))
        except Exception:  # its exceptions share no base
            continue
        if not any(word in case.name for word in _RANDOM):
            yield case.name, model, inputs, results


def outcome(path: Path, inputs: list[np.ndarray], expected: list[np.ndarray]) -> tuple[str, str]:
    try:
        fast = nbtrt.convert(path, inputs, tf32=False)
        results = tensors_in(fast(*map(torch.from_numpy, inputs)))
    except nbtrt.NbtrtError as error:
        return "refused", " ".join(str(error).split())[:300]
    except Exception as error:
        return "raw error", f"{type(error).__name__}: {first_line(error)}"
    for ours, theirs in zip(results, expected, strict=True):
        rtol = 1e-2 if theirs.dtype == np.float16 else 1e-3
        ours = ours.cpu().numpy()
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol, rtol / 10, True):
            return "wrong", ""
    outside = [f"{row.op}: {row.reason}" for row in fast.report.ops if not row.in_engine]
    return ("split", outside[0]) if outside else ("whole", "")


def main() -> None:
    stride = next((int(word) for word in sys.argv[1:] if word.isdecimal()), 1)
    counts: Counter[str] = Counter()
    target = choose_target(this_machine(), Settings())
    with tempfile.TemporaryDirectory() as folder, shared_worker(target), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        chosen = list(cases([word for word in sys.argv[1:] if not word.isdecimal()]))[::stride]
        for name, model, inputs, expected in chosen:
            (path := Path(folder, "model.onnx")).write_bytes(model)
            kind, why = outcome(path, inputs, expected)
            counts[kind] += 1
            if kind != "whole":
                print(f"{name}: {kind}. {why}", flush=True)
    right, total = counts["whole"] + counts["split"], counts.total()
    shares = f"{right / total:.1%} right, {counts['whole'] / total:.1%} whole"
    print(f"Of {total}: {shares}. {dict(counts)}")


if __name__ == "__main__":
    main()
