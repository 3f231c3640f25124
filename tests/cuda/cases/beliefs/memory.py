"""Beliefs about the allocator's statistics."""

import gc

import pytest
import torch
from helpers import (
    MIB,
)


def test_memory_is_counted_in_blocks_of_512_bytes_until_it_is_freed():
    before = torch.cuda.memory_allocated()
    x = torch.empty(513, dtype=torch.uint8, device="cuda")
    view = x[1:]
    del x
    assert torch.cuda.memory_allocated() - before == 1024
    del view
    assert torch.cuda.memory_allocated() == before


def test_the_peak_lasts_until_it_is_reset():
    torch.cuda.reset_peak_memory_stats()
    torch.empty(16 * MIB, dtype=torch.uint8, device="cuda")
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() == 16 * MIB
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


def kept_by_a_product():
    before = torch.cuda.memory_allocated()
    torch.ones(64, 64, device="cuda") @ torch.ones(64, 64, device="cuda")
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated() - before


def test_a_matrix_product_leaves_a_workspace_that_empty_cache_keeps():
    torch._C._cuda_clearCublasWorkspaces()
    first, second = kept_by_a_product(), kept_by_a_product()
    print(f"a workspace takes {first / MIB} MiB")
    assert first >= 4 * MIB
    assert second == 0


def test_each_stream_has_a_workspace_of_its_own():
    kept_by_a_product()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert kept_by_a_product() >= 4 * MIB


@pytest.mark.parametrize(
    ("read", "leaves_garbage"), [("memory_stats", True), ("memory_stats_as_nested_dict", False)]
)
def test_only_the_flat_statistics_leave_a_reference_cycle(read, leaves_garbage):
    gc.collect()
    getattr(torch.cuda, read)()
    assert bool(gc.collect()) == leaves_garbage
