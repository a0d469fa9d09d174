"""A conversion leaves alone what other threads print, warn, draw, write and compute."""

import contextlib
import io
import random
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import randn

import nbtrt
from nbtrt.backend.machine import this_machine
from tests.cases.fault import Net
from tests.helpers import assert_same, mlp

X = randn(2, 4)


def convert_beside(work, model=None):
    stop = threading.Event()

    def loop():
        while not stop.wait(0.001):
            work()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(loop)
        try:
            return nbtrt.convert(model or mlp(4), X, cache=False, tf32=False)
        finally:
            stop.set()
            running.result()


def slow(s, x):
    time.sleep(0.01)
    return s.l(x)


@pytest.mark.no_gpu
def test_their_random_numbers_do_not_repeat_nor_count_as_the_models():
    drawn = []

    def draw():
        drawn.extend([torch.rand(1, dtype=torch.float64).item(), random.random(), np.random.rand()])

    fast = convert_beside(draw, Net(lambda s, x: slow(s, x) + torch.randn_like(x)))
    assert len(set(drawn)) == len(drawn) > 100
    assert fast.report.accuracy.passed and not fast.report.parts


def test_the_models_own_draws_are_still_found():
    fast = convert_beside(lambda: None, Net(lambda s, x: s.l(x) * random.random()))
    assert "draws random numbers" in repr(fast.report) and fast.report.accuracy.passed


def test_their_prints_and_warnings_arrive_and_the_models_do_not():
    def talk():
        lines.append(print("epoch"))
        warnings.warn("loss", stacklevel=1)

    def noisy(s, x):
        print("the model's")
        return slow(s, x)

    lines = []
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        warnings.catch_warnings(record=True) as heard,
    ):
        warnings.simplefilter("always")
        convert_beside(talk, Net(noisy))
    assert out.getvalue() == "epoch\n" * len(lines) and len(lines) > 10
    assert sum(str(each.message) == "loss" for each in heard) == len(lines)


@pytest.mark.no_gpu
def test_their_warnings_arrive_while_torchs_about_a_driver_are_held_back(monkeypatch):
    def is_available():
        warnings.warn("an old driver", stacklevel=1)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(warnings.warn, "loss").result()
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    with pytest.warns(UserWarning) as heard:
        this_machine()
    assert [str(each.message) for each in heard] == ["loss"]


SERVER = {"scale": 2.0, "requests": 0, "log": [], "forwards": 0}


def served(s, x):
    SERVER["forwards"] += 1
    return slow(s, x) * SERVER["scale"]


def test_their_writes_stay_and_the_models_are_undone():
    made = []

    def serve():
        SERVER["requests"] += 1
        SERVER["log"].append(1)
        made.append(1)

    SERVER.update(requests=0, log=[], forwards=0)
    convert_beside(serve, Net(served))
    assert (SERVER["requests"], len(SERVER["log"]), SERVER["forwards"]) == (len(made), len(made), 0)


def test_they_go_on_training_a_model_of_their_own():
    other, x, losses = mlp().train(), randn(4, 8), []
    optimiser = torch.optim.SGD(other.parameters(), 1e-3)

    def train():
        optimiser.zero_grad()
        (loss := other(x).pow(2).mean()).backward()
        optimiser.step()
        losses.append(loss.item())

    convert_beside(train)
    assert len(losses) > 10 and losses == sorted(losses, reverse=True)


def test_conversions_in_a_pool_leave_the_process_as_it_was():
    def state():
        return sys.stdout, sys.stderr, warnings.showwarning, list(warnings.filters)

    models, before = [mlp(4) for _ in range(3)], state()
    with ThreadPoolExecutor(3) as pool:
        made = list(pool.map(lambda m: nbtrt.accelerate(m, lambda m: m(X), tf32=False), models))
    assert state() == before
    for fast, model in zip(made, models, strict=True):
        assert_same(fast, model, X)
