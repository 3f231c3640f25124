"""Private parts of Python's standard library."""

import atexit
import sys
import threading
import weakref
from types import FrameType


def run_exit_handlers() -> None:
    """Run what `atexit` has registered, for a process that is about to end with `os._exit`."""
    atexit._run_exitfuncs()


def join_threads() -> None:
    """Wait for the threads that are not daemons, and for executors, as Python does at exit."""
    threading._shutdown()  # type: ignore[attr-defined]


def disown_finalizers() -> None:
    """Keep the `weakref.finalize` calls that exist so far from running at exit."""
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False


def frame_of(thread: int) -> FrameType | None:
    """Return the innermost frame of any thread, given its id."""
    return sys._current_frames().get(thread)
