"""Statistics of step times: joining the ranks' clocks, trimmed means, stalls and stragglers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from statistics import fmean, median, median_low, variance

TRIM = 0.2
"""The fraction of the values that a trimmed mean drops at each end."""
_SHARE_OF_STEP = 0.15
_LEAST_DELAY = 0.002


@dataclass(frozen=True)
class RankTurn:
    """One rank's part of a turn."""

    ends: Sequence[float]
    """Seconds from the shared start to each clock reading."""
    totals: Mapping[str, float] = field(default_factory=dict)
    peaks: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Turn:
    """Consecutive steps within one timed window, which all ranks entered together."""

    steps: int
    ranks: Sequence[RankTurn]

    @cached_property
    def seconds(self) -> float:
        return max(rank.ends[-1] for rank in self.ranks)

    def step_times(self) -> list[float]:
        """Return the time per step for each clock reading. A step ends when its last rank ends it.

        The longest of the ranks' own durations would count a delay twice: once on the rank
        that had it, and again on the rank that waited for it in the next step.
        """
        ends = [max(moments) for moments in zip(*(rank.ends for rank in self.ranks), strict=True)]
        stride = self.steps // len(ends)
        return [(end - start) / stride for start, end in pairwise([0.0, *ends])]

    @cached_property
    def costs(self) -> dict[str, float]:
        """Each metric's cost per step, on the rank where it is highest."""
        totals = {"step_time": self.seconds, **largest([rank.totals for rank in self.ranks])}
        return {name: total / self.steps for name, total in totals.items()}

    def blocks(self, steps: int) -> list[dict[str, float]]:
        """Return the costs of each block of `steps` steps. Only the step time differs by block."""
        times = self.step_times()
        length = len(times) * steps // self.steps
        starts = range(0, len(times), length)
        return [{**self.costs, "step_time": fmean(times[at : at + length])} for at in starts]

    def peaks(self) -> dict[str, float]:
        return largest([rank.peaks for rank in self.ranks])


def largest(ranks: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Return each metric's maximum over the ranks."""
    names = dict.fromkeys(name for rank in ranks for name in rank)
    return {name: max(rank.get(name, 0) for rank in ranks) for name in names}


def trimmed(values: Sequence[float]) -> list[float]:
    cut = int(TRIM * len(values))
    return sorted(values)[cut : len(values) - cut]


def trimmed_mean(values: Sequence[float]) -> float:
    """Return the mean without the `TRIM` at each end. `scipy.stats` takes 0.6 s to import."""
    return fmean(trimmed(values))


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


@dataclass(frozen=True)
class Straggler:
    """A rank that the others wait for, and by how many seconds."""

    rank: int
    delay: float


def find_straggler(arrivals: Sequence[Sequence[Sequence[float]]]) -> Straggler | None:
    """Return the rank that the others wait for, if there is one.

    Collectives make every rank's step equally long, so this uses arrival times.
    `arrivals[rank][step]` holds the times at which the rank reached each collective, then the end.
    """
    if len(arrivals) < 2 or not any(arrivals):
        return None
    steps = list(zip(*arrivals, strict=True))
    if any(len({len(times) for times in ranks}) > 1 for ranks in steps):
        return None  # The ranks are in different groups, so their collectives do not line up.
    duration = median(max(_span(times) for times in ranks) for ranks in steps)
    # Use the lower quartile, since a noisy machine delays each rank now and then.
    delays = [
        sorted(_delay(ranks, rank) for ranks in steps)[len(steps) // 4]
        for rank in range(len(arrivals))
    ]
    *others, worst = sorted(delays)
    if worst < max(_LEAST_DELAY, _SHARE_OF_STEP * duration, 2 * others[-1]):
        return None
    return Straggler(delays.index(worst), worst)


def _span(times: Sequence[float]) -> float:
    return times[-1] - times[0] if len(times) > 1 else times[0]


def _delay(ranks: Sequence[Sequence[float]], rank: int) -> float:
    """Return the longest time by which this rank reached a collective after all the others."""
    late: list[float] = [
        moments[rank] - max(moment for other, moment in enumerate(moments) if other != rank)
        for moments in zip(*ranks, strict=True)
    ]
    return max(late)
