"""Chooses the flavour and the executor, or says what to install, before any long step."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace

import torch

from nbtrt.backend import trial
from nbtrt.backend.cuda_errors import TAKE_ANOTHER_TORCH
from nbtrt.backend.flavours import THIS_GPU
from nbtrt.backend.machine import Gpu, Machine
from nbtrt.backend.target import DEFAULT_TARGETS, Target
from nbtrt.core.errors import MachineError, OptionError
from nbtrt.core.settings import RTX_TARGETS, Settings
from nbtrt.core.version import NEWEST_TORCH

_OR_PREVIEW = 'Or pass runtime="onnxruntime" (--runtime onnxruntime) for the CPU preview.'
_OLDEST_FOR = {"fp8": "8.9", "int4": "8.0"}  # compute capabilities
_DRIVER_FOR = {12: 525, 13: 580}


def choose_target(
    machine: Machine,
    settings: Settings,
    dtypes: Set[torch.dtype] = frozenset(),
    model_device: torch.device | None = None,
) -> Target:
    """Choose the flavour of TensorRT and the device, or raise an error that names the cure.

    `dtypes` are those in which the engines' products would run.
    """
    return for_formats(_target(machine, settings, dtypes, model_device), {settings.precision})


def for_formats(target: Target, formats: Set[str]) -> Target:
    """Restrict the target to GPUs that have these number formats, such as "fp8".

    Raises if this GPU, or one in `target_gpus`, lacks a format. Left to itself, RTX builds FP8 for
    capability 8.9 alone.
    """
    for name in sorted(formats & _OLDEST_FOR.keys()):
        oldest, instead = _OLDEST_FOR[name], 'precision="int8" (--precision int8)'
        needs = f"{name.upper()} needs compute capability {oldest} or later"
        if target.gpu and float(target.gpu.capability_text) < float(oldest):
            raise MachineError(
                f"{needs}, and this is {target.hardware}. Convert the float model with {instead}."
            )
        able = tuple(each for each in RTX_TARGETS if float(each) >= float(oldest))
        listed = (each for each in target.capabilities if each != THIS_GPU)
        if unable := [each for each in listed if float(each) < float(oldest)]:
            raise OptionError(
                f"{needs}, and target_gpus has {unable[0]}. Choose among {', '.join(able)}, or "
                f"use {instead}."
            )
        if target.flavour == "rtx" and not target.capabilities and able != DEFAULT_TARGETS:
            target = replace(target, capabilities=able)
    return target


def _target(
    machine: Machine,
    settings: Settings,
    dtypes: Set[torch.dtype],
    model_device: torch.device | None,
) -> Target:
    device = as_device(settings.device)
    wants_gpu = settings.runtime == "tensorrt" or (device is not None and device.type == "cuda")
    if settings.runtime == "onnxruntime" or not (machine.has_nvidia_hardware or wants_gpu):
        return _preview_target(machine, settings)
    if not machine.has_nvidia_hardware:
        raise MachineError(
            "TensorRT runs plans only on an NVIDIA GPU, and this machine has none. Leave out "
            "runtime= and device= (--runtime, --device) to build here and check in the CPU preview."
        )
    _check_torch(machine)
    index = _gpu_index(device, model_device)
    if index >= len(machine.gpus):
        raise MachineError(
            f"There is no cuda:{index}; torch sees {len(machine.gpus)} GPU(s). "
            'Pass device="cuda:0" (--device cuda:0).'
        )
    gpu = machine.gpus[index]
    flavour = settings.flavour
    if flavour == "auto":
        usable_classic = "classic" in machine.tensorrt and _major(machine) >= 10
        flavour = "classic" if usable_classic or machine.is_jetson else "rtx"
    _check_gpu(machine, gpu, flavour)
    _check_installation(machine, flavour)
    if flavour == "classic" and settings.target_gpus:
        raise OptionError(
            "Classic TensorRT builds only for the GPU at hand. Leave out target_gpus, or pass "
            'flavour="rtx" (--flavour rtx).'
        )
    capabilities = sorted({gpu.capability_text, *settings.target_gpus}) if flavour == "rtx" else []
    _check_precision(machine, dtypes, capabilities, gpu)
    version, device = machine.tensorrt[flavour].version, torch.device("cuda", index)
    target = Target(flavour, version, device, gpu, tuple(capabilities), machine.system)
    is_listed = flavour == "classic" or gpu.capability_text in RTX_TARGETS
    return target if is_listed else _for_an_unlisted_gpu(machine, settings, target)


def _for_an_unlisted_gpu(machine: Machine, settings: Settings, target: Target) -> Target:
    """Return a target for this GPU alone, if a trial engine works on it; otherwise raise.

    RTX may still build for the GPU at hand, as for an H100, though NVIDIA does not say so.
    """
    target = replace(target, capabilities=(THIS_GPU,))
    if problem := trial.problem_with(target):
        raise MachineError(
            f"TensorRT-RTX has no target for {target.hardware}. Run: {_classic_line(machine)}\n"
            f"It was tried on this GPU all the same: {problem}"
        )
    if settings.target_gpus:
        raise OptionError(
            f"A TensorRT-RTX plan for {target.hardware} can serve no other kind of GPU. Leave out "
            'target_gpus, or build for those with runtime="onnxruntime" (--runtime onnxruntime).'
        )
    return target


def as_device(device: object) -> torch.device | None:
    """Return the user's `device=` as a CPU or CUDA `torch.device`, or None if it is None."""
    try:
        found = None if device is None else torch.device(device)  # type: ignore[call-overload]
    except (RuntimeError, TypeError):
        found = torch.device("meta")
    if found is not None and found.type not in ("cpu", "cuda"):
        raise OptionError(f'device must be "cpu", "cuda" or "cuda:N"; got {device!r}.')
    return found


