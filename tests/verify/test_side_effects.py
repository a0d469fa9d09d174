"""What forward does besides computing is reproduced, kept running in Python, or refused."""

import collections
import copy
import types

import numpy as np
import pytest
import torch
from torch import nn, randn

import nbtrt
from nbtrt.runtime.in_torch import call_on_copies
from tests.cases.fault import Net
from tests.helpers import Function, Pair, Sandwich, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:NOTHING RUNS", "ignore:The submodule")


def is_whole(fast):
    return not any("cannot be captured whole" in notice for notice in fast.report.notices)


def late_counter(s, x):
    s.n += 1
    return s.l(x) * (2 if s.n == 9 else 1)


def toggle(s, x):
    s.n = 1 - s.n
    return s.l(x) * (1 + s.n)


def delay_line(s, x):
    y, s.c, s.b, s.a = s.c, s.b, s.a, s.l(x)
    return s.a if y is None else y.sum() + s.a


def first_size(s, x):
    s.a = s.a or x.shape[0]
    return s.l(x) / s.a


def growing_dict(s, x):
    s.log[len(s.log)] = 1
    return s.l(x) * (len(s.log) > 5)


def only_when_large(s, x):
    if x.shape[0] > 3:
        s.n += 1
    return s.l(x) + s.n


def longest_so_far(s, x):
    s.longest = max(s.longest, x.shape[0])
    return s.l(x) / s.longest


def adapts(s, x):
    with torch.enable_grad():
        y = s.l(x)
        y.square().mean().backward()
    s.optimiser.step()
    return y.detach()


def unread_log(s, x):
    s.n += 1
    s.history.append(s.l(x))
    s.log["last"] = x
    return s.l(x)


def cached_table(s, x):
    if s.a is None or len(s.a) < x.shape[0]:
        s.a = torch.arange(x.shape[0])[:, None]
    return s.l(x) + s.a[: x.shape[0]]


def own_generator(s, x):
    return s.l(x) * (2 if s.rng.random() < 0.2 else 1)


def decaying_weight(s, x):
    s.l.weight.data.mul_(0.9)
    return s.l(x)


def replaced_weight(s, x):
    s.l.weight.data = s.l.weight.data * 0.9
    return s.l(x)


def rare_write(s, x):
    if x.shape[0] == 5 and x.abs().sum() > 0:
        s.l.weight.data.add_(1)
    return s.l(x)


def weight_gradient(s, x):
    with torch.enable_grad():
        return torch.autograd.grad(s.l(x).square().sum(), s.l.weight)[0]


def functional_gradient(s, x):
    return torch.func.grad(lambda v: (s.l(v).tanh() + v * v).sum())(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    "forward",
    [
        *(late_counter, toggle, delay_line, first_size, growing_dict, only_when_large, unread_log),
        *(cached_table, own_generator, decaying_weight, replaced_weight, rare_write),
        *(weight_gradient, functional_gradient, longest_so_far, adapts),
    ],
)
def test_state_is_kept_exactly_when_it_is_read(forward):
    state = {"n": 0, "a": None, "b": None, "c": None, "log": {}, "rng": np.random.default_rng(0)}
    model = Net(forward, history=collections.deque(maxlen=3), **state)
    model.longest, model.optimiser = 4, torch.optim.Adam(model.l.parameters(), 0.1)
    weight = model.l.weight.detach().clone()
    fast = nbtrt.convert(model, randn(2, 4), shapes={"x": "1:6,4"}, tf32=False)
    assert torch.equal(model.l.weight, weight) and (model.n, model.a) == (0, None)
    assert model.l.weight.grad is None and not model.optimiser.state
    if forward in (unread_log, cached_table):
        assert is_whole(fast)
    for size in (3, 1, 2, 5, 2, 6, 4, 2, 2, 3, 5):
        assert_same(fast, model, randn(size, 4))


