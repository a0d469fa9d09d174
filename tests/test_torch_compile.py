"""`torch.compile(model, backend="nbtrt")`."""

import copy
import gc
import subprocess
import sys
import warnings
import weakref

import pytest
import torch
from torch import nn, randn

import nbtrt
from nbtrt.compile_backend import backend
from nbtrt.converted import find_result, result_of
from nbtrt.core.errors import BuildError


@pytest.fixture(autouse=True)
def _afresh(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(backend, "_said", set())
    with torch.no_grad():
        yield
    torch.compiler.reset()


@pytest.fixture
def conversions(monkeypatch):
    made, run = [], backend.run_request
    monkeypatch.setattr(backend, "run_request", lambda *a: made.append(run(*a)) or made[-1])
    return made


class Net(nn.Module):
    def __init__(self, between=lambda h: h):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU())
        self.head, self.between, self.scale = nn.Linear(8, 3), between, 2.5
        self.eval()

    def forward(self, x):
        return self.head(self.between(self.body(x))) * self.scale


def printing(h):
    """Breaks the graph."""
    print(end="")
    return h


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="nbtrt", dynamic=dynamic, options=options or None)


def runs(fast):
    return sum(engine.runs for engine in result_of(fast).compiled.engines)


def assert_in_engines(fast, model, *args, engines=1):
    fast(*args)
    before = runs(fast)
    torch.testing.assert_close(fast(*args), model(*args), rtol=1e-3, atol=1e-4)
    assert runs(fast) == before + engines


@pytest.mark.slow
def test_the_name_is_known_without_an_import(tmp_path):
    code = "import torch; print('nbtrt' in torch.compiler.list_backends())"
    said = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert said.stdout.strip() == b"True"


@pytest.mark.parametrize(("dynamic", "most"), [(None, 4), (True, 3)])
def test_changing_batch_sizes_take_few_conversions(dynamic, most, conversions):
    fast = compiled(model := Net(), dynamic)
    for rows in (2, 3, 5, 1, 8, 17, 32, 40, 100, 7):
        assert_in_engines(fast, model, randn(rows, 4))
    assert len(conversions) == most


def test_a_range_may_be_given(conversions):
    fast = compiled(model := Net(), True, shapes={"x": "1:8:200,4"})
    for rows in (2, 200):
        assert_in_engines(fast, model, randn(rows, 4))
    assert [each.report.shapes for each in conversions] == [({"x": "batch=2:8:200,4"},)]


def test_each_side_of_a_graph_break_has_an_engine():
    fast = compiled(model := Net(printing))
    assert_in_engines(fast, model, randn(2, 4), engines=2)
    report = nbtrt.analyze(fast)
    assert (report.model, report.coverage, report.accuracy.passed) == ("Net", 1, True)
    assert {kernel.engine for kernel in report.kernels} == {0, 1}


def test_the_report_counts_a_call_once_however_many_graphs_its_sizes_took(conversions):
    fast = compiled(Net(printing))
    fast(randn(2, 4))
    first = nbtrt.analyze(fast)
    for rows, others in ((3, 2), (1, 4), (5, 4)):
        fast(randn(rows, 4))
        report = nbtrt.analyze(fast)
        assert [row.op for row in report.ops] == [row.op for row in first.ops]
        assert (report.engine_count, len(conversions)) == (2, 2 + others)
        assert f"leaves out {others} graphs" in report.notices[-1]
        assert any(row.axes for row in report.engine_profiles) == (rows > 1)


class Pyramid(nn.Module):
    """A head that is shared between maps, on one side of a branch."""

    def __init__(self):
        super().__init__()
        self.head, self.other = nn.Linear(4, 4), nn.Linear(4, 2)
        self.eval()

    def level(self, x):
        print(end="")
        return self.head(x).relu()

    def forward(self, *maps):
        if len(maps[0]) == 1:
            return [self.other(maps[0]).relu()]
        return [self.level(x) for x in maps]


