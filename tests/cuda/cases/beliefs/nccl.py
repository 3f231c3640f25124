"""Beliefs about NCCL, on one rank."""

import psutil
import pytest
import torch
import torch.distributed as dist
from helpers import (
    MIB,
    SPIN,
    captured,
    launches_in,
    spin,
    start_nccl,
)


def listening():
    sockets = psutil.Process().net_connections("tcp")
    return {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}


@pytest.fixture(scope="module")
def nccl(tmp_path_factory):
    """Starts a group of one rank, and gives the addresses on which that made it listen."""
    before = listening()
    start_nccl(tmp_path_factory.mktemp("nccl"))
    yield listening() - before
    dist.destroy_process_group()


def test_nccl_listens_on_the_interface_that_it_is_given(nccl):
    assert {address.ip for address in nccl} - {"::1"} == {"127.0.0.1"}


def test_a_collective_does_not_make_the_host_wait(nccl, idle):
    x = torch.ones(4, device="cuda")
    spin(10 * SPIN)
    dist.all_reduce(x, async_op=True).wait()
    assert not torch.cuda.current_stream().query()


def test_one_rank_reduces_without_a_kernel(nccl):
    x = torch.ones(4, device="cuda")
    assert launches_in(lambda: dist.all_reduce(x)) == []


def test_a_graph_replays_a_collective(nccl):
    given, received = torch.ones(4, device="cuda"), torch.zeros(4, device="cuda")
    graph = captured(lambda: dist.all_to_all_single(received, given))
    given.fill_(7)
    graph.replay()
    assert received.tolist() == [7] * 4
    graph.reset()


def test_tensors_that_nobody_waited_for_are_held_until_a_collective_after_the_watchdog(nccl):
    small = torch.ones(4, device="cuda")
    dist.group.WORLD._wait_for_pending_works()
    dist.all_reduce(small)
    before = torch.cuda.memory_allocated()
    dist.all_reduce(torch.ones(MIB, device="cuda"), async_op=True)
    torch.cuda.synchronize()
    dist.group.WORLD._wait_for_pending_works()
    assert torch.cuda.memory_allocated() - before == 4 * MIB
    dist.all_reduce(small)
    assert torch.cuda.memory_allocated() == before
