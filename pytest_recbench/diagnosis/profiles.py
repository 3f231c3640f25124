"""Building a profile from the ranks' timelines or from trace files, and comparing two profiles."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

from pydantic import BaseModel

from pytest_recbench.diagnosis.timeline import Key, Timeline
from pytest_recbench.diagnosis.traces import MERGED, Events, read_events
from pytest_recbench.errors import RecbenchError
from pytest_recbench.records.files import read_documents
from pytest_recbench.records.profiles import (
    MOST_ACTIVITIES,
    SPENT_ON,
    Activity,
    Profile,
    RankProfile,
    thin_memory_curve,
)

LINE_SEPARATOR = "\n"
"""Separates `file:number` from the source text in `Key.line`."""
_MOST_OPERATORS = 4
_MEMORY_POINTS = 120
_MIN_ACTIVITIES_FOR_PACE = 8
_MIN_STEP_SHARE_FOR_PACE = 0.003


class _Sums(BaseModel):
    key: Key
    seconds: dict[int, float]
    operators: dict[str, float]
    calls: int
    allocated: int
    kept: int


class _Transfer(BaseModel):
    key: Key
    step: int
    seconds: float
    exposed: float


class RankSummary(BaseModel):
    """One rank's timeline, reduced to the totals that it sends to the controller."""

    steps: int
    sums: list[_Sums]
    transfers: list[_Transfer]
    memory: list[tuple[float, int]]


def summarise(timeline: Timeline, memory: Sequence[tuple[float, int]]) -> RankSummary:
    return RankSummary(
        steps=len(timeline.windows),
        sums=[_Sums(key=key, **vars(tally)) for key, tally in timeline.tallies.items()],
        transfers=[
            _Transfer(
                key=t.key, step=t.step, seconds=(t.span.end - t.span.start) / 1e6, exposed=t.exposed
            )
            for t in timeline.transfers
        ],
        memory=[(round(at, 6), used) for at, used in thin_memory_curve(memory, _MEMORY_POINTS)],
    )


def memory_in_use(events: Events, resident: int = 0) -> list[tuple[float, int]]:
    """Return the bytes in use over time, in seconds: the device's if it has any, else the host's.

    On CPU the profiler knows only the allocations that it saw, so the curve starts at `resident`.
    """
    on_device = any(event.on_device for event in events.allocations)
    seen = [event for event in events.allocations if event.on_device == on_device]
    base = 0 if on_device or not seen else resident - (seen[0].total - seen[0].bytes)
    return [((event.time - seen[0].time) / 1e6, max(0, base + event.total)) for event in seen]


def join_ranks(ranks: Sequence[RankSummary], block: int | None = None) -> Profile:
    """Combine the ranks' summaries into one profile.

    An activity's time is its median over blocks of `block` steps. A rank's totals are means.
    """
    shortest = _shortest_transfers(ranks)
    by_key: dict[Key, dict[int, tuple[float, _Sums]]] = defaultdict(dict)
    profiles, own_time = [], []
    for number, rank in enumerate(ranks):
        sums = {entry.key: entry.model_copy(deep=True) for entry in rank.sums}
        spent, phases = dict.fromkeys(SPENT_ON, 0.0), defaultdict[str, float](float)
        for transfer, least in zip(rank.transfers, shortest[number], strict=True):
            # The rank that came last waited for nobody, so its time is that of moving the data.
            moving = min(transfer.exposed, least)
            spent["waiting"] += transfer.exposed - moving
            phases[transfer.key.phase] += transfer.exposed - moving
            empty = _Sums(key=transfer.key, seconds={}, operators={}, calls=0, allocated=0, kept=0)
            seconds = sums.setdefault(transfer.key, empty).seconds
            seconds[transfer.step] = seconds.get(transfer.step, 0.0) + moving
        own = 0.0
        for key, entry in sums.items():
            spent[key.kind] += sum(entry.seconds.values())
            phases[key.phase] += sum(entry.seconds.values())
            typical = _median_of_block_means(entry.seconds, rank.steps, block or rank.steps)
            by_key[key][number] = (typical, entry)
            own += 0 if key.kind == "communication" else typical
        own_time.append(_rounded(own))
        spent, by_phase = (_per_step(totals.items(), rank.steps) for totals in (spent, phases))
        profiles.append(RankProfile(spent=spent, phases=by_phase, memory=rank.memory))
    activities = [_activity(key, found, ranks) for key, found in by_key.items()]
    activities.sort(key=lambda activity: -activity.seconds)
    return Profile(
        steps=ranks[0].steps,
        breakdown=activities[:MOST_ACTIVITIES],
        own_time=own_time,
        ranks=profiles,
    )


