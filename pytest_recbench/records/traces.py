"""The data model of a communication trace: each rank's collectives and waits, in order.

It also turns calls of torch's communication operators into entries of a trace, going by the
operator and argument names in their schemas.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from pytest_recbench._compat.names import FUNCTIONAL_COLLECTIVES
from pytest_recbench.errors import RecbenchError
from pytest_recbench.records.baselines import Stored

TRACE_FORMAT = 2
"""Format 1 has no gaps, and is read as it is."""
MAX_ENTRIES = 1_000_000
POINT_TO_POINT = ("send", "recv")
ROOTED = ("broadcast", "reduce", "gather", "scatter")
ITEM_SIZES = {
    **dict.fromkeys(["bool", "int8", "uint8", "float8_e4m3fn", "float8_e5m2"], 1),
    **dict.fromkeys(["int16", "float16", "bfloat16"], 2),
    **dict.fromkeys(["int32", "float32"], 4),
    **dict.fromkeys(["int64", "float64", "complex64"], 8),
    "complex128": 16,
}
# As C++, torch's scalar types and PARAM spell them.
_DTYPE_NAMES = {
    **dict.fromkeys(["byte", "unsigned char"], "uint8"),
    **dict.fromkeys(["char", "signed char"], "int8"),
    **dict.fromkeys(["short", "short int"], "int16"),
    **dict.fromkeys(["long", "long int", "long long", "long long int"], "int64"),
    "int": "int32",
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "complex<float>": "complex64",
    "complex<double>": "complex128",
}
Op = Literal[
    "all_reduce",
    "reduce",
    "broadcast",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "gather",
    "scatter",
    "barrier",
    "send",
    "recv",
    "wait",
]
Index = Annotated[int, Field(ge=0, lt=2**62)]
MAX_GAP = 3600
GapSeconds = Annotated[float, Field(ge=0, le=MAX_GAP)]
_NAMESPACES = ("c10d", FUNCTIONAL_COLLECTIVES)
# By the start of the operator's name, with underscores removed; the first match wins.
_KINDS: dict[str, Op] = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "reducescatter": "reduce_scatter",
    "reduce": "reduce",
    "broadcast": "broadcast",
    "gather": "gather",
    "scatter": "scatter",
    "barrier": "barrier",
    "monitoredbarrier": "barrier",
    "send": "send",
    "isend": "send",
    "recv": "recv",
    "irecv": "recv",
    "batchp2p": "send",
}
_IN_PLACE = ("all_reduce", "reduce", "broadcast")


class Call(Stored):
    """One entry of a trace: a communication call, or a wait for one.

    Sizes count elements. `root` and `peer` are positions within the group.
    """

    op: Op
    step: Index = 0
    group: Index = 0
    dtype: str | None = None
    input: Index | None = None
    output: Index | None = None
    input_splits: list[Index] = Field(default=[])
    output_splits: list[Index] = Field(default=[])
    root: Index | None = None
    peer: Index | None = None
    tag: Index = 0
    entry: Index | None = None
    """For a wait: the position, in this rank's list, of the call that it waits for."""
    node: int | None = None
    """The id or position of this call in the file that it was imported from."""
    gap: GapSeconds = 0.0
    """The seconds that the rank spent on other work before this entry."""
    gap_after: GapSeconds = 0.0
    """For a step's last entry: the seconds of other work between it and the step's end."""


class Trace(Stored):
    """A trace file: the members of each process group, and the calls of each rank."""

    format: int
    kind: Literal["trace"]
    id: str | None = None
    steps: Annotated[int, Field(gt=0, le=MAX_ENTRIES)]
    groups: list[list[Index]]
    ranks: Annotated[list[list[Call]], Field(min_length=1)]

    def digest(self, *, gaps: bool = False) -> str:
        """Return a hash of the traffic, with its gaps if asked, whatever file it came from."""
        fields = {"node"} if gaps else {"node", "gap", "gap_after"}
        ignored = {"id": True, "format": True, "ranks": {"__all__": {"__all__": fields}}}
        text = self.model_dump_json(exclude=ignored, exclude_defaults=True)  # type: ignore[arg-type]
        return hashlib.sha256(text.encode()).hexdigest()[:12]


class Membership(BaseModel, frozen=True):
    """A process group, as every one of its ranks knows it."""

    name: str
    ranks: tuple[int, ...] = ()
    """The ranks in the group. Empty means the whole world."""


class RankCalls(BaseModel):
    """One rank's part of a trace. Each call's `group` is an index into this rank's `groups`."""

    calls: list[Call] = []
    groups: list[Membership] = []

    def add(self, call: Call, group: Membership) -> int:
        """Append a call on `group`, and return its position."""
        if group not in self.groups:
            self.groups.append(group)
        call.group = self.groups.index(group)
        self.calls.append(call)
        return len(self.calls) - 1

    def wait(self, entry: int, step: int = 0, gap: float = 0.0) -> None:
        self.calls.append(Call(op="wait", entry=entry, step=step, gap=gap))


@dataclass
class Imported:
    """One rank's calls, as read from another tool's trace file."""

    part: RankCalls
    rank: int | None = None
    world_size: int | None = None
    notes: list[str] = field(default_factory=list)


