"""The original's attributes on a converted module: a change takes effect, or it raises."""

from __future__ import annotations

from typing import Any

from nbtrt.core.errors import OptionError
from nbtrt.core.torch_private import plain_attributes
from nbtrt.objects.copying import faithful_copy
from nbtrt.objects.holders import holders_of
from nbtrt.objects.state import Fingerprint, State
from nbtrt.runtime.compiled import CompiledModel

_CURE = "Change it on the original and convert again, or make it a tensor argument of forward."


class Attributes:
    """Kept Python has its own, which are live. A graph has baked in all that forward read."""

    def __init__(self, converted: CompiledModel) -> None:
        self._converted, self._python = converted, converted.body.python
        self._copies: dict[str, Any] = {}
        self.lent: dict[str, State] = {}  # baked-in objects that the caller could change

    def __contains__(self, name: str) -> bool:
        return name in self._converted.attributes or (
            self._python is not None and name in plain_attributes(self._python)
        )

    def _is_read(self, name: object) -> bool:
        names = self._converted.names_read
        return names is None or not isinstance(name, str) or name in names

    def get(self, name: str) -> Any:
        if self._python is not None and hasattr(self._python, name):
            return getattr(self._python, name)
        value = self._converted.attributes[name]
        if not holders_of(value) or callable(value):
            return value
        if name not in self._copies:  # the snapshot must stay as it is, for a rebuild
            self._copies[name] = faithful_copy(value)
            self.lent |= {name: State(self._copies[name])} if self._is_read(name) else {}
        return self._copies[name]

    def check(self) -> None:
        for name, state in self.lent.items():
            if state.is_unchanged():
                continue
            for change in state.changes():
                if not change.visit.is_outside and self._is_read(change.key):
                    path = f"{name}.{change.path}".replace(".[", "[").rstrip(".")
                    raise OptionError(
                        f"{path} was changed, but the engines have its old value built in. Set it "
                        f"back. {_CURE}"
                    )

    def set(self, name: str, value: Any) -> bool:
        """False if the name is nothing to the model."""
        if self._python is not None:
            is_models = hasattr(self._python, name)
            if is_models:
                setattr(self._python, name, value)
            return is_models
        model = getattr(self._converted.source, "model", None)
        if name not in self and not hasattr(model, name):
            return False
        if not self._is_read(name) and name in self:
            return False
        old = self._converted.attributes[name] if name in self else getattr(model, name)
        if Fingerprint(value) != Fingerprint(old):
            raise OptionError(f"The engines have {name} built in, so it cannot be set. {_CURE}")
        return True
