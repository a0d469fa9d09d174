import re
from pathlib import Path

import torch

from nbtrt import torch_private as private
from tests.helpers import twist

aten = torch.ops.aten
ROOT = Path(__file__).parent.parent


def test_schemas():
    assert private.named_arguments(aten.add.Tensor, (1, 2), {}) == {
        "self": 1,
        "other": 2,
        "alpha": 1,
    }
    assert private.positional_count(aten.add.Tensor) == 2
    assert private.out_of_place(aten.add_.Tensor) is aten.add.Tensor
    assert private.out_of_place(aten.__ior__.Tensor) is aten.__or__.Tensor
    assert private.writes_in_place(aten.relu_.default)
    assert private.overloads(twist) == [torch.ops.nbtrt_tests.twist.default]
    assert aten.add.int not in private.overloads(aten.add)
    assert private.decompositions(aten.linear.default)


def test_storage_and_version():
    x = torch.zeros(4)
    assert private.storage_id(x) == private.storage_id(x[1:]) != private.storage_id(x.clone())
    before = private.version_of(x)
    assert private.version_of(x.add_(1)) > before


def test_fake_world_records_what_is_assumed():
    world = private.FakeWorld()
    with world.active():
        size = world.new_int(5, 1, 9)
        assert torch.empty(size).shape[0] > 3
        with private.real_tensors():
            assert not isinstance(torch.ones(1), private.FakeTensor)
    assert [str(guard) for guard in world.guards] == [f"{private.symbol_name(size)} > 3"]


def test_onnx_translation():
    assert private.onnx_function(aten.relu.default)
    assert private.onnx_function(aten.linalg_eigh.default) is None
    operands = (torch.ones(1, dtype=torch.int64), torch.ones(1))
    assert private.promoted_dtypes(aten.add.Tensor, operands, {}) == dict.fromkeys(
        (0, 1), torch.float32
    )


def source_files(*folders):
    return [path for folder in folders for path in (ROOT / folder).rglob("*.py")]


def test_private_imports_stay_in_one_module():
    pattern = re.compile(r"\b(torch|onnxscript)(\.\w+)*\._(?!check\()[a-z]")
    users = {
        path.name
        for path in source_files("nbtrt", "widgets", "magics")
        if pattern.search(path.read_text())
    }
    assert users == {"torch_private.py"}


def test_layers_import_only_downwards():
    def importers(folder, modules):
        pattern = re.compile(rf"^(from|import) ({modules})\b", re.M)
        return [path.name for path in source_files(folder) if pattern.search(path.read_text())]

    assert importers("nbtrt", "IPython|ipywidgets|matplotlib|nbtrt.widgets|nbtrt.magics") == []
    assert importers("widgets", "nbtrt.magics") == []
    assert importers("magics", "nbtrt.widgets")


def test_torch_is_patched_only_for_the_length_of_a_trace():
    op = aten.max_pool1d.default
    before = dict(op.py_kernels)
    with private.traced_with({op: print}, print):
        assert print in op.py_kernels.values()
    assert op.py_kernels == before
