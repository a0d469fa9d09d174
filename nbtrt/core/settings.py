"""The options of a conversion, checked once. Imports nothing heavy: the magics use it."""

from __future__ import annotations

import math
import numbers
import pkgutil
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from nbtrt.core.errors import OptionError, did_you_mean
from nbtrt.core.limits import MAX_PROFILES


def _recipe_names() -> tuple[str, ...]:
    """List the precision recipes, widest first, by file name: importing them would import torch."""
    folder = Path(__file__).parents[1] / "precision" / "recipes"
    names = (found.name for found in pkgutil.iter_modules([str(folder)]) if found.name[0] != "_")
    return tuple(sorted(names, key=lambda n: (-int(re.sub(r"\D", "", n)), n[:2] != "fp", n)))


CHOICES = {
    "precision": _recipe_names(),
    "runtime": ("auto", "tensorrt", "onnxruntime"),
    "flavour": ("auto", "rtx", "classic"),
}
RTX_TARGETS = ("7.5", "8.0", "8.6", "8.9", "12.0", "12.1")
_ALIASES = {
    "precision": {
        "float32": "fp32",
        "float16": "fp16",
        "half": "fp16",
        "bfloat16": "bf16",
        "float8": "fp8",
        "float8_e4m3fn": "fp8",
    },
    "flavour": {"tensorrt_rtx": "rtx", "tensorrt-rtx": "rtx", "tensorrt": "classic"},
}


def _option(default: Any, kind: str, takes: str, help: str, has_config: bool = False) -> Any:
    """Declare an option with its flag. `has_config` lets `%config TRTMagics` set its default."""
    return field(
        default=default,
        metadata={"kind": kind, "takes": takes, "help": help, "has_config": has_config},
    )


@dataclass(frozen=True)
class Settings:
    """The table of `convert`'s options, less its data. Its docstring explains each.

    The signature of `convert`, the flags and `%config TRTMagics` are all made from these fields.
    The help of a switch that is on by default describes its --no- form.
    """

    resize_example: bool = _option(
        False, "switch", "", "derive an example if this one is outside the shapes"
    )
    input_values: tuple[str, ...] = _option(
        (), "list", "NAME=SPEC", "ranges for an ONNX input whose values are a shape"
    )
    narrow_float64: bool = _option(False, "switch", "", "read an ONNX file's float64 as float32")
    precision: str = _option("fp32", "text", "P", "fp32, fp16, bf16, int8, fp8 or int4", True)
    fp32_ops: tuple[Any, ...] = _option((), "list", "OPS", "ops to pin to float32")
    fp32_modules: tuple[Any, ...] = _option((), "list", "MODULES", "submodules to pin to float32")
    tf32: bool = _option(True, "switch", "", "forbid TF32 in float32 products", True)
    fallback: bool = _option(
        True, "switch", "", "raise, listing every blocker, in place of using torch", True
    )
    torch_ops: tuple[Any, ...] = _option(
        (), "list", "OPS", "ops to keep in torch, as in aten.sort,aten.gelu"
    )
    torch_modules: tuple[Any, ...] = _option(
        (), "list", "MODULES", "submodules to keep in torch: paths, globs or classes"
    )
    mutable: tuple[str, ...] = _option(
        (), "list", "NAMES", "parameters that stay inputs of the engine, as in *lora_*"
    )
    verify: bool = _option(True, "switch", "", "skip the comparison with the original", True)
    check_values: bool = _option(
        True, "switch", "", "do not check indices, asserts and magnitudes in each call", True
    )
    rtol: float | None = _option(None, "number", "X", "relative tolerance", True)
    atol: float | None = _option(None, "number", "X", "absolute tolerance", True)
    cache: bool = _option(True, "switch", "", "neither read nor write the cache on disk", True)
    runtime: str = _option(
        "auto", "text", "R", "auto, tensorrt or onnxruntime (the CPU preview)", True
    )
    flavour: str = _option("auto", "text", "F", "auto, rtx or classic", True)
    device: Any = _option(None, "text", "D", "the GPU to build for and run on, as in cuda:1", True)
    workspace: int | None = _option(
        None, "bytes", "SIZE", "the builder's scratch memory limit, as in 2G", True
    )
    optimization_level: int | None = _option(
        None, "number", "N", "0 to 5; higher builds longer", True
    )
    target_gpus: tuple[str, ...] = _option(
        (), "list", "CAPS", "more compute capabilities for an RTX plan, as in 8.6,8.9", True
    )
    cuda_graphs: bool = _option(False, "switch", "", "replay each engine as a CUDA graph", True)
    timeout: float | None = _option(
        None, "number", "SECONDS", "stop a parse or build that takes longer", True
    )

    def __post_init__(self) -> None:
        for name in CHOICES:
            object.__setattr__(self, name, choice(name, getattr(self, name)))
        object.__setattr__(self, "input_values", _named_specs(self.input_values))
        for name in _names_of_kind("list"):
            object.__setattr__(self, name, _as_tuple(getattr(self, name)))
        object.__setattr__(self, "target_gpus", tuple(map(_capability, self.target_gpus)))
        for name in _names_of_kind("switch"):
            if getattr(self, name) not in (True, False):
                raise OptionError(f"{name} must be True or False; got {getattr(self, name)!r}.")
        self._check_number("rtol", numbers.Real, 0, math.inf, "a number, 0 or more")
        self._check_number("atol", numbers.Real, 0, math.inf, "a number, 0 or more")
        self._check_number("timeout", numbers.Real, 1e-9, 1e6, "a positive number of seconds")
        self._check_number("workspace", numbers.Integral, 1, 2**62, "a positive number of bytes")
        self._check_number("optimization_level", numbers.Integral, 0, 5, "0 to 5")

    def _check_number(self, name: str, kind: Any, low: float, high: float, expected: str) -> None:
        value = getattr(self, name)
        if value is None:
            return
        if not isinstance(value, kind) or isinstance(value, bool) or not low <= value <= high:
            raise OptionError(f"{name} must be {expected}; got {value!r}.")
        object.__setattr__(self, name, int(value) if kind is numbers.Integral else float(value))


