"""Why a benchmark regressed, in a few lines, the likeliest cause first."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from pytest_recbench.diagnosis.contributors import Change, changes, is_layer, is_optimizer
from pytest_recbench.diagnosis.labels import OTHER
from pytest_recbench.diagnosis.sites import CountedCause, counted_causes, largest_holders
from pytest_recbench.diagnosis.stated import Clues, slowdown, stated_causes, waits_for_data
from pytest_recbench.gate.comparison import Comparison
from pytest_recbench.gate.differences import version_changes
from pytest_recbench.records.baselines import Entry
from pytest_recbench.records.metrics import PEAK
from pytest_recbench.records.profiles import Activity, Profile
from pytest_recbench.records.results import MetricResult
from pytest_recbench.stack import LIBRARIES
from pytest_recbench.units import percent, quantity

_SHOWN = 3
_LEAST_GROWTH = 0.25
"""Of an activity's own time: single activities vary this much between launches."""
_LEAST_OF_STEP = 0.02
_LEAST_SHARE = 0.15
_LEAST_EXPLAINED = 0.3
_PACE_WORTH_A_WORD = 0.1
_MOST = 0.5
"""Beside a cause that slows everything, such as more threads, only so large a share is told."""
_NO_CAUSE = "The evidence names no cause"


def diagnose(comparison: Comparison, clues: Clues) -> list[str]:
    """Nothing unless something regressed. Proven causes come before those read from profiles."""
    metrics, new = comparison.metrics, comparison.current
    regressed = {name for name, m in metrics.items() if m.gated and m.verdict == "regressed"}
    # Nothing that is known of a step explains a figure that the test records itself.
    if all(metrics[name].recorded for name in regressed):
        return []
    lines = []
    if "plan" in regressed:
        moved = metrics["plan"].detail
        others = ", among others" if len(moved) > 1 else ""
        lines.append(f"the sharding plan changed: {moved[0]}{others}")
    counters = comparison.baselines.get("counters")
    timings = comparison.timing.reference or comparison.baselines.get("timings")
    counted = counted_causes(counters.entry, metrics) if counters else []
    counted = [_with_phase(cause, new.profile) if new.profile else cause for cause in counted]
    context = largest_holders(metrics[PEAK]) if PEAK in regressed else []
    if not (timings and "step_time" in metrics and metrics["step_time"].baseline is not None):
        return [*lines, *map(str, counted), *context]

    old = timings.entry
    lines += stated_causes(timings, new, metrics, clues)
    context += [f"upgraded: {one}" for one in version_changes(old, new, (*LIBRARIES, "python"))]
    if not (old.profile and new.profile):
        lines += map(str, counted)
        return [*lines, *context]

    found = changes(old.profile, new.profile)
    # A count can end a run before its timing is sure, and small shares of that timing are noise.
    interval = metrics["step_time"].interval
    unsure = bool(counted and interval and interval[0] <= 0)
    timed = _timed_causes(found, old, metrics, counted, explained=bool(lines) or unsure)
    lines += [*map(str, counted), *timed]
    if "peak_memory" in regressed and not lines:
        lines += _memory_causes(found, old.profile, new.profile, metrics["peak_memory"])
    if timed:
        lines += _straggler(old.profile, new.profile, lines)
    context += _state_changes(old.profile, new.profile)
    pace = found[0].pace - 1 if found else 0.0
    if pace > _PACE_WORTH_A_WORD and not lines:
        context.append(f"the typical activity takes {percent(pace)}, as on a slower machine")
    return [*(lines or [f"{_NO_CAUSE} in the step: no part of it stands out"]), *context]


def _with_phase(cause: CountedCause, profile: Profile) -> CountedCause:
    phases = {activity.phase for activity in profile.breakdown if activity.place == cause.place}
    if len(phases) != 1 or OTHER in phases or ": " in cause.what:
        return cause
    return replace(cause, what=f"{cause.what} in {phases.pop()}")


