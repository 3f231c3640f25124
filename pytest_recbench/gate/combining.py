"""Several launches of a benchmark as one set of readings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

from pytest_recbench.gate import levelling, recorded
from pytest_recbench.gate.launches import LaunchData
from pytest_recbench.gate.stats.stalls import StallFindings
from pytest_recbench.gate.stats.turns import typical
from pytest_recbench.gate.tallies import counter_readings, highest_count
from pytest_recbench.records.baselines import Drift, Entry, Reading, Stalls, metric_of
from pytest_recbench.records.metrics import METRICS
from pytest_recbench.units import quantity

_FULLY_BUSY = 2 / 3
"""A rank that computes this much of the time spends the rest waiting for ranks that compute."""
_SENSITIVITY = 0.8
"""When the machine slows, a step slows this much as the reference does, in logarithms."""


@dataclass(frozen=True)
class Combined:
    """Several launches as one set of readings."""

    entry: Entry
    unstable: dict[str, str]
    """The counters that did not repeat, and the values seen."""
    unstable_minima: dict[str, Reading]


def combine(launches: Sequence[LaunchData], stalls: StallFindings) -> Combined:
    """`stalls` are those of all launches of this side, even if fewer are being combined."""
    first = launches[0]
    readings = _measured([launch for launch in launches if launch.turns], stalls)
    counts = [launch.counts for launch in launches if launch.counts]
    counters, unstable = counter_readings(counts)
    readings |= counters
    most = {name: highest_count(counts, name) for name in unstable}
    for name, figures in recorded.by_launch(launches).items():
        readings[name] = reading = recorded.over_launches(name, figures)
        metric = metric_of(name, reading)
        values = sorted(one.value for one in figures)
        if metric.exact and values[0] != values[-1]:
            unstable[name] = " to ".join(quantity(values[end], metric.unit) for end in (0, -1))
            most[name] = values[0] if metric.higher_is_better else values[-1]
    if any(launch.plan != first.plan for launch in launches):
        unstable["plan"] = "it differs between launches"
    elif first.plan:
        readings["plan"] = Reading.of_plan(first.plan)
    unstable_minima = {name: readings.pop(name) for name in unstable if name in readings}
    profile = next((launch.profile for launch in launches[::-1] if launch.profile), None)
    entry = Entry(
        **first.conditions.conditions(),
        metrics=readings,
        unstable=unstable,
        unstable_most=most,
        profile=profile,
    )
    return Combined(entry, unstable, unstable_minima)


def _measured(launches: Sequence[LaunchData], stalls: StallFindings) -> dict[str, Reading]:
    figures = [launch.figures(stalls) for launch in launches]
    readings = {}
    phases = {name: metric_of(name) for launch in figures for name in launch if name not in METRICS}
    for launch in figures:
        launch |= dict.fromkeys(phases.keys() - launch.keys(), 0.0)
    for name, metric in (METRICS | phases).items():
        if not all(name in launch for launch in figures) or not any(f[name] for f in figures):
            continue
        values = [_rounded(launch[name] or metric.floor) for launch in figures]
        readings[name] = Reading(
            value=_rounded(math.exp(typical(list(map(math.log, values))))),
            unit=metric.unit,
            launches=values,
            drift=_drift(launches, figures, name) if metric.timed else None,
        )
    if "mean_step_time" in readings:
        readings["mean_step_time"].stalls = _as_stored(stalls)
    if "setup_time" in readings:
        readings["setup_time"].sites = launches[-1].setup_sites.get("setup_time", [])
    # Whether a stall falls among the few steps whose segments are timed is chance.
    if launches and all(launch.work for launch in launches) and not stalls.matter:
        readings["step_time"].work = levelling.summarize(
            [launch.work for launch in launches], [launch.turns for launch in launches]
        )
    if any(launch.head_start is not None for launch in launches):
        readings["setup_time"].leftovers = [_rounded(one.head_start or 0) for one in launches]
        if peak := readings.get("peak_memory"):
            peak.leftovers = [_rounded(launch.leftover_memory) for launch in launches]
    if peak := readings.get("peak_memory"):
        if not launches[0].platform.device_type.accelerator:
            _divide_memory(peak, launches)
        elif launches[0].conditions.settings.get("cuda_graph"):
            peak.in_graph = launches[0].turns[-1].peaks()["graph_memory"]
    return readings


def _as_stored(stalls: StallFindings) -> Stalls:
    costliest = stalls.patterns[0] if stalls.patterns else None
    return Stalls(
        horizon=stalls.horizon,
        share=_rounded(stalls.share),
        standard_error=_rounded(stalls.standard_error),
        period=costliest.period if costliest else None,
        seconds=_rounded(costliest.seconds) if costliest else 0.0,
        settled=not stalls.is_open,
        unexplained=_rounded(stalls.unexplained),
        growth=_rounded(stalls.growth),
    )


def _divide_memory(peak: Reading, launches: Sequence[LaunchData]) -> None:
    """Says whose the memory of a CPU rank is."""
    idle = fmean(launch.idle_memory for launch in launches)
    own = {file: _rounded(size) for file, size in launches[0].import_memory.items()}
    peak.idle = _rounded(idle) or None
    peak.shared = _rounded(max(0.0, idle - sum(own.values()))) if idle else None
    peak.children = _rounded(typical([launch.child_memory for launch in launches]))
    if any(launch.code_memory for launch in launches):
        peak.code = [_rounded(launch.code_memory) for launch in launches]
    peak.parts = own
    peak.sites = launches[-1].setup_sites.get("peak_memory", [])


def _drift(
    launches: Sequence[LaunchData], costs: list[dict[str, float]], name: str
) -> Drift | None:
    clock = "cpu_time" if name == "cpu_time" else "step_time"
    references = [reference for launch in launches if (reference := launch.reference(clock))]
    if len(references) < len(launches):
        return None
    busy = median(cost.get("cpu_time", 0.0) / cost["step_time"] for cost in costs)
    versions = launches[0].conditions.versions
    return Drift(
        workload=f"python {versions.get('python')}, numpy {versions.get('numpy')}",
        seconds=[_rounded(reference) for reference in references],
        share=1.0 if name == "cpu_time" else round(_SENSITIVITY * min(1.0, busy / _FULLY_BUSY), 2),
    )


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
