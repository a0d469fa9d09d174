"""The real Triton server on loopback, with its Python backend, and its config's own schema."""

import contextlib
import functools
import json
import os
import runpy
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import torch
from google.protobuf import text_format

HOME = Path(sys.prefix, "triton")
TYPES = {torch.float32: "FP32", torch.int64: "INT64", torch.bool: "BOOL"}
needs_triton = pytest.mark.skipif(
    not HOME.is_dir() and not os.environ.get("NBTRT_REQUIRE_TRITON"), reason="run scripts/setup dev"
)


@functools.cache
def schema():
    return runpy.run_path(HOME / "tritonclient/grpc/model_config_pb2.py")


def config_in(folder):
    return text_format.Parse((folder / "config.pbtxt").read_text(), schema()["ModelConfig"]())


class Client:
    def __init__(self, port):
        self._root = f"http://127.0.0.1:{port}/v2"
        self._open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open

    def ask(self, path, body=None):
        try:
            response = self._open(self._root + urllib.parse.quote(path), body, 120)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return json.loads(response.read() or "{}")

    def infer(self, model, tensors):
        """The outputs by name, or the error's text."""
        inputs = [
            {"name": n, "shape": x.shape, "datatype": TYPES[x.dtype], "data": x.flatten().tolist()}
            for n, x in tensors.items()
        ]
        body = json.dumps({"inputs": inputs}, ensure_ascii=False).encode()
        answer = self.ask(f"/models/{model}/infer", body)
        return answer.get("error") or {
            output["name"]: torch.tensor(output["data"]).reshape(output["shape"])
            for output in answer["outputs"]
        }


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def serving(repository, scratch):
    home, version = HOME / "pytriton/tritonserver", "{}.{}".format(*sys.version_info)
    backend = scratch / "backends/python"
    backend.mkdir(parents=True)
    for file in (*home.glob("backends/python/*"), *home.glob(f"python_backend_stubs/{version}/*")):
        (backend / file.name).symlink_to(file)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        *(home / "bin/tritonserver", "--model-repository", repository),
        *("--backend-directory", backend.parent, "--model-load-thread-count", "2"),
        *("--http-address", "127.0.0.1", "--http-port", str(port)),
        *(f"--allow-{each}=false" for each in ("grpc", "metrics", "sagemaker", "vertex-ai")),
        "--backend-config=python,shm-default-byte-size=4194304",
    ]
    libraries = f"{sys.base_prefix}/lib:{HOME}/nvidia_pytriton.libs"
    environment = os.environ | {"PYTHONHOME": sys.base_prefix, "LD_LIBRARY_PATH": libraries}
    with (log := scratch / "server.log").open("w") as file:
        process = subprocess.Popen(command, env=environment, stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + 150
        while not is_listening(port):  # the log says so a moment too early
            text = log.read_text(errors="replace")
            assert process.poll() is None and time.monotonic() < deadline, text[-4000:]
            time.sleep(0.2)
        yield Client(port)
    finally:
        process.terminate()
        process.wait(60)
