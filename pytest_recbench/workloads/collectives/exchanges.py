"""The collectives that can be benchmarked: their tensors, their calls, and checks of their data.

The test values differ by rank and position, so that data in the wrong place is detected.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from pytest_recbench.errors import RecbenchError, UnsupportedError
from pytest_recbench.settings.communication import CollectiveChoice
from pytest_recbench.units import quantity
from pytest_recbench.workloads.collectives.subgroups import Team

_PERIOD = 8191
"""The length after which test values repeat. It is prime, so no usual chunk size is a multiple."""
_LARGEST = 127
"""Every dtype holds whole numbers up to this exactly. Sums stay within it."""
_MOST_ADDENDS = 31
Works = Sequence[dist.Work | None]
# nccl-tests' factors, which make figures comparable with the hardware's at any number of ranks.
_RING_PASSES = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1, "gather": 1, "scatter": 1}
_RING_PASSES |= {"all_to_all": 1, "all_to_all_uneven": 1}


@cache
def _noise() -> torch.Tensor:
    return torch.randint(2**30, (_PERIOD,), generator=torch.Generator("cpu").manual_seed(0))


def signature(rank: int) -> torch.Tensor:
    """Return one period of a rank's test values. None is zero, since outputs start as zeros."""
    return 1 + (_noise() + rank) % _LARGEST


def addend(rank: int, members: Sequence[int]) -> torch.Tensor:
    """Return one period of what a rank contributes to a sum.

    In a large group the ranks take turns to add to each position, so that the sum stays exact.
    """
    turns = math.ceil(len(members) / _MOST_ADDENDS)
    limit = _LARGEST // min(len(members), _MOST_ADDENDS)
    own_turn = (torch.arange(_PERIOD) + members.index(rank)) % turns == 0
    return (1 + (_noise().roll(rank) + rank) % limit) * own_turn


def total(members: Sequence[int]) -> torch.Tensor:
    """Return one period of the sum that a reduction over `members` must give."""
    return torch.stack([addend(rank, members) for rank in members]).sum(0)


def stretch(period: torch.Tensor, start: int, like: torch.Tensor) -> torch.Tensor:
    """Repeat `period` from position `start`, to the length, dtype and device of `like`."""
    one = period.roll(-(start % _PERIOD)).to(like.device, like.dtype)
    return one.repeat(math.ceil(like.numel() / _PERIOD))[: like.numel()]


def bus_factor(name: str, ranks: int) -> float:
    """Return the ratio of bus bandwidth to algorithm bandwidth, as nccl-tests defines it."""
    return _RING_PASSES[name] * (ranks - 1) / ranks if name in _RING_PASSES else 1.0


def newest(name: str, former: str) -> Any:
    """Return `torch.distributed`'s function `name`, or `former` in a release that lacks it."""
    return getattr(dist, name if hasattr(dist, name) else former)


@dataclass(frozen=True)
class _Piece:
    """Part of a tensor, and the values that belong in it."""

    tensor: torch.Tensor
    source: int | None
    """The rank whose values are expected, or None for the group's sum."""
    start: int = 0


