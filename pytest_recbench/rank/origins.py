"""Where the user's code sets torch's thread count and starts processes, and whether it profiles.

Each can make a step several times slower, and none shows in our profile of the step.
"""

import functools
import inspect
import multiprocessing.process
import subprocess
import traceback
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch

from pytest_recbench._compat.torch_runtime import profiler_is_running

_SCHEDULE_HORIZON = 1000
"""More steps than any of our own profiler's sessions lasts."""
_profilers: WeakSet[Any] = WeakSet()

Stack = list[tuple[str, int]]
"""Files and line numbers, innermost first."""

threads_set: Stack = []
"""At the latest call."""
children_started: dict[int, Stack] = {}
"""By process id."""


def watch() -> None:
    """From now on, and so before any of the user's code has run."""
    _after(torch, "set_num_threads", _note_threads)
    _after(subprocess.Popen, "__init__", _note_child)
    _after(multiprocessing.process.BaseProcess, "start", _note_child)
    _after(torch.profiler.profile, "start", lambda _, profiler: _profilers.add(profiler))
    _after(torch.profiler.profile, "stop", lambda _, profiler: _profilers.discard(profiler))


def has_own_profiler() -> bool:
    """Tell whether the user's profiler is running, or is scheduled to. torch allows only one."""
    return profiler_is_running() or any(
        one.schedule(one.step_num + ahead) != torch.profiler.ProfilerAction.NONE
        for one in _profilers
        for ahead in range(_SCHEDULE_HORIZON)
    )


def _note_threads(stack: Stack, _count: object) -> None:
    threads_set[:] = stack


def _note_child(stack: Stack, child: object) -> None:
    children_started[getattr(child, "pid", 0)] = stack


def _after(owner: object, name: str, note: Callable[[Stack, object], None]) -> None:
    """`note` gets the stack and the first argument of every call that succeeds."""
    plain = getattr(owner, name)

    @functools.wraps(plain)
    def watched(first: object, /, *args: object, **kwargs: object) -> None:
        __tracebackhide__ = True
        plain(first, *args, **kwargs)
        frames = traceback.walk_stack(inspect.currentframe())
        note([(frame.f_code.co_filename, number) for frame, number in frames], first)

    setattr(owner, name, watched)
