import pytest
import torch

import nbtrt
from tests.helpers import Sandwich, assert_same


def test_profiles_from_real_calls():
    model = Sandwich()
    with nbtrt.record(model) as seen:
        for batch in (2, 3, 3, 1, 64, 60, 64):
            model(torch.randn(batch, 4))
    model(torch.randn(99, 4))
    assert seen.profiles() == [{"x": "1:3:64,4"}]
    assert seen.profiles(2) == [{"x": "1:3:3,4"}, {"x": "60:64:64,4"}]
    assert seen.sizes("x", 0)[64] == 2
    assert_same(nbtrt.convert(model, torch.randn(2, 4), shapes=seen), model, torch.randn(33, 4))


def test_an_empty_recording_says_so():
    with nbtrt.record(Sandwich()) as seen, pytest.raises(nbtrt.NbtrtError, match="No call"):
        seen.profiles()
