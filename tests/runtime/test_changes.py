"""Weights, attributes and code that change after the conversion."""

import copy
import gc
import pickle
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn, randn

import nbtrt
from nbtrt.core.torch_private.tensor_internals import CAN_SWAP_MEMORY
from tests.cases.fault import Net
from tests.helpers import assert_same, miss_count, mlp

pytestmark = pytest.mark.filterwarnings("error:.*has changed since", "ignore:.*runs in torch")
X = randn(2, 8)


def accelerated(model, x=X, **options):
    return nbtrt.accelerate(model, lambda m: m(x), tf32=False, **options)


def step(model, **options):
    model(X).sum().backward()
    torch.optim.Adam(model.parameters(), 0.1, **options).step()


def assign(model):
    model[0].weight.data = randn(16, 8)


WRITES = {
    "checkpoint": lambda model: model.load_state_dict(mlp().state_dict()),
    "optimiser": step,
    "fused optimiser": lambda model: step(model, fused=True),
    "merge through .data": lambda model: model[0].weight.data.add_(randn(16, 2) @ randn(2, 8)),
    "one row": lambda model: model[2].weight.data[5].zero_(),
}


@pytest.mark.parametrize("name", WRITES)
def test_an_accelerated_object_follows_any_write_into_the_shared_weights(name):
    model = mlp()
    first, second = accelerated(model), accelerated(model)
    WRITES[name](model)
    for fast in (first, second):
        with pytest.warns(UserWarning, match=r"runs in torch.*\d\.weight has changed"):
            assert_same(fast, model, X)


@pytest.mark.parametrize("from_numpy", [False, True])
@pytest.mark.parametrize(
    "view",
    [lambda x: x[32:], lambda x: x[:24], lambda x: x[::2], lambda x: x.view(8, 8)[:, :4]],
    ids=["offset", "shape", "step", "strides"],
)
def test_another_view_of_a_weights_memory_is_seen(view, from_numpy):
    model, flat = nn.Linear(8, 4, bias=False).eval(), randn(64)
    if from_numpy and flat.is_cpu:
        flat = torch.from_numpy(flat.numpy().copy())
    model.weight.data = flat[:32].view(4, 8)
    fast = accelerated(model)
    assert_same(fast, model, X)
    other = view(flat)
    fast.weight.data = model.weight.data = other.t() if other.dim() > 1 else other.view(-1, 8)
    assert_same(fast, model, X)


def test_a_bias_that_is_expanded_from_its_first_number_is_seen():
    fast = accelerated(model := nn.Linear(8, 4).eval())
    fast.bias.data = model.bias.data = model.bias.data[:1].expand(4)
    assert_same(fast, model, X)


@pytest.mark.no_gpu
def test_a_write_into_memory_that_cannot_be_trapped_is_seen():
    model, numbers = mlp(), np.ones((16, 8), "float32")
    model[0].weight.data = torch.from_numpy(numbers)
    fast = accelerated(model)
    numbers /= 8
    with pytest.warns(UserWarning, match="runs in torch"):
        assert_same(fast, model, X)


@pytest.mark.parametrize("name", WRITES)
def test_a_snapshot_warns_once_and_stays_right(name):
    model = mlp()
    fast, old = nbtrt.convert(model, X, tf32=False), copy.deepcopy(model)
    model(X), model.train().eval(), model.state_dict(), fast(X)
    WRITES[name](model)
    with pytest.warns(UserWarning, match="original Sequential has changed.*weight"):
        assert_same(fast, old, X)
    assert_same(fast, old, X)
    with pytest.warns(UserWarning, match="rebuilds keep the weights"):
        again = fast.rebuild()
    assert (
        "keep the weights" in again.report.notices[0]
        and fast.report.notices == again.report.notices
    )


def test_a_snapshot_keeps_neither_the_original_nor_its_weights_alive():
    model = mlp()
    fast = nbtrt.convert(model, X)
    watched = weakref.ref(model), weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert [each() for each in watched] == [None, None] and fast(X).shape == (2, 8)


def test_a_global_that_a_later_cell_sets_is_noticed(shell):
    shell.run(
        "T = 1.0\nclass M(nn.Linear):\n    def forward(self, x): return super().forward(x) / T"
    )
    shell.run("model = M(4, 4).eval()\n%trtconvert model(x)\nT = 0.5")
    with pytest.warns(UserWarning, match="T is 0.5, and was 1.0"):
        shell.names["model_trt"](shell.names["x"])


