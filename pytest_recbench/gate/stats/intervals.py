"""Confidence intervals for a change, on the logarithm of its ratio."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median

from pytest_recbench.gate.stats.turns import trimmed
from pytest_recbench.records.device_types import Noise

ALPHA = 0.05
"""The chance that any of a metric's intervals, over all looks, misses the true change."""
LAST_LOOK_ALPHA = 0.015
"""Kept for where the data ends: at the budget, or at the end of a confirmation's."""
_EARLY_ALPHA = ALPHA - 2 * LAST_LOOK_ALPHA
_EQUAL_LOOKS = 10
_PAIRED_LOOKS = (0.001, 0.008, 0.004, 0.001, 0.001, 0.001, 0.001, 0.001, 0.001)
_RUN_SHARE = 0.4
"""Where launches differ more, so do whole runs: by this share of the launches' spread."""


@dataclass(frozen=True)
class Estimate:
    """A change in cost as the logarithm of a ratio, with what its t interval needs."""

    center: float
    standard_error: float
    degrees_of_freedom: float
    raw: "Estimate | None" = None
    """The estimate before it was corrected for drift."""
    whole_steps: float | None = None
    """Of an estimate from only a part of the step: the center that whole steps gave."""
    part: str = "the step's segments"
    """What such an estimate is from."""

    def widened(self, further_error: float) -> "Estimate":
        return replace(self, standard_error=math.hypot(self.standard_error, further_error))

    def bounds(self, alpha: float) -> tuple[float, float]:
        from scipy.special import stdtrit  # a fifth of a second, which many runs never need

        half_width = float(stdtrit(self.degrees_of_freedom, 1 - alpha / 2)) * self.standard_error
        return self.center - half_width, self.center + half_width


def log_change(share: float) -> float:
    """Added time as a change. A step that is mostly gone can read as less than nothing."""
    return math.log1p(max(share, -0.5))


def look_alpha(look: int) -> float:
    """What early look 0, 1, ... may spend. The sum stays bounded however many there are."""
    if look < _EQUAL_LOOKS - 1:
        return _EARLY_ALPHA / _EQUAL_LOOKS
    later = look - _EQUAL_LOOKS + 2
    return _EARLY_ALPHA / _EQUAL_LOOKS / (later * (later + 1))


def paired_look_alpha(look: int) -> float:
    """The same for a paired run. One pair decides little, and most runs end at the next two."""
    if look < len(_PAIRED_LOOKS):
        return _PAIRED_LOOKS[look]
    later = look - len(_PAIRED_LOOKS) + 1
    return (_EARLY_ALPHA - sum(_PAIRED_LOOKS)) / (later * (later + 1))


def between_launches(current: Sequence[float], baseline: Sequence[float], noise: Noise) -> Estimate:
    """Two sets of launches, each given by the logarithm of its figure, with a pooled spread.

    Trimmed, after Yuen: one launch that stalled would otherwise hide what all the others show.
    """
    squares = sum(_winsorized_squares(side) for side in (current, baseline))
    current, baseline = trimmed(current), trimmed(baseline)
    degrees_of_freedom = len(current) + len(baseline) - 2 + noise.weight
    pooled = (squares + noise.weight * noise.launch**2) / degrees_of_freedom
    run = max(noise.run**2, _RUN_SHARE**2 * pooled)
    standard_error = math.sqrt(pooled * (1 / len(current) + 1 / len(baseline)) + run)
    return Estimate(fmean(current) - fmean(baseline), standard_error, degrees_of_freedom)


def _winsorized_squares(values: Sequence[float]) -> float:
    kept = trimmed(values)
    clipped = [min(max(value, kept[0]), kept[-1]) for value in values]
    mean = fmean(clipped)
    return sum((value - mean) ** 2 for value in clipped)


def within_launch(log_ratios: Sequence[float]) -> Estimate:
    """The trimmed mean of at least two pairs, with Yuen's standard error."""
    kept = trimmed(log_ratios)
    standard_error = math.sqrt(_winsorized_squares(log_ratios) / (len(kept) * (len(kept) - 1)))
    return Estimate(fmean(kept), standard_error, len(kept) - 1)


def across_paired_launches(launches: Sequence[Estimate], assumed: float, weight: int) -> Estimate:
    """The mean of pairs of launches. Two groups of identical code differ a little, all their life.

    So the pair is the unit of replication, however many blocks it has. The spread between pairs is
    pooled from theirs and from an `assumed` one, which counts for `weight` degrees of freedom.
    """
    centers = [launch.center for launch in launches]
    within = median(launch.standard_error**2 for launch in launches)
    kept = trimmed(centers)
    seen = max(_winsorized_squares(centers), (len(kept) - 1) * within / 2)
    degrees_of_freedom = weight + len(kept) - 1
    variance = (seen + weight * (assumed**2 + within / 2)) / degrees_of_freedom
    return Estimate(fmean(kept), math.sqrt(variance / len(kept)), degrees_of_freedom)