class Exchange:
    """One collective with its own tensors, which can be issued again and again, and verified.

    `size` is that of the larger of a rank's two buffers, as in nccl-tests.
    """

    issue: Callable[[bool], Works]
    """Starts the collective. Its argument is `async_op`."""

    def __init__(
        self, choice: CollectiveChoice, size: int, dtype: torch.dtype, team: Team, device: Any
    ) -> None:
        self.name, self._choice, self._team = choice.name, choice, team
        self._dtype, self._device, self._count = dtype, device, size // dtype.itemsize
        self._input = self._new(0)
        self._arriving: list[_Piece] = []
        if (choice.root or 0) >= team.size:
            raise RecbenchError(f"collective.root={choice.root}, in a group of {team.size} ranks")
        if self.name in ("ping_pong", "send_recv") and team.size < 2:
            raise UnsupportedError(f"{self.name} needs at least 2 ranks in a group")
        self._root = team.members[choice.root or 0]
        self._reducing = "reduce" in self.name
        pieces = team.size if self.name in _RING_PASSES and self.name != "all_reduce" else 1
        self._chunk = self._count // pieces
        if not self._chunk and self.name != "barrier":
            least = quantity(pieces * dtype.itemsize, "B")
            raise RecbenchError(f"size={size} is too small for {self.name}: it needs {least} here")
        self.bytes = self._chunk * pieces * dtype.itemsize * (2 if self.name == "ping_pong" else 1)
        self.issue = getattr(self, f"_{self.name}")() if team.group else lambda _: ()

    def load(self) -> None:
        """Zero the outputs and fill the input with test values, ready for `verify`."""
        for piece in self._arriving:
            piece.tensor.zero_()
        if self._input.numel():
            rank, members = self._team.rank, self._team.members
            period = addend(rank, members) if self._reducing else signature(rank)
            self._input.copy_(stretch(period, 0, self._input))

    def verify(self) -> None:
        """Raise unless the expected values have arrived, after `load` and one call."""
        for piece in self._arriving:
            summed = piece.source is None
            period = total(self._team.members) if piece.source is None else signature(piece.source)
            expected = stretch(period, piece.start, piece.tensor)
            if not torch.equal(piece.tensor, expected):
                wrong = (piece.tensor != expected).nonzero().flatten()
                at = int(wrong[0])
                raise RecbenchError(
                    f"{self.name} delivered wrong data: {len(wrong):,} of the {len(expected):,} "
                    f"values {'of the sum' if summed else f'from rank {piece.source}'} differ. "
                    f"Number {at:,} is {piece.tensor[at].item():g}, and should be "
                    f"{expected[at].item():g}"
                )
        self._input.zero_()  # nonzero values would overflow under repeated in-place sums

    def _new(self, count: int) -> torch.Tensor:
        return torch.zeros(count, dtype=self._dtype, device=self._device)

    def _gathered_output(self, counts: list[int], starts: list[int]) -> torch.Tensor:
        """Allocate an output that expects `counts[i]` values of member i, from `starts[i]` on."""
        output = self._new(sum(counts))
        self._arriving = list(map(_Piece, output.split(counts), self._team.members, starts))
        return output

    def _all_reduce(self) -> Callable[[bool], Works]:
        self._input = tensor = self._new(self._count)
        self._arriving, group = [_Piece(tensor, None)], self._team.group
        return lambda queued: (dist.all_reduce(tensor, group=group, async_op=queued),)

    def _reduce(self) -> Callable[[bool], Works]:
        self._input = tensor = self._new(self._count)
        root, group = self._root, self._team.group
        self._arriving = [_Piece(tensor, None)] if self._team.rank == root else []
        return lambda queued: (dist.reduce(tensor, root, group=group, async_op=queued),)

    def _broadcast(self) -> Callable[[bool], Works]:
        self._input = tensor = self._new(self._count)
        root, group = self._root, self._team.group
        self._arriving = [_Piece(tensor, root)]
        return lambda queued: (dist.broadcast(tensor, root, group, queued),)

    def _all_gather(self) -> Callable[[bool], Works]:
        self._input = given = self._new(self._chunk)
        size, group = self._team.size, self._team.group
        output = self._gathered_output([self._chunk] * size, [0] * size)
        call = newest("all_gather_single", "all_gather_into_tensor")
        return lambda queued: (call(output, given, group, queued),)

    def _reduce_scatter(self) -> Callable[[bool], Works]:
        self._input = given = self._new(self._chunk * self._team.size)
        output, group = self._new(self._chunk), self._team.group
        self._arriving = [_Piece(output, None, self._team.position * self._chunk)]
        call = newest("reduce_scatter_single", "reduce_scatter_tensor")
        return lambda queued: (call(output, given, group=group, async_op=queued),)

    def _all_to_all(self) -> Callable[[bool], Works]:
        size, group, chunk = self._team.size, self._team.group, self._chunk
        self._input = given = self._new(chunk * size)
        output = self._gathered_output([chunk] * size, [self._team.position * chunk] * size)
        return lambda queued: (dist.all_to_all_single(output, given, None, None, group, queued),)

    def _all_to_all_uneven(self) -> Callable[[bool], Works]:
        """Mimic table-wise embeddings: each rank sends all peers one size, which varies by rank."""
        size, group, position = self._team.size, self._team.group, self._team.position
        skew = self._choice.skew or 3.0
        weights = [1 + (skew - 1) * at / max(1, size - 1) for at in range(size)]
        taken = [int(self._chunk * size * weight / sum(weights)) for weight in weights]
        taken[-1] += self._chunk * size - sum(taken)
        sent = [taken[position]] * size
        self._input = given = self._new(sum(sent))
        output = self._gathered_output(taken, [position * count for count in taken])
        return lambda queued: (dist.all_to_all_single(output, given, taken, sent, group, queued),)

    def _gather(self) -> Callable[[bool], Works]:
        self._input = given = self._new(self._chunk)
        size, root, group, outputs = self._team.size, self._root, self._team.group, None
        if self._team.rank == root:
            outputs = list(self._gathered_output([self._chunk] * size, [0] * size).chunk(size))
        return lambda queued: (dist.gather(given, outputs, root, group, queued),)

    def _scatter(self) -> Callable[[bool], Works]:
        output, root, group, inputs = self._new(self._chunk), self._root, self._team.group, None
        self._arriving = [_Piece(output, root, self._team.position * self._chunk)]
        if self._team.rank == root:
            self._input = self._new(self._chunk * self._team.size)
            inputs = list(self._input.chunk(self._team.size))
        return lambda queued: (dist.scatter(output, inputs, root, group, queued),)

    def _barrier(self) -> Callable[[bool], Works]:
        group = self._team.group
        return lambda queued: (dist.barrier(group, queued),)

    def _send_recv(self) -> Callable[[bool], Works]:
        """Send to the next rank and receive from the previous one, on all ranks at once."""
        members, position, group = self._team.members, self._team.position, self._team.group
        self._input, output = self._new(self._count), self._new(self._count)
        self._arriving = [_Piece(output, members[position - 1])]
        both = [
            dist.P2POp(dist.irecv, output, members[position - 1], group),
            dist.P2POp(dist.isend, self._input, members[(position + 1) % len(members)], group),
        ]
        return lambda queued: _wait_unless_queued(queued, dist.batch_isend_irecv(both))

    def _ping_pong(self) -> Callable[[bool], Works]:
        """Send from the group's first rank to its last, and back."""
        first, *_, last = self._team.members
        if self._team.rank not in (first, last):
            return lambda _: ()
        peer, group = first + last - self._team.rank, self._team.group
        self._input, output = self._new(self._count), self._new(self._count)
        self._arriving = [_Piece(output, peer)]
        moves = [(dist.send, self._input), (dist.recv, output)]
        if self._team.rank == last:
            moves.reverse()

        def round_trip(_: bool) -> Works:
            for move, tensor in moves:
                move(tensor, peer, group)
            return ()

        return round_trip


def wait_for(works: Works) -> None:
    for work in works:
        if work is not None:
            work.wait()


def _wait_unless_queued(queued: bool, works: Works) -> Works:
    if queued:
        return works
    wait_for(works)
    return ()
