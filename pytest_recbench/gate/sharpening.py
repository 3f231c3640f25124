"""Which estimate of a change in step time is reported: that of whole steps, or a sharper one.

Whole steps decide if they show a regression or an improvement, and can object to the others. Added
work may be hidden behind a wait, so the step itself must have slowed about as much.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pytest_recbench.gate.doubts import doubt_about_correction
from pytest_recbench.gate.levelling import Levelled
from pytest_recbench.gate.stats.intervals import Estimate
from pytest_recbench.gate.verdicts import verdict

_AGREEMENT = 2.0
"""In standard errors."""
_REFUTATION = 4.0
"""Waits have long tails, so it takes this many for whole steps to show that work is hidden."""
_OBJECTION = 2.5
"""Whole steps that read this many above zero, and beyond the tolerance, forbid `unchanged`."""
_RESOLVED = 0.04
"""On a noisy machine, whole steps cannot tell less added work than this from none."""


@dataclass(frozen=True)
class FromSegments:
    """What a step's segments say of its change, where the sides did not take turns."""

    local: Estimate | None
    """The work that was added in clearly changed places."""
    levelled: Levelled
    acquits_below: float
    """In tolerances: how much whole steps may have slowed in a step that is called unchanged."""


def by_added_work(
    whole: Estimate, added: Sequence[Estimate], tolerance: float, alpha: float
) -> Estimate:
    """For sides that take turns. Added work can show a regression, and never `unchanged`."""
    least = math.log1p(tolerance)
    low, high = whole.bounds(alpha)
    if low > least or high < -least:
        return whole
    suspects = [one for one in added if one.center > least and _agrees(whole, one, _REFUTATION)]
    for work in suspects:
        borne_out = max(least, work.center / 2) if work.center > _RESOLVED else 0.0
        if work.bounds(alpha)[0] > least and whole.center > borne_out and _agrees(whole, work):
            return _in_place_of(whole, work)
    return _left_open(whole, suspects[0], least) if suspects else whole


def by_kernels(whole: Estimate, added: Estimate, tolerance: float, alpha: float) -> Estimate:
    """Only where whole steps exceed the tolerance, so a report's profile raises no suspicion."""
    if whole.center <= math.log1p(tolerance):
        return whole
    return by_added_work(whole, [added], tolerance, alpha)


def by_levelling(
    whole: Estimate, segments: FromSegments, tolerance: float, alpha: float
) -> Estimate:
    """For launches that ran at different times.

    Segments cannot tell a slowdown of everything from a slower machine. Nor can they tell that
    most of a step got faster from the rest of it getting slower.
    """
    least = math.log1p(tolerance)
    low, high = map(math.expm1, whole.bounds(alpha))
    found = verdict(math.expm1(whole.center), low, high, tolerance)
    doubt = doubt_about_correction(whole, alpha, found, high, tolerance)
    if found in ("regressed", "improved") and not doubt:
        return whole
    step, most = segments.levelled.least, segments.levelled.most
    local = segments.local if segments.local and segments.local.center > least else None
    if whole.center > max(0.0, least - whole.standard_error):
        if local and local.bounds(alpha)[0] > least and _is_borne_out(local, whole, step, least):
            return _in_place_of(whole, local)
        if step.center > least and _agrees(whole, step):
            return _in_place_of(whole, step)
    if local and (whole.center > least or _agrees(whole, local, _REFUTATION)):
        return _left_open(whole, local, least)
    furthest = max(least, _OBJECTION * whole.standard_error)
    too_slow = whole.center > min(furthest, math.log1p(segments.acquits_below * tolerance))
    if too_slow or (found == "unchanged" and not doubt):
        return whole
    shows_nothing = most.center <= least and most.bounds(alpha)[1] >= -least
    sharper = most.standard_error < whole.standard_error
    return _in_place_of(whole, most) if shows_nothing and sharper else whole


def _is_borne_out(work: Estimate, whole: Estimate, levelled: Estimate, least: float) -> bool:
    """Whether the step has slowed about as much, so that the work is not hidden behind a wait."""
    # Each of the two follows the machine in its own way, and either can be the further off.
    weight = levelled.standard_error**2 / (levelled.standard_error**2 + whole.standard_error**2)
    slowing = levelled.center + weight * (whole.center - levelled.center)
    fits = whole.center > work.center or _agrees(whole, work)
    return fits and slowing > max(least, work.center / 2)


def _left_open(whole: Estimate, work: Estimate, least: float) -> Estimate:
    """Whole steps may read low by chance. An interval that holds both is never `unchanged`."""
    if whole.center > least:
        return whole
    return _in_place_of(whole, work.widened(work.center - whole.center))


def _agrees(whole: Estimate, estimate: Estimate, within: float = _AGREEMENT) -> bool:
    error = math.hypot(whole.standard_error, estimate.standard_error)
    return abs(whole.center - estimate.center) < within * error


def _in_place_of(whole: Estimate, estimate: Estimate) -> Estimate:
    return replace(estimate, raw=whole.raw, whole_steps=whole.center)
