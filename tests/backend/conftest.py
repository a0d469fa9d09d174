import dataclasses
import gc

import pytest
import torch

from nbtrt.acceleration import accelerator
from nbtrt.backend import flavours
from nbtrt.backend.builder import Builder, Plan
from nbtrt.backend.machine import Gpu, this_machine
from nbtrt.backend.preflight import choose_target
from nbtrt.core.settings import Settings
from nbtrt.pipeline import conversion
from nbtrt.storage import archive
from nbtrt.tuning import tuner
from tests.backend.recording_cuda import RecordingCuda
from tests.backend.stand_in import TensorRT


@pytest.fixture
def stand_in(monkeypatch, empty_cache):
    """Conversions take the GPU route, on CPU memory. Building stays real."""
    preview = choose_target(this_machine(), Settings(runtime="onnxruntime"))
    trt = TensorRT(RecordingCuda(monkeypatch))
    trt.target = dataclasses.replace(preview, gpu=Gpu("Stand-in", (8, 9)), capabilities=("8.9",))
    flavours.logger_of(flavours.load("rtx"))
    build = Builder.build

    def noting(self, spec, trial=False):
        plan = build(self, spec, trial)
        if isinstance(plan, Plan):
            trt.cuda.log.append(("built",))
            trt.specs[plan.data] = spec
        return plan

    def target(machine, settings, *_, **__):
        is_preview = settings.runtime == "onnxruntime"
        return choose_target(machine, settings) if is_preview else trt.target

    monkeypatch.setattr(Builder, "build", noting)
    monkeypatch.setattr(flavours, "load", lambda flavour: trt)
    for module in (conversion, archive, accelerator, tuner):
        monkeypatch.setattr(module, "choose_target", target)
    yield trt
    gc.collect()  # while torch.cuda is still the recording one
    assert not trt.violations


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def device(request):
    """Where the tensors of a case that runs in TensorRT's executor live."""
    if request.param == "real":
        return torch.device("cuda", 0)
    request.getfixturevalue("stand_in")
    return torch.device("cpu")
