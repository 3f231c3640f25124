"""PARAM's basic JSON: a list of calls for each rank, with sizes in elements."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from pytest_recbench.errors import RecbenchError
from pytest_recbench.records.collective_operators import kind_of
from pytest_recbench.records.traces import (
    MAX_GAP,
    POINT_TO_POINT,
    ROOTED,
    Call,
    Imported,
    Membership,
    RankCalls,
    dtype_name,
    require_replayable_length,
)
from pytest_recbench.units import plural

_FLUSH = "batch_isend_irecv"
"""It has no tensors. It issues the sends and receives before it that have `use_batch`."""


def read_param_trace(entries: Sequence[Mapping[str, Any]]) -> Imported:
    imported = Imported(RankCalls())
    names = [str(entry.get("comms", "")).lower() for entry in entries]
    has_waits = "wait" in names
    # Where the trace has no waits, each call gets one.
    require_replayable_length(len(entries) * (1 if has_waits else 2))
    groups: dict[str, Membership] = {}
    pending: dict[str, list[int]] = defaultdict(list)
    batch: list[int] = []
    awaited: set[int] = set()
    previous_start = None

    def gap_before(entry: Mapping[str, Any]) -> float:
        nonlocal previous_start
        if (start := entry.get("startTime_ns")) is None:
            return 0.0
        elapsed = 0 if previous_start is None else int(start) - previous_start
        previous_start = int(start)
        return min(MAX_GAP, max(0, elapsed) / 1e9)

    def wait_for(positions: list[int], entry: Mapping[str, Any]) -> None:
        for position in sorted(set(positions) - awaited):
            imported.part.wait(position, gap=gap_before(entry))
        awaited.update(positions)

    for index, (name, entry) in enumerate(zip(names, entries, strict=True)):
        group, request = _group(entry, groups), str(entry.get("req"))
        if name == "wait":
            for due in list(pending) if entry.get("req") is None else [request]:
                wait_for(pending.pop(due, []), entry)
        elif name == _FLUSH:
            if has_waits:
                pending[request] += batch
            else:
                wait_for(batch, entry)
            batch = []
        elif name != "init" and "compute" not in entry:
            try:
                call = _call(name, entry, group)
            except RecbenchError as error:
                raise RecbenchError(f"entry {index}: {error}") from None
            call.node, call.gap = index, gap_before(entry)
            position = imported.part.add(call, group)
            if not group.ranks and entry.get("world_size"):
                imported.world_size = imported.world_size or int(entry["world_size"])
            if entry.get("use_batch"):
                batch.append(position)
            if has_waits or entry.get("use_batch") or name in ("isend", "irecv"):
                pending[request].append(position)
            else:
                imported.part.wait(position)
    if computing := sum("compute" in entry for entry in entries):
        imported.notes.append(f"{plural(computing, 'compute kernel')} in the trace left out")
    return imported


def _group(entry: Mapping[str, Any], known: dict[str, Membership]) -> Membership:
    name = str(entry.get("pg_id") or 0)
    if ranks := entry.get("global_ranks"):
        known[name] = Membership(name=name, ranks=ranks)
    return known.get(name, Membership(name=name))


def _call(name: str, entry: Mapping[str, Any], group: Membership) -> Call:
    kind = kind_of(f"c10d::{name}")
    if kind is None:
        raise RecbenchError(f"`comms` is {name!r}, which is no collective that can be replayed")
    if kind == "barrier":
        return Call(op=kind)
    needed = ["in_msg_size", "out_msg_size", "dtype"]
    peer = {"send": "dst_rank", "recv": "src_rank"}.get(kind)
    if peer:
        needed.append(peer)
    elif kind == "all_to_all" and name.endswith("v"):
        needed += ["in_split", "out_split"]
    if lacking := [key for key in needed if entry.get(key) is None]:
        raise RecbenchError(f"{name} lacks {', '.join(lacking)}")

    def within_group(given: int | str) -> int:
        rank = int(given)
        if group.ranks and rank not in group.ranks:
            raise RecbenchError(f"{name} names rank {rank}, which is not in its group")
        return group.ranks.index(rank) if group.ranks else rank

    call = Call(
        op=kind,
        dtype=dtype_name(entry["dtype"]),
        input=0 if kind == "recv" else entry["in_msg_size"],
        output=0 if kind == "send" else entry["out_msg_size"],
        input_splits=entry.get("in_split") or [],
        output_splits=entry.get("out_split") or [],
    )
    if kind in ROOTED:
        call.root = 0 if entry.get("root") is None else within_group(entry["root"])
    elif kind in POINT_TO_POINT and peer:
        call.peer = within_group(entry[peer])
    return Call.model_validate(dict(call))