def test_the_report_has_just_the_work_of_the_last_call():
    fast = compiled(Pyramid(), False)
    for rows, engines in (((64, 4, 4), 2), ((1,), 1), ((4,), 1)):
        fast(*(randn(n, 4) for n in rows))
        report = nbtrt.analyze(fast)
        (linear,) = (row for row in report.ops if row.op == "aten.linear")
        assert (report.engine_count, linear.count) == (engines, len(rows))
        assert linear.flops == 2 * 4 * (2 if rows == (1,) else 4) * sum(rows)
        assert sum(row.calls for row in report.engine_profiles) == len(rows)


@pytest.mark.parametrize("subject", ["module", "function", "method", "in place"])
def test_each_compilation_has_its_own_report(subject):
    model, x = Net(), randn(2, 4)

    def make(precision):
        if subject == "in place":
            own = copy.deepcopy(model)
            own.compile(backend="nbtrt", options={"precision": precision})
            return own
        choices = {"module": model, "function": lambda x: model(x), "method": model.forward}
        return compiled(choices[subject], precision=precision)

    precisions = ["fp32", "fp16", "fp32"]  # Dynamo gives the third the graph of the first
    made = [*map(make, precisions)]
    for fast in made:
        fast(x)
    assert [nbtrt.analyze(fast).precision for fast in made] == precisions


@pytest.mark.parametrize("function", [torch.add, printing, Net().forward])
def test_a_function_that_dynamo_is_kept_out_of_has_no_result(function):
    assert find_result(torch.compiler.disable(function)) is None


def test_a_calls_arguments_are_not_kept():
    fast = compiled(Net())
    fast(randn(2, 4)), fast(x := randn(2, 4))
    given = weakref.ref(x)
    del x
    assert given() is None


def test_layers_that_share_a_graph_are_each_in_the_report():
    class Layer(nn.Linear):
        def forward(self, x):
            print(end="")
            return nn.functional.linear(x, self.weight).relu()

    class Stack(nn.ModuleList):
        def forward(self, x):
            for layer in self:
                x = layer(x)
            return x

    fast = compiled(Stack(Layer(4, 4) for _ in range(3)).eval())
    fast(randn(2, 4))
    assert nbtrt.analyze(fast).engine_count == 3


def test_the_report_has_the_users_modules_and_lines():
    fast = compiled(Net(lambda h: h.double().exp().float()), fp32_modules="head", precision="fp16")
    fast(randn(2, 4))
    rows = {(row.op, row.module): row for row in nbtrt.analyze(fast).ops}
    assert "h.double().exp()" in rows["aten.exp", ""].code
    assert [rows["aten.linear", at].precision for at in ("body.0", "head")] == ["fp16", "fp32"]


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.head.weight.mul_(2),
        lambda m: m.head.weight.data.mul_(2),
        lambda m: setattr(m.head.weight, "data", randn(3, 8)),
        lambda m: m.body[1].running_mean.add_(1),
        lambda m: m.load_state_dict(Net().state_dict()),
        lambda m: setattr(m, "head", nn.Linear(8, 3).eval()),
        lambda m: setattr(m, "scale", 4.0),
    ],
)
def test_a_change_to_the_model_reaches_the_next_call(change):
    fast, x = compiled(model := Net()), randn(2, 4)
    before = fast(x)
    change(model)
    assert not torch.allclose(fast(x), before)
    assert_in_engines(fast, model, x)


def test_instances_that_share_a_graph_keep_their_own_weights():
    models, x = [Net(torch.tanh), Net(torch.tanh)], randn(2, 4)
    for model in (*models, *models):
        torch.testing.assert_close(compiled(model)(x), model(x))


def test_what_needs_a_gradient_runs_in_torch_with_one_warning(conversions):
    fast = compiled(model := Net())
    with torch.enable_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (2, 3):
            fast(randn(rows, 4)).sum().backward()
    assert sum("needs a gradient" in str(each.message) for each in caught) == 1
    assert model.head.weight.grad is not None and not conversions
    assert_in_engines(fast, model, randn(2, 4))


