"""Timing a graph on given hardware: each node's cost, start and end, and the critical path."""

import math
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_recbench.errors import RecbenchError
from pytest_recbench.records.platform import DEVICE_TYPES
from pytest_recbench.records.traces import POINT_TO_POINT
from pytest_recbench.simulation.graph import Graph, Node, RankGraph
from pytest_recbench.simulation.hardware import Hardware

Cost = dict[str, float]
"""Seconds, by the factor of the hardware file that scales them."""
_ROOTED_TREES = ("broadcast", "reduce")


class _Protocol(NamedTuple):
    """An NCCL protocol: its share of a link's bandwidth, and its latencies beyond those of LL."""

    share: float
    start: float = 0.0
    near_hop: float = 0.0
    far_hop: float = 0.0


# From NCCL's src/graph/tuning.cc, for rings on NVLink.
_LL = _Protocol(0.5)
_LL128 = _Protocol(0.92, start=7.4e-6, near_hop=1.3e-6, far_hop=1.3e-6)
_SIMPLE = _Protocol(1.0, start=1.8e-6, near_hop=2.8e-6, far_hop=11.3e-6)


def by_level(seconds: float, size: int, cache: int) -> Cost:
    """Divide the time of moving `size` bytes between those that fit in the cache, and the rest."""
    cached = min(1.0, cache / size) if size else 0.0
    parts = {"cache": seconds * cached, "memory": seconds * (1 - cached)}
    return {name: part for name, part in parts.items() if part}


