"""The step behind the `replay` fixture, which issues the collectives of a recorded trace."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist
from pydantic import BaseModel

from pytest_recbench.errors import RecbenchError, UnsupportedError
from pytest_recbench.rank.state import BuiltInStep, TestState
from pytest_recbench.rank.world import World, check_fits
from pytest_recbench.records.traces import ITEM_SIZES, POINT_TO_POINT, Call, Trace, schedule
from pytest_recbench.workloads.collectives.exchanges import Works, newest, wait_for
from pytest_recbench.workloads.collectives.formats.reading import read_trace
from pytest_recbench.workloads.collectives.subgroups import GroupMaker

_NOT_ON_GLOO = ("int16", "float8_e4m3fn", "float8_e5m2")
Moves = Sequence[tuple[int, bool]]
"""Pairs of a call's position, and whether to wait for that call (True) or issue it (False)."""


class _Share(BaseModel):
    """One rank's part of a trace, or the reason why the trace cannot be replayed."""

    calls: list[Call] = []
    steps: int = 1
    groups: list[list[int]] = []
    digest: str = ""
    notes: list[str] = []
    problem: str | None = None
    unsupported: str | None = None


class ReplayStep(BuiltInStep):
    """Each call replays the trace's next step: its collectives, its waits and, if asked, gaps."""

    def __init__(self, state: TestState, maker: GroupMaker) -> None:
        world = state.world
        share = _own_share(state)
        state.usage.digests["trace"], state.cycle = share.digest, share.steps
        state.notes += share.notes
        groups = [maker.group(members) for members in share.groups]
        self._steps = schedule(share.calls, share.steps)
        tensors = _tensors(share.calls, [move for step in self._steps for move in step], world)
        self._issuers = {
            position: _issuer(call, *pair, groups[call.group], share.groups[call.group])
            for position, pair in tensors.items()
            if (call := share.calls[position])
        }
        self._in_flight: dict[int, list[dist.Work | None]] = {}
        self._next = 0
        self._device, self._overslept = world.device, 0.0
        self._gaps = _gaps(share.calls) if state.usage.view.gaps else {}

    def __call__(self) -> None:
        batch: dict[int, dist.P2POp] = {}
        self._overslept = 0.0
        for position, is_wait in self._steps[self._next]:
            issuer = self._issuers[position]
            before, after = self._gaps.get((position, is_wait), (0.0, 0.0))
            is_message = isinstance(issuer, dist.P2POp) and not is_wait
            if batch and not (is_message and _same_group(issuer, batch)):
                self._send(batch)
            if before:
                self._pause(before)
            if is_wait:
                works = self._in_flight.pop(position)
                while works:  # emptied, since a batch shares the list and gloo waits only once
                    wait_for([works.pop()])
            elif isinstance(issuer, dist.P2POp):
                batch[position] = issuer
            else:
                self._in_flight[position] = [issuer()]
            if after:
                if batch:
                    self._send(batch)
                self._pause(after)
        if batch:
            self._send(batch)
        self._next = (self._next + 1) % len(self._steps)

    def _pause(self, seconds: float) -> None:
        """Sleep where the model computed. Any overshoot is taken off the step's next sleep."""
        self._device.wait_for_stream()  # A wait for NCCL holds up only the stream.
        due = time.perf_counter() + seconds - self._overslept
        if seconds > self._overslept:
            time.sleep(seconds - self._overslept)
        self._overslept = time.perf_counter() - due

    def _send(self, batch: dict[int, dist.P2POp]) -> None:
        """Issue the sends and recvs as one batch, or NCCL would block a send on a later recv."""
        works: Works = dist.batch_isend_irecv(list(batch.values()))
        each = (
            [[work] for work in works] if len(works) == len(batch) else [list(works)] * len(batch)
        )
        self._in_flight.update(zip(batch, each, strict=True))
        batch.clear()


def _gaps(calls: Sequence[Call]) -> dict[tuple[int | None, bool], tuple[float, float]]:
    """Return the seconds to sleep before and after each (position, is_wait) of the schedule."""
    return {
        (call.entry, True) if call.op == "wait" else (position, False): (call.gap, call.gap_after)
        for position, call in reversed(list(enumerate(calls)))  # Of two waits, the first counts.
    }


def _same_group(message: object, batch: dict[int, dist.P2POp]) -> bool:
    return getattr(message, "group", None) is next(iter(batch.values())).group


