import io

import pytest
import tensorrt_rtx as trt
import torch
from torch import nn

import nbtrt
from nbtrt.torch2trt import (
    ListDataset,
    TensorBatchDataset,
    TRTModule,
    tensorrt_converter,
    torch2trt,
)
from tests.helpers import Function, Pair, Sandwich, assert_same

X = torch.randn(2, 4)


def test_the_usual_script():
    model = Sandwich()
    model_trt = torch2trt(
        model,
        [X],
        fp16_mode=True,
        max_batch_size=8,
        max_workspace_size=1 << 25,
        use_onnx=True,
        input_names=["image"],
        output_names=["scores"],
        log_level=trt.Logger.ERROR,
    )
    assert repr(model_trt.engines[0]).startswith("<Engine (image) -> (scores)")
    assert (model_trt.report.precision, model_trt.engine.serialize()) == (
        "fp16",
        model_trt.engines[0].plan,
    )
    torch.save(model_trt.state_dict(), file := io.BytesIO())
    loaded = TRTModule()
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for batch in (1, 8):
        assert_same(loaded, model, torch.randn(batch, 4), rtol=1e-2, atol=1e-2)


def test_min_opt_and_max_shapes():
    model = Pair(lambda x, y: torch.cat([x, y], 1))
    fast = torch2trt(
        model, [X, X], min_shapes=[(1, 4)] * 2, opt_shapes=[(3, 4)] * 2, max_shapes=[(6, 4)] * 2
    )
    assert fast.report.shapes[0]["y"].endswith("1:3:6,4")
    assert_same(fast, model, torch.randn(6, 4), torch.randn(6, 4))


def test_axis_zero_is_real():
    model, t = Function(lambda t: t[3]), torch.randn(7, 3, 4)
    assert_same(torch2trt(model, [t]), model, t)
    with pytest.warns(UserWarning, match="narrowed.*4 to 7"):
        fast = torch2trt(model, [t], max_batch_size=7)
    assert_same(fast, model, t[:4])


def test_datasets():
    model, dataset = Sandwich(), ListDataset()
    dataset.insert((X,))
    with dataset.record(model):
        model(torch.randn(6, 4))
    assert torch2trt(model, dataset).report.shapes == ({"x": "2:2:6,4"},)
    rows = TensorBatchDataset([torch.randn(30, 4)])
    with rows.record(model):
        model(X)
    assert (len(rows), rows[31][0].tolist()) == (32, X[1:].tolist())
    fast = torch2trt(model, [X], int8_mode=True, int8_calib_dataset=rows)
    assert b"QuantizeLinear" in fast.engines[0].onnx
    assert_same(fast, model, X, atol=0.05)


def test_what_is_not_honoured_is_never_silent(capsys):
    for options, message in [
        ({"default_device_type": trt.DeviceType.DLA}, "useDLACore"),
        ({"dla_core": 1}, "useDLACore"),
        ({"fp16_mod": True}, "Did you mean fp16_mode"),
        ({"min_shapes": [(1, 4), (1, 4)]}, "one shape for each"),
    ]:
        with pytest.raises(nbtrt.NbtrtError, match=message):
            torch2trt(Sandwich(), [X], **options)
    with pytest.raises(nbtrt.NbtrtError, match=r"nbtrt\.converter"):
        tensorrt_converter("torch.relu")
    with pytest.warns(UserWarning, match="inputs alone"):
        torch2trt(nn.Linear(4, 4).eval(), [X], int8_mode=True, log_level=trt.Logger.INFO)
    assert "aten.linear" in capsys.readouterr().out
