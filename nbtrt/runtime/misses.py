"""Handles a call that no engine takes: it raises, or is counted, with a warning for each cause."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import chain

from nbtrt.core.calls import Call
from nbtrt.core.errors import InputError, NbtrtError, SizeError, StaleError
from nbtrt.core.report_rows import MissRow
from nbtrt.core.thinning import sizes_of, thinned
from nbtrt.core.warning import warn
from nbtrt.runtime.dispatch import Site
from nbtrt.sandbox.isolation import with_own_objects
from nbtrt.sandbox.views import is_dense

_FORMS_KEPT, _PROBLEMS_KEPT = 8, 32  # for each site
_CALLS_KEPT = 8  # of each form
_COUNTED = "nbtrt.analyze() counts the misses, and %trtcoverage lists them."
_REBUILD = "To take such calls too, use nbtrt.rebuild(..., add_misses=True)."


@dataclass(eq=False)
class Misses:
    """The calls that a model has left to torch."""

    model: str
    partial_sites: Collection[Site]  # see `Compiled`
    on_miss: str = "torch"
    keeps_calls: bool = False  # for a rebuild that takes them
    _kept: dict[Site, dict[Hashable, list[Call]]] = field(default_factory=dict)
    _counts: Counter[tuple[Site, str]] = field(default_factory=Counter)
    _warned: dict[Site, set[object]] = field(default_factory=dict)

    @property
    def calls(self) -> dict[Site, list[Call]]:
        """The calls that are kept for a rebuild."""
        return {site: [*chain(*forms.values())] for site, forms in list(self._kept.items())}

    def rows(self) -> tuple[MissRow, ...]:
        """Return the counts, as the report gives them."""
        counts = list(self._counts.items())
        return tuple(MissRow(str(site), problem, count) for (site, problem), count in counts)

    def _goes_inside(self, site: Site, miss: InputError) -> bool:
        """Return whether its form did not convert whole, so the parts inside take it or miss it."""
        return not isinstance(miss, SizeError) and site in self.partial_sites

    def take_calls_of(self, earlier: Misses) -> None:
        """Keep the calls that engines for other weights have missed, as these would too."""
        self._kept = {site: dict(forms) for site, forms in list(earlier._kept.items())}

    def note(self, site: Site, miss: InputError, is_kept: bool = False) -> None:
        """Count a miss, or raise. One that `is_kept` can go into a rebuild."""
        if self._goes_inside(site, miss):
            return
        cure = miss.cure if isinstance(miss, StaleError) else ""
        if self.on_miss == "raise":
            raise InputError(
                f"{site} has no engine for this call. {miss.problem}",
                cure
                or 'Add such a call to the run, or leave out on_miss="raise" to run it in torch.',
            )
        problems = [problem for at, problem in list(self._counts) if at == site]
        causes, cause = self._warned.setdefault(site, set()), _cause_of(miss)
        is_new = cause not in causes and len(causes) < _PROBLEMS_KEPT
        is_listed = is_new or miss.problem in problems or len(problems) < _PROBLEMS_KEPT
        self._counts[site, miss.problem if is_listed else "Other calls."] += 1
        if is_new:
            causes.add(cause)
            cure = cure or (_REBUILD if is_kept else _COUNTED)
            warn(f"In {self.model}, {site} runs in torch for this call. {miss.problem} {cure}")

    @contextlib.contextmanager
    def keeping(self, site: Site, miss: InputError, call: Call) -> Iterator[None]:
        """Note and keep a call that wider engines could take, if torch takes it in the block.

        A few of each form are kept, among them those with the least and the greatest sizes.
        """
        copy = None
        if self.keeps_calls and not self._goes_inside(site, miss):
            with contextlib.suppress(NbtrtError):  # the call is torch's to refuse
                if all(map(is_dense, call.tensors.values())) and self._is_new(site, miss, call):
                    copy, form = with_own_objects(call.copy()), call.form
        self.note(site, miss, copy is not None)
        yield
        if copy:
            forms = self._kept.setdefault(site, {})
            forms[form] = thinned([*forms.get(form, ()), copy], _CALLS_KEPT)

    def _is_new(self, site: Site, miss: InputError, call: Call) -> bool:
        """Return whether no call with its sizes is kept, and there is room for its form."""
        forms = self._kept.get(site, {})
        if (alike := forms.get(call.form)) is None:
            # A form that has engines, and missed by its sizes, must not be crowded out by others.
            return len(forms) < _FORMS_KEPT * (2 if isinstance(miss, SizeError) else 1)
        return sizes_of(call) not in map(sizes_of, alike)


def _cause_of(miss: InputError) -> object:
    """Return what misses of one cause share: all but their numbers."""
    return type(miss) if isinstance(miss, SizeError) else re.sub(r"[-\d.]+", "", miss.problem)
