"""Private parts of torch's profiler, CUDA runtime, data loader and dynamo.

Importing dynamo is slow, so this module does not. It reads dynamo's records from `sys.modules`.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch._compile import _disable_dynamo

from pytest_recbench._compat.names import DYNAMO_MODULE

_UTILS = f"{DYNAMO_MODULE}.utils"


def profiler_is_running() -> bool:
    return torch._C._autograd._profiler_enabled()


def occupy_cuda_stream(clock_cycles: int) -> None:
    """Queue a kernel that spins for this long on the current stream, and return at once."""
    torch.cuda._sleep(clock_cycles)


def free_cublas_workspaces() -> None:
    """Free cuBLAS's workspaces. The next matrix product on each stream allocates a new one."""
    torch._C._cuda_clearCublasWorkspaces()


def cuda_waits() -> list[tuple[object, str, str]]:
    """Return the owner, the name and a label of each call that makes the host wait for a GPU.

    `torch.cuda.synchronize` is caught in `torch._C`, since users may have imported it by name.
    """
    return [
        (torch._C, "_cuda_synchronize", "synchronize"),
        (torch._C, "_accelerator_synchronizeDevice", "synchronize"),
        (torch.cuda.Stream, "synchronize", "wait for a stream"),
        (torch.cuda.Event, "synchronize", "wait for an event"),
    ]


DataLoaderIterator = torch.utils.data.dataloader._BaseDataLoaderIter
"""The base of what `iter(loader)` returns. Its `__next__` is where a step waits for a batch."""


def has_imported_dynamo() -> bool:
    """Return whether dynamo has been imported."""
    return DYNAMO_MODULE in sys.modules


def disabled(function: Callable[..., None]) -> Callable[..., None]:
    """Wrap `function` like `torch.compiler.disable`, but import dynamo only at its first call."""
    return _disable_dynamo(partial(function))


def never_compile(code: CodeType) -> None:
    """Make dynamo skip the frames of this code."""
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
    eval_frame.set_code_exec_strategy(code, strategy)


def graphs_compiled() -> int:
    utils: Any = sys.modules.get(_UTILS)
    return int(utils.counters.get("stats", {}).get("unique_graphs", 0)) if utils else 0


def seconds_compiling() -> float:
    """Return the time spent compiling forward and backward graphs. Dynamo must be imported."""
    spent = sys.modules[_UTILS].calculate_time_spent()
    return float(spent.get("entire_frame_compile", 0) + spent.get("entire_backward_compile", 0))


def recompilations() -> list[tuple[str, str, int]]:
    """Return each recompilation's reason, and its function's file and first line.

    Dynamo must be imported.
    """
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
