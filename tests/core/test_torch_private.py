import ast
import contextlib
import functools
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import nbtrt
from nbtrt.core.torch_private import (
    module_internals,
    onnx_exporter,
    op_schemas,
    symbolic,
    tensor_internals,
    thread_modes,
)
from nbtrt.core.version import NEWEST_TORCH
from nbtrt.frontends.torch.capture import numpy_arrays
from tests.helpers import Router, Sandwich, twist

aten = torch.ops.aten
ROOT = Path(__file__).parents[2]


def test_schemas():
    assert op_schemas.named_arguments(aten.add.Tensor, (1, 2), {}) == {
        "self": 1,
        "other": 2,
        "alpha": 1,
    }
    assert op_schemas.positional_count(aten.add.Tensor) == 2
    assert op_schemas.out_of_place(aten.add_.Tensor) is aten.add.Tensor
    assert op_schemas.out_of_place(aten.__ior__.Tensor) is aten.__or__.Tensor
    assert op_schemas.writes_in_place(aten.relu_.default)
    assert op_schemas.overloads(twist) == [torch.ops.nbtrt_tests.twist.default]
    assert aten.add.int not in op_schemas.overloads(aten.add)
    assert op_schemas.decompositions(aten.linear.default)


def test_storage_and_version():
    x = torch.zeros(4)
    assert (
        tensor_internals.storage_id(x)
        == tensor_internals.storage_id(x[1:])
        != tensor_internals.storage_id(x.clone())
    )
    before = tensor_internals.version_of(x)
    assert tensor_internals.version_of(x.add_(1)) > before


def test_fake_world_records_what_is_assumed():
    world = symbolic.FakeWorld()
    with world.active():
        size = world.new_int(5, 1, 9)
        assert torch.empty(size).shape[0] > 3
        with thread_modes.real_tensors():
            assert not isinstance(torch.ones(1), symbolic.FakeTensor)
    assert [str(guard) for guard in world.guards] == [f"{symbolic.symbol_name(size)} > 3"]


def test_onnx_translation():
    assert onnx_exporter.onnx_function(aten.relu.default)
    assert onnx_exporter.onnx_function(aten.linalg_eigh.default) is None
    operands = (torch.ones(1, dtype=torch.int64), torch.ones(1))
    assert onnx_exporter.promoted_dtypes(aten.add.Tensor, operands, {}) == dict.fromkeys(
        (0, 1), torch.float32
    )


def source_files(*folders):
    return [path for folder in folders for path in (ROOT / folder).rglob("*.py")]


def private_uses(source):
    """Private modules of torch, and private names on anything that is not one of our objects."""
    tree, ours = ast.parse(source), ("self", "cls")
    defined = {getattr(n, "name", None) for n in ast.walk(tree)}
    defined |= {
        n.attr
        for n in ast.walk(tree)
        if isinstance(getattr(n, "ctx", None), ast.Store) and hasattr(n, "attr")
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".")
                if re.match(r"(torch|onnxscript)\b.*\.(_[a-zA-Z]|experimental)", path):
                    yield path
        elif isinstance(node, ast.Attribute) and re.match("_[a-zA-Z]", node.attr):
            owner = ast.unparse(node.value)
            is_ours = (
                owner in ours or node.attr in defined or node.attr.startswith(("_nbtrt", "_repr_"))
            )
            if not (
                is_ours
                or owner.endswith(("aten", "prims"))
                or node.attr in (*DOCUMENTED, *PYTHONS_OWN)
            ):
                yield ast.unparse(node)
        elif isinstance(node, ast.Constant) and node.value in MODULE_INTERNALS:
            yield node.value


PYTHONS_OWN = ("_replace", "_current_frames")  # documented too, despite their names
DOCUMENTED = {"_check", "_make", "_fields", "_exit"}  # torch's, a named tuple's, and os's
MODULE_INTERNALS = {name for name in dir(torch.nn.LSTM(1, 1)) if re.match("_[a-z]", name)}


@pytest.mark.parametrize(
    "source",
    [
        "from torch.fx.experimental.symbolic_shapes import statically_known_true",
        "from torch import _decomp",
        "op._schema",
        "vars(module).pop('_compiled_call_impl')",
    ],
)
def test_the_search_for_private_uses_finds_each_kind(source):
    assert list(private_uses(source))


@pytest.mark.slow
def test_private_apis_stay_in_one_package():
    paths = source_files("nbtrt", "widgets", "magics")
    using = {path.parent.name for path in paths if any(private_uses(path.read_text()))}
    assert using == {"torch_private"}


def test_the_core_needs_no_notebook():
    pattern = re.compile(r"^(from|import) (IPython|ipywidgets|matplotlib)\b", re.M)
    assert [path.name for path in source_files("nbtrt") if pattern.search(path.read_text())] == []


@pytest.mark.parametrize(
    "breakage",
    [
        lambda patch: patch.delattr(torch._meta_registrations, "pooling_output_shape_pad_lr"),
        lambda patch: patch.setattr(symbolic, "watch_guards", lambda *_: None),
    ],
)
def test_a_torch_that_breaks_one_is_an_error_not_a_fallback(breakage, monkeypatch):
    symbolic.check_torch.cache_clear()
    breakage(monkeypatch)
    with pytest.raises(nbtrt.NbtrtError, match="relies on a part of torch"):
        nbtrt.convert(Sandwich(), torch.randn(2, 4))


