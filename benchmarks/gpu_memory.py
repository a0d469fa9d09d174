"""What a conversion holds in torch's CUDA allocator: python -m benchmarks.gpu_memory [NAME ...]

It runs on the simulated device, whose allocator is torch's own. TensorRT's memory is not counted.
"""

from __future__ import annotations

import sys
from typing import Any

from tests import simulated_gpu

STAND_IN = simulated_gpu.start()
_MOST_RESULTS = 3  # the model's own, and that of the checks of values


def measure(name: str, mismatch: bool) -> str:
    import torch

    import nbtrt
    from tests.devices.memory import measured
    from tests.trained import WORKLOADS

    work = WORKLOADS[name]()
    model, example = work.model.cuda(), {key: x.cuda() for key, x in work.example.items()}
    culprit = "Tanh" if "input_ids" in example else "MaxPool"

    def spoil(spec: Any, results: list[torch.Tensor]) -> list[torch.Tensor]:
        # Not the engines that expose their values, so that the search has to bisect.
        is_hit = mismatch and spec.graph.has(culprit) and len(results) <= _MOST_RESULTS
        return [y * (1 + is_hit) if y.is_floating_point() else y for y in results]

    STAND_IN.spoil = spoil
    with measured(model) as forward, torch.no_grad():
        model(**example)
    with measured(model) as shares:
        fast = nbtrt.convert(model, (), example, precision="fp16", cache=False)
    if (fast.report.builds > 1) != mismatch:
        raise RuntimeError(f"It took {fast.report.builds} builds, so this measures another case.")
    return (
        f"{name}, {'a' if mismatch else 'no'} mismatch: {shares.peak:.2f} times the weights at the "
        f"peak and {shares.left:.2f} afterwards; {forward.peak:.2f} in one forward pass of torch's"
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or ("resnet50", "minilm"):
        for mismatch in (False, True):
            print(measure(name, mismatch), flush=True)
