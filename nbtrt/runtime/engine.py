"""One TensorRT plan, and the executor that runs it or previews it."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from typing import Any

import torch

from nbtrt.blueprint import Blueprint
from nbtrt.build import flavours
from nbtrt.build.preflight import Target
from nbtrt.errors import FileError
from nbtrt.runtime.context import LoadedPlan
from nbtrt.runtime.cuda_graphs import CapturingExecutor
from nbtrt.runtime.gpu import TensorRTExecutor
from nbtrt.runtime.preview import MissingKernel, PreviewExecutor
from nbtrt.settings import Settings
from nbtrt.storage.cache import Cache


class Engine:
    """`.plan` is TensorRT's serialised engine, and `.onnx` the graph that it was built from."""

    def __init__(
        self,
        plan: bytes,
        blueprint: Blueprint,
        target: Target,
        settings: Settings,
        activation_bytes: int | None = None,
    ) -> None:
        self.plan, self.blueprint, self.activation_bytes = plan, blueprint, activation_bytes
        self._target, self._settings = target, settings
        self._executor: Any = None
        self.missing_kernel: str | None = None
        self._starting = threading.Lock()

    def __repr__(self) -> str:
        ports = (self.blueprint.inputs, self.blueprint.outputs)
        inputs, outputs = (", ".join(port.name for port in side) for side in ports)
        return f"<Engine ({inputs}) -> ({outputs}), plan of {len(self.plan):,} bytes>"

    @property
    def onnx(self) -> bytes:
        return self.blueprint.graph.to_bytes()

    def write_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write the graph. Over 2 GB, its weights go beside it as `<name>.data`."""
        try:
            self.blueprint.graph.write(path)
        except OSError as error:
            raise FileError(
                f"Cannot write {path}: {error.strerror}. Choose another place."
            ) from None

    def _loaded(self) -> LoadedPlan:
        is_started = isinstance(self._executor, TensorRTExecutor)
        return self._executor.plan if is_started else LoadedPlan(self.plan, self._target)

    def new_executor(self, eager: bool = False) -> Any:
        target, graphs = self._target, self._settings.cuda_graphs
        if target.gpu is None:
            return PreviewExecutor(self.blueprint)
        captures = graphs and not flavours.has_own_cuda_graphs(target.flavour)
        kind = CapturingExecutor if captures else TensorRTExecutor
        return kind(self._loaded(), self.blueprint, Cache(self._settings.cache), graphs, eager)

    def layer_times(self, inputs: Sequence[Any], profile: int, runs: int) -> dict[str, float]:
        cache = Cache(self._settings.cache)
        executor = TensorRTExecutor(self._loaded(), self.blueprint, cache, eager=True)
        return executor.layer_times(inputs, profile if self.blueprint.profiles else 0, runs)

    def start(self) -> Any:
        """The executor, made on first use. Raises MissingKernel if there can be no preview."""
        with self._starting:
            if self._executor is None and self.missing_kernel is None:
                try:
                    self._executor = self.new_executor()
                except MissingKernel as error:
                    self.missing_kernel = str(error)
            if self.missing_kernel is not None:
                raise MissingKernel(self.missing_kernel)
            return self._executor

    def run(self, inputs: Sequence[Any], profile: int) -> list[torch.Tensor]:
        executor = self._executor or self.start()
        return executor.run(inputs, profile if self.blueprint.profiles else 0)

    def twin(self, target: Target | None = None) -> Engine:
        """The same plan with an executor of its own."""
        target = target or self._target
        return Engine(self.plan, self.blueprint, target, self._settings, self.activation_bytes)

    def specialised(self) -> Engine:
        """A twin on the same weights, in which RTX compiles for each shape before running it."""
        twin = self.twin()
        twin._executor = self.new_executor(eager=True) if self._target.gpu else None
        return twin

    def save_kernels(self) -> None:
        if isinstance(self._executor, TensorRTExecutor):
            self._executor.save_kernels()

    def close(self) -> None:
        executor, self._executor = self._executor, None
        if executor is not None:
            executor.close()
