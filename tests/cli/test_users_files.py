"""No output replaces an input or a file of another kind, and nothing but JSON reaches stdout."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import torch

import nbtrt
from nbtrt.cli.main import main
from tests.helpers import assert_same, mlp

pytestmark = pytest.mark.no_gpu
X = torch.randn(2, 8)
FACTORIES = """
import torch
def whole():
    return torch.nn.Linear(4, 4).eval(), (torch.ones(2, 4),)
def split():
    layer = torch.nn.Linear(4, 4)
    return lambda x: layer(torch.special.bessel_j0(layer(x))), (torch.ones(2, 4),)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    Path("own_models.py").write_text(FACTORIES)
    torch.save(mlp().state_dict(), "weights.pt")
    torch.onnx.export(mlp(), (X,), "model.onnx", dynamo=False)
    yield
    sys.modules.pop("own_models", None)


def contents():
    return {path: path.read_bytes() for path in Path().glob("*.*") if path.is_file()}


@pytest.mark.parametrize("target", ["own_models.py", "weights.pt", "model.onnx"])
def test_no_way_of_writing_replaces_a_file_of_another_kind(target):
    before, fast = contents(), nbtrt.convert("model.onnx", X)
    assert main(["convert", "own_models.py:whole", "-o", target]) == 2
    assert main(["inspect", "own_models.py:whole", "--html", target]) == 2
    for write in (fast.save, fast.engines[0].write_onnx):
        with pytest.raises(nbtrt.NbtrtError, match="would replace"):
            write(target)
    assert contents() == before


def test_a_file_of_the_same_kind_is_replaced():
    fast = nbtrt.convert("model.onnx", X)
    for _ in range(2):
        fast.save("saved.pt"), fast.engines[0].write_onnx("engine.onnx")
        assert main(["convert", "model.onnx", "-o", "model.plan", "--html", "report.html"]) == 0


def test_an_export_does_not_replace_the_file_that_it_was_converted_from():
    nbtrt.convert(mlp(), X).export("out")
    with pytest.raises(nbtrt.NbtrtError, match="was read from"):
        nbtrt.convert("out/model.onnx", X, precision="fp16").export("out")


def test_a_name_that_says_plan_gets_a_plan_or_the_reason(capsys):
    assert main(["convert", "own_models.py:whole", "-o", "whole.engine"]) == 0
    assert Path("whole.engine").read_bytes()[1:4] == b"trt"
    assert main(["convert", "own_models.py:split", "-o", "split.plan"]) == 2
    assert "no single engine" in capsys.readouterr().err and not Path("split.plan").exists()


TERMINATED = """
import os, signal, sys, torch, nbtrt
fast, moves = nbtrt.convert(torch.nn.Linear(8, 8), torch.ones(2, 8)), []
def audit(event, args):
    if event == "os.rename" and "out" in os.fsdecode(args[0]).split(os.sep):
        moves.append(args)
        if len(moves) == 3:
            signal.raise_signal(signal.SIGTERM)
sys.addaudithook(audit)
fast.export("out")
"""


@pytest.mark.slow
def test_sigterm_during_an_export_leaves_one_whole_version():
    nbtrt.convert(mlp(), X).export("out")
    names = sorted(os.listdir("out"))
    assert subprocess.run([sys.executable, "-c", TERMINATED]).returncode == -signal.SIGTERM
    assert sorted(os.listdir("out")) == names
    assert json.loads(Path("out/model.json").read_text())["model"] == "Linear"
    nbtrt.convert(mlp(), X).export("out")  # which checks each file against model.json


@pytest.mark.slow
def test_only_json_reaches_stdout():
    loud = "import os, atexit\nos.system('echo downloading')\natexit.register(print, 'bye')\n"
    Path("loud.py").write_text(loud + FACTORIES)
    command = [sys.executable, "-m", "nbtrt", "inspect", "loud.py:whole", "--json"]
    done = subprocess.run(command, capture_output=True, check=True, text=True)
    assert json.loads(done.stdout)["coverage"] == 1 and "downloading" in done.stderr


def linked(data_folder):
    model = mlp(32, 64)
    for name in ("blobs", "snapshot", "elsewhere"):
        Path(name).mkdir()
    torch.onnx.export(model, (torch.ones(2, 32),), "plain.onnx", dynamo=False)
    onnx.save(
        onnx.load("plain.onnx"), "blobs/1a", save_as_external_data=True, location="model.data"
    )
    Path("blobs/model.data").rename(Path(data_folder, "2b"))
    Path("snapshot/model.onnx").symlink_to("../blobs/1a")
    Path("snapshot/model.data").symlink_to(f"../{data_folder}/2b")
    return model


def test_a_file_and_its_data_may_be_links_into_one_folder():
    model = linked("blobs")
    assert_same(nbtrt.convert("snapshot/model.onnx"), model, torch.randn(2, 32))


def test_a_link_to_anywhere_else_is_refused():
    linked("elsewhere")
    with pytest.raises(nbtrt.NbtrtError, match="cannot be read"):
        nbtrt.convert("snapshot/model.onnx")
