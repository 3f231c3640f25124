"""From a graph to the figures that are reported and gated."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

from pytest_recbench.gate.tallies import counter_readings
from pytest_recbench.records.baselines import Reading
from pytest_recbench.records.counts import RankCount
from pytest_recbench.records.profiles import thin_memory_curve
from pytest_recbench.records.simulations import DeviceForecast, Simulation, Stretch
from pytest_recbench.simulation.graph import Graph, Node, RankGraph
from pytest_recbench.simulation.predict import memory
from pytest_recbench.simulation.predict.schedule import Timeline
from pytest_recbench.units import name_ranks

_CURVE_POINTS = 120
_STRETCHES = 12


def predict(graph: Graph) -> tuple[dict[str, Reading], Simulation]:
    timeline = Timeline(graph)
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
    # A list by representative would pass for one by rank.
    return {name: one.model_copy(update={"by_rank": []}) for name, one in readings.items()}


def _critical_path(timeline: Timeline) -> list[Stretch]:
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
    work = [n for n in rank.nodes if graph.counts(n) and n.kind in ("operator", "lookup")]
    return sum((node.end or 0) - (node.start or 0) for node in work) / graph.cycle


def _memory_curve(series: list[tuple[float, int]], origin: float) -> list[tuple[float, int]]:
    points = thin_memory_curve(series, _CURVE_POINTS)
    return [(_rounded(max(0.0, time - origin)), used) for time, used in points]


def _rounded(value: float) -> float:
    """Round to six digits, since the last bits of a sum can differ between Pythons."""
    return float(f"{value:.6g}")
