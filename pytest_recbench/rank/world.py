"""A rank's device and process groups, and the check that a workload fits in their memory."""

import gc
import os
import random
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Protocol

import numpy
import torch
import torch.distributed as dist

from pytest_recbench._compat.distributed import FileStore, Store, TCPStore
from pytest_recbench.errors import RecbenchError
from pytest_recbench.memory import total_memory
from pytest_recbench.protocol.launching import Spawn
from pytest_recbench.protocol.messages import Message
from pytest_recbench.rank import host
from pytest_recbench.rank.devices import open_device
from pytest_recbench.rank.phase_clock import PhaseClock
from pytest_recbench.records.platform import Platform
from pytest_recbench.units import quantity

# The controller applies the test's timeout to every wait, so torch must not time out first.
TORCH_TIMEOUT = timedelta(days=1)
Meeting = Path | socket.socket | tuple[str, int]
"""The rendezvous: a folder on one host; across hosts, rank 0's listening socket or its address."""


class TestFacts(Protocol):
    """The attributes of `TestState` that a world may use."""

    phases: set[str]
    setup_times: dict[str, float]


def open_store(meeting: Meeting, size: int) -> Store:
    # A file where possible, because a TCPStore has no authentication.
    if isinstance(meeting, Path):
        store = FileStore(str(meeting), size)
        store.set_timeout(TORCH_TIMEOUT)
        return store
    if isinstance(meeting, tuple):
        return TCPStore(*meeting, size, timeout=TORCH_TIMEOUT)
    address, port = meeting.getsockname()[:2]
    return TCPStore(address, port, size, True, TORCH_TIMEOUT, master_listen_fd=meeting.detach())


class World:
    """This rank's view of its group: its device, the default process group, and a control group.

    It is made once, before the rank's pytest starts, and serves every test that the rank runs. The
    control group uses gloo, and carries recbench's own collectives.
    """

    reusable = True
    """Whether a rank that a test has left clean may run another."""
    refuses_oversized_work = True
    """Whether a workload that cannot fit in memory is refused before it is built."""
    has_peers = True
    """Whether the other ranks really run, so that rank 0 can read a file for all of them."""
    phases: PhaseClock
    """The phase clock of the running benchmark."""

    def __init__(self, spawn: Spawn, meeting: Meeting) -> None:
        self.rank = rank = spawn.rank
        self.size = size = spawn.world_size
        self.idle_memory = self._idle_code = 0
        self._threads_at_start = torch.get_num_threads()
        self.device = open_device(spawn.device, int(spawn.environment.get("LOCAL_RANK", 0)))
        # Forks inherit one random state, whereas processes under torchrun each have their own.
        torch.manual_seed(random.getrandbits(63))
        numpy.random.seed()
        if isinstance(meeting, Path):
            # By default NCCL listens on the machine's network, even when all ranks are local.
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        dist.init_process_group(
            self.device.backend,
            store=open_store(meeting / "store" if isinstance(meeting, Path) else meeting, size),
            rank=rank,
            world_size=size,
            timeout=TORCH_TIMEOUT,
            **self.device.group_options(),
        )
        assert dist.group.WORLD is not None
        self.group: dist.ProcessGroup = dist.group.WORLD
        self._control = dist.new_group(backend="gloo", timeout=TORCH_TIMEOUT)

    def before_test(self) -> None:
        """Prepare for a test. It is called again once the test has imported TorchRec."""

    def running_loop(self, test: TestFacts) -> AbstractContextManager[None]:
        """Return the context manager within which a user's script or loop runs."""
        return nullcontext()

    def answer(self, command: Message, step: Callable[[], object], test: TestFacts) -> Message:
        """Handle a command that is specific to a subclass, such as a simulation's, and reply."""
        raise AssertionError(f"unexpected command while measuring: {command!r}")

    def barrier(self) -> None:
        """Wait for all ranks, on a group that touches neither the device nor a step's traffic."""
        # Not dist.barrier, which would use the GPU that the default group is bound to.
        self._control.barrier().wait()

    def on_any_rank(self, condition: bool) -> bool:
        """Return whether `condition` is true on any rank. All ranks must call this."""
        dist.all_reduce(count := torch.tensor(int(condition), device="cpu"), group=self._control)
        return bool(count)

    def new_group(self, members: Sequence[int]) -> dist.ProcessGroup | None:
        """Make a process group. All ranks must call this, and those outside it get None."""
        group = dist.new_group(list(members), timeout=TORCH_TIMEOUT)
        return group if isinstance(group, dist.ProcessGroup) else None

    def scatter(self, texts: Sequence[str]) -> str:
        """Scatter rank 0's `texts`, one per rank, and return this rank's. Nothing is pickled."""
        encoded = [text.encode() for text in texts]
        width = torch.tensor(max(map(len, encoded), default=0))
        dist.broadcast(width, 0, self._control)
        padded = [bytearray(text.ljust(int(width))) for text in encoded]
        own = torch.empty(int(width), dtype=torch.uint8)
        every = [torch.frombuffer(text, dtype=torch.uint8) for text in padded]
        dist.scatter(own, every or None, 0, self._control)
        return own.numpy().tobytes().decode().rstrip()

    def settle(self) -> None:
        """Wait until the default group has no collective in flight."""
        self.device.drain()
        dist.barrier(self.group)
        self.device.synchronize()

    def platform(self) -> Platform:
        return Platform(
            device=self.device.kind,
            world_size=self.size,
            hosts=int(os.environ.get("GROUP_WORLD_SIZE", 1)),
            gpu=self.device.model_name(),
            cpu=host.cpu_model(),
            cores=host.usable_cores(),
            threads=self._threads_at_start,
        )

    def release_memory(self) -> None:
        gc.collect()
        self.device.release_memory()
        host.release_memory()

    def note_idle_memory(self) -> None:
        """Record the memory in use after collection, which depends on the tests selected."""
        gc.collect(1)  # A full collection takes a third of a second, and would find little more.
        host.release_memory()
        self.idle_memory = host.resident_memory()
        self._idle_code = host.code_memory()

    def code_since_idle(self) -> int:
        """Return the bytes of shared-library code paged in since `note_idle_memory`, or 0 on a GPU.

        That code is paged in on first use, and stays resident for every later test.
        """
        return max(0, host.code_memory() - self._idle_code) if self.device.uses_host_memory else 0


def check_fits(needs: Mapping[str, float], world: World, fix: str, spillable: float = 0.0) -> None:
    """Raise if `needs`, in bytes by purpose, exceed this rank's memory.

    `spillable` is further bytes that may live in the host's memory in place of the device's. `fix`
    is the advice that ends the message.
    """
    if not world.refuses_oversized_work:
        return
    in_host = total_memory() / int(os.environ["LOCAL_WORLD_SIZE"])
    in_device = world.device.total_memory()
    if in_device is not None and sum(needs.values()) <= in_device:
        room, where = in_device + in_host, "its GPU and its share of the host's memory"
    elif in_device is not None:
        room, where, spillable = in_device, "its GPU", 0.0
    else:
        room, where = in_host, "its share of the host's memory"
    needs = {**needs, "tables outside the GPU": spillable}
    if (needed := sum(needs.values())) > room:
        parts = ", ".join(f"{what} {quantity(size, 'B')}" for what, size in needs.items() if size)
        raise RecbenchError(
            f"the workload cannot fit: each rank needs at least {quantity(needed, 'B')} "
            f"({parts}), and has {quantity(room, 'B')} in {where}. {fix}."
        )
