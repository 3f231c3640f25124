"""Dynamo's records of what torch.compile has done, read without importing it (which is slow)."""

import sys
from collections.abc import Callable
from functools import partial
from types import CodeType
from typing import Any

from torch._C._dynamo import eval_frame
from torch._compile import _disable_dynamo

from pytest_recbench._compat.names import DYNAMO_MODULE

_UTILS = f"{DYNAMO_MODULE}.utils"


def is_imported() -> bool:
    return DYNAMO_MODULE in sys.modules


def disabled(function: Callable[..., None]) -> Callable[..., None]:
    """As `torch.compiler.disable`, which imports dynamo at once. This does at the first call."""
    return _disable_dynamo(partial(function))


def never_compile(code: CodeType) -> None:
    """Have dynamo pass over the frames of this code."""
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
    eval_frame.set_code_exec_strategy(code, strategy)


def graphs_compiled() -> int:
    utils: Any = sys.modules.get(_UTILS)
    return int(utils.counters.get("stats", {}).get("unique_graphs", 0)) if utils else 0


def seconds_compiling() -> float:
    """The time spent on forward and backward graphs. Dynamo must have been imported."""
    spent = sys.modules[_UTILS].calculate_time_spent()
    return float(spent.get("entire_frame_compile", 0) + spent.get("entire_backward_compile", 0))


def recompilations() -> list[tuple[str, str, int]]:
    """The reason for each, and the file and first line of the function. Needs dynamo imported."""
    # An id such as `3/0` stands for the first compilation of frame 3.
    again = {
        str(record.compile_id): (
            record.recompile_reason or "",
            record.co_filename,
            record.co_firstlineno,
        )
        for record in sys.modules[_UTILS].get_compilation_metrics()
        if record.co_filename
    }
    return [found for id_, found in again.items() if "/" in id_ and not id_.endswith("/0")]
