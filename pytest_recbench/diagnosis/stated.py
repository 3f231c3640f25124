"""Causes that the readings themselves state: threads, stalls, helpers, set-up and memory."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from pytest_recbench.diagnosis.sites import growth_by_site
from pytest_recbench.records.baselines import Baseline, Entry, Reading
from pytest_recbench.records.counts import Line, Site
from pytest_recbench.records.results import MetricResult
from pytest_recbench.units import quantity

_LEAST_SHARE = 0.3
"""Of the slowdown. Less than this is not worth naming, and may be noise."""


@dataclass(frozen=True)
class Clues:
    """What a trial saw on our side that no baseline stores."""

    threads_set_at: Line | None = None
    busiest_child: Line | None = None
    largest_child: Line | None = None
    busiest_thread: Line | None = None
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
) -> Iterator[str]:
    old, mean = baseline.entry, metrics.get("mean_step_time")
    slower = max(slowdown(metrics.get("step_time")), slowdown(mean))
    threads = old.threads or baseline.platform.threads
    if slower and new.threads and threads and threads != new.threads:
        where = _at(clues.threads_set_at)
        yield f"torch's thread count on each rank changed: {threads} → {new.threads}{where}"
    if mean and slowdown(mean):
        yield from _stalls(mean, metrics["step_time"], clues)
    helpers = growth("child_cpu_time", old, metrics)
    if 0 < _LEAST_SHARE * slower < helpers and not growth("data_wait", old, metrics) > helpers / 2:
        text = f"its child processes use {quantity(helpers, 's')} more CPU time for every step"
        yield text + _started("busiest", clues.busiest_child)
    # A thread that holds the GIL delays the step on whichever line that happens to be.
    thread_time = _further_thread_time(old, new)
    if 0 < _LEAST_SHARE * slower < thread_time and not waits_for_data(old, metrics):
        more = quantity(thread_time, "s")
        where = f"; the busiest runs {clues.busiest_thread}" if clues.busiest_thread else ""
        yield f"its other Python threads use {more} more CPU time for every step{where}"
    if _regressed(metrics, "setup_time"):
        yield from _setup(old.metrics["setup_time"], metrics["setup_time"], clues)
    if _regressed(metrics, "peak_memory"):
        yield from _memory(old.metrics["peak_memory"], metrics["peak_memory"], clues)


def _further_thread_time(old: Entry, new: Entry) -> float:
    was, now = (one.profile.thread_time if one.profile else None for one in (old, new))
    # Threads that both sides have are in the step's way on both, and their time scatters.
    return now - was if now and was is not None and now > 2 * was else 0.0


def _setup(old: Reading, new: Reading, clues: Clues) -> Iterator[str]:
    extra = new.value - old.value
    if site := _most_grown(old, new, _LEAST_SHARE * extra):
        yield f"the set-up takes {quantity(min(site.total, extra), 's')} longer at {site.line}"
        return
    for activity, seconds in clues.setup_times.items():
        if seconds > extra / 2:
            yield f"{activity} takes {quantity(seconds, 's')} of the set-up"


def _most_grown(old: Reading, new: Reading, least: float) -> Site | None:
    grown = [site for site in growth_by_site(old.sites, new.sites) if site.total > least]
    return max(grown, key=lambda site: site.total, default=None)


def _started(which: str, line: Line | None) -> str:
    return f"; the {which} was started at {line}" if line else ""


def _regressed(metrics: Mapping[str, MetricResult], name: str) -> bool:
    return name in metrics and metrics[name].gated and metrics[name].verdict == "regressed"


def _at(line: Line | None) -> str:
    return f" at {line}" if line else ""


def _stalls(mean: MetricResult, typical: MetricResult, clues: Clues) -> Iterator[str]:
    added = slowdown(mean) - slowdown(typical)
    if not (mean.stalls and mean.stalls.seconds and added > _LEAST_SHARE * slowdown(mean)):
        return
    when = f"every {mean.stalls.period} steps" if mean.stalls.period else "now and then"
    within = " in the garbage collector" if clues.stall_is_collection else ""
    cost = f"+{quantity(added, 's')} a step"
    length = quantity(mean.stalls.seconds, "s")
    yield f"a stall of {length} {when} ({cost}){within}{_at(clues.stall_line)}"


def _memory(old: Reading, new: MetricResult, clues: Clues) -> Iterator[str]:
    if old.shared is None or new.change is None:
        return
    least = _LEAST_SHARE * old.value * new.change
    site = _most_grown(old, new, least)
    imports = {file: size - old.parts.get(file, 0) for file, size in new.parts.items()}
    imports = {file: more for file, more in imports.items() if more > least}
    for file, more in imports.items():
        where = _at(site.line) if site and len(imports) == 1 else ""
        yield f"importing {file} takes {quantity(more, 'B')} more{where}"
    if site and not imports:
        yield f"the set-up takes {quantity(site.total, 'B')} more at {site.line}"
    if (more := new.children - old.children) > least:
        text = f"its child processes, such as loader workers, hold {quantity(more, 'B')} more"
        yield text + _started("largest", clues.largest_child)
