"""The result of a conversion, without the `nn.Module` around it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from nbtrt.build.preflight import Target
from nbtrt.report import Report
from nbtrt.runtime.contract import Contract
from nbtrt.runtime.engine import Engine
from nbtrt.runtime.program import Program, Watcher
from nbtrt.runtime.stitched import Stitched
from nbtrt.settings import Settings


@dataclass(eq=False)
class Converted:
    contract: Contract
    body: Program | Stitched
    report: Report
    target: Target
    settings: Settings
    attributes: dict[str, Any] = field(default_factory=dict)  # the source's plain ones
    source: Any = None  # what it can be converted from again; a loaded module has none

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(args, kwargs)

    def run(self, args: Any, kwargs: Any, watch: Watcher | None = None) -> Any:
        tensors, profile, point = self.contract.admit(args, kwargs)
        if isinstance(self.body, Stitched):
            return self.body.run(args, kwargs, tensors, watch)
        return self.body(tensors, profile, point, watch)

    def twin(
        self,
        swap: Callable[[Engine], Engine] = lambda engine: engine,
        device: torch.device | None = None,
    ) -> Converted:
        """A copy with state of its own. `swap` gives its engines; by default they are shared."""
        contract = self.contract.on(device) if device else self.contract
        return replace(self, contract=contract, body=self.body.twin(swap, device))
