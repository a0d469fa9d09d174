"""What converting a module in parts and accelerating a pipeline have in common."""

import copy
import pickle

import pytest
import torch
from torch import nn, randn

import nbtrt
from nbtrt.converted import result_of
from nbtrt.core.errors import AccuracyError
from tests import routes
from tests.helpers import Router, Sandwich, assert_same


def converted(model, *calls, **options):
    return nbtrt.convert(model, calls[0], calibration=calls[1:] or None, **options)


def accelerated(model, *calls, **options):
    return nbtrt.accelerate(model, lambda m: [m(x) for x in calls], **options)


both_ways = pytest.mark.parametrize("make", [converted, accelerated])


class Around(nn.Module):
    """Python that no graph can hold, around two layers."""

    def __init__(self, python, width=16):
        super().__init__()
        self.first, self.last = nn.Linear(width, width), nn.Linear(width, width)
        self.python = python
        self.eval()

    def forward(self, x):
        return self.python(self, x) if x.sum().item() < 1e9 else x


def amplifying(gain):
    return Around(lambda s, x: s.last((s.first(x) * gain).sin()))


@both_ways
def test_a_branch_that_no_real_call_takes_is_converted(make):
    model, x = Router(), torch.rand(2, 4)
    fast = make(model, x, tf32=False)
    assert_same(fast, model, -x)
    report = nbtrt.analyze(fast)
    assert ([part.name for part in report.parts], report.misses) == (["warm", "cold"], ())


@both_ways
def test_a_number_that_varies_is_an_input(make):
    class Stepping(nn.Linear):
        def forward(self, x, step):
            return super().forward(x) * step

    model = Around(lambda s, x: sum(s.first(x, 1 / n) for n in range(1, 12)))
    model.first = Stepping(16, 16).eval()
    fast = make(model, randn(2, 16), tf32=False)
    assert nbtrt.analyze(fast).engine_count == 1
    assert_same(fast, model, randn(2, 16))


def test_a_miss_names_an_int_as_the_caller_passed_it():
    fast = nbtrt.accelerate(
        Scaled(4, 4).eval(), lambda m: [m(randn(2, 4), n) for n in range(3, 13)]
    )
    with pytest.warns(UserWarning, match=r"call\. scale is 900, but its spec allows"):
        fast(randn(2, 4), 900)


@both_ways
def test_misses_are_counted_and_a_rebuild_takes_them(make):
    model = Around(lambda s, x: s.first(x.repeat(1 + 4 * (x[0, 0].item() == 7), 1)))
    fast, odd = make(model, randn(2, 16), tf32=False), torch.full((2, 16), 7.0)
    with pytest.warns(UserWarning, match="first runs in torch"):
        fast(odd), fast(odd)
    assert [(miss.part, miss.count) for miss in nbtrt.analyze(fast).misses] == [("first", 2)]
    wider = nbtrt.rebuild(fast, add_misses=True)
    assert_same(wider, model, odd)
    assert not nbtrt.analyze(wider).misses


@both_ways
def test_a_refit_keeps_the_missed_calls_for_a_rebuild(make):
    model = Around(lambda s, x: s.first(x.repeat(1 + 4 * (x[0, 0].item() == 7), 1)))
    fast, odd = make(model, randn(2, 16), tf32=False), torch.full((2, 16), 7.0)
    with pytest.warns(UserWarning, match=r"rebuild\(\.\.\., add_misses=True\)"):
        fast(odd)
    next(model.first.parameters()).data.mul_(2)
    nbtrt.refit(fast)
    wider = nbtrt.rebuild(fast, add_misses=True)
    assert_same(wider, model, odd)
    assert not nbtrt.analyze(wider).misses


def test_a_new_cause_warns_however_many_sizes_have_missed():
    fast = accelerated(Repeated(16, 16).eval(), randn(2, 16))
    with pytest.warns(UserWarning) as caught:
        for rows in range(5, 45):
            fast(randn(rows, 16))
        fast(randn(2, 16), 2)
        fast.weight.data.mul_(2)
        fast(randn(2, 16))
    _, argument, weight = (str(each.message) for each in caught)
    assert "times is 2" in argument and "Convert again" not in argument
    assert "weight has changed" in weight


class Scaled(nn.Linear):
    def forward(self, x, scale=None):
        return super().forward(x if scale is None else x * scale)


@pytest.mark.filterwarnings("ignore:.* runs in torch for this call")
def test_a_rebuild_takes_every_miss_however_many_came_before_and_after():
    model = Scaled(16, 16).eval()
    fast = accelerated(model, randn(4, 5, 16), tf32=False)
    usual = [(randn(4, length, 16),) for length in range(6, 30)]
    rare = [
        (randn(1, 7, 16),),
        (randn(9, 2, 16),),
        (randn(4, 40, 16),),
        (randn(4, 5, 16), randn(16)),
    ]
    calls = [*usual[:12], *rare, *usual[12:]]
    for call in calls:
        fast(*call)
    assert sum(map(len, result_of(fast).compiled.missed_calls.values())) < 10
    wider = nbtrt.rebuild(fast, add_misses=True, on_miss="raise")
    for call in calls:
        assert_same(wider, model, *call)


class Repeated(nn.Linear):
    def forward(self, x, times=1, label=""):
        for _ in range(times):
            x = super().forward(x)
        return x


