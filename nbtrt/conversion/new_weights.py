"""Reads the weights for a refit, from a model, a state dict or a checkpoint, and checks them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import safetensors.torch
import torch
from torch import nn

from nbtrt.core import log_capture
from nbtrt.core.errors import FileError, OptionError, did_you_mean, first_line
from nbtrt.core.files import as_path
from nbtrt.frontends.model_files import members_of
from nbtrt.frontends.torch import callables
from nbtrt.ir.selection import mutable_weights
from nbtrt.sandbox.callable_module import holder_of_modules
from nbtrt.sandbox.places import weights_of
from nbtrt.sandbox.rebinding import is_same_memory
from nbtrt.sandbox.search import modules_by_every_path, modules_in
from nbtrt.sandbox.views import is_dense

Weights = dict[str, torch.Tensor]
_NESTED = ("state_dict", "model_state_dict", "model")  # where a trainer's checkpoint has them
_KEPT = "The engines are as they were."


def outer_modules(subject: Any) -> dict[str, nn.Module]:
    """Return the outermost modules of a model or a pipeline, by the prefix of their weights."""
    found = modules_in(holder_of_modules(subject), outermost=True)
    return {f"{path}." * bool(path): module for path, module in found.items()}


def weights_in(subject: Any, with_all_buffers: bool = False) -> Weights:
    """Return the state dict of a model or a pipeline, with its own tensors and not aliases."""
    return {
        prefix + name: tensor
        for prefix, module in outer_modules(subject).items()
        for name, tensor in (
            weights_of(module) if with_all_buffers else module.state_dict(keep_vars=True)
        ).items()
        if isinstance(tensor, torch.Tensor)
    }


def differ(weights: Weights, original: Any, mutable: Sequence[str]) -> bool:
    """Return whether a model with mutable weights has others than these in the rest."""
    if not mutable:
        return False
    own, live = (
        weights_in(original),
        mutable_weights(mutable, modules_by_every_path(holder_of_modules(original))),
    )
    return own.keys() != weights.keys() or not all(
        id(x) in live or not is_dense(x) or x.equal(weights[name].detach().to(x))
        for name, x in own.items()
    )


def load_into(subject: Any, weights: Weights) -> None:
    """Load checked weights by `load_state_dict`, so that the model's own hooks run."""
    for prefix, module in outer_modules(subject).items():
        own = {n.removeprefix(prefix): x for n, x in weights.items() if n.startswith(prefix)}
        module.load_state_dict(own, strict=False)


def new_weights(source: Any, built: Weights, is_original: bool = False) -> Weights:
    """Return the source's tensor for each of the `built` ones, or raise and name the culprit."""
    given = _aligned(_read(source), built)
    tied = {id(x): given[name] for name, x in built.items() if name in given}
    # A checkpoint holds tied weights once.
    found = {name: given.get(name, tied.get(id(x))) for name, x in built.items()}
    unknown = [name for name in given if name not in built]
    if missing := [name for name, x in found.items() if x is None]:
        cure = "Pass the whole state dict; for a part of it, load that into the model and refit."
        raise OptionError(
            f"The new weights lack {_some(missing)}.{did_you_mean(missing[0], unknown)} "
            f"{'The model has other layers now: convert it anew.' if is_original else cure} {_KEPT}"
        )
    if unknown:
        raise OptionError(
            f"The new weights have {_some(unknown)}, which the converted model lacks. For a model "
            f"with other layers, convert again. {_KEPT}"
        )
    weights = {name: checked(name, found[name], old) for name, old in built.items()}
    _refuse_broken_ties(weights, built)
    return weights


def _refuse_broken_ties(weights: Weights, built: Weights) -> None:
    first = dict[int, str]()
    for name, old in built.items():
        other = first.setdefault(id(old), name)
        if weights[name] is not weights[other] and not weights[name].equal(weights[other]):
            raise OptionError(
                f"{name} and {other} differ, but are tied in the converted model. Convert the "
                f"model without that tie. {_KEPT}"
            )


def _some(names: list[str]) -> str:
    return names[0] + f" and {len(names) - 1} more" * (len(names) > 1)