def convolutional():
    pool = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), *pool).eval()


def test_after_more_training_it_is_the_new_model_with_the_new_statistics():
    model, x = convolutional(), randn(2, 3, 8, 8)
    fast, optimiser = accelerated(model, x), torch.optim.SGD(model.train().parameters(), 0.05)
    for _ in range(5):
        model(1 + 2 * randn(8, 3, 8, 8)).pow(2).mean().backward()
        optimiser.step()
    with pytest.warns(UserWarning, match="runs in torch"):
        assert_same(fast, model.eval(), x)
    assert_same(nbtrt.rebuild(fast, on_miss="raise"), model, x)


def test_loading_into_the_copy_spares_the_subject_and_a_rebuild_takes_what_was_loaded():
    model, other, x = convolutional(), convolutional(), randn(2, 3, 8, 8)
    fast, before = accelerated(model, x), copy.deepcopy(model.state_dict())
    fast.load_state_dict(other.state_dict())
    torch.testing.assert_close(model.state_dict(), before)
    with pytest.warns(UserWarning, match="runs in torch"):
        assert_same(fast, other, x)
    assert_same(nbtrt.rebuild(fast, on_miss="raise"), other, x)
    fast.load_state_dict(before)
    assert_same(fast, model, x)
    assert miss_count(fast) == 1


def test_only_the_whole_of_an_accelerated_object_is_rebuilt():
    with pytest.raises(nbtrt.NbtrtError, match="not the whole"):
        nbtrt.rebuild(nn.Sequential(accelerated(mlp()), mlp()))


def test_code_that_is_replaced_in_place_as_by_autoreload_takes_effect():
    class Edited(nn.Linear):
        def forward(self, x):
            return nn.Linear.forward(self, x) * 2

    model = Edited(8, 8).eval()
    fast = accelerated(model)
    Edited.forward.__code__ = (lambda self, x: nn.Linear.forward(self, x) * 3).__code__
    with pytest.warns(UserWarning, match="the code of Edited.forward has changed"):
        assert_same(fast, model, X)


def scaled(s, x):
    return s.net(x) * s.scales[s.active[0]]


def adapters():
    return Net(scaled, net=mlp(), scales={"a": 1.0, "b": 2.0}, active=["a"], log=[])


def test_a_value_that_is_set_back_or_equal_or_unread_is_no_change():
    model = adapters()
    fast = accelerated(model)
    fast.active = ["b"]
    with pytest.warns(UserWarning, match=r"active is \['b'\], and was \['a'\]"):
        torch.testing.assert_close(fast(X), 2 * model(X))
    fast.active, fast.scales, fast.log = ["a"], dict(fast.scales), [randn(1)]
    fast.net[0].weight = nn.Parameter(fast.net[0].weight.clone(), requires_grad=False)
    assert_same(fast, model, X)
    assert miss_count(fast) == 1


def test_every_miss_is_counted_and_each_cause_warns_once():
    fast = accelerated(adapters())
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for x in (randn(3, 8), randn(4, 8), X.clone().requires_grad_(), X.clone().requires_grad_()):
            fast(x)
        fast.active = ["b"]
        fast(X), fast(X)
    assert (len(warned), miss_count(fast)) == (3, 6)


def with_a_grid(s, x):
    if s.shape != x.shape:
        s.grid, s.shape = torch.arange(x.shape[0], device=x.device)[:, None].float(), x.shape
    return s.net(x) + s.grid


def test_what_the_fallback_caches_is_no_change():
    model = Net(with_a_grid, net=mlp(), shape=None, grid=None)
    model(X)
    fast = accelerated(model)
    for x in (X, randn(3, 8), X, X, randn(5, 8), X, X):
        assert_same(fast, model, x)
    assert miss_count(fast) == 2


def with_a_mode(s, x):
    if len(x) > 2:
        s.scale = 3.0
    return s.net(x) * s.scale


def test_what_the_fallback_writes_is_a_change_if_results_depend_on_it():
    model = Net(with_a_mode, net=mlp(), scale=1.0)
    fast = accelerated(model)
    for x in (X, randn(3, 8), X, X):
        assert_same(fast, model, x)
    assert miss_count(fast) == 3


