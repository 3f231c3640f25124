"""Switching between a user's loop and the `StepServer` that measures it, and stopping the loop.

Instruments expect to call a step, but a user's loop calls us. So the server runs in a greenlet, and
its "step" resumes the loop until its next boundary. A thread would not work: torch's dispatch mode
and profiler and Python's tracing are per thread, and scripts expect to be on the main one.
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
"""From 3.12, a trace function misses the frames that another greenlet held when it was set."""
_never_unwound: list[object] = []
"""Keeps abandoned loops alive. Collecting a paused greenlet raises in it, which would resume it."""


class Handover:
    """Runs the server in a greenlet. The loop calls `pause` at each boundary, and `close` last."""

    def __init__(self, serve: Callable[[Step], Measurement]) -> None:
        # Other benchmarks need not have it, as in an environment that a run is paired with.
        import greenlet

        self.steps = 0
        self.measurement: Measurement | None = None
        self.error: BaseException | None = None
        """The server's exception. The loop might catch it, so it is raised after the loop ends."""
        self._serve = serve
        self._current = greenlet.getcurrent
        self._loop = self._current()
        self._server = greenlet.greenlet(self._run_server)

    @property
    def done(self) -> bool:
        return bool(self._server.dead)

    def pause(self) -> bool:
        """Switch to the server. Return True when it wants a step, or False once it is done."""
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
        """Return the innermost frame of the paused loop, or None while it is running."""
        return self._loop.gr_frame

    def close(self) -> None:
        """Unwind the server if the loop ended mid-step, which removes the active instruments."""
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
    """Raised inside a loop to stop it. Like SystemExit, it is not caught by `except Exception`."""

    def __str__(self) -> str:
        return "recbench has enough steps, and is stopping the loop"


class Stopper:
    """Runs a loop in a greenlet, and stops it even if it catches exceptions.

    Call `stop` at each boundary once no more steps are wanted. The first call raises `EnoughSteps`.
    If the loop swallows that, the second also raises it from the first line after the handler. If
    the loop swallows that too, the third switches out of the greenlet, which is never resumed.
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
    """Turn SIGTERM into SystemExit within the block, unless a handler is already installed.

    The signal then unwinds the loop instead of killing the rank. It is ignored during the unwinding
    and after the block, so that the loop's clean-up and threads can finish.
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
    """Raise `EnoughSteps` at the first line outside an exception handler, as a trace function."""
    if event == "line" and sys.exc_info()[1] is None:
        raise EnoughSteps
    return _raise_once_handled


def follows_the_stop(error: BaseException | None) -> bool:
    """Return whether this error is `EnoughSteps`, or was raised while that was being handled."""
    return any(isinstance(one, EnoughSteps) for one in with_contexts(error))
