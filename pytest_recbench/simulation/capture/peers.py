"""Faking the results of collectives on a simulated rank, whose peers do not exist."""

import base64
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from pytest_recbench._compat import dispatch
from pytest_recbench._compat.fake_distributed import completed_work
from pytest_recbench.rank.instruments.watching import by_name, tensors_in
from pytest_recbench.records.traces import kind_of
from pytest_recbench.simulation.capture.placeholders import (
    LARGE,
    is_placeholder,
    mark_as_placeholder,
)


@dataclass(frozen=True)
class SimulatedCollective:
    """One call of a `c10d` operator."""

    kind: str
    group: dist.ProcessGroup
    arguments: Mapping[str, Any]

    @classmethod
    def of(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "SimulatedCollective":
        arguments = by_name(func, args, kwargs)
        group = dist.ProcessGroup.unbox(arguments["process_group"])
        return cls(str(kind_of(dispatch.operator_name(func))), group, arguments)

    @property
    def inputs(self) -> list[torch.Tensor]:
        return tensors_in([v for name, v in self.arguments.items() if not name.startswith("out")])

    @property
    def outputs(self) -> list[torch.Tensor]:
        named = tensors_in([v for name, v in self.arguments.items() if name.startswith("out")])
        return named or ([] if self.kind in ("send", "gather") else self.inputs)

    def pieces(self, side: str) -> list[torch.Tensor]:
        """Split the `input` or `output` into one tensor for each member of the group."""
        tensors, size = self.inputs if side == "input" else self.outputs, self.group.size()
        if len(tensors) == size:
            return tensors
        rows = self.arguments.get(f"{side}_split_sizes")
        return list(tensors[0].split(rows) if rows else tensors[0].tensor_split(size))

    def bytes_by_peer(self) -> tuple[list[int], list[int]]:
        """Return the bytes sent to and received from each member.

        Both are empty for a collective in which pairs of ranks have no messages of their own.
        """
        size, arguments = self.group.size(), self.arguments
        if self.kind == "all_to_all":
            sent = [piece.nbytes for piece in self.pieces("input")]
            received = [piece.nbytes for piece in self.pieces("output")]
            return sent, received
        if self.kind not in ("send", "recv", "gather", "scatter"):
            return [], []
        other = arguments.get("root_rank", arguments.get("dst", arguments.get("src", 0)))
        message = (self.outputs if self.kind == "scatter" else self.inputs)[0].nbytes
        is_root = "root_rank" in arguments and other == self.group.rank()
        sizes = [message if is_root or peer == other else 0 for peer in range(size)]
        sending = self.kind == "scatter" if is_root else self.kind in ("send", "gather")
        return (sizes, []) if sending else ([], sizes)


class Peers:
    """Fills in the results of collectives for a rank whose peers do not exist.

    Each peer is taken to send what this rank sends to itself. The exception is rank 0's broadcasts
    of integers and bytes, such as its sharding plan. Rank 0 is captured first and keeps those in
    `broadcasts`, and the `Peers` of each later rank plays them back in order.
    """

    def __init__(self, rank: int, broadcasts: Mapping[str, list[str]]) -> None:
        self.broadcasts = {group: list(sent) for group, sent in broadcasts.items()}
        """What rank 0 has sent to each group, such as its plan, for the ranks captured later."""
        self._rank = rank
        self._broadcast_bytes_left = LARGE

    def answer(self, exchange: SimulatedCollective, *, ids_only: bool) -> None:
        """Fill in a collective's outputs. With `ids_only`, no size depends on their values."""
        kind, outputs = exchange.kind, exchange.outputs
        if kind == "broadcast":
            return self._broadcast(exchange)
        if kind in ("barrier", "send") or not outputs:
            return None
        large = sum(tensor.nbytes for tensor in outputs) >= LARGE
        if (
            kind == "recv"
            or not exchange.inputs
            or any(map(is_placeholder, exchange.inputs))
            or (large and (ids_only or outputs[0].is_floating_point()))
        ):
            for tensor in outputs:
                mark_as_placeholder(tensor if large else tensor.zero_())
        elif kind in ("all_reduce", "reduce"):
            summed = exchange.arguments["reduce_op"].op() == int(dist.ReduceOp.SUM)  # type: ignore[call-overload]
            if summed and outputs[0].dtype != torch.bool:
                for tensor in outputs:
                    tensor.mul_(exchange.group.size())
        else:
            divided = kind in ("all_to_all", "reduce_scatter", "scatter")
            own = exchange.pieces("input")[exchange.group.rank()] if divided else exchange.inputs[0]
            pieces = exchange.pieces("output") if kind == "all_to_all" else outputs
            for piece in pieces:
                _fill(piece, own)
        return None

    def _broadcast(self, exchange: SimulatedCollective) -> None:
        """Record rank 0's non-float broadcasts, or play them back on a rank captured later."""
        (tensor, *_), group = exchange.inputs, exchange.group
        from_rank_0 = dist.get_global_rank(group, exchange.arguments["root_rank"]) == 0
        if not from_rank_0 or tensor.is_floating_point() or not tensor.nbytes:
            return
        sent = self.broadcasts.setdefault(group.group_name, [])
        if self._rank == 0:
            self._broadcast_bytes_left -= tensor.nbytes
            if self._broadcast_bytes_left >= 0:
                sent.append(base64.b64encode(tensor.numpy().tobytes()).decode())
        elif sent:
            payload = bytearray(base64.b64decode(sent.pop(0)))
            _fill(tensor, torch.frombuffer(payload, dtype=torch.uint8).view(tensor.dtype))


def _fill(target: torch.Tensor, pattern: torch.Tensor) -> None:
    """Fill `target` with repeats of `pattern`."""
    if not pattern.numel():
        target.zero_()
    elif target.numel():
        repeats = math.ceil(target.numel() / pattern.numel())
        target.copy_(pattern.flatten().repeat(repeats)[: target.numel()].view(target.shape))


def finished(
    func: Any, args: tuple[Any, ...], exchange: SimulatedCollective
) -> tuple[Any, dist.Work]:
    """Return the operator's result, and the completed `Work` that it holds.

    An all-reduce's work carries the outputs, since DDP reads its result from the future.
    """
    work = completed_work(exchange.outputs if exchange.kind == "all_reduce" else [])
    returns = dispatch.schema_of(func).returns
    if not returns:
        return None, work
    if len(returns) == 1:
        return work.boxed(), work
    return (args[0], work.boxed()), work