def test_a_changed_parameter_is_named():
    with pytest.raises(nbtrt.NbtrtError, match=r"changes the parameter l\.weight"):
        nbtrt.convert(Net(replaced_weight), randn(2, 4), fallback=False)


def test_a_copy_has_weights_of_its_own_for_its_python_to_change():
    model, x = Net(rare_write), randn(2, 4)
    fast = nbtrt.convert(model, x, shapes={"x": "1:6,4"}, tf32=False)
    other = copy.deepcopy(fast)
    other(randn(5, 4))
    assert_same(fast, model, x)
    assert_same(fast.rebuild(), model, x)


def test_a_gradient_that_needs_the_callers_grad_mode_is_refused():
    model = Net(lambda s, x: torch.autograd.grad(s.l(x).sum(), x)[0])
    with pytest.raises(nbtrt.NbtrtError, match="enable_grad"):
        nbtrt.convert(model, randn(2, 4, requires_grad=True))


def adds_a_key(x, y):
    y["out"] = x * 2 + y.pop("extra")
    return y


def appends(x, y):
    y.append(x.sin())
    return x + 1


def counts(x, y):
    y.steps += 1
    return x * y.steps


def fills_a_set(x, y):
    y.add(x.shape[0])
    return x + 1


def reads_a_missing_key(x, y):
    y["seen"].append(x + 1)
    return collections.defaultdict(list, total=x * 2)


@pytest.mark.parametrize("by_parts", [False, True])
@pytest.mark.parametrize(
    ("function", "make"),
    [
        (adds_a_key, lambda: {"extra": torch.ones(3), "kept": torch.zeros(1)}),
        (appends, lambda: [torch.ones(1)]),
        (counts, lambda: types.SimpleNamespace(steps=1)),
        (fills_a_set, set),
        (reads_a_missing_key, lambda: collections.defaultdict(list)),
    ],
)
def test_changes_to_arguments_are_written_back(function, make, by_parts, tmp_path):
    model = Pair((lambda x, y: function(x * bool(x.any()), y)) if by_parts else function)
    example = make()
    fast = nbtrt.convert(model, (randn(3), example))
    assert repr(example) == repr(make())
    assert is_whole(fast) == (not by_parts and function is not fills_a_set)
    converted = [fast]
    if function not in (counts, fills_a_set):  # a file cannot hold those arguments
        fast.save(tmp_path / "saved")
        converted.append(nbtrt.load(tmp_path / "saved", model))
    for module in converted:
        x, ours, theirs = randn(3), make(), make()
        result, expected = module(x, ours), model(x, theirs)
        assert repr((result, ours)) == repr((expected, theirs))
        assert (result is ours) == (expected is theirs)


def test_arguments_on_another_device_get_the_changes_too():
    def forward(x, memory):
        x.add_(1)
        memory.rows.append(x * 2)
        return memory

    x, rows = torch.zeros(2), [first := torch.ones(1)]
    memory = types.SimpleNamespace(rows=rows)
    result = call_on_copies(forward, (x, memory), {}, torch.Tensor.double, torch.Tensor.float)
    assert result is memory and memory.rows is rows and rows[0] is first
    assert (x.tolist(), rows[1].tolist(), rows[1].dtype) == ([1, 1], [2, 2], torch.float32)


def test_a_module_that_is_passed_in_and_changed_later():
    head, x = nn.Linear(4, 4).eval(), randn(2, 4)
    model = Pair(lambda x, y: y(x))
    fast = nbtrt.convert(model, (x, head), tf32=False)
    assert_same(fast, model, x, head)
    head.weight.data.mul_(2)
    with pytest.raises(nbtrt.NbtrtError, match="y has changed since"):
        fast(x, head)


def test_an_argument_that_gains_an_attribute():
    model = Function(lambda x: x.rows * getattr(x, "scale", 1))
    fast = nbtrt.convert(model, (types.SimpleNamespace(rows=randn(2)),))
    with pytest.raises(nbtrt.NbtrtError, match=r"x\.scale"):
        fast(types.SimpleNamespace(rows=randn(2), scale=3))