def _own_share(state: TestState) -> _Share:
    """Return this rank's part of the trace. Rank 0 reads it, and scatters parts or an error."""
    path, world = state.usage.view.trace, state.world
    if path is None:
        raise RecbenchError('replay needs a trace: @pytest.mark.recbench(trace="path/to/it")')
    gaps, shares = state.usage.view.gaps, []
    if gaps and state.usage.settings.cuda_graph:
        raise RecbenchError("gaps are sleeps, which a CUDA graph does not hold; drop cuda_graph")
    if world.rank == 0 or not world.has_peers:
        try:
            trace, notes = read_trace(path, world.size)
            if gaps and not any(c.gap or c.gap_after for calls in trace.ranks for c in calls):
                raise RecbenchError(
                    f"gaps: {path.name} has no times. Record it again with --recbench-record"
                )
            common = _Share(
                steps=trace.steps,
                groups=trace.groups,
                digest=trace.digest(gaps=gaps),
                notes=notes,
                unsupported=_unsupported_by_gloo(trace) if world.device.backend == "gloo" else None,
            )
            shares = [common.model_copy(update={"calls": calls}) for calls in trace.ranks]
        except RecbenchError as error:
            shares = [_Share(problem=str(error))] * world.size
    share = _Share.model_validate_json(world.scatter([one.model_dump_json() for one in shares]))
    if share.problem:
        raise RecbenchError(share.problem)
    if share.unsupported:
        raise UnsupportedError(f"gloo cannot replay {path.name}: {share.unsupported}")
    return share


def _unsupported_by_gloo(trace: Trace) -> str | None:
    """Describe the first call that gloo cannot run, if there is one."""
    for position, call in (item for calls in trace.ranks for item in enumerate(calls)):
        if call.dtype in _NOT_ON_GLOO:
            return f"entry {position} is {call.op} of {call.dtype}"
        if call.op == "all_gather" and len(set(call.output_splits)) > 1:
            return f"entry {position} is an all_gather of uneven sizes"
    return None


def _tensors(
    calls: Sequence[Call], moves: Moves, world: World
) -> dict[int, tuple[torch.Tensor, torch.Tensor]]:
    """Allocate each call's input and output. Calls never in flight together share memory."""
    slot_of: dict[int, int] = {}
    free: list[int] = []
    slots: list[list[int]] = []
    for position, is_wait in moves:
        if is_wait:
            free.append(slot_of[position])
            continue
        if not free:
            free.append(len(slots))
            slots.append([0, 0])
        slot = slot_of[position] = free.pop()
        slots[slot] = list(map(max, slots[slot], _bytes(calls[position])))
    check_fits({"buffers": sum(map(sum, slots))}, world, "Replay it on larger devices")
    memory = [
        [torch.zeros(size, dtype=torch.uint8, device=world.device.torch) for size in slot]
        for slot in slots
    ]

    def view(position: int, side: int) -> torch.Tensor:
        call = calls[position]
        dtype, size = getattr(torch, call.dtype or "uint8"), _bytes(call)[side]
        buffer = memory[slot_of[position]][side]
        return buffer[:size].view(dtype) if size else buffer.new_empty(0, dtype=dtype)

    return {position: (view(position, 0), view(position, 1)) for position in slot_of}


def _bytes(call: Call) -> tuple[int, int]:
    item = ITEM_SIZES[call.dtype or "uint8"]
    in_place = call.op in ("all_reduce", "reduce", "broadcast")
    return item * (call.input or 0), 0 if in_place else item * (call.output or 0)


def _issuer(
    call: Call,
    given: torch.Tensor,
    output: torch.Tensor,
    group: dist.ProcessGroup | None,
    members: list[int],
) -> Callable[[], dist.Work | None] | dist.P2POp:
    """Return a function that starts the call, or for a send or recv, a `P2POp` to be batched."""
    if call.op in POINT_TO_POINT:
        move, tensor = (dist.isend, given) if call.op == "send" else (dist.irecv, output)
        return dist.P2POp(move, tensor, members[call.peer or 0], group, call.tag)
    root, size = members[call.root or 0], len(members)
    is_root = dist.get_rank() == root
    arguments: tuple[object, ...]
    function = getattr(dist, call.op)
    match call.op:
        case "barrier":
            arguments = ()
        case "all_reduce":
            arguments = (given,)
        case "reduce" | "broadcast":
            arguments = (given, root)
        case "gather":
            arguments = (given, list(output.tensor_split(size)) if is_root else None, root)
        case "scatter":
            arguments = (output, list(given.tensor_split(size)) if is_root else None, root)
        case "all_to_all":
            function = dist.all_to_all_single
            arguments = (output, given, call.output_splits or None, call.input_splits or None)
        case "all_gather" if call.output_splits:
            arguments = (list(output.split(call.output_splits)), given)
        case "reduce_scatter" if call.input_splits:
            arguments = (output, list(given.split(call.input_splits)))
        case "all_gather":
            function = newest("all_gather_single", "all_gather_into_tensor")
            arguments = (output, given)
        case _:
            function = newest("reduce_scatter_single", "reduce_scatter_tensor")
            arguments = (output, given)
    return partial(function, *arguments, group=group, async_op=True)