@pytest.mark.filterwarnings("ignore:.* runs in torch for this call")
def test_a_rebuild_takes_a_rare_number_that_needs_an_engine_of_its_own():
    model = Repeated(16, 16).eval()
    fast = nbtrt.accelerate(model, lambda m: m(randn(2, 16), 1), tf32=False)
    calls = [*((randn(rows, 16), 1) for rows in range(3, 14)), (randn(5, 16), 2), (randn(5, 16), 3)]
    for call in calls:
        fast(*call)
    wider = nbtrt.rebuild(fast, add_misses=True, on_miss="raise")
    for call in calls:
        assert_same(wider, model, *call)


@pytest.mark.filterwarnings("ignore:.* runs in torch for this call")
def test_the_misses_kept_are_bounded_but_leave_room_for_other_sizes():
    fast = accelerated(Repeated(16, 16).eval(), randn(2, 16))
    for number in range(40):
        fast(randn(2, 16), label=str(number))
    fast(randn(50, 16))
    (kept,) = result_of(fast).compiled.missed_calls.values()
    assert (len(kept), kept[-1].shapes) == (9, {"x": (50, 16)})


@both_ways
@pytest.mark.parametrize("wanted", ["nn.Linear", "Linear", nn.Linear, "*.first", "warm.first"])
def test_modules_are_named_in_the_same_ways(make, wanted):
    model = Router()
    model.warm.function = nn.Sequential(nn.Conv1d(2, 2, 1))
    report = nbtrt.analyze(make(model, torch.rand(2, 4), torch_modules=wanted))
    kept = {row.module for row in report.ops if "torch_modules" in row.reason}
    assert "warm.first" in kept and "warm.function.0" not in kept


def test_ops_named_by_their_functions_can_be_saved(tmp_path):
    model, x = Sandwich(lambda x: x.sort().values), randn(2, 4)
    nbtrt.save(accelerated(model, x, torch_ops=[torch.sort], tf32=False), tmp_path / "saved")
    assert_same(nbtrt.load(tmp_path / "saved", module=model), model, x)


@both_ways
def test_a_site_that_leaves_a_number_for_the_python_around_it_is_not_replaced(make):
    class Counting(Sandwich):
        def forward(self, x):
            self.rows = len(x)
            return super().forward(x)

    model = Around(
        lambda s, x: s.first(x[: int(x[0, 0].abs().clamp(1, 3))]).sum() * s.first.rows, 4
    )
    model.first = Counting()
    fast = make(model, torch.full((3, 4), 3.0), verify=False, tf32=False)
    assert [part.name for part in nbtrt.analyze(fast).parts] == ["first.first", "first.last"]
    assert_same(fast, model, torch.ones(3, 4))


# --- When the whole is off


@both_ways
def test_only_the_part_whose_rounding_is_amplified_goes_to_float32(make):
    model, x = amplifying(1e3), randn(8, 16)
    fast = make(model, x, precision="fp16", tf32=False)
    report = nbtrt.analyze(fast)
    precisions = {row.module: row.precision for row in report.ops if row.in_engine}
    assert precisions == {"first": "fp32", "last": "fp16"}
    assert any(notice.startswith("first runs in fp32") for notice in report.notices)
    assert_same(fast, model, x, rtol=1e-2, atol=1e-2)


@pytest.mark.no_gpu
@both_ways
def test_a_gap_that_float32_does_not_close_is_an_error(make):
    model = Around(lambda s, x: (s.first(x) * 1e7).sin())
    model.first = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.LayerNorm(16), nn.Tanh()).eval()
    with pytest.raises(AccuracyError, match=r"amplifies their rounding.*rtol="):
        make(model, randn(8, 16))
    assert nbtrt.analyze(make(model, randn(8, 16), atol=2.0)).accuracy.passed


@both_ways
@pytest.mark.parametrize(
    "pick",
    [
        lambda scores: scores.argsort(),
        lambda scores: scores.topk(500).indices,
        lambda scores: torch.from_numpy(scores.numpy(force=True).argsort().argsort().argsort()),
    ],
)
def test_near_ties_that_the_python_picks_among_are_no_gap(make, pick):
    model = Around(lambda s, x: s.last(x[pick(s.first(x).flatten()) % len(x)]))
    report = nbtrt.analyze(make(model, randn(128, 16), precision="fp16"))
    assert {row.precision for row in report.ops if row.in_engine} == {"fp16"}
    assert any("The Python around the engines" in note for note in report.accuracy.notes)


@both_ways
def test_quantised_parts_are_held_closer_until_the_whole_is_right(make):
    model, data = amplifying(40), list(randn(12, 32, 16))
    fast = make(model, *data, precision="int8")
    with torch.no_grad():
        error = (fast(data[0]) - model(data[0])).norm() / model(data[0]).norm()
    assert error < 0.05 and nbtrt.analyze(fast).accuracy.passed


# --- Copies of an accelerated object


@pytest.mark.cpu_models
@pytest.mark.filterwarnings("ignore:.*runs in torch")
@pytest.mark.parametrize("again", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_its_own_weights_and_notices_a_change_to_them(again):
    pipe, run = routes.accelerated()
    fast, changed, x = nbtrt.accelerate(pipe, run, tf32=False), copy.deepcopy(pipe), routes.rows(2)
    other = again(fast)
    for each in (other, changed):
        each.models["net"].last.bias.data.add_(1)
    assert_same(other, changed, x)
    assert_same(again(other), changed, x)
    assert_same(fast, pipe, x)
    assert nbtrt.analyze(other).misses and not nbtrt.analyze(fast).misses
    other.norm.double()
    assert fast.norm[0].weight.dtype is torch.float32
