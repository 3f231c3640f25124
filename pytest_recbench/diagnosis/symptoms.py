"""Describing where a regression shows, from its readings, counters and profiles.

`diagnose` is the entry point. Its symptoms also rank the hunks in the search for culprits.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from pytest_recbench.diagnosis.profiles import Change, changes, is_layer, is_optimizer
from pytest_recbench.diagnosis.sites import Symptom, changed_shape, symptoms_from_counters
from pytest_recbench.diagnosis.traces import OTHER
from pytest_recbench.gate.comparison import Comparison
from pytest_recbench.gate.identity import version_changes
from pytest_recbench.records.baselines import Baseline, Entry, Reading
from pytest_recbench.records.counts import Line
from pytest_recbench.records.profiles import Activity, Profile
from pytest_recbench.records.results import MetricResult
from pytest_recbench.stack import LIBRARIES
from pytest_recbench.units import quantity

_LEAST_SHARE = 0.3
"""The share of a regression that a symptom must explain to be named. Less may be noise."""
_SHOWN = 3
_LEAST_GROWTH = 0.25
"""The share by which an activity's time must grow. Activities vary this much between launches."""
_LEAST_OF_STEP = 0.02
_MIN_ACTIVITY_SHARE = 0.15
_LEAST_EXPLAINED = 0.3


@dataclass(frozen=True)
class DiagnosisInput:
    """Observations of the candidate that the diagnosis needs and that baselines do not store."""

    stall_line: Line | None = None
    stall_is_collection: bool = False
    setup_times: Mapping[str, float] = field(default_factory=dict)


def slowdown(metric: MetricResult | None) -> float:
    """Return the seconds added to each step, or 0 if within the tolerance or possibly noise."""
    if metric is None or metric.change is None or metric.change <= metric.tolerance:
        return 0.0
    if metric.interval and metric.interval[0] <= 0 and metric.change <= 2 * metric.tolerance:
        return 0.0
    return metric.value - metric.value / (1 + metric.change)


def growth(name: str, old: Entry, metrics: Mapping[str, Reading]) -> float:
    """Return how much a metric grew. An absent baseline counts as 0, as zeros are left out."""
    if name not in metrics:
        return 0.0
    return metrics[name].value - (old.metrics[name].value if name in old.metrics else 0.0)


def waits_for_data(old: Entry, metrics: Mapping[str, MetricResult]) -> bool:
    """Return whether longer waits for data explain a good share of the slowdown."""
    return 0 < _LEAST_SHARE * slowdown(metrics.get("step_time")) < growth("data_wait", old, metrics)


def symptoms_from_readings(
    baseline: Baseline, new: Entry, metrics: Mapping[str, MetricResult], inputs: DiagnosisInput
) -> Iterator[Symptom]:
    """Yield the symptoms in the readings: threads, stalls, child processes, set-up and memory."""
    old, mean = baseline.entry, metrics.get("mean_step_time")
    slower = max(slowdown(metrics.get("step_time")), slowdown(mean))
    threads = old.threads or baseline.platform.threads
    if slower and new.threads and threads and threads != new.threads:
        yield Symptom(f"torch's thread count on each rank changed: {threads} → {new.threads}")
    if mean and slowdown(mean):
        yield from _stall_symptoms(mean, metrics["step_time"], inputs)
    child_time = growth("child_cpu_time", old, metrics)
    if (
        0 < _LEAST_SHARE * slower < child_time
        and not growth("data_wait", old, metrics) > child_time / 2
    ):
        more = quantity(child_time, "s")
        yield Symptom(f"child processes, such as loader workers, use {more} more CPU time a step")
    # A thread that holds the GIL delays the step at arbitrary lines, so no profile would name it.
    thread_time = _extra_thread_time(old, new)
    if 0 < _LEAST_SHARE * slower < thread_time and not waits_for_data(old, metrics):
        more = quantity(thread_time, "s")
        yield Symptom(f"its other Python threads use {more} more CPU time for every step")
    if _regressed(metrics, "setup_time"):
        for activity, seconds in inputs.setup_times.items():
            if seconds > growth("setup_time", old, metrics) / 2:
                yield Symptom(f"{activity} takes {quantity(seconds, 's')} of the set-up")
    if _regressed(metrics, "peak_memory"):
        yield from map(Symptom, _memory_symptoms(old, new, metrics["peak_memory"]))


def _extra_thread_time(old: Entry, new: Entry) -> float:
    was, now = (one.profile.thread_time if one.profile else None for one in (old, new))
    # Require a doubling: threads that both sides have slow both, and their time is noisy.
    return now - was if now and was is not None and now > 2 * was else 0.0


def _regressed(metrics: Mapping[str, MetricResult], name: str) -> bool:
    return name in metrics and metrics[name].gated and metrics[name].verdict == "regressed"


def _stall_symptoms(
    mean: MetricResult, typical: MetricResult, inputs: DiagnosisInput
) -> Iterator[Symptom]:
    added = slowdown(mean) - slowdown(typical)
    if not (mean.stalls and mean.stalls.seconds and added > _LEAST_SHARE * slowdown(mean)):
        return
    when = f"every {mean.stalls.period} steps" if mean.stalls.period else "now and then"
    within = " in the garbage collector" if inputs.stall_is_collection else ""
    cost = f"+{quantity(added, 's')} a step"
    length = quantity(mean.stalls.seconds, "s")
    yield Symptom(f"a stall of {length} {when} ({cost}){within}", inputs.stall_line)