def _shortest_transfers(ranks: Sequence[RankSummary]) -> list[list[float]]:
    """Return, for each rank's collectives, the least time that any rank spent in the same one.

    Collectives are matched by phase, kind and order, so the ranks need no shared clock.
    """
    series: dict[tuple[str, str, int], list[float]] = defaultdict(list)
    names: list[list[tuple[str, str, int]]] = []
    for rank in ranks:
        seen = Counter[tuple[str, str]]()
        names.append([])
        for transfer in rank.transfers:
            seen[kind := (transfer.key.phase, transfer.key.name)] += 1
            names[-1].append((*kind, seen[kind]))
            series[names[-1][-1]].append(transfer.seconds)
    return [[min(series[name]) for name in own] for own in names]


def _median_of_block_means(seconds: dict[int, float], steps: int, block: int) -> float:
    blocks = [range(start, start + block) for start in range(0, steps - block + 1, block)]
    return median(fmean(seconds.get(step, 0.0) for step in steps) for steps in blocks)


def _activity(
    key: Key, found: dict[int, tuple[float, _Sums]], ranks: Sequence[RankSummary]
) -> Activity:
    """Build an activity from its figures by rank, with the time of the slowest rank."""
    most, *others = sorted(found, key=lambda rank: -found[rank][0])
    (seconds, sums), steps = found[most], ranks[most].steps
    alone = len(ranks) > 1 and all(2 * found[rank][0] < seconds for rank in others)
    place, _, code = key.line.partition(LINE_SEPARATOR)
    operators = sorted(sums.operators.items(), key=lambda item: -item[1])[:_MOST_OPERATORS]
    every = [entry for _, entry in found.values()]
    return Activity(
        kind=key.kind,
        phase=key.phase,
        name=key.name,
        place=place,
        code=code,
        seconds=_rounded(seconds),
        calls=round(max(entry.calls for entry in every) / steps, 3),
        allocated=max(entry.allocated for entry in every) // steps,
        kept=max(entry.kept for entry in every) // steps,
        rank=most if alone else None,
        operators=_per_step(operators, steps),
    )


def _per_step(totals: Iterable[tuple[str, float]], steps: int) -> dict[str, float]:
    return {name: _rounded(total / steps) for name, total in totals}


def _rounded(seconds: float) -> float:
    return round(seconds, 7)


@dataclass(frozen=True, eq=False)
class Change:
    """Related activities, such as a layer's forward and backward, in an old and a new profile."""

    old: Sequence[Activity]
    new: Sequence[Activity]
    pace: float
    """The machine's overall slowdown, as a ratio. Old times are multiplied by it."""

    def growth(self, field: str) -> float:
        """Return how much a field of `Activity` grew, in total over the activities."""
        old, new = (sum(getattr(a, field) for a in side) for side in (self.old, self.new))
        return float(new - old * (self.pace if field == "seconds" else 1))

    @property
    def before(self) -> float:
        return self.pace * sum(activity.seconds for activity in self.old)

    @property
    def leading(self) -> Activity:
        return max(self.new, key=lambda activity: activity.seconds)

    def operators(self) -> list[str]:
        """Return the operators whose time grew, the largest growth first."""
        growth: dict[str, float] = defaultdict(float)
        for side, factor in ((self.new, 1.0), (self.old, -self.pace)):
            for activity in side:
                for name, seconds in activity.operators.items():
                    growth[name] += factor * seconds
        return sorted((name for name in growth if growth[name] > 0), key=lambda n: -growth[n])


