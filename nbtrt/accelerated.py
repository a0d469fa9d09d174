"""What `accelerate` returns: a copy of the user's object, with engines in some of its methods.

Users' pickles name the classes here, and `take_own_weights`.
"""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import nn

from nbtrt.core import interrupts
from nbtrt.core.errors import InputError, OptionError
from nbtrt.core.torch_private import module_internals
from nbtrt.result import Result
from nbtrt.runtime.compiled import WHOLE, CompiledModel
from nbtrt.runtime.dispatch import Site
from nbtrt.runtime.gate import Gate
from nbtrt.runtime.moving import moved_to
from nbtrt.runtime.parts import Part, StandIn
from nbtrt.sandbox import rebinding
from nbtrt.sandbox.offloading import flatten_recurrent_weights
from nbtrt.sandbox.places import value_at
from nbtrt.sandbox.profiling import profiling
from nbtrt.sandbox.rebinding import SharedMutables, SharedWeights, is_same_memory
from nbtrt.sandbox.search import Route, modules_by_every_path, modules_in, named_globals
from nbtrt.sandbox.snapshot import inference_copy
from nbtrt.sandbox.views import is_dense
from nbtrt.sandbox.writes import unmap

if TYPE_CHECKING:
    from nbtrt.conversion.pipeline import Pipeline

_LOOKS = 8  # for the modules of a predictor, in the call that makes it; each walks the object


def accelerated_copy(subject: Any, result: Result) -> Any:
    """Return a copy of the subject that shares its weights, and runs the result's engines."""
    copy = inference_copy(subject, result.compiled.state_buffers)
    _install(result, copy, cast("Pipeline", result.job.subject).lender if result.job else subject)
    return copy


def _install(result: Result, copy: Any, subject: Any, gate: Gate | None = None) -> None:
    """Put the result's engines into the copy, in place of any that it has."""
    compiled, marks = result.compiled, result.compiled.marks
    host, modules = compiled.new_host(), modules_by_every_path(named_globals(copy))
    weights = (x for each in modules.values() for x in (*each.parameters(), *each.buffers()))
    unmap(x for x in dict.fromkeys(weights) if is_dense(x))
    theirs = modules_by_every_path(named_globals(subject))
    host.shared = SharedWeights(theirs, modules)
    host.gate, compiled.host = gate or host.gate, host
    # The rest are in a predictor that is yet to be made; see `EntryMethod`.
    present = {site: each for site, each in compiled.sites.items() if site.path in modules}
    host.install(modules, present, functools.partial(AcceleratedPart, result))
    is_apart = result.job is not None and result.job.subject.is_apart
    for site, part in host.parts.items():
        if part.dispatch.live_paths and site.path in theirs and not is_apart:
            part.mutables = SharedMutables(theirs[site.path], part.dispatch.live_paths, host.shared)
    for module in modules_in(named_globals(copy)).values():
        module_internals.before_loading(module, take_own_weights)
    for method in compiled.entry_methods:
        if hasattr(type(copy), method) and Site("", method) not in host.parts:
            EntryMethod(result, copy, method)
    for owner in (copy, *modules.values()):
        for each in _stand_ins(owner, AcceleratedPart | EntryMethod):
            if each.result is not result:
                each.remove_from(owner)
    host.start_watching(marks)


def replace_engines(accelerated: Any, old: Result, new: Result) -> None:
    """Give an accelerated object the weights and the engines of a refit, between its calls."""
    from nbtrt.conversion.new_weights import weights_in  # neither is needed to load
    from nbtrt.conversion.shared_weights import share

    host, subject = old.compiled.host, cast("Pipeline", new.own_job().subject)
    assert host is not None
    weights = weights_in(subject.original, with_all_buffers=True)
    has_own_call = isinstance(type(accelerated).__call__, types.FunctionType)
    with interrupts.held(), torch.inference_mode(False), contextlib.ExitStack() as between_calls:
        if has_own_call and all(site.path for site in host.parts):
            between_calls.enter_context(host.gate.around_calls_of(accelerated))
        between_calls.enter_context(host.gate.closed())
        with interrupts.put_off():
            share(weights, accelerated, old.compiled.state_buffers)
            _install(new, accelerated, subject.lender, host.gate)
            new.compiled.misses.take_calls_of(host.misses)
            host.is_retired = True


