"""Collectives, and steps as CUDA graphs. They need torch alone."""

import pytest
import torch

settings = pytest.mark.recbench
pytestmark = settings(size="4KiB")


@settings(collective="all_to_all", cuda_graph=[False, True])
def test_collective(recbench, collective):
    recbench(collective)


@settings(collective="reduce_scatter", cuda_graph=True, queue_depth=4)
def test_queued(recbench, collective):
    recbench(collective)


@settings(collective="all_gather", overlap={"name": "matmul", "dim": 128}, cuda_graph=[False, True])
def test_overlap(recbench, collective):
    recbench(collective)


@settings(cuda_graph=True, tolerance={"kernel_launches": "5%"})
def test_own_step(recbench):
    calls, total = [], torch.zeros(1, device=recbench.device)
    recbench(lambda: calls.append(total.add_(1)))
    assert total.item() > len(calls)


@settings(cuda_graph=True)
def test_reads(recbench):
    recbench(lambda: torch.ones(1, device=recbench.device).item())


@settings(cuda_graph=True)
def test_with_setup(recbench):
    recbench(lambda: None, setup=lambda: None)
