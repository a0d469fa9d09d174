"""Every feature on every route: each test is a row of that table, and `route` gives its columns."""

import copy
import io
import json
import pickle
from dataclasses import dataclass
from typing import Any

import onnxruntime
import pytest
import torch

import nbtrt
from nbtrt.cli.main import main
from nbtrt.conversion.new_weights import weights_in
from nbtrt.widgets.dashboard import VIEWS, Dashboard
from tests import routes
from tests.deployment.triton_server import config_in, needs_triton
from tests.helpers import assert_same
from tests.routes import SHAPES, rows
from tests.storage.test_archive import edited, for_another_version

pytestmark = [
    pytest.mark.cpu_models,
    pytest.mark.filterwarnings("error:.*runs in torch for this call"),
]
ENGINES = {
    "whole_graph": 1,
    "specialisations": 2,
    "kept_python": 2,
    "onnx_file": 1,
    "accelerated": 2,
}
CLOSE = {"rtol": 1e-2, "atol": 1e-2}


@dataclass
class Route:
    name: str
    original: Any
    fast: Any
    named: str  # as a command line names it

    @property
    def instance(self):
        """What `load` needs as `module=`."""
        return self.original if self.name in ("kept_python", "accelerated") else None

    def check(self, fast, *counts):
        for count in counts or (1, 8):
            assert_same(fast, self.original, rows(count), **CLOSE)
        report = nbtrt.analyze(fast)
        assert (report.engine_count, report.misses) == (ENGINES[self.name], ())


@pytest.fixture(scope="module", params=ENGINES)
def route(request, tmp_path_factory):
    name = request.param
    if name == "onnx_file":
        model, x = routes.whole_graph()
        path = tmp_path_factory.mktemp("onnx") / "model.onnx"
        (engine,) = nbtrt.convert(model, x, shapes=SHAPES).engines
        engine.write_onnx(path)
        return Route(name, model, nbtrt.convert(path, x, shapes=SHAPES), str(path))
    model, example = getattr(routes, name)()
    if name == "accelerated":
        fast = nbtrt.accelerate(model, example)
    else:
        fast = nbtrt.convert(model, example, shapes=SHAPES)
    return Route(name, model, fast, f"tests.routes:{name}")


def test_rebuild_with_other_shapes_and_options(route):
    wider = nbtrt.rebuild(route.fast, shapes={"batch": "1:16"})
    half = nbtrt.rebuild(wider, precision="fp16")
    assert type(half) is type(route.fast) and nbtrt.analyze(half).precision == "fp16"
    route.check(half, 1, 16)
    route.check(route.fast)
    assert nbtrt.analyze(route.fast).precision == "fp32"


def test_save_and_load_with_samples(route, tmp_path):
    nbtrt.save(route.fast, tmp_path / "saved", samples=2)
    foreign = edited(tmp_path / "saved", for_another_version)
    with pytest.warns(UserWarning, match="rebuilt from ONNX"):
        loaded = nbtrt.load(foreign, module=route.instance)
    route.check(loaded)
    accuracy = nbtrt.analyze(loaded).accuracy
    assert accuracy.passed and len(accuracy.checks) >= 2
    assert all(check.label.endswith("from the file") for check in accuracy.checks)
    with pytest.raises(nbtrt.NbtrtError, match="does not hold the original model"):
        nbtrt.rebuild(loaded, precision="fp16")


def test_a_sample_that_fails_stops_the_load(route, tmp_path):
    def spoil(manifest, *rest):
        for_another_version(manifest, *rest)
        sample = manifest["samples"][-1]
        sample["expected"] = dict.fromkeys(sample["expected"], sample["inputs"][0])

    nbtrt.save(route.fast, tmp_path / "saved", samples=1)
    with pytest.raises(nbtrt.NbtrtError, match="On the file's sample"):
        nbtrt.load(edited(tmp_path / "saved", spoil), module=route.instance)


@pytest.mark.filterwarnings("ignore:.*no exported engine computes it alone")
def test_export_plans(route, tmp_path):
    described = json.loads((nbtrt.export(route.fast, tmp_path) / "model.json").read_text())
    assert len(described["engines"]) == ENGINES[route.name]
    assert described["complete"] == (route.name in ("whole_graph", "onnx_file"))
    for engine in described["engines"]:
        assert (tmp_path / engine["plan"]).stat().st_size
        assert engine["plan"] in json.dumps(described["wiring"])
        assert onnxruntime.InferenceSession(tmp_path / engine["onnx"]).get_outputs()


@needs_triton
@pytest.mark.filterwarnings("ignore:It is served|Requests are|The server must")
def test_export_for_triton(route, tmp_path):
    module = route.named if route.instance else None
    if route.name == "accelerated":  # nothing says which of its calls a request would be
        with pytest.raises(nbtrt.NbtrtError, match="Convert a function of tensors"):
            nbtrt.export(route.fast, tmp_path, "triton", module=module)
        return
    nbtrt.export(route.fast, tmp_path, "triton", module=module, samples=1)
    assert [port.name for port in config_in(tmp_path).input] == ["x"]
    served = nbtrt.load(tmp_path / "1" / "model.nbtrt", module=route.instance)
    result = served(rows(3))
    result = result if torch.is_tensor(result) else next(iter(result.values()))
    torch.testing.assert_close(result, route.original(rows(3)), **CLOSE)