def in_place_between_breaks(h):
    print(end="")
    h.relu_()
    print(end="")
    return h


def test_a_graph_that_only_writes_into_an_input_keeps_the_gradient():
    def fill(out, x):
        out[:] = model(x)

    model, x, out = Net(in_place_between_breaks), randn(3, 4), torch.zeros(3, 3)
    model.body[2] = nn.Identity()
    with torch.enable_grad(), pytest.warns(UserWarning, match="needs a gradient"):
        compiled(fill)(out, x)
        ours, theirs = (
            torch.autograd.grad(y.sum(), [*model.parameters()]) for y in (out, model(x))
        )
    torch.testing.assert_close(ours, theirs)


def test_the_report_lists_the_graphs_that_ran_in_torch():
    layer = nn.Linear(4, 4)
    fast, x = compiled(lambda x: layer(printing(x @ x))), randn(4, 4)
    fast(x)
    assert nbtrt.analyze(fast).coverage == 1
    with torch.enable_grad(), pytest.warns(UserWarning, match="needs a gradient"):
        fast(x)
        report = nbtrt.analyze(fast)
        (row,) = (row for row in report.ops if not row.in_engine)
        assert (row.op, report.coverage) == ("linear", 0.5) and "x @ x" in row.code
        assert [segment.runs_in for segment in report.segments] == ["tensorrt", "torch"]
        assert "an unknown share" in repr(report) and "no_grad" in report.next_step
        fast(x.requires_grad_())
    with pytest.raises(nbtrt.NbtrtError, match="wholly in torch, as its graph needs a gradient"):
        nbtrt.analyze(fast)


def test_a_wider_build_that_fails_keeps_the_narrower_engines(monkeypatch):
    def fail(*_):
        tries.append(1)
        raise BuildError("It is too large.")

    fast, tries = compiled(model := Net(), True), []
    fast(randn(2, 4))
    monkeypatch.setattr(backend, "run_request", fail)
    with pytest.warns(UserWarning, match="cannot be converted. It is too large"):
        for x in (randn(100, 4), randn(200, 4)):
            torch.testing.assert_close(fast(x), model(x))
    assert_in_engines(fast, model, randn(3, 4))
    assert len(tries) == 1


def test_first_axes_are_one_batch_until_they_differ(conversions):
    def f(queries, keys):
        return queries @ keys.T

    fast = compiled(f)
    for rows in ((2, 2), (3, 3), (9, 9), (5, 7), (8, 4), (6, 6)):
        assert_in_engines(fast, f, *(randn(n, 16) for n in rows))
    names = [
        [spec.startswith("batch") for spec in x.report.shapes[0].values()] for x in conversions
    ]
    assert names == [[False, False], [True, True], [True, False]]


@pytest.mark.slow
def test_an_encoder_with_a_mask_takes_one_build_for_varying_sizes(conversions):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    model = BertModel(BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)).eval()
    fast = compiled(model)
    for shape in ((2, 9), (3, 12), (2, 10), (3, 25), (16, 40)):
        ids, mask = torch.randint(50, shape), torch.ones(shape, dtype=torch.long)
        mask[0, 5:] = 0
        ours, theirs = (each(input_ids=ids, attention_mask=mask)[0] for each in (fast, model))
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
    assert len(conversions) == 2 and runs(fast) >= 4


def test_zeros_of_either_sign_are_other_numbers():
    def f(x, k):
        return 1 / (x.abs() * k)

    fast, x = compiled(f, True), randn(3)
    for k in (2.0, 0.0, -0.0):
        torch.testing.assert_close(fast(x, k), f(x, k))


def test_buffers_and_arguments_that_a_graph_writes_are_the_users_own():
    class Counting(Net):
        def forward(self, x):
            self.total += super().forward(x).sum(0)
            return x.mul_(2).sum() + self.total

    models = [Counting(), Counting()]
    for model in models:
        model.register_buffer("total", torch.zeros(3))
    models[1].load_state_dict(models[0].state_dict())
    fast, (ours, theirs) = compiled(models[0]), torch.ones(2, 2, 4)
    for _ in range(3):
        torch.testing.assert_close(fast(ours), models[1](theirs))
    torch.testing.assert_close((models[0].total, ours), (models[1].total, theirs))
    assert runs(fast) >= 3


