"""Reads from the running code whether one outcome of the test that it is making only raises."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import linecache
import traceback
from collections.abc import Sequence
from types import CodeType, FrameType

from nbtrt.core.user_code import is_model_code, is_nbtrt
from nbtrt.sandbox.running import run_model

_PASSING_ON = ("TO_BOOL", "PRECALL", "CALL", "NOP", "NOT_TAKEN", "EXTENDED_ARG", "CACHE")
# After one of these, the path has done something else than raise.
_LEAVING = ("RETURN", "YIELD", "JUMP_BACKWARD", "FOR_ITER", "STORE_ATTR", "STORE_SUBSCR", "SETUP_")


def answer_that_goes_on(frame: FrameType | None) -> bool | None:
    """Return the outcome of the running test with which the code goes on, if the other raises.

    `frame` is one inside the torch function that the test calls. The answer is None if both
    outcomes go on, or if some `try` of the model's would catch the error.
    """
    frames = []
    for each, _ in traceback.walk_stack(frame):
        if each.f_code is run_model.__code__:
            break
        is_handing_on = each.f_code.co_name in ("__torch_function__", "handle_torch_function")
        frames += [] if is_handing_on or is_nbtrt(each.f_code.co_filename) else [each]
    answer = _answer_at(frames[0].f_code, frames[0].f_lasti) if frames else None
    return None if answer is None or any(map(_catches, frames)) else answer


@functools.lru_cache(maxsize=1024)
def _answer_at(code: CodeType, offset: int) -> bool | None:
    steps = list(dis.get_instructions(code))
    place = max(at for at, step in enumerate(steps) if step.offset <= offset)
    # A call, as of `item` or `bool`, must hand its result straight to the jump.
    calls = 0
    if steps[place].argrepr.startswith("bool("):  # from Python 3.13, a comparison takes the truth
        place += 1
    while steps[place].opname.startswith(_PASSING_ON):
        calls += steps[place].opname.startswith("CALL")
        place += 1
    stored, loaded = steps[place], steps[min(place + 1, len(steps) - 1)]
    if (stored.opname, loaded.opname, stored.argval) == ("STORE_FAST", "LOAD_FAST", loaded.argval):
        place += 2 + (steps[place + 2].opname == "TO_BOOL")  # or by way of a variable
    jump = steps[place]
    if calls > 1 or not jump.opname.startswith("POP_JUMP") or jump.opname.endswith("NONE"):
        return None
    jumps_if = jump.opname.endswith("TRUE")
    starts = {jumps_if: jump.argval, not jumps_if: steps[place + 1].offset}
    raises = {outcome: _only_raises(steps, start) for outcome, start in starts.items()}
    return None if raises[True] == raises[False] else raises[False]


def _only_raises(steps: Sequence[dis.Instruction], offset: int) -> bool:
    """Return whether every path from this offset ends in a `raise`."""
    for step in (step for step in steps if step.offset >= offset):
        if step.opname == "RAISE_VARARGS":
            return True
        is_jump = step.opcode in dis.hasjrel or step.opcode in dis.hasjabs
        if step.opname.startswith(_LEAVING) or (is_jump and step.argval <= step.offset):
            return False
        if is_jump and not _only_raises(steps, step.argval):
            return False
        if is_jump and "IF" not in step.opname:
            return True
    return False


def _catches(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    spans = _guarded_lines("".join(linecache.getlines(path))) if is_model_code(path) else []
    return any(frame.f_lineno in span for span in spans)


@functools.lru_cache(maxsize=64)
def _guarded_lines(source: str) -> list[range]:
    """Return the lines of each `try` that has a handler which does not raise again."""
    with contextlib.suppress(SyntaxError):
        return [
            range(node.lineno, node.handlers[0].lineno)
            for node in ast.walk(ast.parse(source))
            if isinstance(node, ast.Try)
            and any(not isinstance(each.body[-1], ast.Raise) for each in node.handlers)
        ]
    return []
