"""The peak rates of common GPUs. docs/methods.md says where each figure is from."""

from __future__ import annotations

import numbers
import re
from dataclasses import dataclass, fields

from nbtrt.core.errors import OptionError, did_you_mean


@dataclass(frozen=True)
class Gpu:
    """A GPU's peak rates, for the floor. A rate that is left out is the next wider format's.

    Attributes:
        name: What reports call it.
        bandwidth: Of its memory, in GB/s.
        fp32: The CUDA cores' dense rate, in TFLOP/s.
        tf32: The tensor cores' rate, likewise.
        fp16: The same, and for bf16.
        int8: The same, and for FP8.

    Example:
        >>> fast.report.floor(nbtrt.Gpu("mine", bandwidth=448, fp32=19, fp16=77)) < 1e-3
        True
    """

    name: str
    bandwidth: float
    fp32: float
    tf32: float | None = None
    fp16: float | None = None
    int8: float | None = None

    def __post_init__(self) -> None:
        for each in fields(self)[1:]:
            value = getattr(self, each.name)
            is_rate = isinstance(value, numbers.Real) and 0 < float(value) < 1e6
            if not (is_rate or (value is None and each.default is None)):
                unit = "GB/s, such as 1555" if each.name == "bandwidth" else "TFLOP/s, such as 19.5"
                raise OptionError(f"{each.name} must be in {unit}; got {value!r:.60}.")

    def rate(self, precision: str) -> float:
        """Return the FLOPs a second of a product in this precision, or in "tf32"."""
        half = self.fp16 or self.tf32 or self.fp32
        # INT4 weights are widened first, and FP8 is as fast as INT8 wherever it exists.
        rates = dict.fromkeys(("fp16", "bf16", "int4"), half) | {"tf32": self.tf32 or self.fp32}
        rates |= dict.fromkeys(("int8", "fp8"), self.int8 or half)
        return 1e12 * rates.get(precision, self.fp32)


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("T4", 320, 8.1, None, 65, 130),
        Gpu("A10", 600, 31.2, 62.5, 125, 250),
        Gpu("A30", 933, 10.3, 82.5, 165, 330),
        Gpu("A40", 696, 37.4, 74.8, 149.7, 299.3),
        Gpu("A100", 1555, 19.5, 156, 312, 624),
        Gpu("A100 80GB", 2039, 19.5, 156, 312, 624),
        Gpu("L4", 300, 30.3, 60, 121, 242),
        Gpu("L40S", 864, 91.6, 183, 362, 733),
        Gpu("H100", 3350, 67, 494.5, 989, 1979),
        Gpu("H200", 4800, 67, 494.5, 989, 1979),
        Gpu("RTX 3090", 936, 35.6, 35.6, 142, 284),
        Gpu("RTX 4090", 1008, 82.6, 82.6, 330.3, 660.6),
        Gpu("Jetson AGX Orin", 204.8, 5.32, 21.3, 42.5, 85),
        Gpu("Jetson Orin Nano Super", 102, 2.1, 8.4, 16.8, 33.5),
    )
}
USUAL_GPU = GPUS["A10"]  # its rates lie in the middle; it ranks things when no GPU is named
_FILLERS = ("nvidia", "geforce", "tesla", "jetson", "rtx", "sxm", "sxm4", "hbm3")


def _key(name: str) -> str:
    words = re.findall(r"[a-z0-9]+", name.lower().replace("rtx", "rtx "))
    return "".join(word for word in words if word not in _FILLERS)


_BY_KEY = {_key(name): gpu for name, gpu in GPUS.items()}
_BY_KEY |= {"a10040gb": GPUS["A100"], "h10080gb": GPUS["H100"]}


def gpu_named(gpu: str | Gpu) -> Gpu:
    """Return the GPU of that name, however it is spelt, or raise OptionError."""
    if isinstance(gpu, Gpu):
        return gpu
    if found := _BY_KEY.get(_key(str(gpu))):
        return found
    raise OptionError(
        f"There are no peak rates for {gpu!r:.60}.{did_you_mean(str(gpu), GPUS)} Known GPUs: "
        f"{', '.join(GPUS)}. For another, pass nbtrt.Gpu(name, bandwidth=, fp32=, fp16=)."
    )


def gpu_for(hardware: str) -> Gpu:
    """Return the GPU that a report's `hardware` names, or else the usual one."""
    return _BY_KEY.get(_key(re.split(r"[(,]", hardware)[0]), USUAL_GPU)
