import pytest
import torch
from torch import nn, randn
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops import map as map_rows
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import nbtrt
from nbtrt.frontends.torch.rewrites import registry
from tests.cases.fault import Net
from tests.helpers import IS_OLDER_TORCH, Pair, assert_same, mlp, off_by, rows, twist

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
X, ROWS = randn(4, 8), {"x": "2:8,8"}


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()  # torch runs these ops through Dynamo, which limits its compilations


def net(f):
    return Net(f, a=mlp(), b=mlp())


def branch(s, x):
    return torch.cond(x.mean() > 0, lambda h: s.a(h), lambda h: s.b(h).relu_(), (x,))


def nested(s, x):
    def inner(h):
        return torch.cond(h[0, 0] > 0, lambda g: (s.a(g), g + 1), lambda g: (g * 2, g - 1), (h,))

    return torch.cond(x.sum() > 0, inner, lambda h: (s.b(h), h.sin()), (x,))


def halving(s, x):
    def body(count, h):
        return count + 1, h * 0.5 + s.a(h) * 0.01

    start = torch.zeros((), dtype=torch.int64)
    return torch.while_loop(lambda _, h: h.abs().max() > 0.5, body, (start, x))


def counted(s, x):
    start = torch.zeros((), dtype=torch.int64, device=x.device)
    return torch.while_loop(lambda n, _: n < 3, lambda n, h: (n + 1, s.a(h)), (start, x))


def recurrent(s, x):
    def step(h, row):
        h = (s.a(h) + row).tanh()
        return h, h * 2

    return scan(step, x.new_zeros(8), s.b(x), reverse=True)


def branch_in_a_scan(s, x):
    def step(h, row):
        h = torch.cond(row.sum() > 0, lambda g: s.a(g), lambda g: g + 1, (h,))
        return h, h + row

    return scan(step, x.new_zeros(8), x)[1]


def mapped(s, x):
    return map_rows(lambda row: s.a(row) * row.sum(), x)


@pytest.mark.parametrize("f", [branch, halving, recurrent, branch_in_a_scan, mapped])
def test_a_block_lies_inside_one_engine(f, tmp_path):
    model = net(f)
    fast = nbtrt.convert(model, X, shapes=ROWS)
    assert (fast.report.coverage, len(fast.engines)) == (1, 1)
    assert any("CUDA graph" in row.reason for row in rows(fast, "rewritten"))
    fast.save(tmp_path / "saved")
    for x in (X, -X, randn(7, 8) * 3, X[:2] * 0.01):
        assert_same(fast, model, x)
        assert_same(nbtrt.load(tmp_path / "saved"), model, x)


@pytest.mark.parametrize("f", [branch, nested, halving, recurrent, branch_in_a_scan])
def test_with_an_op_in_torch_the_host_steps_through_it_and_the_rest_is_in_engines(f, tmp_path):
    model = net(f)
    fast = nbtrt.convert(model, X, shapes=ROWS, torch_ops=["tanh"])
    assert {row.op for row in fast.report.ops if not row.in_engine} >= {"aten.tanh"}
    assert all(row.in_engine for row in fast.report.ops if row.op == "aten.linear")
    assert any("the host" in row.reason for row in rows(fast, "torch"))
    fast.save(tmp_path / "saved")
    for x in (X, -X, randn(7, 8) * 3, X[:2] * 0.01):
        assert_same(fast, model, x)
        assert_same(nbtrt.load(tmp_path / "saved"), model, x)


def test_a_block_that_tensorrt_refuses_goes_to_the_host():
    fast = nbtrt.convert(model := net(nested), X, shapes=ROWS)
    assert fast.report.flop_coverage > 0.95
    for x in (X, -X, X.abs(), randn(7, 8)):
        assert_same(fast, model, x)


