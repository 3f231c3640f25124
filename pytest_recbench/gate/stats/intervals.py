"""Confidence intervals for changes in time, as log ratios, and in counters that vary by pass."""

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
"""The weight of the expected variance, in runs, when it is pooled with the observed one."""
CONFIDENCE = 0.999
"""The level of a counter's interval. It is high because any of many counters can fail a run."""
ROUNDING = 1e-9
"""The relative slack on a bound, so that floating-point error alone never exceeds it."""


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
    """One run's estimate of the log ratio of the candidate's cost to the reference's."""

    center: float
    variance: float = 0.0
    """The variance of `center`, estimated from the run's own blocks."""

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

    Two processes of identical code differ by a small, lasting amount, so the run is the unit of
    replication. A few runs estimate their variance poorly, so it is pooled with an expected one:
    that of the blocks, plus the `spread` between processes. The `shared` part of the blocks'
    variance does not shrink with more runs.
    """
    from scipy.special import stdtrit  # imported late: it takes 0.2 s, and is often not needed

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
    """Return the means of two series of counts, and the margin of their difference.

    Values are paired by pass, so the effect of equal batches cancels. A constant series has a
    period of 1, and one that does not repeat has None.
    """
    common = min(len(before), len(after))
    period = math.lcm(old_period or 0, new_period or 0)
    has_constant = 1 in (old_period, new_period)
    if has_constant and 0 < period <= common:
        return fmean(before[-period:]), fmean(after[-period:]), 0.0
    if has_constant and _margin_of_pairs(before[:common], after[:common]):
        # The constant side may be so by chance, so assume that it varies as much as the other.
        constant, varying = (before, after) if old_period == 1 else (after, before)
        margin = margin_of_mean(varying) * math.sqrt(1 + len(varying) / len(constant))
    else:
        # Repeated batches are not independent samples, so use only one period.
        before, after = before[:common][-period:], after[:common][-period:]
        margin = _margin_of_pairs(before, after)
    return fmean(before), fmean(after), margin


def _margin_of_pairs(before: Sequence[float], after: Sequence[float]) -> float:
    """Return the smaller margin of two models: a constant added to each step, or a factor."""
    # Skip the factor if any count is zero, since sparse work would fit some factor by chance.
    factors = [1.0, sum(after) / sum(before)] if all(before) and all(after) else [1.0]
    return min(
        margin_of_mean([now - factor * was for was, now in zip(before, after, strict=True)])
        for factor in factors
    )


def margin_of_mean(series: Sequence[float]) -> float:
    """Return half the width of the t interval for the mean of at least two values."""
    if min(series) == max(series):
        return 0.0
    from scipy.special import stdtrit  # imported late: it takes 0.2 s, and is often not needed

    quantile = float(stdtrit(len(series) - 1, (1 + CONFIDENCE) / 2))
    return quantile * stdev(series) / math.sqrt(len(series))
