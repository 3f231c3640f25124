"""Detecting what else can slow a rank down: GPU clocks, throttling and other busy processes."""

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

# NVML's nvmlClocksEventReason bits. The others mean only an idle GPU, or clocks set by hand.
_THROTTLING = {0x4: "power cap", 0x8: "hardware", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}
_BUSY_SHARE_OF_CORE = 0.3
_MIN_WATCH_SECONDS = 0.1


class GpuMonitor:
    """Samples one GPU's clock and throttling through NVML. A failed query spoils no other."""

    def __init__(self, uuid: str) -> None:
        self._clocks: list[int] = []
        self._reasons: list[int] = []
        self._failure: str | None = None
        try:
            # Imported here, as the reference's environment may not have it.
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
        """Return the GPU's NVML handle, or for a MIG instance its parent's, which has the clocks.

        torch gives the UUID without its `GPU-` or `MIG-` prefix, so both are tried.
        """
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
        """Return the GPU's state as labelled text for the report."""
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
    """Samples the GPU right after each timed turn, because throttling ends once the GPU idles."""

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
    is_first_on_host = int(os.environ.get("LOCAL_RANK", world.rank)) == 0
    start, before = time.monotonic(), _cpu_times() if is_first_on_host else {}
    yield state
    if uuid := world.device.nvml_uuid():
        state |= monitor(uuid).describe()
    if is_first_on_host and (elapsed := time.monotonic() - start) > _MIN_WATCH_SECONDS:
        busy = {
            name
            for (pid, name), used in _cpu_times().items()
            if used - before.get((pid, name), used) > _BUSY_SHARE_OF_CORE * elapsed
        }
        if busy:
            state["other busy processes"] = ", ".join(sorted(busy))


def _cpu_times() -> dict[tuple[int, str], float]:
    """Return the CPU seconds of each process outside this pytest run, by pid and name.

    The run is the rank's grandparent, which is pytest or `recbench worker`, and its descendants.
    """
    launcher = psutil.Process().parent()
    root = launcher and launcher.parent()
    own_pids = (
        {root.pid, *(child.pid for child in root.children(recursive=True))} if root else set()
    )
    return {
        (process.pid, process.info["name"]): sum(process.info["cpu_times"][:2])
        for process in psutil.process_iter(["name", "cpu_times"])
        if process.pid not in own_pids and process.info["cpu_times"]
    }
