"""Reasons not to take a measured change at face value, although its interval is clear."""

import math

from pytest_recbench.gate.stats.intervals import Estimate
from pytest_recbench.records.baselines import Stalls
from pytest_recbench.records.results import Verdict


def doubt_about_correction(
    estimate: Estimate, alpha: float, found: Verdict, high: float, tolerance: float
) -> str | None:
    """The correction for drift may take an accusation back, but may not make or bury one.

    A machine's neighbours can slow the step while the reference gets faster. So the raw times must
    show a regression by their own interval.
    """
    if (raw := estimate.raw) is None or estimate.whole_steps is not None:
        return None
    raw_low, _ = raw.bounds(alpha)
    if found == "regressed" and raw_low <= math.log1p(tolerance):
        return "it is clearly slower only after correcting for the machine's speed"
    if found != "regressed" and math.expm1(raw.center) > max(2 * tolerance, high):
        return "the reference workload slowed too: the machine, or a cause they share"
    return None


def doubt_about_stalls(new: Stalls, old: Stalls, found: Verdict) -> str | None:
    """The two sides' stalls must have been looked for equally well."""
    if found in ("unchanged", "improved"):
        if new.growth > 2 * old.growth:
            return "its time grows with the step number"
        if not new.settled:
            return "it has slow steps that may be the machine's or the code's"
        if old.period and old.period > new.horizon:
            return f"too few steps were timed to see the baseline's stall, every {old.period}"
    elif found == "regressed" and new.share > old.share:
        if new.seconds < 2 * old.unexplained:
            return "the baseline has slow steps too, which may be the same stall"
        if new.period and new.period > old.horizon:
            return f"the baseline timed too few steps to have seen a stall every {new.period}"
    return None
