"""This machine: its launchers and temporary files, made when first needed."""

import contextlib
import socket
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pytest_recbench.errors import RecbenchError
from pytest_recbench.launcher.checkouts import Checkouts
from pytest_recbench.launcher.handle import Launcher
from pytest_recbench.protocol.channel import Channel
from pytest_recbench.protocol.environment import launcher_environment
from pytest_recbench.protocol.launching import Job, Runtime, Spawn, Status
from pytest_recbench.sandbox.rules import remove_tree

# The fork server imports it by name, so that neither the controller nor the agent has to.
_RANK_MAIN = "pytest_recbench.rank.main:main"
_LONGEST_TMPDIR = 73
"""Loader workers make sockets there, with names of 34 bytes. Linux allows 107 in all."""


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
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.callback(ours.close)
            self.spawn_on(theirs.fileno(), runtime, spawn)
            on_failure.pop_all()
        return Channel(ours)

    def spawn_on(self, channel_fd: int, runtime: Runtime, spawn: Spawn) -> None:
        launcher = self._by_group.setdefault(spawn.group, self._launcher(runtime))
        launcher.spawn(spawn.model_copy(update={"job": self._placed(spawn.job)}), channel_fd)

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
            # A killed rank cannot remove its temporary files, so they go where we will.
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

    def _placed(self, job: Job) -> Job:
        """Return the job with the folders that its side has on this host."""
        if job.checks_out and not self._checkouts:
            # A host without the repository can still run the working tree.
            with contextlib.suppress(*([] if job.revision else [RecbenchError])):
                self._checkouts = Checkouts(self._folder(), Path(job.project))
        if job.reference:
            own = Path(job.shared_folder or self._folder(), job.reference).resolve()
            job = job.model_copy(update={"reference": str(own)})
        return self._checkouts.moved_into(job) if self._checkouts and job.revision else job
