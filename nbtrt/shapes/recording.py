"""Watches real calls of a model, and proposes profiles from them."""

from __future__ import annotations

import contextlib
import functools
import inspect
import numbers
import threading
import types
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from nbtrt.core import limits
from nbtrt.core.calls import Call, signature_of
from nbtrt.core.errors import OptionError, ShapeError
from nbtrt.core.formatting import plural
from nbtrt.core.spool import Spool, StoredCall, place_in_sample
from nbtrt.core.structure import flatten
from nbtrt.sandbox.copying import faithful_copy
from nbtrt.sandbox.holders import INHERITED
from nbtrt.sandbox.tensor_copies import sharing_weights
from nbtrt.sandbox.views import is_dense
from nbtrt.shapes.proposals import completed, propose
from nbtrt.shapes.space import Shapes, resolve
from nbtrt.shapes.spec import parse_profiles
from nbtrt.shapes.traffic import Fit, fit_of

_latest: weakref.WeakKeyDictionary[nn.Module, Recording] = weakref.WeakKeyDictionary()
_MOST_BYTES_STORED = 2**32
_PLAIN = numbers.Number | str | bytes | None
_ADDING = threading.Lock()


class Recording:
    """The calls that `record` has seen. It can be passed as `shapes=`, or as `tune`'s data.

    A pickled recording keeps only the shapes.

    Attributes:
        calls: The shapes of each call.
    """

    # Those of one that was unpickled, which has only the shapes.
    _keep, _bytes, _spool = 0, 0, None
    _kept: tuple[tuple[int, StoredCall], ...] = ()  # each with its place among the calls
    _kinds: Sequence[Hashable] = ()  # each call's form and numbers

    def __init__(self, keep: int = limits.SAMPLED_CALLS) -> None:
        self.calls: list[dict[str, tuple[int, ...]]] = []
        self._keep, self._kinds, self._distinct = keep, [], dict[Hashable, Hashable]()

    def __len__(self) -> int:
        return len(self.calls)

    def __getstate__(self) -> dict[str, Any]:
        return {"calls": self.calls}

    def __repr__(self) -> str:
        forms = self.forms
        kinds = f" in {plural(len(forms), 'form')}, mostly" * (len(forms) > 1)
        usual = f": {forms[0].profiles()[0]}" if forms else ""
        return f"<Recording of {len(self)} calls{kinds}{usual}>"

    def add(self, call: Call) -> None:
        """Note a call's shapes, and store its tensors if it is drawn for the sample."""
        self.draft(call)()

    def draft(self, call: Call) -> Callable[[], None]:
        """Take what is needed of a call that is about to be made. The result then adds it."""
        tensors, stored = call.tensors.values(), None
        if any(x.is_nested for x in tensors):  # which has no shape
            return lambda: None
        shapes, kind = (
            call.shapes,
            (call.form, *call.number_values.items()),
        )  # `convert` freezes those
        # Under `vmap` a tensor has no bytes to store.
        with _ADDING, contextlib.suppress(RuntimeError):
            slot = place_in_sample(len(self.calls), self._keep)
            can_store = all(map(is_dense, tensors)) and not torch.jit.is_tracing()
            if slot is not None and self._bytes < _MOST_BYTES_STORED and can_store:
                self._spool = self._spool or Spool()
                self._bytes += sum(x.nbytes for x in tensors)
                stored = self._spool.store(_as_it_is_now(call))

        def add() -> None:
            with _ADDING:
                if stored and slot is not None:
                    at = len(self._kept) if len(self._kept) < self._keep else slot
                    entry = len(self.calls), stored
                    self._kept = (*self._kept[:at], entry, *self._kept[at + 1 :])
                self.calls.append(shapes)
                if isinstance(self._kinds, list):
                    self._kinds.append(self._distinct.setdefault(kind, kind))

        return add

    @property
    def stored(self) -> list[StoredCall]:
        """The calls whose tensors were stored, in the order in which they came."""
        return [stored for _, stored in sorted(self._kept, key=lambda entry: entry[0])]

    @property
    def forms(self) -> list[Recording]:
        """A recording for each kind of call that needs a module of its own, most frequent first."""
        parts: dict[Hashable, Recording] = defaultdict(lambda: Recording(0))
        kept = dict(self._kept)
        for number, call in enumerate(self.calls):
            kind = self._kinds[number] if len(self._kinds) == len(self.calls) else None
            part = parts[kind, frozenset((name, len(shape)) for name, shape in call.items())]
            part._kept += ((len(part), kept[number]),) if number in kept else ()
            part.calls.append(call)
        return sorted(parts.values(), key=len, reverse=True)

    def like(self, example: Shapes) -> Recording:
        """Return a recording of only the example's tensors, from the calls with the same ranks."""
        part = Recording(0)
        shared = ({name: call[name] for name in example if name in call} for call in self.calls)
        part.calls = [
            call
            for call in shared
            if call and all(len(x) == len(example[n]) for n, x in call.items())
        ]
        return part

    def sizes(self, name: str, axis: int) -> Counter[int]:
        """Count how often each size came on one axis of one input."""
        return Counter(call[name][axis] for call in self.calls if axis < len(call.get(name, ())))

    def profiles(
        self,
        count: int = 1,
        *,
        steps: bool = False,
        headroom: float = 0.0,
        close_gaps: bool = False,
    ) -> list[dict[str, str]]:
        """Propose up to `count` profiles that cover every call (docs/tuning.md).

        `headroom` is the share by which each max grows. `steps` takes only sizes in the steps that
        the calls show, such as multiples of 32, except on axis 0; without it, a conversion turns to
        those if the model needs them. `close_gaps` widens the profile of the largest calls to all
        sizes between the others, as `tune` does.
        """
        if not self.calls:
            raise ShapeError(
                "No call was recorded. Call the model inside `with nbtrt.record(model)`."
            )
        if not isinstance(count, int) or not 1 <= count <= limits.MAX_PROFILES:
            raise OptionError(f"count must be 1 to {limits.MAX_PROFILES}; got {count!r}.")
        if not isinstance(headroom, numbers.Real) or not 0 <= headroom <= 100:
            raise OptionError(f"headroom must be a share, such as 0.25; got {headroom!r}.")
        return propose(self.calls, count, steps, headroom, close_gaps)

    def fit(self, shapes: Any) -> Fit:
        """Measure how these profiles suit the calls: `.covered`, `.distance` and `.shares`."""
        example = completed(self.calls or self.profiles())[0]  # type: ignore[arg-type]
        return fit_of(resolve(parse_profiles(shapes), example), completed(self.calls))


