"""A sharper estimate of a slowdown in a few places, from the segments of two sides' steps."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from pytest_recbench.gate.stats.intervals import Estimate, across_paired_launches, look_alpha
from pytest_recbench.gate.stats.segments import Times, added_times
from pytest_recbench.records.counts import Line

_LAUNCH_SPREAD = 0.003
_LAUNCH_WEIGHT = 6
_SCALE_ERROR = 0.15
"""Of the change itself: the machine's pace differs between timing whole steps and segments."""
_AGREEMENT = 2.0
"""In standard errors."""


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
class LocalChange:
    """What one pair of launches shows to have been added, in shares of the control's step."""

    share: float
    spots: dict[Spot, float]


def local_change(
    ours: Sequence[Segments], theirs: Sequence[Segments], step_time: float
) -> LocalChange | None:
    """That of the rank with the least, since the others may have had time to spare."""
    if not ours or len(ours) != len(theirs):
        return None
    # Ranks' cores differ in pace from moment to moment, and the step waits for the slowest.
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
        ranks.append(LocalChange(scale * total, spots))
    return min(ranks, key=lambda rank: rank.share)


def needs_segments(whole: Estimate, tolerance: float) -> bool:
    """Whether the slowdown may be beyond the tolerance, and whole steps do not yet show it."""
    least = math.log1p(tolerance)
    return whole.bounds(look_alpha(0))[0] <= least < whole.center + whole.standard_error


def sharpened(
    whole: Estimate, changes: Sequence[LocalChange], tolerance: float, alpha: float
) -> Estimate:
    """The segments' estimate, if it shows a regression that whole steps agree with and cannot show.

    Segments see neither waiting nor a slowdown of everything, so they never clear a change. Nor do
    they see that added work is hidden behind a wait, so whole steps must have slowed about as much.
    """
    least = math.log1p(tolerance)
    if not changes or whole.bounds(alpha)[0] > least:
        return whole
    # A step that is mostly gone can read as less than nothing, since timing lengthens it.
    centers = [math.log1p(max(change.share, -0.5)) for change in changes]
    spread = math.hypot(_LAUNCH_SPREAD, _SCALE_ERROR * fmean(centers))
    launches = [Estimate(center, 0.0, 0) for center in centers]
    local = across_paired_launches(launches, spread, _LAUNCH_WEIGHT)
    error = math.hypot(whole.standard_error, local.standard_error)
    agrees = abs(whole.center - local.center) < _AGREEMENT * error
    if agrees and whole.center > local.center / 2 and local.bounds(alpha)[0] > least:
        return replace(local, whole_steps=whole.center)
    return whole


def slowest_spot(changes: Sequence[LocalChange]) -> tuple[Spot, float] | None:
    """The spot that has most of the slowdown, if there is one, and its share of it."""
    spots: dict[Spot, float] = defaultdict(float)
    for change in changes:
        for spot, share in change.spots.items():
            spots[spot] += share
    total = sum(change.share for change in changes)
    most = max(spots, key=spots.__getitem__, default=None)
    if most is None or not 0 < total / 2 < spots[most]:
        return None
    return most, min(1.0, spots[most] / total)
