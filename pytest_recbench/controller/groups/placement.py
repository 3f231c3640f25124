"""The hosts of one group, addressed as one."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

from pytest_recbench.protocol.channel import Channel
from pytest_recbench.protocol.launching import Runtime, Spawn, Status


class Host(Protocol):
    """Starts and supervises ranks on one machine. Its failures are LauncherErrors."""

    name: str
    address: str
    """At which the other hosts reach it."""

    def prepare(self, runtime: Runtime) -> None: ...
    def spawn(self, runtime: Runtime, spawn: Spawn) -> Channel: ...
    def poll(self, group: int, stacks: Sequence[int] = ()) -> Status: ...
    def pause(self, group: int, paused: bool) -> Status: ...

    def kill(self, group: int, ranks: list[int] | None = None) -> Status: ...


@dataclass(frozen=True)
class Placement:
    """Which hosts a group's ranks are on, in equal parts, and in which runtime."""

    hosts: Sequence[Host]
    world_size: int
    runtime: Runtime
    remote: bool = False
    """Whether the hosts have their own copies of the project."""

    def host_of(self, rank: int) -> Host:
        return self.hosts[rank * len(self.hosts) // self.world_size]

    def ask_all(self, question: Callable[[Host], Status]) -> Status:
        if len(self.hosts) == 1:
            return question(self.hosts[0])
        # At once: a silent host takes its whole timeout, and must not keep the others waiting.
        with ThreadPoolExecutor(len(self.hosts)) as threads:
            answers = [threads.submit(question, host) for host in self.hosts]
        found = [answer.result() for answer in answers]
        return Status(
            ranks={rank: process for one in found for rank, process in one.ranks.items()},
            losses=[loss for one in found for loss in one.losses],
        )
