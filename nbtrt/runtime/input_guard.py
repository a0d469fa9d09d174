"""Checks each call against what the module was converted for."""

from __future__ import annotations

import inspect
import operator
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

import torch

from nbtrt.core.calls import (
    Autocast,
    Call,
    argument_names,
    carrier_of,
    current_autocast,
    dtype_name,
    number_kind,
)
from nbtrt.core.devices import CPU, main_device
from nbtrt.core.errors import GuardError, InputError, LengthError, SizeError
from nbtrt.core.structure import LEAF, TreeSpec, flatten, picker, same_value, tensors_in
from nbtrt.runtime.fillers import Filler
from nbtrt.sandbox.holders import holders_of
from nbtrt.sandbox.state import Fingerprint
from nbtrt.shapes.mismatch import explain_mismatch
from nbtrt.shapes.ranges import Point
from nbtrt.shapes.space import ShapeSpace

_MOST_LISTED = 8  # leaves of an argument, in a message
_REMEMBERED = 4096
_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
_Accepted = tuple[int, Point, torch.device | None, bool]  # as in a `CheckedCall`
_FACTS = operator.attrgetter("shape", "dtype", "device", "layout", "is_nested", "__class__")
_ALL_BUT_SHAPE = operator.itemgetter(slice(1, None))
_UNCHANGING = (type(None), int, float, str, bytes, type, torch.dtype, torch.device)


