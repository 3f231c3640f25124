"""The step's time with the machine's pace taken out, where its own segments measure that pace.

A step takes its main thread's work, times a factor for waiting. That factor is a ratio of two
clocks over the same steps, so the pace cancels. The work is known by its segments, of which those
that a change has left alone give the pace. Only a slowdown of all of them alike stays unseen.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median

import numpy as np

from pytest_recbench.gate.segments import time_that_work_adds_to
from pytest_recbench.gate.stats.intervals import Estimate, between_launches, log_change
from pytest_recbench.gate.stats.segments import added_to_parts, pace
from pytest_recbench.gate.stats.turns import LEAST_BUSY, Turn, typical
from pytest_recbench.records.baselines import StepWork
from pytest_recbench.records.device_types import Noise

_REST = "the rest"
_LEAST_SHARE = 0.003
"""Smaller parts are pooled, which keeps baselines short."""
_FEWEST_PARTS = 10
_MOST_WAITING = 1 / LEAST_BUSY
"""The waiting of a step that mostly waits does not follow the machine's pace."""
_MOST_OVERHEAD = 2.0
_OPERATOR_MARGIN = 0.05
"""Timing an operator costs time, so more of them would pass for more work."""
_STORED_NOISE = Noise(launch=0.025, weight=3, run=0.01)
_LOCAL_ERROR = 0.005
_SCALE_ERROR, _SCALE_ERROR_OF_A_LAUNCH = 0.06, 0.1
_LOCAL_DEGREES_OF_FREEDOM = 12


@dataclass(frozen=True)
class RankWork:
    """A rank's CPU seconds per step in one launch, by operator and by the gaps before each."""

    parts: Mapping[str, float]
    operators: float

    @classmethod
    def of(cls, operators: Sequence[str], nanoseconds: Sequence[int], steps: int) -> "RankWork":
        parts: Counter[str] = Counter()
        for name, gap, own in zip(operators, nanoseconds[::2], nanoseconds[1::2], strict=True):
            parts[f"before {name or 'the end'}"] += gap
            parts[name] += own
        seconds = {name: time / 1e9 / steps for name, time in parts.items() if time}
        return cls(seconds, len(operators) / steps)


@dataclass(frozen=True)
class Levelled:
    """A change in step time, by the ranks whose work grew the least and the most.

    One rank's added work may only shorten its waits, so an accusation goes by `least`, and an
    acquittal by `most`.
    """

    least: Estimate
    most: Estimate


def summarize(
    launches: Sequence[Sequence[RankWork]], turns: Sequence[Sequence[Turn]]
) -> StepWork | None:
    """One side's launches. None if its segments cannot measure the machine."""
    if not all(turn.costs.get("thread_time") for taken in turns for turn in taken):
        return None
    waiting = [math.exp(typical(list(map(_waiting, taken)))) for taken in turns]
    overhead = median(
        max(sum(rank.parts.values()) for rank in ranks)
        / typical([turn.costs["thread_time"] for turn in taken])
        for ranks, taken in zip(launches, turns, strict=True)
    )
    if median(waiting) > _MOST_WAITING or overhead > _MOST_OVERHEAD:
        return None
    by_rank = [_typical_parts([one.parts for one in rank]) for rank in zip(*launches, strict=True)]
    if min(len(parts) for parts, _ in by_rank) <= _FEWEST_PARTS:
        return None
    overhead = max(1.0, overhead)
    deviations = np.mean([of_launches for _, of_launches in by_rank], axis=0)
    return StepWork(
        by_rank=[parts for parts, _ in by_rank],
        operators=fmean(rank.operators for ranks in launches for rank in ranks),
        overhead=round(overhead, 3),
        waiting=round(median(waiting), 3),
        launches=[
            round(math.log(factor) + log_change(overhead * float(deviation)), 4)
            for factor, deviation in zip(waiting, deviations, strict=True)
        ],
    )


def _waiting(turn: Turn) -> float:
    return math.log(turn.costs["step_time"] / turn.costs["thread_time"])


def _typical_parts(launches: Sequence[Mapping[str, float]]) -> tuple[dict[str, float], list[float]]:
    """One rank's usual parts, and the share by which each launch's work differs from them."""
    names = sorted({name for parts in launches for name in parts})
    times = np.array([[parts.get(name, 0.0) for name in names] for parts in launches])
    usual = np.median(times, axis=0)
    large = usual > _LEAST_SHARE * usual.sum()
    times /= np.array([[pace(row[large], usual[large], evenly=True)] for row in times])
    usual = np.median(times, axis=0)
    parts = {name: time for name, time, kept in zip(names, usual, large, strict=True) if kept}
    parts[_REST] = np.median(times[:, ~large].sum(axis=1))
    rounded = {name: float(f"{time:.3g}") for name, time in parts.items()}
    return rounded, list(times.sum(axis=1) / sum(parts.values()) - 1)


def _added_work(new: StepWork, old: StepWork) -> list[tuple[float, float]]:
    """By rank, as shares of its work: all that was added, and that in clearly changed parts.

    It is empty if the two steps have too little in common.
    """
    if abs(new.operators / old.operators - 1) > _OPERATOR_MARGIN:
        return []
    ranks = []
    for ours, theirs in zip(new.by_rank, old.by_rank, strict=True):
        common = sorted(ours.keys() & theirs.keys() - {_REST})
        if (added := added_to_parts(ours, theirs, common, _FEWEST_PARTS)) is None:
            return []
        scale = old.overhead / sum(theirs.values())
        ranks.append((scale * added.in_all, scale * added.clearly))
    return ranks


def against_stored(new: StepWork, old: StepWork) -> tuple[Levelled, Estimate] | None:
    """The levelled change, and the sharper one of the clearly changed parts alone."""
    if len(new.by_rank) != len(old.by_rank) or not (added := _added_work(new, old)):
        return None
    # The added work is in shares of the thread's work, and the step takes `waiting` times that.
    local = log_change(min(clear for _, clear in added) / time_that_work_adds_to(old.waiting, 1.0))
    scale = math.hypot(_SCALE_ERROR, _SCALE_ERROR_OF_A_LAUNCH / math.sqrt(len(new.launches)))
    rest = between_launches(new.launches, old.launches, _STORED_NOISE)
    work = [log_change(total) for total, _ in added]
    return (
        Levelled(*(replace(rest, center=rest.center + pick(work)) for pick in (min, max))),
        Estimate(local, math.hypot(_LOCAL_ERROR, scale * local), _LOCAL_DEGREES_OF_FREEDOM),
    )
