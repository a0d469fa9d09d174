"""Puts engines in the place of modules' methods, inside Python that keeps running."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from nbtrt.core.calls import Call, signature_of
from nbtrt.core.compare import beyond_rounding
from nbtrt.core.errors import InputError, StaleError
from nbtrt.core.structure import tensors_in
from nbtrt.core.tolerance import Tolerance
from nbtrt.core.torch_private import thread_modes
from nbtrt.core.user_code import NamesRead
from nbtrt.ir.graph import WEIGHT_PREFIX
from nbtrt.runtime.bindings import Bound
from nbtrt.runtime.dispatch import Dispatch, OnMiss, Site, Variant
from nbtrt.runtime.doubts import ChangesInUse
from nbtrt.runtime.gate import Gate
from nbtrt.runtime.misses import Misses
from nbtrt.runtime.none_keywords import none_keywords, runs_alike, with_none_keywords
from nbtrt.runtime.program import Watcher
from nbtrt.runtime.staleness import BuiltIn
from nbtrt.sandbox.isolation import with_own_objects
from nbtrt.sandbox.marks import Marks
from nbtrt.sandbox.places import value_at
from nbtrt.sandbox.rebinding import SharedMutables, SharedWeights


def needs_gradient(weights: Iterable[torch.Tensor], args: Any, kwargs: Any) -> bool:
    """Return whether a call with these weights is being differentiated, which no engine can be."""
    if thread_modes.is_transforming():
        return True
    if not torch.is_grad_enabled():
        return False
    return any(x.requires_grad for x in (*tensors_in((args, kwargs)), *weights))


class StandIn:
    """Takes the place of one method of an object, as an attribute of the instance."""

    def __init__(self, owner: Any, method: str) -> None:
        self.__name__, self._shelf = method, f"_nbtrt_{method}"
        self._owner = weakref.ref(owner)  # or the engines would outlive a `del`, in a cycle
        is_script = isinstance(owner, torch.jit.ScriptModule)  # its class has no such method
        held = getattr(owner, method) if is_script else vars(owner).get(method)
        if not (held is None or isinstance(held, StandIn)):
            vars(owner)[self._shelf] = held  # there, so that a copy of the owner gets its own
        vars(owner)[method] = self

    @functools.cached_property
    def __signature__(self) -> inspect.Signature:
        """The method's own, which libraries read to decide what to pass."""
        return signature_of(self.own)

    def __getattr__(self, name: str) -> Any:
        if name in ("__func__", "__self__", "__code__", "__qualname__"):  # libraries look at these
            return getattr(self.own, name)
        raise AttributeError(name)

    @property
    def own(self) -> Callable[..., Any]:
        """The owner's own method."""
        owner = self._owner()
        held = owner.__dict__.get(self._shelf)
        return getattr(type(owner), self.__name__).__get__(owner) if held is None else held

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Give a copy that the model's own code makes of the owner its own method."""
        owner = copy.deepcopy(self._owner(), memo)
        held = self._owner().__dict__.get(self._shelf)
        own = getattr(type(owner), self.__name__).__get__(owner)
        return own if held is None else copy.deepcopy(held, memo)

    def successor(self) -> Callable[..., Any]:
        """Return what the owner has for this method by now."""
        found = getattr(self._owner(), self.__name__)
        return self.own if found is self else found

    def remove_from(self, twin: Any) -> None:
        """Give a copy of the owner its own code back."""
        del vars(twin)[self.__name__]
        if self._shelf in vars(twin):
            vars(twin)[self.__name__] = vars(twin).pop(self._shelf)


