"""The plain route that nbtrt is measured against: torch.onnx.export, then NVIDIA's builder."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorrt_rtx as trt
import torch
import torchvision
import transformers

from nbtrt import chatter

LOGGER = trt.Logger(trt.Logger.ERROR)


@dataclass
class Workload:
    model: torch.nn.Module
    inputs: dict[str, torch.Tensor]
    shapes: dict[str, str]
    other_shapes: dict[str, str]
    low: tuple[int, ...]
    high: tuple[int, ...]


def resnet50() -> Workload:
    torch.manual_seed(0)
    return Workload(
        torchvision.models.resnet50().eval(),
        {"x": torch.randn(4, 3, 224, 224)},
        {"x": "1:4:8,3,224,224"},
        {"x": "1:4:16,3,224,224"},
        (1, 3, 224, 224),
        (8, 3, 224, 224),
    )


def minilm() -> Workload:
    torch.manual_seed(0)
    transformers.utils.logging.disable_progress_bar()
    ids = torch.randint(1000, (4, 32))
    return Workload(
        transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval(),
        {"input_ids": ids, "attention_mask": torch.ones_like(ids)},
        {"input_ids": "batch=1:4:8,seq=2:32:128", "attention_mask": "batch,seq"},
        {"input_ids": "batch=1:4:16,seq=2:64:256", "attention_mask": "batch,seq"},
        (1, 2),
        (8, 128),
    )


WORKLOADS: dict[str, Callable[[], Workload]] = {"resnet50": resnet50, "minilm": minilm}


def plain(work: Workload) -> Any:
    axes = {i: torch.export.Dim.AUTO for i, low in enumerate(work.low) if low != work.high[i]}
    with chatter.collect([]):
        program: Any = torch.onnx.export(
            work.model, tuple(work.inputs.values()), dynamic_shapes=(axes,) * len(work.inputs)
        )
    builder = trt.Builder(LOGGER)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser, profile = trt.OnnxParser(network, LOGGER), builder.create_optimization_profile()
    assert parser.parse(program.model_proto.SerializeToString())
    for name, example in work.inputs.items():
        profile.set_shape(name, work.low, tuple(example.shape), work.high)
    config.add_optimization_profile(profile)
    plan = builder.build_serialized_network(network, config)
    assert plan is not None
    return plan
