"""The self-test's benchmarks. This file is copied into an empty project, and run as a user's is.

Where the truth is a time, the test takes it from the same step in a plain loop, and records it.
"""

import os
import time
from collections.abc import Callable
from importlib import util
from statistics import median

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pytest_recbench.rank.benchmark import Recbench
from pytest_recbench.selftest import kernels, known
from pytest_recbench.settings.communication import COLLECTIVES

Step = Callable[[], object]
brief = pytest.mark.recbench(budget=2)
with_kernels = pytest.mark.recbench(tolerance={"kernel_launches": "5%"})


def _on_gpu(recbench: Recbench) -> bool:
    return recbench.settings.device == "cuda"


def _kernel(recbench: Recbench) -> Callable[[int], None]:
    return kernels.spin if _on_gpu(recbench) else kernels.sleep


def _plain_loop(recbench: Recbench, step: Step, steps: int) -> float:
    wait: Step = torch.cuda.synchronize if _on_gpu(recbench) else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    wait()
    return (time.perf_counter() - start) / steps


def _measure_both_ways(recbench: Recbench, step: Step) -> None:
    """Benchmark the step, and record its time in a plain loop as `truth`."""
    recbench(step)
    truth = min(_plain_loop(recbench, step, 10) for _ in range(5))
    # `record` keeps the slowest rank's value, as the step time does.
    recbench.record("truth", truth, better="lower", unit="s")


@brief
@with_kernels
def test_counting(recbench: Recbench) -> None:
    """Time an operator before and after counting. It must run first, in a fresh process."""
    tensor = torch.ones(8, device=recbench.device)

    def cost_of_a_launch() -> float:
        """Time an operator relative to plain Python, so that the machine's speed cancels."""
        steps = (lambda: tensor.mul_(1), lambda: sum(range(200)))
        rounds = [[_plain_loop(recbench, step, 200) for step in steps] for _ in range(100)]
        return median(launch / python for launch, python in rounds)

    before = cost_of_a_launch()
    recbench(lambda: tensor.mul_(1))
    recbench.record("ratio", cost_of_a_launch() / before, better="lower")


@brief
def test_kernel(recbench: Recbench) -> None:
    kernel = _kernel(recbench)
    _measure_both_ways(recbench, lambda: kernel(1))


@brief
def test_side_stream(recbench: Recbench) -> None:
    if not _on_gpu(recbench):
        pytest.skip("CPU ranks have no streams")
    kernel, stream = _kernel(recbench), torch.cuda.Stream()

    def step() -> None:
        with torch.cuda.stream(stream):
            kernel(1)

    _measure_both_ways(recbench, step)


@brief
def test_memory_of_product(recbench: Recbench) -> None:
    """Leave a cuBLAS workspace behind on a GPU, which `test_memory` must not be charged for."""
    matrix = torch.ones(128, 128, device=recbench.device)
    recbench(lambda: matrix @ matrix)


@brief
def test_memory(recbench: Recbench) -> None:
    device = recbench.device
    recbench(lambda: torch.ones(known.ALLOCATION, dtype=torch.uint8, device=device))


@with_kernels
def test_counters(recbench: Recbench) -> None:
    tensor, on_host = torch.ones(1, device=recbench.device), torch.ones(1)

    def step() -> None:
        for _ in range(known.LAUNCHES):
            tensor.mul_(1)
        for _ in range(known.HOST_READS):
            tensor.item()
        if _on_gpu(recbench):
            torch.cuda.synchronize()
            torch.cuda.current_stream().synchronize()
            tensor.copy_(on_host)

    recbench(step)


def test_no_leak(recbench: Recbench) -> None:
    """NCCL keeps a record of each collective for a while, which must not count as a leak."""
    tensor = torch.zeros(4, device=recbench.device)
    recbench(lambda: [dist.all_reduce(tensor) for _ in range(12)])


@pytest.mark.recbench(budget=2, cuda_graph=True)
def test_graph(recbench: Recbench) -> None:
    model = DistributedDataParallel(nn.LayerNorm(8).to(recbench.device))
    batch = torch.ones(8, 8, device=recbench.device)

    def step() -> None:
        torch.ones(known.ALLOCATION, dtype=torch.uint8, device=recbench.device)
        model(batch).sum().backward()

    recbench(step)


@pytest.mark.recbench(collective=list(COLLECTIVES), size="1MiB")
def test_collective(recbench: Recbench, collective: Step) -> None:
    """The fixture verifies what each rank has received, before the steps and after them."""
    recbench(collective)


@pytest.mark.skipif(not util.find_spec("torchrec"), reason="TorchRec is not installed")
@pytest.mark.recbench(tables=4, rows=1000, batch_size=64, sharding="table_wise")
def test_sharded(recbench: Recbench, train_step: Callable[[], torch.Tensor]) -> None:
    first = torch.stack([train_step() for _ in range(4)])
    recbench(train_step)
    last = torch.stack([train_step() for _ in range(40)][-4:])
    change = (last - first).sum()
    dist.all_reduce(change)
    assert change < 0, "the model does not learn"


def test_identical(recbench: Recbench) -> None:
    width = rows = 256
    if _on_gpu(recbench):
        # Enough to fill the GPU, whether it is a whole H100 or a slice of a small one.
        multiprocessors = torch.cuda.get_device_properties(recbench.device).multi_processor_count
        width, rows = 16 * multiprocessors, 64 * multiprocessors
    layers = [layer for _ in range(4) for layer in (nn.Linear(width, width), nn.ReLU())]
    model = DistributedDataParallel(nn.Sequential(*layers).to(recbench.device))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    batch = torch.randn(rows, width, device=recbench.device)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    recbench(step, samples=rows)


def test_planted(recbench: Recbench) -> None:
    """Slow the candidate without moving a counter, so only timing and a profile can find it."""
    kernel = _kernel(recbench)
    length = known.LONG if known.REFERENCE_VARIABLE in os.environ else known.SLOWED

    def step() -> None:
        kernel(known.SHORT)
        kernel(length)

    recbench(step)