class Costs:
    """How long each kind of node takes on the given hardware."""

    def __init__(self, hardware: Hardware, devices_per_host: int) -> None:
        self._hardware = hardware
        self._per_host = devices_per_host

    def issuing(self) -> Cost:
        """Return the host's cost of launching one node."""
        return self._scaled({"host": self._hardware.operator_overhead})

    def running(self, node: Node) -> Cost:
        """Return an operator's or lookup's cost: its measured time, or else an estimate."""
        hardware = self._hardware
        if hardware.operators and node.signature in hardware.operators:
            return {"measured": hardware.operators[node.signature]}
        if node.kind == "lookup":
            limits = [{node.name: node.estimate}]
        else:
            rate = hardware.flops.get(node.math, hardware.flops["fp32"])
            moving = by_level(node.bytes / hardware.memory_bandwidth, node.bytes, hardware.cache)
            limits = [{"matmul": node.flops / rate}, moving]
        slowest = max(map(self._scaled, limits), key=lambda cost: sum(cost.values()))
        own = hardware.matmul_latency if node.flops else None
        latency = hardware.kernel_latency if own is None else own
        return {**slowest, **self._scaled({"kernel": latency})}

    def exchanging(self, node: Node, rank: int, members: Sequence[int]) -> Cost:
        """Return a collective's cost as seen from `rank`, in a group of `members`."""
        near = [member // self._per_host == rank // self._per_host for member in members]
        if node.sends or node.receives:
            latency, transfer, far = self._peer_to_peer(node, members.index(rank), near)
        else:
            latency, transfer, far = *self._pipelined(node, len(members), sum(near)), not all(near)
        name = f"{node.name}.{'between_hosts' if far else 'within_host'}"
        latency += self._hardware.collective_latency
        return self._scaled({f"{name}.latency": latency, f"{name}.transfer": transfer})

    def _peer_to_peer(self, node: Node, own: int, near: list[bool]) -> tuple[float, float, bool]:
        """Return the latency, the transfer time, and whether any message crosses hosts.

        Each pair of ranks has its own message. Both links, and both directions, work at once.
        """
        latency = transfer = 0.0
        peers: list[int] = []
        sizes = [side or [0] * len(near) for side in (node.sends, node.receives)]
        for link, wanted in (
            (self._hardware.within_host, True),
            (self._hardware.between_hosts, False),
        ):
            on_link = [p for p, is_near in enumerate(near) if is_near == wanted and p != own]
            peers = [p for p in on_link if sizes[0][p] or sizes[1][p]]
            latency += len(peers) * link.latency
            most = max(sum(side[p] for p in peers) for side in sizes)
            transfer = max(transfer, most / link.bandwidth)
        return latency, transfer, bool(peers)

    def _pipelined(self, node: Node, size: int, local: int) -> tuple[float, float]:
        """Return the latency and transfer time of the fastest protocol, which NCCL would choose."""
        most = self._hardware.low_latency_bandwidth
        if most is None:
            return self._with_protocol(_Protocol(1.0), node, size, local)
        slower_starts = (self._with_protocol(one, node, size, local) for one in (_LL128, _SIMPLE))
        return min(self._with_protocol(_LL, node, size, local, most), *slower_starts, key=sum)

    def _with_protocol(
        self, protocol: _Protocol, node: Node, size: int, local: int, most: float = math.inf
    ) -> tuple[float, float]:
        """Return the latency and transfer time of a ring or tree collective under one protocol.

        `local` of the group's `size` ranks are on this host, and pool their network adapters.
        """
        near, far, hosts = self._hardware.within_host, self._hardware.between_hosts, size / local
        bandwidth = near.bandwidth if local > 1 else math.inf
        if hosts > 1:
            bandwidth = min(bandwidth, local * far.bandwidth)
        near_hop, far_hop = near.latency + protocol.near_hop, far.latency + protocol.far_hop
        tree = (local - 1) * near_hop + math.ceil(math.log2(hosts)) * far_hop
        ring = (size - hosts) * near_hop + (hosts - 1) * far_hop
        latency, passes = {
            "all_reduce": (2 * tree, 2 * (size - 1) / size),
            "barrier": (2 * tree, 0),
            "all_gather": (ring, size - 1),
            "reduce_scatter": (ring, (size - 1) / size),
            **dict.fromkeys(_ROOTED_TREES, (tree, 1)),
        }.get(node.name, (0, 0))
        return latency + protocol.start, passes * node.bytes / min(most, protocol.share * bandwidth)

    def _scaled(self, cost: Cost) -> Cost:
        return {name: time * self._hardware.factors.get(name, 1) for name, time in cost.items()}


@dataclass(frozen=True, eq=False, repr=False)
class Moment:
    """The time at which a piece of work ends, linked to the moment `after` which it began."""

    time: float = 0.0
    after: "Moment | None" = None
    node: Node | None = None
    cost: Cost = field(default_factory=dict)

    def then(self, node: Node, cost: Cost) -> "Moment":
        """Return the moment at which `node` ends, if it starts at this one."""
        return Moment(self.time + sum(cost.values()), self, node, cost)


def _latest(*moments: Moment) -> Moment:
    return max(moments, key=lambda moment: moment.time)


@dataclass(frozen=True)
class _Arrival:
    """A rank that has reached a collective, and waits for the others in its group."""

    node: Node
    turn: int
    """How many collectives this rank has issued in the group, including this one."""
    ready: Moment
    cost: Cost


_Run = Generator[_Arrival, Moment, None]


class Schedule:
    """Simulates a graph's timing on its hardware, to find the step time and the critical path.

    Each captured rank advances until it reaches a collective, which starts once the rest of its
    group have. All of this happens on construction, and fills in the nodes' `start` and `end`.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._costs = Costs(graph.hardware, graph.platform.world_size // graph.platform.hosts)
        self._ends = [Moment(), Moment()]
        self._run_all({rank.rank: self._run(rank) for rank in graph.ranks})
        self.start, self.end = self._ends[0].time, _latest(*self._ends).time
        self.step_time = (self.end - self.start) / graph.cycle

    def critical_path(self) -> Iterator[tuple[Node, str, float]]:
        """Yield (node, factor name, seconds per step). The seconds add up to the step time."""
        moment = _latest(*self._ends)
        while moment.after and moment.node and moment.time > self.start:
            if length := moment.time - moment.after.time:
                share = min(1, (moment.time - self.start) / length) / self._graph.cycle
                for part, seconds in moment.cost.items():
                    yield moment.node, part, seconds * share
            moment = moment.after

    def _run(self, rank: RankGraph) -> _Run:
        """Time one rank's nodes. Yield at each collective, and be sent the moment that it ends."""
        # On CPU the host does the work itself, and a collective takes its core.
        serial = not DEVICE_TYPES[self._graph.hardware.device].accelerator
        host, issuing, ends = Moment(), self._costs.issuing(), list[Moment]()
        streams: dict[str | None, Moment] = defaultdict(Moment)
        groups: dict[str | None, Moment] = defaultdict(Moment)
        turns: Counter[str] = Counter()
        for node in rank.nodes:
            host = host if node.kind == "wait" else host.then(node, issuing)
            needed = [streams[node.stream], *(ends[index] for index in node.after)]
            start = end = _latest(host, *needed)
            if node.kind == "collective":
                assert node.group is not None
                start = _latest(start, groups[node.group])
                cost = self._costs.exchanging(node, rank.rank, rank.groups[node.group])
                if node.name in POINT_TO_POINT:  # its peer may not be among the representatives
                    end = start.then(node, cost)
                else:
                    turns[node.group] += 1
                    end = yield _Arrival(node, turns[node.group], start, cost)
                groups[node.group] = end
            elif node.kind in ("operator", "lookup"):
                streams[node.stream] = end = start.then(node, self._costs.running(node))
            elif node.kind == "wait":
                streams[node.stream] = end
            elif node.kind == "host":
                start, end = host.after or host, host
            else:
                every = [*streams.values(), *groups.values()] if node.kind == "synchronize" else []
                start, host = host, _latest(end, *every)
                end = host
            host = end if serial else host
            node.start, node.end = start.time, end.time
            ends.append(end)
            cycle = self._graph.counts(node)
            self._ends[cycle] = _latest(self._ends[cycle], end)

    def _run_all(self, runs: dict[int, _Run]) -> None:
        """Advance all ranks. A collective starts once every captured member has reached it."""
        groups = {name: set(m) for rank in self._graph.ranks for name, m in rank.groups.items()}
        waiting = {rank: arrival for rank, run in runs.items() if (arrival := next(run, None))}
        while waiting:
            for first in waiting.values():
                members = sorted(runs.keys() & groups[str(first.node.group)])
                if all(_same_collective(first, waiting.get(rank)) for rank in members):
                    break
            else:
                raise RecbenchError(_deadlock_message(runs, waiting))
            arrivals = [waiting.pop(rank) for rank in members]
            slowest = max(arrivals, key=lambda arrival: sum(arrival.cost.values()))
            end = _latest(*(one.ready for one in arrivals)).then(slowest.node, slowest.cost)
            for rank in members:
                try:
                    waiting[rank] = runs[rank].send(end)
                except StopIteration:
                    continue


def _same_collective(one: _Arrival, other: _Arrival | None) -> bool:
    return other is not None and (
        (one.node.group, one.turn, one.node.name) == (other.node.group, other.turn, other.node.name)
    )


def _deadlock_message(runs: dict[int, _Run], waiting: dict[int, _Arrival]) -> str:
    def place(rank: int) -> str:
        if (arrival := waiting.get(rank)) is None:
            return f"rank {rank} has ended its steps"
        return f"rank {rank} is in {arrival.node.name} on group {arrival.node.group}"

    return (
        f"real ranks would hang: {', '.join(map(place, runs))}. Every rank of a group must issue "
        "the same collectives in the same order."
    )
