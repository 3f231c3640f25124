"""All that differs between CPU and CUDA ranks."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch

from pytest_recbench._compat.distributed import wait_for_nccl_watchdogs
from pytest_recbench._compat.torch_runtime import free_cublas_workspaces, occupy_cuda_stream
from pytest_recbench.errors import RecbenchError
from pytest_recbench.records.metrics import KERNEL_LAUNCHES
from pytest_recbench.records.platform import DEVICE_TYPES, DeviceKind, DeviceType
from pytest_recbench.stack import explain_import_failure

_BACK_TO_BACK_STEPS = 32
_HOLD_CYCLES = 400_000
"""For each step: about 0.2 ms, which is longer than the host takes to queue a collective."""
_LAUNCHES = ("cudaLaunch", "cuLaunch", "cudaGraphLaunch")


class Device:
    """The device that a rank computes on. This base class is the CPU.

    `World` opens one when the rank starts, and keeps it until the rank ends. Another kind of
    device is a subclass that `open_device` knows, and a description in `records.device_types`.
    """

    kind: DeviceKind = "cpu"
    backend = "gloo"
    asynchronous = False
    """Whether work may still be running when the call that issued it has returned."""
    uses_host_memory = True
    """Whether its tensors are in the host's memory, where Python reads them without a copy."""
    profiler_name: str | None = None
    """What torch's profiler calls it, if it has activity of its own to record."""
    why_no_streams: str | None = "cannot run on cpu"
    """Ends the message for work that needs streams. None if the device has them."""
    computes_values = True
    """Whether operators give real results, which can be checked."""
    is_synchronizing = False
    """True within `synchronize`, since a wait of ours is none of the step's host reads."""

    def __init__(self) -> None:
        self.torch = torch.device("cpu")

    @property
    def description(self) -> DeviceType:
        return DEVICE_TYPES[self.kind]

    def planning_device(self, requested: torch.device) -> torch.device:
        """The device to plan for, when a model is to be built on `requested`."""
        return requested

    def nvml_uuid(self) -> str | None:
        """Its id, if NVML can report its clocks and throttling."""
        return None

    def model_name(self) -> str | None:
        return None

    def group_options(self) -> dict[str, Any]:
        return {}

    def synchronize(self) -> None:
        pass

    def drain(self) -> None:
        """Wait until the work so far has ended, and the libraries hold no record of it."""

    def wait_for_stream(self) -> None:
        """Unlike `synchronize`, this skips other streams, which may be waiting for a later call."""

    @contextlib.contextmanager
    def capture_stream(self) -> Iterator[None]:
        """Meanwhile, the current stream is one on which a graph can be captured."""
        yield

    def events(self, count: int) -> list[Any]:
        """Timing events, where the device has a clock of its own."""
        return []

    def mark(self) -> Any:
        """One such event, recorded now. None if that cannot be done."""
        return None

    def time_back_to_back(self, enqueue: Callable[[], object], cycle: int) -> float | None:
        """The device's time for a cycle of steps, when it never has to wait for the host."""
        return None

    def reset_peak_memory(self) -> None:
        pass

    def peak_memory(self) -> int | None:
        return None

    def allocated_memory(self) -> int:
        """In memory of its own."""
        return 0

    def allocator_retries(self) -> int:
        """How often the allocator has run short, freed its cache, and tried again."""
        return 0

    def total_memory(self) -> int | None:
        return None

    def release_memory(self) -> None:
        pass

    def free_workspaces(self) -> None:
        """Those that libraries keep for later calls. A captured graph may still point into them."""

    @contextlib.contextmanager
    def counting_kernels(self, totals: dict[str, Counter[str]]) -> Iterator[None]:
        yield


