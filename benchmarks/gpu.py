"""nbtrt beside eager torch, torch.compile and Torch-TensorRT, at equal precision.

    python -m benchmarks.gpu [--model resnet50] [--batch 8] [--precision fp16] [--cuda-graphs]

Every side gets the same weights in the same dtype, and the same TF32 setting. With no GPU it runs
the CPU preview, and says so.
"""

from __future__ import annotations

import argparse
import importlib.util
from typing import Any

import torch
import torchvision

import nbtrt

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def torch_tensorrt(model: torch.nn.Module, x: torch.Tensor) -> dict[str, Any]:
    if not x.is_cuda or importlib.util.find_spec("torch_tensorrt") is None:
        print("Torch-TensorRT is left out: it needs a GPU, and `pip install torch-tensorrt`.")
        return {}
    library = importlib.import_module("torch_tensorrt")
    return {
        "Torch-TensorRT": library.compile(model, ir="dynamo", inputs=[x], use_explicit_typing=True)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet50", help="a torchvision classifier")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--precision", choices=DTYPES, default="fp32")
    parser.add_argument("--cuda-graphs", action="store_true")
    parser.add_argument("--seconds", type=float, default=10.0)
    options = parser.parse_args()
    device, dtype = "cuda" if torch.cuda.is_available() else "cpu", DTYPES[options.precision]
    torch.backends.fp32_precision = "tf32" if device == "cuda" else "ieee"
    model = torchvision.models.get_model(options.model).eval().to(device, dtype)
    x = torch.randn(options.batch, 3, 224, 224, device=device, dtype=dtype)
    fast = nbtrt.convert(model, x, cuda_graphs=options.cuda_graphs)
    others = torch_tensorrt(model, x)
    print(nbtrt.benchmark(fast, compile=True, baselines=others, seconds=options.seconds))


if __name__ == "__main__":
    main()
