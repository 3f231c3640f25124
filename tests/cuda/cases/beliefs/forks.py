"""Beliefs that need a process in which CUDA has not started. They run first, and each forks one."""

import time

import pytest
import torch
from helpers import (
    MIB,
    calls_in,
    in_a_fork,
    start_nccl,
)
from torch.nn.parallel import DistributedDataParallel


def use_the_gpu():
    try:
        return torch.ones(1, device="cuda").item()
    except RuntimeError as error:
        return str(error)


def use_it_in_a_fork_after(name):
    getattr(torch.cuda, name)()
    return in_a_fork(use_the_gpu)


def test_a_fork_may_use_cuda_after_torch_and_dynamo_were_imported():
    import torch._dynamo  # noqa: F401

    assert in_a_fork(use_the_gpu) == 1


@pytest.mark.parametrize("call", ["init", "is_available"])
def test_a_fork_may_not_use_cuda_once_its_parent_has(call):
    assert "forked subprocess" in in_a_fork(use_it_in_a_fork_after, call)


def time_of_a_launch():
    x, best = torch.zeros(1, device="cuda"), 1.0
    for _ in range(15):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(100):
            x.add_(1)
        best = min(best, (time.perf_counter() - start) / 100)
    return best


def launch_times_around_profiling():
    before = time_of_a_launch()
    calls_in(lambda: torch.zeros(1, device="cuda"))
    return before, time_of_a_launch()


def test_launches_stay_slower_after_profiling():
    before, after = in_a_fork(launch_times_around_profiling)
    print(f"a launch: {before * 1e6:.2f} µs before profiling, {after * 1e6:.2f} µs after")
    assert after > 1.02 * before


def use_it_after_a_fault():
    with pytest.raises(RuntimeError, match="device-side assert"):
        torch.ones(1, device="cuda")[torch.tensor([5], device="cuda")].item()
    return use_the_gpu()


def test_a_fault_on_the_device_spoils_the_process():
    assert "device-side assert" in in_a_fork(use_it_after_a_fault)


def capture_a_read():
    x = torch.ones(1, device="cuda")
    try:
        with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            x.item()
    except RuntimeError as error:
        return str(error.__context__ or error)
    return "captured"


def test_a_graph_cannot_capture_a_read():
    assert "not permitted when stream is capturing" in in_a_fork(capture_a_read)


def capture_ddp(folder, built_there):
    start_nccl(folder)
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream if built_there else None):
        model = DistributedDataParallel(torch.nn.LayerNorm(8).to("cuda"))
        batch = torch.ones(8, 8, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(11):
            model(batch).sum().backward()
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            model(batch).sum().backward()
    except RuntimeError as error:
        print(error)
        return False
    graph.reset()
    return True


@pytest.mark.parametrize("built_there", [False, True])
def test_ddp_can_be_captured_only_on_the_stream_on_which_it_was_built(tmp_path, built_there):
    assert in_a_fork(capture_ddp, tmp_path, built_there) == built_there


def retries_when_the_cache_is_in_the_way():
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(100 * MIB / total)
    retries = []
    for size in (60, 60, 80):
        torch.empty(size * MIB, dtype=torch.uint8, device="cuda")
        retries.append(torch.cuda.memory_stats()["num_alloc_retries"])
    return retries


def test_an_allocator_that_runs_short_frees_its_cache_and_counts_that():
    assert in_a_fork(retries_when_the_cache_is_in_the_way) == [0, 0, 1]