NEWER_TORCH = """
import sys, pytest, torch, nbtrt
import torch._dynamo, torch.fx.experimental.symbolic_shapes
del {name}
x = torch.ones(2, 4)
print(nbtrt.load(sys.argv[1])(x).tolist())
with pytest.raises(nbtrt.NbtrtError, match="relies on a part of torch .* pip install torch=="):
    nbtrt.convert(torch.nn.Linear(4, 4), x)
"""


@pytest.mark.slow
@pytest.mark.no_gpu
@pytest.mark.parametrize(
    "name",
    [
        "torch.fx.experimental.symbolic_shapes.DimDynamic",
        "torch.fx.experimental.symbolic_shapes._constrain_range_for_size",
        "sys.modules['torch._higher_order_ops.scan'].scan_op",
    ],
)
def test_a_torch_that_cannot_trace_still_loads_saved_files(name, tmp_path):
    fast = nbtrt.convert(Sandwich(), torch.ones(2, 4))
    fast.save(path := tmp_path / "saved.nbtrt")
    command = [sys.executable, "-c", NEWER_TORCH.format(name=name), path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    torch.testing.assert_close(torch.tensor(ast.literal_eval(done.stdout)), fast(torch.ones(2, 4)))


def test_torch_is_bounded_at_the_release_that_is_tested():
    major, minor, _ = map(int, NEWEST_TORCH.split("."))
    assert re.search(rf"torch>=[\d.]+,<{major}\.{minor + 1}\n", (ROOT / "setup.cfg").read_text())
    assert f"torch=={NEWEST_TORCH}\n" in (ROOT / "scripts" / "constraints.txt").read_text()


def patchable():
    """Whatever a trace replaces in torch and NumPy."""
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    ops = aten.max_pool1d, aten.adaptive_avg_pool1d, aten.take_along_dim
    array = symbolic.numpy_in_torch().ndarray
    methods = "__array_function__", "__array_ufunc__", "astype"
    return {
        "window count": symbolic._meta_registrations.pooling_output_shape_pad_lr,
        "slices": symbolic.fake_impls.op_implementations_dict.get(aten.slice.Tensor),
        **{str(op): op.default.py_kernels.get(composite) for op in ops},
        "size oblivious": symbolic.shape_config.backed_size_oblivious,
        "cuDNN's flags": torch.backends.cudnn.set_flags,
        "data sizes": getattr(symbolic.FakeImplCtx, "create_unbacked_symint", None),
        "each node": torch.fx.Interpreter.run_node,
        "from_numpy": torch.from_numpy,
        **{f"np.{name}": getattr(np, name) for name in numpy_arrays._MAKERS},
        **{name: vars(array).get(name) for name in methods},
    }


@pytest.mark.cpu_models
@pytest.mark.parametrize("ending", [None, KeyboardInterrupt, ValueError])
def test_torch_is_patched_only_for_the_length_of_a_trace(monkeypatch, ending):
    before, patched, export = patchable(), set(), torch.export.export

    def watched(*args, **kwargs):
        patched.update(name for name, now in patchable().items() if now != before[name])
        if ending and "from_numpy" in patched:
            raise ending
        return export(*args, **kwargs)

    monkeypatch.setattr(torch.export, "export", watched)
    with contextlib.suppress(KeyboardInterrupt):
        model = Sandwich(lambda x: x * torch.from_numpy(np.ones((x.shape[0], 1), np.float32)))
        nbtrt.analyze(model, torch.ones(2, 4), shapes={"x": "2:4,4"})
    assert patched | {"slices"} == before.keys()  # only an older torch has that patched
    assert patchable() == before


def test_numpy_is_left_alone_unless_a_plain_trace_fixes_a_size(monkeypatch):
    seen, export = [], torch.export.export

    def watched(*args, **kwargs):
        seen.append(np.arange)
        return export(*args, **kwargs)

    monkeypatch.setattr(torch.export, "export", watched)
    for model in (Sandwich(), Router()):
        nbtrt.analyze(model, torch.ones(2, 4), shapes={"x": "1:4,4"})
    assert set(seen) == {np.arange}


def test_writes_and_versions():
    x, mean = torch.zeros(2, 1), torch.zeros(1)
    assert op_schemas.written_arguments(aten.add.out, (x, x), {"out": mean}) == [mean]
    norm = (x, None, None, mean, mean, True, 0.1, 0.1)
    assert op_schemas.written_arguments(aten.native_batch_norm.default, norm, {}) == [mean, mean]
    tensor_internals.set_version(x.add_(1), 0)
    tensor_internals.alias_of(x).add_(1)
    assert (tensor_internals.version_of(x), x[0].item()) == (0, 2)


def test_a_trap_is_sprung_by_any_write_and_by_no_read():
    x = torch.zeros(4, 4)
    address = x.data_ptr()
    assert tensor_internals.trap_writes(x)
    assert (x @ x).sum() == 0 and tensor_internals.address_of(x[1]) == address + 16
    assert tensor_internals.are_trapped_at([x], [address])
    x.data[1].add_(1)
    assert not tensor_internals.is_trapped(x) and x.data_ptr() == address
    assert not tensor_internals.trap_writes(torch.from_numpy(x.numpy()))


def test_a_move_of_a_parent_passes_through_the_hook():
    model, heard = Sandwich(), []
    usual = functools.partial(module_internals.usual_apply, model.first)
    module_internals.replace_apply(model.first, lambda *args: heard.append(usual(*args)))
    assert model.double().first.weight.dtype is torch.float64 and len(heard) == 1


def test_gradient_modes():
    with torch.no_grad():
        assert not thread_modes.is_transforming()
        with torch.autograd.forward_ad.dual_level():
            assert thread_modes.is_transforming()
