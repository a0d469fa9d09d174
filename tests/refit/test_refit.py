import copy
import gc
import re
import signal
import threading
import weakref

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import nbtrt
from nbtrt.backend.builder import Builder
from nbtrt.converted import result_of
from nbtrt.core import interrupts
from tests import routes
from tests.helpers import Router, Sandwich, assert_same, twist
from tests.refit.models import Derived, ids
from tests.routes import SHAPES, rows, trained

# pyparsing warns an older matplotlib of its deprecated names.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.* deprecated.* use '")
HALF = {"rtol": 2e-2, "atol": 2e-2}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_all_that_derives_from_the_weights_follows(precision, no_new_trace):
    model, options = Derived(), {"shapes": {"ids": "1:4,2:16"}, "cache": False}
    with no_new_trace.lifted():
        fast = nbtrt.convert(model, ids(), precision=precision, **options)
    trained(model, 0.05)
    with pytest.warns(UserWarning, match=r"has changed since.*call its \.refit\(\)"):
        fast(ids())
    assert fast.refit() is fast and fast.report.builds == 1 and fast.report.accuracy.passed
    assert_same(fast, model, ids(3, 7), **HALF if precision == "fp16" else {})
    assert not [notice for notice in fast.report.notices if "changed" in notice]
    trained(model, 0.05)
    with pytest.warns(UserWarning, match="has changed since"):
        fast(ids())


@pytest.fixture(scope="module")
def derived():
    torch.manual_seed(0)
    model = Derived()
    return model, nbtrt.convert(model, ids())


def saved(state, path):
    if path.suffix == ".pt":
        torch.save({"epoch": 3, "state_dict": state}, path)
    else:  # which holds a tied weight once
        safetensors.torch.save_file({k: x for k, x in state.items() if k != "head.weight"}, path)
    return path


@pytest.mark.parametrize(
    "source",
    [
        lambda m, _: m,
        lambda m, _: nn.DataParallel(m),
        lambda m, _: torch.optim.swa_utils.AveragedModel(m),
        lambda m, _: copy.deepcopy(m).double(),
        lambda m, _: {f"module._orig_mod.{k}": x for k, x in m.state_dict().items()},
        lambda m, at: saved(m.state_dict(), at / "last.pt"),
        lambda m, at: str(saved(m.state_dict(), at / "model.safetensors")),
    ],
)
def test_weights_as_people_keep_them(derived, source, tmp_path):
    model, other, before = derived[0], trained(Derived()), copy.deepcopy(derived[0].state_dict())
    fast = copy.deepcopy(derived[1]).refit(source(other, tmp_path))
    assert_same(fast, other, ids())
    assert_same(derived[1], model, ids())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda s: s.pop("k.bias"), "lack k.bias"),
        (lambda s: s.update({"k.bais": s.pop("k.bias")}), "Did you mean k.bais"),
        (lambda s: s.update(extra=s["k.bias"]), "have extra, which"),
        (lambda s: s.update({"q.weight": torch.ones(3)}), r"q.weight has the shape \[3\], and"),
        (lambda s: s["bn.running_var"].fill_(torch.nan), "bn.running_var holds NaN"),
        (lambda s: s["v.bias"].fill_(-torch.inf), "v.bias holds inf"),
        (lambda s: s.update({"v.bias": [1.0]}), "v.bias is a list"),
        (lambda s: s.update({"v.bias": s["v.bias"].to("meta")}), "v.bias is on the meta"),
    ],
)
def test_bad_weights_are_named_and_the_old_engines_keep_answering(derived, spoil, words):
    (model, fast), state = derived, trained(Derived()).state_dict()
    spoil(state)
    with pytest.raises(nbtrt.NbtrtError, match=words):
        fast.refit(state)
    assert_same(fast, model, ids())


def test_what_is_no_source_is_refused(derived, tmp_path):
    (tmp_path / "cut.pt").write_bytes(b"PK")
    for source, words in [
        (3, "got int"),
        (derived[0].state_dict() | {"head.weight": torch.ones(50, 32)}, "differ, but are tied"),
        (derived[1], "got TRTModule"),
        (tmp_path / "none.pt", "No such file"),
        (tmp_path / "cut.pt", "Cannot read the checkpoint"),
    ]:
        with pytest.raises(nbtrt.NbtrtError, match=words):
            derived[1].refit(source)


