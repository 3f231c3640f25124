"""Which estimate of a change in step time is reported: that of whole steps, or one of segments."""

import math
from dataclasses import dataclass, replace

from pytest_recbench.gate.doubts import doubt_about_correction
from pytest_recbench.gate.levelling import Levelled
from pytest_recbench.gate.stats.intervals import Estimate
from pytest_recbench.gate.verdicts import verdict

_AGREEMENT = 2.0
"""In standard errors."""


@dataclass(frozen=True)
class FromSegments:
    """What a step's segments say of its change."""

    local: Estimate | None
    """The work that was added in clearly changed places."""
    levelled: Levelled | None
    acquits_below: float | None = None
    """In tolerances: how much whole steps may have slowed in a step that is called unchanged."""


def sharpened(whole: Estimate, segments: FromSegments, tolerance: float, alpha: float) -> Estimate:
    """Whole steps decide wherever they are clear, and can object to whatever segments say.

    Segments cannot tell a slowdown of everything from a slower machine. Nor can they tell that
    most of a step got faster from the rest of it getting slower.
    """
    least = math.log1p(tolerance)

    def regressed(estimate: Estimate) -> bool:
        return estimate.bounds(alpha)[0] > least

    def reported(estimate: Estimate) -> Estimate:
        return replace(estimate, raw=whole.raw, whole_steps=whole.center)

    def agrees(estimate: Estimate) -> bool:
        error = math.hypot(whole.standard_error, estimate.standard_error)
        return abs(whole.center - estimate.center) < _AGREEMENT * error

    low, high = map(math.expm1, whole.bounds(alpha))
    found = verdict(math.expm1(whole.center), low, high, tolerance)
    doubt = doubt_about_correction(whole, alpha, found, high, tolerance)
    if found in ("regressed", "improved") and not doubt:
        return whole
    local, levelled = segments.local, segments.levelled
    # Added work may be hidden behind a wait, so the step itself must have slowed about as much.
    step, slack = whole, 0.0
    if levelled:
        step, slack = levelled.least, min(least, whole.standard_error)
    if whole.center > least - slack and step.center > least:
        if local and regressed(local) and agrees(local) and step.center > local.center / 2:
            return reported(local)
        if levelled and agrees(step):
            return reported(step)
    if not levelled or segments.acquits_below is None:
        return whole
    too_slow = whole.center > math.log1p(segments.acquits_below * tolerance)
    if too_slow or (found == "unchanged" and not doubt):
        return whole
    most = levelled.most
    shows_nothing = most.center <= least and most.bounds(alpha)[1] >= -least
    return reported(most) if shows_nothing and most.standard_error < whole.standard_error else whole
