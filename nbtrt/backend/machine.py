"""Finds out what this machine has: GPUs, a driver, torch's CUDA build and TensorRT."""

from __future__ import annotations

import contextlib
import functools
import platform
import re
from dataclasses import dataclass, field
from pathlib import Path

import torch

from nbtrt.backend import flavours
from nbtrt.core import log_capture

_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"


@dataclass(frozen=True)
class Gpu:
    """A GPU that torch can use."""

    name: str
    capability: tuple[int, int]

    @property
    def capability_text(self) -> str:
        """The compute capability as text, such as "8.6"."""
        return ".".join(map(str, self.capability))


@dataclass(frozen=True)
class Machine:
    """The facts from which a `Target` is chosen. Tests describe other machines with it."""

    has_nvidia_hardware: bool = False
    gpus: tuple[Gpu, ...] = ()  # those that torch can use
    driver_cuda: int | None = None  # the newest CUDA major version that the driver runs
    torch_cuda: int | None = None
    tensorrt: dict[str, flavours.Installation] = field(default_factory=dict)
    is_jetson: bool = False
    system: str = "Linux"
    torch_kernels: tuple[str, ...] = ()  # as in "sm_86" or "compute_90"; none if not known

    def torch_has_kernels_for(self, gpu: Gpu) -> bool:
        """Return whether this build of torch can run on the GPU; True if that is not known.

        Machine code serves later cards of its major version; PTX serves every later card.
        """
        found = (re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", each) for each in self.torch_kernels)
        kinds = [(m[1], (int(m[2]), int(m[3]))) for m in found if m]
        return not kinds or any(
            oldest <= gpu.capability and (kind == "compute" or oldest[0] == gpu.capability[0])
            for kind, oldest in kinds
        )


def this_machine() -> Machine:
    """Inspect the GPUs, the driver, torch and TensorRT, and return what is found."""
    with log_capture.collect([]):  # torch warns of a bad driver; the preflight says more
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = tuple(
        Gpu(torch.cuda.get_device_name(i), torch.cuda.get_device_capability(i))
        for i in range(count)
    )
    is_jetson = Path("/etc/nv_tegra_release").exists()
    driver_cuda, driver_gpus = _ask_driver()
    return Machine(
        has_nvidia_hardware=bool(gpus or driver_gpus or is_jetson or _has_nvidia_card()),
        gpus=gpus,
        driver_cuda=driver_cuda,
        torch_cuda=int(torch.version.cuda.split(".")[0]) if torch.version.cuda else None,
        tensorrt=flavours.installed(),
        is_jetson=is_jetson,
        system=platform.system(),
        torch_kernels=tuple(torch.cuda.get_arch_list()) if gpus else (),
    )


@functools.cache
def _ask_driver() -> tuple[int | None, int]:
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            return pynvml.nvmlSystemGetCudaDriverVersion() // 1000, pynvml.nvmlDeviceGetCount()
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None, 0


@functools.cache
def _has_nvidia_card() -> bool:
    """Return whether there is an NVIDIA card, even if its driver is missing or broken."""
    for device in Path("/sys/bus/pci/devices").glob("*"):
        with contextlib.suppress(OSError):
            is_nvidia = (device / "vendor").read_text().strip() == _NVIDIA_VENDOR
            if is_nvidia and (device / "class").read_text().startswith(_DISPLAY_CLASS):
                return True
    return Path("/dev/nvidia0").exists()
