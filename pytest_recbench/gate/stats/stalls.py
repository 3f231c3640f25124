"""Stalls: slow steps that the trimmed mean leaves out."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median, median_low

from pytest_recbench.gate.stats.turns import trimmed_mean


def stall_share(blocks: Sequence[float]) -> float:
    """Return by how much the plain mean of the blocks exceeds their trimmed mean, as a share."""
    return max(0.0, fmean(blocks) / trimmed_mean(blocks) - 1)


def describe_stalls(times: Sequence[float]) -> tuple[float, int | None]:
    """Return the usual length of the longest stalls in a series, and their period if they have one.

    This is for the diagnosis. No verdict depends on it.
    """
    usual = median(times)
    slow = [step for step, time in enumerate(times) if time > (usual + max(times)) / 2]
    if not slow:
        return 0.0, None
    gaps = [later - earlier for earlier, later in pairwise(slow)]
    period = median_low(gaps) if gaps else 0
    is_regular = period > 1 and 2 * gaps.count(period) > len(gaps)
    return median(times[step] for step in slow) - usual, period if is_regular else None
