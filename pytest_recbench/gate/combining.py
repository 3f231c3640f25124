"""Combining several launches of one side into one set of readings."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from statistics import fmean, median

from pytest_recbench.gate.counters import counter_readings
from pytest_recbench.gate.launches import LaunchData
from pytest_recbench.records.baselines import Entry, Reading, Stalls, metric_of
from pytest_recbench.records.metrics import METRICS
from pytest_recbench.units import rounded


def by_launch(launches: Sequence[LaunchData]) -> dict[str, list[Reading]]:
    """Return each figure from `recbench.record` for each launch, taken from its worst rank."""
    figures = defaultdict(list)
    for launch in launches:
        for name in dict.fromkeys(name for rank in launch.recorded for name in rank):
            ranks = [rank[name] for rank in launch.recorded if name in rank]
            metric = metric_of(name, ranks[0])
            worst = min if metric.higher_is_better else max
            # A launch that was not timed contributes only exact figures.
            if metric.exact or launch.turns:
                figures[name].append(worst(ranks, key=lambda reading: reading.value))
    return figures


def over_launches(name: str, launches: Sequence[Reading]) -> Reading:
    """Return the median. An exact figure that varies keeps its values, as a counter does."""
    values = [reading.value for reading in launches]
    update: dict[str, object] = {"value": median(values)}
    if not metric_of(name, launches[0]).exact:
        update["launches"] = values
    elif len(set(values)) > 1:
        update["by_pass"] = values
    return launches[0].model_copy(update=update)


def combine(
    launches: Sequence[LaunchData], timed: Sequence[LaunchData], named: Collection[str] = ()
) -> Entry:
    """Build an entry with the counters of `launches`, and the time and memory of `timed`.

    A time of zero is left out, unless it is `named`.
    """
    first = launches[0]
    counts = [launch.counts for launch in launches if launch.counts]
    readings = _measured(timed, named) | counter_readings(counts)
    measured = by_launch(timed)
    for name, figures in by_launch(launches).items():
        is_exact = metric_of(name, figures[0]).exact
        readings[name] = over_launches(name, figures if is_exact else measured.get(name, figures))
    if first.plan and all(launch.plan == first.plan for launch in launches):
        readings["plan"] = Reading.of_plan(first.plan)
    return Entry(
        **first.conditions.conditions(),
        metrics=readings,
        profile=next((launch.profile for launch in launches[::-1] if launch.profile), None),
    )


def _measured(launches: Sequence[LaunchData], named: Collection[str]) -> dict[str, Reading]:
    # Earlier tests can leave memory or caches behind, so memory and set-up prefer fresh processes.
    fresh = [launch for launch in launches if not launch.reused] or launches
    every, own = ([launch.figures() for launch in some] for some in (launches, fresh))
    taken = [name for figures in every for name in figures]
    readings = {}
    for name in dict.fromkeys([*filter(taken.count, METRICS), *taken]):
        metric = metric_of(name)
        values = [rounded(figures.get(name, 0.0)) for figures in (every if metric.timed else own)]
        if all(values) or (metric.least_change and (any(values) or name in named)):
            value = rounded(median(values))
            readings[name] = Reading(value=value, unit=metric.unit, launches=values)
    if setup := readings.get("setup_time"):
        setup.reused = launches[0].reused
    if (peak := readings.get("peak_memory")) and not fresh[0].platform.device_type.accelerator:
        _add_memory_breakdown(peak, fresh)
    return readings


def add_sample(entry: Entry, samples: Sequence[LaunchData], *, watched: bool) -> None:
    """Add to `entry` the block times of the first sample, for comparison with stored times.

    `watched` says that this sample was long enough to show stalls.
    """
    if not (samples and (step := entry.metrics.get("step_time"))):
        return
    first = samples[0]
    step.sample = list(map(rounded, first.series()))
    if calibrations := [sample.calibration for sample in samples if sample.calibration]:
        step.calibration = rounded(median(calibrations))
    if watched:
        seconds, period = first.stall() if first.has_stalls else (0.0, None)
        stalls = Stalls(horizon=first.timed_steps, seconds=rounded(seconds), period=period)
        entry.metrics["mean_step_time"].stalls = stalls


def _add_memory_breakdown(peak: Reading, launches: Sequence[LaunchData]) -> None:
    """Add to a CPU rank's peak memory its parts: idle, shared, children, code and leftovers."""
    idle = fmean(launch.idle_memory for launch in launches)
    own = {file: rounded(size) for file, size in launches[0].import_memory.items()}
    peak.idle = rounded(idle) or None
    peak.shared = rounded(fmean(launch.shared_memory for launch in launches)) if idle else None
    peak.children = rounded(median(launch.child_memory for launch in launches))
    peak.code = [rounded(launch.code_memory) for launch in launches]
    peak.leftovers = [rounded(launch.leftover_memory) for launch in launches]
    peak.parts = own