def _gpu_index(device: torch.device | None, model_device: torch.device | None) -> int:
    named = (
        d.index for d in (device, model_device) if d and d.type == "cuda" and d.index is not None
    )
    return next(named, torch.cuda.current_device() if torch.cuda.is_initialized() else 0)


def _major(machine: Machine) -> int:
    return int(machine.tensorrt["classic"].version.split(".")[0])


def _cuda(machine: Machine) -> int:
    return min(machine.torch_cuda or 13, machine.driver_cuda or 13)


def _classic_line(machine: Machine) -> str:
    return f"pip install tensorrt-cu{_cuda(machine)}"


def _preview_target(machine: Machine, settings: Settings) -> Target:
    if settings.flavour == "classic":
        raise MachineError(
            "Classic TensorRT needs a GPU even to build, so the CPU preview cannot use it. "
            'Pass flavour="rtx" (--flavour rtx).'
        )
    if "rtx" not in machine.tensorrt:
        if machine.system == "Darwin":
            raise MachineError(
                "There is no TensorRT for macOS, so nothing can be built here. Convert on Linux or "
                "Windows, which need no GPU for that."
            )
        raise MachineError("Building with no GPU needs TensorRT-RTX. Run: pip install tensorrt-rtx")
    version = machine.tensorrt["rtx"].version
    targets = tuple(sorted(set(settings.target_gpus)))
    return Target("rtx", version, torch.device("cpu"), None, targets, machine.system)


def _check_torch(machine: Machine) -> None:
    if machine.gpus:
        return
    if machine.is_jetson:
        problem = "This torch cannot use the Jetson's GPU. Install NVIDIA's torch for your JetPack."
    elif machine.driver_cuda is None:
        problem = (
            "This machine has an NVIDIA GPU but no working driver. Install driver 580 or later "
            "(in Docker, start the container with --gpus all) until nvidia-smi lists the GPU."
        )
    elif machine.torch_cuda is None:
        cure = (
            f"Run: pip install --force-reinstall torch=={NEWEST_TORCH}"
            if machine.driver_cuda >= 13 and machine.system == "Linux"  # what PyPI's torch needs
            else f"Take a CUDA {machine.driver_cuda} build of torch from pytorch.org."
        )
        problem = f"This machine has an NVIDIA GPU, but torch is a CPU-only build. {cure}"
    elif machine.torch_cuda > machine.driver_cuda:
        problem = (
            f"torch is built for CUDA {machine.torch_cuda}, but the driver stops at CUDA "
            f"{machine.driver_cuda}. Update the driver to "
            f"{_DRIVER_FOR.get(machine.torch_cuda, 580)} or later, or take a CUDA 12 build of "
            "torch from pytorch.org."
        )
    else:
        problem = (
            "This machine has an NVIDIA GPU, but torch sees none. Check CUDA_VISIBLE_DEVICES and "
            "nvidia-smi, then restart the kernel."
        )
    raise MachineError(f"{problem}\n{_OR_PREVIEW}")


