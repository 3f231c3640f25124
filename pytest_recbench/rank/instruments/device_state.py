"""What besides the code can slow a rank down: clocks, throttling and other processes."""

import contextlib
import os
import time
from collections.abc import Iterator

import psutil

from pytest_recbench.rank.instruments.gpu_state import monitor
from pytest_recbench.rank.world import World

_BUSY = 0.3
_SHORTEST_WATCH = 0.1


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
