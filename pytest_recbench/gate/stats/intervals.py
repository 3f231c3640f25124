"""Confidence intervals for a change in cost, as the logarithm of a ratio.

Counters that vary from pass to pass.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, pvariance, stdev

from pytest_recbench.gate.stats.step_times import trimmed, trimmed_mean

CHECKS = (2, 3, 4, 8, 16)
"""The numbers of runs after which the measuring may stop."""
_ALPHA = 0.05 / len(CHECKS)
"""Each check's share of the 5% chance that any of the intervals misses the true change."""
_PRIOR_RUNS = 8
"""How many runs the expected variance counts for, beside the runs that were taken."""
CONFIDENCE = 0.999
"""It is high because a run has many counters, and any of them can fail it."""


@dataclass(frozen=True)
class Interval:
    """An estimate with its bounds."""

    center: float
    low: float
    high: float

    @classmethod
    def around(cls, center: float, margin: float) -> "Interval":
        return cls(center, center - margin, center + margin)

    def shifted(self, by: float) -> "Interval":
        return Interval(self.center + by, self.low + by, self.high + by)


@dataclass(frozen=True)
class Ratio:
    """What one run says of the change."""

    center: float
    variance: float = 0.0
    """Of the center, as far as the run's own blocks show it."""

    @classmethod
    def of_blocks(cls, log_ratios: Sequence[float]) -> "Ratio":
        """Return the trimmed mean of at least two blocks, with Yuen's variance."""
        kept = len(trimmed(log_ratios))
        variance = len(log_ratios) * scatter(log_ratios) ** 2 / (kept * (kept - 1))
        return cls(trimmed_mean(log_ratios), variance)


def scatter(values: Sequence[float]) -> float:
    """Return the winsorized standard deviation, which a few outliers do not move."""
    kept = trimmed(values)
    return math.sqrt(pvariance([min(max(value, kept[0]), kept[-1]) for value in values]))


def shared_variance(runs: Sequence[Sequence[float]]) -> float:
    """Return the part of a run's variance that is the same in all runs, block by block."""
    blocks = list(zip(*runs, strict=False))
    if len(runs) < 2:
        return 0.0
    of_one = fmean(Ratio.of_blocks(run).variance for run in zip(*blocks, strict=True))
    of_mean = Ratio.of_blocks(list(map(fmean, blocks))).variance
    return max(0.0, (len(runs) * of_mean - of_one) / (len(runs) - 1))


def across_runs(ratios: Sequence[Ratio], spread: float, shared: float = 0.0) -> Interval:
    """Return the t interval for the mean of the runs.

    Two processes of identical code differ a little all their life, so the run is the unit of
    replication. A few runs say little of their own variance. It is therefore pooled with the one
    that is expected: that of the blocks, plus the `spread` between processes. The `shared`
    part of the blocks' variance does not shrink with more runs.
    """
    from scipy.special import stdtrit  # a fifth of a second, which many runs never need

    centers = [ratio.center for ratio in ratios]
    expected = max(0.0, fmean(ratio.variance for ratio in ratios) - shared) + spread**2
    degrees_of_freedom = _PRIOR_RUNS + len(centers) - 1
    squares = _PRIOR_RUNS * expected + len(centers) * pvariance(centers)
    standard_error = math.sqrt(squares / degrees_of_freedom / len(centers) + shared)
    quantile = float(stdtrit(degrees_of_freedom, 1 - _ALPHA / 2))
    return Interval.around(fmean(centers), quantile * standard_error)


def period_of(series: Sequence[float]) -> int | None:
    """Return the shortest period that the series shows at least twice."""
    periods = range(1, len(series) // 2 + 1)
    return next((period for period in periods if series[period:] == series[:-period]), None)


def compare_samples(
    before: Sequence[float], after: Sequence[float], old_period: int | None, new_period: int | None
) -> tuple[float, float, float]:
    """Return two means and the margin of their difference. A constant series has a period of 1.

    Each value is compared with that of the same steps, so equal batches cancel.
    """
    common = min(len(before), len(after))
    period = math.lcm(old_period or 0, new_period or 0)
    has_constant = 1 in (old_period, new_period)
    if has_constant and 0 < period <= common:
        return fmean(before[-period:]), fmean(after[-period:]), 0.0
    if has_constant and _margin_of_pairs(before[:common], after[:common]):
        # That side may only have looked constant, so it is taken to scatter as the other does.
        constant, varying = (before, after) if old_period == 1 else (after, before)
        margin = margin_of_mean(varying) * math.sqrt(1 + len(varying) / len(constant))
    else:
        # Batches that come round again are no further evidence.
        before, after = before[:common][-period:], after[:common][-period:]
        margin = _margin_of_pairs(before, after)
    return fmean(before), fmean(after), margin


def _margin_of_pairs(before: Sequence[float], after: Sequence[float]) -> float:
    """Return the margin of a change that adds the same to every step, or multiplies each."""
    # Work that few steps have would fit some factor by chance.
    factors = [1.0, sum(after) / sum(before)] if all(before) and all(after) else [1.0]
    return min(
        margin_of_mean([now - factor * was for was, now in zip(before, after, strict=True)])
        for factor in factors
    )


def margin_of_mean(series: Sequence[float]) -> float:
    """Return half the width of the t interval for the mean of at least two values."""
    if min(series) == max(series):
        return 0.0
    from scipy.special import stdtrit  # a fifth of a second, which many runs never need

    quantile = float(stdtrit(len(series) - 1, (1 + CONFIDENCE) / 2))
    return quantile * stdev(series) / math.sqrt(len(series))
