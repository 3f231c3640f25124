"""What the readings themselves state: threads, stalls, helpers, set-up and memory."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from pytest_recbench.diagnosis.sites import Symptom
from pytest_recbench.records.baselines import Baseline, Entry, Reading
from pytest_recbench.records.counts import Line
from pytest_recbench.records.results import MetricResult
from pytest_recbench.units import quantity

_LEAST_SHARE = 0.3
"""Of the slowdown. Less than this is not worth naming, and may be noise."""


@dataclass(frozen=True)
class Clues:
    """What a trial saw on our side that no baseline stores."""

    stall_line: Line | None = None
    stall_is_collection: bool = False
    setup_times: Mapping[str, float] = field(default_factory=dict)


def slowdown(metric: MetricResult | None) -> float:
    """In seconds per step. Zero if it is within the tolerance, or near it and may be noise."""
    if metric is None or metric.change is None or metric.change <= metric.tolerance:
        return 0.0
    if metric.interval and metric.interval[0] <= 0 and metric.change <= 2 * metric.tolerance:
        return 0.0
    return metric.value - metric.value / (1 + metric.change)


def growth(name: str, old: Entry, metrics: Mapping[str, Reading]) -> float:
    """Of a metric that is left out where it is zero."""
    if name not in metrics:
        return 0.0
    return metrics[name].value - (old.metrics[name].value if name in old.metrics else 0.0)


def waits_for_data(old: Entry, metrics: Mapping[str, MetricResult]) -> bool:
    return 0 < _LEAST_SHARE * slowdown(metrics.get("step_time")) < growth("data_wait", old, metrics)


def stated_causes(
    baseline: Baseline, new: Entry, metrics: Mapping[str, MetricResult], clues: Clues
) -> Iterator[Symptom]:
    old, mean = baseline.entry, metrics.get("mean_step_time")
    slower = max(slowdown(metrics.get("step_time")), slowdown(mean))
    threads = old.threads or baseline.platform.threads
    if slower and new.threads and threads and threads != new.threads:
        yield Symptom(f"torch's thread count on each rank changed: {threads} → {new.threads}")
    if mean and slowdown(mean):
        yield from _stalls(mean, metrics["step_time"], clues)
    helpers = growth("child_cpu_time", old, metrics)
    if 0 < _LEAST_SHARE * slower < helpers and not growth("data_wait", old, metrics) > helpers / 2:
        more = quantity(helpers, "s")
        yield Symptom(f"its child processes use {more} more CPU time for every step")
    # A thread that holds the GIL delays the step on whichever line that happens to be.
    thread_time = _further_thread_time(old, new)
    if 0 < _LEAST_SHARE * slower < thread_time and not waits_for_data(old, metrics):
        more = quantity(thread_time, "s")
        yield Symptom(f"its other Python threads use {more} more CPU time for every step")
    if _regressed(metrics, "setup_time"):
        for activity, seconds in clues.setup_times.items():
            if seconds > growth("setup_time", old, metrics) / 2:
                yield Symptom(f"{activity} takes {quantity(seconds, 's')} of the set-up")
    if _regressed(metrics, "peak_memory"):
        yield from map(Symptom, _memory(old, new, metrics["peak_memory"]))


def _further_thread_time(old: Entry, new: Entry) -> float:
    was, now = (one.profile.thread_time if one.profile else None for one in (old, new))
    # Threads that both sides have are in the step's way on both, and their time scatters.
    return now - was if now and was is not None and now > 2 * was else 0.0


def _regressed(metrics: Mapping[str, MetricResult], name: str) -> bool:
    return name in metrics and metrics[name].gated and metrics[name].verdict == "regressed"


def _stalls(mean: MetricResult, typical: MetricResult, clues: Clues) -> Iterator[Symptom]:
    added = slowdown(mean) - slowdown(typical)
    if not (mean.stalls and mean.stalls.seconds and added > _LEAST_SHARE * slowdown(mean)):
        return
    when = f"every {mean.stalls.period} steps" if mean.stalls.period else "now and then"
    within = " in the garbage collector" if clues.stall_is_collection else ""
    cost = f"+{quantity(added, 's')} a step"
    length = quantity(mean.stalls.seconds, "s")
    yield Symptom(f"a stall of {length} {when} ({cost}){within}", clues.stall_line)


def _memory(old: Entry, new: Entry, peak: MetricResult) -> Iterator[str]:
    if old.profile and new.profile and new.profile.growth > 2 * old.profile.growth:
        rise = quantity(new.profile.growth, "B")
        yield f"a memory leak: the peak rises by {rise} with every step"
    before = old.metrics["peak_memory"]
    if before.shared is None or peak.change is None:
        return
    least = _LEAST_SHARE * before.value * peak.change
    for file, size in peak.parts.items():
        if (more := size - before.parts.get(file, 0)) > least:
            yield f"importing {file} takes {quantity(more, 'B')} more"
    if (more := peak.children - before.children) > least:
        yield f"its child processes, such as loader workers, hold {quantity(more, 'B')} more"