def _timed_causes(
    found: Sequence[Change],
    old: Entry,
    metrics: Mapping[str, MetricResult],
    counted: Sequence[CountedCause],
    *,
    explained: bool,
) -> list[str]:
    """A cause that a counter has named already gets its time added there."""
    assert old.profile is not None
    measured = slowdown(metrics["step_time"])
    if not measured:
        return []
    grown = _slower(found, old.profile, measured)
    # Profiling slows a step down, so the profile gives the shares, and the clock gives the time.
    total = max(measured, sum(change.growth("seconds") for change in grown))
    lines: list[str] = []
    for change in grown[:_SHOWN]:
        share = change.growth("seconds") / total
        figure = f"+{quantity(share * measured, 's')}, {share:.0%} of the slowdown"
        if same := [cause for cause in counted if cause.place == change.leading.place]:
            if "of the slowdown" not in "".join(same[0].figures):
                same[0].figures.append(figure)
        elif change.leading.kind == "host" and not lines and waits_for_data(old, metrics):
            lines.append(f"waiting for data ({figure}){_where(change.leading)}")
        elif not explained or (share > _MOST and change.leading.kind != "communication"):
            lines.append(_describe(change, figure))
    return lines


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


def _largest(found: Sequence[Change], field: str) -> list[Change]:
    grown = [change for change in found if change.growth(field) > 0]
    return sorted(grown, key=lambda change: -change.growth(field))[:1]


def _memory_causes(
    found: Sequence[Change], old: Profile, new: Profile, peak: MetricResult
) -> Iterator[str]:
    if new.growth > 2 * old.growth:
        text = f"a memory leak: the peak rises by {quantity(new.growth, 'B')} with every step"
        for change in _largest(found, "kept"):
            if change.growth("kept") > new.growth / 4:
                keeping = max(change.new, key=lambda activity: activity.kept)
                text += f"; never freed is what {_subject(change)} allocates{_where(keeping)}"
        yield text
        return
    rise = (peak.baseline or 0) * (peak.change or 0)
    for change in _largest(found, "allocated"):
        if (more := change.growth("allocated")) > _LEAST_EXPLAINED * rise:
            yield _describe(change, f"+{quantity(more, 'B')} allocated")


def _describe(change: Change, figure: str) -> str:
    rank = change.leading.rank if change.leading.kind != "communication" else None
    uneven_before = any(activity.rank == rank for activity in change.old)
    who = "" if rank is None or uneven_before else f"rank {rank} straggles: "
    return f"{who}{_subject(change)} ({figure}){_where(change.leading)}"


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


def _where(activity: Activity) -> str:
    return f" at {activity.place}: {activity.code}" if activity.place else ""


def _straggler(old: Profile, new: Profile, lines: list[str]) -> Iterator[str]:
    if len(old.own_time) != len(new.own_time) or len(new.own_time) < 2:
        return
    growth = [now - before for before, now in zip(old.own_time, new.own_time, strict=True)]
    rank = growth.index(max(growth))
    lead = new.own_time[rank] - max(t for other, t in enumerate(new.own_time) if other != rank)
    least = _LEAST_GROWTH * new.own_time[rank]
    stands_out = min(lead, growth[rank] - _median_of_others(growth, rank)) > least
    if stands_out and not any("straggles" in line for line in lines):
        yield f"rank {rank} straggles: it works {quantity(lead, 's')} longer than any other"


def _median_of_others(values: Sequence[float], but: int) -> float:
    others = sorted(value for index, value in enumerate(values) if index != but)
    return others[len(others) // 2]


def _state_changes(old: Profile, new: Profile) -> Iterator[str]:
    for name in {**old.state, **new.state}:
        before, now = old.state.get(name, "none"), new.state.get(name, "none")
        if before != now:
            yield f"{name}: {before} → {now}"