def test_deepcopy(route):
    other = copy.deepcopy(route.fast)
    route.check(other)
    route.check(nbtrt.rebuild(other, precision="fp16"))


def test_refit_from_the_original_and_from_a_state_dict(route, tmp_path, no_new_trace):
    original, fast = copy.deepcopy(route.original), copy.deepcopy(route.fast)
    trained = Route(route.name, routes.trained(original), fast, "")
    source = weights_in(original)
    if route.name == "onnx_file":
        with no_new_trace.lifted():
            (engine,) = nbtrt.convert(original, rows(2), shapes=SHAPES).engines
        engine.write_onnx(source := tmp_path / "trained.onnx")
    assert nbtrt.refit(fast, source) is fast
    trained.check(fast)
    assert nbtrt.analyze(fast).accuracy.passed
    route.check(route.fast)
    route.check(nbtrt.refit(fast))
    with no_new_trace.lifted():
        trained.check(nbtrt.rebuild(nbtrt.refit(fast, source), precision="fp16"))


def through_torch_save(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("again", [lambda x: pickle.loads(pickle.dumps(x)), through_torch_save])
def test_pickle(route, again):
    route.check(again(again(route.fast)))


@pytest.mark.slow
@pytest.mark.no_gpu
def test_tune(route):
    data = [rows(count) for count in (1, 1, 2, 7, 8, 8)]
    result = nbtrt.tune(route.fast, data, precisions=("fp16", "fp32"), profiles=(1, 2))
    assert [trial.label for trial in result.trials if "2 profiles" in trial.label] == [
        "fp16, 2 profiles",
        "fp32, 2 profiles",
    ]
    assert len(result.trials) == 4 and all(trial.accepted for trial in result.trials)
    assert type(result.best) is type(route.fast)
    route.check(result.best)


@pytest.mark.no_gpu
def test_benchmark(route):
    timings = nbtrt.benchmark({"a": route.fast, "b": copy.deepcopy(route.fast)}, seconds=0.1)
    assert [series.is_converted for series in timings.series] == [False, True, True]
    assert timings.speedup("b").ratio > 0 and timings.segments["a"]


def test_error_by_module(route):
    errors = nbtrt.error_by_module(nbtrt.rebuild(route.fast, precision="fp16"))
    assert len(errors) >= 2 and not any(error.diverges for error in errors)
    assert 1e-5 < max(error.relative for error in errors) < 1e-2
    modules = {row.module for row in nbtrt.analyze(route.fast).ops}
    assert {error.module for error in errors} <= modules


@pytest.mark.slow
@pytest.mark.no_gpu
def test_the_dashboard_with_all_its_views(route, shell):
    shell.names["fast"] = route.fast
    for magic, view in (("coverage", "Coverage"), ("accuracy", "Accuracy"), ("shapes", "Shapes")):
        shell.run(f"%trt{magic} fast")
        assert type(shell.panel) is Dashboard and VIEWS[shell.panel.tabs.selected_index] == view
    panel = shell.panel
    panel.shapes.edit(panel.shapes.ranges.state["axes"][0]["label"], max=12)
    panel.accuracy.precision.value = "fp16"
    panel.rebuild.click()
    assert "now holds the new build" in panel.message.value
    assert "--precision fp16" in panel.line.value and ":12" in panel.line.value
    route.check(shell.names["fast"], 12)
    panel.latency.seconds.value = 0.1
    panel.latency.run.click()
    panel.accuracy.trace.click()
    assert "<img" in panel.latency.result.value and "<img" in panel.accuracy.along.value
    panel.builds.widget.receive({"action": "adopt", "value": "1"})
    assert nbtrt.analyze(shell.names["fast"]).precision == "fp32"
    assert "fast = " in panel.text() and "Builds" in panel.html()


@pytest.mark.slow
@pytest.mark.no_gpu
@pytest.mark.filterwarnings("ignore:.*no exported engine computes it alone")
def test_the_command_line(route, tmp_path, capsys):
    def run(*words):
        assert main([*map(str, words), "--json"]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    shapes = () if route.name == "accelerated" else ("--shape", "x", SHAPES["x"])
    module = ("--module", route.named) if route.instance else ()
    saved, engines = tmp_path / "saved.nbtrt", ENGINES[route.name]
    assert run("inspect", route.named, *shapes)["engine_count"] == engines
    run("convert", route.named, *shapes, "--samples", 2, "-o", saved)
    route.check(nbtrt.load(saved, module=route.instance))
    assert run("inspect", saved)["engine_count"] == engines
    assert run("bench", saved, *module, "--seconds", 0.1)["samples"]
    run("convert", saved, *module, "--format", "plans", "-o", tmp_path / "plans")
    assert len(list((tmp_path / "plans").glob("*.plan"))) == engines