class CheckedCall(NamedTuple):
    """A call that has passed its guard: its tensors in order, its profile and its sizes."""

    tensors: Sequence[torch.Tensor]
    profile: int
    point: Point
    objects: list[Any] | None = None  # its containers and leaves, if the model changes any
    # Where the caller has what the example had on the model's main device; None if that is nothing.
    device: torch.device | None = None
    staying: frozenset[int] = frozenset()  # the indices of the other tensors
    has_subclasses: bool = False  # of Tensor, which may carry more than numbers

    @classmethod
    def as_it_comes(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CheckedCall:
        """Wrap a call that no guard has passed, for kept Python to run."""
        tensors = list(tensors_in((args, kwargs)))
        return cls(tensors, 0, {}, device=main_device(tensors) if tensors else None)


@dataclass(eq=False)
class InputGuard:
    """The form, dtypes, devices and sizes that a call must have. It remembers those it passed."""

    signature: inspect.Signature
    layouts: dict[str, TreeSpec]  # of each argument that the example passed
    frozen: dict[str, Any]  # the leaves that are not tensors
    dtypes: dict[str, torch.dtype]
    space: ShapeSpace
    devices: tuple[torch.device, ...] = (CPU,)
    key_order: list[str] | None = None  # set if the model reads a dict in order
    autocast: Autocast | None = ()  # None if any will do
    gives_objects: bool = False  # the program fills or returns the caller's own objects
    numbers: frozenset[str] = frozenset()  # Python numbers that are inputs
    fillers: tuple[Filler, ...] = ()
    # The inputs that the example had elsewhere than on the model's main device, such as lengths.
    elsewhere: dict[str, torch.device] = field(default_factory=dict)
    _bindings: dict[object, Any] = field(default_factory=dict, init=False)
    _accepted: dict[object, _Accepted] = field(default_factory=dict, init=False)
    _kinds: dict[object, tuple[torch.device | None, bool]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self._paths_in = {name: layout.paths(name) for name, layout in self.layouts.items()}
        self._owners = {path: name for name, paths in self._paths_in.items() for path in paths}
        self._paths = [path for paths in self._paths_in.values() for path in paths]
        self._tensors_among = picker([i for i, p in enumerate(self._paths) if p in self.dtypes])
        self._frozen_places = [(i, p) for i, p in enumerate(self._paths) if p in self.frozen]
        self._number_places = [(i, p) for i, p in enumerate(self._paths) if p in self.numbers]
        self._prints = {p: Fingerprint(x) for p, x in self.frozen.items() if holders_of(x)}
        self._frozen_among = picker([place for place, _ in self._frozen_places])
        self._last_frozen: Sequence[Any] | None = None
        self._is_flat = all(layout is LEAF for layout in self.layouts.values())
        self._staying = frozenset(i for i, p in enumerate(self.dtypes) if p in self.elsewhere)

    @classmethod
    def of(
        cls, call: Call, space: ShapeSpace, main: torch.device, engines: torch.device
    ) -> InputGuard:
        """Make a guard for calls like this one.

        `main` is the model's main device, and `engines` that of its engines.
        """
        return cls(
            call.signature,
            {name: flatten(value)[1] for name, value in call.arguments.items()},
            {p: x for p, x in call.leaves.items() if not isinstance(x, torch.Tensor)},
            {path: tensor.dtype for path, tensor in call.tensors.items()},
            space,
            autocast=call.autocast,
            numbers=call.numbers,
            elsewhere={path: x.device for path, x in call.tensors.items() if x.device != main},
        ).on(main, engines)

    def on(self, *devices: torch.device) -> InputGuard:
        """Return a guard that takes tensors on these devices, the CPU, and those in `elsewhere`."""
        return replace(
            self, devices=tuple(dict.fromkeys([CPU, *devices, *self.elsewhere.values()]))
        )

    def also_on(self, main: torch.device | None, engines: torch.device) -> InputGuard:
        """Return a guard for the model once `main` is its main device; this one, if it will do."""
        return self if main is None or main in self.devices else self.on(main, engines)

    def placed(self, call: Call, main: torch.device) -> Call:
        """Return the call with its tensors moved to where a model on `main` takes them."""
        tensors = call.tensors.items()
        return call.with_tensors(x.to(self.elsewhere.get(path, main)) for path, x in tensors)

    def call_with(self, tensors: Sequence[torch.Tensor]) -> Call:
        """Make a call of the example's form from these tensors."""
        given = self.frozen | dict(zip(self.dtypes, tensors, strict=True))
        leaves = (given[path] for path in self._paths)
        arguments = {name: layout.build(leaves) for name, layout in self.layouts.items()}
        positional = [
            name
            for name in arguments
            if "." in name or (name in self.signature.parameters and self._is_positional(name))
        ]
        args = tuple(arguments.pop(name) for name in positional)
        return Call(self.signature, args, arguments, self.autocast or (), numbers=self.numbers)

    def _is_positional(self, name: str) -> bool:
        kind = self.signature.parameters[name].kind
        has_rest = any("." in other for other in self.layouts)
        return kind is inspect.Parameter.POSITIONAL_ONLY or (
            has_rest and kind is inspect.Parameter.POSITIONAL_OR_KEYWORD
        )

    def check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CheckedCall:
        """Take a call apart into its tensors and sizes, or raise InputError if it does not fit."""
        form = (len(args), *kwargs)
        wanted, extra = self._bindings.get(form) or self._bind(form)
        given = (*args, *kwargs.values())
        for place, name, default in extra:
            if not same_value(given[place], default):
                self._refuse_change(name, given[place], default)
        if self._is_flat and not (self.fillers or self.gives_objects):
            leaves = [default if at is None else given[at] for at, _, default in wanted]
            return self._check_leaves(leaves, None, args, kwargs)
        values = {name: default if at is None else given[at] for at, name, default in wanted}
        if not self.fillers:
            return self._check(values, {}, args, kwargs)
        try:  # most calls have their cache, and telling an empty one takes time
            return self._check(*self._filled(values, False), args, kwargs)
        except SizeError:
            raise
        except InputError:
            return self._check(*self._filled(values, True), args, kwargs)

    def _check(
        self, values: dict[str, Any], absent: dict[str, Any], args: Any, kwargs: dict[str, Any]
    ) -> CheckedCall:
        leaves: list[Any] = []
        objects: list[Any] | None = [] if self.gives_objects else None
        for name, layout in self.layouts.items():
            value, start = values[name], len(objects or ())
            if layout is LEAF and objects is None:
                leaves.append(value)
            elif not layout.collect(value, leaves, objects):
                self._refuse_nesting(name, value)
            if objects and absent.get(name) is not None:
                objects[start] = absent[name]  # the caller's empty cache is the one to fill
        return self._check_leaves(leaves, objects, args, kwargs)

    def _check_leaves(
        self, leaves: list[Any], objects: list[Any] | None, args: Any, kwargs: dict[str, Any]
    ) -> CheckedCall:
        if self._frozen_places:
            self._check_frozen(leaves)
        if self.key_order:
            self._check_order(Call(self.signature, args, kwargs), self.key_order)
        for place, path in self._number_places:
            leaves[place] = self._carrier(path, leaves[place])
        tensors = self._tensors_among(leaves)
        try:
            key: Any = (*map(_FACTS, tensors),)
            accepted = self._accepted.get(key)
        except (AttributeError, RuntimeError, TypeError):
            key = accepted = None
        profile, point, device, has_subclasses = accepted or self._accept(key, tensors)
        if self.autocast is not None and current_autocast() != self.autocast:
            self._check_autocast(self.autocast, tensors)
        return CheckedCall(tensors, profile, point, objects, device, self._staying, has_subclasses)

    def _check_frozen(self, leaves: list[Any]) -> None:
        """Raise unless each leaf that is no tensor equals the example's."""
        given, last = self._frozen_among(leaves), self._last_frozen
        if last is not None and all(map(operator.is_, given, last)):
            return
        for (_, path), leaf in zip(self._frozen_places, given, strict=True):
            if not (same_value(leaf, self.frozen[path]) or self._is_like(path, leaf)):
                self._refuse_change(path, leaf, self.frozen[path])
        if all(isinstance(leaf, _UNCHANGING) for leaf in given):
            self._last_frozen = given

    def _carrier(self, path: str, value: Any) -> torch.Tensor:
        kind = float if self.dtypes[path].is_floating_point else int
        if number_kind(value) is not kind:
            wanted = "a float" if kind is float else "an int, 0 or more"
            raise InputError(f"{path} is {_value_text(value)}, but it was converted for {wanted}.")
        return carrier_of(value)

    def _filled(
        self, values: dict[str, Any], with_objects: bool
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the arguments with fillers in place of absent ones, and what those replaced."""
        values, absent = dict(values), {}
        leaves: dict[str, Any] = {}

        def other(path: str) -> torch.Tensor:
            name = self._owners[path]
            found: list[Any] = []
            if path not in leaves and self.layouts[name].collect(values[name], found):
                leaves.update(zip(self._paths_in[name], found, strict=True))
            tensor = leaves.get(path)
            if not isinstance(tensor, torch.Tensor) or tensor.dim() != len(self.space.axes[path]):
                raise InputError(
                    f"{path} must be a tensor with {len(self.space.axes[path])} axes, as it was "
                    "at the conversion.",
                    "Pass one, or convert again with this call.",
                )
            return tensor

        for filler in self.fillers:
            name = filler.argument
            if filler.causal_for and filler.causal_for not in absent:
                continue
            if (with_objects or filler.absent is None) and filler.applies_to(values[name]):
                tensors = filler.tensors(self.dtypes, other, main_device(map(other, filler.read)))
                made = self.frozen | dict.fromkeys(self.numbers, 0) | tensors
                absent[name] = filler.absent if filler.absent is None else values[name]
                values[name] = self.layouts[name].build(map(made.get, self._paths_in[name]))
        return values, absent

    def _is_like(self, path: str, value: Any) -> bool:
        """Return whether an object has the same contents as the example's.

        The example's is held as a copy, so that a later change to the caller's is seen as one.
        """
        if type(value) is type(self.frozen[path]) is torch.Generator:
            return True  # a model that draws from it keeps its Python, and gets the caller's
        return path in self._prints and Fingerprint(value) == self._prints[path]

    def _check_autocast(self, converted: Autocast, tensors: Sequence[torch.Tensor]) -> None:
        kind = "cuda" if any(x.is_cuda for x in tensors) else "cpu"
        now, then = (dict(each).get(kind) for each in (current_autocast(), converted))
        if now is not then:
            now_text, then_text = (
                f"under autocast to {dtype_name(d)}" if d else "without autocast"
                for d in (now, then)
            )
            raise GuardError(
                f"The module is called {now_text}, but was converted {then_text}.",
                "Convert and call under the same autocast; --precision sets what runs inside.",
            )

    def _bind(self, form: tuple[Any, ...]) -> tuple[list[Any], list[Any]]:
        """Locate the example's arguments in a call of this form, and list those that are new."""
        places = {n: i for i, n in enumerate(argument_names(self.signature, form[0], form[1:]))}
        defaults = {name: p.default for name, p in self.signature.parameters.items()}
        absent = inspect.Parameter.empty
        wanted = [(places.get(n), n, defaults.get(n, absent)) for n in self.layouts]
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
                f"of those keys, and it was converted for {', '.join(wanted)}.",
                "Keep that order.",
            )

    def _refuse_change(self, name: str, came: object, frozen: object) -> NoReturn:
        if type(came) is type(frozen) and holders_of(came):
            raise InputError(
                f"{name} has changed since the conversion, and only tensors can change.",
                "Convert again with it as it is now, or pass what varies as tensors.",
            )
        if came is inspect.Parameter.empty:
            raise InputError(
                f"This call has no {name}, and the example passed one.",
                "Pass it, or convert again with a call that leaves it out.",
            )
        if isinstance(came, torch.Tensor):
            cure = f"Convert again with a tensor for {name} in the example call"
            cure += f", and --shape {name} SPEC if its shape varies."
        else:
            cure = f"Convert again with {name}={_value_text(came)} in the example call"
            is_number = isinstance(came, int | float) and not isinstance(came, bool)
            cure += f", or pass {name} as a tensor so that it can vary." if is_number else "."
        raise InputError(
            f"{name} is {_value_text(came)}, but the module was converted with {name} "
            f"{_value_text(frozen)}, and only tensors can change.",
            cure,
        )

    def _refuse_nesting(self, name: str, value: Any) -> NoReturn:
        layout = self.layouts[name]
        came, built = flatten(value)[1].paths(name), layout.paths(name)
        is_length = layout.kind is type(value) is list and len(value) not in (0, len(layout.items))
        gap = f"holds {', '.join(came) or 'nothing'}, but the module was converted for "
        gap += ", ".join(built) or "an empty one"
        if len(built) > _MOST_LISTED and (odd := sorted({*came} ^ {*built})):
            verb = "holds" if odd[0] in came else "lacks"
            gap = f"{verb} {odd[0]}, unlike the one that the module was converted for"
        raise (LengthError if is_length else InputError)(
            f"{name} {gap}.",
            "Pass the same structure, or convert again with this one in the example call.",
        )

    def _accept(self, key: Any, tensors: Sequence[Any]) -> _Accepted:
        """Check tensors whose facts have not been seen together, and remember them."""
        kinds = None if key is None else (*map(_ALL_BUT_SHAPE, key),)
        if (place := self._kinds.get(kinds)) is None:  # in decoding, only the shapes are new
            for (name, dtype), tensor in zip(self.dtypes.items(), tensors, strict=True):
                self._check_tensor(name, tensor, dtype)
            moving = [x for index, x in enumerate(tensors) if index not in self._staying]
            is_plain = _PLAIN.issuperset(map(type, tensors))
            place = self._kinds[kinds] = main_device(moving) if moving else None, not is_plain
        shapes = dict(zip(self.dtypes, (facts[0] for facts in key), strict=True))
        point = self.space.point_of(shapes)
        if point is None:
            sizes = {name: tuple(shape) for name, shape in shapes.items()}
            raise SizeError(*explain_mismatch(self.space, sizes, self.numbers))
        if len(self._accepted) >= _REMEMBERED:
            self._accepted.clear()
        accepted = self._accepted[key] = self.space.profile_for(point), point, *place
        return accepted

    def _check_tensor(self, name: str, tensor: Any, dtype: torch.dtype) -> None:
        if (
            not isinstance(tensor, torch.Tensor)
            or tensor.layout is not torch.strided
            or tensor.is_nested
        ):
            raise InputError(
                f"{name} is {_value_text(tensor)}, but the module was converted for a dense "
                f"{dtype_name(dtype)} tensor.",
                "Pass one, or convert again with this call.",
            )
        if tensor.dtype is not dtype:
            # A cast of floats to integers would ruin an image that is scaled from 0 to 1.
            is_lossy = tensor.is_floating_point() and not dtype.is_floating_point
            wanted = "values like the example's" if is_lossy else f"{name}.to({dtype})"
            raise InputError(
                f"{name} is {dtype_name(tensor.dtype)}, but the module was converted for "
                f"{dtype_name(dtype)}.",
                f"Pass {wanted}, or convert again with such an example. --precision sets what runs "
                "inside, and leaves input dtypes alone.",
            )
        if tensor.device not in self.devices:
            allowed = " or ".join(map(str, self.devices))
            raise InputError(
                f"{name} is on {tensor.device}, but the module takes tensors on {allowed}.",
                "Move it there, or convert for another GPU with device= (--device).",
            )


def _value_text(value: Any) -> str:
    if value is inspect.Parameter.empty:
        return "left out"
    if isinstance(value, torch.Tensor):
        return "a tensor" if value.layout is torch.strided and not value.is_nested else "not dense"
    return reprlib.repr(value) if len(repr(value)) < 60 else f"a {type(value).__name__}"