class CudaDevice(Device):
    """An NVIDIA GPU. Calls only queue work, so timing it takes events and synchronisation."""

    kind: DeviceKind = "cuda"
    backend = "nccl"
    asynchronous = True
    uses_host_memory = False
    profiler_name = "cuda"
    why_no_streams = None

    def __init__(self, index: int) -> None:
        if not torch.cuda.is_available():
            raise RecbenchError(explain_import_failure("torch cannot use this machine's GPUs"))
        self.torch = torch.device("cuda", index)
        torch.cuda.set_device(self.torch)

    def nvml_uuid(self) -> str:
        return str(torch.cuda.get_device_properties(self.torch).uuid)

    def model_name(self) -> str:
        return torch.cuda.get_device_name(self.torch)

    def group_options(self) -> dict[str, Any]:
        # Connects NCCL at once, so that a fault shows at start-up and not in the first step.
        return {"device_id": self.torch}

    def synchronize(self) -> None:
        self.is_synchronizing = True
        try:
            torch.cuda.synchronize(self.torch)
        finally:
            self.is_synchronizing = False

    def drain(self) -> None:
        self.synchronize()
        wait_for_nccl_watchdogs()

    def wait_for_stream(self) -> None:
        if not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream().synchronize()

    @cached_property
    def _side_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    @contextlib.contextmanager
    def capture_stream(self) -> Iterator[None]:
        self.synchronize()
        with torch.cuda.stream(self._side_stream):
            yield

    def events(self, count: int) -> list[Any]:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(count)]
        for event in events:
            event.record()  # The first record creates the event, which is not to be timed.
        return events

    def mark(self) -> Any:
        return None if torch.cuda.is_current_stream_capturing() else self.events(1)[0]

    def time_back_to_back(self, enqueue: Callable[[], object], cycle: int) -> float:
        cycles = max(1, _BACK_TO_BACK_STEPS // cycle)
        start, end = self.events(2)
        occupy_cuda_stream(_HOLD_CYCLES * cycle * (cycles + 1))  # while the host queues it all
        for index in range(cycle * (cycles + 1)):
            if index == cycle:  # the first cycle brings the ranks together
                start.record()
            enqueue()
        end.record()
        self.synchronize()
        return float(start.elapsed_time(end)) / 1000 / cycles

    def reset_peak_memory(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.torch)

    def peak_memory(self) -> int:
        # A graph's temporaries are in a private pool, and the allocator counts them as free.
        in_graphs = sum(
            segment["total_size"] - segment["allocated_size"]
            for segment in torch.cuda.memory_snapshot()
            if any(segment["segment_pool_id"])
        )
        return int(self._statistics()["allocated_bytes"]["all"]["peak"] + in_graphs)

    def allocated_memory(self) -> int:
        return int(self._statistics()["allocated_bytes"]["all"]["current"])

    def allocator_retries(self) -> int:
        return int(self._statistics()["num_alloc_retries"])

    def _statistics(self) -> dict[str, Any]:
        # `memory_stats` leaves a reference cycle behind, which would read as the step's leak.
        return torch.cuda.memory_stats_as_nested_dict(self.torch)

    def total_memory(self) -> int:
        return int(torch.cuda.get_device_properties(self.torch).total_memory)

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    def free_workspaces(self) -> None:
        free_cublas_workspaces()

    @contextlib.contextmanager
    def counting_kernels(self, totals: dict[str, Counter[str]]) -> Iterator[None]:
        self.synchronize()
        activities = [torch.profiler.ProfilerActivity.CUDA]
        with torch.profiler.profile(activities=activities, acc_events=True) as profile:
            yield
            self.synchronize()
        # The host's launch calls are counted: kernel names and records vary with autotuning.
        calls = [event.name for event in profile.events() or []]
        launches = [name for name in calls if name.startswith(_LAUNCHES) and "HostFunc" not in name]
        # A rank may launch nothing, but a profiler that works has seen the synchronisation above.
        if launches or "cudaDeviceSynchronize" in calls:
            totals.setdefault(KERNEL_LAUNCHES, Counter()).update(launches)


def open_device(kind: DeviceKind, local_rank: int) -> Device:
    return CudaDevice(local_rank) if kind == "cuda" else Device()