def test_only_the_branch_that_is_taken_runs():
    fast = nbtrt.convert(net(branch), X.abs(), precision="fp16")
    before = [engine.runs for engine in fast.engines]
    fast(X.abs())
    ran = [engine.runs - runs for engine, runs in zip(fast.engines, before, strict=True)]
    assert ran[-2:] == [1, 0]


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("f", [branch, counted])
def test_a_body_gets_the_precision(f, precision):
    model = Net(f, a=mlp(32, 64, 32), b=mlp(32, 64, 32))
    data = [randn(16, 32) + sign for sign in (1, -1) * 4]
    fast = nbtrt.convert(model, data[0], precision=precision, calibration=data)
    assert {r.precision for r in fast.report.ops if r.op == "aten.linear"} <= {"fp16", "int8"}
    for x in data[:2]:
        got, want = (out if f is branch else out[1] for out in (fast(x), model(x)))
        assert off_by(got, want) < 0.05


def test_ops_in_a_body_have_their_modules_and_count_for_each_pass():
    report = nbtrt.analyze(net(recurrent), X)
    flops = {row.module: row.flops for row in report.ops if row.op == "aten.linear"}
    assert flops["a.0"] == flops["b.0"] == 4 * 2 * 8 * 16


def test_a_call_is_derived_that_takes_the_other_branch():
    def by_sign(s, x):
        return torch.cond(x.sum() > 0, lambda h: s.a(h), lambda h: s.b(h), (x,))

    checks = nbtrt.convert(net(by_sign), X.abs()).report.accuracy.checks
    assert "another branch" in [check.label for check in checks]


def rare(s, x):
    return torch.cond(x.sum() > 1e6, lambda h: s.a(h).cos(), lambda h: s.b(h), (x,))


def test_a_branch_that_no_call_takes_is_verified_all_the_same(monkeypatch):
    fast = nbtrt.convert(net(rare), X, cache=False)
    assert "another branch" in fast.report.accuracy.checks[-1].label
    wrong = registry.Rewrite(lambda x: x.sin(), "wrong")
    monkeypatch.setitem(registry.BUILT_IN, "aten::cos", [wrong])
    model = net(rare)
    assert_same(nbtrt.convert(model, X, cache=False), model, X.abs() * 1e6)


def test_a_branch_that_no_call_takes_is_not_narrowed():
    model = net(rare)
    fast = nbtrt.convert(model, X, precision="fp16")
    assert {row.precision for row in fast.report.ops if row.module == "a.0"} == {"fp32"}
    assert_same(fast.rebuild(check_values=False), model, X.abs() * 1e6)


@pytest.mark.cpu_models
def test_a_test_that_guards_an_op_still_guards_it():
    def f(s, x):
        def root(h):
            return torch.linalg.cholesky(torch.eye(8) * h[0, 0]).contiguous() + s.a(h)[0]

        return torch.cond(x[0, 0] > 0, root, lambda h: torch.eye(8) + s.b(h)[0], (x,))

    model = net(f)
    fast = nbtrt.convert(model, -X.abs())
    assert len(fast.engines) >= 2
    assert_same(fast, model, -X.abs())
    assert_same(fast, model, X.abs())


def test_branches_may_give_different_shapes():
    model = net(
        lambda s, x: torch.cond(
            x.sum() > 0, lambda h: s.a(h)[:, :2].clone(), lambda h: s.b(h), (x,)
        )
    )
    fast = nbtrt.convert(model, X)
    assert fast.report.flop_coverage > 0.9
    assert_same(fast, model, X)
    assert_same(fast, model, -X)


def test_a_flag_may_be_an_input_and_a_test_may_be_of_sizes():
    a, b = mlp(), mlp()

    def f(x, flag):
        h = torch.cond(flag, lambda h: a(h), lambda h: b(h), (x,))
        return torch.cond(x.shape[0] > 4, lambda h: h * 2, lambda h: h + 1, (h,))

    fast = nbtrt.convert(model := Pair(f), (X, torch.tensor(True)), shapes=ROWS)
    assert fast.report.coverage == 1
    for x, flag in ((X, False), (randn(7, 8), True), (randn(7, 8), False)):
        assert_same(fast, model, x, torch.tensor(flag))


