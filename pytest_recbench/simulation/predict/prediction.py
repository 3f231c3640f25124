"""Turning graphs into predicted readings, choosing the ranks to capture, and saving traces."""

import gzip
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from pytest_recbench.gate.counters import counter_readings
from pytest_recbench.records.baselines import Reading
from pytest_recbench.records.counts import RankCount
from pytest_recbench.records.files import replacing, write_text
from pytest_recbench.records.profiles import thin_memory_curve
from pytest_recbench.records.results import DeviceForecast, Simulation, Stretch
from pytest_recbench.simulation.graph import GRAPH_FILE, Graph, Node, RankGraph, Shard
from pytest_recbench.simulation.predict import memory
from pytest_recbench.simulation.predict.schedule import Schedule
from pytest_recbench.units import name_ranks

_CURVE_POINTS = 120
_STRETCHES = 12
_MAX_CAPTURES = 6
_MAX_LOAD_DISTANCE = 0.05
Load = tuple[float, ...]
"""One rank's measures of load. See `_loads`."""
TRACE_FILE = "simulated.trace.json.gz"


def predict(graph: Graph) -> tuple[dict[str, Reading], Simulation]:
    """Return the graph's predicted readings by metric, and the details for the report."""
    timeline = Schedule(graph)
    path = _critical_path(timeline)
    usages = [memory.usage(graph, rank) for rank in graph.ranks]
    fullest = max(usages, key=lambda usage: usage.peaks[usage.rank])
    readings = {
        "peak_memory": Reading(
            value=fullest.peaks[fullest.rank], unit="B", parts={**fullest.at_peak}
        ),
        **counters(graph.ranks, graph.cycle),
    }
    if step_time := _rounded(timeline.step_time):
        parts = {str(one): one.seconds for one in sorted(path[:_STRETCHES])}
        readings["step_time"] = Reading(value=step_time, unit="s", parts=parts)
        if samples := graph.conditions.samples:
            throughput = _rounded(samples * graph.platform.world_size / step_time)
            readings["throughput"] = Reading(value=throughput, unit="samples/s")
    devices = [
        DeviceForecast(
            rank=usage.rank,
            ranks=name_ranks(rank.stands_for),
            busy=_rounded(_busy(graph, rank)),
            at_peak=usage.at_peak,
            memory=_memory_curve(usage.over_time, timeline.start),
        )
        for rank, usage in zip(graph.ranks, usages, strict=True)
    ]
    busy = [one.busy for one, r in zip(devices, graph.ranks, strict=True) for _ in r.stands_for]
    return readings, Simulation(
        calibrated=graph.hardware.calibrated,
        room=graph.hardware.memory - graph.hardware.reserved_memory,
        memory_range=(
            max(usage.tensors for usage in usages),
            max(usage.at_most(usage.rank) for usage in usages),
        ),
        critical_path=path,
        exposed_communication=_rounded(sum(one.seconds for one in path if one.communicates)),
        imbalance=_rounded(max(busy) / fmean(busy) - 1) if max(busy) > min(busy) else 0.0,
        devices=devices,
        overflow=memory.overflow(graph, usages),
    )


def counters(ranks: Sequence[RankGraph], cycle: int) -> dict[str, Reading]:
    """Return the readings for collective calls, collective bytes and FLOPs in the second cycle."""
    tallies = []
    for rank in ranks:
        calls, sent, flops = Counter[str](), Counter[str](), Counter[str]()
        for node in (node for node in rank.nodes if node.step >= cycle):
            flops[node.name] += node.flops
            if node.kind == "collective":
                calls[node.name] += 1
                sent[node.name] += node.bytes
        totals = {"collective_calls": calls, "collective_bytes": +sent, "flops": +flops}
        tallies.append({name: RankCount(passes=[one], steps=cycle) for name, one in totals.items()})
    readings = counter_readings([tallies])
    # Drop `by_rank`: it has an entry for each representative, and would be misread as by rank.
    return {name: one.model_copy(update={"by_rank": []}) for name, one in readings.items()}


def _critical_path(timeline: Schedule) -> list[Stretch]:
    """Return the critical path's seconds, summed by phase and kind of work, longest first."""
    totals: dict[tuple[str, str, bool], float] = defaultdict(float)
    for node, part, seconds in timeline.critical_path():
        if part == "host":
            totals["", "launching operators", False] += seconds
        else:
            totals[node.phase, _name(node), node.kind == "collective"] += seconds
    stretches = [Stretch(*key, _rounded(seconds)) for key, seconds in totals.items() if seconds]
    return sorted(stretches, key=lambda stretch: -stretch.seconds)


def _name(node: Node) -> str:
    if node.kind != "operator":
        return node.name.removesuffix("_backward")
    return "matrix products" if node.flops else "other operators"


def _busy(graph: Graph, rank: RankGraph) -> float:
    """Return the seconds per step that the rank spends in operators and lookups."""
    work = [n for n in rank.nodes if graph.counts(n) and n.kind in ("operator", "lookup")]
    return sum((node.end or 0) - (node.start or 0) for node in work) / graph.cycle


