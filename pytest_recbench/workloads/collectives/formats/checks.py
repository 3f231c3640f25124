"""Checking that the ranks' calls in a trace match, so that replaying it cannot deadlock."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from pytest_recbench.errors import RecbenchError
from pytest_recbench.records.traces import (
    ITEM_SIZES,
    POINT_TO_POINT,
    ROOTED,
    Call,
    Trace,
    require_replayable_length,
    schedule,
)
from pytest_recbench.units import name_ranks


@dataclass(frozen=True)
class _Place:
    """A call, and where it stands in its rank's list."""

    rank: int
    position: int
    call: Call

    def __str__(self) -> str:
        node = "" if self.call.node is None else f", {self.call.node} in its file"
        return f"rank {self.rank}'s entry {self.position} ({self.call.op}{node})"


Meeting = list[_Place]
"""The calls that complete together: one collective on each member, or a send and its recv."""


def check_trace(trace: Trace) -> None:
    """Raise if the trace is malformed, or if replaying it would deadlock."""
    if not any(trace.ranks):
        raise RecbenchError("it holds no communication")
    require_replayable_length(sum(map(len, trace.ranks)))
    for number, members in enumerate(trace.groups):
        if not members or len(set(members)) < len(members) or max(members) >= len(trace.ranks):
            raise RecbenchError(f"group {number} is no set of its {len(trace.ranks)} ranks")
    for rank, calls in enumerate(trace.ranks):
        for position, call in enumerate(calls):
            if problem := _problem(trace, rank, position):
                raise RecbenchError(f"{_Place(rank, position, call)} {problem}")
    meetings = _meetings(trace)
    for meeting in meetings:
        _check_agreement(meeting)
    _check_progress(trace, meetings)


def _problem(trace: Trace, rank: int, position: int) -> str | None:
    """Return what is wrong with one call on its own, or None."""
    calls = trace.ranks[rank]
    call = calls[position]
    if not (calls[position - 1].step if position else 0) <= call.step < trace.steps:
        return "is out of the order of steps"
    if call.op == "wait":
        earlier = call.entry is not None and call.entry < position
        return None if earlier and calls[call.entry or 0].op != "wait" else "is for no earlier call"
    if call.group >= len(trace.groups) or rank not in (members := trace.groups[call.group]):
        return f"is on group {call.group}, which that rank is not in"
    if call.op == "barrier":
        return None
    if call.input is None or call.output is None:
        return "lacks its sizes"
    if call.dtype not in ITEM_SIZES:
        return f"has the unknown dtype {call.dtype!r}" if call.dtype else "lacks its dtype"
    if call.op in ROOTED and (call.root is None or call.root >= len(members)):
        return "lacks a root within its group"
    if call.op in POINT_TO_POINT and (
        call.peer is None or call.peer >= len(members) or members[call.peer] == rank
    ):
        return "lacks a peer within its group"
    for splits, total in ((call.input_splits, call.input), (call.output_splits, call.output)):
        if splits and (len(splits), sum(splits)) != (len(members), total):
            return (
                f"has {len(splits)} splits that add up to {sum(splits):,}, for {len(members)} "
                f"ranks and {total:,} elements"
            )
    return None


def _meetings(trace: Trace) -> list[Meeting]:
    """Match up the ranks' calls in order, by group and channel. Raise if one has no match."""
    queues: dict[Hashable, dict[int, list[_Place]]] = {}
    for rank, calls in enumerate(trace.ranks):
        for position, call in enumerate(calls):
            if call.op == "wait":
                continue
            members, channel = trace.groups[call.group], None
            if call.op in POINT_TO_POINT:
                peer = members[call.peer or 0]
                members = [rank, peer] if call.op == "send" else [peer, rank]
                channel = (*members, call.tag)
            if (key := (call.group, channel)) not in queues:
                queues[key] = {member: [] for member in members}
            queues[key][rank].append(_Place(rank, position, call))
    meetings = []
    for by_rank in queues.values():
        longest = max(by_rank.values(), key=len)
        shortest = min(map(len, by_rank.values()))
        meetings += [list(places) for places in zip(*by_rank.values(), strict=False)]
        if shortest < len(longest):
            # A call that is missing in the middle shows first as a disagreement, at its place.
            for meeting in meetings:
                _check_agreement(meeting)
            absent = name_ranks(rank for rank, places in by_rank.items() if len(places) == shortest)
            raise RecbenchError(f"it would deadlock: {longest[shortest]} has no match on {absent}")
    return meetings


