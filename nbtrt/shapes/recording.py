"""Watches real calls of a model, and proposes profiles from them."""

from __future__ import annotations

import contextlib
import functools
import numbers
import random
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from nbtrt.core import limits
from nbtrt.core.calls import Call, signature_of
from nbtrt.core.errors import NbtrtError, OptionError, ShapeError
from nbtrt.core.formatting import plural
from nbtrt.core.spool import Spool, StoredCall
from nbtrt.objects.views import is_dense
from nbtrt.shapes.proposals import completed, propose
from nbtrt.shapes.space import Shapes, resolve
from nbtrt.shapes.spec import parse_profiles
from nbtrt.shapes.traffic import Fit, fit_of

_latest: weakref.WeakKeyDictionary[nn.Module, Recording] = weakref.WeakKeyDictionary()
_MOST_BYTES_STORED = 2**32
_ADDING = threading.Lock()


class Recording:
    """The shapes of every call, and in a temporary file the tensors of an even sample of them."""

    # Those of one that was unpickled, which has only the shapes.
    _keep, _bytes, _spool = 0, 0, None
    _kept: tuple[tuple[int, StoredCall], ...] = ()  # each with its place among the calls

    def __init__(self, keep: int = limits.SAMPLED_CALLS) -> None:
        self.calls: list[dict[str, tuple[int, ...]]] = []
        self._keep = keep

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
        with _ADDING:
            number, tensors = len(self.calls), call.tensors.values()
            if any(x.is_nested for x in tensors):  # which has no shape
                return
            self.calls.append(call.shapes)
            # Reservoir sampling, with a generator of its own so that the user's is left alone.
            slot = number if number < self._keep else random.Random(number).randrange(number + 1)
            if (
                slot < self._keep
                and self._bytes < _MOST_BYTES_STORED
                and all(map(is_dense, tensors))
            ):
                self._spool = self._spool or Spool()
                self._bytes += sum(x.nbytes for x in tensors)
                entry = number, self._spool.store(call)
                self._kept = (*self._kept[:slot], entry, *self._kept[slot + 1 :])

    @property
    def stored(self) -> list[StoredCall]:
        """The sample, in the order of the calls."""
        return [stored for _, stored in sorted(self._kept, key=lambda entry: entry[0])]

    def _where(self, wanted: Callable[[Shapes], bool]) -> Recording:
        part = Recording(0)
        part.calls = list(filter(wanted, self.calls))
        part._kept = tuple(entry for entry in self._kept if wanted(entry[1].shapes))
        return part

    @property
    def forms(self) -> list[Recording]:
        """One for each set of tensors and ranks that the calls have, the most frequent first."""
        counts = Counter(map(_form_of, self.calls)).most_common()
        return [self._where(lambda call, f=form: _form_of(call) == f) for form, _ in counts]  # type: ignore[misc]

    def like(self, example: Shapes) -> Recording:
        """The calls' sizes in the example's tensors, where their ranks are the same."""
        part = Recording(0)
        shared = ({name: call[name] for name in example if name in call} for call in self.calls)
        part.calls = [
            call
            for call in shared
            if call and all(len(x) == len(example[n]) for n, x in call.items())
        ]
        return part

    def sizes(self, name: str, axis: int) -> Counter[int]:
        """How often each size came on one axis of one input."""
        return Counter(call[name][axis] for call in self.calls if axis < len(call.get(name, ())))

    def profiles(
        self,
        count: int = 1,
        *,
        steps: bool | None = None,
        headroom: float = 0.0,
        close_gaps: bool = False,
    ) -> list[dict[str, str]]:
        """Up to `count` profiles that cover every call, with their opts near the calls.

        `steps` takes only sizes in the steps that the calls show; by default several profiles do,
        where those are plain. `headroom` is the share by which each max grows. `close_gaps` makes
        one profile take all the sizes between the others.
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
        """The share of the calls that these profiles cover, and how near to an opt they lie."""
        example = completed(self.calls or self.profiles())[0]  # type: ignore[arg-type]
        return fit_of(resolve(parse_profiles(shapes), example), completed(self.calls))


def _form_of(call: Shapes) -> frozenset[tuple[str, int]]:
    return frozenset((name, len(shape)) for name, shape in call.items())


@contextlib.contextmanager
def record(model: nn.Module, keep: int = limits.SAMPLED_CALLS) -> Iterator[Recording]:
    """Note the shapes of every call of `model` inside the block, and store `keep` of the calls."""
    if not isinstance(model, nn.Module):
        raise OptionError(f"record takes an nn.Module; got {type(model).__name__}.")
    if not isinstance(keep, int) or keep < 0:
        raise OptionError(f"keep must be a number of calls, 0 or more; got {keep!r}.")
    forward, own = model.forward, vars(model).get("forward")
    seen, signature, hooked = Recording(keep), signature_of(forward), set[int]()

    def note(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with contextlib.suppress(NbtrtError):  # watching never fails a call
            seen.add(Call(signature, args, kwargs))

    def before_hooks(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        hooked.add(threading.get_ident())
        note(args, kwargs)

    @functools.wraps(forward)
    def direct(*args: Any, **kwargs: Any) -> Any:
        """Libraries often call `forward` itself, which runs no hook."""
        if threading.get_ident() not in hooked:
            note(args, kwargs)
        hooked.discard(threading.get_ident())
        return forward(*args, **kwargs)

    bound = (name for name in ("__func__", "__self__") if hasattr(forward, name))
    vars(direct).update({name: getattr(forward, name) for name in bound})
    try:
        with model.register_forward_pre_hook(before_hooks, with_kwargs=True, prepend=True):
            vars(model)["forward"] = direct
            yield seen
    finally:
        if vars(model).get("forward") is direct:
            del vars(model)["forward"]
            vars(model).update({} if own is None else {"forward": own})
    _latest[model] = seen


def latest_recording(model: Any) -> Recording | None:
    return _latest.get(model) if isinstance(model, nn.Module) else None
