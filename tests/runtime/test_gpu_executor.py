import dataclasses
import re

import onnx.parser
import pytest
import tensorrt_rtx
import torch
from torch import nn

import nbtrt
from nbtrt.blueprint import Blueprint, Port
from nbtrt.onnx_graph import OnnxGraph
from nbtrt.runtime.engine import Engine
from nbtrt.settings import Settings
from tests.helpers import Sandwich, assert_same, rows
from tests.runtime.stand_in import CLASSES

X = torch.randn(2, 4)
PROFILES = [{"x": "1:2:4,4"}, {"x": "5:8,4"}]


@pytest.mark.parametrize("kind", CLASSES)
def test_the_stand_in_has_the_real_names_and_signatures(kind):
    real = getattr(tensorrt_rtx, kind.__name__)
    for name, member in vars(kind).items():
        if name.startswith("_"):
            continue
        theirs = getattr(real, name)
        if callable(member) and hasattr(member, "__code__"):
            ours = list(member.__code__.co_varnames[1 : member.__code__.co_argcount])
            overloads = re.findall(rf"{name}\(self: [^,)]*(.*)\) ->", theirs.__doc__)
            assert ours in [re.findall(r", (\w+):", overload) for overload in overloads]


def aligned(*shape):
    block = torch.randn(torch.Size(shape).numel() + 64)
    return block[-block.data_ptr() % 256 // 4 :][: torch.Size(shape).numel()].view(shape)


def test_the_usual_call_copies_nothing_rebinds_nothing_and_never_waits(stand_in):
    fast, x = nbtrt.convert(Sandwich(), X, shapes=PROFILES), aligned(3, 4)
    assert len(stand_in.contexts) == 1
    fast(x)
    stand_in.calls.clear(), stand_in.cuda.log.clear()
    result = fast(x)
    assert "set_input_shape" not in stand_in.calls
    assert set(stand_in.contexts[0]._addresses.values()) == {x.data_ptr(), result.data_ptr()}
    side = stand_in.cuda.log[0][1]
    assert side != 0
    assert stand_in.cuda.log == [
        ("wait", side, 0),
        ("execute", side),
        ("event", side),
        ("wait", 0, side),
        ("keep", side),
        ("keep", side),
    ]


def test_a_change_of_stream_waits_for_the_last_run(stand_in):
    fast = nbtrt.convert(Sandwich(), X, shapes=PROFILES)
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(first):
        fast(X)
    stand_in.cuda.log.clear()
    with torch.cuda.stream(second):
        fast(torch.randn(8, 4))
    one, two = first.cuda_stream, second.cuda_stream
    assert stand_in.cuda.log[:4] == [
        ("wait for event", two, one),
        ("switch", two),
        ("execute", two),
        ("event", two),
    ]


@pytest.mark.parametrize(
    "method",
    [
        "set_optimization_profile_async",
        "set_input_shape",
        "set_tensor_address",
        "infer_shapes",
        "execute_async_v3",
    ],
)
def test_every_failure_is_raised_and_the_next_call_works(stand_in, method):
    model, x = Sandwich(), torch.randn(7, 4)
    fast = nbtrt.convert(model, X, shapes=PROFILES)
    fast(X)
    stand_in.failing = {method}
    with pytest.raises(nbtrt.NbtrtError, match=f"{method} was refused"):
        fast(x)
    stand_in.failing = set()
    assert_same(fast, model, x)
    assert_same(fast, model, X)


@pytest.mark.parametrize("method", ["deserialize_cuda_engine", "create_execution_context"])
def test_a_gpu_that_runs_nothing_is_an_error_not_a_fallback(stand_in, method):
    stand_in.failing = {method}
    with pytest.raises(nbtrt.NbtrtError, match=f"any model.*{method}"):
        nbtrt.convert(Sandwich(), X)


def has(blueprint, operator):
    return any(node.op_type == operator for node in blueprint.graph.proto.graph.node)


def chain():
    return nn.Sequential(*(nn.Tanh() if i == 11 else nn.Linear(4, 4) for i in range(16))).eval()


def test_an_op_that_fails_in_context_creation(stand_in):
    stand_in.refuses_context = lambda blueprint: has(blueprint, "Tanh")
    fast = nbtrt.convert(chain(), X)
    assert [(r.module, "compile its kernels" in r.reason) for r in rows(fast, "torch")] == [
        ("11", True)
    ]
    assert fast.report.builds <= 1 + 1 + 4 + 2


def test_a_fault_that_only_the_fused_engine_shows(stand_in):
    stand_in.spoil = lambda blueprint, ys: (
        [y + 1 for y in ys] if has(blueprint, "Tanh") and len(ys) == 1 else ys
    )
    model = chain()
    fast = nbtrt.convert(model, X)
    assert [(r.module, "differs" in r.reason) for r in rows(fast, "torch")] == [("11", True)]
    assert_same(fast, model, X)


def test_outputs_whose_size_depends_on_data(stand_in):
    text = '<ir_version: 10, opset_import: ["": 20]> '
    text += "g (float[4] x) => (int64[1, n] y) { y = NonZero(x) }"
    ports = (Port("x", torch.float32, (4,)),), (Port("y", torch.int64, (1, -1)),)
    blueprint = stand_in.blueprints[b"plan"] = Blueprint(
        OnnxGraph(onnx.parser.parse_model(text)), *ports, ()
    )
    engine = Engine(
        b"plan",
        blueprint,
        dataclasses.replace(stand_in.target, flavour="classic"),
        Settings(cuda_graphs=True),
    )
    results = [
        engine.run([torch.tensor(x)], 0)[0] for x in ([0.0, 1, 0, 1], [1.0, 1, 1, 0], [0.0] * 4)
    ]
    assert [result.tolist() for result in results] == [[[1, 3]], [[0, 1, 2]], [[]]]


def test_classic_captures_a_graph_for_a_shape_that_repeats(stand_in):
    model = Sandwich()
    built = nbtrt.convert(model, X, shapes=PROFILES).engines[0]
    engine = Engine(
        built.plan,
        built.blueprint,
        dataclasses.replace(stand_in.target, flavour="classic"),
        Settings(cuda_graphs=True),
    )
    stand_in.cuda.log.clear()
    inputs = [torch.randn(batch, 4) for batch in (2, 2, 2, 3, 3, 2)]
    results = [engine.run([x], 0)[0] for x in inputs]
    torch.testing.assert_close(results, [model(x) for x in inputs])
    runs = [entry[0] for entry in stand_in.cuda.log if entry[0] in ("execute", "replay")]
    assert runs == ["execute", "replay", "replay", "execute", "replay", "execute"]
    assert stand_in.contexts[-1]._config is None


def test_rtx_options_and_its_kernel_cache(stand_in):
    model = Sandwich()
    fast = nbtrt.convert(model, X, cuda_graphs=True)
    nbtrt.benchmark(fast, seconds=0.01)
    first, timed = stand_in.contexts[0]._config, stand_in.contexts[1]._config
    assert first.cuda_graph_strategy.name == "WHOLE_GRAPH_CAPTURE"
    assert [c.dynamic_shapes_kernel_specialization_strategy.name for c in (first, timed)] == [
        "LAZY",
        "EAGER",
    ]
    assert (first._cache._loaded, timed._cache._loaded) == (None, b"kernels")


def test_a_previews_verdict_never_stands_for_a_gpus(stand_in):
    model = Sandwich(torch.tanh)
    assert nbtrt.convert(model, X, runtime="onnxruntime", target_gpus=["8.9"]).report.coverage == 1
    stand_in.spoil = lambda blueprint, ys: [*ys[:-1], ys[-1] + has(blueprint, "Tanh")]
    assert rows(nbtrt.convert(model, X), "torch")
