"""A sharper estimate of a slowdown in a few places, from the segments of two sides' steps."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from pytest_recbench.gate.stats.intervals import (
    Estimate,
    across_paired_launches,
    log_change,
    look_alpha,
)
from pytest_recbench.gate.stats.segments import Times, added_times
from pytest_recbench.gate.stats.turns import LEAST_BUSY
from pytest_recbench.records.counts import Line

_LAUNCH_SPREAD = 0.003
_LAUNCH_WEIGHT = 6
_SCALE_ERROR = 0.12
"""Of the change itself: the machine's pace differs between timing whole steps and segments."""
_MOST_OF_TOTAL = 1.3


@dataclass(frozen=True)
class Segments:
    """One rank's cycle of steps in one launch. Each operator has two: the gap before it, and it."""

    operators: Sequence[str]
    seconds: Times
    """Per step."""
    errors: Times
    lines: Sequence[Line | None]

    def by_operator(self) -> dict[str, list[int]]:
        """The indices of each operator's segments, in order."""
        indices: dict[str, list[int]] = defaultdict(list)
        for number, name in enumerate(self.operators):
            indices[name] += [2 * number, 2 * number + 1]
        return dict(indices)


@dataclass(frozen=True)
class Spot:
    """Where a step spends time."""

    line: Line | None
    operator: str | None
    """None for the Python between operators."""


@dataclass(frozen=True)
class SegmentChange:
    """What one pair of launches shows to have been added, in shares of the control's step."""

    share: float
    spots: dict[Spot, float]


def segment_change(
    ours: Sequence[Segments], theirs: Sequence[Segments], step_time: float
) -> SegmentChange | None:
    """The ranks' mean change if they agree. Else the smallest, as one's may only shorten its waits.

    It is None if the two steps have too little in common.
    """
    if not ours or len(ours) != len(theirs):
        return None
    # Cores differ in pace, so each rank's added time is taken as a share of its own work. That
    # share is then applied to the work of the busiest rank, for which the step waits.
    busiest = max(rank.seconds.sum() for rank in theirs)
    ranks = []
    for new, old in zip(ours, theirs, strict=True):
        now, before = new.by_operator(), old.by_operator()
        # Of an operator that is called more or less often, nothing says which call is which.
        alike = [name for name in now if len(now[name]) == len(before.get(name, ()))]
        matches = [pair for name in alike for pair in zip(now[name], before[name], strict=True)]
        if sum(old.seconds[index] for _, index in matches) <= old.seconds.sum() / 2:
            return None
        total, added = added_times((new.seconds, new.errors), (old.seconds, old.errors), matches)
        scale = busiest / old.seconds.sum() / step_time
        spots: dict[Spot, float] = defaultdict(float)
        for name in [*alike, *now.keys() - before.keys()]:
            for index in now[name]:
                spot = Spot(new.lines[index], name if index % 2 else None)
                spots[spot] += scale * added[index]
        ranks.append(SegmentChange(scale * total, spots))
    least = min(ranks, key=lambda rank: rank.share)
    mean = fmean(rank.share for rank in ranks)
    # The smallest of several readings of the same work is too low.
    if least.share <= 0 or max(rank.share for rank in ranks) > 2 * least.share:
        return least
    spots = {spot: share * mean / least.share for spot, share in least.spots.items()}
    return SegmentChange(mean, spots)


def time_that_work_adds_to(step_time: float, thread_time: float) -> float:
    """What added work is divided by, to give the share by which the step slows.

    Some of a busy step's waits are for ranks that compute, and grow with the work. Others are
    fixed. Nothing tells them apart, so this lies midway between all of the one and of the other.
    """
    busy = LEAST_BUSY * step_time <= thread_time < step_time
    return math.sqrt(step_time * thread_time) if busy else step_time


def needs_segments(
    whole: Estimate, cpu: Estimate | None, changes: Sequence[SegmentChange], tolerance: float
) -> bool:
    """Whether there may be a regression that whole steps do not yet show, and segments could.

    They find only added work, so the change in CPU time is the best sign, where that is known.
    """
    least, sign = math.log1p(tolerance), cpu or whole
    if whole.bounds(look_alpha(0))[0] > least:
        return False
    if changes:
        return fmean(change.share for change in changes) > tolerance / 2
    return sign.center + sign.standard_error > least


def local_change(changes: Sequence[SegmentChange]) -> Estimate | None:
    if not changes:
        return None
    centers = [log_change(change.share) for change in changes]
    spread = math.hypot(_LAUNCH_SPREAD, _SCALE_ERROR * fmean(centers))
    launches = [Estimate(center, 0.0, 0) for center in centers]
    return across_paired_launches(launches, spread, _LAUNCH_WEIGHT)


def slowest_spot(changes: Sequence[SegmentChange]) -> tuple[Spot, float] | None:
    """The spot that has most of the added work, if there is one, and what it adds to the step."""
    spots: dict[Spot, float] = defaultdict(float)
    for change in changes:
        for spot, share in change.spots.items():
            spots[spot] += share
    total = sum(change.share for change in changes)
    most = max(spots, key=spots.__getitem__, default=None)
    # A spot with far more than the total has only taken over the time of another.
    if most is None or not 0 < total / 2 < spots[most] < _MOST_OF_TOTAL * total:
        return None
    return most, spots[most] / len(changes)
