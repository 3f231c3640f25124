"""Detecting where a simulated step branches on a value that the simulation did not compute.

Such values read as 0. That is harmless in a log, but a branch on one could skip the backward pass.
The source of each condition is inspected, to let through those that cannot change the step's work.
"""

import ast
import contextlib
import dis
import inspect
import linecache
import math
import re
from collections.abc import Callable, Iterator
from functools import cache
from types import FrameType
from typing import Any
from unittest import mock

import torch

from pytest_recbench._compat import dispatch
from pytest_recbench.errors import RecbenchError
from pytest_recbench.rank.instruments.call_sites import Places
from pytest_recbench.simulation.capture.placeholders import is_placeholder

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_ARITHMETIC = (*_BINARY, *(f"r{name}" for name in _BINARY), "neg", "pos", "abs", "round")


def is_comparing(frame: FrameType) -> bool:
    """Return whether the frame's own code compares, rather than `max` or a dict lookup."""
    return _operation(frame) in ("COMPARE_OP", "CONTAINS_OP")


def picks_a_value(frame: FrameType) -> bool:
    """Return whether the frame is in a call of `min` or `max`, which only selects a value."""
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    return "CALL" in _operation(frame) and bool(re.search(r"(?<![.\w])(min|max)\(", line))


def _operation(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


@cache
def harmless(file: str) -> dict[int, bool | None]:
    """Find the conditions in `file` that only raise, or only keep the better of two values.

    Map each of their lines to the answer that a healthy run gives, or to None if that is unknown.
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
    """Return what every comparison in `condition` must give for the whole to be `wanted`.

    Return None if they would have to differ, as in `not a < b or c < d`.
    """
    if isinstance(condition, ast.UnaryOp) and isinstance(condition.op, ast.Not):
        return _answer(condition.operand, wanted=not wanted)
    if isinstance(condition, ast.BoolOp):
        # Skip parts such as `math.isfinite(loss)`, which give the healthy answer unaided.
        comparing = [part for part in condition.values if _has_comparison(part)]
        answers = {_answer(part, wanted=wanted) for part in comparing or condition.values}
        return answers.pop() if len(answers) == 1 else None
    return wanted


def _has_comparison(node: ast.expr) -> bool:
    return any(isinstance(inner, ast.Compare) for inner in ast.walk(node))


def _keeps_an_operand(branch: ast.If) -> bool:
    """Return whether the `if` only assigns between its operands: `if loss < best: best = loss`."""
    if branch.orelse or not isinstance(branch.test, ast.Compare):
        return False
    operands = {ast.unparse(one) for one in (branch.test.left, *branch.test.comparators)}
    return all(
        isinstance(line, ast.Assign)
        and {ast.unparse(one) for one in (*line.targets, line.value)} <= operands
        for line in branch.body
    )


class BranchGuard:
    """Fails the test if the user's code branches on an uncomputed value.

    A library's branch only adds a note. To follow such values, `item` and `tolist` return
    subclasses of int and float, which survive arithmetic and report when they are compared.
    """

    def __init__(self, places: Places, note: Callable[[str], None]) -> None:
        self._places, self._note = places, note
        self._refusal: RecbenchError | None = None
        self._unknown_types = {kind: self._unknown_type(kind) for kind in (int, float)}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Patch the tensor methods that read values. On exit, raise for any refused branch."""
        __tracebackhide__ = True
        with contextlib.ExitStack() as patches:
            for name in ("item", "tolist", "__bool__"):
                patches.enter_context(mock.patch.object(torch.Tensor, name, self._reader(name)))
            try:
                yield
            finally:
                self._unknown_types.clear()  # What the test does after its steps is not predicted.
                if self._refusal:
                    raise self._refusal  # The program may have caught it, and gone on.

    def saw_read(self, tensor: torch.Tensor) -> None:
        """Add a note if the tensor that was read on the host is a placeholder.

        This sees every read, including those by `float` and `numpy`, whose results cannot be
        followed.
        """
        if is_placeholder(tensor):
            line = self._places.line(next(filter(None, self._places.here()), None))
            where = f", at {line}" if line else ""
            self._note(f"the step reads results on the host, and in a simulation they are 0{where}")

    def _reader(self, name: str) -> Callable[[torch.Tensor], Any]:
        """Wrap a method of `Tensor`, so that the uncomputed values it returns are followed."""
        plain = getattr(torch.Tensor, name)

        def read(tensor: torch.Tensor) -> Any:
            __tracebackhide__ = True
            value = plain(tensor)
            # Skip the simulation's own reads, during which no dispatch mode is active.
            if not (dispatch.active_modes() and _is_unknown(tensor)):
                return value
            if not isinstance(value, bool) or picks_a_value(_caller()):
                return self._as_unknown(value)
            taken = self._branch(_caller(), value)
            # Replace only the result of `__bool__`: that of `item` may yet be compared.
            return taken if name == "__bool__" else value

        return read

    def _as_unknown(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._as_unknown, value))
        unknown = self._unknown_types.get(type(value))
        return unknown(value) if unknown else value

    def _unknown_type(self, kind: type) -> type:
        """Make the subclass of int or float that marks a number as uncomputed."""

        def arithmetic(plain: Any) -> Any:
            return lambda *operands: self._as_unknown(plain(*operands))

        def comparison(plain: Any) -> Any:
            def compare(number: float, other: Any) -> Any:
                __tracebackhide__ = True
                value, frame = plain(number, other), _caller()
                if value is NotImplemented or not is_comparing(frame):
                    return value
                # Any finite number answers `x != x` and `x < inf` as 0 does.
                if other is number or not math.isfinite(other):
                    return value
                return self._branch(frame, value)

            return compare

        def truth(number: float) -> Any:
            __tracebackhide__ = True
            return self._branch(_caller(), bool(number.real))

        methods = {f"__{name}__": arithmetic(getattr(kind, f"__{name}__")) for name in _ARITHMETIC}
        methods |= {f"__{n}__": comparison(getattr(kind, f"__{n}__")) for n in _COMPARISONS}
        methods |= {"__bool__": truth, "__hash__": kind.__hash__}
        methods["__reduce__"] = lambda number: (kind, (number.real,))
        return type(kind.__name__, (kind,), methods)

    def _branch(self, frame: FrameType, value: Any) -> Any:
        """Return the answer for a condition on an uncomputed value, which evaluated to `value`.

        Raise if the branch is in the user's code and could change the step's work.
        """
        __tracebackhide__ = True
        file, number = frame.f_code.co_filename, frame.f_lineno
        if not self._unknown_types:
            return value
        if number in (answers := harmless(file)):
            return value if answers[number] is None else answers[number]
        line = self._places.line((file, number))
        if not self._places.is_users(file):
            self._note(f"a library branches on a result, which a simulation takes as 0, at {line}")
            return value
        self._refusal = RecbenchError(
            f"cannot simulate the branch at {line}\nIt depends on a value that a simulation does "
            "not compute. Check for NaN or infinity instead, make it an `assert` or an `if` that "
            "raises, or use torch.where. If the branch cannot change the step's work, compare "
            "`float(value)`."
        )
        raise self._refusal


def _is_unknown(tensor: Any) -> bool:
    if not hasattr(tensor, "__tensor_flatten__"):
        return isinstance(tensor, torch.Tensor) and is_placeholder(tensor)
    # A subclass such as DTensor keeps its values in other tensors.
    return any(_is_unknown(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])


def _caller() -> FrameType:
    """Return the frame that called the caller of this function."""
    return inspect.currentframe().f_back.f_back  # type: ignore[union-attr,return-value]