def checked(name: str, new: Any, old: torch.Tensor) -> torch.Tensor:
    """Return `new` if it can take the place of `old`, or raise."""
    if not isinstance(new, torch.Tensor) or new.is_meta:
        kind = "on the meta device" if torch.is_tensor(new) else f"a {type(new).__name__}"
        raise OptionError(f"{name} is {kind}. Pass a tensor with values. {_KEPT}")
    if new.shape != old.shape:
        raise OptionError(
            f"{name} has the shape {list(new.shape)}, and was built as {list(old.shape)}. A refit "
            f"changes only values: convert this model anew. {_KEPT}"
        )
    if is_dense(new) and is_dense(old) and old.is_floating_point():
        _check_finite(name, new.detach().to(old.dtype), old)
    return new


def _check_finite(name: str, new: torch.Tensor, old: torch.Tensor) -> None:
    """Raise if a weight has NaN, or an inf that is no mask's or observer's from before."""
    wide = new.float() if new.itemsize == 1 else new
    if wide.sum().isfinite() or wide.isfinite().all():  # the first takes one pass and no memory
        return
    # `old` may share the new values, so it excuses NaN only in a buffer that has its own.
    is_marker = not (isinstance(old, nn.Parameter) or is_same_memory(old, new))
    has_nan = wide.isnan().any() and not (is_marker and old.float().isnan().any())
    if has_nan or (wide.isinf().any() and not old.float().isinf().any()):
        raise OptionError(
            f"{name} holds {'NaN' if has_nan else 'inf'}, as after training has diverged. Go back "
            f"to an earlier checkpoint. {_KEPT}"
        )


def _read(source: Any) -> Mapping[str, Any]:
    if isinstance(source, str | os.PathLike):
        source = _checkpoint_at(source)
    if isinstance(source, torch.export.ExportedProgram):
        return source.state_dict
    if isinstance(source, Mapping) and not modules_in(source):
        inner = (source[key] for key in _NESTED if isinstance(source.get(key), Mapping))
        state = next(inner, source)
        return {str(k): x for k, x in state.items() if not str(k).endswith("_extra_state")}
    if not modules_in(holder_of_modules(source)):
        raise OptionError(
            "refit takes a torch model, a state dict or the path of a checkpoint; got "
            f"{type(source).__name__}."
        )
    return weights_in(source)


def _checkpoint_at(place: str | os.PathLike[str]) -> Any:
    path = as_path(place)
    if path.suffix.lower() == ".pt2":
        with log_capture.collect([]):
            return callables.read_program(path)
    if "constants.pkl" in members_of(path):
        return callables.read_script(path)
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # from zip, pickle or safetensors
        why = error.strerror if isinstance(error, OSError) and error.strerror else first_line(error)
        raise FileError(
            f"Cannot read the checkpoint {path}: {why:.120}. Pass a file of tensors alone, or load "
            "it yourself and pass the state dict."
        ) from None


def _aligned(given: Mapping[str, Any], built: Weights) -> dict[str, Any]:
    """Match the names past wrappers, such as DataParallel, Lightning or a converted function."""
    given = {name.replace("_orig_mod.", ""): x for name, x in given.items()}
    options = [dict(given)]
    options += ({prefix + n: x for n, x in given.items()} for prefix in _prefixes(built, given))
    options += (
        {n.removeprefix(prefix): x for n, x in given.items() if n.startswith(prefix)}
        for prefix in _prefixes(given, built)
    )
    matches = [len(each.keys() & built.keys()) for each in options]
    # A checkpoint may hold a teacher beside its student, and only the user can choose.
    is_clear = matches.count(max(matches)) == 1
    return options[matches.index(max(matches)) if is_clear else 0]


def _prefixes(longer: Mapping[str, Any], shorter: Mapping[str, Any]) -> list[str]:
    """Return what stands before the longest of the `shorter` names, wherever one ends in that."""
    tail = max(shorter, key=len, default="")
    return [name.removesuffix(tail) for name in longer if name.endswith(f".{tail}")]
