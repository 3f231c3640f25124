"""Each device's memory over a step, and whether it fits."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from pytest_recbench.records.device_types import DEVICE_TYPES
from pytest_recbench.simulation.graph import Graph, Lifetime, RankGraph, Role, Shard
from pytest_recbench.units import name_ranks, plural, quantity

_NAMED_TABLES = 5
_ERROR = 0.1
"""The share of a real peak that a prediction may miss. The validation page has the measured one."""
_ALWAYS_MAPPED = 32 * 2**20
"""glibc gives larger blocks straight back to the system, and keeps smaller ones in its heap."""


@dataclass(frozen=True)
class Usage:
    """The memory of `rank`, the fullest of the ranks that one captured rank represents."""

    rank: int
    at_peak: dict[str, int]
    over_time: list[tuple[float, int]]
    peaks: dict[int, int]
    """The peak of every rank that is represented."""


def usage(graph: Graph, captured: RankGraph) -> Usage:
    """The captured tensors, and the tables that the plan gives each rank."""
    tables: dict[int, Counter[str]] = defaultdict(Counter)
    for shard in graph.shards:
        if not shard.captured:
            tables[shard.rank].update({"weights": shard.weights})
            tables[shard.rank].update({"optimizer state": shard.optimizer_state})
    fullest = max(captured.stands_for, key=lambda rank: tables[rank].total())
    series = list(_in_use(graph, captured, captured.storages))
    of_kernels = graph.hardware.scratch * temporaries(graph, captured)
    if scratch := round(of_kernels + graph.hardware.collective_scratch * staged(captured)):
        for one in (tables[rank] for rank in captured.stands_for):
            one["buffers"] += scratch
    peak = max((used for _, used in series), key=Counter.total, default=Counter())
    return Usage(
        fullest,
        {role: peak[role] + tables[fullest][role] for role in get_args(Role)},
        [(time, used.total() + tables[fullest].total()) for time, used in series],
        {rank: peak.total() + tables[rank].total() for rank in captured.stands_for},
    )


def temporaries(graph: Graph, captured: RankGraph) -> int:
    """The most bytes at once, in tensors that come and go."""
    largest = math.inf if DEVICE_TYPES[graph.hardware.device].accelerator else _ALWAYS_MAPPED
    passing = [one for one in captured.storages if one.born is not None and one.bytes < largest]
    return max((used.total() for _, used in _in_use(graph, captured, passing)), default=0)


def staged(captured: RankGraph) -> int:
    """The largest whole tensor that is gathered or scattered. Gloo works on copies of those."""
    sizes = [node.bytes for node in captured.nodes if node.name == "reduce_scatter"]
    for node in captured.nodes:
        if node.name == "all_gather" and node.group:
            sizes.append(node.bytes * len(captured.groups[node.group]))
    return max(sizes, default=0)


def _in_use(
    graph: Graph, captured: RankGraph, storages: list[Lifetime]
) -> Iterator[tuple[float, Counter[str]]]:
    """The bytes in use at each node, in the order of issue, which is when the allocator acts."""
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
    hardware = graph.hardware
    room = hardware.memory - hardware.reserved_memory
    safe = room * (1 - _ERROR)
    over = [rank for one in usages for rank, peak in one.peaks.items() if peak > safe]
    if over:
        worst = max(usages, key=lambda one: one.peaks[one.rank])
        parts = ", ".join(f"{role} {quantity(size, 'B')}" for role, size in worst.at_peak.items())
        held = [shard for shard in graph.shards if shard.rank == worst.rank]
        peak = worst.peaks[worst.rank]
        verb, doubt = "overflows", ""
        if peak <= room:
            verb, doubt = "may overflow", f". A prediction can be {_ERROR:.0%} too low"
        others = f"\nout of memory, or close to it: {name_ranks(over)}" if len(over) > 1 else ""
        return (
            f"rank {worst.rank} {verb}: it needs {quantity(peak, 'B')}, and "
            f"{hardware.name} has {quantity(room, 'B')} to give{doubt}\n    {parts}\n"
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
