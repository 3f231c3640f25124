"""Starting ranks on this machine: `LocalHost`, and its handles on launcher processes."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from pytest_recbench.errors import RecbenchError
from pytest_recbench.launcher.checkouts import Checkouts
from pytest_recbench.launcher.process import EXIT_GRACE, describe_exit
from pytest_recbench.protocol.channel import Channel, ChannelError
from pytest_recbench.protocol.environment import launcher_environment
from pytest_recbench.protocol.launching import (
    Job,
    Kill,
    Pause,
    Poll,
    Preload,
    Runtime,
    Spawn,
    Spawned,
    Status,
)
from pytest_recbench.protocol.messages import Message
from pytest_recbench.protocol.paths import PACKAGE_FOLDER
from pytest_recbench.sandbox.rules import remove_tree

START_TIMEOUT = 300.0
"""Importing torch from a cold network file system can take minutes."""
REPLY_TIMEOUT = 30.0
KILL_TIMEOUT = 2 * EXIT_GRACE + 300.0
"""Seconds to end the ranks and their children, and remove or copy out what they have written."""
_Reply = TypeVar("_Reply", bound=Message)
# Loads this copy of the plugin into any interpreter, without the packages installed beside it.
# Full garbage collections would make importing torch 25% slower, so the collector is off, and the
# server runs it only on young objects while it preloads.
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
# The fork server imports it by name, so that neither the controller nor the agent has to.
_RANK_MAIN = "pytest_recbench.rank.main:main"
_LONGEST_TMPDIR = 73
"""DataLoader workers make sockets in TMPDIR, with names of 34 bytes. Linux allows 107 in all."""


class LauncherError(RecbenchError):
    """A launcher or a host has failed, as opposed to a rank."""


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
        own_end, server_end = socket.socketpair()
        search = json.dumps([list(path), replace_path])
        arguments = [str(PACKAGE_FOLDER / "__init__.py"), search, str(server_end.fileno())]
        with server_end:
            self._process = subprocess.Popen(
                [python, "-u", "-c", _BOOTSTRAP, *arguments, str(scratch), rank_main],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[server_end.fileno()],
                start_new_session=True,
            )
        self._channel = Channel(own_end, "the launcher")
        self._has_spawned = False

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def preload(self, modules: Sequence[str]) -> None:
        """Ask the server to import modules, without waiting. A failure shows at the first spawn."""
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
        # A server that has spawned no rank has nothing to clean up, and may still be importing.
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


class LocalHost:
    """The `Host` that this process is on, with a fork server for each Python and device."""

    name = "this host"
    address = "127.0.0.1"

    def __init__(self) -> None:
        self._launchers: dict[tuple[str | None, str], Launcher] = {}
        self._by_group: dict[int, Launcher] = {}
        self._checkouts: Checkouts | None = None
        self._scratch: Path | None = None

    def prepare(self, runtime: Runtime) -> None:
        self._launcher(runtime).preload(runtime.modules)

    def spawn(self, runtime: Runtime, spawn: Spawn) -> Channel:
        own_end, rank_end = socket.socketpair()
        with rank_end, contextlib.ExitStack() as on_failure:
            on_failure.callback(own_end.close)
            self.spawn_on(rank_end.fileno(), runtime, spawn)
            on_failure.pop_all()
        return Channel(own_end)

    def spawn_on(self, channel_fd: int, runtime: Runtime, spawn: Spawn) -> None:
        """Start a rank that talks to the controller over the existing socket `channel_fd`."""
        launcher = self._by_group.setdefault(spawn.group, self._launcher(runtime))
        launcher.spawn(
            spawn.model_copy(update={"job": self._with_local_paths(spawn.job)}), channel_fd
        )

    def poll(self, group: int, stacks: Sequence[int] = ()) -> Status:
        launcher = self._by_group.get(group)
        return launcher.poll(group, stacks) if launcher else Status(ranks={})

    def pause(self, group: int, paused: bool) -> Status:
        launcher = self._by_group.get(group)
        return launcher.pause(group, paused) if launcher else Status(ranks={})

    def kill(self, group: int, ranks: list[int] | None = None) -> Status:
        launcher = self._by_group.pop(group, None) if ranks is None else self._by_group.get(group)
        return launcher.kill(group, ranks) if launcher else Status(ranks={})

    def close(self) -> None:
        while self._launchers:
            self._launchers.popitem()[1].close()
        if self._scratch:
            remove_tree(self._scratch)
        self._scratch, self._by_group, self._checkouts = None, {}, None

    def _folder(self) -> Path:
        if self._scratch is None:
            self._scratch = Path(tempfile.mkdtemp(prefix="recbench-")).resolve()
            (self._scratch / "tmp").mkdir()
        return self._scratch

    def _launcher(self, runtime: Runtime) -> Launcher:
        key = (runtime.python, runtime.device)
        if key in self._launchers and not self._launchers[key].alive:
            self._launchers.pop(key).close()
        if key not in self._launchers:
            # A killed rank cannot remove its temporary files, so put them in the scratch folder.
            environment, temporary = dict(runtime.environment), self._folder() / "tmp"
            if len(bytes(temporary)) <= _LONGEST_TMPDIR:
                environment["TMPDIR"] = str(temporary)
            self._launchers[key] = Launcher(
                python=runtime.python or sys.executable,
                path=runtime.path,
                replace_path=runtime.replace_path,
                environment=launcher_environment(environment, runtime.device),
                scratch=self._folder(),
                rank_main=_RANK_MAIN,
            )
        return self._launchers[key]

    def _with_local_paths(self, job: Job) -> Job:
        """Return the job with the paths of its side's checkout and `writes` folder on this host."""
        if job.checks_out and not self._checkouts:
            # A host without the repository can still run the working tree.
            with contextlib.suppress(*([] if job.revision else [RecbenchError])):
                self._checkouts = Checkouts(self._folder(), Path(job.project))
        if job.reference:
            folder = Path(job.shared_folder or self._folder(), job.reference).resolve()
            job = job.model_copy(update={"reference": str(folder)})
        return self._checkouts.moved_into(job) if self._checkouts and job.revision else job
