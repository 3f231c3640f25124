"""The devices and hosts that a run uses, and how a group's ranks are placed on them.

To add a way of getting hosts, subclass `HostPool` and return it from the hook
`pytest_recbench_make_hosts`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

from pytest_recbench.errors import RecbenchError
from pytest_recbench.launcher.local import LocalHost
from pytest_recbench.protocol.channel import Channel
from pytest_recbench.protocol.launching import Runtime, Spawn, Status
from pytest_recbench.records.platform import CPU, CUDA, DEVICE_TYPES, DeviceKind, DeviceType
from pytest_recbench.units import plural

DEFAULT_CPU_RANKS = 2


@dataclass(frozen=True)
class Devices:
    """The devices that a run has been given, and how they divide into hosts."""

    kind: DeviceKind
    count: int
    """The default world size."""
    limited: bool = True
    """False for CPU ranks whose number was not given: a test may have as many as it asks for."""
    instead_of_gpus: bool = False
    """Whether CPU ranks stand in for GPUs that were asked for and are missing."""
    hosts: int = 1

    @property
    def type(self) -> DeviceType:
        return DEVICE_TYPES[self.kind]

    @property
    def runs_on(self) -> DeviceKind:
        """The kind of device that the ranks really use. It differs from `kind` in a simulation."""
        return self.kind

    @property
    def simulated(self) -> str | None:
        """The name of the simulated hardware, or None in a real run."""
        return None

    @property
    def description(self) -> str:
        return f"{plural(self.count, self.type.noun)} ({self.type.backend})"

    def remarks(self) -> list[str]:
        """Return the caveats that apply to every result from these devices."""
        return []

    def __str__(self) -> str:
        text = self.description
        if self.hosts > 1:
            text += f" on {self.hosts} hosts"
        if self.instead_of_gpus:
            text += f" in place of {plural(self.count, 'GPU')}: this machine has no GPU"
        return text

    def shortage(self, device: DeviceKind, world_size: int) -> str | None:
        """Return why this run cannot provide `world_size` ranks, or None if it can."""
        if self.hosts_for(device, world_size):
            return None
        evenly = ", split evenly between hosts" if world_size <= self.count else ""
        return f"needs {world_size} ranks{evenly}, and this run has {self}"

    def hosts_for(self, device: DeviceKind, world_size: int) -> int | None:
        """Return the fewest hosts that hold the ranks in equal parts, or None if none do.

        TorchRec's topology assumes equal parts.
        """
        per_host = self.count // self.hosts
        for hosts in range(1, self.hosts + 1):
            if world_size % hosts == 0 and world_size // hosts <= per_host:
                return hosts
        return None if self.limited and device == self.kind else 1


def choose_devices(
    *, gpus: int | None, cpus: int | None, visible_gpus: Callable[[], int], forbidden_by: str | None
) -> Devices:
    """Choose the run's devices from the requested counts and the visible GPUs.

    If GPUs are requested and none is visible, CPU ranks stand in, unless `forbidden_by` names an
    option that forbids it.
    """
    if cpus is not None:
        return Devices(CPU.name, cpus)
    visible = visible_gpus()
    if gpus is None:
        return (
            Devices(CUDA.name, visible) if visible else Devices(CPU.name, DEFAULT_CPU_RANKS, False)
        )
    if visible >= gpus:
        return Devices(CUDA.name, gpus)
    if visible:
        raise RecbenchError(
            f"{plural(gpus, 'GPU')} asked for, and only {visible} visible. "
            f"Pass --gpus {visible}, or check CUDA_VISIBLE_DEVICES."
        )
    if forbidden_by:
        raise RecbenchError(
            f"{plural(gpus, 'GPU')} asked for, and none is visible. CPU ranks do not stand in "
            f"under {forbidden_by}; to use them, pass --recbench-cpus {gpus}."
        )
    return Devices(CPU.name, gpus, instead_of_gpus=True)


class Host(Protocol):
    """Starts and supervises ranks on one machine. Its failures are LauncherErrors."""

    name: str
    address: str
    """The address at which the other hosts reach it."""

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
        """Call `question` on every host, and merge their answers."""
        if len(self.hosts) == 1:
            return question(self.hosts[0])
        # In parallel, so that an unresponsive host's timeout does not delay the others.
        with ThreadPoolExecutor(len(self.hosts)) as threads:
            answers = [threads.submit(question, host) for host in self.hosts]
        found = [answer.result() for answer in answers]
        return Status(
            ranks={rank: process for one in found for rank, process in one.ranks.items()},
            losses=[loss for one in found for loss in one.losses],
        )


class HostPool(ABC):
    """The hosts of one pytest run, made by the hook `pytest_recbench_make_hosts`.

    Making one must be cheap, since runs that only collect make one too. `prepare` is called as soon
    as tests are likely to run, and always before `hosts`, which is called for every group that is
    started. `close` is called at the very end.
    """

    remote = False
    """Whether the hosts have their own copies of the project, the environment and Python."""
    shared_folder: str | None = None
    """A folder that all hosts see, if they are several."""

    @abstractmethod
    def prepare(self, runtimes: Sequence[Runtime]) -> None:
        """Start slow preparations, without waiting for them. This may be called more than once."""

    @abstractmethod
    def hosts(self, count: int, waiting: Callable[[str], None]) -> Sequence[Host]:
        """Return `count` hosts, the same ones in the same order every time.

        Any wait must have a timeout, and be reported by calling `waiting` with a status line.
        """

    @abstractmethod
    def close(self) -> None:
        """End every process that the pool has started."""

    def instructions(self) -> list[str]:
        """Return lines for pytest's header that tell the user how to bring up the hosts."""
        return []


class LocalPool(HostPool):
    """The machine that pytest runs on."""

    def __init__(self) -> None:
        self._host = LocalHost()
        self._environment: dict[str, str] | None = None

    def prepare(self, runtimes: Sequence[Runtime]) -> None:
        if runtimes[0].environment != self._environment:
            # A test module has set a variable, which torch may read when it is imported.
            self._host.close()
            self._environment = runtimes[0].environment
        for runtime in runtimes:
            self._host.prepare(runtime)

    def hosts(self, count: int, waiting: Callable[[str], None]) -> Sequence[Host]:
        return [self._host]

    def close(self) -> None:
        self._host.close()