def test_one_call_for_hidden_states_costs_one_miss():
    from transformers import BertConfig, BertModel

    sizes = BertConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model, ids = BertModel(sizes).eval(), torch.randint(32, (2, 5))
    fast = accelerated(model, ids)
    fast(ids, output_hidden_states=True)
    for _ in range(2):
        assert_same(fast, model, ids)
    assert miss_count(fast) == 1


class Lazy(nn.Module):
    """Copies its model into a predictor on the first call, and whenever an option changes."""

    def __init__(self):
        super().__init__()
        self.model, self.predictor = mlp(), None

    def predict(self, x, option=None):
        if self.predictor is None or self.predictor.option != option:
            self.predictor = types.SimpleNamespace(model=copy.deepcopy(self.model), option=option)
        with torch.inference_mode():
            return self.predictor.model(torch.tensor(x))


def test_a_predictor_that_is_made_again_gets_the_engines_back(tmp_path):
    model, rows = Lazy().eval(), X.tolist()
    model.predict(rows)
    fast = nbtrt.accelerate(model, lambda m: m.predict(rows), tf32=False)
    nbtrt.save(fast, tmp_path / "saved")
    for each in (pickle.loads(pickle.dumps(fast)), nbtrt.load(tmp_path / "saved", model), fast):
        with pytest.warns(UserWarning, match="made again"):
            each.predict(rows, option="other")
        (engine,) = nbtrt.converted.result_of(each).compiled.engines
        runs = engine.runs
        torch.testing.assert_close(each.predict(rows, option="other"), model.predict(rows))
        assert (engine.runs, miss_count(each)) == (runs + 1, 1)


def last_step(s, x):
    return s.lstm(x)[0] if x.sum() > -1e9 else x


def test_a_copy_keeps_the_engine_of_a_recurrent_part():
    model = Net(last_step, lstm=nn.LSTM(8, 8))
    fast = accelerated(model)
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert_same(twin, model, X)
        assert not miss_count(twin)


# --- Loading


def test_engines_loaded_onto_another_setting_wait_until_it_is_set_back(tmp_path):
    model = adapters()
    nbtrt.save(accelerated(model), tmp_path / "saved")
    model.scales["a"] = 0.25
    loaded = nbtrt.load(tmp_path / "saved", module=model)
    with pytest.warns(UserWarning, match=r"scales\['a'\] is 0.25, and was 1.0"):
        assert_same(loaded, model, X)
    loaded.scales["a"] = model.scales["a"] = 1.0
    assert_same(loaded, model, X)
    assert miss_count(loaded) == 1


def test_weights_behind_a_plain_object_are_checked_on_loading(tmp_path):
    def make():
        return Net(
            lambda s, x: s.backend.model(x), backend=types.SimpleNamespace(model=mlp()), l=None
        )

    nbtrt.save(accelerated(make()), tmp_path / "saved")
    with pytest.raises(nbtrt.NbtrtError, match=r"backend\.model\.0\.weight differs"):
        nbtrt.load(tmp_path / "saved", module=make())


def test_a_computed_tensor_may_differ_by_rounding_but_by_no_more(tmp_path):
    model = Net(lambda s, x: s.net(x) + s.table, net=mlp(), table=torch.linspace(0, 1, 8))
    nbtrt.save(accelerated(model), tmp_path / "saved")
    model.table = model.table + 1e-7
    assert_same(loaded := nbtrt.load(tmp_path / "saved", module=model), model, X)
    assert not miss_count(loaded)
    model.table = model.table + 1
    with pytest.warns(UserWarning, match="table has changed"):
        assert_same(nbtrt.load(tmp_path / "saved", module=model), model, X)


def test_a_buffer_can_still_grow_after_a_conversion():
    model = Net(lambda self, x: x @ self.bank.T)
    model.register_buffer("bank", randn(4, 8))
    kept = nbtrt.convert(model, X), accelerated(model)
    model.bank.resize_(6, 8)[4:] = 1
    assert model(X).shape == (2, 6) and kept[0].report.engine_count == 1


def test_an_observer_can_be_switched_on_after_a_conversion():
    quantiser = torch.ao.quantization.FakeQuantize(
        torch.ao.quantization.MovingAveragePerChannelMinMaxObserver,
        dtype=torch.qint8,
        qscheme=torch.per_channel_symmetric,
    )
    quantiser.disable_observer(), quantiser.disable_fake_quant()
    model = nn.Sequential(nn.Linear(8, 8), quantiser).eval()
    nbtrt.convert(model, X)
    quantiser.enable_observer()
    model(X), model(X)
    assert quantiser.scale.shape == (2,)


