"""From each rank's clock readings to the step times of the group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from statistics import fmean

TRIM = 0.2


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
        """Per step and by metric, each on the rank with the most."""
        totals = {"step_time": self.seconds, **largest([rank.totals for rank in self.ranks])}
        return {name: total / self.steps for name, total in totals.items()}

    def blocks(self, steps: int) -> list[dict[str, float]]:
        """Return the costs of each block of so many steps. Only the step time differs by block."""
        times = self.step_times()
        length = len(times) * steps // self.steps
        starts = range(0, len(times), length)
        return [{**self.costs, "step_time": fmean(times[at : at + length])} for at in starts]

    def peaks(self) -> dict[str, float]:
        return largest([rank.peaks for rank in self.ranks])


def largest(ranks: Sequence[Mapping[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for rank in ranks for name in rank)
    return {name: max(rank.get(name, 0) for rank in ranks) for name in names}


def trimmed(values: Sequence[float]) -> list[float]:
    cut = int(TRIM * len(values))
    return sorted(values)[cut : len(values) - cut]


def trimmed_mean(values: Sequence[float]) -> float:
    """SciPy has this too, in a module that takes a second to import."""
    return fmean(trimmed(values))