def test_a_loaded_file_and_a_deleted_original_say_what_they_need(derived, tmp_path):
    derived[1].save(tmp_path / "saved")
    with pytest.raises(nbtrt.NbtrtError, match="Load the new weights into the model, and convert"):
        nbtrt.load(tmp_path / "saved").refit(derived[0])
    fast, other = nbtrt.convert(Sandwich(), rows(2)), Sandwich()
    gc.collect()
    with pytest.raises(nbtrt.NbtrtError, match=r"has been deleted\. Pass the new weights"):
        fast.refit()
    assert_same(fast.refit(other), other, rows(2))


@pytest.mark.parametrize("route", ["whole_graph", "accelerated"])
def test_an_interrupt_leaves_it_as_it_was(route, monkeypatch):
    model, example = getattr(routes, route)()
    fast = (nbtrt.accelerate if route == "accelerated" else nbtrt.convert)(model, example)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    build, other = Builder.build, trained(copy.deepcopy(model))

    def interrupted(*args):
        made = build(*args)
        signal.raise_signal(signal.SIGINT)
        interrupts.checkpoint()
        return made

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Builder, "build", interrupted)
        nbtrt.refit(fast, other)
    assert_same(fast, model, rows(2))
    assert_same(nbtrt.refit(fast, other), other, rows(2))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_engines_whose_weights_are_the_same_stay_as_they_are(precision):
    model = nn.Sequential(Sandwich(), nn.Linear(3, 4), Sandwich(twist)).eval()
    fast = nbtrt.convert(model, rows(2), precision=precision, cache=False)
    first, last = fast.engines
    trained(model[2].last)
    fast.refit()
    assert fast.engines[0] is first and fast.engines[1] is not last and fast.report.builds == 1
    assert_same(fast, model, rows(2), **HALF)
    assert fast.refit().report.builds == 0


def test_weights_that_overflow_fp16_are_repaired_and_it_says_so():
    model = Sandwich(lambda x: x.square().sqrt())
    fast = nbtrt.convert(model, rows(2), precision="fp16")
    with torch.no_grad():
        model.first.weight *= 3000
    with pytest.warns(UserWarning, match=r"keeps \d more ops? in a wider precision, such as aten"):
        fast.refit()
    assert_same(fast, model, rows(2), rtol=1e-2, atol=1)
    assert "For the new weights" in fast.report.notices[0]


def test_the_limits_on_values_follow():
    model = Sandwich()
    fast = nbtrt.convert(model, rows(2), precision="fp16")
    assert_same(fast, model, rows(2) * 4000, rtol=1e-2, atol=10)
    with torch.no_grad():
        model.first.weight *= 200
    with pytest.raises(nbtrt.NbtrtError, match="x "):
        fast.refit()(rows(2) * 4000)


def test_scales_follow_from_the_data_that_was_kept_or_from_new_data():
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)).eval()
    data = list(torch.randn(8, 16, 64))
    fast = nbtrt.convert(model, data[0], precision="int8", calibration=iter(data))
    with torch.no_grad():
        model[0].weight *= 30

    @torch.no_grad()
    def error(x):
        return float((fast(x) - model(x)).norm() / model(x).norm())

    assert fast.refit().report.precision == "int8" and error(data[1]) < 0.04
    with pytest.raises(nbtrt.NbtrtError):
        fast(data[1] * 4)
    fast.refit(calibration=[x * 4 for x in data])
    assert error(data[1] * 4) < 0.05


def test_a_changed_attribute_is_traced_again_and_it_says_so():
    model = Derived()
    fast = nbtrt.convert(model, ids())
    model.shift = 2.0
    with pytest.warns(UserWarning, match="traced the model again: shift is 2.0, and was 0.0"):
        fast.refit()
    assert_same(fast, model, ids())


def test_a_changed_attribute_is_taken_from_a_cast_model_and_still_told_after_a_state_dict():
    model = Derived()
    fast = nbtrt.convert(model, ids())
    model.shift = 2.0
    with pytest.warns(UserWarning, match="shift is 2.0, and was 0.0"):
        fast.refit(model.state_dict())(ids())
    model.double()
    with pytest.warns(UserWarning, match="traced the model again"):
        fast.refit()
    assert_same(fast, copy.deepcopy(model).float(), ids())