def _check_agreement(meeting: Meeting) -> None:
    """Raise unless the matched calls agree on the operation, dtype, root and sizes."""
    first, size = meeting[0], len(meeting)
    fields = ("dtype",) if first.call.op == "send" else ("op", "dtype", "root")
    for place in meeting[1:]:
        for field in fields:
            wanted, found = getattr(first.call, field), getattr(place.call, field)
            if wanted != found:
                what = "" if field == "op" else f" with {field} {found} instead of {wanted}"
                raise RecbenchError(f"it would deadlock: {first} meets {place}{what}")
    if first.call.op == "barrier":
        return
    sent, taken = zip(*(_shares(place, at, size) for at, place in enumerate(meeting)), strict=True)
    for source, sender in enumerate(meeting):
        for target, receiver in enumerate(meeting):
            given, expected = sent[source][target], taken[target][source]
            if None not in (given, expected) and given != expected:
                raise RecbenchError(
                    f"sizes differ: {sender} sends {given:,} elements to {receiver}, "
                    f"which expects {expected:,}"
                )


_Shares = Sequence[int | None]


def _shares(place: _Place, at: int, size: int) -> tuple[_Shares, _Shares]:
    """Return how many elements the call sends to each member, and expects from each.

    None stands where nothing travels.
    """
    call = place.call
    given, taken, nothing = call.input or 0, call.output or 0, [None] * size

    def split(total: int, splits: list[int]) -> _Shares:
        if not splits and total % size:
            raise RecbenchError(f"{place} lacks splits, and {size} ranks cannot share {total:,}")
        return splits or [total // size] * size

    match call.op:
        case "all_to_all":
            return split(given, call.input_splits), split(taken, call.output_splits)
        case "all_gather":
            return [given] * size, split(taken, call.output_splits)
        case "reduce_scatter":
            return split(given, call.input_splits), [taken] * size
        case "gather":
            return [given] * size, split(taken, []) if at == call.root else nothing
        case "scatter":
            return split(given, []) if at == call.root else nothing, [taken] * size
        case "send":
            return [given] * size, nothing
        case "recv":
            return nothing, [taken] * size
        case _:
            return [given] * size, [given] * size


def _check_progress(trace: Trace, meetings: list[Meeting]) -> None:
    """Simulate the order of the ranks' calls and waits, and raise if any rank blocks for ever."""
    number = {(p.rank, p.position): n for n, meeting in enumerate(meetings) for p in meeting}
    absent = [{place.rank for place in meeting} for meeting in meetings]
    moves = [[m for step in schedule(calls, trace.steps) for m in step] for calls in trace.ranks]
    reached = [0] * len(moves)
    waiting: dict[int, list[int]] = defaultdict(list)
    runnable = list(range(len(moves)))
    while runnable:
        rank = runnable.pop()
        while reached[rank] < len(moves[rank]):
            position, is_wait = moves[rank][reached[rank]]
            absent[meeting := number[rank, position]].discard(rank)
            if not absent[meeting]:
                runnable += waiting.pop(meeting, [])
            elif is_wait:
                waiting[meeting].append(rank)
                break
            reached[rank] += 1
    stuck = [
        f"{place} waits for {name_ranks(absent[meeting])}"
        for meeting, ranks in waiting.items()
        for place in meetings[meeting]
        if place.rank == ranks[0]
    ]
    if stuck:
        raise RecbenchError(f"it would deadlock: {', while '.join(sorted(stuck)[:4])}")
