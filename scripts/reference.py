"""Writes docs/reference.md from the docstrings: python -m scripts.reference"""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from docstring_parser import Docstring, Style, parse

import nbtrt
from nbtrt.core.flags import CONVERT_FLAGS
from nbtrt.core.performance.kernels import Kernel
from nbtrt.shapes.recording import Recording
from nbtrt.tuning.benchmarking.timings import Timings
from nbtrt.tuning.trials import Tuning

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
OPENING = """\
<!-- Made from the docstrings by `python -m scripts.reference`. Edit those. -->
# Python reference

This page, the [magics](magics.md), the [command line](command-line.md) and
[`nbtrt.torch2trt`](torch2trt.md) are the public interface. Other modules may change.
The examples run in order, after:

```python
import torch
from torch import nn

import nbtrt

model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4)).eval()
x = torch.randn(8, 16)
```"""
FUNCTIONS = {
    "Converting": "convert accelerate analyze rebuild refit",
    "Measuring": "benchmark compare error_by_module record tune",
    "Files": "save load export clear_cache",
    "Ops": "converter remove_converter disable_rewrite enable_rewrite",
}
# Each class, with its public properties and methods. Its fields are in its own docstring.
CLASSES = {
    nbtrt.TRTModule: "report runtime device engines with_shapes check_shapes close",
    nbtrt.Report: "coverage flop_coverage engine_count plan_bytes activation_bytes "
    "precision_shares next_step bottlenecks floor floors",
    Kernel: "ops modules sources flops bytes",
    Recording: "profiles fit forms sizes",
    Tuning: "line",
    Timings: "speedup samples layers plot",
    nbtrt.Gpu: "",
    nbtrt.NbtrtError: "",
}
_FLAGS = {f.key: f.opposite if f.is_on_by_default else f.spelling for f in CONVERT_FLAGS}
_FLAGS["shapes"] = "--shape`, `--axis`, `--profile`, `--shapes"
OPTIONS = {
    name: each
    for name, each in inspect.signature(nbtrt.convert).parameters.items()
    if each.kind is each.KEYWORD_ONLY
}


def page() -> str:
    """Return the text of the reference."""
    blocks = [OPENING]
    for heading, names in FUNCTIONS.items():
        blocks.append(f"## {heading}")
        for name in names.split():
            blocks += _function(getattr(nbtrt, name))
    blocks.append("## Classes")
    for kind, members in CLASSES.items():
        blocks += _class(kind, members.split())
    return "\n\n".join(blocks) + "\n"


def docstring_of(thing: Any) -> Docstring:
    """Parse a docstring in Google's style."""
    return parse(inspect.getdoc(thing) or "", Style.GOOGLE)


def _function(function: Any) -> Iterator[str]:
    doc = docstring_of(function)
    yield f"### `{function.__name__}`"
    yield f"`nbtrt.{function.__name__}{_signature(function)}`"
    yield from _paragraphs(doc)
    if function is nbtrt.convert:
        yield from _options(doc)
    elif doc.params:
        yield _table(("Argument", "Is"), [(f"`{p.arg_name}`", p.description) for p in doc.params])
    if doc.returns:
        yield f"**Returns:** {_prose(doc.returns.description)}"
    yield from _examples(doc)


def _options(doc: Docstring) -> Iterator[str]:
    """Yield `convert`'s arguments, and then its options with their flags and defaults."""
    about = {param.arg_name: param.description for param in doc.params}
    yield _table(("Argument", "Is"), [(f"`{n}`", about[n]) for n in about if n not in OPTIONS])
    options = (OPTIONS[name] for name in about if name in OPTIONS)
    rows = [(f"`{o}`".replace("'", '"'), f"`{_FLAGS[o.name]}`", about[o.name]) for o in options]
    yield _table(("Option and default", "Flag", "Means"), rows)


def _class(kind: type, members: Sequence[str]) -> Iterator[str]:
    doc = docstring_of(kind)
    yield f"### `{kind.__name__}`"
    yield from _paragraphs(doc)
    rows = [(f"`.{field.arg_name}`", field.description) for field in doc.params]
    for name in members:
        member = getattr(kind, name)
        arguments = _signature(member) if inspect.isfunction(member) else ""
        rows.append((f"`.{name}{arguments}`", inspect.getdoc(member)))
    if rows:
        yield _table(("Member", "Is"), rows)
    yield from _examples(doc)


def _signature(function: Any) -> str:
    """Format a signature with no annotations, and with `**options` in place of `convert`'s."""
    listed = inspect.signature(function).parameters.values()
    own = [each.replace(annotation=each.empty) for each in listed if each.name != "self"]
    if "__signature__" in vars(function):
        rest = inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD)
        own = [*(each for each in own if each.name not in OPTIONS), rest]
    return str(inspect.Signature(own)).replace("'", '"')


def _paragraphs(doc: Docstring) -> Iterator[str]:
    yield from map(_prose, (doc.description or "").strip().split("\n\n"))


def _examples(doc: Docstring) -> Iterator[str]:
    yield from (f"```pycon\n{example.description}\n```" for example in doc.examples)


def _table(header: Sequence[str], rows: Sequence[Sequence[str | None]]) -> str:
    lines = [f"| {' | '.join(map(_prose, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _prose(text: str | None) -> str:
    """Join a paragraph's lines, and turn the path of a page into a link with its title."""

    def link(match: re.Match[str]) -> str:
        title = (PAGE.parent / match[1]).read_text().partition("\n")[0].removeprefix("# ")
        return f"[{title}]({match[1]})"

    return re.sub(r"docs/([\w-]+\.md)", link, " ".join((text or "").split()))


if __name__ == "__main__":
    PAGE.write_text(page())