def is_layer(activity: Activity) -> bool:
    in_a_pass = activity.phase.endswith(("forward", "backward"))
    return activity.kind == "compute" and bool(activity.name) and in_a_pass


def is_optimizer(activity: Activity) -> bool:
    return activity.phase.endswith("optimizer") and activity.kind != "communication"


def _subject_key(activity: Activity) -> Hashable:
    if is_layer(activity):
        return "layer", activity.name
    if is_optimizer(activity):
        return "optimizer"
    if activity.kind == "communication":
        return activity.kind, activity.phase, activity.name
    return activity.kind, activity.phase


def _line_key(activity: Activity) -> Hashable:
    """Return the file and text that identify the activity's line. Line numbers would shift."""
    if is_layer(activity) or is_optimizer(activity):
        return None
    return activity.place.rpartition(":")[0], activity.code


def _grouped(
    activities: Iterable[Activity], key: Callable[[Activity], Hashable]
) -> dict[Hashable, list[Activity]]:
    groups = defaultdict(list)
    for activity in activities:
        groups[key(activity)].append(activity)
    return groups


def changes(old: Profile, new: Profile) -> list[Change]:
    """Match the activities of two profiles, by what they do and then by source line."""
    pairs: list[tuple[list[Activity], list[Activity]]] = []
    before = _grouped(old.breakdown, _subject_key)
    for subject, activities in _grouped(new.breakdown, _subject_key).items():
        was, now = _grouped(before.get(subject, []), _line_key), _grouped(activities, _line_key)
        pairs += [(was[line], now[line]) for line in now if line in was]
        gone = [activity for line in was if line not in now for activity in was[line]]
        added = [now[line] for line in now if line not in was]
        # A line that was edited has another text, and does the old one's work.
        if gone and added:
            pairs.append((gone, [activity for group in added for activity in group]))
        else:
            pairs += [([], group) for group in added]
    pace = _pace(pairs, max(old.own_time))
    return [Change(was, now, pace) for was, now in pairs]


def _pace(pairs: Sequence[tuple[list[Activity], list[Activity]]], step: float) -> float:
    """Estimate the machine's slowdown as the median ratio, since most activities are unchanged."""
    times = [[sum(activity.seconds for activity in side) for side in pair] for pair in pairs]
    ratios = [new / old for old, new in times if min(old, new) > _MIN_STEP_SHARE_FOR_PACE * step]
    return median(ratios) if len(ratios) >= _MIN_ACTIVITIES_FOR_PACE else 1.0


def profile_of_traces(paths: Sequence[Path]) -> tuple[Profile, list[int]]:
    """Build a profile from torch.profiler's trace files, and return it with their rank numbers.

    The numbers may have gaps, since often only some ranks are profiled.
    """
    ranks: dict[int, tuple[str, RankSummary]] = {}
    for name, document in (found for path in paths for found in read_documents(path)):
        if not isinstance(document, dict) or "traceEvents" not in document:
            raise RecbenchError(
                f"{name} is neither a recbench report nor a trace of torch.profiler"
            )
        if document.get(MERGED):
            continue
        try:
            events = read_events(document)
            rank = int(document.get("distributedInfo", {}).get("rank", len(ranks)))
            if not events.threads:
                raise RecbenchError(f"{name} holds no operators; profile CPU activity too")
            summary = summarise(Timeline(events), memory_in_use(events))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise RecbenchError(f"{name} is damaged: {error!r}") from None
        if rank in ranks:
            raise RecbenchError(f"{ranks[rank][0]} and {name} are both of rank {rank}; give one")
        ranks[rank] = (name, summary)
    if not ranks:
        raise RecbenchError("that is a merged trace; give the ranks' own, or their folder")
    return join_ranks([ranks[rank][1] for rank in sorted(ranks)]), sorted(ranks)
