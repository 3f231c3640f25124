"""The graph of a captured step, and the messages that ask a simulated rank for it.

A graph lists what each representative rank ran, in order, and on which tensors.
"""

from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from pytest_recbench.errors import RecbenchError
from pytest_recbench.protocol.launching import WorldSpec
from pytest_recbench.protocol.messages import Message
from pytest_recbench.records.baselines import Conditions, Stored
from pytest_recbench.records.files import check_format, read_json
from pytest_recbench.records.migrations import upgrade_graph
from pytest_recbench.records.platform import Platform
from pytest_recbench.simulation.hardware import Hardware, Math

GRAPH_FORMAT = 1
GRAPH_FILE = "graph.json"
MAIN_STREAM = "compute"
NodeKind = Literal["operator", "lookup", "collective", "host", "wait", "read", "synchronize"]
"""`host` launches no kernel. `wait` blocks a stream; `read` and `synchronize` block the host."""
Role = Literal["weights", "optimizer state", "activations", "buffers"]


class TensorUse(NamedTuple):
    """A tensor that a node reads or writes."""

    storage: int
    """A position in the rank's `storages`."""
    shape: tuple[int, ...]
    dtype: str


class Node(BaseModel):
    """One operator, lookup, collective or wait. `Schedule` fills in its `start` and `end`."""

    kind: NodeKind
    name: str
    step: int = 0
    phase: str = "other"
    stream: str = MAIN_STREAM
    """A collective is issued from this stream, and runs on its process group's own."""
    after: list[int] = []
    """The indices of the nodes whose results it needs."""
    inputs: list[TensorUse] = []
    outputs: list[TensorUse] = []
    flops: int = 0
    math: Math = "fp32"
    bytes: int = 0
    """The bytes read and written. For a collective, the bytes that this rank hands in."""
    estimate: float = 0.0
    """For a lookup, the seconds that TorchRec's planner expects."""
    scratch: int = 0
    """The bytes that it allocates and frees again within itself."""
    group: str | None = None
    sends: list[int] = []
    """Bytes sent to each member of the group. Empty for collectives such as all-reduce."""
    receives: list[int] = []
    start: float | None = None
    end: float | None = None

    @property
    def signature(self) -> str:
        """The name with the inputs' dtypes and shapes: a key of `Hardware.operators`."""
        shapes = (f"{use.dtype}[{','.join(map(str, use.shape))}]" for use in self.inputs)
        return " ".join([self.name, *shapes])


class Lifetime(BaseModel):
    """The size and purpose of one storage, and the nodes between which it is allocated."""

    bytes: int
    role: Role = "buffers"
    born: int | None = None
    """The index of the node that allocates it, or None if it is older than the capture."""
    freed: int | None = None
    """The index of the first node that runs after it is freed."""


class RankGraph(BaseModel):
    """The nodes and storages of one captured rank, which represents the ranks in `stands_for`."""

    rank: int
    nodes: list[Node] = []
    storages: list[Lifetime] = []
    groups: dict[str, tuple[int, ...]] = {}
    stands_for: list[int] = []


class Shard(BaseModel):
    """The part of an embedding table that the plan gives to one rank. Sizes are in bytes."""

    table: str
    sharding: str
    rank: int
    width: int
    """Columns × features: what a sample costs to send."""
    weights: int
    optimizer_state: int = 0
    in_host: int = 0
    """What is kept in the host's memory. `weights` and `optimizer_state` are on the device."""
    captured: bool = False
    """Whether it is an ordinary parameter, and so already among the rank's storages."""


class Graph(Stored):
    """Two captured cycles of steps. The first only brings the streams into their steady state."""

    format: int
    kind: Literal["graph"]
    id: str
    conditions: Conditions
    platform: Platform
    hardware: Hardware
    cycle: int
    ranks: list[RankGraph]
    shards: list[Shard] = Field(default=[])

    def counts(self, node: Node) -> bool:
        """Return whether the node is in the second cycle, from which the figures are taken."""
        return node.step >= self.cycle


def read_graph(path: Path) -> Graph:
    data = read_json(path)
    check_format(path, data, GRAPH_FORMAT)
    upgrade_graph(data)
    try:
        return Graph.model_validate(data)
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise RecbenchError(f"{path} is no graph, or is damaged at {where}") from None


class Capture(Message):
    """Asks a simulated rank to run steps, and to record them as a graph."""

    first: int
    """The number of warm-up steps to run before the recorded ones."""
    steps: int


class Captured(Message):
    """The answer to `Capture`. Only rank 0 fills in `shards` and `broadcasts`."""

    graph: RankGraph
    shards: list[Shard]
    broadcasts: dict[str, list[str]]
    notes: list[str]
    setup_times: dict[str, float]


class SimulatedRank(BaseModel):
    """Which rank of which simulated world a single CPU process is to play."""

    hardware: Hardware
    world_size: int
    hosts: int
    rank: int = 0
    broadcasts: dict[str, list[str]] = {}
    """What rank 0 broadcast, in base64, by process group."""

    def as_world(self) -> WorldSpec:
        name = "pytest_recbench.simulation.capture.simulated_world:SimulatedWorld"
        return WorldSpec(name=name, arguments=self.model_dump(mode="json"))