@pytest.mark.no_gpu
def test_an_index_inside_a_loop_is_checked():
    table = nn.Embedding(10, 8)

    def f(ids):
        return scan(lambda h, at: ((h + table(at)).tanh(), h.clone()), torch.zeros(8), ids)[0]

    fast = nbtrt.convert(f, torch.tensor([1, 2, 3]))
    assert_same(fast, f, torch.tensor([9, 0, 4]))
    with pytest.raises(nbtrt.NbtrtError, match="index"):
        fast(torch.tensor([1, 12, 3]))


def test_a_loop_may_count_with_a_python_number():
    def f(s, x):
        def body(at, h):
            return at + 1, (s.a(h) + at).tanh()

        return torch.while_loop(lambda at, _: at < 3, body, (0, x[0].clone()))[1]

    fast = nbtrt.convert(model := net(f), X)
    assert fast.report.flop_coverage > 0.95
    assert_same(fast, model, -X)


def test_an_associative_scan():
    model = net(lambda s, x: associative_scan(torch.add, s.a(x), 0, combine_mode="generic"))
    fast = nbtrt.convert(model, X)
    assert fast.report.coverage == 1
    assert_same(fast, model, -X)


def test_a_custom_op_in_a_branch_and_new_weights():
    model = net(lambda s, x: branch(s, twist(x)))
    fast = nbtrt.convert(model, X)
    model.b[0].weight.data.mul_(2)
    fast.refit()
    assert_same(fast, model, X)
    assert_same(fast, model, -X)


@pytest.mark.filterwarnings("ignore:NOTHING RUNS")
@pytest.mark.parametrize("steps", [lambda x: range(len(x)), lambda x: range(x.shape[0])])
def test_a_python_loop_over_a_dynamic_length_is_told_of_scan_after_few_traces(steps, monkeypatch):
    def f(s, x):
        h = x.new_zeros(8)
        for at in steps(x):
            h = (s.a(h) + x[at]).tanh()
        return h

    traces, export = [], torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *a, **k: traces.append(1) or export(*a, **k))
    with pytest.raises(nbtrt.NbtrtError, match=r"test_control_flow.py.*scan"):
        nbtrt.convert(net(f), X, shapes={"x": "1:200,8"}, fallback=False)
    assert len(traces) <= 4


def attention(score_mod=None, mask=None, kv_heads=2):
    def f(s, x):
        q, k, v = s.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        blocks = mask and create_block_mask(mask, None, None, x.shape[1], x.shape[1], x.device)
        own = score_mod and (lambda *args: score_mod(s, *args))
        mixed = flex_attention(q, k[:, :kv_heads], v[:, :kv_heads], own, blocks, enable_gqa=True)
        return s.out(mixed.transpose(1, 2).flatten(2))

    return Net(f, qkv=nn.Linear(32, 96), out=nn.Linear(32, 32), slopes=torch.tensor([0.1, 0.3]))


FLEX = {
    "alibi": (lambda s, score, b, h, i, j: score - s.slopes[h] * (i - j).abs(), None),
    "causal": (None, lambda b, h, i, j: i >= j),
    "blind rows": (None, lambda b, h, i, j: (i > j) & (i - j < 8)),
    "hidden by scores": (lambda s, x, b, h, i, j: torch.where(i > j, x, -torch.inf), None),
    "one head of keys": (None, None, 1),
}


@pytest.mark.parametrize("name", FLEX)
def test_flex_attention_is_one_fused_kernel(name):
    model, x = attention(*FLEX[name]), randn(2, 32, 32)
    fast = nbtrt.convert(model, x, precision="fp16", shapes={"x": "2:4,32,32"})
    assert (fast.report.coverage, len(fast.engines)) == (1, 1)
    assert [k for k in fast.report.kernels if "mha" in k.tensorrt_name]
    with torch.no_grad():
        x = randn(3, 32, 32)
        assert off_by(fast(x), model(x)) < 5e-3


