"""Whether the user's code runs a profiler. torch allows only one at a time."""

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch

from pytest_recbench._compat.torch_runtime import profiler_is_running

_SCHEDULE_HORIZON = 1000
"""More steps than any of our own profiler's sessions lasts."""
_profilers: WeakSet[Any] = WeakSet()


def watch() -> None:
    """Note every profiler that is started from now on."""
    _after("start", _profilers.add)
    _after("stop", _profilers.discard)


def has_own_profiler() -> bool:
    """Tell whether the user's profiler is running, or is scheduled to."""
    return profiler_is_running() or any(
        one.schedule(one.step_num + ahead) != torch.profiler.ProfilerAction.NONE
        for one in _profilers
        for ahead in range(_SCHEDULE_HORIZON)
    )


def _after(method: str, note: Callable[[object], None]) -> None:
    plain = getattr(torch.profiler.profile, method)

    @functools.wraps(plain)
    def watched(profiler: object) -> None:
        __tracebackhide__ = True
        plain(profiler)
        note(profiler)

    setattr(torch.profiler.profile, method, watched)
