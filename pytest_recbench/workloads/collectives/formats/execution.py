"""Reading PyTorch's execution traces, from `torch.profiler.ExecutionTraceObserver`.

A `c10d::` node has a call's arguments. NCCL adds a `record_param_comms` node beneath it, with
the group and a sequence number, and another for each wait. gloo adds neither.
"""

import bisect
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pytest_recbench.errors import RecbenchError
from pytest_recbench.records.traces import (
    POINT_TO_POINT,
    ROOTED,
    Call,
    Imported,
    Membership,
    RankCalls,
    TensorFacts,
    describe,
    dtype_name,
    kind_of,
)

_RECORD = "record_param_comms"
_NOT_CALLS = ("wait", "init", "coalesced", "split")


@dataclass(frozen=True)
class _Node:
    """One node of a PyTorch execution trace, whichever version of the schema wrote it."""

    id: int
    name: str
    parent: int
    schema: str
    values: list[Any]
    shapes: list[Any]
    types: list[str]

    @classmethod
    def of(cls, raw: Mapping[str, Any]) -> "_Node":
        inputs = raw.get("inputs", [])
        if isinstance(inputs, dict):
            attributes = {item["name"]: item["value"] for item in raw.get("attrs", [])}
            parent, schema = raw.get("ctrl_deps", 0), attributes.get("op_schema", "")
            columns = [inputs[key] for key in ("values", "shapes", "types")]
        else:  # before schema 1.0.2
            parent, schema = raw.get("parent", 0), raw.get("op_schema", "")
            columns = [inputs, raw.get("input_shapes", []), raw.get("input_types", [])]
        return cls(int(raw["id"]), raw["name"], parent, schema, *columns)


@dataclass(frozen=True)
class _Record:
    """The fields of a `record_param_comms` node."""

    sequence: str
    group: str
    rank: int
    name: str

    @classmethod
    def of(cls, node: _Node) -> "_Record":
        # Tensors come first, for the calls that have any.
        at = node.types.index("String")
        sequence, group, rank, name = node.values[at - 3 : at + 1]
        return cls(str(sequence), str(group[0] if isinstance(group, list) else group), rank, name)


def read_execution_trace(document: Mapping[str, Any]) -> Imported:
    nodes = sorted(map(_Node.of, document["nodes"]), key=lambda node: node.id)
    groups = _Groups(nodes)
    calls = {node.id: node for node in nodes if node.name.startswith("c10d::")}
    calls = {id_: node for id_, node in calls.items() if kind_of(node.name)}
    records = {node.id: _Record.of(node) for node in nodes if node.name == _RECORD}
    beneath = _records_by_call(nodes, calls, records)
    starts = [node.id for node in nodes if node.name.startswith("ProfilerStep#")]

    imported = Imported(RankCalls(), world_size=groups.world_size)
    pending: dict[tuple[str, str], int] = {}
    for node in nodes:
        step = max(0, bisect.bisect(starts, node.id) - 1)
        if node.id in calls:
            record = beneath.get(node.id)
            try:
                arguments = dict(_arguments(node))
                call, group = describe(node.name, arguments), groups.of(record)
            except RecbenchError as error:
                raise RecbenchError(f"node {node.id}: {error}") from None
            call.step, call.node = step, node.id
            position = imported.part.add(call, group)
            _learn_rank(imported, call, group, record)
            if arguments.get("async_op") is False:
                imported.part.wait(position, step)
            elif record:
                pending[record.sequence, record.group] = position
        elif (record := records.get(node.id)) and record.name == "wait":
            # Older waits name no group. Some are for calls from before the trace began.
            matches = [key for key in pending if key[0] == record.sequence]
            if exact := [key for key in matches if key[1] == record.group] or matches:
                imported.part.wait(pending.pop(exact[0]), step)
    return imported


def _records_by_call(
    nodes: list[_Node], calls: Mapping[int, _Node], records: Mapping[int, _Record]
) -> dict[int, _Record]:
    """Map the id of each `c10d::` node to the first record beneath it."""
    parents = {node.id: node.parent for node in nodes}
    beneath: dict[int, _Record] = {}
    for id_, record in records.items():
        if record.name in _NOT_CALLS:
            continue
        above = parents[id_]
        while above in records and above < id_:
            above, id_ = parents[above], above
        if above not in calls:
            raise RecbenchError(
                f"node {id_}: {record.name} lacks the c10d operator that holds its sizes and root. "
                "Record it with torch 2 or later"
            )
        beneath.setdefault(above, record)
    return beneath


def _learn_rank(imported: Imported, call: Call, group: Membership, record: _Record | None) -> None:
    """Set the trace's own rank and world size, where this call reveals them."""
    if not group.ranks and call.input_splits:
        imported.world_size = imported.world_size or len(call.input_splits)
    # In rooted and point-to-point calls, `record.rank` holds the root or the peer instead.
    if record and call.op not in (*ROOTED, *POINT_TO_POINT):
        imported.rank = group.ranks[record.rank] if group.ranks else record.rank


class _Groups:
    """The process groups that an execution trace names, and their members where it lists them."""

    def __init__(self, nodes: list[_Node]) -> None:
        self._known: dict[str, Membership] = {}
        self._unlisted: set[str] = set()
        self.world_size: int | None = None
        listing = next((node for node in nodes if "process_group:init" in node.name), None)
        try:
            listed = json.loads(listing.values[0]) if listing else []
        except ValueError:  # torch cuts a long one short
            listed = []
        for group in listed:
            ranks = tuple(map(int, group.get("ranks") or ()))
            self.world_size = self.world_size or group.get("group_size") or len(ranks)
            everyone = ranks == tuple(range(self.world_size or 0))
            membership = Membership(name=str(group["pg_name"]), ranks=() if everyone else ranks)
            for key in ("pg_name", "uid", "backend_id"):
                if key in group:
                    self._known.setdefault(str(group[key]), membership)

    def of(self, record: _Record | None) -> Membership:
        if record is None:
            if any(group.ranks for group in self._known.values()):
                raise RecbenchError(
                    "it lacks its process group, as all do on gloo, and the run had groups of "
                    "several sizes. Record it with --recbench-record"
                )
        elif record.group in self._known:
            return self._known[record.group]
        else:
            self._unlisted.add(record.group)
            if len(self._unlisted) > 1 or self._known:
                raise RecbenchError(
                    "the trace uses several process groups, and lacks the ranks of this one"
                )
        return next(iter(self._known.values()), Membership(name="0"))


def _arguments(node: _Node) -> Iterator[tuple[str, Any]]:
    if not (found := re.match(r"[^(]*\((.*)\) ->", node.schema)):
        raise RecbenchError(f"{node.name} lacks its schema")
    names = [part.partition("=")[0].split()[-1] for part in found[1].split(", ")]
    for name, value, shape, kind in zip(names, node.values, node.shapes, node.types, strict=False):
        dtype = re.search(r"Tensor\(([^()]+)\)", kind)
        yield name, _tensors(value, shape, dtype_name(dtype[1])) if dtype else value


def _tensors(value: list[Any], shape: list[Any], dtype: str) -> Any:
    """Convert a tensor argument, or a nested list of them, to `TensorFacts`.

    The trace writes a tensor as [id, storage, offset, elements, item size, device].
    """
    if value and not isinstance(value[0], list):
        return TensorFacts(tuple(map(int, shape)), dtype)
    return [_tensors(*item, dtype) for item in zip(value, shape, strict=True)]
