"""Which op an ONNX node came from.

TensorRT and ONNX Runtime report on nodes by name alone, so the name has to carry it. Only this
module knows how.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from nbtrt.ir.graph import Op


def op_name_at(index: int) -> str:
    return f"op{index}"


def node_name(op: str, label: str) -> str:
    """For a node of the op of that name. A node's name serves too, for a node added beside it."""
    return f"{op}/{label}"


def joined_name(nodes: Iterable[str | None]) -> str:
    """For one node that does the work of several."""
    return "+".join(filter(None, nodes))


def op_names_in(text: str | None) -> list[str]:
    """The ops that a node's name, or a message about nodes, refers to."""
    return re.findall(r"(?<![a-z0-9])(op\d+)/", text or "")


def ops_named_in(text: str, ops: Sequence[Op]) -> list[Op]:
    names = set(op_names_in(text))
    return [op for op in ops if op.name in names]
