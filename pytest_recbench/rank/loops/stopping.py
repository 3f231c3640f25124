"""Getting out of a loop that has run enough steps."""

import contextlib
import contextvars
import inspect
import os
import signal
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

from pytest_recbench.errors import with_contexts
from pytest_recbench.rank.instruments.places import frames_of_step, run_steps

_never_unwound: list[object] = []
"""A greenlet that is collected while it waits gets an exception, and would run on."""


class EnoughSteps(BaseException):
    """Unwinds a loop from within. Like SystemExit, it passes `except Exception`."""

    def __str__(self) -> str:
        return "recbench has enough steps, and is stopping the loop"


class Stopper:
    """Runs a loop, and ends it: `stop` is called at each end of a step that is not to be followed.

    It raises. If the loop swallows that, it raises again from just after the handler. If the loop
    swallows that too, it is left where it is, and never resumed.
    """

    def __init__(self) -> None:
        self._stops = 0

    def run(self, loop: Callable[[], object]) -> None:
        __tracebackhide__ = True
        # Other benchmarks need not have it, as in an environment that a run is paired with.
        import greenlet

        self._outside, self._loop = greenlet.getcurrent(), greenlet.greenlet(run_steps)
        self._loop.gr_context = contextvars.copy_context()
        _never_unwound.append(self._loop)
        self._loop.switch(loop, 1)

    def stop(self) -> NoReturn:
        __tracebackhide__ = True
        self._stops += 1
        if self._stops > 2:
            sys.settrace(None)
            self._outside.switch()
        if self._stops == 2:
            for frame in frames_of_step(inspect.currentframe()):
                if frame.f_code is not Stopper.stop.__code__:
                    frame.f_trace = _raise_once_handled
            sys.settrace(lambda *_: None)
        raise EnoughSteps


@contextlib.contextmanager
def stopping_on_sigterm() -> Iterator[None]:
    """Unless the loop has a handler of its own, let SIGTERM unwind it, and not kill the rank.

    Once it is being unwound the signal does nothing, so that its clean-up and threads can finish.
    """
    running = True

    def unwind(number: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        if running and sys.exc_info()[1] is None:
            raise SystemExit(128 + number)

    def restore_default() -> None:
        if signal.getsignal(signal.SIGTERM) is unwind:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, unwind)
        os.register_at_fork(after_in_child=restore_default)
    try:
        yield
    finally:
        running = False


def _raise_once_handled(frame: FrameType, event: str, _: object) -> Any:
    if event == "line" and sys.exc_info()[1] is None:
        raise EnoughSteps
    return _raise_once_handled


def follows_the_stop(error: BaseException | None) -> bool:
    """Whether this was raised while the loop was being unwound."""
    return any(isinstance(one, EnoughSteps) for one in with_contexts(error))
