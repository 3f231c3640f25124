"""Reading a file, an archive or a folder into one checked trace.

It takes recbench's own traces, PyTorch's execution traces, and PARAM's basic JSON.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pytest_recbench.errors import RecbenchError
from pytest_recbench.records.files import check_format, read_documents
from pytest_recbench.records.traces import (
    MAX_GAP,
    POINT_TO_POINT,
    ROOTED,
    TRACE_FORMAT,
    Call,
    Imported,
    Membership,
    RankCalls,
    Trace,
    assemble,
    dtype_name,
    kind_of,
    require_replayable_length,
)
from pytest_recbench.units import name_ranks, plural
from pytest_recbench.workloads.collectives.formats.checks import check_trace
from pytest_recbench.workloads.collectives.formats.execution import read_execution_trace

_FLUSH = "batch_isend_irecv"
"""PARAM's entry that issues the earlier sends and recvs marked `use_batch`. It has no tensors."""


def read_param_trace(entries: Sequence[Mapping[str, Any]]) -> Imported:
    """Convert PARAM's basic JSON: one rank's list of calls, with sizes in elements."""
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


def read_trace(path: Path, world_size: int) -> tuple[Trace, list[str]]:
    """Return a trace that `world_size` ranks can replay, and notes about it for the user."""
    files = [(name, _read(name, document)) for name, document in read_documents(path)]
    notes: list[str] = []
    try:
        if own := [file for _, file in files if isinstance(file, Trace)]:
            if len(files) > 1:
                raise RecbenchError(
                    f"it holds {len(files)} traces; name one, such as {files[0][0]}"
                )
            trace = own[0]
            _require_size(len(trace.ranks), world_size)
        else:
            imported = [(name, file) for name, file in files if isinstance(file, Imported)]
            trace = _join(imported, world_size, notes)
        check_trace(trace)
    except RecbenchError as error:
        raise RecbenchError(f"cannot replay {path}: {'. '.join([str(error), *notes])}") from None
    return trace, notes


def _read(name: str, document: Any) -> Trace | Imported:
    try:
        if isinstance(document, list):
            return read_param_trace(document)
        if isinstance(document, Mapping) and "nodes" in document:
            return read_execution_trace(document)
        if isinstance(document, Mapping) and document.get("kind") == "trace":
            check_format("it", document, TRACE_FORMAT)
            return Trace.model_validate(document)
    except RecbenchError as error:
        raise RecbenchError(f"cannot replay {name}: {error}") from None
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise RecbenchError(f"{name} is damaged at {where}: {problem['msg']}") from None
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise RecbenchError(f"{name} is damaged, or of an unknown schema: {error!r}") from None
    profile = isinstance(document, Mapping) and "traceEvents" in document
    raise RecbenchError(
        f"{name} is {'a profiler trace' if profile else 'no trace'}. Replay takes what "
        "--recbench-record writes, PyTorch execution traces, and PARAM's basic JSON"
    )


def _require_size(recorded: int, world_size: int) -> None:
    if recorded != world_size:
        raise RecbenchError(
            f"it was recorded on {plural(recorded, 'rank')}, and this test has {world_size}. "
            f"Set world_size={recorded}"
        )


def _join(files: list[tuple[str, Imported]], world_size: int, notes: list[str]) -> Trace:
    """Combine the ranks' files into one trace, adding to `notes`. A lone file serves all ranks."""
    stated = next((file.world_size for _, file in files if file.world_size), None)
    _require_size(stated or (len(files) if len(files) > 1 else world_size), world_size)
    notes += dict.fromkeys(note for _, file in files for note in file.notes)
    if len(files) == 1 and world_size > 1:
        notes.append("The trace is one rank's, so every rank makes its calls")
        parts = [files[0][1].part] * world_size
    else:
        by_rank = _by_rank(files)
        if lacking := set(range(world_size)) - by_rank.keys():
            raise RecbenchError(f"it has no file for {name_ranks(lacking)}")
        _require_size(len(by_rank), world_size)
        parts = [by_rank[rank].part for rank in range(world_size)]
    require_replayable_length(sum(len(part.calls) for part in parts))
    # A profiler's first and last steps are often empty. Silent steps between others are real,
    # as under gradient accumulation.
    calls = [call for _, file in files for call in file.part.calls]
    first = min((call.step for call in calls), default=0)
    for call in calls:
        call.step -= first
    return assemble(parts, 1 + max((call.step for call in calls), default=0))


def _by_rank(files: list[tuple[str, Imported]]) -> dict[int, Imported]:
    names: dict[int, str] = {}
    by_rank = {}
    for name, file in files:
        numbers = re.findall(r"rank\D?(\d+)", name) or re.findall(r"\d+", name.split(".json")[0])
        rank = 0 if len(files) == 1 else file.rank
        if rank is None and not numbers:
            raise RecbenchError(f"{name} does not say whose it is; name it as in rank0.json")
        rank = int(numbers[-1]) if rank is None else rank
        if names.setdefault(rank, name) != name:
            raise RecbenchError(f"{names[rank]} and {name} are both of rank {rank}")
        by_rank[rank] = file
    return by_rank