class Aliases(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.gain = nn.GRU(4, 4), nn.Parameter(torch.ones(4))
        self.listed, self.last = [self.gain], nn.Linear(4, 3)
        self.eval()

    def forward(self, x):
        return self.last(self.rnn(x)[0] * self.listed[0])


@pytest.mark.parametrize("mutable", [(), ("rnn", "gain")])
def test_weights_that_are_also_held_in_lists_follow(mutable, no_new_trace):
    model = Aliases()
    with no_new_trace.lifted():
        fast = nbtrt.convert(model, rows(2), mutable=mutable, verify=False)
    trained(model.rnn), model.gain.data.mul_(3)
    assert_same(fast if mutable else fast.refit(), model, rows(2))


def test_a_pt2_file_is_read_again(tmp_path):
    def written():
        torch.export.save(torch.export.export(model := Sandwich(), (rows(2),)), tmp_path / "m.pt2")
        return model

    written()
    fast, model = nbtrt.convert(tmp_path / "m.pt2"), written()
    assert_same(fast.refit(), model, rows(2))


def test_nan_is_refused_where_the_weights_are_shared_or_mutable():
    model = Sandwich()
    shared = nbtrt.accelerate(model, lambda m: m(rows(2)))
    live = nbtrt.convert(model, rows(2), mutable="last")
    model.last.bias.data[0] = torch.nan
    live.state_dict()
    for fast in (shared, live):
        with pytest.raises(nbtrt.NbtrtError, match=r"last\.bias holds NaN"):
            nbtrt.refit(fast)


def test_what_only_training_reads_takes_no_new_trace(no_new_trace):
    sizes = {"n_layers": 1, "dim": 32, "hidden_dim": 32, "n_heads": 2, "vocab_size": 50}
    config = transformers.DistilBertConfig(**sizes)
    model = transformers.DistilBertForSequenceClassification(config).eval()
    with no_new_trace.lifted():
        fast = nbtrt.convert(model, ids())
    model.train()(ids(), labels=torch.tensor([0, 1])).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert config.problem_type and type(config) is transformers.DistilBertConfig
    with pytest.warns(UserWarning, match="has changed since"):
        fast(ids())
    assert_same(fast.refit(), model.eval(), ids())


def test_a_weight_that_the_trace_holds_as_a_constant_is_not_left_behind():
    class Aliased(Sandwich):
        def __init__(self):
            super().__init__()
            self.views = [self.last.bias.detach()[:1]]

        def forward(self, x):
            return super().forward(x) * self.views[0]

    model = Aliased()
    fast = nbtrt.convert(model, rows(2), verify=False)
    with pytest.warns(UserWarning, match=r"again: views\[0\] has changed"):
        assert_same(fast.refit(trained(model)), model, rows(2))


def test_weights_that_send_the_python_another_way():
    class ByWeight(Router):
        def forward(self, x):
            return self.warm(x) if self.warm.last.bias.sum().item() < 5 else self.cold(x)

    model = ByWeight()
    fast = nbtrt.convert(model, rows(2))
    with torch.no_grad():
        model.warm.last.bias += 5
    with pytest.warns(UserWarning, match="converts in other parts, such as cold"):
        fast.refit()
    assert_same(fast, model, rows(2))
    assert [part.name for part in fast.report.parts] == ["cold"] and not fast.report.misses


def test_a_lambda_that_is_gone_and_a_method_follow_their_modules():
    model, gain = Sandwich(), torch.ones(3)
    function = nbtrt.convert(lambda x: model(x) * gain, rows(2))
    method = nbtrt.convert(model.forward, rows(2))
    gc.collect()
    trained(model), gain.mul_(3)
    with pytest.warns(UserWarning, match="traced the model again"):
        assert_same(function.refit(), lambda x: model(x) * 3, rows(2))
    assert_same(method.refit(), model, rows(2))
    other = Sandwich()
    assert_same(function.refit(other.state_dict()), lambda x: other(x) * 3, rows(2))


def test_an_accelerated_object_follows_its_subject_unless_it_has_been_given_other_weights():
    model, run = routes.accelerated()
    fast, other = nbtrt.accelerate(model, run, on_miss="raise"), trained(routes.Pipeline())
    trained(model)
    with pytest.raises(nbtrt.NbtrtError, match=r"call nbtrt.refit \(%trtrefit\)"):
        fast(rows(2))
    assert_same(nbtrt.refit(fast), model, rows(2))
    model.norm.load_state_dict(other.norm.state_dict(), assign=True)
    assert_same(nbtrt.refit(fast), model, rows(2))
    before = copy.deepcopy(model)
    fast.models["net"].load_state_dict(other.models["net"].state_dict())
    assert_same(nbtrt.refit(nbtrt.refit(fast)), other, rows(2))
    assert_same(model, before, rows(2))
    assert type(fast) is routes.Pipeline


class Chain(nn.Module):
    """Its Python uses a weight before, between and after its parts."""

    def __init__(self):
        super().__init__()
        self.first, self.last, self.gain = Sandwich(), nn.Linear(3, 3), nn.Parameter(torch.ones(1))
        self.eval()

    def forward(self, x):
        return self.steps(x)

    def steps(self, x):
        x = self.first(x * self.gain.tolist()[0])
        threading.Event().wait(0.003)
        return self.last(x) + float(self.gain.numpy(force=True)[0])


@pytest.mark.no_gpu
@pytest.mark.parametrize("route", ["whole_graph", "kept_python", "accelerated", "module"])
def test_other_threads_see_the_old_weights_or_the_new(route):
    model, example = (Chain(), routes.run) if route == "module" else getattr(routes, route)()
    fast = (nbtrt.accelerate if callable(example) else nbtrt.convert)(model, example)
    models, seen, done = [model, trained(copy.deepcopy(model), 1)], [], threading.Event()
    with torch.no_grad():
        expected = [each(rows(2)) for each in models]

    def serve():
        while not done.is_set():
            try:
                result = fast(rows(2))
                seen.append(tuple(torch.allclose(result, x, atol=1e-4) for x in expected))
            except Exception as error:
                seen.append(error)
            done.wait(0.001)

    threads = [threading.Thread(target=serve) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        for each in (*models, *models)[1:]:
            nbtrt.refit(fast, each)
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert set(seen) == {(True, False), (False, True)} and not nbtrt.analyze(fast).misses


@pytest.mark.parametrize("route", ["whole_graph", "kept_python", "accelerated"])
def test_nothing_of_an_earlier_round_stays_alive(route):
    model, example = getattr(routes, route)()
    fast = (nbtrt.accelerate if callable(example) else nbtrt.convert)(model, example)

    def after_a_round():
        nbtrt.refit(fast, trained(copy.deepcopy(model)))
        gc.collect()
        return sum(type(each) in (torch.Tensor, nn.Parameter) for each in gc.get_objects())

    after_a_round()
    earlier = [weakref.ref(each) for each in result_of(fast).compiled.engines]
    assert after_a_round() == after_a_round() and not any(each() for each in earlier)


@pytest.mark.no_gpu
def test_the_magic_and_the_dashboards_button(shell):
    shell.names.update(model=(model := Sandwich()), x=rows(2), other=Sandwich(), trained=trained)
    shell.run("%trtconvert model(x)")
    panel, fast = shell.panel, shell.names["model_trt"]
    assert not panel.change.value
    shell.run("trained(model)")
    assert re.search("The model has changed.*first.weight has changed", panel.change.value)
    panel.refit.click()
    assert not panel.change.value and shell.names["model_trt"] is fast
    assert_same(fast, model, rows(2))
    shell.run("trained(model)")
    shell.run("%trtrefit model_trt --source $other")
    assert_same(fast, shell.names["other"], rows(2))
    assert not panel.change.value and not shell.panel.change.value


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["whole_graph", "kept_python", "accelerated"])
def test_a_model_on_the_gpu_is_refitted_and_keeps_its_own_weights(route):
    model = {"whole_graph": Sandwich, "kept_python": Router, "accelerated": Sandwich}[
        route
    ]().cuda()
    x, close = rows(2).cuda(), {"rtol": 1e-2, "atol": 1e-2}
    fast = (
        nbtrt.accelerate(model, lambda m: m(x), on_miss="raise")
        if route == "accelerated"
        else nbtrt.convert(model, x, shapes=SHAPES)
    )
    before = copy.deepcopy(trained(model))
    assert_same(nbtrt.refit(fast), model, x, **close)
    other = trained(copy.deepcopy(model).cpu())
    assert_same(nbtrt.refit(fast, other), other.cuda(), x, **close)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


@pytest.mark.gpu
def test_a_module_that_was_moved_stays_there():
    model, device = Router(), torch.device("cuda", torch.cuda.device_count() - 1)
    fast = nbtrt.convert(model, rows(2)).to(device)
    trained(model)
    assert fast.refit().device == device
    assert_same(fast, copy.deepcopy(model).to(device), rows(2).to(device), rtol=1e-2, atol=1e-2)
