"""From each rank's timeline to one profile."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, median

from pydantic import BaseModel

from pytest_recbench.diagnosis.events import Events
from pytest_recbench.diagnosis.timeline import Key, Timeline
from pytest_recbench.records.profiles import (
    MOST_ACTIVITIES,
    SPENT_ON,
    Activity,
    Profile,
    RankProfile,
    thin_memory_curve,
)

LINE_SEPARATOR = "\n"
"""Between a line's place and its code."""
_OPERATORS = 4
_MEMORY_POINTS = 120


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
    """What a rank makes of its own trace."""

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
    """On CPU the profiler knows only what it saw allocated, so `resident` is added."""
    on_device = any(event.on_device for event in events.allocations)
    seen = [event for event in events.allocations if event.on_device == on_device]
    base = 0 if on_device or not seen else resident - (seen[0].total - seen[0].bytes)
    return [((event.time - seen[0].time) / 1e6, max(0, base + event.total)) for event in seen]


def join_ranks(ranks: Sequence[RankSummary], block: int | None = None) -> Profile:
    """An activity's time is its median over blocks of `block` steps. Totals are means."""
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
            typical = _typical(entry.seconds, rank.steps, block or rank.steps)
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
    """For each collective, the least that any rank spent in it. This needs no shared clock."""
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


def _typical(seconds: dict[int, float], steps: int, block: int) -> float:
    blocks = [range(start, start + block) for start in range(0, steps - block + 1, block)]
    return median(fmean(seconds.get(step, 0.0) for step in steps) for steps in blocks)


def _activity(
    key: Key, found: dict[int, tuple[float, _Sums]], ranks: Sequence[RankSummary]
) -> Activity:
    most, *others = sorted(found, key=lambda rank: -found[rank][0])
    (seconds, sums), steps = found[most], ranks[most].steps
    alone = len(ranks) > 1 and all(2 * found[rank][0] < seconds for rank in others)
    place, _, code = key.line.partition(LINE_SEPARATOR)
    operators = sorted(sums.operators.items(), key=lambda item: -item[1])[:_OPERATORS]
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
