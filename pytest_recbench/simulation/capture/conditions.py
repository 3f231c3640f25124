"""Telling from a program's source whether a comparison can change the work of its step."""

import ast
import dis
import linecache
import re
from functools import cache
from types import FrameType


def is_comparing(frame: FrameType) -> bool:
    """Whether the frame itself compares, and not a function such as `max` or a dict's lookup."""
    return _operation(frame) in ("COMPARE_OP", "CONTAINS_OP")


def picks_a_value(frame: FrameType) -> bool:
    """Whether it is `min` or `max` that asks for the truth of a tensor."""
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    return "CALL" in _operation(frame) and bool(re.search(r"(?<![.\w])(min|max)\(", line))


def _operation(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


@cache
def harmless(file: str) -> dict[int, bool | None]:
    """The lines of conditions that only raise, or only keep the better of two values.

    Each comes with the answer that a healthy run gives, if that is known.
    """
    answers: dict[int, bool | None] = {}
    for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
        if isinstance(node, ast.Assert):
            answer = _answer(node.test, wanted=True)
        elif isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise):
            answer = _answer(node.test, wanted=False)
        elif isinstance(node, ast.If) and _keeps_an_operand(node):
            answer = None
        else:
            continue
        last = node.test.end_lineno or node.test.lineno
        answers |= dict.fromkeys(range(node.test.lineno, last + 1), answer)
    return answers


def _answer(condition: ast.expr, *, wanted: bool) -> bool | None:
    """What each comparison in it must give. None if they differ, as in `not a < b or c < d`."""
    if isinstance(condition, ast.UnaryOp) and isinstance(condition.op, ast.Not):
        return _answer(condition.operand, wanted=not wanted)
    if isinstance(condition, ast.BoolOp):
        # A part such as `math.isfinite(loss)` answers for itself.
        comparing = [part for part in condition.values if _has_comparison(part)]
        answers = {_answer(part, wanted=wanted) for part in comparing or condition.values}
        return answers.pop() if len(answers) == 1 else None
    return wanted


def _has_comparison(node: ast.expr) -> bool:
    return any(isinstance(inner, ast.Compare) for inner in ast.walk(node))


def _keeps_an_operand(branch: ast.If) -> bool:
    """As in `if loss < best: best = loss`."""
    if branch.orelse or not isinstance(branch.test, ast.Compare):
        return False
    operands = {ast.unparse(one) for one in (branch.test.left, *branch.test.comparators)}
    return all(
        isinstance(line, ast.Assign)
        and {ast.unparse(one) for one in (*line.targets, line.value)} <= operands
        for line in branch.body
    )