def _check_gpu(machine: Machine, gpu: Gpu, flavour: str) -> None:
    card = f"{gpu.name} (capability {gpu.capability_text})"
    if gpu.capability < (7, 0):
        raise MachineError(
            f"No TensorRT from 10 on supports {card}. Use a newer GPU.\n{_OR_PREVIEW}"
        )
    if gpu.capability < (7, 5) and not machine.is_jetson:
        version = machine.tensorrt.get("classic")
        numbers = tuple(map(int, version.version.split(".")[:2])) if version else (0, 0)
        if flavour == "rtx" or not (10, 0) <= numbers <= (10, 4):
            lacks = not machine.torch_has_kernels_for(gpu)
            raise MachineError(
                f'{card} needs TensorRT 10.4 or older. Run: pip install "tensorrt-cu12<10.5"'
                + (
                    f"\nThis torch has no kernels for it either. {TAKE_ANOTHER_TORCH}"
                    if lacks
                    else ""
                )
            )
    if not machine.torch_has_kernels_for(gpu):
        raise MachineError(
            f"This torch has no kernels for {card}, only for {', '.join(machine.torch_kernels)}. "
            f"{TAKE_ANOTHER_TORCH}\n{_OR_PREVIEW}"
        )
    has_classic = machine.is_jetson or ("classic" in machine.tensorrt and _major(machine) >= 10)
    is_listed = gpu.capability_text in RTX_TARGETS and not machine.is_jetson
    if flavour == "rtx" and has_classic and not is_listed:
        raise MachineError(
            f'TensorRT-RTX has no target for {card}. Pass flavour="classic" (--flavour classic).'
        )


def _check_installation(machine: Machine, flavour: str) -> None:
    package = "tensorrt-rtx" if flavour == "rtx" else "tensorrt"
    found = machine.tensorrt.get(flavour)
    if found is None or (flavour == "classic" and _major(machine) < 10):
        if machine.is_jetson:
            raise MachineError(
                "A Jetson needs TensorRT 10 from JetPack 6.1 or later. Run: sudo apt install "
                "python3-libnvinfer, and create the environment with --system-site-packages."
            )
        state = f"{found.version} is too old" if found else "is not installed"
        raise MachineError(f"{package} {state}. Run: pip install -U {package}-cu{_cuda(machine)}")
    if found.cuda and machine.driver_cuda and found.cuda > machine.driver_cuda:
        wheel = f"{package}-cu{found.cuda}"
        raise MachineError(
            f"{package} is built for CUDA {found.cuda}, but the driver stops at CUDA "
            f"{machine.driver_cuda}. Run: pip uninstall -y {package} {wheel} {wheel}-bindings "
            f"{wheel}-libs && pip install {package}-cu{machine.driver_cuda}"
        )


def _check_precision(
    machine: Machine, dtypes: Set[torch.dtype], targets: list[str], gpu: Gpu
) -> None:
    if gpu.capability < (8, 0) and torch.bfloat16 in dtypes:
        raise MachineError(
            f'{gpu.name} has no bfloat16. Pass a float32 model and precision="fp16" '
            "(--precision fp16)."
        )
    if "7.5" in targets and torch.float32 in dtypes:
        raise MachineError(
            "On capability 7.5 (T4, RTX 20 series) TensorRT-RTX refuses float32 matrix products. "
            f'Pass precision="fp16" (--precision fp16), or run: {_classic_line(machine)}'
        )
