"""The form of a fault: a function that raises AssertionError for as long as the fault exists.

Under `@fault` a clear NbtrtError is a cure; under `@must_work` only torch's result is. Some of them
kill their process, so run each in a child.
"""

import contextlib
import functools
import io
import os
import resource
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import pytest
import torch
from torch import nn, randn

import nbtrt

FAULTS = {}


def _register(function, cures):
    @functools.wraps(function)
    def run():
        torch.manual_seed(0)
        with (
            tempfile.TemporaryDirectory() as at,
            pytest.MonkeyPatch.context() as patch,
            contextlib.suppress(*cures),
        ):
            patch.chdir(at)
            function()

    FAULTS[function.__name__] = run
    return run


def fault(function):
    return _register(function, [nbtrt.NbtrtError])


def must_work(function):
    return _register(function, [])


class Net(nn.Module):
    """One Linear, `l`, and the forward `f(self, x)`."""

    def __init__(self, f, **attributes):
        super().__init__()
        self.l, self.f = nn.Linear(4, 4), f
        for name, value in attributes.items():
            setattr(self, name, value)
        self.eval()

    def forward(self, x):
        return self.f(self, x)


def agree(got, want, what=""):
    assert got.shape == want.shape, f"{what} shape {got.shape}, torch's {want.shape}"
    gap = (got.double() - want.double()).abs().max()
    assert torch.allclose(got, want, rtol=2e-3, atol=2e-4), f"{what} off by {gap:.3g}"


def in_child(work):
    """The exit code of `work` in a forked child; minus the signal if it died."""
    pid = os.fork()
    if not pid:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        try:
            os._exit(work() or 0)
        finally:
            os._exit(99)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def convert_with_ctrl_c(model, x, when, **options):
    """Sends this process one real SIGINT, on entering the first function for which `when` holds."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sent = []

    def tracer(frame, event, arg):
        if not sent and when(frame):
            sent.append(True)
            signal.raise_signal(signal.SIGINT)

    sys.settrace(tracer)
    try:
        return nbtrt.convert(model, x, **options), sent
    except KeyboardInterrupt:
        return None, sent
    finally:
        sys.settrace(None)


def qualified(frame):
    """Python 3.10 has no `co_qualname`."""
    if hasattr(code := frame.f_code, "co_qualname"):
        return code.co_qualname
    owner = frame.f_locals.get("self") if code.co_varnames[:1] == ("self",) else None
    return f"{type(owner).__name__}.{code.co_name}"


def callers(frame):
    return [qualified(f) for f, _ in traceback.walk_stack(frame)]


def allow_memory(gib):
    used = int(Path("/proc/self/statm").read_text().split()[5]) * 4096
    resource.setrlimit(resource.RLIMIT_DATA, (used + int(gib * 2**30), -1))


def converts_within(gib, model, x, shapes):
    def work():
        allow_memory(gib)
        with contextlib.suppress(nbtrt.NbtrtError):
            nbtrt.convert(model, x, shapes=shapes)

    code = in_child(work)
    assert code == 0, f"child ended with {code} (99: a raw error, the allocator's RuntimeError)"


def run_cell(cell):
    from IPython.core.interactiveshell import InteractiveShell

    os.environ["IPYTHONDIR"] = os.getcwd()
    shell = InteractiveShell.instance()
    shell.user_ns.update(model=Net(lambda s, x: s.l(x)), x=randn(2, 4))
    with contextlib.redirect_stdout(io.StringIO()):
        shell.run_cell("%load_ext nbtrt\nimport asyncio")
        shell.run_cell(cell).raise_error()
