"""Models that must convert."""

from tests.cases import core, families, reported
from tests.cases.case import CASES

CORE, FAMILIES, REPORTED = (
    [name for name in CASES if hasattr(group, name)] for group in (core, families, reported)
)
