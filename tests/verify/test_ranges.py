import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nbtrt
from tests.helpers import Function, Pair, Sandwich, assert_same


def checked(x):
    assert x.shape[0] <= 6
    return x + 1


def skip_connection(x):
    return x + F.interpolate(F.max_pool1d(x, 4), scale_factor=4)


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize(
    ("function", "example", "spec", "message"),
    [
        (lambda x: x.view(4, 3) * 2, (4, 3), "1:8,3", "fixes axis 0 of x at 4"),
        (lambda x: x + torch.ones(4, 3), (4, 3), "1:8,3", "fixes axis 0 of x at 4"),
        (lambda x: x[3] * 2, (5, 3), "1:8,3", "narrows axis 0 of x to 4 to 8"),
        (checked, (5, 3), "1:8,3", "narrows axis 0 of x to 1 to 6"),
        (skip_connection, (1, 1, 8), "1,1,4:8:16", r"(?s)steps of 4.*--shape x 1,1,4:8:16/4"),
    ],
)
def test_the_model_limits_an_axis(function, example, spec, message, verify):
    with pytest.raises(nbtrt.NbtrtError, match=message) as caught:
        nbtrt.convert(Function(function), torch.randn(example), shapes={"x": spec}, verify=verify)
    assert "test_ranges.py:" in str(caught.value)


def test_steps():
    model = Function(skip_connection)
    fast = nbtrt.convert(model, torch.randn(1, 1, 8), shapes={"x": "1,1,4:8:16/4"})
    assert_same(fast, model, torch.randn(1, 1, 12))
    with pytest.raises(nbtrt.NbtrtError, match="steps of 4"):
        fast(torch.randn(1, 1, 10))


def test_an_example_of_size_one():
    model = Sandwich()
    fast = nbtrt.convert(model, torch.randn(1, 1, 4), shapes={"x": "1:8,0:5,4"})
    assert fast.report.shapes == ({"x": "1:1:8,0:1:5,4"},)
    for shape in [(1, 1, 4), (8, 3, 4), (2, 0, 4)]:
        assert_same(fast, model, torch.randn(shape))


@pytest.mark.parametrize("special", [1, 7])
def test_a_branch_on_size_is_kept(special):
    model = Sandwich(lambda x: x * 3 if x.shape[0] == special else x)
    options = {"shapes": {"x": "1:4:16,4"}, "verify": False}
    fast = nbtrt.convert(model, torch.randn(4, 4), **options)
    assert "test_ranges.py:" in fast.report.notices[0]
    assert (fast.report.coverage, len(fast.engines)) == (1, 2)
    for batch in range(1, 17):
        assert_same(fast, model, torch.randn(batch, 4))


def test_new_ranges_may_take_the_other_branch():
    model = Sandwich(lambda x: x * 3 if x.shape[0] > 4 else x)
    fast = nbtrt.convert(model, torch.randn(2, 4), shapes={"x": "2:4,4"}).with_shapes(
        {"x": "5:9,4"}
    )
    assert fast.report.coverage == 1
    assert_same(fast, model, torch.randn(7, 4))


def test_axes_that_the_model_ties():
    args = (torch.randn(2, 3), torch.randn(2, 3))
    fast = nbtrt.convert(
        Pair(lambda x, y: torch.cat([x, y], 1)), args, shapes={"x": "1:8,3", "y": "1:8,3"}
    )
    assert "tied" in fast.report.notices[0]
    with pytest.raises(nbtrt.NbtrtError, match="must be equal"):
        fast(torch.randn(2, 3), torch.randn(3, 3))
    with pytest.raises(nbtrt.NbtrtError, match="one name and one range"):
        fast.with_shapes({"x": "1:8,3", "y": "1:9,3"})


def test_a_fixed_axis_that_the_model_refuses():
    fast = nbtrt.convert(Sandwich(), torch.randn(2, 4))
    with pytest.raises(nbtrt.NbtrtError, match="axis 1 of x at 5") as caught:
        fast.check_shapes({"x": "1:8,5"})
    assert caught.value.axis == ("x", 1)


def test_inputs_that_index_a_ranged_axis():
    model, index = Pair(lambda x, y: x[y] * 2), torch.tensor([0, 5, 3])
    fast = nbtrt.convert(model, (torch.randn(6, 2), index), shapes={"x": "2:9,2"})
    assert_same(fast, model, torch.randn(9, 2), index + 3)


@pytest.mark.slow
def test_a_huge_max_is_checked_within_bounds():
    fast = nbtrt.convert(
        nn.Linear(64, 64).eval(), torch.randn(2, 3, 64), shapes={"input": "1:100000,1:100000,64"}
    )
    accuracy = fast.report.accuracy
    assert "costs too much" in accuracy.notes[0]
    assert (100000, 1, 64) in [shapes["input"] for shapes in accuracy.shapes]
    assert max(torch.Size(shapes["input"]).numel() for shapes in accuracy.shapes) <= 2**26


def test_the_suggested_spec_works_at_once():
    def two_levels(x):
        half = F.max_pool2d(x, 2)
        half = half + F.interpolate(F.max_pool2d(half, 2), scale_factor=2)
        return x + F.interpolate(half, scale_factor=2)

    with pytest.raises(nbtrt.NbtrtError, match="--shape x 1,1,8:16:32/4,8:16:32/4,"):
        nbtrt.convert(
            Function(two_levels), torch.randn(1, 1, 16, 16), shapes={"x": "1,1,8:32,8:32"}
        )


def test_an_input_that_was_left_out_of_the_shapes_is_named():
    def both(ids, types):
        return (ids * types).sum(1)

    with pytest.raises(nbtrt.NbtrtError, match="types has that size too, and no range"):
        nbtrt.convert(both, (torch.ones(2, 6), torch.ones(2, 6)), shapes={"ids": "2,2:16"})
