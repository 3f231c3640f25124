"""Forking and signalling rank processes, and preloading the libraries that they inherit."""

import codecs
import contextlib
import ctypes
import faulthandler
import gc
import importlib
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

import psutil

from pytest_recbench._compat.interpreter import disown_finalizers, run_exit_handlers
from pytest_recbench.protocol.launching import ProcessStatus
from pytest_recbench.protocol.output import BoundedText
from pytest_recbench.redaction import redact

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# Training scripts often take SIGUSR1 and SIGUSR2 for checkpointing.
STACK_SIGNAL = signal.SIGRTMIN + 5
"""Makes a rank dump its stack."""
_HANG_UP_SIGNAL = signal.SIGRTMIN + 6
EXIT_GRACE = 10.0
"""The seconds that a thread gets to finish, and a process between SIGTERM and SIGKILL."""
_NEVER = 10**9
preload_errors: dict[str, str] = {}
"""Import errors by package. Ranks check it: importing a half-loaded extension again can crash, or
give a misleading error."""


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def adopt_orphans() -> None:
    """Make this process a subreaper: the new parent of its orphaned descendants."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent(parent: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def signal_tree(pid: int, number: signal.Signals) -> None:
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)


def hang_up_when_terminated(channel: socket.socket) -> None:
    """Make `RankProcess.terminate` shut down this rank's channel.

    That ends the rank's wait for a command, even if its code handles or ignores SIGTERM.
    """

    def hang_up(*_: object) -> None:
        with contextlib.suppress(OSError):
            channel.shutdown(socket.SHUT_RDWR)

    signal.signal(_HANG_UP_SIGNAL, hang_up)


def has_children() -> bool:
    """Return whether this process has children. Listing them would read all of /proc."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


class OutputPipe:
    """A pipe that captures a rank's stdout or stderr, up to a bounded size."""

    def __init__(self) -> None:
        self.read_fd, self.write_fd = os.pipe()
        os.set_blocking(self.read_fd, False)
        self.open = True
        self.text = BoundedText()
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def fileno(self) -> int:
        return self.read_fd

    def pump(self) -> None:
        """Read the pipe once: enough to empty it, while a flood cannot hold up the launcher."""
        with contextlib.suppress(BlockingIOError):
            data = os.read(self.read_fd, 2**20)
            self.open = bool(data)
            self.text.add(self._decoder.decode(data))


class RankProcess:
    """A rank's process, forked on construction. The fork server reads its output and reaps it."""

    def __init__(self, main: Callable[[], int], stack_file: Path, inherited: list[int]) -> None:
        """Fork, and run `main` in the child without the launcher's `inherited` descriptors."""
        self.pipes = (OutputPipe(), OutputPipe())
        self.exit_code: int | None = None
        self._stack_file = stack_file
        launcher = os.getpid()
        self.pid = os.fork()
        if self.pid == 0:
            self._run_child(main, launcher, inherited)
        for pipe in self.pipes:
            os.close(pipe.write_fd)

    def _run_child(self, main: Callable[[], int], launcher: int, inherited: list[int]) -> NoReturn:
        code = 1
        try:
            os.setsid()
            die_with_parent(launcher)
            # A daemon that a test starts then stays in this rank's tree, to be paused and counted.
            adopt_orphans()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            for target, pipe in enumerate(self.pipes, start=1):
                os.dup2(pipe.write_fd, target)
                inherited += [pipe.read_fd, pipe.write_fd]
            for fd in inherited:
                os.close(fd)
            faulthandler.enable()
            faulthandler.register(STACK_SIGNAL, os.open(self._stack_file, os.O_WRONLY | os.O_CREAT))
            code = main()
            run_exit_handlers()
        except BaseException:
            traceback.print_exc()
        finally:
            # A normal exit would unwind into the launcher's loop, and wait for stray threads.
            with contextlib.suppress(Exception):
                sys.stdout.flush()
                sys.stderr.flush()
            os._exit(code)

    def request_stack(self) -> None:
        if self.exit_code is None:
            os.kill(self.pid, STACK_SIGNAL)

    def stack(self) -> str:
        return self._stack_file.read_text(errors="replace") if self._stack_file.exists() else ""

    def terminate(self) -> None:
        """Send SIGTERM to the rank but not its children, which its clean-up may still need."""
        if self.exit_code is None:
            os.kill(self.pid, signal.SIGTERM)
            os.kill(self.pid, _HANG_UP_SIGNAL)
            self.pause(False)

    def kill(self) -> None:
        if self.exit_code is None:
            signal_tree(self.pid, signal.SIGKILL)

    def pause(self, paused: bool) -> None:
        if self.exit_code is None:
            signal_tree(self.pid, signal.SIGSTOP if paused else signal.SIGCONT)

    def status(self, *, with_stack: bool = False) -> ProcessStatus:
        """Return the exit code, and the redacted output since the last call."""
        for pipe in self.pipes:
            pipe.pump()
        stdout, stderr = (redact(pipe.text.take()) for pipe in self.pipes)
        stack = self.stack() if with_stack else ""
        return ProcessStatus(exit_code=self.exit_code, stdout=stdout, stderr=stderr, stack=stack)

    def close(self) -> None:
        for pipe in self.pipes:
            os.close(pipe.read_fd)


def describe_exit(code: int | None) -> str:
    """Describe how a process ended, as in "exited with status 1". None means no known code."""
    if code is None:
        return "closed its channel to pytest"
    if code >= 0:
        return f"exited with status {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    hint = " (often the kernel, when memory runs out)" if code == -signal.SIGKILL else ""
    return f"was killed by {name}{hint}"


@contextlib.contextmanager
def _collecting_young_objects() -> Iterator[None]:
    """Run the garbage collector on the youngest generation only.

    This costs almost nothing, and keeps the collector's object list in memory order. After imports
    with no collection at all, the first full collection scrambles that order, and every later one
    takes 50% longer than in a real job.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0], _NEVER)
    gc.enable()
    try:
        yield
    finally:
        gc.disable()
        gc.set_threshold(*thresholds)


def import_libraries(modules: list[str]) -> None:
    """Import the modules. Store failures in `preload_errors`, for the tests that need them."""
    for name in modules:
        package = name.partition(".")[0]
        if package not in preload_errors:
            try:
                importlib.import_module(name)
            except Exception as error:
                preload_errors[package] = f"{type(error).__name__}: {error}"


def preload(modules: list[str]) -> None:
    """Import the modules in the launcher, so that the ranks it forks already have them."""
    loaded = len(sys.modules)
    with _collecting_young_objects():
        import_libraries(modules)
    # Otherwise every rank would end by unregistering each of torch's operators.
    disown_finalizers()
    if len(sys.modules) > loaded:
        # The interval between full collections depends on how many objects survived the last.
        gc.unfreeze()
        gc.collect()
