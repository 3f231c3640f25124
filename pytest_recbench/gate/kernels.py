"""The time that a change has added to a GPU's kernels, from the profiles of both sides.

A kernel's duration leaves out the host and the waits for other ranks, which are most of a step's
noise. The kernels that a change has left alone show how fast the GPU was.
"""

import math
from collections import defaultdict
from collections.abc import Collection

from pytest_recbench.gate.stats.intervals import Estimate, log_change
from pytest_recbench.gate.stats.segments import added_to_parts
from pytest_recbench.records.baselines import Entry
from pytest_recbench.records.profiles import Activity, Profile

_LEAST_SHARE = 0.003
"""Smaller parts are pooled, and say nothing of the pace."""
_FEWEST_PARTS = 8
_LEAST_ERROR, _SCALE_ERROR = 0.005, 0.08
"""Shares of the step and of the change. They are assumed, and have not been measured on a GPU."""
_DEGREES_OF_FREEDOM = 12


def from_kernels(current: Entry, baseline: Entry) -> Estimate | None:
    """Only for the same libraries, since an upgrade can change every kernel alike."""
    if current.versions != baseline.versions:
        return None
    if not (current.profile and baseline.profile and "step_time" in baseline.metrics):
        return None
    if (seconds := added_kernel_time(current.profile, baseline.profile)) is None:
        return None
    change = log_change(seconds / baseline.metrics["step_time"].value)
    error = math.hypot(_LEAST_ERROR, _SCALE_ERROR * change)
    return Estimate(change, error, _DEGREES_OF_FREEDOM, part="the step's kernels")


def added_kernel_time(new: Profile, old: Profile) -> float | None:
    """Seconds per step, at the pace of `old`. None if the two steps have too little in common."""
    # One rank's added work may only shorten its waits, so whole steps must judge that.
    uneven = {_part(one) for side in (new, old) for one in side.breakdown if one.rank is not None}
    ours, theirs = (_parts(side, max(new.cut, old.cut), uneven) for side in (new, old))
    least = _LEAST_SHARE * sum(theirs.values())
    common = [part for part in ours if min(ours[part], theirs.get(part, 0)) > least]
    added = added_to_parts(ours, theirs, common, _FEWEST_PARTS)
    return added.clearly if added else None


def _parts(profile: Profile, cut: float, left_out: Collection[str]) -> dict[str, float]:
    parts: dict[str, float] = defaultdict(float)
    for activity in profile.breakdown:
        if activity.kind == "compute" and activity.seconds > cut:
            parts[_part(activity)] += activity.seconds
    return {part: seconds for part, seconds in parts.items() if part not in left_out}


def _part(activity: Activity) -> str:
    """A line goes by its text, since numbers shift."""
    return f"{activity.phase} {activity.name} {activity.code}"
