"""The world of a simulated rank, which runs alone and on the CPU."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from pytest_recbench._compat import fake_distributed
from pytest_recbench.protocol.environment import rank_environment
from pytest_recbench.protocol.launching import Spawn
from pytest_recbench.protocol.messages import Message
from pytest_recbench.rank.devices import Device
from pytest_recbench.rank.instruments.base import Step
from pytest_recbench.rank.state import TestState
from pytest_recbench.rank.world import Meeting, TestFacts, World
from pytest_recbench.records.platform import Platform
from pytest_recbench.simulation.capture import cuda, placeholders
from pytest_recbench.simulation.capture.cuda import SimulatedCuda
from pytest_recbench.simulation.capture.interceptor import Interceptor
from pytest_recbench.simulation.capture.peers import Peers
from pytest_recbench.simulation.graph import Capture, Captured, Node, Shard, SimulatedRank

# Under the name `fake`, TorchRec leaves out part of its set-up, and with it some parameters.
_BACKEND = "simulated"


class _SimulatedDevice(Device):
    """Reports the kind and the memory of the simulated hardware, while tensors stay on the CPU."""

    backend = _BACKEND
    why_no_streams = "cannot be simulated"
    computes_values = False

    def __init__(self, simulated: SimulatedRank, interceptor: Interceptor) -> None:
        super().__init__()
        self.kind = simulated.hardware.device
        self._memory = simulated.hardware.memory
        self._interceptor = interceptor

    def planning_device(self, requested: torch.device) -> torch.device:
        return torch.device(self.kind)

    def synchronize(self) -> None:
        self._interceptor.note(Node(kind="synchronize", name="synchronize"))

    def total_memory(self) -> int:
        return self._memory


class SimulatedWorld(World):
    """A lone CPU process that plays the one rank of a large world that a `SimulatedRank` names.

    It joins a process group that has no peers, and puts the whole process under an `Interceptor`.
    It then runs one test, answers the trial's `Capture` with a graph of the step, and ends: its
    patches to torch and TorchRec are never undone.
    """

    reusable = False
    has_peers = False
    refuses_oversized_work = False  # the prediction says more about what does not fit

    def __init__(self, spawn: Spawn, meeting: Meeting) -> None:
        simulated = SimulatedRank.model_validate(spawn.job.world.arguments)
        master = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        os.environ |= rank_environment(
            simulated.rank, simulated.world_size, simulated.hosts, master, spawn.run_id
        )
        self.rank, self.size, self.idle_memory = simulated.rank, simulated.world_size, 0
        self._simulated = simulated
        self._peers = Peers(self.rank, simulated.broadcasts)
        self._interceptor = Interceptor(self.rank, self._peers)
        self._find_shards: Callable[[], list[Shard]] | None = None
        self.device = _SimulatedDevice(simulated, self._interceptor)
        self.group = fake_distributed.init_fake_process_group(_BACKEND, self.rank, self.size)
        # A test that names gloo or NCCL would wait for ranks that never come.
        fake_distributed.force_backend_of_new_groups(_BACKEND)
        if self.size > 1:
            # The fake peers echo this rank, so each would claim its shards. Only state dicts hold
            # sharded tensors, so their placement does not affect the step.
            fake_distributed.place_sharded_tensors_on((self.rank + 1) % self.size)
        torch.manual_seed(self.rank)
        torch.compile = self._leave_eager  # type: ignore[assignment]
        self._cuda = SimulatedCuda(
            simulated.hardware, self.device.synchronize, self._interceptor.remark
        )
        if self.device.description.accelerator:
            self._cuda.install()
            cuda.install(self._interceptor.remark)
        placeholders.allow_emptying(self._interceptor.storage_emptied)
        self._interceptor.__enter__()  # type: ignore[no-untyped-call]

    def _leave_eager(self, function: Any = None, **_: Any) -> Any:
        """Replace `torch.compile`, whose kernels would really compute and hide their operators."""
        if function is None:
            return self._leave_eager
        self._interceptor.remark("what torch.compile would fuse is simulated as eager")
        return function

    def before_test(self) -> None:
        """Patch TorchRec for the simulation, once, if the tests have imported it."""
        if "torchrec" in sys.modules and self._find_shards is None:
            from pytest_recbench.simulation.capture import lookups, planning

            lookups.install(self._interceptor, self._simulated.hardware)
            lookups.install_zch(self._interceptor)
            planning.install(self.device.kind, self._interceptor.remark)
            self._find_shards = planning.find_shards

    def running_loop(self, test: TestFacts) -> AbstractContextManager[None]:
        assert isinstance(test, TestState)
        self._cuda.pretends_to_have_gpus = test.setup_cost.places.is_users
        return self._interceptor.watching_reads(test)

    def barrier(self) -> None:
        pass

    def scatter(self, texts: Sequence[str]) -> str:
        return texts[self.rank]

    def platform(self) -> Platform:
        return Platform(
            device=self.device.kind,
            world_size=self.size,
            hosts=self._simulated.hosts,
            simulated=self._simulated.hardware.name,
        )

    def answer(self, command: Message, step: Step, test: TestFacts) -> Captured:
        __tracebackhide__ = True
        assert isinstance(command, Capture)
        assert isinstance(test, TestState)
        if "torchrec" in sys.modules and self._find_shards is None:
            self._interceptor.remark(
                "TorchRec was imported too late for a planner to be given the simulated devices; "
                "import it at the top of the file"
            )
        self.before_test()
        first = self.rank == 0
        return Captured(
            graph=self._interceptor.capture(step, command.first, command.steps, test),
            shards=self._find_shards() if first and self._find_shards else [],
            broadcasts=self._peers.broadcasts if first else {},
            notes=list(self._interceptor.notes),
            setup_times=test.setup_times,
        )
