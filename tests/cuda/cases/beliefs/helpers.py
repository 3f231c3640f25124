"""What the beliefs about CUDA share. None of them uses the product."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.distributed as dist

SPIN = 40_000_000
"""Clock cycles: between 8 and 80 ms on any GPU."""
MIB = 2**20


def in_a_fork(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result(120)


def between_events(work):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end) / 1000


def spin(cycles=SPIN):
    torch.cuda._sleep(cycles)


def captured(work):
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        assert torch.cuda.is_current_stream_capturing()
        work()
    return graph


def calls_in(work):
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        work()
        torch.cuda.synchronize()
    calls = [event.name for event in profile.events()]
    print(calls)
    return calls


def launches_in(work):
    return [name for name in calls_in(work) if name.startswith("cu") and "Launch" in name]


def start_nccl(folder):
    os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    store, device = dist.FileStore(str(folder / "store"), 1), torch.device("cuda", 0)
    dist.init_process_group("nccl", store=store, rank=0, world_size=1, device_id=device)
    dist.all_reduce(torch.ones(1, device=device))
