"""The worlds of a command's supervisor, and of its training processes."""

from pathlib import Path

import torch

from pytest_recbench._compat.distributed import standalone_gloo_group
from pytest_recbench.protocol.launching import Spawn
from pytest_recbench.rank import host
from pytest_recbench.rank.devices import CudaDevice, Device
from pytest_recbench.rank.phase_clock import PhaseClock
from pytest_recbench.rank.world import TORCH_TIMEOUT, Meeting, World, open_store
from pytest_recbench.records.platform import CPU


class SupervisorWorld(World):
    """The world of a command's supervisor: one CPU process that reports the run's world size."""

    reusable = False

    def __init__(self, spawn: Spawn, meeting: Meeting) -> None:
        super().__init__(spawn.model_copy(update={"device": CPU.name}), meeting)
        assert isinstance(meeting, Path)
        self.folder = meeting
        """The group's folder, which is visible inside every sandbox."""
        size = spawn.job.world.arguments["size"]
        assert isinstance(size, int)
        self.size = size


class TrainingWorld(World):
    """The world of a training process: the program's device, and a private control group."""

    def __init__(self, rank: int, size: int, store: Path, idle_memory: int) -> None:
        self.rank, self.size = rank, size
        self.idle_memory, self._idle_code = idle_memory, host.code_memory()
        self._threads_at_start = torch.get_num_threads()
        self.device = _device_in_use()
        self.phases = PhaseClock(self.device)
        self._control = standalone_gloo_group(open_store(store, size), rank, size, TORCH_TIMEOUT)


def _device_in_use() -> Device:
    """Return the GPU that holds the most of this process's tensors, or else the CPU."""
    indices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    held = {index: size for index in indices if (size := torch.cuda.memory_allocated(index))}
    return CudaDevice(max(held, key=held.__getitem__)) if held else Device()
