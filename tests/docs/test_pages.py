"""Holds the reference and the list of error messages to the code."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import nbtrt
from nbtrt.magics.commands import FLAGS
from scripts import reference

ROOT = Path(__file__).parents[2]
FUNCTIONS = [name for name in nbtrt.__all__ if name.islower()]


def test_the_reference_is_up_to_date():
    assert reference.PAGE.read_text() == reference.page(), "Run: python -m scripts.reference"


def test_the_reference_has_every_public_name():
    assert set(re.findall(r"### `(\w+)`", reference.page())) >= set(nbtrt.__all__)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_has_its_arguments_and_an_example(name):
    function = getattr(nbtrt, name)
    doc = reference.docstring_of(function)
    described = {param.arg_name.lstrip("*") for param in doc.params}
    taken = set(inspect.signature(function).parameters)
    if name in ("accelerate", "analyze"):  # their signatures spell out convert's options
        taken = taken - reference.OPTIONS.keys() | {"options"}
    assert described == taken
    assert f"nbtrt.{name}(" in doc.examples[0].description


@pytest.mark.parametrize("kind", reference.CLASSES, ids=lambda kind: kind.__name__)
def test_a_class_has_the_fields_that_it_describes(kind):
    code = inspect.getsource(kind).replace(kind.__doc__, "")
    fields = [param.arg_name for param in reference.docstring_of(kind).params]
    assert [name for name in fields if not re.search(rf"(    |self\.){name}: ", code)] == []


def test_every_magic_is_listed():
    listed = re.findall(r"(?m)^\| `%+(\w+)", (ROOT / "docs" / "magics.md").read_text())
    assert set(listed) == set(FLAGS)


def test_troubleshooting_quotes_real_messages():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "nbtrt").rglob("*.py"))
    nodes = [node for tree in trees for node in ast.walk(tree)]
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    strings = (node for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
    texts = "\n".join(str(node.value) for node in strings)
    cells = re.findall(r"(?m)^\| (`.*?`) \|", (ROOT / "docs" / "troubleshooting.md").read_text())
    quotes = [quote for cell in cells for quote in re.findall("`(.*?)`", cell)]
    assert len(quotes) > 40
    assert [q for q in quotes if q not in texts] == []
