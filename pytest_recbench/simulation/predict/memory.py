"""Predicting each device's memory use over a step, and whether it fits."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from pytest_recbench.records.platform import DEVICE_TYPES
from pytest_recbench.simulation.graph import Graph, Lifetime, RankGraph, Role, Shard
from pytest_recbench.units import name_ranks, plural, quantity

_NAMED_TABLES = 5
_ERROR_MARGIN = 0.1
"""The share of a real peak that a prediction may miss. The validation page has measured errors."""
_MMAP_THRESHOLD = 32 * 2**20
"""glibc gives larger blocks straight back to the system, and keeps smaller ones in its heap."""


@dataclass(frozen=True)
class Usage:
    """The predicted memory of `rank`, the fullest of those that one captured rank represents."""

    rank: int
    at_peak: dict[str, int]
    over_time: list[tuple[float, int]]
    peaks: dict[int, int]
    """The peak of every rank that is represented."""
    tensors: int
    """The peak bytes of live tensors: a lower bound on the memory needed."""
    cached: int
    """The bytes in free blocks that a GPU's caching allocator may hold on top of the peak."""

    def at_most(self, rank: int) -> int:
        """Return an upper estimate of the bytes that the rank really needs."""
        return math.ceil((self.peaks[rank] + self.cached) / (1 - _ERROR_MARGIN))


def usage(graph: Graph, captured: RankGraph) -> Usage:
    """Add up the captured tensors, scratch memory, and the tables that the plan gives each rank."""
    tables: dict[int, Counter[str]] = defaultdict(Counter)
    for shard in graph.shards:
        if not shard.captured:
            tables[shard.rank].update({"weights": shard.weights})
            tables[shard.rank].update({"optimizer state": shard.optimizer_state})
    fullest = max(captured.stands_for, key=lambda rank: tables[rank].total())
    tensors = _peak_bytes(graph, captured, captured.storages) + tables[fullest].total()
    series = list(_in_use(graph, captured, [*captured.storages, *_scratch(captured)]))
    hardware = graph.hardware
    kept = hardware.scratch * temporaries(graph, captured)
    if kept := round(kept + hardware.collective_scratch * staged(captured)):
        for one in (tables[rank] for rank in captured.stands_for):
            one["buffers"] += kept
    peak = max((used for _, used in series), key=Counter.total, default=Counter())
    return Usage(
        fullest,
        {role: peak[role] + tables[fullest][role] for role in get_args(Role)},
        [(time, used.total() + tables[fullest].total()) for time, used in series],
        {rank: peak.total() + tables[rank].total() for rank in captured.stands_for},
        tensors,
        _cached(graph, captured) if DEVICE_TYPES[hardware.device].accelerator else 0,
    )


def _scratch(captured: RankGraph) -> list[Lifetime]:
    nodes = enumerate(captured.nodes)
    return [Lifetime(bytes=one.scratch, born=at, freed=at + 1) for at, one in nodes if one.scratch]


def _cached(graph: Graph, captured: RankGraph) -> int:
    """Estimate the bytes cached but free at the peak, if blocks are reused only at their own size.

    CUDA's caching allocator also splits blocks, and so seldom keeps more. Sizes between two powers
    of two count as one, or ragged batches would never reuse a block.
    """
    first = sum(not graph.counts(node) for node in captured.nodes)
    transient = [one for one in captured.storages if one.born is not None and one.born >= first]
    changes = [(one.born, one.bytes) for one in transient]
    changes += [(one.freed, -one.bytes) for one in transient if one.freed is not None]
    used, most = Counter[int](), Counter[int]()
    for _, change in sorted(changes):
        size = change.bit_length()
        used[size] += change
        most[size] = max(most[size], used[size])
    return max(0, most.total() - _peak_bytes(graph, captured, transient))


def _peak_bytes(graph: Graph, captured: RankGraph, storages: list[Lifetime]) -> int:
    return max((used.total() for _, used in _in_use(graph, captured, storages)), default=0)


def temporaries(graph: Graph, captured: RankGraph) -> int:
    """Return the peak bytes of the tensors that are allocated during the captured steps."""
    largest = math.inf if DEVICE_TYPES[graph.hardware.device].accelerator else _MMAP_THRESHOLD
    transient = [one for one in captured.storages if one.born is not None and one.bytes < largest]
    return _peak_bytes(graph, captured, transient)


def staged(captured: RankGraph) -> int:
    """Return the bytes of the largest all-gather or reduce-scatter tensor, which gloo copies."""
    sizes = [node.bytes for node in captured.nodes if node.name == "reduce_scatter"]
    for node in captured.nodes:
        if node.name == "all_gather" and node.group:
            sizes.append(node.bytes * len(captured.groups[node.group]))
    return max(sizes, default=0)


def _in_use(
    graph: Graph, captured: RankGraph, storages: list[Lifetime]
) -> Iterator[tuple[float, Counter[str]]]:
    """Yield each node's time and bytes in use by role, in issue order, as the allocator sees it."""
    changes: dict[int, Counter[str]] = defaultdict(Counter)
    for storage in storages:
        changes[storage.born or 0][storage.role] += storage.bytes
        if storage.freed is not None:
            changes[storage.freed][storage.role] -= storage.bytes
    used, time = Counter[str](), 0.0
    for index, node in enumerate(captured.nodes):
        used.update(changes[index])
        time = max(time, node.start or 0)
        if graph.counts(node):
            yield time, used.copy()


def overflow(graph: Graph, usages: list[Usage]) -> str | None:
    """Return a message if a device or a host may run out of memory, and None otherwise."""
    hardware = graph.hardware
    room = hardware.memory - hardware.reserved_memory
    over = [rank for one in usages for rank in one.peaks if one.at_most(rank) > room]
    if over:
        worst = max(usages, key=lambda one: one.at_most(one.rank))
        parts = ", ".join(f"{role} {quantity(size, 'B')}" for role, size in worst.at_peak.items())
        held = [shard for shard in graph.shards if shard.rank == worst.rank]
        verb = "overflows" if worst.tensors > room else "may overflow"
        need = f"{quantity(worst.tensors, 'B')} to {quantity(worst.at_most(worst.rank), 'B')}"
        others = f"\nout of memory, or close to it: {name_ranks(over)}" if len(over) > 1 else ""
        return (
            f"rank {worst.rank} {verb}: it needs {need}, and "
            f"{hardware.name} has {quantity(room, 'B')} to give\n    {parts}\n"
            f"    {_largest(held, in_host=False)}{others}"
        )
    hosts: dict[int, list[Shard]] = defaultdict(list)
    for shard in graph.shards:
        hosts[shard.rank * graph.platform.hosts // graph.platform.world_size].append(shard)
    for host, shards in hosts.items():
        if (needed := sum(shard.in_host for shard in shards)) > hardware.host_memory:
            return (
                f"host {host} overflows: its tables need {quantity(needed, 'B')}, and it has "
                f"{quantity(hardware.host_memory, 'B')}\n    {_largest(shards, in_host=True)}"
            )
    return None


def _largest(shards: list[Shard], *, in_host: bool) -> str:
    sizes: Counter[tuple[str, str]] = Counter()
    for shard in shards:
        size = shard.in_host if in_host else shard.weights + shard.optimizer_state
        sizes[shard.table, shard.sharding] += size
    named = [
        f"{table} {quantity(size, 'B')} ({sharding})"
        for (table, sharding), size in sizes.most_common(_NAMED_TABLES)
    ]
    more = [plural(len(sizes) - len(named), "other")] if len(sizes) > len(named) else []
    return f"its tables: {', '.join([*named, *more]) or 'none'}"