def note_own_weights(result: Result) -> None:
    """Count as loaded each weight that neither the engines nor the subject have."""
    host = result.compiled.host
    if host is None or result.job is None:
        return
    theirs = modules_by_every_path(named_globals(cast("Pipeline", result.job.subject).lender))
    for site, part in host.parts.items():
        for path in part.built_in.other_weights(part.module) if part.module is not None else ():
            own, other = value_at(part.module, path), value_at(theirs.get(site.path), path)
            if not is_same_memory(own, other):
                _note_as_loaded(own)


def without_engines(accelerated: Any, result: Result) -> Any:
    """Return a plain copy of an accelerated object, as it is now, that shares its weights."""
    modules = modules_by_every_path(named_globals(accelerated))
    if not all(site.path in modules for site in result.compiled.host.parts) or any(  # type: ignore[union-attr]
        each.result is result and modules.get(each.site.path) is not module
        for module in modules.values()
        for each in _stand_ins(module, AcceleratedPart)
    ):
        raise OptionError(
            f"This {type(accelerated).__name__} holds engines, but is not the whole "
            f"{result.compiled.report.model} that was accelerated. Pass what accelerate returned."
        )
    _follow_subject(result)
    copy = inference_copy(accelerated, result.compiled.state_buffers)
    for owner in (copy, *modules_in(named_globals(copy)).values()):
        for each in _stand_ins(owner, StandIn):
            each.remove_from(owner)
        if isinstance(owner, nn.Module):
            module_internals.restore_apply(owner)
    return copy


def _follow_subject(result: Result) -> None:
    """Once the subject has written into the shared weights, take those that it has replaced too."""
    host = result.compiled.host
    if host and host.shared:
        parts = (part for part in host.parts.values() if part.module is not None)
        if any(part.built_in.other_weights(part.module) for part in parts):
            host.shared.follow_subject()


def result_in(value: Any) -> Result | None:
    """Return the result whose engines are in this object, if it is an accelerated one."""
    owners = (value, *modules_in(named_globals(value)).values())
    found = (each for owner in owners for each in _stand_ins(owner, AcceleratedPart | EntryMethod))
    return next((each.result for each in found), None)


def is_accelerated_dict(value: Any) -> bool:
    """Return whether a dict of modules was accelerated as one, as against a dict of results."""
    result = result_in(value)
    return (
        result is not None
        and all(site.path[:1] == "[" for site in result.compiled.sites)
        and all(isinstance(each, nn.Module) or result_in(each) is None for each in value.values())
    )


def _stand_ins(owner: Any, kind: Any) -> list[Any]:
    return [held for held in getattr(owner, "__dict__", {}).values() if isinstance(held, kind)]


def _note_as_loaded(tensor: Any) -> None:
    if torch.is_tensor(tensor) and is_dense(tensor):
        rebinding.loaded[tensor.untyped_storage()] = True


