"""Runs the examples of each page in order, as a reader would in one notebook."""

import doctest
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.no_gpu]
ROOT = Path(__file__).parents[2]


def examples_in(page):
    blocks = re.findall(r"(?ms)^```(python|pycon|sh)\n(.*?)^```$", page.read_text())
    return [(kind, code) for kind, code in blocks if kind != "sh" or commands_in(code)]


def commands_in(code):
    """nbtrt's own, less the self-test, which has its tests and takes long."""
    lines = (shlex.split(line, comments=True) for line in code.replace("\\\n", "").splitlines())
    return [words for words in lines if words[:1] == ["nbtrt"] and words[1] != "selftest"]


def run_examples(page, shell):
    shell.ipython.reset(new_session=False)  # a page must make its own imports
    for kind, code in examples_in(page):
        if kind == "sh":
            for words in commands_in(code):
                done = subprocess.run([sys.executable, "-m", *words], capture_output=True)
                assert done.returncode == 0, done.stderr.decode()
        elif kind == "pycon":
            test = doctest.DocTestParser().get_doctest(code, {}, page.name, page.name, 0)
            test.globs, failures = shell.names, []
            runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS, verbose=False)
            runner.run(test, out=failures.append, clear_globs=False)
            assert not failures, "".join(failures)
        elif name := re.match(r"# (\w+\.py)\n", code):
            Path(name[1]).write_text(code)
        else:
            shell.run(code)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch, empty_cache):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


PAGES = [page for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")] if examples_in(page)]


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.stem)
def test_the_examples_run(page, shell):
    run_examples(page, shell)


@pytest.mark.parametrize(
    ("kind", "code", "error"),
    [
        ("python", "nbtrt.convert", NameError),
        ("pycon", ">>> 1 + 1\n3", AssertionError),
        ("sh", "nbtrt inspect missing.onnx", AssertionError),
    ],
)
def test_a_wrong_example_fails(kind, code, error, shell, tmp_path):
    (page := tmp_path / "page.md").write_text(f"```{kind}\n{code}\n```\n")
    with pytest.raises(error):
        run_examples(page, shell)