def test_views_stay_views_across_a_break():
    layer = nn.Linear(4, 6)

    def f(x):
        h = layer(x)
        left, row = h[:, :3], x[0]
        print(end="")
        left.zero_()
        row.fill_(7)
        return h

    fast, x = compiled(f, True), randn(3, 4)
    y = x.clone()
    torch.testing.assert_close((fast(x), x), (f(y), y))
    assert runs(fast)


def test_a_number_that_keeps_changing_ends_in_torch(conversions):
    layer = nn.Linear(4, 4)
    fast, x = compiled(lambda x, n: layer(x) * n, True), randn(2, 4)
    with pytest.warns(UserWarning, match="needed 8 builds"):
        for n in range(2, 14):
            torch.testing.assert_close(fast(x, n), layer(x) * n)
    assert len(conversions) == 8


def test_deleting_the_model_frees_its_weights():
    fast = compiled(model := Net())
    fast(randn(2, 4))
    weight = weakref.ref(model.head.weight)
    del fast, model
    gc.collect()
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("options", [{}, {"mutable": "head.*"}, {"torch_modules": "head"}])
def test_the_engines_of_a_replaced_parameter_are_freed(options):
    fast, engines = compiled(model := Net(), **options), weakref.WeakSet()
    for _ in range(3):
        model.head.weight = nn.Parameter(randn(3, 8))
        for rows in (2, 1):  # two graphs share it
            fast(randn(rows, 4))
            model.head.weight.mul_(2), model.body[0].weight.mul_(rows)
            assert_in_engines(fast, model, randn(rows, 4))
            engines.update(result_of(fast).compiled.engines)
    gc.collect()
    assert len(engines) == 2


@pytest.mark.parametrize("mutable", [(), "head.*"])
def test_parameters_that_take_turns_keep_their_engines(conversions, mutable):
    fast, x = compiled(model := Net(), mutable=mutable), randn(2, 4)
    for weight in [nn.Parameter(randn(3, 8)) for _ in range(2)] * 2:
        model.head.weight = weight
        assert_in_engines(fast, model, x)
    assert len(conversions) == 2


def test_a_parameter_may_move_along_one_storage():
    fast, x = compiled(model := Net()), randn(2, 4)
    for row in randn(3, 27):
        nn.utils.vector_to_parameters(row, model.head.parameters())
        assert_in_engines(fast, model, x)


def test_a_model_that_was_made_in_inference_mode():
    with torch.inference_mode():
        model = Net()
    assert_in_engines(compiled(model), model, randn(2, 4))


def test_a_function_frees_the_engines_of_a_model_that_is_deleted():
    fast, x, engines = compiled(lambda model, x: model(x)), randn(2, 4), weakref.WeakSet()
    for _ in range(3):
        torch.testing.assert_close(fast(model := Net(torch.tanh), x), model(x))
        engines.update(result_of(fast).compiled.engines)
    gc.collect()
    assert len(engines) == 1


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"options": {"precison": "fp16"}}, "precision"),
        ({"options": {"precision": "int8"}}, "nbtrt.accelerate"),
        ({"options": {"torch_modules": nn.ReLU}}, "paths"),
        ({"mode": "max-autotune"}, "Inductor"),
    ],
)
def test_a_wrong_option_is_named(keywords, words):
    with pytest.raises(Exception, match=words):
        torch.compile(Net(), backend="nbtrt", **keywords)(randn(2, 4))


def test_it_has_a_dashboard_but_no_file(shell, tmp_path):
    shell.names["fast"] = fast = compiled(Net())
    fast(randn(2, 4))
    for magic in ("%trtcoverage fast", "%trtkernels fast", "%trtaccuracy fast"):
        shell.run(magic)
    for action in (lambda x: nbtrt.save(x, tmp_path / "x"), nbtrt.rebuild, nbtrt.benchmark):
        with pytest.raises(nbtrt.NbtrtError, match=r"use nbtrt\.convert"):
            action(fast)


