"""Exports that someone without nbtrt can build and check."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import nbtrt
from nbtrt.deployment import check_script
from tests.deployment.triton_server import config_in, needs_triton
from tests.helpers import Sandwich, twist

pytestmark = pytest.mark.filterwarnings(
    "ignore:Part of|The model has no plan|Requests are|It is served"
)
X = torch.randn(3, 4)


class Labelling(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 5)
        self.eval()

    def forward(self, x):
        return {"scores": self.layer(x), "label": self.layer(x).argmax(1)}


def checked(folder, name="model.onnx"):
    command = [sys.executable, "-I", folder / "check.py", folder / name]
    return subprocess.run(command, capture_output=True, text=True)


def samples_in(folder):
    return json.loads((folder / "model.json").read_text())["samples"]


@pytest.mark.no_gpu
def test_the_script_passes_the_export_and_fails_other_weights(tmp_path):
    shapes = [{"x": "1:3:4,4"}, {"x": "8:16:32,4"}]
    fast = nbtrt.convert(model := Labelling(), X, shapes=shapes)
    fast.export(tmp_path, samples=3, rename={"x": "rows"})
    assert [each["profile"] for each in samples_in(tmp_path)] == [0, 0, 1]
    with np.load(tmp_path / "samples/0.npz") as sample:
        np.testing.assert_array_equal(sample["inputs/rows"], X.numpy(force=True))
        np.testing.assert_allclose(sample["outputs/scores"], model(X)["scores"].numpy(force=True))
    assert (tmp_path / "trtexec.sh").read_text().endswith("check.py model.rebuilt.plan\n")
    assert "nbtrt" not in (tmp_path / "check.py").read_text()
    passed = checked(tmp_path)
    assert (passed.returncode, passed.stdout.count("passed")) == (0, 6)
    nbtrt.convert(Labelling(), X, shapes=shapes).export(tmp_path / "other", rename={"x": "rows"})
    failed = checked(tmp_path, "other/model.onnx")
    assert failed.returncode == 1 and "elements are off" in failed.stdout


@pytest.mark.parametrize(
    ("got", "norm", "words"),
    [
        ([1.0005, np.nan, -np.inf], np.inf, ""),
        ([1.01, np.nan, -np.inf], np.inf, "1 of 3"),
        ([1.0, 0.0, -np.inf], np.inf, "1 of 3"),
        ([1.0005, np.nan, -np.inf], 1e-4, "norm"),
        ([1.0], np.inf, "shape"),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_the_scripts_comparison(got, norm, words):
    sample = {"outputs/y": np.array([1.0, np.nan, -np.inf]), "tolerance/y": [1e-3, 0.0, norm]}
    fault = check_script.fault_in(np.array(got), sample, "y")
    assert words in fault and bool(fault) == bool(words)


def test_samples_are_written_only_if_asked_for_and_go_with_the_next_export(tmp_path):
    fast = nbtrt.convert(Labelling(), X)
    fast.export(tmp_path, samples=1)
    fast.export(tmp_path)
    assert not [*tmp_path.rglob("*.npz")] and not (tmp_path / "check.py").exists()


def test_a_model_of_several_steps_has_samples_but_no_script(tmp_path):
    nbtrt.convert(Sandwich(twist), X).export(tmp_path, samples=1)
    assert samples_in(tmp_path) == [{"file": "samples/0.npz", "engine": None, "profile": 0}]
    assert not (tmp_path / "check.py").exists()


@pytest.mark.no_gpu
def test_an_accelerated_objects_engine_is_checked_too(tmp_path):
    nbtrt.export(nbtrt.accelerate(Labelling(), lambda m: m(X)), tmp_path, samples=1)
    assert checked(tmp_path).returncode == 0


def test_an_export_of_several_parts_does_not_claim_that_ops_run_in_torch(tmp_path):
    model = torch.nn.Linear(4, 4).eval()
    fast = nbtrt.accelerate(model, lambda m: (m(torch.randn(2, 4)), m(torch.randn(2, 3, 4))))
    with pytest.warns(UserWarning, match="own Python calls its engines"):
        nbtrt.export(fast, tmp_path)


@needs_triton
@pytest.mark.no_gpu
def test_the_tensorrt_backend_from_a_machine_with_no_gpu(tmp_path):
    """A script that notes its arguments stands in for trtexec, which needs a GPU."""
    fast, folder = nbtrt.convert(Labelling(), X, shapes={"x": "1:3:16,4"}), tmp_path / "model"
    with pytest.warns(UserWarning, match="sh trtexec.sh"):
        fast.export(folder, "triton", backend="tensorrt", outputs=["scores"])
    config = config_in(folder)
    assert (config.backend, config.max_batch_size) == ("tensorrt", 16)
    assert [value.name for value in onnx.load(folder / "model.onnx").graph.output] == ["scores"]
    (tmp_path / "trtexec").write_text('#!/bin/sh\necho "$@" > 1/model.plan\n')
    (tmp_path / "trtexec").chmod(0o755)
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    subprocess.run(["sh", folder / "trtexec.sh"], env=path, check=True)
    flags = (folder / "1/model.plan").read_text().split()
    assert {"--saveEngine=1/model.plan", "--stronglyTyped", "--maxShapes=x:16x4"} <= {*flags}
    fast.export(folder, "triton", backend="tensorrt", samples=1)
    assert not (folder / "1/model.plan").exists()
    assert checked(folder).returncode == 0


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (Sandwich(twist), {"format": "triton", "backend": "tensorrt"}, "no single engine"),
        (Sandwich(), {"format": "triton", "backend": "tensort"}, "tensorrt"),
        (Sandwich(), {"backend": "python"}, "format="),
    ],
)
def test_a_backend_that_cannot_be_had_is_refused(model, options, words, tmp_path):
    with pytest.raises(nbtrt.NbtrtError, match=words):
        nbtrt.convert(model, X).export(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("options", [{}, {"format": "triton", "backend": "tensorrt"}])
def test_limits_are_stated_under_the_new_names(options, tmp_path):
    class Scorer(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.head = nn.Embedding(200, 8), nn.Linear(8, 2)

        def forward(self, ids, x):
            return self.head(self.words(ids) + x)

    fast = nbtrt.convert(Scorer(), (torch.tensor([1, 2]), torch.randn(2, 8)), precision="fp16")

    def limits(folder, **more):
        written = json.loads((fast.export(folder, **options, **more) / "model.json").read_text())
        found = written.get("limits") or written["engines"][0]["limits"]
        return {limit["input"]: (limit["kind"], limit["max"]) for limit in found}

    plain = limits(tmp_path / "plain")
    assert plain["ids"] == ("index", 199) and plain["x"][0] == "magnitude"
    renamed = limits(tmp_path / "renamed", rename={"ids": "tokens", "output": "scores"})
    assert renamed == {"tokens": plain["ids"], "x": plain["x"]}
