"""From each rank's clock readings to one figure for the group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from statistics import fmean

TRIM = 0.15
LEAST_BUSY = 0.5
"""CPU times say little about a step whose thread works for less than this share of it."""


@dataclass(frozen=True)
class RankTurn:
    """One rank's part of a turn."""

    ends: Sequence[float]
    """Seconds from the shared start to each clock reading."""
    totals: Mapping[str, float] = field(default_factory=dict)
    peaks: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Turn:
    """Consecutive steps within one window, which all ranks entered together."""

    steps: int
    ranks: Sequence[RankTurn]
    reference: Mapping[str, float] = field(default_factory=dict)
    """The reference workload's `step_time` and `cpu_time`, if it ran after this turn."""
    background: float = 0.0
    """The share of a core that other threads used while the reference ran."""
    numbers: Sequence[int] = ()
    """For each clock reading, the number within its launch of the first step that it covers."""

    @property
    def stride(self) -> int:
        return self.steps // len(self.ranks[0].ends)

    @cached_property
    def seconds(self) -> float:
        return max(rank.ends[-1] for rank in self.ranks)

    def step_times(self) -> list[float]:
        """A step ends when its last rank ends it.

        The longest of the ranks' own durations would count a delay twice: once on the rank
        that had it, and again on the rank that waited for it in the next step.
        """
        ends = [max(moments) for moments in zip(*(rank.ends for rank in self.ranks), strict=True)]
        stride = self.stride
        return [(end - start) / stride for start, end in pairwise([0.0, *ends])]

    @cached_property
    def costs(self) -> dict[str, float]:
        """Per step and by metric, each on the rank with the most."""
        totals = {"step_time": self.seconds, **largest([rank.totals for rank in self.ranks])}
        return {name: total / self.steps for name, total in totals.items()}

    def peaks(self) -> dict[str, float]:
        return largest([rank.peaks for rank in self.ranks])


def largest(ranks: Sequence[Mapping[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for rank in ranks for name in rank)
    return {name: max(rank.get(name, 0) for rank in ranks) for name in names}


def trimmed(values: Sequence[float]) -> list[float]:
    cut = int(TRIM * len(values))
    return sorted(values)[cut : len(values) - cut]


def typical(values: Sequence[float]) -> float:
    """Given means over several steps, this drops rare spikes and keeps work that recurs."""
    return fmean(trimmed(values))


def typical_costs(turns: Sequence[Turn]) -> dict[str, float]:
    costs = [turn.costs for turn in turns]
    names = [name for name in costs[0] if all(name in cost for cost in costs)]
    return {name: typical([cost[name] for cost in costs]) for name in names}


def join(turns: Sequence[Turn]) -> Turn:
    """Short turns as one, each starting when the one before it ended."""
    offsets = [0.0]
    for turn in turns:
        offsets.append(offsets[-1] + turn.seconds)
    ranks = [
        RankTurn(
            ends=[at + end for at, part in zip(offsets, parts, strict=False) for end in part.ends],
            totals={n: sum(part.totals.get(n, 0.0) for part in parts) for n in parts[-1].totals},
            peaks=parts[-1].peaks,
        )
        for parts in zip(*(turn.ranks for turn in turns), strict=True)
    ]
    numbers = [number for turn in turns for number in turn.numbers]
    return Turn(sum(turn.steps for turn in turns), ranks, numbers=numbers)


def split(turn: Turn, readings: int) -> list[Turn]:
    """A long turn as blocks of so many clock readings, which share its totals equally."""
    ends = [0.0, *map(max, zip(*(rank.ends for rank in turn.ranks), strict=True))]
    share = readings / (len(ends) - 1)
    blocks = []
    for start in range(0, len(ends) - readings, readings):
        own = [end - ends[start] for end in ends[start + 1 : start + readings + 1]]
        ranks = [
            RankTurn(own, {name: share * total for name, total in rank.totals.items()}, rank.peaks)
            for rank in turn.ranks
        ]
        numbers = turn.numbers[start : start + readings]
        blocks.append(replace(turn, steps=readings * turn.stride, ranks=ranks, numbers=numbers))
    return blocks
