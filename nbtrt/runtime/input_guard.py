"""Checks each call against what the module was converted for."""

from __future__ import annotations

import inspect
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch

from nbtrt.core.calls import Call, argument_names, dtype_name, frozen_copy, same_value
from nbtrt.core.errors import InputError
from nbtrt.core.structure import LEAF, TreeSpec, flatten
from nbtrt.shapes.mismatch import explain_mismatch
from nbtrt.shapes.ranges import Point
from nbtrt.shapes.space import ShapeSpace

CheckedCall = tuple[list[torch.Tensor], int, Point]  # the tensors, their profile, and the sizes
_REMEMBERED = 4096


@dataclass(eq=False)
class InputGuard:
    """The form, dtypes, devices and sizes that a call must have. It remembers those it passed."""

    signature: inspect.Signature
    layouts: dict[str, TreeSpec]  # of each argument that the example passed
    frozen: dict[str, Any]  # the leaves that are not tensors
    dtypes: dict[str, torch.dtype]
    space: ShapeSpace
    devices: tuple[torch.device, ...] = (torch.device("cpu"),)
    key_order: list[str] | None = None  # set if the model reads a dict in order
    _bindings: dict[object, Any] = field(default_factory=dict, init=False)
    _accepted: dict[object, tuple[int, Point]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self._paths = [p for name, layout in self.layouts.items() for p in layout.paths(name)]
        self._tensor_places = [i for i, path in enumerate(self._paths) if path in self.dtypes]
        self._frozen_places = [(i, p) for i, p in enumerate(self._paths) if p in self.frozen]

    @classmethod
    def of(cls, call: Call, space: ShapeSpace, devices: Sequence[torch.device]) -> InputGuard:
        return cls(
            call.signature,
            {name: flatten(value)[1] for name, value in call.arguments.items()},
            {p: frozen_copy(x) for p, x in call.leaves.items() if not isinstance(x, torch.Tensor)},
            {path: tensor.dtype for path, tensor in call.tensors.items()},
            space,
            tuple(dict.fromkeys([torch.device("cpu"), *devices])),
        )

    def on(self, device: torch.device) -> InputGuard:
        return replace(self, devices=tuple(dict.fromkeys([torch.device("cpu"), device])))

    def call_with(self, tensors: Sequence[torch.Tensor]) -> Call:
        """A call of the example's form on these tensors."""
        given = self.frozen | dict(zip(self.dtypes, tensors, strict=True))
        leaves = (given[path] for path in self._paths)
        arguments = {name: layout.build(leaves) for name, layout in self.layouts.items()}
        positional = [
            name
            for name in arguments
            if "." in name or (name in self.signature.parameters and self._is_positional(name))
        ]
        args = tuple(arguments.pop(name) for name in positional)
        return Call(self.signature, args, arguments)

    def _is_positional(self, name: str) -> bool:
        kind = self.signature.parameters[name].kind
        has_rest = any("." in other for other in self.layouts)
        return kind is inspect.Parameter.POSITIONAL_ONLY or (
            has_rest and kind is inspect.Parameter.POSITIONAL_OR_KEYWORD
        )

    def check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CheckedCall:
        form = (len(args), *kwargs)
        wanted, extra = self._bindings.get(form) or self._bind(form)
        given = (*args, *kwargs.values())
        for place, name, default in extra:
            if not same_value(given[place], default):
                self._refuse_change(name, given[place], default)
        leaves: list[Any] = []
        for place, name, layout, default in wanted:
            value = default if place is None else given[place]
            if layout is LEAF:
                leaves.append(value)
            elif not layout.collect(value, leaves):
                self._refuse_nesting(name, value)
        for place, path in self._frozen_places:
            if not same_value(leaves[place], self.frozen[path]):
                self._refuse_change(path, leaves[place], self.frozen[path])
        if self.key_order:
            self._check_order(Call(self.signature, args, kwargs), self.key_order)
        tensors = [leaves[place] for place in self._tensor_places]
        try:
            key = tuple([(x.shape, x.dtype, x.device, x.layout) for x in tensors])
        except (AttributeError, RuntimeError):
            key = None
        return tensors, *(self._accepted.get(key) or self._accept(key, tensors))

    def _bind(self, form: tuple[Any, ...]) -> tuple[list[Any], list[Any]]:
        """Where each argument of the example stands in a call of this form, and what is new."""
        places = {n: i for i, n in enumerate(argument_names(self.signature, form[0], form[1:]))}
        defaults = {name: p.default for name, p in self.signature.parameters.items()}
        absent = inspect.Parameter.empty
        wanted = [
            (places.get(n), n, lay, defaults.get(n, absent)) for n, lay in self.layouts.items()
        ]
        extra = [
            (i, n, defaults.get(n, absent)) for n, i in places.items() if n not in self.layouts
        ]
        self._bindings[form] = wanted, extra
        return wanted, extra

    @staticmethod
    def _check_order(call: Call, wanted: list[str]) -> None:
        given = call.key_order
        if [p for p in given if p in wanted] != [p for p in wanted if p in given]:
            raise InputError(
                f"The call holds {', '.join(given)}, but the model's result depends on the order "
                f"of those keys, and it was converted for {', '.join(wanted)}. Keep that order."
            )

    def _refuse_change(self, name: str, came: object, frozen: object) -> NoReturn:
        if isinstance(came, torch.Tensor):
            cure = f"Convert again with a tensor for {name} in the example call"
            cure += f", and --shape {name} SPEC if its shape varies."
        else:
            cure = f"Convert again with {name}={_shown(came)} in the example call"
            is_number = isinstance(came, int | float) and not isinstance(came, bool)
            cure += f", or pass {name} as a tensor so that it can vary." if is_number else "."
        raise InputError(
            f"{name} is {_shown(came)}, but the module was converted with {name} "
            f"{_shown(frozen)}, and only tensors can change. {cure}"
        )

    def _refuse_nesting(self, name: str, value: Any) -> NoReturn:
        came = ", ".join(flatten(value)[1].paths(name)) or "nothing"
        raise InputError(
            f"{name} holds {came}, but the module was converted for "
            f"{', '.join(self.layouts[name].paths(name)) or 'an empty one'}. Pass the same "
            "structure, or convert again with this one in the example call."
        )

    def _accept(self, key: object, tensors: list[Any]) -> tuple[int, Point]:
        for (name, dtype), tensor in zip(self.dtypes.items(), tensors, strict=True):
            self._check_tensor(name, tensor, dtype)
        shapes = {name: tuple(x.shape) for name, x in zip(self.dtypes, tensors, strict=True)}
        point = self.space.point_of(shapes)
        if point is None:
            raise InputError(*explain_mismatch(self.space, shapes))
        if len(self._accepted) >= _REMEMBERED:
            self._accepted.clear()
        accepted = self._accepted[key] = self.space.profile_for(point), point
        return accepted

    def _check_tensor(self, name: str, tensor: Any, dtype: torch.dtype) -> None:
        if (
            not isinstance(tensor, torch.Tensor)
            or tensor.layout is not torch.strided
            or tensor.is_nested
        ):
            raise InputError(
                f"{name} is {_shown(tensor)}, but the module was converted for a dense "
                f"{dtype_name(dtype)} tensor. Pass one, or convert again with this call."
            )
        if tensor.dtype is not dtype:
            raise InputError(
                f"{name} is {dtype_name(tensor.dtype)}, but the module was converted for "
                f"{dtype_name(dtype)}. Pass {name}.to({dtype}), or convert again with such an "
                "example. --precision sets what runs inside, and leaves input dtypes alone."
            )
        if tensor.device not in self.devices:
            allowed = " or ".join(map(str, self.devices))
            raise InputError(
                f"{name} is on {tensor.device}, but the module takes tensors on {allowed}. Move it "
                "there, or convert for another GPU with device= (--device)."
            )


def _shown(value: Any) -> str:
    if value is inspect.Parameter.empty:
        return "left out"
    if isinstance(value, torch.Tensor):
        return "a tensor" if value.layout is torch.strided and not value.is_nested else "not dense"
    return reprlib.repr(value) if len(repr(value)) < 60 else f"a {type(value).__name__}"