@pytest.mark.cpu_models
@pytest.mark.parametrize("way", ["mapped", "logged before", "logged after"])
def test_one_row_that_is_written_through_data_is_seen_in_any_memory(way, tmp_path):
    model, ids = nn.Sequential(nn.Embedding(4096, 64), nn.Linear(64, 4)).eval(), torch.tensor([7])
    if way == "mapped":
        torch.save(model.state_dict(), tmp_path / "weights.pt")
        model.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
    elif way == "logged before":
        model[0].weight.detach().numpy()
    fast = accelerated(model, ids)
    if way == "logged after":
        model[0].weight.detach().numpy(), fast(ids)
    assert_same(fast, model, ids)
    if way == "mapped" and not CAN_SWAP_MEMORY:
        pytest.skip("it cannot move a storage out of its mapping, so only a sample is watched")
    model[0].weight.data[7, 1:] += 1
    assert_same(fast, model, ids)
    assert miss_count(fast) == 1


class Capped(nn.Module):
    def __init__(self, cap, shift=0):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.cap = mlp(), cap
        self.register_buffer("table", randn(10, 8), persistent=False)
        self.table[7] += shift

    def forward(self, x, cap=None):
        self.cap = cap or self.cap
        y = self.layers(x + self.table[(x[:, 0] > 20) * 7])
        return y if self.cap is None else y.clamp(max=self.cap)


@pytest.mark.parametrize("other", [{"cap": 3.0}, {"cap": None, "shift": 5}])
def test_a_difference_that_the_first_call_does_not_show_stays_one(other, tmp_path):
    nbtrt.save(accelerated(Capped(None).eval()), tmp_path / "file")
    model = Capped(**other).eval()
    fast = nbtrt.load(tmp_path / "file", model)
    for x in (X, X.abs() * 500):
        assert_same(fast, model, x)


def test_a_setting_that_a_call_in_torch_has_written_stays_a_change():
    model = Capped(100.0).eval()
    fast = accelerated(model)
    fast(X, cap=3), model(X, cap=3)
    for x in (X, X * 50):
        assert_same(fast, model, x)


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 4)
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, x):
        if self.training:
            self.mean = (self.mean + x.mean(0)) / 2
        return self.linear(x - self.mean)


@pytest.mark.parametrize("is_rebuilt", [False, True])
def test_a_buffer_that_training_replaces_comes_along_with_the_new_weights(is_rebuilt):
    model = Centred().eval()
    fast = accelerated(model)
    step(model.train())
    assert_same(nbtrt.rebuild(fast) if is_rebuilt else fast, model.eval(), X)


def test_a_square_weight_that_is_transposed_is_a_change():
    fast = accelerated(nn.Sequential(nn.Linear(8, 8)).eval())
    fast[0].weight.data = fast[0].weight.data.t()
    assert_same(fast, fast[0], X)


def test_a_hook_around_every_module_is_a_change_while_it_lasts():
    model = mlp()
    fast = accelerated(model)
    with nn.modules.module.register_module_forward_hook(lambda module, x, y: y * 2):
        assert_same(fast, model, X)
    assert_same(fast, model, X)
    assert miss_count(fast) == 1


def test_saving_a_transformers_model_is_no_change(tmp_path):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
    model = BertModel(
        BertConfig(vocab_size=99, num_hidden_layers=1, dtype=torch.float32, **sizes)
    ).eval()
    fast = accelerated(model, ids := torch.tensor([[1, 7, 9]]))
    fast.save_pretrained(tmp_path)
    fast(ids)
    assert miss_count(fast) == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.layers.append(nn.Softmax(-1)),
        lambda model: model.register_forward_hook(lambda module, x, y: y * 2),
        lambda model: setattr(model, "cap", 0.1),
    ],
)
def test_a_snapshot_warns_of_what_is_added_to_its_original(change):
    model = Capped(None).eval()
    model.forward = lambda x: model.layers(x) * (model.cap or 1)
    fast = nbtrt.convert(model, X)
    change(model)
    with pytest.warns(UserWarning, match="has changed since"):
        fast(X)
