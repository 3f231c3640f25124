"""Counters that vary from pass to pass."""

import math
from collections.abc import Sequence
from statistics import stdev

CONFIDENCE = 0.999
"""It is high because a run has many counters, and any of them can fail it."""


def period_of(series: Sequence[float]) -> int | None:
    """Return the shortest period that the series shows at least twice."""
    periods = range(1, len(series) // 2 + 1)
    return next((period for period in periods if series[period:] == series[:-period]), None)


def margin_of_mean(series: Sequence[float]) -> float:
    """Return half the width of the t interval for the mean of at least two values."""
    if min(series) == max(series):
        return 0.0
    from scipy.special import stdtrit  # a fifth of a second, which many runs never need

    quantile = float(stdtrit(len(series) - 1, (1 + CONFIDENCE) / 2))
    return quantile * stdev(series) / math.sqrt(len(series))
