"""Models that must convert."""

from tests.cases import core, reported
from tests.cases.case import CASES

CORE = [name for name in CASES if hasattr(core, name)]
REPORTED = [name for name in CASES if hasattr(reported, name)]
