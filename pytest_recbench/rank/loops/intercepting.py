"""Intercepting every call of a Python function, however its callers refer to it."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from functools import cache, partial
from types import CodeType, FunctionType
from typing import Any

_FORWARDER = """
def outer({cells}):
    def forward(*args, recbench_handler, **kwargs):
        __tracebackhide__ = True
        return recbench_handler(*args, **kwargs)
        [{cells}]
    return forward
"""
"""The line after `return` never runs. Naming the cells makes them the code's free variables."""


@contextlib.contextmanager
def intercepting(function: FunctionType, handler: Callable[..., Any]) -> Iterator[None]:
    """Route calls to `handler(original, *args, **kwargs)`, where `original` is the real function.

    The function's code is replaced. Patching a name would miss callers that hold their own
    reference, as after `from torch.distributed import init_process_group`, and methods that are
    already bound.
    """
    code, defaults = function.__code__, function.__kwdefaults__
    original = FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    original.__kwdefaults__ = defaults
    attributes = vars(function)
    earlier_signature = attributes.get("__signature__")
    # Trainers look at the signature of a step, to see which arguments it wants.
    attributes["__signature__"] = inspect.signature(function)
    function.__code__ = _forwarder(len(code.co_freevars))
    function.__kwdefaults__ = {"recbench_handler": partial(handler, original)}
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = code, defaults
        attributes["__signature__"] = earlier_signature


@cache
def _forwarder(free_variables: int) -> CodeType:
    """Compile the forwarding code, with as many free variables as the function's closure needs."""
    source = _FORWARDER.format(cells=", ".join(f"cell{n}" for n in range(free_variables)))
    made: dict[str, Any] = {}
    exec(compile(source, f"{__file__}:forwarder", "exec"), made)
    code: CodeType = made["outer"](*range(free_variables)).__code__
    return code