def test_attributes_of_a_graph_cannot_change_unseen():
    model = Net(lambda s, x: s.l(x) * s.cfg["k"] / s.heat, cfg={"k": 2}, heat=1, tag=0)
    fast, x = nbtrt.convert(model, randn(2, 4), tf32=False), randn(2, 4)
    fast.tag, fast.heat, fast.mine = 1, 1, 5
    assert (fast.tag, fast.mine) == (1, 5)
    assert_same(fast, model, x)
    for name in ("heat", "l"):
        with pytest.raises(nbtrt.NbtrtError, match=f"{name} built in"):
            setattr(fast, name, nn.Linear(4, 4))
    fast.cfg["k"] = 3
    with pytest.raises(nbtrt.NbtrtError, match=r"cfg\['k'\] was changed"):
        fast(x)
    assert_same(fast.rebuild(), model, x)


@pytest.mark.parametrize(
    ("read", "change"),
    [
        (lambda s: s.table, lambda fast: fast.table.data.mul_(3)),
        (lambda s: sum(s.weights.values()), lambda fast: fast.weights.update(a_=5)),
        (lambda s: getattr(s, "heat", 1), lambda fast: setattr(fast, "heat", 5)),
        (lambda s: getattr(s, "w" + str(len(s.weights))), lambda fast: setattr(fast, "w1", 5)),
    ],
)
def test_no_way_to_read_an_attribute_hides_a_change(read, change):
    model = Net(lambda s, x: s.l(x) * read(s), table=torch.ones(4), weights={"a_": 1}, w1=2)
    fast = nbtrt.convert(model, randn(2, 4))
    with pytest.raises(nbtrt.NbtrtError, match="built in"):
        change(fast)
        fast(randn(2, 4))


def test_attributes_of_kept_python_are_live():
    model = Net(lambda s, x: s.l(x) / s.heat * bool(x.any()), heat=1)
    fast = nbtrt.convert(model, randn(2, 4), tf32=False)
    fast.heat = model.heat = 5
    assert_same(fast, model, randn(2, 4))


def test_one_tensor_twice_after_an_example_of_two():
    model, x = Pair(lambda x, y: x * 2 + (0 if x is y else y)), randn(3)
    fast = nbtrt.convert(model, (x, randn(3)))
    assert_same(fast, model, x, x)
    assert_same(fast, model, x, randn(3))


@pytest.mark.parametrize(
    ("function", "stays_whole"),
    [
        (lambda x: x.reshape(-1).add_(1).sum(), False),
        (lambda x: x.t().contiguous().add_(1).sum(), False),
        (lambda x: x * (2 if x.is_contiguous() else 3), False),
        (lambda x: x.add_(1) * 2, True),
        (lambda x: x.clone().add_(1) * 2, True),
    ],
)
def test_strides(function, stays_whole):
    fast = nbtrt.convert(Function(function), randn(2, 4))
    assert is_whole(fast) == stays_whole
    for ours in (randn(2, 4), randn(4, 2).t()):
        theirs = ours.clone()
        torch.testing.assert_close((fast(ours), ours), (function(theirs), theirs))


@pytest.mark.cpu_models
@pytest.mark.parametrize("converted_under", [False, True])
def test_autocast_is_a_guard(converted_under, tmp_path):
    model, x = Sandwich(), randn(2, 4)
    with torch.autocast("cpu", enabled=converted_under):
        fast = nbtrt.convert(model, x)
        assert fast.report.coverage == 1
        assert_same(fast, model, x, rtol=3e-2, atol=3e-2)
    fast.save(tmp_path / "saved")
    with torch.autocast("cpu", enabled=not converted_under):
        with pytest.warns(UserWarning, match="runs in torch.*autocast"):
            assert_same(fast, model, x, rtol=0, atol=0)
        with pytest.raises(nbtrt.NbtrtError, match="same autocast"):
            nbtrt.load(tmp_path / "saved")(x)
