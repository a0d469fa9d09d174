"""Finds the graphs that must run in torch, and lists their ops for the report."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import fx

from nbtrt.compile_backend.graph_module import Inputs
from nbtrt.compiled_graphs import GraphInTorch
from nbtrt.conversion.work import computes
from nbtrt.core.report import Report
from nbtrt.core.report_rows import OpRow, SegmentRow, merged
from nbtrt.core.torch_private import dynamo
from nbtrt.core.torch_private.tensor_internals import version_of
from nbtrt.ir.assignment import Refusal
from nbtrt.sandbox.lines import line_among

NEEDS_GRADIENT = Refusal(
    "its graph needs a gradient", "For inference, call the model under torch.no_grad()."
)


def lasting_cause(graph: fx.Graph, inputs: Inputs) -> Refusal | None:
    """Return why no call of this graph can run in an engine, if none can."""
    made, given = (
        [x for x in map(dynamo.traced_value, nodes) if isinstance(x, torch.Tensor)]
        for nodes in (graph.output_node().all_input_nodes, inputs.nodes)
    )
    # What a graph writes into an input is a result too.
    if any(x.grad_fn is not None for x in (*made, *filter(version_of, given))):
        return NEEDS_GRADIENT
    if dynamo.leaves_grad_mode_changed(graph):
        return Refusal("its graph turns gradients on or off for the code after it")
    return None if inputs.data else Refusal("its graph reads nothing but weights and numbers")


def described(graph: fx.Graph, cause: Refusal) -> GraphInTorch:
    """Return the graph as the report shows it."""
    rows = [*_rows(graph, cause)]
    segments = (SegmentRow("torch", len(rows), 0.0, rows[0].op, rows[-1].op),) if rows else ()
    return GraphInTorch(cause, Report("", merged(rows), segments))


def _rows(graph: fx.Graph, cause: Refusal) -> Iterator[OpRow]:
    for node in (node for node in graph.nodes if node.op.startswith("call_")):
        name = getattr(node.target, "__name__", str(node.target))
        if isinstance(dynamo.traced_value(node), torch.Tensor | tuple | list) and computes(name):
            line = line_among(reversed(dynamo.frames_of(node)))
            yield OpRow(
                name,
                1,
                "torch",
                module=".".join(dynamo.module_path(node)[1:]),
                source=line.source,
                code=line.code,
                are_flops_known=False,
                reason=cause.reason,
                detail=cause.detail,
                cure=cause.cure,
            )
