"""Runs the body of a magic, and takes the module and its arguments from the calls that end it."""

from __future__ import annotations

import ast
import contextlib
import inspect
import re
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from nbtrt.core.errors import OptionError
from nbtrt.core.structure import flatten, map_tensors

_HOOK = "__nbtrt_call__"
_HOW = "End it with a call of the module, such as model(x)."


@dataclass
class Example:
    """The model and the calls that a cell ends in."""

    name: str  # a variable name to suit the callee
    module: Any = None
    calls: list[tuple[Any, Any]] = field(default_factory=list)
    _by_form: dict[str, tuple[Any, Any]] = field(default_factory=dict)

    def note(self, text: str, is_assigned: bool, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for a call. The module runs only if the cell wants its result."""
        __tracebackhide__ = True
        is_forward = getattr(callee, "__name__", "") == "forward" and hasattr(callee, "__self__")
        module = callee.__self__ if is_forward else callee
        if not isinstance(module, torch.nn.Module):
            kind = "class" if isinstance(module, type) else type(module).__name__
            raise OptionError(
                f"The last statement calls {text}, a {kind}, not an nn.Module. {_HOW}"
            )
        if module is not self.module:
            self.module, self.calls, self._by_form = module, [], {}
        leaves, layout = flatten((args, kwargs))
        form = repr([layout, *((x.dtype, x.shape) if torch.is_tensor(x) else x for x in leaves)])
        if form not in self._by_form:
            self._by_form[form] = map_tensors(lambda x: x.detach().clone(), (args, kwargs))
        self.calls.append(self._by_form[form])
        return callee(*args, **kwargs) if is_assigned else None


class Body:
    """A magic's code, compiled so that running it fills `example`."""

    def __init__(self, shell: Any, code: str, first_line: int) -> None:
        __tracebackhide__ = True
        if flag := re.match(r"\s*(--[a-zA-Z][\w-]*)", code):
            raise OptionError(
                f"The cell's body begins with {flag[1]}. Put every flag on the magic's own line; "
                "long specs can be a variable, as in --shapes $profiles."
            )
        blank = len(re.match(r"(?:[ \t]*\n)*", code)[0].splitlines())  # type: ignore[index]
        source = "\n" * (first_line - 1 + blank) + shell.transform_cell(code)
        filename = _register(shell, source)
        tree = ast.parse(source, filename)
        statements = _final_calls(tree.body)
        if not statements:
            last = f"`{ast.unparse(tree.body[-1]).splitlines()[0]}`" if tree.body else "nothing"
            raise OptionError(f"The code to convert ends in {last}. {_HOW}")
        self._shell, self._example = shell, Example(_name_for(statements[-1].value.func))
        for statement in statements:
            call = statement.value
            facts = [
                ast.Constant(ast.unparse(call.func)),
                ast.Constant(not isinstance(statement, ast.Expr)),
            ]
            call.args, call.func = [*facts, call.func, *call.args], ast.Name(_HOOK, ast.Load())
        ast.fix_missing_locations(tree)
        self._program = compile(tree, filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True)

    def run(self, local_names: dict[str, Any] | None = None) -> Example:
        __tracebackhide__ = True
        if self._program.co_flags & inspect.CO_COROUTINE:
            raise OptionError(
                "`await` works only under a cell magic that is the first line of its cell. Await "
                "the value in an earlier statement."
            )
        with self._hooked() as names:
            exec(self._program, names, self._shell.user_ns if local_names is None else local_names)
        return self._example

    async def run_async(self) -> Example:
        __tracebackhide__ = True
        with self._hooked() as names:
            await eval(self._program, names, self._shell.user_ns)
        return self._example

    @contextlib.contextmanager
    def _hooked(self) -> Iterator[dict[str, Any]]:
        names = self._shell.user_global_ns
        names[_HOOK] = self._example.note
        try:
            yield names
        finally:
            del names[_HOOK]
        if not self._example.calls:
            raise OptionError(
                "The loop that ends the cell made no call. Check that its data is not empty."
            )


def _register(shell: Any, source: str) -> str:
    """A file name under which tracebacks and reports show this cell's number and lines."""
    describe = getattr(shell.compile, "format_code_name", lambda name: None)
    labels = (
        describe(frame.f_code.co_filename)
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    digits = re.search(r"\d+", next(filter(None, labels), ("", ""))[1])
    return shell.compile.cache(source, int(digits[0]) if digits else shell.execution_count)


def _final_calls(body: list[ast.stmt]) -> list[Any]:
    """The statements at the end that call one callee, also inside a `with` or a `for`."""
    if body and isinstance(body[-1], ast.With | ast.For | ast.AsyncWith | ast.AsyncFor):
        return _final_calls(body[-1].body)
    found: list[Any] = []
    for statement in reversed(body):
        call = statement.value if isinstance(statement, ast.Expr | ast.Assign) else None
        if not isinstance(call, ast.Call):
            break
        if found and ast.dump(call.func) != ast.dump(found[0].value.func):
            break
        found.insert(0, statement)
    return found


def _name_for(callee: ast.expr) -> str:
    def stem(node: ast.expr) -> str:
        if isinstance(node, ast.Name):
            return node.id
        if isinstance(node, ast.Attribute):
            return stem(node.value) if node.attr == "forward" else node.attr
        if isinstance(node, ast.Subscript):
            return f"{stem(node.value)}_{ast.unparse(node.slice)}"
        method = node.func if isinstance(node, ast.Call) else None
        is_same_module = isinstance(method, ast.Attribute) and method.attr in (
            "eval",
            "cuda",
            "cpu",
            "to",
            "half",
        )
        return stem(method.value) if is_same_module else "model"  # type: ignore[union-attr]

    return variable_name(stem(callee))


def variable_name(text: str) -> str:
    name = re.sub(r"\W+", "_", text).strip("_") + "_trt"
    return name if name.isidentifier() and name != "_trt" else "model_trt"