def test_flex_attention_over_a_range_of_lengths():
    model = attention(*FLEX["alibi"])
    fast = nbtrt.convert(model, randn(2, 16, 32), shapes={"x": "2,4:64,32"})
    assert (fast.report.coverage, len(fast.engines)) == (1, 1)
    assert_same(fast, model, randn(2, 37, 32))


TRANSFORMS = {
    "vmap": lambda s, x: torch.vmap(lambda row: s.a(row).relu_() * row.sum())(x),
    "jvp": lambda s, x: torch.func.jvp(s.a, (x,), (x.flip(-1),)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_inside_forward(name):
    model = net(TRANSFORMS[name])
    rows = 7 if name == "vmap" else 4  # torch's formulas for derivatives fix the sizes
    fast = nbtrt.convert(model, X, shapes={"x": f"4:{rows},8"})
    if not (name == "jvp" and IS_OLDER_TORCH):  # which cannot export it
        assert (fast.report.coverage, len(fast.engines)) == (1, 1)
    assert_same(fast, model, randn(rows, 8))


def test_a_loop_that_runs_until_it_converges_is_not_narrowed():
    def newton(s, x):
        def is_off(y):
            return (y * y - a).abs().max() > 1e-4

        a = s.a(x).abs() + 1
        return torch.while_loop(is_off, lambda y: ((y + a / y) / 2,), (a.clone(),))[0]

    fast = nbtrt.convert(net(newton), X, precision="fp16", verify=False)
    precisions = {row.op: row.precision for row in fast.report.ops}
    assert (precisions["aten.linear"], precisions["aten.div"]) == ("fp16", "fp32")


@pytest.mark.parametrize(
    "cell",
    [
        torch.nn.GRUCell(8, 8),
        torch.nn.LSTMCell(8, 8, bias=False),
        torch.nn.RNNCell(8, 8),
        torch.nn.RNNCell(8, 8, nonlinearity="relu"),
    ],
)
@pytest.mark.cpu_models
def test_a_recurrent_cell_is_a_body_for_scan(cell):
    is_pair = isinstance(cell, torch.nn.LSTMCell)

    def step(state, row):
        state = cell(row, state)
        return state, (state[0] if is_pair else state).clone()

    def over_rows(x):
        start = tuple(torch.zeros_like(x[0]) for _ in range(2))
        return scan(step, start if is_pair else start[0], x)[1]

    fast = nbtrt.convert(over_rows, randn(5, 2, 8), shapes={"x": "2:20,2,8"}, verify=False)
    assert (fast.report.coverage, len(fast.engines)) == (1, 1)
    assert_same(fast, over_rows, randn(9, 2, 8))


@pytest.mark.filterwarnings("ignore:flex_attention called")
def test_a_score_function_may_hide_keys_by_their_scores():
    def only_positive(score, batch, head, query, key):
        return torch.where(score > 0, score, -torch.inf)

    def attend(x):
        return flex_attention(x, -x.flip(2), x, only_positive)

    fast = nbtrt.convert(attend, randn(1, 2, 4, 16))
    assert fast.report.coverage == 1
    assert_same(fast, attend, randn(1, 2, 4, 16).abs())


LAYER = nn.Linear(8, 8)


def branch_on_a_global(x):
    return torch.cond(x.sum() > 0, lambda h: LAYER(h), lambda h: h * 2, (x,))


def scan_on_a_global(x):
    return scan(lambda state, row: (torch.tanh(LAYER(state)), LAYER(row)), x[0] * 0, x)[1]


@pytest.mark.cpu_models
@pytest.mark.parametrize("function", [branch_on_a_global, scan_on_a_global])
def test_a_body_that_uses_a_global_module_is_refused_and_goes_on_following_it(function):
    with pytest.raises(nbtrt.NbtrtError, match=r"^A function that uses .* nn\.Module\.$"):
        nbtrt.convert(function, X.abs())
    with torch.no_grad():
        nn.init.normal_(LAYER.bias)
        torch.testing.assert_close(function(X.abs()), LAYER(X.abs()))
