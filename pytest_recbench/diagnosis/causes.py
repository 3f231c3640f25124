"""Where a regression shows, in a few lines. They also rank the hunks that may have caused it."""

from collections.abc import Iterator, Mapping, Sequence

from pytest_recbench.diagnosis.contributors import Change, changes, is_layer, is_optimizer
from pytest_recbench.diagnosis.labels import OTHER
from pytest_recbench.diagnosis.sites import Symptom, changed_shape, counted_causes
from pytest_recbench.diagnosis.stated import Clues, slowdown, stated_causes, waits_for_data
from pytest_recbench.gate.comparison import Comparison
from pytest_recbench.gate.differences import version_changes
from pytest_recbench.records.baselines import Entry
from pytest_recbench.records.counts import Line
from pytest_recbench.records.profiles import Activity, Profile
from pytest_recbench.records.results import MetricResult
from pytest_recbench.stack import LIBRARIES
from pytest_recbench.units import quantity

_SHOWN = 3
_LEAST_GROWTH = 0.25
"""Of an activity's own time: single activities vary this much between launches."""
_LEAST_OF_STEP = 0.02
_LEAST_SHARE = 0.15
_LEAST_EXPLAINED = 0.3


def diagnose(comparison: Comparison, clues: Clues) -> list[Symptom]:
    """Say where a regression shows. What was counted comes before what profiles suggest."""
    metrics, new = comparison.metrics, comparison.current
    regressed = {name for name, m in metrics.items() if m.gated and m.verdict == "regressed"}
    # Nothing that is known of a step explains a figure that the test records itself.
    if all(metrics[name].recorded for name in regressed):
        return []
    found = []
    if "plan" in regressed:
        moved = metrics["plan"].detail
        others = ", among others" if len(moved) > 1 else ""
        found.append(Symptom(f"the sharding plan changed: {moved[0]}{others}"))
    counters = comparison.baselines.get("counters")
    counted = counted_causes(counters.entry, metrics) if counters else []
    if counters and counted and (shape := changed_shape(counters.entry, new)):
        counted[0].figures.append(shape.what)
        counted += [shape] if shape.line not in [one.line for one in counted] else []
    timings = comparison.timing.reference or comparison.baselines.get("timings")
    if not (timings and "step_time" in metrics and metrics["step_time"].baseline is not None):
        return [*found, *counted]
    old = timings.entry
    found += stated_causes(timings, new, metrics, clues)
    context = [f"upgraded: {one}" for one in version_changes(old, new, (*LIBRARIES, "python"))]
    profiled = []
    if old.profile and new.profile:
        profiled = _profiled(changes(old.profile, new.profile), old, metrics, counted)
        context += _state_changes(old.profile, new.profile)
    return [*found, *counted, *profiled, *map(Symptom, context)]


def _profiled(
    found: Sequence[Change],
    old: Entry,
    metrics: Mapping[str, MetricResult],
    counted: Sequence[Symptom],
) -> list[Symptom]:
    """Return the activities that grew. One whose line a counter has named gets its time there."""
    assert old.profile is not None
    if not (measured := slowdown(metrics["step_time"])):
        return []
    grown = _slower(found, old.profile, measured)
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
            symptoms.append(Symptom(_straggler(change) + _subject(change), line, [figure]))
    return symptoms


def _slower(found: Sequence[Change], old: Profile, measured: float) -> list[Change]:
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
    return [change for change in grown if change.growth("seconds") >= _LEAST_SHARE * total]


def _straggler(change: Change) -> str:
    rank = change.leading.rank if change.leading.kind != "communication" else None
    uneven_before = any(activity.rank == rank for activity in change.old)
    return "" if rank is None or uneven_before else f"rank {rank} straggles: "


def _subject(change: Change) -> str:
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
