"""Checks each TensorRT name that the code uses against classic TensorRT's compiled bindings.

    python -m scripts.check_classic_names 10.3.0 10.16.1.11 11.4.0.106

The bindings cannot be imported without a GPU's libraries, so this looks for each name among the
strings of the binary. That shows a name to exist, not that its signature is the same.
"""

from __future__ import annotations

import ast
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import tensorrt_rtx

SOURCES = [
    f"backend/{name}.py"
    for name in ("worker", "flavours", "execution_context", "gpu", "cuda_graphs")
]
# These functions return before they reach a name of RTX's when the flavour is classic.
RTX_ONLY = ("set_targets", "_new_rtx_context", "save_kernels")
NOT_THEIRS = ("itemsize",)  # torch's dtype has one too
ALSO = {
    "create_execution_context",
    "FLOAT",
    "HALF",
    "BF16",
    "BOOL",
    "INT64",
    "INT32",
    "INT8",
    "UINT8",
}


def names_used() -> set[str]:
    known = set(dir(tensorrt_rtx))
    for member in vars(tensorrt_rtx).values():
        inner = (
            [x for x in vars(member).values() if isinstance(x, type)]
            if isinstance(member, type)
            else []
        )
        known.update(
            name for kind in (member, *inner) if isinstance(kind, type) for name in vars(kind)
        )
    used = set()
    for source in SOURCES:
        tree = ast.parse(Path(__file__).parents[1].joinpath("nbtrt", source).read_text())
        for function in (n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef)):
            if function.name not in RTX_ONLY:
                used |= {n.attr for n in ast.walk(function) if isinstance(n, ast.Attribute)}
                used.add(function.name)  # a callback's
    return {name for name in used & known if name[0] != "_" and name not in NOT_THEIRS} | ALSO


def bindings(version: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        download = ["pip", "download", "-q", "--no-deps", "-d", folder]
        subprocess.run(
            [sys.executable, "-m", *download, f"tensorrt-cu12-bindings=={version}"], check=True
        )
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            return b"".join(wheel.read(n) for n in wheel.namelist() if n.endswith((".so", ".pyd")))


def main() -> int:
    names, failures = names_used(), 0
    for version in sys.argv[1:]:
        binary = bindings(version)
        missing = sorted(name for name in names if name.encode() + b"\0" not in binary)
        print(f"{version}: {len(names) - len(missing)} of {len(names)} names found", *missing)
        failures += len(missing)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