def _memory_symptoms(old: Entry, new: Entry, peak: MetricResult) -> Iterator[str]:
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
        yield f"child processes, such as loader workers, hold {quantity(more, 'B')} more"


def diagnose(comparison: Comparison, inputs: DiagnosisInput) -> list[Symptom]:
    """Return the symptoms of a regression. Those from counters precede those from profiles."""
    metrics, new = comparison.metrics, comparison.current
    regressed = {name for name, m in metrics.items() if m.gated and m.verdict == "regressed"}
    # Measurements of the step cannot explain a metric that the test records itself.
    if all(metrics[name].recorded for name in regressed):
        return []
    found = []
    if "plan" in regressed:
        moved = metrics["plan"].detail
        others = ", among others" if len(moved) > 1 else ""
        found.append(Symptom(f"the sharding plan changed: {moved[0]}{others}"))
    counters = comparison.baselines.get("counters")
    counted = symptoms_from_counters(counters.entry, metrics) if counters else []
    if counters and counted and (shape := changed_shape(counters.entry, new)):
        counted[0].figures.append(shape.what)
        counted += [shape] if shape.line not in [one.line for one in counted] else []
    timings = comparison.timing.reference or comparison.baselines.get("timings")
    if not (timings and "step_time" in metrics and metrics["step_time"].baseline is not None):
        return [*found, *counted]
    old = timings.entry
    found += symptoms_from_readings(timings, new, metrics, inputs)
    context = [f"upgraded: {one}" for one in version_changes(old, new, (*LIBRARIES, "python"))]
    profiled = []
    if old.profile and new.profile:
        profiled = _profile_symptoms(changes(old.profile, new.profile), old, metrics, counted)
        context += _state_changes(old.profile, new.profile)
    return [*found, *counted, *profiled, *map(Symptom, context)]


def _profile_symptoms(
    found: Sequence[Change],
    old: Entry,
    metrics: Mapping[str, MetricResult],
    counted: Sequence[Symptom],
) -> list[Symptom]:
    """Return symptoms for the activities that slowed down.

    If a symptom in `counted` already names the line, the time is added to its figures instead.
    """
    assert old.profile is not None
    if not (measured := slowdown(metrics["step_time"])):
        return []
    grown = _slower_activities(found, old.profile, measured)
    # Profiling slows a step down, so the profile gives the shares, and the clock gives the time.
    total = max(measured, sum(change.growth("seconds") for change in grown))
    symptoms: list[Symptom] = []
    for change in grown[:_SHOWN]:
        share, line = change.growth("seconds") / total, _line_of(change.leading)
        figure = f"+{quantity(share * measured, 's')}, {share:.0%} of the slowdown"
        if same := [one for one in counted if line and one.line == line]:
            if "of the slowdown" not in "".join(same[0].figures):
                same[0].figures.append(figure)
        elif change.leading.kind == "host" and not symptoms and waits_for_data(old, metrics):
            symptoms.append(Symptom("waiting for data", line, [figure]))
        else:
            symptoms.append(Symptom(_straggler_prefix(change) + _describe(change), line, [figure]))
    return symptoms


def _slower_activities(found: Sequence[Change], old: Profile, measured: float) -> list[Change]:
    """Return the largest slowdowns in the profile, or none if they explain too little."""
    step = max(*old.own_time, sum(activity.seconds for activity in old.breakdown))
    grown = [
        change
        for change in found
        if change.growth("seconds") > max(_LEAST_GROWTH * change.before, _LEAST_OF_STEP * step)
    ]
    # An activity that seems new may only have been too short for the baseline to keep.
    grown = [one for one in grown if one.old or one.growth("seconds") > 3 * old.cut * len(one.new)]
    grown.sort(key=lambda change: -change.growth("seconds"))
    total = sum(change.growth("seconds") for change in grown)
    if total < _LEAST_EXPLAINED * measured:
        return []
    return [change for change in grown if change.growth("seconds") >= _MIN_ACTIVITY_SHARE * total]


def _straggler_prefix(change: Change) -> str:
    rank = change.leading.rank if change.leading.kind != "communication" else None
    uneven_before = any(activity.rank == rank for activity in change.old)
    return "" if rank is None or uneven_before else f"rank {rank} straggles: "


def _describe(change: Change) -> str:
    activity = change.leading
    phases = " and ".join(sorted({a.phase for a in change.new} - {OTHER}, reverse=True))
    within = f" in {phases}" if phases else ""
    operators = ", ".join(change.operators()[:3])
    if activity.kind == "communication":
        extra = "an extra " if change.growth("calls") > 0.001 else ""
        return f"{extra}{activity.name or 'waking after collectives'}{within}"
    if is_optimizer(activity):
        return f"the {activity.phase}: {operators if activity.kind == 'compute' else 'Python'}"
    if activity.kind == "host":
        return f"{f'launching {operators}' if operators else 'Python'}{within}"
    if is_layer(activity):
        return f"layer {activity.name}{within}"
    return f"{operators or 'operators'}{within}"


def _line_of(activity: Activity) -> Line | None:
    file, _, number = activity.place.rpartition(":")
    return Line(file=file, number=int(number), code=activity.code) if number.isdecimal() else None


def _state_changes(old: Profile, new: Profile) -> Iterator[str]:
    for name in {**old.state, **new.state}:
        before, now = old.state.get(name, "none"), new.state.get(name, "none")
        if before != now:
            yield f"{name}: {before} → {now}"