def _names_of_kind(kind: str) -> list[str]:
    return [each.name for each in fields(Settings) if each.metadata["kind"] == kind]


def choice(name: str, value: Any) -> str:
    """Return the standard spelling of an option's value, or raise if it is not among `CHOICES`."""
    word = str(value).strip().lower().removeprefix("torch.")
    word = _ALIASES.get(name, {}).get(word, word)
    if word not in CHOICES[name]:
        raise OptionError(
            f"{name} must be one of {', '.join(CHOICES[name])}; got {value!r}."
            + did_you_mean(word, CHOICES[name])
        )
    return word


def _as_tuple(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    # A Sequential and an op's packet of overloads are iterable, yet each is one entry.
    single = isinstance(value, str) or callable(value) or not isinstance(value, Iterable)
    return (value,) if single else tuple(value)


def _named_specs(value: Any) -> tuple[str, ...]:
    """Return `input_values` as NAME=SPEC strings.

    A flag's list comes cut at every comma, also those inside a spec, so such pieces are joined
    again.
    """
    if isinstance(value, Mapping):
        value = [f"{name}={spec}" for name, spec in value.items()]
    specs: list[str] = []
    for piece in map(str, _as_tuple(value)):
        if "=" not in piece and not specs:
            raise OptionError(f"input_values takes NAME=SPEC, as in size=8:32:64; got {piece!r}.")
        specs.append(piece if "=" in piece else f"{specs.pop()},{piece}")
    return tuple(specs)


def _capability(value: Any) -> str:
    digits = str(value).lower().removeprefix("sm").lstrip("_").replace(".", "")
    capability = f"{digits[:-1]}.{digits[-1:]}"
    if capability not in RTX_TARGETS:
        raise OptionError(
            f"target_gpus takes the compute capabilities {', '.join(RTX_TARGETS)}; got {value!r}."
        )
    return capability


@dataclass(frozen=True)
class Options:
    """The keywords of `convert` or `accelerate`, checked as far as they can be without a model."""

    settings: Settings = field(default_factory=Settings)
    shapes: Any = None
    calibration: Any = None
    on_miss: str = "torch"  # for a call that no engine of an accelerated object takes
    profiles: int = 1  # how many an accelerated object's parts may learn from their calls

    def __post_init__(self) -> None:
        if self.on_miss not in ("torch", "raise"):
            raise OptionError(f'on_miss must be "torch" or "raise"; got {self.on_miss!r:.60}.')
        if not (type(self.profiles) is int and 1 <= self.profiles <= MAX_PROFILES):
            raise OptionError(f"profiles must be 1 to {MAX_PROFILES}; got {self.profiles!r:.60}.")

    def changed(self, **keywords: Any) -> Options:
        """Return these options with the user's keywords applied. An unknown one is an error."""
        own = {name: value for name, value in keywords.items() if name in DATA_OPTIONS}
        others = {name: value for name, value in keywords.items() if name not in own}
        known = [each.name for each in fields(Settings)]
        if unknown := [name for name in others if name not in known]:
            hint = did_you_mean(unknown[0], [*known, *DATA_OPTIONS])
            raise OptionError(f"There is no option {unknown[0]}.{hint}")
        return replace(self, settings=replace(self.settings, **others), **own)


DATA_OPTIONS = tuple(each.name for each in fields(Options) if each.name != "settings")


def parse_bytes(text: str, name: str) -> int:
    """Parse a size such as 512M or 2G, in powers of 1024. `name` is the option, for errors."""
    match = re.fullmatch(r"\s*([0-9]{1,19}(?:\.[0-9]{1,9})?)\s*(?:([kmgt])i?)?b?\s*", text.lower())
    if not match:
        raise OptionError(f"{name} must be a number of bytes, such as 512M or 2G; got {text!r}.")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))