def _memory_curve(series: list[tuple[float, int]], origin: float) -> list[tuple[float, int]]:
    points = thin_memory_curve(series, _CURVE_POINTS)
    return [(_rounded(max(0.0, time - origin)), used) for time, used in points]


def _rounded(value: float) -> float:
    """Round to six digits, since the last bits of a sum can differ between Pythons."""
    return float(f"{value:.6g}")


def choose(first: RankGraph, shards: Sequence[Shard], world_size: int) -> dict[int, list[int]]:
    """Map each rank to capture to the ranks that it represents.

    Ranks with nearly equal loads share one representative, and rank 0 is always one. For example,
    if ranks 0 to 3 hold two tables each and ranks 4 to 7 hold one, ranks 0 and 4 are captured.
    Where that would take more than `_MAX_CAPTURES` captures, the choice is rank 0, the highest rank
    by each measure of load, and the least loaded rank. Every other rank goes to the representative
    whose load is nearest.
    """
    loads = _loads(first, shards, world_size)
    picked = [0]
    for rank in sorted(range(world_size), key=lambda rank: loads[rank], reverse=True):
        if len(picked) <= _MAX_CAPTURES and not any(_covers(loads[k], loads[rank]) for k in picked):
            picked.append(rank)
    if len(picked) > _MAX_CAPTURES:
        extremes = [values.index(max(values)) for values in zip(*loads, strict=True)]
        picked = [0, *extremes, loads.index(min(loads))]
    chosen: dict[int, list[int]] = {rank: [] for rank in sorted(picked)}
    for rank, load in enumerate(loads):
        nearest = min(chosen, key=lambda other: (other != rank, math.dist(loads[other], load)))
        chosen[nearest].append(rank)
    return chosen


def _covers(chosen: Load, other: Load) -> bool:
    """Return whether `chosen` can represent `other`. Widths set gated bytes, so must be equal."""
    return chosen[0] == other[0] and math.dist(chosen, other) <= _MAX_LOAD_DISTANCE


def _loads(first: RankGraph, shards: Sequence[Shard], world_size: int) -> list[Load]:
    """Return five measures of each rank's load, each as a share of its highest value on any rank.

    They are the width of its tables, the bytes that rank 0 sends to it and receives from it, the
    width times the bytes sent, and the width of its tables that are in the host's memory.
    """
    width, spilled, sent, received = (defaultdict[int, int](int) for _ in range(4))
    for shard in shards:
        width[shard.rank] += shard.width
        if shard.in_host:
            spilled[shard.rank] += shard.width
    for node in first.nodes:
        if node.name == "all_to_all" and len(node.sends) == world_size and node.phase != "backward":
            for rank, sizes in enumerate(zip(node.sends, node.receives, strict=True)):
                sent[rank] += sizes[0]
                received[rank] += sizes[1]
    work = {rank: width[rank] * sent[rank] for rank in range(world_size)}
    columns = [(of, max([1, *of.values()])) for of in (width, sent, received, work, spilled)]
    return [tuple(of[rank] / most for of, most in columns) for rank in range(world_size)]


def save(graph: Graph, folder: Path) -> None:
    """Write a scheduled graph to `folder`, as JSON and as a trace that Perfetto opens."""
    write_text(folder / GRAPH_FILE, graph.model_dump_json(exclude_defaults=True))
    events = [event for rank in graph.ranks for event in _events(graph, rank)]
    with replacing(folder / TRACE_FILE) as file:
        trace = {"simulated": graph.hardware.name, "displayTimeUnit": "ms", "traceEvents": events}
        file.write(gzip.compress(json.dumps(trace).encode(), mtime=0))


def _events(graph: Graph, rank: RankGraph) -> Iterator[dict[str, Any]]:
    process = rank.rank + 1  # Perfetto keeps 0 for the kernel
    title = f"rank {rank.rank} of simulated {graph.hardware.name}, as {name_ranks(rank.stands_for)}"
    yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": title}}
    tracks: dict[str, int] = {}
    for node in rank.nodes:
        if node.kind in ("host", "wait") or node.start is None or node.end is None:
            continue
        if (track := _track(node, rank)) not in tracks:
            tracks[track] = 1000 * process + len(tracks)
            where = {"pid": process, "tid": tracks[track]}
            yield {"ph": "M", "name": "thread_name", **where, "args": {"name": track}}
        # In whole nanoseconds, or rounding would make neighbours overlap.
        start, end = round(node.start * 1e9), round(node.end * 1e9)
        yield {
            **{
                "ph": "X",
                "name": node.name,
                "cat": node.kind,
                "pid": process,
                "tid": tracks[track],
            },
            **{"ts": start / 1000, "dur": max(0, end - start - 1) / 1000},
            "args": {
                "signature": node.signature,
                **node.model_dump(include={"step", "phase", "flops", "bytes"}),
            },
        }


def _track(node: Node, rank: RankGraph) -> str:
    if node.group is not None:
        return f"group {node.group}: {name_ranks(rank.groups[node.group])}"
    return "host, waiting" if node.kind in ("read", "synchronize") else node.stream
