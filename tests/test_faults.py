import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.cases import faults, modern_models  # noqa: F401 (they fill FAULTS)
from tests.cases.fault import FAULTS
from tests.helpers import IS_OLDER_TORCH

# These fork, send signals, set limits or start a shell, so each gets a process of its own.
APART = (
    "interrupt_",
    "wide_range",
    "by_parts_range",
    "made_up",
    "failed_export",
    "magic_",
    "save_",
)


# The simulated device has no sparse tensors and no `jit.trace`, and the custom op is the CPU's.
ON_THE_CPU = ("sparse_adjacency", "torchscript_model", "custom_op_without_a_shape_rule")


def marked(name):
    return pytest.param(name, marks=[pytest.mark.cpu_models] * (name in ON_THE_CPU))


FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [__name__, "nbtrt.api", "nbtrt.conversion.graph_conversion", "torchvision"]
)


@pytest.mark.filterwarnings("ignore:NOTHING RUNS", "ignore:The submodule")
@pytest.mark.parametrize("name", [marked(name) for name in FAULTS if not name.startswith(APART)])
def test_the_fault_is_cured(name):
    if IS_OLDER_TORCH and name == "derivative_in_forward_b":
        pytest.skip("torch.export cannot trace jvp")
    FAULTS[name]()


@pytest.mark.slow
@pytest.mark.no_gpu
@pytest.mark.parametrize("name", [name for name in FAULTS if name.startswith(APART)])
def test_the_fault_is_cured_in_a_process_of_its_own(name):
    with ProcessPoolExecutor(1, FORKS) as pool:
        pool.submit(FAULTS[name]).result()
