"""What a simulated rank receives from peers that do not exist."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from pytest_recbench.simulation.capture.peers import Peers, SimulatedCollective
from pytest_recbench.simulation.capture.placeholders import is_placeholder, placeholder


def exchange(kind, rank=1, **arguments):
    """A call in a group of three."""
    group = SimpleNamespace(rank=lambda: rank, size=lambda: 3, group_name="world")
    return SimulatedCollective(kind, group, arguments)


def answer(kind, **arguments):
    Peers(1, {}).answer(exchange(kind, **arguments), ids_only=False)


@pytest.mark.parametrize(("op", "expected"), [(dist.ReduceOp.SUM, 6), (dist.ReduceOp.MAX, 2)])
def test_every_peer_contributes_this_ranks_value_to_a_reduction(op, expected):
    tensor = torch.tensor([2])
    answer("all_reduce", tensors=[tensor], reduce_op=SimpleNamespace(op=lambda: int(op)))
    assert tensor.item() == expected


def test_all_gather_repeats_this_ranks_input():
    output = torch.zeros(6, dtype=torch.int64)
    answer("all_gather", output=output, input=torch.tensor([1, 2]))
    assert output.tolist() == [1, 2, 1, 2, 1, 2]


def test_all_to_all_brings_from_each_peer_what_this_rank_sends_itself():
    output = torch.zeros(6, dtype=torch.int64)
    answer("all_to_all", output=output, input=torch.arange(6), output_split_sizes=[1, 2, 3])
    assert output.tolist() == [2, 2, 3, 2, 3, 2]


def test_a_placeholder_sent_gives_a_placeholder_back():
    output = torch.ones(3)
    answer("all_gather", output=output, input=placeholder([1], torch.float32))
    assert is_placeholder(output)


def test_a_received_message_is_unknown():
    tensor = torch.ones(3)
    answer("recv", tensors=[tensor], src=0)
    assert is_placeholder(tensor)


def test_later_ranks_receive_what_rank_0_broadcast(monkeypatch):
    monkeypatch.setattr(dist, "get_global_rank", lambda group, rank: rank)
    first, received = Peers(0, {}), torch.zeros(2, dtype=torch.int64)
    sent = exchange("broadcast", rank=0, tensors=[torch.tensor([7, 8])], root_rank=0)
    first.answer(sent, ids_only=False)
    later = Peers(1, first.broadcasts)
    later.answer(exchange("broadcast", tensors=[received], root_rank=0), ids_only=False)
    assert received.tolist() == [7, 8]


@pytest.mark.parametrize(
    ("kind", "arguments", "expected"),
    [
        ("all_to_all", {"input_split_sizes": [0, 1, 2]}, ([0, 4, 8], [4, 4, 4])),
        ("send", {"dst": 2}, ([0, 0, 12], [])),
        ("recv", {"src": 0}, ([], [12, 0, 0])),
        ("gather", {"root_rank": 0}, ([12, 0, 0], [])),
        ("gather", {"root_rank": 1}, ([], [12, 12, 12])),
        ("scatter", {"root_rank": 0}, ([], [12, 0, 0])),
        ("scatter", {"root_rank": 1}, ([12, 12, 12], [])),
        ("all_reduce", {}, ([], [])),
    ],
)
def test_bytes_are_told_apart_by_peer(kind, arguments, expected):
    call = exchange(kind, input=torch.ones(3), output=torch.ones(3), **arguments)
    assert call.bytes_by_peer() == expected