def take_own_weights(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Stop sharing the weights that `load_state_dict` is about to write, to spare the subject's."""
    held = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    for name, tensor in held:
        if prefix + name in state:
            tensor.data = tensor.detach().clone()
            _note_as_loaded(tensor)
    if isinstance(module, nn.RNNBase):
        flatten_recurrent_weights(module)


def _through_gate(
    stand_in: AcceleratedPart | EntryMethod, run: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Run a call once no refit is changing the object. It may have replaced the stand-in."""
    host = stand_in.result.compiled.host
    if host is None or torch.compiler.is_dynamo_compiling():
        return run(*args, **kwargs)
    with host.gate:
        return (stand_in.successor() if host.is_retired else run)(*args, **kwargs)


class AcceleratedPart(Part):
    """A `Part` in an accelerated object. It is copied and pickled along with that object."""

    __deepcopy__ = None  # type: ignore[assignment]

    def __init__(self, result: Result, module: nn.Module, *rest: Any) -> None:
        super().__init__(module, *rest)
        self.result = result
        module_internals.replace_apply(module, Mover(module))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _through_gate(self, super().__call__, args, kwargs)

    def before_torch(self) -> None:
        _follow_subject(self.result)

    def __getstate__(self) -> tuple[Any, ...]:
        return self.result, self.module, tuple(self.site), self.marks

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        result, module, place, marks = state
        compiled, site = result.compiled, Site(*place)
        host = compiled.host = compiled.host or compiled.new_host()
        self.__init__(result, module, site, compiled.sites[site], host.misses, host.tolerance)  # type: ignore[misc]
        host.parts[site] = self
        self.expect(marks)  # the copy of the module may still be empty

    def move_to(self, device: torch.device) -> None:
        """Move the engines to that GPU, rebuilding them if it is of another kind."""
        compiled = self.result.compiled
        alone = CompiledModel.of(self.dispatch.variants, compiled.settings, compiled.report)
        moved = moved_to(alone, device)
        self.dispatch = compiled.sites[self.site] = moved.sites[WHOLE]
        compiled.target, compiled.report = moved.target, moved.report


class EntryMethod(StandIn):
    """A method through which the run reached the parts. It puts them into modules that are new.

    Libraries make their predictor on the first call, from a copy of the model, and again when an
    option changes.
    """

    __deepcopy__ = None  # type: ignore[assignment]

    def __init__(self, result: Result, owner: Any, method: str) -> None:
        super().__init__(owner, method)
        self.result, self._route = result, Route()

    def __getstate__(self) -> tuple[Any, ...]:
        return self.result, self._owner(), self.__name__

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.__init__(*state)  # type: ignore[misc]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _through_gate(self, self._run, args, kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        self._reinstall()
        with self._awaiting_modules():
            returned = self.own(*args, **kwargs)
        for part in self._reinstall():
            problem = "Its module was made again during the call. Later calls have the engines."
            part.misses.note(part.site, InputError(problem))
        return returned

    def _awaiting_modules(self) -> contextlib.AbstractContextManager[Any]:
        """Give a loaded object's parts to their modules as soon as the block calls those."""
        compiled, tries = self.result.compiled, iter(range(_LOOKS))

        def is_waiting() -> bool:
            return compiled.host is not None and len(compiled.host.parts) < len(compiled.sites)

        def on_call(frame: types.FrameType, event: str, _: Any) -> None:
            is_module = event == "call" and frame.f_code is nn.Module.__call__.__code__
            if is_module and is_waiting() and next(tries, None) is not None:
                self._reinstall()

        return profiling(on_call) if is_waiting() else contextlib.nullcontext()

    def _reinstall(self) -> list[Part]:
        """Put a part into each module that is new at its site, and return those parts."""
        compiled, owner = self.result.compiled, self._owner()
        if compiled.host is None or self._route.is_intact():
            return []
        host, modules, new = compiled.host, modules_by_every_path(owner), list[Part]()
        for site, dispatch in compiled.sites.items():
            module: Any = modules.get(site.path)
            old = host.parts.get(site)
            if hasattr(module, site.method) and (old is None or module is not old.module):
                held, marks = vars(module).get(site.method), compiled.marks[site]
                parts = (site, old.dispatch if old else dispatch, host.misses, host.tolerance)
                host.parts[site] = AcceleratedPart(self.result, module, *parts)
                host.parts[site].expect(marks)
                new += [] if isinstance(held, AcceleratedPart) else [host.parts[site]]
        self._route = Route.to([modules.get(site.path) for site in compiled.sites], owner)
        return new


class Mover:
    """Carries out `.to()` for a module, and takes its parts' engines along to a GPU."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, *args: Any, **kwargs: Any) -> nn.Module:
        module, before = self.module, _devices(self.module)
        module_internals.usual_apply(module, *args, **kwargs)
        if (after := _devices(module)) != before and len(after) == 1:
            (device,) = after
            # On the CPU it takes CPU tensors already.
            for part in _stand_ins(module, AcceleratedPart) if device.type == "cuda" else ():
                part.move_to(device)
        return module


def _devices(module: nn.Module) -> set[torch.device]:
    return {x.device for x in (*module.parameters(), *module.buffers())}
