"""Sorts the calls of each site into forms. A form is a group of calls that can share a trace."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from nbtrt.core.calls import Call, number_kind, with_the_same_arguments
from nbtrt.core.spool import Spool, StoredCall
from nbtrt.core.thinning import sizes_of, thinned
from nbtrt.runtime.dispatch import Site
from nbtrt.runtime.fillers import Filler
from nbtrt.sandbox.state import Fingerprint
from nbtrt.sandbox.switches import Setting

_CALLS_KEPT, _PROBES_KEPT, _SETTINGS_KEPT = 16, 24, 256


@dataclass(eq=False)
class Form:
    """Calls that differ only in their tensors, and in the values of Python numbers."""

    calls: list[Call] = field(default_factory=list)  # a few, with the least and greatest sizes
    shapes: list[dict[str, tuple[int, ...]]] = field(default_factory=list)  # of every call
    stored: list[StoredCall] = field(default_factory=list)  # to calibrate on
    # Calls that came of derived inputs. They only serve to reach other branches further in.
    probes: list[StoredCall] = field(default_factory=list)
    samples_a_range: bool = False  # its sizes are a few of many that the user has asked for
    depends_on_data: bool = False  # as the boxes that a detector's head gets do
    fillers: tuple[Filler, ...] = ()  # with which some of the calls were completed
    joined_from: tuple[Form, ...] = ()  # the forms as they came, before that
    # Those that a module with mutable weights had at the calls.
    settings: list[Setting] = field(default_factory=list)

    @classmethod
    def of(cls, call: Call, stored: StoredCall | None = None) -> Form:
        """Make a form that holds one call."""
        return cls([call], [call.shapes], [stored] if stored else [])

    def absorb(self, other: Form, probes: Spool | None = None) -> None:
        """Add another form's calls, dropping spare ones beyond a limit.

        Pass `probes` for derived calls: those whose sizes are not new are stored there instead.
        """
        self.shapes += other.shapes
        self.stored += other.stored
        self.probes += other.probes
        self.settings += [each for each in other.settings if each not in self.settings]
        del self.settings[_SETTINGS_KEPT:]
        self.samples_a_range |= other.samples_a_range
        self.depends_on_data |= other.depends_on_data
        for call in other.calls:
            if probes is None or sizes_of(call) not in map(sizes_of, self.calls):
                self.calls.append(call)
            elif len(self.probes) < _PROBES_KEPT:
                self.probes.append(probes.store(call))
        self.calls = thinned(self.calls, _CALLS_KEPT)

    def calls_to_calibrate(self) -> Iterator[Call]:
        """Yield the stored calls, each with its tensors where the site takes them."""
        places = {path: x.device for path, x in self.calls[0].tensors.items()}
        for call in (stored.load() for stored in self.stored):
            yield call.with_tensors(x.to(places.get(p, "cpu")) for p, x in call.tensors.items())

    def varying_numbers(self) -> frozenset[str]:
        """Return the paths of the Python numbers that differ between its calls."""
        first, *others = (call.number_values for call in self.calls)
        return frozenset(p for p in first if any(each[p] != first[p] for each in others))

    def by_value(self) -> list[Form]:
        """Split it into one form for each combination of its numbers."""
        return self._split(lambda call: call.number_values)

    def by_shape(self) -> list[Form]:
        """Split it into one form for each combination of its sizes."""
        return self._split(sizes_of)

    def by_object(self) -> list[Form]:
        """Split it wherever objects that print alike hold other values."""

        def objects(call: Call) -> Fingerprint:
            leaves = (call.leaves[path] for path in sorted(call.leaves))
            varying = (torch.Tensor, torch.Generator)
            return Fingerprint(
                [x for x in leaves if not (isinstance(x, varying) or number_kind(x))]
            )

        return replace(self, calls=with_the_same_arguments(self.calls))._split(objects)

    def _split(self, key: Callable[[Call], Any]) -> list[Form]:
        keys, groups = list[Any](), list[list[Call]]()  # not a dict: a key may have no hash
        for call in self.calls:
            if (own := key(call)) not in keys:
                keys.append(own)
                groups.append([])
            groups[keys.index(own)].append(call)
        return [replace(self, calls=calls) for calls in groups]


class CallLog(dict[Site, dict[Hashable, Form]]):
    """The calls that were seen at each site, by their form, in the order in which they came."""

    def add(self, site: Site, form: Form, probes: Spool | None = None) -> None:
        """Add calls of one form. See `Form.absorb`."""
        forms = self.setdefault(site, {})
        forms.setdefault(form.calls[0].form, Form()).absorb(form, probes)

    def merge(self, other: CallLog, probes: Spool | None = None) -> None:
        """Add all the calls of another log."""
        for site, form in other.each_form():
            self.add(site, form, probes)

    def each_form(self) -> Iterator[tuple[Site, Form]]:
        """Yield every form with its site."""
        return ((site, form) for site, forms in self.items() for form in forms.values())
