"""The `Device` classes, which hide the differences between CPU and CUDA ranks."""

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
"""GPU cycles to block the stream per step: about 0.2 ms, longer than queueing a collective."""
_LAUNCHES = ("cudaLaunch", "cuLaunch", "cudaGraphLaunch")


class Device:
    """The device that a rank computes on. This base class is the CPU.

    `World` opens one when the rank starts, and keeps it until the rank ends. To add a kind of
    device, write a subclass, return it from `open_device`, and describe it in `DEVICE_TYPES`.
    """

    kind: DeviceKind = "cpu"
    backend = "gloo"
    asynchronous = False
    """Whether work may still be running when the call that issued it has returned."""
    uses_host_memory = True
    """Whether its tensors are in the host's memory, where Python reads them without a copy."""
    profiler_name: str | None = None
    """The device's name in torch's profiler, or None if it has no device activity to record."""
    why_no_streams: str | None = "cannot run on cpu"
    """The end of the error message for work that needs streams. None if the device has them."""
    computes_values = True
    """Whether operators give real results, which can be checked."""
    is_synchronizing = False
    """True during `synchronize`, so that recbench's own waits are not counted as host reads."""

    def __init__(self) -> None:
        self.torch = torch.device("cpu")

    @property
    def description(self) -> DeviceType:
        return DEVICE_TYPES[self.kind]

    def planning_device(self, requested: torch.device) -> torch.device:
        """Return the device that the sharding planner should target for a model on `requested`."""
        return requested

    def nvml_uuid(self) -> str | None:
        """Return the device's UUID, if NVML can report its clocks and throttling."""
        return None

    def model_name(self) -> str | None:
        return None

    def group_options(self) -> dict[str, Any]:
        """Return extra keyword arguments for `init_process_group`."""
        return {}

    def synchronize(self) -> None:
        pass

    def drain(self) -> None:
        """Wait until all queued work has finished, and NCCL's watchdogs have released it."""

    def wait_for_stream(self) -> None:
        """Wait for the current stream only, since the others may be waiting for a later call."""

    @contextlib.contextmanager
    def capture_stream(self) -> Iterator[None]:
        """Temporarily switch to a stream on which a CUDA graph can be captured."""
        yield

    def events(self, count: int) -> list[Any]:
        """Return `count` timing events, or none if the device has no clock of its own."""
        return []

    def mark(self) -> Any:
        """Record a timing event and return it. Return None on the CPU, or during graph capture."""
        return None

    def time_back_to_back(self, enqueue: Callable[[], object], cycle: int) -> float | None:
        """Return the device's seconds per cycle of steps, with all steps queued ahead of time.

        The device then never waits for the host. On the CPU this returns None.
        """
        return None

    def reset_peak_memory(self) -> None:
        pass

    def peak_memory(self) -> int | None:
        return None

    def allocated_memory(self) -> int:
        """Return the bytes allocated in device memory, which is 0 on the CPU."""
        return 0

    def allocator_retries(self) -> int:
        """Return how often the allocator has run out of memory, freed its cache and retried."""
        return 0

    def total_memory(self) -> int | None:
        return None

    def release_memory(self) -> None:
        pass

    def free_workspaces(self) -> None:
        """Free the workspaces that libraries cache. A captured graph may still point into them."""

    @contextlib.contextmanager
    def counting_kernels(self, totals: dict[str, Counter[str]]) -> Iterator[None]:
        """Count the kernel launches within the block, and put them in `totals`."""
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
            if index == cycle:  # the first cycle is untimed, and aligns the ranks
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
        # Report zero launches only if the profiler works, in which case it has recorded the
        # synchronisation above.
        if launches or "cudaDeviceSynchronize" in calls:
            totals[KERNEL_LAUNCHES] = Counter(launches)


def open_device(kind: DeviceKind, local_rank: int) -> Device:
    return CudaDevice(local_rank) if kind == "cuda" else Device()
