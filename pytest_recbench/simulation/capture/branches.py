"""What a simulated step does with values that were not computed, once it reads them on the host.

They read as 0. That is harmless in a log, but a branch on one could skip the backward pass.
"""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any
from unittest import mock

import torch

from pytest_recbench._compat import dispatch
from pytest_recbench.errors import RecbenchError
from pytest_recbench.rank.instruments.places import Places
from pytest_recbench.simulation.capture import conditions
from pytest_recbench.simulation.capture.placeholders import is_placeholder

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_ARITHMETIC = (*_BINARY, *(f"r{name}" for name in _BINARY), "neg", "pos", "abs", "round")


class BranchGuard:
    """Stops the test where the user's code branches on such a value, and notes a library's branch.

    A number from `item` or `tolist` remembers that it is unknown, through arithmetic too.
    """

    def __init__(self, places: Places, note: Callable[[str], None]) -> None:
        self._places, self._note = places, note
        self._refusal: RecbenchError | None = None
        self._unknown_types = {kind: self._unknown_type(kind) for kind in (int, float)}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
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
        """For every read, also by `float` or `numpy`, whose results cannot be followed."""
        if is_placeholder(tensor):
            line = self._places.line(next(filter(None, self._places.here()), None))
            where = f", at {line}" if line else ""
            self._note(f"the step reads results on the host, and in a simulation they are 0{where}")

    def _reader(self, name: str) -> Callable[[torch.Tensor], Any]:
        plain = getattr(torch.Tensor, name)

        def read(tensor: torch.Tensor) -> Any:
            __tracebackhide__ = True
            value = plain(tensor)
            # No mode is active during the simulation's own reads.
            if not (dispatch.active_modes() and _is_unknown(tensor)):
                return value
            if not isinstance(value, bool) or conditions.picks_a_value(_caller()):
                return self._as_unknown(value)
            taken = self._branch(_caller(), value)
            # The result of `item` may yet be compared, so only a condition's own answer is known.
            return taken if name == "__bool__" else value

        return read

    def _as_unknown(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._as_unknown, value))
        unknown = self._unknown_types.get(type(value))
        return unknown(value) if unknown else value

    def _unknown_type(self, kind: type) -> type:
        def arithmetic(plain: Any) -> Any:
            return lambda *operands: self._as_unknown(plain(*operands))

        def comparison(plain: Any) -> Any:
            def compare(number: float, other: Any) -> Any:
                __tracebackhide__ = True
                value, frame = plain(number, other), _caller()
                if value is NotImplemented or not conditions.is_comparing(frame):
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
        """What a condition that reads as `value` is taken to be."""
        __tracebackhide__ = True
        file, number = frame.f_code.co_filename, frame.f_lineno
        if not self._unknown_types:
            return value
        if number in (answers := conditions.harmless(file)):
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
    """The frame that called the function which calls this."""
    return inspect.currentframe().f_back.f_back  # type: ignore[union-attr,return-value]
