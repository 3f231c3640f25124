"""A handle on a launcher process."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from pytest_recbench.errors import RecbenchError
from pytest_recbench.launcher.process import EXIT_GRACE, describe_exit
from pytest_recbench.protocol.channel import Channel, ChannelError
from pytest_recbench.protocol.launching import Kill, Pause, Poll, Preload, Spawn, Spawned, Status
from pytest_recbench.protocol.messages import Message
from pytest_recbench.protocol.paths import PACKAGE_FOLDER

START_TIMEOUT = 300.0
"""Importing torch from a cold network file system can take minutes."""
REPLY_TIMEOUT = 30.0
KILL_TIMEOUT = 2 * EXIT_GRACE + 300.0
"""For the ranks, for their children, and for removing or copying out what they have written."""
_Reply = TypeVar("_Reply", bound=Message)

# Loads this very copy of the plugin into any interpreter, without the packages installed beside
# it. Full collections would add a quarter to the time that importing torch takes, so the
# collector is off, and the server lets it visit only young objects while it preloads.
_BOOTSTRAP = """
import gc, importlib.util, json, sys
gc.disable()
home, search, *arguments = sys.argv[1:]
path, replace = json.loads(search)
sys.path[:] = path + [entry for entry in sys.path if entry and not replace]
spec = importlib.util.spec_from_file_location("pytest_recbench", home)
sys.modules["pytest_recbench"] = package = importlib.util.module_from_spec(spec)
spec.loader.exec_module(package)
from pytest_recbench.launcher.server import main
main(*arguments)
"""


class LauncherError(RecbenchError):
    pass


class Launcher:
    """Starts the fork server, and asks it to spawn, poll and kill ranks until it is closed."""

    def __init__(
        self,
        *,
        python: str,
        path: Sequence[str],
        replace_path: bool,
        environment: Mapping[str, str],
        scratch: Path,
        rank_main: str,
    ) -> None:
        """`path` goes before the interpreter's own `sys.path`, or replaces it."""
        self._python = python
        self._pids: dict[int, list[int]] = {}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        ours, theirs = socket.socketpair()
        search = json.dumps([list(path), replace_path])
        arguments = [str(PACKAGE_FOLDER / "__init__.py"), search, str(theirs.fileno())]
        with theirs:
            self._process = subprocess.Popen(
                [python, "-u", "-c", _BOOTSTRAP, *arguments, str(scratch), rank_main],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._channel = Channel(ours, "the launcher")
        self._has_spawned = False

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def preload(self, modules: Sequence[str]) -> None:
        """Returns at once. A failure shows when the first rank is asked for."""
        with contextlib.suppress(ChannelError):
            self._channel.send(Preload(modules=list(modules)))

    def spawn(self, spawn: Spawn, channel_fd: int) -> None:
        reply = self._ask(spawn, Spawned, START_TIMEOUT, [channel_fd])
        self._has_spawned = True
        self._pids.setdefault(spawn.group, []).append(reply.pid)

    def poll(self, group: int, stacks: Sequence[int] = ()) -> Status:
        return self._ask(Poll(group=group, stacks=list(stacks)), Status, REPLY_TIMEOUT)

    def pause(self, group: int, paused: bool) -> Status:
        return self._ask(Pause(group=group, paused=paused), Status, REPLY_TIMEOUT)

    def kill(self, group: int, ranks: list[int] | None = None) -> Status:
        status = self._ask(Kill(group=group, ranks=ranks), Status, KILL_TIMEOUT)
        if ranks is None:
            self._pids.pop(group, None)
        return status

    def close(self) -> None:
        self._channel.close()
        # One that is still importing has nothing to clean up, and is not worth waiting for.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(KILL_TIMEOUT if self._has_spawned else 0)
        self._destroy()
        self._log.close()

    def _ask(
        self, request: Message, expected: type[_Reply], timeout: float, fds: Sequence[int] = ()
    ) -> _Reply:
        try:
            self._channel.send(request, fds)
            reply = self._channel.receive(timeout)
        except ChannelError as error:
            raise LauncherError(self._describe_failure(error)) from None
        except BaseException:
            # Interrupted: the late reply would be taken for the answer to the next request.
            self._destroy()
            raise
        assert isinstance(reply, expected)
        return reply

    def _describe_failure(self, error: ChannelError) -> str:
        try:
            fate = describe_exit(self._process.wait(1))
        except subprocess.TimeoutExpired:
            fate = f"does not answer ({error})"
        self._destroy()
        self._log.seek(0)
        output = self._log.read().decode(errors="replace")[-4000:].strip()
        return (
            f"the process that starts ranks {fate}. Check that {self._python} has the plugin's "
            f"dependencies, and run `recbench doctor` there.\n{output}"
        ).strip()

    def _destroy(self) -> None:
        if self.alive and self._pids:
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(2 * EXIT_GRACE + 5)
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(REPLY_TIMEOUT)
        for pids in self._pids.values():
            for pid in pids:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(pid, signal.SIGKILL)
        self._pids.clear()
