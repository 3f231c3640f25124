"""A pytest plugin for the plain loop's ranks, which stands in for pytest-recbench's fixtures.

It runs its one test when told to on its pipe, and answers with the figures, or None on a failure.
"""

import contextlib
import gc
import math
import os
import runpy
import time
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

import greenlet
import psutil
import pytest
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

WARMUP_STEPS = 12
BLOCK = 8
"""The steps between two looks at the clock, unless the case declares a period."""
FEWEST_BLOCKS = 3


def pytest_addoption(parser):
    parser.addoption("--plain-pipe", type=int, help="the descriptor of the pipe to the script")
    parser.addoption("--plain-seconds", type=float, help="the least length of a loop")


def pytest_configure(config):
    config.pluginmanager.register(Rank())


class Rank:
    def pytest_runtestloop(self, session):
        if session.testsfailed:
            return
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        store = dist.FileStore(str(session.config.rootpath.parent / "store"), size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        (item,) = session.items
        pipe = Connection(session.config.getoption("--plain-pipe"))
        pipe.send("ready")
        pipe.recv()
        self.loop = Loop(item)
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        # This ends the loaders' workers before the other side's turn.
        gc.collect()
        pipe.send(None if session.testsfailed else self.loop.figures)
        # Shutting down would take a core from the other side, so the rank waits to be killed.
        pipe.recv()

    def pytest_runtest_logreport(self, report):
        # The script kills the ranks, so pytest never reaches its own summary.
        print(report.longreprtext, end="")

    @pytest.fixture
    def recbench(self):
        return self.loop


class Loop:
    device = torch.device("cpu")

    def __init__(self, item):
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.figures = None
        period = item.get_closest_marker("period")
        self._block = period.args[0] if period else BLOCK
        self._seconds = item.config.getoption("--plain-seconds")
        dist.barrier()
        self._start = time.perf_counter()

    def phase(self, name):
        return contextlib.nullcontext()

    def script(self, path):
        """A step lets the script go on until an optimizer has stepped."""
        script = greenlet.greenlet(lambda: runpy.run_path(path, run_name="__main__"))
        pausing = register_optimizer_step_post_hook(lambda *_: script.parent.switch() and None)
        with pausing, mock.patch.object(dist, "init_process_group"):
            self(script.switch)

    def __call__(self, step, *, samples=None, cycle=1, workload=None, model=None):
        step()
        setup_time = time.perf_counter() - self._start
        warmup_time = _timed(step, WARMUP_STEPS)
        block, times = math.lcm(self._block, cycle), []
        while len(times) < FEWEST_BLOCKS or sum(times) < self._seconds:
            times.append(_timed(step, block))
        self.figures = {
            "mean_step_time": sum(times) / (block * len(times)),
            "steps": block * len(times),
            "setup_time": setup_time,
            "warmup_time": warmup_time,
            "memory": _peak_memory(),
        }


def _timed(step, steps):
    """The slowest rank's time, so that all ranks agree on when to stop."""
    start = time.perf_counter()
    for _ in range(steps):
        step()
    seconds = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def _peak_memory():
    """The rank's peak, and what its children hold now and do not share with it."""
    total = 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += child.memory_full_info().uss
    return total


@pytest.fixture
def process_group():
    return dist.group.WORLD


@pytest.fixture
def shard(request):
    # Only the cases that ask for this fixture pay for TorchRec's import.
    from scoring.sharding import shard_by

    marker = request.node.get_closest_marker("recbench")
    return shard_by(marker.kwargs if marker else {})