def require_replayable_length(entries: int) -> None:
    """Raise if a trace is too long. Call it before building entries, which take 1 kB each."""
    if entries > MAX_ENTRIES:
        raise RecbenchError(
            f"it holds {entries:,} entries, and the limit is {MAX_ENTRIES:,}; record fewer steps"
        )


def assemble(parts: Sequence[RankCalls], steps: int, id_: str | None = None) -> Trace:
    """Join the ranks' parts into one trace, with one numbering of the process groups."""
    everyone = tuple(range(len(parts)))
    numbers: dict[tuple[str, tuple[int, ...]], int] = {}
    ranks = []
    for part in parts:
        keys = [(group.name, group.ranks or everyone) for group in part.groups]
        own = [numbers.setdefault(key, len(numbers)) for key in keys]
        ranks.append(
            [
                call if call.op == "wait" else call.model_copy(update={"group": own[call.group]})
                for call in part.calls
            ]
        )
    groups = [list(members) for _, members in numbers]
    return Trace(format=TRACE_FORMAT, kind="trace", id=id_, steps=steps, groups=groups, ranks=ranks)


def dtype_name(spelling: str) -> str:
    """Return torch's name for a dtype as another tool spells it."""
    name = spelling.strip().lower().removeprefix("c10::").removeprefix("torch.")
    if (name := _DTYPE_NAMES.get(name, name)) not in ITEM_SIZES:
        raise RecbenchError(f"its dtype {spelling!r} is none of {', '.join(ITEM_SIZES)}")
    return name


def schedule(calls: Sequence[Call], steps: int) -> list[list[tuple[int, bool]]]:
    """Return each step's order of replay, as (a call's position, False to issue or True to wait).

    A call that the trace never waits for is waited for at the end of its step.
    """
    awaited = {call.entry for call in calls if call.op == "wait"}
    moves: list[list[tuple[int, bool]]] = [[] for _ in range(steps)]
    done: set[int] = set()
    for position, call in enumerate(calls):
        if call.op != "wait":
            moves[call.step].append((position, False))
        elif call.entry is not None and call.entry not in done:
            done.add(call.entry)
            moves[call.step].append((call.entry, True))
    for step in moves:
        step += [(position, True) for position, _ in step if position not in awaited]
    return moves


@dataclass(frozen=True)
class TensorFacts:
    """The shape and dtype of a tensor argument."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


def kind_of(operator: str) -> Op | None:
    """Return the kind of an operator such as `c10d::allreduce_`, or None if it is no known kind."""
    namespace, _, name = operator.partition("::")
    if namespace not in _NAMESPACES:
        return None
    name = name.replace("_", "")
    return next((kind for prefix, kind in _KINDS.items() if name.startswith(prefix)), None)


def describe(operator: str, arguments: Mapping[str, Any]) -> Call:
    """Build the `Call` for an operator from its named arguments, with `TensorFacts` for tensors."""
    kind = kind_of(operator)
    assert kind is not None
    if "any_source" in operator or "batch_p2p" in operator:
        raise RecbenchError(f"{operator} does not name one peer, so it cannot be replayed")
    if kind == "barrier":
        return Call(op=kind)
    inputs = list(_tensors([v for name, v in arguments.items() if not name.startswith("out")]))
    outputs = list(_tensors([v for name, v in arguments.items() if name.startswith("out")]))
    dtypes = {tensor.dtype for tensor in inputs + outputs}
    if len(dtypes) != 1:
        raise RecbenchError(f"{operator} has {'several dtypes' if dtypes else 'no tensor sizes'}")
    input_sizes, output_sizes = ([tensor.elements for tensor in side] for side in (inputs, outputs))
    call = Call(op=kind, dtype=dtypes.pop(), input=sum(input_sizes), output=sum(output_sizes))
    if kind in _IN_PLACE:
        call.output = call.input
    if kind in ROOTED:
        call.root = arguments.get("root_rank", arguments.get("src"))
    elif kind == "send":
        call.peer, call.tag = arguments.get("dst"), arguments.get("tag", 0)
    elif kind == "recv":
        call.peer, call.tag = arguments.get("src"), arguments.get("tag", 0)
        call.input, call.output = 0, call.input
    elif operator == "c10d::allgather_":
        call.output_splits = output_sizes
    elif operator == "c10d::reduce_scatter_":
        call.input_splits = input_sizes
    elif operator == "c10d::alltoall_":
        call.input_splits, call.output_splits = input_sizes, output_sizes
    elif kind == "all_to_all" and inputs and outputs:
        call.input_splits = _in_elements(arguments.get("input_split_sizes"), inputs[0])
        call.output_splits = _in_elements(arguments.get("output_split_sizes"), outputs[0])
    return Call.model_validate(dict(call))


def _in_elements(rows: list[int] | None, tensor: TensorFacts) -> list[int]:
    """Convert split sizes from rows of `tensor` to elements."""
    return [count * math.prod(tensor.shape[1:]) for count in rows or []]


def _tensors(value: Any) -> Iterator[TensorFacts]:
    if isinstance(value, TensorFacts):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
