"""The launcher process: imports the heavy libraries once, forks ranks, and cleans up after them.

It runs in a session of its own, so that it is still there to clean up when pytest is killed.
"""

import contextlib
import gc
import os
import pkgutil
import select
import shutil
import signal
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from pytest_recbench import redaction
from pytest_recbench.launcher.process import (
    EXIT_GRACE,
    RankProcess,
    adopt_orphans,
    hang_up_when_terminated,
    preload,
    signal_tree,
)
from pytest_recbench.protocol.channel import Channel, ChannelError
from pytest_recbench.protocol.launching import Kill, Pause, Poll, Preload, Spawn, Spawned, Status
from pytest_recbench.protocol.messages import Message
from pytest_recbench.protocol.paths import coverage_file, shared_folder
from pytest_recbench.sandbox.base import Sandbox, compile_libraries
from pytest_recbench.sandbox.rules import NewFolders, remove_tree
from pytest_recbench.sandbox.sandboxes import make_sandbox

RankMain = Callable[[Spawn, Channel, Path, Sandbox], int]


@dataclass(frozen=True)
class _Group:
    folder: Path
    shared: Path
    sandbox: Sandbox


class GroupFiles:
    """The temporary folders and the sandbox of each group on this host."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._groups: dict[int, _Group] = {}
        self._new_folders = NewFolders()
        self._references: set[str] = set()

    def open(self, spawn: Spawn) -> tuple[Path, Sandbox]:
        """Return the group's folder and sandbox, which are created for its first rank."""
        if spawn.group not in self._groups:
            job, folder = spawn.job, self._scratch / f"group{spawn.group}"
            folder.mkdir(parents=True, exist_ok=True)
            shared = shared_folder(spawn, folder)
            with contextlib.suppress(OSError):  # Each rank tries again, and reports it.
                shared.mkdir(mode=0o700, exist_ok=True)
            # A revision's other tests write to its checkout, and to the temporary folder.
            always_real = [folder if job.sandbox.script else self._scratch]
            always_real += [shared.resolve()] if shared.is_dir() else []
            view = self._scratch / f"view{spawn.group}"
            sandbox = make_sandbox(job, view, always_real, self._new_folders)
            self._groups[spawn.group] = _Group(folder, shared, sandbox)
            self._references |= {job.reference} if job.reference else set()
        group = self._groups[spawn.group]
        return group.folder, group.sandbox

    def close_others(self, number: int) -> None:
        """In a new rank, release the other groups' sandboxes, which the fork has inherited."""
        for other in self._groups.keys() - {number}:
            self._groups[other].sandbox.release()

    def release(self, number: int) -> None:
        """Close an ended group's sandbox, save its coverage data, and remove its folders."""
        if (group := self._groups.pop(number, None)) is None:
            return
        job = group.sandbox.job
        group.sandbox.close()
        if (data := coverage_file(job, group.folder)) and job.coverage_file and not job.redirect:
            for file in group.folder.glob(f"{data.name}.*"):
                shutil.move(file, Path(job.coverage_file).with_name(file.name))
        compile_libraries(group.folder)
        remove_tree(group.folder)
        remove_tree(group.shared)

    def close(self) -> None:
        self._new_folders.remove_empty()
        for name in filter(os.path.exists, self._references):
            remove_tree(Path(name))


