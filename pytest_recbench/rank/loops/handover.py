"""Passing control to and fro between a loop and the server that measures it.

Instruments call a step, whereas a loop calls us. So the server runs in a greenlet, and its "step"
lets the loop go on to its next boundary. A thread would not do: torch's dispatch mode and profiler
and Python's tracing belong to one thread, and scripts expect to be on the main one.

Getting out of a loop that has run enough steps.
"""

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
from pytest_recbench.rank.instruments.base import Step
from pytest_recbench.rank.instruments.call_sites import frames_of_step, run_steps
from pytest_recbench.rank.instruments.python import CallCounter, LineTracer
from pytest_recbench.records.measurement import Measurement

_TRACES_KNOWN_FRAMES_ONLY = sys.version_info >= (3, 12)
"""There a tracing function misses the code that was waiting in another greenlet when it was set."""
_never_unwound: list[object] = []
"""A greenlet that is collected while it waits gets an exception, and would run on."""


class Handover:
    """The loop calls `pause` at each boundary, and `close` when it has ended."""

    def __init__(self, serve: Callable[[Step], Measurement]) -> None:
        # Other benchmarks need not have it, as in an environment that a run is paired with.
        import greenlet

        self.steps = 0
        self.measurement: Measurement | None = None
        self.error: BaseException | None = None
        """The server's. The loop is unwound before it is raised, as the loop might catch it."""
        self._serve = serve
        self._current = greenlet.getcurrent
        self._loop = self._current()
        self._server = greenlet.greenlet(self._run_server)

    @property
    def done(self) -> bool:
        return bool(self._server.dead)

    def pause(self) -> bool:
        """Returns when the next step is wanted, or with False when none will be."""
        if self._server.dead:
            return False
        self._loop = self._server.parent = self._current()
        self._server.switch()
        if _TRACES_KNOWN_FRAMES_ONLY:
            if isinstance(counter := sys.getprofile(), CallCounter):
                sys.setprofile(counter)
            if isinstance(tracer := sys.gettrace(), LineTracer):
                sys.settrace(tracer)
        return not self._server.dead

    def waiting_frame(self) -> FrameType | None:
        return self._loop.gr_frame

    def close(self) -> None:
        """If the loop has ended within a step, this takes down the instruments around that."""
        if self._server:
            self._server.throw(_LoopEndedError)

    def _run_server(self) -> None:
        __tracebackhide__ = True
        try:
            self.measurement = self._serve(self._step)
        except _LoopEndedError:
            pass
        except BaseException as error:
            self.error = error

    def _step(self) -> None:
        self._loop.switch()
        self.steps += 1


class _LoopEndedError(BaseException):
    pass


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
