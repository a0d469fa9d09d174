import pytest

import nbtrt
from tests.cases import CASES, CORE, FAMILIES, REPORTED
from tests.helpers import IS_OLDER_TORCH, assert_same

PARTLY_IN_TORCH = {
    "bare_squeeze_dynamic_batch",
    "float64_step_needs_its_precision",
    "boolean_mask_row_selection",
    "python_branch_on_item",
}
ONE_TORCH_STEP = {
    "graph_attention_edge_softmax": ["aten.index"],
    "speech_frames_from_durations": ["aten.repeat_interleave"],
}


@pytest.mark.parametrize("name", [*CORE, *REPORTED])
def test_case_is_right(name):
    case = CASES[name]()
    fast = nbtrt.convert(case.module, case.args, case.kwargs, shapes=case.shapes, tf32=False)
    assert fast.report.accuracy.passed is True
    assert (fast.report.coverage == 1) == (name not in PARTLY_IN_TORCH)
    assert fast.engines
    assert_same(fast, case.module, *case.args)
    for args in case.others:
        if name == "python_int_input_changes":
            with pytest.raises(nbtrt.NbtrtError, match=r"style is 4.*style 2"):
                fast(*args)
        else:
            assert_same(fast, case.module, *args)


@pytest.mark.parametrize("name", sorted(set(FAMILIES) - {"packed_lstm_unsorted_lengths"}))
def test_family_stays_in_engines(name, tmp_path):
    if IS_OLDER_TORCH and name == "speech_frames_from_durations":
        pytest.skip("it cannot trace a convolution over a size that depends on data")
    case = CASES[name]()
    fast = nbtrt.convert(case.module, case.args, shapes=case.shapes, tf32=False)
    outside = [row.op for row in fast.report.ops if not row.in_engine]
    assert outside == ONE_TORCH_STEP.get(name, [])
    assert len(fast.engines) == 1 + len(outside) and fast.report.flop_coverage > 0.95
    fast.save(tmp_path / "saved")
    for module in (fast, nbtrt.load(tmp_path / "saved")):
        for args in (case.args, *case.others):
            assert_same(module, case.module, *args)


@pytest.mark.parametrize(
    "name",
    sorted({*CORE, *REPORTED, "packed_lstm_unsorted_lengths"} - {"python_int_input_changes"}),
)
def test_case_survives_saving(name, tmp_path):
    case = CASES[name]()
    fast = nbtrt.convert(case.module, case.args, shapes=case.shapes, verify=False, tf32=False)
    fast.save(tmp_path / "saved")
    loaded = nbtrt.load(tmp_path / "saved", case.module)
    for args in (case.args, *case.others):
        assert_same(loaded, case.module, *args)
