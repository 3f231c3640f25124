"""Counters that vary from pass to pass."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

CONFIDENCE = 0.999
"""It is high because a run has many counters, and any of them can fail it."""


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
