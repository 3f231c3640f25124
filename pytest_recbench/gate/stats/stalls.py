"""Stalls: slow steps that the trimmed mean leaves out."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median, median_low, variance

from pytest_recbench.gate.stats.turns import trimmed_mean


def stall_share(blocks: Sequence[float]) -> float:
    """Return by how much the plain mean of the blocks exceeds their trimmed mean, as a share."""
    return max(0.0, fmean(blocks) / trimmed_mean(blocks) - 1)


def variance_of_mean(runs: Sequence[Sequence[float]]) -> float:
    """Return the relative variance of one run's plain mean.

    The code's stalls fall into the same blocks in every run, and the machine's do not. So only
    differences between runs at the same block count.
    """
    if len(runs) < 2:
        return 0.0
    scaled = [[block / typical for block in run] for run in runs for typical in [trimmed_mean(run)]]
    blocks = list(zip(*scaled, strict=False))
    return sum(map(variance, blocks)) / sum(map(fmean, blocks)) ** 2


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
