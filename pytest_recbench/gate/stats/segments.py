"""What a change has added to a step, where the segments that it left alone measure the machine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pytest_recbench.gate.stats.turns import TRIM

Times = NDArray[np.float64]
"""One for each segment. A gap comes first, and gaps and operators alternate."""
_CLEAR = 5
"""The standard errors by which a segment must differ to count as changed."""
_CLEAR_FACTOR = 1.3
"""The same for a part, whose standard error is not known."""
_LEAST_COMMON = 2 / 3


@dataclass(frozen=True)
class Added:
    """Seconds that were added to a step's parts, at the pace of the older side."""

    in_all: float
    clearly: float
    """In the parts that have changed by a factor of over 1.3."""


def pace(new: Times, old: Times, *, evenly: bool = False) -> float:
    """How much slower `new` is at everything: the mean ratio of the middle half of the time.

    Each segment is weighted by its shorter time, so one that has grown gains no say by that.
    `evenly` takes the root of the weights, or a few heavy operators could pass for the machine.
    """
    weights = np.minimum(new, old) ** (0.5 if evenly else 1)
    new, old, weights = (values[weights > 0] for values in (new, old, weights))
    if not len(weights):
        return 1.0
    order = np.argsort(new / old)
    reached = np.cumsum([0.0, *weights[order]]) / weights.sum()
    in_middle = np.diff(np.clip(reached, 0.25, 0.75))
    return float(np.exp(np.average(np.log(new / old)[order], weights=in_middle)))


def typical_times(cycles: Sequence[Times]) -> tuple[Times, Times]:
    """Each segment's trimmed mean and its standard error, with each cycle divided by its pace."""
    usual = np.median(cycles, axis=0)
    levelled = np.sort([times / pace(times, usual) for times in cycles], axis=0)
    cut = int(TRIM * len(cycles))
    errors = levelled.std(axis=0, ddof=1) / np.sqrt(len(cycles))
    return levelled[cut : len(cycles) - cut].mean(axis=0), errors


def added_times(
    new: tuple[Times, Times], old: tuple[Times, Times], matches: Sequence[tuple[int, int]]
) -> tuple[float, Times]:
    """What `new` takes beyond `old` at the pace of `old`, in all and in each of its segments.

    Both are as `typical_times` returns them. `matches` has the index in `new` and in `old` of each
    segment that both have.
    """
    (now, our_errors), (before, their_errors) = new, old
    ours, theirs = np.array(matches).T
    slowness = pace(now[ours], before[theirs])
    added = now / slowness
    differences = added[ours] - before[theirs]
    # The scatter of the hundreds of segments that have not changed would swamp the few that have.
    errors = np.hypot(our_errors[ours] / slowness, their_errors[theirs])
    added[ours] = np.where(abs(differences) > _CLEAR * errors, differences, 0.0)
    removed = np.delete(before, theirs).sum()
    # Timing an operator costs time, so a further one is let off what a cheap one and its gap take.
    further = max(0, len(now) - len(before)) // 2
    timing_cost = further * np.quantile(before.reshape(-1, 2).sum(axis=1), 0.25)
    return float(added.sum() - removed - timing_cost), added


def added_to_parts(
    new: Mapping[str, float], old: Mapping[str, float], common: Sequence[str], fewest: int
) -> Added | None:
    """The `common` parts give the pace. None if they are too few, or too little of the step."""
    now, before = (np.array([side[name] for name in common]) for side in (new, old))
    total = sum(old.values())
    if len(common) < fewest or before.sum() < _LEAST_COMMON * total:
        return None
    # A part that was renamed is gone from one side and new on the other, so the rest counts as one.
    now = np.append(now, sum(new.values()) - now.sum()) / pace(now, before, evenly=True)
    before = np.append(before, total - before.sum())
    added = now - before
    clear = np.maximum(now, before) > _CLEAR_FACTOR * np.minimum(now, before)
    return Added(float(added.sum()), float(added[clear].sum()))
