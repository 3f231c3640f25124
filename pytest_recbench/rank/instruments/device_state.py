"""What besides the code can slow a rank down: clocks, throttling and other processes.

A GPU's clocks and throttling, as NVML reports them while the step keeps it busy.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from statistics import median
from typing import Any

import psutil

from pytest_recbench.rank.instruments.base import Meter
from pytest_recbench.rank.world import World

# NVML's nvmlClocksEventReason bits. The others only say that the GPU is idle, or set so by hand.
_THROTTLING = {0x4: "power cap", 0x8: "hardware", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}
_BUSY = 0.3
_SHORTEST_WATCH = 0.1


class GpuMonitor:
    """Gathers samples of one GPU. A query that NVML refuses loses only its own answer."""

    def __init__(self, uuid: str) -> None:
        self._clocks: list[int] = []
        self._reasons: list[int] = []
        self._failure: str | None = None
        try:
            # The environment that a run is paired with need not have it.
            import pynvml
        except ImportError:
            self._failure = "unknown without nvidia-ml-py"
            return
        self._nvml = pynvml
        try:
            pynvml.nvmlInit()
            self._gpu = self._find(uuid)
        except pynvml.NVMLError as error:
            self._failure = f"unknown ({error})"

    def _find(self, uuid: str) -> Any:
        """torch gives the id without its prefix. A MIG instance has the clocks of its parent."""
        with contextlib.suppress(self._nvml.NVMLError):
            return self._nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        instance = self._nvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")
        return self._nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(instance)

    def forget(self) -> None:
        self._clocks, self._reasons = [], []

    def sample(self) -> None:
        if self._failure:
            return
        nvml = self._nvml
        with contextlib.suppress(nvml.NVMLError):
            self._clocks.append(nvml.nvmlDeviceGetClockInfo(self._gpu, nvml.NVML_CLOCK_SM))
        with contextlib.suppress(nvml.NVMLError):
            self._reasons.append(nvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._gpu))

    def describe(self) -> dict[str, str]:
        if self._failure:
            return {"GPU state": self._failure}
        nvml, gpu = self._nvml, self._gpu
        seen = {name for bit, name in _THROTTLING.items() if any(bit & r for r in self._reasons)}
        state = {
            "GPU clock": f"{median(self._clocks) / 1000:.1f} GHz" if self._clocks else "unknown",
            "GPU throttling": (", ".join(sorted(seen)) or "none") if self._reasons else "unknown",
        }
        queries: dict[str, Callable[[], object]] = {
            "driver": nvml.nvmlSystemGetDriverVersion,
            "GPU power limit": lambda: f"{nvml.nvmlDeviceGetEnforcedPowerLimit(gpu) // 1000} W",
            "processes on the GPU": lambda: len(nvml.nvmlDeviceGetComputeRunningProcesses(gpu)),
        }
        for name, query in queries.items():
            try:
                state[name] = str(query())
            except nvml.NVMLError:
                state[name] = "unknown"
        return state


@cache
def monitor(uuid: str) -> GpuMonitor:
    return GpuMonitor(uuid)


class GpuState(Meter):
    """Samples as each timed turn ends. Once the GPU has idled, it is no longer throttled."""

    def reset_peaks(self) -> None:
        if uuid := self.world.device.nvml_uuid():
            monitor(uuid).forget()

    def peaks(self) -> Mapping[str, float]:
        if uuid := self.world.device.nvml_uuid():
            monitor(uuid).sample()
        return {}


@contextlib.contextmanager
def watching_state(world: World) -> Iterator[dict[str, str]]:
    """Yield a dict that, when the block ends, describes what else may have slowed the rank."""
    state: dict[str, str] = {}
    for_host = int(os.environ.get("LOCAL_RANK", world.rank)) == 0
    start, before = time.monotonic(), _cpu_times() if for_host else {}
    yield state
    if uuid := world.device.nvml_uuid():
        state |= monitor(uuid).describe()
    if for_host and (elapsed := time.monotonic() - start) > _SHORTEST_WATCH:
        busy = {
            name
            for (pid, name), used in _cpu_times().items()
            if used - before.get((pid, name), used) > _BUSY * elapsed
        }
        if busy:
            state["other busy processes"] = ", ".join(sorted(busy))


def _cpu_times() -> dict[tuple[int, str], float]:
    """The CPU seconds of each process outside this run.

    The run is all that descends from the rank's grandparent, which is pytest or its worker.
    """
    launcher = psutil.Process().parent()
    root = launcher and launcher.parent()
    ours = {root.pid, *(child.pid for child in root.children(recursive=True))} if root else set()
    return {
        (process.pid, process.info["name"]): sum(process.info["cpu_times"][:2])
        for process in psutil.process_iter(["name", "cpu_times"])
        if process.pid not in ours and process.info["cpu_times"]
    }
