"""Detecting a profiler that the user's code runs, since torch allows only one at a time."""

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch

from pytest_recbench._compat.torch_runtime import profiler_is_running

_SCHEDULE_HORIZON = 1000
"""How many steps ahead to check a schedule. It exceeds recbench's longest profiling session."""
_profilers: WeakSet[Any] = WeakSet()


def watch() -> None:
    """Patch `torch.profiler.profile` to track the profilers that are running."""
    _call_after_method("start", _profilers.add)
    _call_after_method("stop", _profilers.discard)


def has_own_profiler() -> bool:
    """Tell whether the user's profiler is running, or is scheduled to."""
    return profiler_is_running() or any(
        one.schedule(one.step_num + ahead) != torch.profiler.ProfilerAction.NONE
        for one in _profilers
        for ahead in range(_SCHEDULE_HORIZON)
    )


def _call_after_method(method: str, note: Callable[[object], None]) -> None:
    original = getattr(torch.profiler.profile, method)

    @functools.wraps(original)
    def watched(profiler: object) -> None:
        __tracebackhide__ = True
        original(profiler)
        note(profiler)

    setattr(torch.profiler.profile, method, watched)
