import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nbtrt
from nbtrt.shapes.recording import Recording
from tests.helpers import Function, Pair, Sandwich, assert_same
from tests.traffic import requests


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


def recording(sizes):
    seen = Recording()
    seen.calls = [{"ids": size, "mask": size} for size in sizes]
    return seen


@pytest.mark.parametrize("seed", range(3))
def test_four_profiles_halve_the_distance_and_each_earns_its_place(seed):
    seen = recording(requests(2000, seed))
    one, four = (seen.fit(seen.profiles(count)) for count in (1, 4))
    assert (four.covered, len(four.shares)) == (1, 4)
    assert four.distance <= one.distance / 2 and min(four.shares) >= 0.05


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 300)), min_size=1, max_size=30),
    st.integers(1, 6),
    st.booleans(),
    st.sampled_from([0, 0.3]),
    st.booleans(),
)
def test_every_call_stays_covered(sizes, count, steps, headroom, close_gaps):
    seen = recording(sizes)
    profiles = seen.profiles(count, steps=steps, headroom=headroom, close_gaps=close_gaps)
    assert seen.fit(profiles).covered == 1 and len(profiles) <= count


def test_steps_and_headroom():
    seen = Recording()
    seen.calls = [{"x": (1, length)} for length in (32, 64, 64, 160)]
    assert seen.profiles(steps=True, headroom=0.25) == [{"x": "1,32:64:224/32"}]


class Masked(Sandwich):
    def forward(self, x, mask=None):
        return super().forward(x if mask is None else x * mask[:, None])


def test_calls_of_several_forms():
    model = Masked()
    with nbtrt.record(model) as seen:
        model(torch.ones(2, 4), torch.ones(2))
        model(torch.ones(3, 4), mask=torch.ones(3))
        model(x=torch.ones(9, 4))
    assert [len(form) for form in seen.forms] == [2, 1]
    for example in ((torch.ones(2, 4),), (torch.ones(2, 4), torch.ones(2))):
        fast = nbtrt.convert(model, example, shapes=seen.profiles())
        assert_same(fast, model, *(torch.rand(9, 4), torch.rand(9))[: len(example)])
    with nbtrt.record(model) as seen:
        model(torch.ones(2, 4)), model(torch.ones(2, 4)), model(torch.ones(4))
    assert "in 2 forms" in repr(seen)
    with pytest.raises(nbtrt.NbtrtError, match=r"rank of .* differs"):
        seen.profiles()


def test_a_library_that_calls_forward_itself_is_seen_once():
    model = Sandwich()
    with nbtrt.record(model) as seen:
        model.forward(torch.ones(2, 4)), model(torch.ones(3, 4))
    assert seen.calls == [{"x": (2, 4)}, {"x": (3, 4)}] and "forward" not in vars(model)


def test_an_even_sample_is_stored_and_a_pickle_holds_the_shapes():
    model = Sandwich()
    with nbtrt.record(model, keep=8) as seen:
        for number in range(200):
            model(torch.full((1, 4), float(number)))
    numbers = [stored.load().args[0][0, 0] for stored in seen.stored]
    assert len(numbers) == 8 and numbers == sorted(numbers) and numbers[-1] > 100
    assert vars(pickle.loads(pickle.dumps(seen))) == {"calls": seen.calls}


def test_recording_changes_nothing_for_copies_or_transforms():
    model, x, forward = Sandwich(), torch.ones(2, 4), Sandwich.forward
    with nbtrt.record(model) as seen:
        twin = copy.deepcopy(model)
        torch.testing.assert_close(torch.vmap(model)(x), model(x))
        torch.func.grad(lambda x: model(x).sum())(x)
    twin.last.bias.data += 1
    torch.testing.assert_close(twin(x), model(x) + 1)
    assert len(seen) == 3 and Sandwich.forward is forward


def test_a_stored_call_keeps_an_object_as_it_was():
    model, cache = Pair(lambda x, cache: vars(cache).setdefault("x", x)), SimpleNamespace()
    with nbtrt.record(model) as seen:
        model(torch.ones(2), cache)
    assert seen.stored[0].load().shapes == seen.calls[0] == {"x": (2,)}


def test_steps_are_taken_only_if_the_model_needs_them():
    any_size, fours = Function(torch.relu), Function(lambda x: x + x[:, ::4].repeat(1, 4))
    seen = Recording()
    seen.calls = [{"x": (1, length)} for length in (16, 32, 48, 64, 256, 272, 512)]
    for model, length in ((any_size, 20), (fours, 48)):
        fast = nbtrt.convert(model, torch.ones(1, 32), shapes=seen.profiles(2))
        assert_same(fast, model, torch.randn(1, length))


def test_a_model_can_be_saved_while_it_is_recorded(tmp_path):
    model = Sandwich()
    with nbtrt.record(model) as seen:
        torch.save(model, tmp_path / "model.pt")
        torch.load(tmp_path / "model.pt", weights_only=False)(torch.ones(2, 4))
    assert not seen.calls and "__call__" not in vars(Sandwich)


def test_a_request_that_the_model_refuses_is_not_recorded():
    model = Sandwich()
    with nbtrt.record(model) as seen:
        model(torch.ones(2, 4))
        with pytest.raises(RuntimeError):
            model(torch.ones(2, 7))
        model(torch.ones(3, 4))
    assert [call.shapes for call in seen.stored] == seen.calls == [{"x": (2, 4)}, {"x": (3, 4)}]
