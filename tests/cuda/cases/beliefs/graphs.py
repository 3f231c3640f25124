"""Beliefs about CUDA graphs."""

import gc

import pytest
import torch
from helpers import (
    MIB,
    between_events,
    captured,
    spin,
)


def test_a_graph_does_its_work_when_replayed_and_not_when_captured():
    total = torch.ones(1, device="cuda")
    graph = captured(lambda: total.add_(total * 2))
    assert total.item() == 3
    graph.replay()
    graph.replay()
    assert total.item() == 27


def test_a_replay_takes_the_time_of_its_kernels(idle):
    graph = captured(spin)
    graph.replay()
    assert between_events(graph.replay) == pytest.approx(between_events(spin), rel=0.2)


def test_a_graphs_temporaries_count_only_while_it_is_captured():
    graph = torch.cuda.CUDAGraph()
    torch.cuda.reset_peak_memory_stats()
    with torch.cuda.graph(graph):
        torch.ones(16 * MIB, dtype=torch.uint8, device="cuda")
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() >= 16 * MIB
    torch.cuda.reset_peak_memory_stats()
    graph.replay()
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


def free_in_private_pools():
    segments = [one for one in torch.cuda.memory_snapshot() if any(one["segment_pool_id"])]
    return sum(one["total_size"] - one["allocated_size"] for one in segments)


def test_a_private_pool_keeps_a_graphs_temporaries_until_the_graph_and_the_cache_are_gone():
    gc.collect()
    torch.cuda.empty_cache()
    before = free_in_private_pools()
    graph = captured(lambda: torch.ones(32 * MIB, dtype=torch.uint8, device="cuda"))
    assert free_in_private_pools() - before == 32 * MIB
    graph.reset()
    torch.cuda.empty_cache()
    assert free_in_private_pools() == before