def _as_it_is_now(call: Call) -> Call:
    """Copy the objects among a call's arguments, which may change later as an empty cache does."""
    leaves = flatten((call.args, call.kwargs))[0]
    objects = (x for x in leaves if not isinstance(x, _PLAIN | torch.Tensor))
    copies = {id(x): faithful_copy(x, sharing_weights) for x in objects}
    return call.with_leaves(copies.get(id(x), x) for x in leaves)


@contextlib.contextmanager
def record(model: nn.Module, keep: int = limits.SAMPLED_CALLS) -> Iterator[Recording]:
    """Note the shapes of every call that a model takes inside a `with` block.

    Args:
        model: A module. It may be deep in a library, even one that calls `forward` directly.
        keep: The size of an even sample of calls, whose tensors are stored in a temporary file.
            That grows with the logarithm of the number of calls, up to 4 GiB.

    Example:
        >>> with nbtrt.record(model) as seen:
        ...     results = [model(x[:rows]) for rows in (1, 2, 2, 8)]
        >>> seen.profiles()
        [{'input': '1:2:8,16'}]
    """
    if not isinstance(model, nn.Module):
        raise OptionError(f"record takes an nn.Module; got {type(model).__name__}.")
    if not isinstance(keep, int) or keep < 0:
        raise OptionError(f"keep must be a number of calls, 0 or more; got {keep!r}.")
    seen, signature, busy = Recording(keep), signature_of(model.forward), set[int]()

    def around(method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if (thread := threading.get_ident()) in busy:  # `__call__` has noted it already
            return method(model, *args, **kwargs)
        add = None
        with contextlib.suppress(Exception):  # watching never fails a call
            add = seen.draft(Call(signature, args, kwargs))
        busy.add(thread)
        try:
            result = method(model, *args, **kwargs)
        finally:
            busy.discard(thread)
        if add:
            add()
        return result

    # Libraries often call `forward` itself.
    with _wrapping(model, "__call__", around), _wrapping(model, "forward", around):
        yield seen
    _latest[model] = shapes_alone = Recording(0)
    shapes_alone.calls = seen.calls


@contextlib.contextmanager
def _wrapping(model: nn.Module, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Hand each call of one of the model's methods inside the block to `around`.

    The class's method is wrapped, so the model can be copied and saved as ever.
    """
    kind, watched = type(model), [model]
    method, own = inspect.getattr_static(kind, name), vars(kind).get(name, INHERITED)
    if not isinstance(method, types.FunctionType):
        yield
        return

    @functools.wraps(method)
    def wrapper(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if watched and self is watched[0]:
            return around(method, args, kwargs)
        return method(self, *args, **kwargs)

    vars(wrapper).update(replaces=own, watched=watched)
    setattr(kind, name, wrapper)
    try:
        yield
    finally:
        watched.clear()
        # Another block may have wrapped it since, and then takes both wrappers away.
        while getattr(held := vars(kind).get(name), "watched", None) == []:
            delattr(kind, name)
            if held.replaces is not INHERITED:  # type: ignore[union-attr]
                setattr(kind, name, held.replaces)  # type: ignore[union-attr]


def latest_recording(model: Any) -> Recording | None:
    """Return the shapes from the last `record` block on this module, if there was one."""
    return _latest.get(model) if isinstance(model, nn.Module) else None