class ForkServer:
    """Serves its handle's requests until the channel closes, then kills every rank it has."""

    def __init__(self, channel: Channel, scratch: Path, rank_main: RankMain) -> None:
        self._channel = channel
        self._files = GroupFiles(scratch)
        self._rank_main = rank_main
        self._groups: dict[int, dict[int, RankProcess]] = {}

    def serve(self) -> None:
        try:
            with contextlib.suppress(ChannelError):
                while True:
                    self._serve_once()
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            self._end_ranks(self._ranks())
            for group in list(self._groups):
                self._kill(Kill(group=group))
            self._files.close()

    def _serve_once(self) -> None:
        pipes = {p.fileno(): p for rank in self._ranks() for p in rank.pipes if p.open}
        poller = select.poll()
        for fd in (*pipes, self._channel.fileno()):
            poller.register(fd, select.POLLIN)
        ready = [fd for fd, _ in poller.poll()]
        for fd in pipes.keys() & ready:
            pipes[fd].pump()
        if self._channel.fileno() in ready:
            self._handle(self._channel.receive(timeout=60))

    def _handle(self, message: Message) -> None:
        match message:
            case Preload():
                preload(message.modules)
            case Spawn():
                self._channel.send(self._spawn(message))
            case Poll():
                self._channel.send(self._poll(message))
            case Pause():
                for process in self._groups.get(message.group, {}).values():
                    process.pause(message.paused)
                self._channel.send(self._poll(Poll(group=message.group)))
            case Kill():
                self._channel.send(self._kill(message))

    def _ranks(self) -> list[RankProcess]:
        return [rank for group in self._groups.values() for rank in group.values()]

    def _spawn(self, spawn: Spawn) -> Spawned:
        fd = self._channel.received_fds.pop()
        os.set_inheritable(fd, False)
        folder, sandbox = self._files.open(spawn)

        def main() -> int:
            os.environ.update(spawn.environment)
            if spawn.job.timed:
                # A full collection must scan all that was imported, as it does in a real job.
                gc.unfreeze()
            gc.enable()
            self._files.close_others(spawn.group)
            hang_up_when_terminated(connection := socket.socket(fileno=fd))
            return self._rank_main(spawn, Channel(connection), folder, sandbox)

        inherited = [pipe.fileno() for rank in self._ranks() for pipe in rank.pipes]
        # Frozen objects are never scanned, so their pages stay shared between the ranks.
        gc.freeze()
        process = RankProcess(
            main, folder / f"stack{spawn.rank}", [*inherited, self._channel.fileno()]
        )
        os.close(fd)
        self._groups.setdefault(spawn.group, {})[spawn.rank] = process
        return Spawned(pid=process.pid)

    def _poll(self, poll: Poll) -> Status:
        group = self._groups.get(poll.group, {})
        self._reap()
        if asked := [group[rank] for rank in poll.stacks if rank in group]:
            for process in asked:
                process.request_stack()
            self._wait(lambda: all(p.stack() or p.exit_code is not None for p in asked), 1.0)
            time.sleep(0.1)  # A stack is written in many small pieces.
        return Status(ranks={r: p.status(with_stack=r in poll.stacks) for r, p in group.items()})

    def _kill(self, kill: Kill) -> Status:
        group = self._groups.get(kill.group, {})
        self._end_ranks(
            [p for rank, p in group.items() if kill.ranks is None or rank in kill.ranks]
        )
        if kill.ranks is None:
            self._end_orphans()
        status = Status(ranks={rank: process.status() for rank, process in group.items()})
        if kill.ranks is None:
            for process in self._groups.pop(kill.group, {}).values():
                process.close()
            try:
                self._files.release(kill.group)
            except OSError as error:
                status.losses.append(f"a file that ranks wrote could not be kept: {error}")
        return status

    def _end_ranks(self, ranks: list[RankProcess]) -> None:
        """Send the ranks SIGTERM, then SIGKILL after a grace period, and wait for them to exit."""

        def all_ended() -> bool:
            return all(process.exit_code is not None for process in ranks)

        self._reap()
        for process in ranks:
            process.terminate()
        self._wait(all_ended, EXIT_GRACE)
        for process in ranks:
            process.kill()
        # The next group needs the device memory, which is freed only when these are gone.
        self._wait(all_ended, 20.0)

    def _end_orphans(self) -> None:
        """End the processes that ranks have left behind, which would slow later ranks."""
        if self._signal_orphans(signal.SIGTERM, signal.SIGCONT):
            self._wait(lambda: not self._signal_orphans(), EXIT_GRACE)
            self._wait(lambda: not self._signal_orphans(signal.SIGKILL), 2.0)

    def _wait(self, done: Callable[[], bool], timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not done() and time.monotonic() < deadline:
            time.sleep(0.005)
            self._reap()
            for pipe in (pipe for rank in self._ranks() for pipe in rank.pipes):
                pipe.pump()

    def _reap(self) -> None:
        by_pid = {process.pid: process for process in self._ranks()}
        with contextlib.suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                if reaped[0] in by_pid:
                    by_pid[reaped[0]].exit_code = os.waitstatus_to_exitcode(reaped[1])

    def _signal_orphans(self, *signals: signal.Signals) -> bool:
        """Signal every child that is not a rank, and return whether there were any."""
        adopted = {child.pid for child in psutil.Process().children()}
        adopted -= {rank.pid for rank in self._ranks()}
        for pid in adopted:
            for number in signals:
                signal_tree(pid, number)
        return bool(adopted)


def main(fd: str, scratch: str, rank_main: str) -> None:
    """Run the fork server on the socket `fd`. `rank_main` names the function that ranks run."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    adopt_orphans()
    redaction.learn_variables()
    channel = Channel(socket.socket(fileno=int(fd)))
    try:
        ForkServer(channel, Path(scratch), pkgutil.resolve_name(rank_main)).serve()
    finally:
        # While pytest lives, leave the folder to it: it may start another launcher there.
        if channel.hung_up():
            remove_tree(Path(scratch))
    os._exit(0)  # Finalising torch takes a second and is not needed.