class Part(StandIn):
    """Stands in for one method. It runs the site's engines, or else the module's own code."""

    def __init__(
        self,
        module: nn.Module,
        site: Site,
        dispatch: Dispatch,
        misses: Misses,
        tolerance: Tolerance,
    ) -> None:
        super().__init__(module, site.method)
        self.site, self.dispatch, self.misses, self.tolerance = site, dispatch, misses, tolerance
        self.around: Callable[..., Any] | None = None  # takes over each call, to time or check it
        self.watch: Watcher | None = None
        self._earlier: Mapping[str, str] | None = None
        self._built_in: BuiltIn | None = None
        self._bound: Bound | None = None
        self.mutables: SharedMutables | None = None  # with the subject of an accelerated object
        self._weights: tuple[Marks | None, list[nn.Parameter]] = None, []
        self._is_read_alike: dict[Hashable, bool] = {}  # see `respelt`

    @property
    def module(self) -> Any:
        """The module whose method this is."""
        return self._owner()

    def expect(self, marks: Mapping[str, str] | None) -> None:
        """Say what the engines have built in, if that may not be the module as it is."""
        self._earlier, self._built_in = marks, None

    @property
    def built_in(self) -> BuiltIn:
        """What the engines have built in. The module is watched from the first use of this."""
        if self._built_in is None:
            names = self.dispatch.names_read | NamesRead(frozenset({self.site.method}))
            live = *self.dispatch.written_buffers, *self.dispatch.live_paths
            self._built_in = BuiltIn(
                self.module, names, self._earlier, live, self.dispatch.switches
            )
        return self._built_in

    @property
    def marks(self) -> Mapping[str, str]:
        """The mark of each value that the engines have built in, by its path."""
        return self._earlier if self._earlier and not self._built_in else self.built_in.marks

    def staleness(self) -> str:
        """Say how the module differs from what the engines have built in; "" if it does not."""
        if (module := self.module) is None:
            return "its module has been replaced"
        return self.built_in.staleness(self.built_in.changes(module))

    def takes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Variant | None:
        """Return the variant that this call is for, whether or not the module has changed."""
        is_possible = not needs_gradient(self.module.parameters(), args, kwargs)
        suited = self.suited() if is_possible else None
        if not isinstance(suited, Dispatch):
            return None
        return suited.variant_for(args, self.respelt(args, kwargs))

    def respelt(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the keywords with those that are None added or dropped, to suit some variant.

        They are returned as they are unless the module has shown that it reads both alike.
        """
        if self.dispatch.variant_for(args, kwargs):
            return kwargs
        call = Call(self.__signature__, args, kwargs)
        own = none_keywords(call.signature, kwargs)
        others = {none_keywords(call.signature, v.guard.frozen) for v in self.dispatch.variants}
        for names in sorted(others - {own}, key=sorted):
            other = with_none_keywords(call, names)
            if self.dispatch.variant_for(args, other.kwargs):
                if (key := (call.form, own, names)) not in self._is_read_alike:
                    self.before_torch()
                    self._is_read_alike[key] = runs_alike(self.own, call, other)
                if self._is_read_alike[key]:
                    return other.kwargs
        return kwargs

    def suited(self, has_looked: bool = False) -> Dispatch | InputError:
        """Return the variants for the module's setting, with its mutable weights; or the miss."""
        if not self.dispatch.live_paths:
            return self.dispatch
        if self._bound is None or self._bound.whole is not self.dispatch:
            self._bound = Bound(self.dispatch)
        built_in = self.built_in
        if not has_looked:
            self._changes()
        found = self._bound.dispatch_for(built_in.marks, built_in.switched)
        if found.variants:
            return self._bound.feed(self.module) or found
        path, mark = self._bound.nearest_miss(built_in.marks | built_in.switched)
        return InputError(
            f"The run made no call with {path} = {mark.partition(' ')[2]} and its other "
            "attributes as they are.",
            "Use this setting in the run too, and it gets an engine or shares one.",
        )

    def _changes(self) -> Marks:
        if self.mutables:
            self.mutables.pass_on(self.module)
        return self.built_in.changes(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # as it is for a branch of `torch.cond`
            return self.own(*args, **kwargs)
        return self.around(self, args, kwargs) if self.around else self.run(args, kwargs)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a call in the engines if they can take it, and in torch if not."""
        built_in = self.built_in
        changes = self._changes()
        if self._weights[0] is not changes:
            self._weights = changes, list(self.module.parameters())
        if needs_gradient(self._weights[1], args, kwargs):
            problem = "The call is under vmap, or a gradient is taken through it."
            return self._in_torch(InputError(problem), args, kwargs)
        if built_in.has_other_global_hooks:
            return self._in_torch(_stale("a global forward hook has come or gone"), args, kwargs)
        if changes and (why := built_in.staleness(changes)):
            return self._in_torch(_stale(why), args, kwargs)
        if changes and built_in.is_in_doubt(changes) and self.dispatch.variant_for(args, kwargs):
            return self._in_both(changes, args, kwargs)
        return self._in_engines(args, kwargs, self._outside_guards)

    def _in_engines(self, args: Any, kwargs: Any, on_miss: OnMiss, is_trial: bool = False) -> Any:
        """Dispatch a call, with the module's own buffers for those that it writes into."""
        buffers, module, suited = {}, self.module, self.suited(has_looked=True)
        if isinstance(suited, InputError):
            return on_miss(suited, args, kwargs)
        for path, kind in self.dispatch.written_buffers.items():
            held = value_at(module, path)
            if held is None or (held.dtype, held.shape) != (kind.dtype, kind.shape):
                return on_miss(_stale(f"the buffer {path} is no longer {kind}"), args, kwargs)
            buffers[WEIGHT_PREFIX + path] = held.clone() if is_trial else held
        return suited.run(args, kwargs, on_miss, None if is_trial else self.watch, buffers)

    def _in_both(self, changes: Marks, args: Any, kwargs: Any) -> Any:
        """Return torch's result, and settle by it whether the changes matter to the engines."""
        call, built_in = (
            with_own_objects(Call(self.__signature__, args, kwargs).copy()),
            self.built_in,
        )
        ours = self._in_engines(call.args, call.kwargs, lambda miss, *_: miss, is_trial=True)
        if isinstance(ours, InputError):
            return self._outside_guards(ours, args, kwargs)
        in_use = ChangesInUse(built_in.marks, changes)
        theirs = self._run_own(args, kwargs, in_use)
        after = built_in.changes(self.module)  # what the call has written again is a cache
        is_used = any(after.get(path) == changes[path] for path in in_use.paths)
        is_off = is_used or beyond_rounding(ours, theirs, self.tolerance) is not None
        built_in.settle(after, is_off)
        if is_off:
            self.misses.note(self.site, _stale(built_in.staleness(changes)))
        return theirs

    def _outside_guards(self, miss: InputError, args: Any, kwargs: Any) -> Any:
        if (respelt := self.respelt(args, kwargs)) is not kwargs:
            return self.run(args, respelt)
        with self.misses.keeping(self.site, miss, Call.of(self.__signature__, args, kwargs)):
            return self._run_own(args, kwargs)

    def _in_torch(self, miss: InputError, args: Any, kwargs: Any) -> Any:
        self.misses.note(self.site, miss)
        return self._run_own(args, kwargs)

    def before_torch(self) -> None:
        """Get the module ready to run its own code."""

    def _run_own(self, args: Any, kwargs: Any, watch: ChangesInUse | None = None) -> Any:
        self.before_torch()
        with self.built_in.own_writes(self.module), watch or contextlib.nullcontext():
            return self.own(*args, **kwargs)


def _stale(why: str) -> InputError:
    return StaleError(
        f"The module has changed since its engines were built: {why}.",
        "To bring them up to date, call nbtrt.refit (%trtrefit).",
    )


class Host:
    """The parts inside one copy of a model or a pipeline, and the calls that they have missed."""

    def __init__(self, misses: Misses, tolerance: Tolerance) -> None:
        self.misses, self.tolerance, self.parts = misses, tolerance, dict[Site, Part]()
        self.shared: SharedWeights | None = None  # with the subject of an accelerated object
        self.gate, self.is_retired = (
            Gate(),
            False,
        )  # a refit hands the first on, and sets the second

    def install(
        self,
        modules: Mapping[str, nn.Module],
        sites: Mapping[Site, Dispatch],
        make: Callable[..., Part] = Part,
    ) -> None:
        """Put a part at each site. `start_watching` must follow, once the modules are final."""
        for site, dispatch in sites.items():
            self.parts[site] = make(modules[site.path], site, dispatch, self.misses, self.tolerance)

    def start_watching(self, earlier: Mapping[Site, Mapping[str, str]] | None = None) -> None:
        """Have every part watch its module for changes: from `earlier` marks, or else from now."""
        for site, part in self.parts.items():
            part.expect((earlier or {}).get(site))
            part.staleness()

    @contextlib.contextmanager
    def taken_over(self, around: Callable[[Part, Any, Any], Any]) -> Iterator[None]:
        """Inside the block, `around(part, args, kwargs)` gets each call of a part."""
        for part in self.parts.values():
            part.around = around
        try:
            yield
        finally:
            for part in self.parts.values():
                part.around = None
