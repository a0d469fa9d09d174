"""Draws a model's map: each module under its parent, sized by FLOPs, coloured by how it runs."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from nbtrt.core.formatting import percent
from nbtrt.core.report import Report
from nbtrt.core.report_rows import OUTSIDE, OpRow
from nbtrt.widgets import markup
from nbtrt.widgets.markup import Html, div, join, span

_LEVELS_SHOWN = 5
_NARROWEST = 0.003  # of the whole; narrower modules are merged, unless they have ops in torch
_SLIVER = 0.015  # too narrow to show what is inside it
_MOST_CHILDREN = 80
_WIDTH_OF_A_LETTER = 0.0068


@dataclass
class _Module:
    """A submodule, with its FLOPs by where they run: a precision in an engine, or outside."""

    path: str
    flops: Counter[str] = field(default_factory=Counter)
    outside: int = 0  # ops
    children: dict[str, _Module] = field(default_factory=dict)

    def add(self, row: OpRow) -> None:
        """Count a row's FLOPs, and its ops if they run outside the engines."""
        self.flops[(row.precision or "fp32") if row.in_engine else row.status] += row.flops  # type: ignore[assignment]
        self.outside += row.count * (not row.in_engine)


def model_map(report: Report, is_live: bool = False) -> Html:
    """Render the map of a report. With `is_live`, each module is a button that searches for it."""
    root = _Module("")
    # The rows list blockers first, so the order of the rest is the model's.
    for row in sorted(report.ops, key=lambda row: row.status != "native"):
        module = root
        module.add(row)
        for name in filter(None, row.module.split(".")):
            path = f"{module.path}.{name}".lstrip(".")
            module = module.children.setdefault(name, _Module(path))
            module.add(row)
    whole = root.flops.total()
    if not (whole and root.children):
        return Html("")
    legend = (
        span(span(css=f"swatch in-{place}"), f"{_words(place)} {percent(flops / whole)}")
        for place, flops in root.flops.most_common()
        if flops or (place in OUTSIDE and report.are_flops_known)
    )
    boxes = div(_children(root, whole, _LEVELS_SHOWN, is_live), css="map")
    title = "Modules, by FLOPs" + " that can be counted" * (not report.are_flops_known)
    return join(markup.heading(title), boxes, div(legend, css="legend dim"))


def _words(place: str) -> str:
    return f"▲ {place}" if place in OUTSIDE else f"TensorRT {place}"


def _children(parent: _Module, whole: float, depth: int, is_live: bool) -> Html:
    def is_shown(module: _Module) -> bool:
        return bool(module.outside) or module.flops.total() >= _NARROWEST * whole

    shown = [(name, m) for name, m in parent.children.items() if is_shown(m)][:_MOST_CHILDREN]
    if not (shown and depth):
        return Html("")
    rest = 1 - sum(module.flops.total() for _, module in shown) / (parent.flops.total() or 1)
    boxes = (_box(name, m, parent.flops.total() or 1, whole, depth, is_live) for name, m in shown)
    gap = span(style=f"flex:{1000 * rest:.1f} 1 0") if rest > 0.01 else None
    return div(boxes, gap, css="level")


def _box(
    name: str, module: _Module, parents: float, whole: float, depth: int, is_live: bool
) -> Html:
    while len(module.children) == 1:  # a container that adds nothing takes no level of its own
        ((inner, child),) = module.children.items()
        if child.flops != module.flops:
            break
        name, module = f"{name}.{inner}", child
    own = module.flops.total()
    places = [place for place, flops in module.flops.most_common() if flops] or [*module.flops]
    is_sliver = own < _SLIVER * whole
    tip = f"{module.path}: {percent(own / whole)} of FLOPs, in {' and '.join(map(_words, places))}"
    tip += f"; {module.outside:,} op(s) outside" * bool(module.outside)
    has_room = own / whole > _WIDTH_OF_A_LETTER * min(len(name) + 1, 4)
    label = ["▲ " * bool(module.outside), name * has_room]
    look = {
        "css": f"module in-{'torch' if is_sliver and module.outside else places[0]}",
        "title": tip,
    }
    head = (
        markup.button("search", module.path, label, tip, **look) if is_live else span(label, **look)
    )
    style = f"flex:{max(1000 * own / parents, 1):.1f} 1 0;min-width:{13 * bool(module.outside)}px"
    return div(head, _children(module, whole, 0 if is_sliver else depth - 1, is_live), style=style)
