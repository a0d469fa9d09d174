"""Cuts a conversion down to some of its outputs, and renames its engines' inputs and outputs.

A plan holds both, so the engines that change are built again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import onnx

from nbtrt.backend.engine import Engine
from nbtrt.core.errors import AccuracyError
from nbtrt.core.structure import flatten
from nbtrt.deployment.ports import Ports, engine_ports
from nbtrt.ir.blocks import is_marker
from nbtrt.ir.engine_spec import EngineSpec, Limit
from nbtrt.ir.graph import Op
from nbtrt.ir.onnx_graph import reads, subgraphs
from nbtrt.runtime.compiled import WHOLE, CompiledModel, KeptSample
from nbtrt.runtime.dispatch import Dispatch, Variant
from nbtrt.runtime.moving import rebuilding
from nbtrt.runtime.program import Program
from nbtrt.runtime.steps import EngineStep, Step
from nbtrt.verify import kept_samples

Build = Callable[[EngineSpec], Engine]


def pruned(converted: CompiledModel, ports: Ports, renames_engines: bool) -> CompiledModel:
    """Return a model that computes only the outputs in `ports`, as a flat dict by their paths.

    `converted` must keep no Python of the model's.
    """
    with rebuilding(converted.settings, converted.target) as build:
        variants = tuple(_pruned(v, ports, renames_engines, build) for v in converted.variants)
    kept = (sample.cut_to(ports.outputs) for sample in converted.samples)
    made = replace(converted, sites={WHOLE: Dispatch(variants)}, samples=tuple(kept))
    if not {*made.engines} <= {*converted.engines}:
        _check_rebuilt(made, converted, ports)
    return made


def _check_rebuilt(made: CompiledModel, converted: CompiledModel, ports: Ports) -> None:
    """Raise if the rebuilt engines differ from the verified ones on an example.

    On a GPU a new plan has other kernels than the one that was verified.
    """
    expected, call = {}, kept_samples.example_for(converted)
    with contextlib.suppress(kept_samples.NoResult):  # the example may be made up
        expected = kept_samples.results_on(converted, call)
    sample = KeptSample("", tuple(call.tensors.values()), expected)
    mismatch = expected and kept_samples.compared(made, sample.cut_to(ports.outputs)).mismatch
    if mismatch:
        raise AccuracyError(
            f"Built again for these names and outputs, {mismatch}. Export it without rename= and "
            "outputs=, or convert a module that returns only what you need."
        )


def _pruned(variant: Variant, ports: Ports, renames: bool, build: Build) -> Variant:
    program, guard = variant.program, replace(variant.guard, gives_objects=False)
    graph, results = program.graph, program.graph.results(program.layout)
    kept = {path: results[path] for path in ports.outputs}
    names = {kept[path].name: port.name for path, port in reversed(ports.outputs.items())}
    names |= {v: port.name for v, port in zip(graph.inputs, ports.inputs.values(), strict=True)}
    graph = replace(graph, outputs=list(kept.values()), output_devices={})
    needed, steps = graph.needed_at_end, list[Step]()
    for step in reversed(program.steps):
        if isinstance(step, Op) and not _is_needed(step, needed):
            continue
        if isinstance(step, EngineStep):
            if needed.isdisjoint(step.results):
                continue
            step = _pruned_step(step, needed, names if renames else {}, build)
        steps.insert(0, step)
        needed.update(step.inputs)
    layout = flatten(dict.fromkeys(kept))[1]
    body = Program(graph, steps, layout, program.device, program.held)
    return replace(variant, guard=guard, program=body)


def _is_needed(op: Op, needed: set[str]) -> bool:
    """Return whether a torch op must stay.

    One with no result is a check, and one that binds a size is read without being named.
    """
    return bool(op.binds) or is_marker(op) or not op.results or not needed.isdisjoint(op.results)


def _pruned_step(
    step: EngineStep, needed: set[str], names: Mapping[str, str], build: Build
) -> EngineStep:
    spec = step.engine.spec
    outputs = {v: port for v, port in zip(step.results, spec.outputs, strict=True) if v in needed}
    renames = {p.name: names[v] for v, p in engine_ports(step) if names.get(v, p.name) != p.name}
    if len(outputs) == len(spec.outputs) and not renames:
        return step
    graph = spec.graph.copy()
    proto = graph.proto.graph
    _keep(proto.output, {port.name for port in outputs.values()})
    graph.set_nodes(list(proto.node))
    read = {name for node in proto.node for name in reads(node)} | {x.name for x in proto.output}
    _keep(proto.input, read)
    inputs = [(feed, p) for feed, p in zip(step.feeds, spec.inputs, strict=True) if p.name in read]
    renames = _rename(proto, renames)
    graph.weights = {renames.get(name, name): x for name, x in graph.weights.items()}
    ins, outs = (
        tuple(replace(port, name=renames.get(port.name, port.name)) for port in side)
        for side in ((port for _, port in inputs), outputs.values())
    )
    profiles = [{renames.get(n, n): x for n, x in p.items() if n in read} for p in spec.profiles]
    ranges = tuple(profiles) if any(profiles) else ()
    engine = build(EngineSpec(graph, ins, outs, ranges, origins=spec.origins))
    engine.set_limits(list(_limits_left(spec, renames, read)))
    ops, wanted = list[Op](), set(outputs)
    for op in reversed(step.ops):
        if is_marker(op) or not wanted.isdisjoint(op.results):
            ops.insert(0, op)
            wanted.update(op.inputs)
    feeds = tuple(feed for feed, _ in inputs)
    return replace(step, engine=engine, feeds=feeds, results=tuple(outputs), ops=tuple(ops))


def _limits_left(spec: EngineSpec, renames: Mapping[str, str], read: set[str]) -> Iterator[Limit]:
    """Yield the limits that an export must state, less those of inputs that are no longer read."""
    unread = {port.name for port in spec.inputs} - read
    for limit in (limit for limit in spec.limits if limit.input not in unread):
        subject = renames.get(limit.subject, limit.subject)
        yield replace(limit, input=renames.get(limit.input, limit.input), subject=subject)


def _keep(values: Any, names: set[str]) -> None:
    for index in reversed(range(len(values))):
        if values[index].name not in names:
            del values[index]


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for inner in (inner for node in graph.node for inner in subgraphs(node)):
        yield from _graphs(inner)


def _rename(graph: onnx.GraphProto, wanted: Mapping[str, str]) -> dict[str, str]:
    """Rename values in the graph and its subgraphs, and return every renaming that was made.

    A value that already has one of the new names is renamed too, to make way.
    """
    graphs, renames = list(_graphs(graph)), dict(wanted)
    values = [v for g in graphs for v in (*g.input, *g.output, *g.value_info, *g.initializer)]
    lists = [names for g in graphs for node in g.node for names in (node.input, node.output)]
    used = {value.name for value in values}.union(*lists)
    for name in sorted(used & {*wanted.values()} - wanted.keys()):
        renames[name] = name
        while renames[name] in used or renames[name] in wanted.values():
            renames[name] += "_"
        used.add(renames[name])
    for value in values:
        value.name = renames.get(value.name, value.name)
    for names in lists:
        names[:] = [renames.get(name, name) for name in names]
    return renames
