"""The launcher process: imports the heavy libraries once, forks ranks, and cleans up after them.

It lives in a session of its own, so that it is still there to clean up when pytest is killed.
"""

import contextlib
import gc
import importlib
import os
import pkgutil
import select
import shutil
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from pytest_recbench._compat.interpreter import disown_finalizers
from pytest_recbench.launcher.process import RankProcess, adopt_orphans, kill_tree
from pytest_recbench.protocol.channel import Channel, ChannelError
from pytest_recbench.protocol.launching import Kill, Pause, Poll, Preload, Spawn, Spawned, Status
from pytest_recbench.protocol.messages import Message
from pytest_recbench.protocol.paths import shared_folder

RankMain = Callable[[Spawn, Channel, Path], int]
_NEVER = 10**9

preload_errors: dict[str, str] = {}
"""Ranks read this: importing a half-loaded extension a second time can crash, or mislead."""


class Server:
    """Serves its handle's requests until the channel closes, then kills every rank it has."""

    def __init__(self, channel: Channel, scratch: Path, rank_main: RankMain) -> None:
        self._channel = channel
        self._scratch = scratch
        self._rank_main = rank_main
        self._groups: dict[int, dict[int, RankProcess]] = {}
        self._shared_folders: dict[int, Path] = {}

    def serve(self) -> None:
        try:
            with contextlib.suppress(ChannelError):
                while True:
                    self._serve_once()
        finally:
            for group in list(self._groups):
                self._kill(Kill(group=group))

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
                _preload(message.modules)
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

    def _folder(self, group: int) -> Path:
        return self._scratch / f"group{group}"

    def _spawn(self, spawn: Spawn) -> Spawned:
        fd = self._channel.received_fds.pop()
        os.set_inheritable(fd, False)
        folder = self._folder(spawn.group)
        folder.mkdir(parents=True, exist_ok=True)
        self._shared_folders[spawn.group] = shared_folder(spawn, folder)

        def main() -> int:
            os.environ.update(spawn.environment)
            if spawn.job.timed:
                # A full collection must scan all that was imported, as it does in a real job.
                gc.unfreeze()
            gc.enable()
            return self._rank_main(spawn, Channel(socket.socket(fileno=fd)), folder)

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
        doomed = [p for rank, p in group.items() if kill.ranks is None or rank in kill.ranks]
        for process in doomed:
            process.kill()
        # The next group needs the device memory, which is freed only when these are gone.
        self._wait(lambda: all(process.exit_code is not None for process in doomed), 20.0)
        status = Status(ranks={rank: process.status() for rank, process in group.items()})
        if kill.ranks is None:
            for process in self._groups.pop(kill.group, {}).values():
                process.close()
            self._wait(self._kill_adopted, 2.0)
            for folder in (self._folder(kill.group), self._shared_folders.pop(kill.group, None)):
                if folder:
                    shutil.rmtree(folder, ignore_errors=True)
        return status

    def _wait(self, done: Callable[[], bool], timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not done() and time.monotonic() < deadline:
            time.sleep(0.005)
            self._reap()

    def _reap(self) -> None:
        by_pid = {process.pid: process for process in self._ranks()}
        with contextlib.suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                if reaped[0] in by_pid:
                    by_pid[reaped[0]].exit_code = os.waitstatus_to_exitcode(reaped[1])

    def _kill_adopted(self) -> bool:
        """What a rank that crashed has left behind. Returns whether there was nothing."""
        adopted = {child.pid for child in psutil.Process().children()}
        adopted -= {rank.pid for rank in self._ranks()}
        for pid in adopted:
            kill_tree(pid)
        return not adopted


@contextlib.contextmanager
def _collecting_young_objects() -> Iterator[None]:
    """This costs next to nothing, and keeps the collector's list in the order of memory.

    After imports with no collection at all, the first full one scrambles that order, and every
    later one takes half as long again as it does in a real job.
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
    """A failure is kept for the first test that needs that library."""
    for name in modules:
        package = name.partition(".")[0]
        if package not in preload_errors:
            try:
                importlib.import_module(name)
            except Exception as error:
                preload_errors[package] = f"{type(error).__name__}: {error}"


def _preload(modules: list[str]) -> None:
    loaded = len(sys.modules)
    with _collecting_young_objects():
        import_libraries(modules)
    # Otherwise every rank would end by unregistering each of torch's operators.
    disown_finalizers()
    if len(sys.modules) > loaded:
        # The collector spaces its full runs by how many objects the last one found alive.
        gc.unfreeze()
        gc.collect()


def main(fd: str, scratch: str, rank_main: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    adopt_orphans()
    channel = Channel(socket.socket(fileno=int(fd)))
    try:
        Server(channel, Path(scratch), pkgutil.resolve_name(rank_main)).serve()
    finally:
        # While pytest lives the folder is its to remove: it may start another launcher there.
        if channel.hung_up():
            shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)  # Finalising torch takes a second and serves nothing.
