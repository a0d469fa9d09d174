import pytest

from tests.cases import faults  # noqa: F401 (it fills FAULTS)
from tests.cases.fault import FAULTS
from tests.helpers import python

# These fork, send signals, set limits or start a shell, so each gets a new interpreter.
APART = (
    "interrupt_",
    "wide_range",
    "by_parts_range",
    "made_up",
    "failed_export",
    "magic_",
    "save_",
)


@pytest.mark.filterwarnings("ignore:NOTHING RUNS", "ignore:The submodule")
@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_cured(name):
    if name.startswith(APART):
        python(f"from tests.cases import fault, faults; fault.FAULTS[{name!r}]()")
    else:
        FAULTS[name]()
