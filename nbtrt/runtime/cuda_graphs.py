"""CUDA graphs for classic TensorRT, which unlike RTX does not capture its own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from nbtrt.runtime.gpu import TensorRTExecutor, allocate


@dataclass
class _Captured:
    key: tuple[Any, ...]
    graph: Any
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]


class CapturingExecutor(TensorRTExecutor):
    """Captures a shape when it comes twice running, and replays until another comes.

    A graph freezes addresses, so inputs are copied in and outputs are copied out.
    """

    _captured: _Captured | None = None

    def _run(self, tensors: list[torch.Tensor], profile: int) -> list[torch.Tensor]:
        key = self._key(tensors, profile)
        if key != self._bound_for or any(-1 in binding.shape for binding in self._outputs):
            self._captured = None
            return super()._run(tensors, profile)
        current = torch.cuda.current_stream()
        captured = self._captured = self._captured or self._capture(key, tensors, profile)
        self._follow_last_run(current)
        for fixed, tensor in zip(captured.inputs, tensors, strict=True):
            fixed.copy_(tensor.detach())
        captured.graph.replay()
        results = [output.clone() for output in captured.outputs]
        self._finished.record(current)
        return results

    def _capture(
        self, key: tuple[Any, ...], tensors: list[torch.Tensor], profile: int
    ) -> _Captured:
        self._finished.synchronize()
        with torch.inference_mode(False):  # later calls write to these from any mode
            inputs = [allocate(x.shape, x.dtype, x.device).copy_(x.detach()) for x in tensors]
            outputs = self._bind(inputs, profile, self._side_stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._side_stream, capture_error_mode="thread_local"):
            self._execute(self._side_stream)
        return _Captured(key, graph, inputs, outputs)