def test_its_dashboard_shows_the_ranges_and_offers_no_edit(shell):
    shell.names["fast"] = fast = compiled(Net(), True, shapes={"x": "1:8:200,4"})
    fast(randn(2, 4))
    shell.run("%trtshapes fast")
    panel = shell.panel
    assert "batch=2:8:200,4" in panel.shapes.built.value
    controls = (panel.rebuild, panel.accuracy.precision, panel.latency.run, panel.shapes.ranges)
    assert panel.shapes.built in (shown := [*visible(panel.widget)])
    assert not any(control in shown for control in controls)
    assert "%%trtconvert" not in panel.text() + panel.html()


def visible(widget):
    if widget.layout.display != "none":
        yield widget
        for child in getattr(widget, "children", ()):
            yield from visible(child)


def test_mutable_weights_need_no_build(conversions):
    fast, x = compiled(model := Net(printing), mutable="head.*"), randn(2, 4)
    fast(x)
    engines = result_of(fast).compiled.engines
    model.head.weight.mul_(2)
    assert_in_engines(fast, model, x, engines=2)
    assert result_of(fast).compiled.engines == engines and len(conversions) == 2


def test_results_have_torchs_strides():
    layer = nn.Linear(4, 4)

    def f(x):
        y = layer(x).transpose(0, 1)
        print(end="")
        y.contiguous().add_(1)
        return y * 2

    fast, x = compiled(f, True), randn(3, 4)
    torch.testing.assert_close(fast(x), f(x), check_stride=True)
    assert runs(fast)


def test_state_that_is_assigned_anew_in_each_call_is_an_input(conversions):
    class Streaming(Net):
        def forward(self, x):
            self.state = torch.tanh(super().forward(x) + self.state)
            return self.state * 2

    model, x = Streaming(), randn(2, 4)
    model.state = torch.zeros(2, 3)
    fast, twin = compiled(model), copy.deepcopy(model)
    for _ in range(6):
        torch.testing.assert_close(fast(x), twin(x))
    assert len(conversions) == 2 and len(result_of(fast).compiled.engines) == 1


def test_analyze_says_when_nothing_has_been_converted():
    with pytest.raises(nbtrt.NbtrtError, match="No graph"):
        nbtrt.analyze(compiled(Net()))


@pytest.mark.filterwarnings("ignore:.*needs a gradient")
@pytest.mark.parametrize("magic", ["%trtcoverage", "%trtshapes"])
def test_a_magic_says_why_the_last_call_has_no_engine(shell, magic):
    shell.names["fast"] = fast = compiled(Net())
    with torch.enable_grad():
        fast(randn(2, 4))
    with pytest.raises(nbtrt.NbtrtError, match="wholly in torch"):
        shell.run(f"{magic} fast")


def test_a_view_that_is_detached_stays_so():
    def f(h):
        return h.detach()[1:], h.detach() @ h.detach()

    with torch.enable_grad():
        fast, h = compiled(f), randn(4, 4, requires_grad=True) * 2
        assert not any(result.requires_grad for result in fast(h))
    assert runs(fast)


def test_parameters_can_be_swapped_and_cast_after_a_call():
    fast, x = compiled(model := Net()), randn(2, 4)
    fast(x)
    torch.utils.swap_tensors(model.head.weight, nn.Parameter(randn(3, 8)))
    assert_in_engines(fast, model, x)
    memory = weakref.ref(model.head.weight.untyped_storage())
    model.half()
    gc.collect()
    assert memory() is None


def test_a_reset_of_dynamo_frees_the_engines():
    model, engines = Net(), weakref.WeakSet()
    for _ in range(3):
        torch.compiler.reset()
        (fast := compiled(model))(randn(2, 4))
        engines.update(result_of(fast).compiled.engines)
    gc.collect()
    gc.collect()
    assert len(engines) == 1
