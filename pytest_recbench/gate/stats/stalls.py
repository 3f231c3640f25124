"""Telling the slow steps that the code causes from those that the machine does.

The machine's spikes fall anywhere. The code's come back: at the same step numbers in every launch,
and usually with a period.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations, pairwise
from statistics import fmean, median, median_low, stdev

import numpy as np

Series = Mapping[int, float]
"""One launch's times, by step number. Steps that were not timed are absent."""

_SPIKE = 1.75
"""A spike takes this many times as long as the steps around it."""
_LARGE_SPIKE = 3.0
_SIMILAR = 1.5
_FAR_LARGER = 4.0
"""A spike this many times the size of another is taken to have another cause."""
_NEIGHBOURS = 15
_CANDIDATES = 16
"""Periods are sought among this many of the largest spikes."""
_MOST_PATTERNS = 4
_HITS_IN_ONE_LAUNCH = 6
_HIT_RATE = 0.8
_NEGLIGIBLE = 0.01
_GROWTH = 1.1
_CLEAR_GROWTH = 0.3
"""Over a launch. The machine can cause less in two launches in a row, so that takes a third."""
_FEWEST_FOR_GROWTH = 48


@dataclass(frozen=True)
class Pattern:
    """Steps that stall. Without a period, they are just those listed."""

    steps: frozenset[int]
    period: int | None
    share: float
    """What it adds to the mean, as a share of a usual step."""
    standard_error: float
    seconds: float
    """What one stall adds to its step."""

    def covers(self, step: int) -> bool:
        if self.period is None:
            return step in self.steps
        return (step - min(self.steps)) % self.period == 0


@dataclass(frozen=True)
class StallFindings:
    horizon: int = 0
    """The most consecutive steps that a launch has timed."""
    patterns: Sequence[Pattern] = ()
    """The costliest first."""
    start_up: frozenset[int] = frozenset()
    """Steps that are slow in every launch, but too few to be a stall."""
    reach: int | None = None
    """Set while a question is open: the step number that another launch must reach."""
    period_untested: bool = False
    """Whether a period rests on two steps, and another launch can reach the third."""
    unexplained: float = 0.0
    """The seconds that the largest spike in question adds."""
    growth: float = 0.0
    """Seconds per step, by which every long launch got steadily slower."""
    strays: Sequence[float] = field(default_factory=list)
    """The large spikes that fit no pattern, each in usual steps."""
    steps: int = 0

    @property
    def share(self) -> float:
        return sum(pattern.share for pattern in self.patterns)

    @property
    def matter(self) -> bool:
        """Whether the mean step differs from a usual one by enough to be reckoned with."""
        return self.share > _NEGLIGIBLE or bool(self.growth)

    @property
    def stray_share(self) -> float:
        return sum(self.strays) / max(1, self.steps)

    @property
    def is_open(self) -> bool:
        return self.reach is not None

    @property
    def standard_error(self) -> float:
        return math.hypot(*(pattern.standard_error for pattern in self.patterns))

    def covers(self, step: int) -> bool:
        return any(pattern.covers(step) for pattern in self.patterns)


def longest_run(series: Series) -> int:
    numbers = np.array(sorted(series), dtype=int)
    breaks = np.flatnonzero(np.diff(numbers) > 1) + 1
    return int(np.diff([0, *breaks, len(numbers)]).max())


def find_stalls(launches: Sequence[Series], least: float, longest: float = 0.0) -> StallFindings:
    """Spikes that cannot add the share `least` to the mean are not worth another launch.

    A launch may take `longest` seconds to put a period to the test.
    """
    launches = [series for series in launches if len(series) > 2]
    if not launches:
        return StallFindings()
    levels = [median(series.values()) for series in launches]
    spikes = [_spikes(series, level) for series, level in zip(launches, levels, strict=True)]
    patterns: list[Pattern] = []
    while len(patterns) < _MOST_PATTERNS and (found := _best_period(launches, levels, spikes)):
        patterns.append(found)
        spikes = [{n: size for n, size in own.items() if not found.covers(n)} for own in spikes]

    covered = set[int]().union(*launches)
    recurring, unique = {}, {}
    for step in set[int]().union(*spikes):
        sizes = [own[step] for own in spikes if step in own]
        timed = sum(step in series for series in launches)
        if timed == 1:
            unique[step] = sizes[0]
        elif len(sizes) > timed / 2 and len(sizes) > 1 and _alike(sizes):
            recurring[step] = median_low(sizes)
    start_up = _start_up(recurring)
    if stalling := {step: size for step, size in recurring.items() if step not in start_up}:
        share, seconds = sum(stalling.values()) / len(covered), fmean(stalling.values())
        error = share / math.sqrt(len(stalling))
        patterns.append(Pattern(frozenset(stalling), None, share, error, seconds * median(levels)))

    # One spike in the middle of 100 timed steps fits a period of 51, which doubles its cost.
    worth_a_look = least * len(covered) / 2
    reach, unexplained = None, 0.0
    for size in unique.values():
        # Stalls of one cause are of one size. Together they must matter.
        alike = {step: other for step, other in unique.items() if size <= other < _SIMILAR * size}
        if sum(alike.values()) > worth_a_look:
            reach = max(reach or 0, max(alike) + 1)
            unexplained = max(unexplained, *alike.values())
    if sum(start_up.values()) > worth_a_look:
        # If a large one is the first of many, the next comes within as many steps again.
        largest = max(start_up.values())
        again = 2 * max(step for step, size in start_up.items() if size > largest / 2) + 4
        if again > max(covered) + 1:
            reach = max(reach or 0, again)
            unexplained = max(unexplained, largest)
    # Any two slow steps fit some period. Only the third step that it predicts can refute it.
    thirds = [
        max(pattern.steps) + pattern.period
        for pattern in patterns
        if pattern.period and len(pattern.steps) == 2 and pattern.share > least
    ]
    untested = [step for step in thirds if step not in covered and step * median(levels) <= longest]
    if untested:
        reach = max(reach or 0, max(untested) + 1)
    long = max(_FEWEST_FOR_GROWTH, 0.75 * max(map(len, launches)))
    slopes = [_slope(series) for series in launches if len(series) >= long]
    growing = bool(slopes) and all(slopes)
    mild = growing and median(slopes) * max(covered) < _CLEAR_GROWTH * median(levels)
    if growing and len(slopes) < (3 if mild else 2):
        reach = max(reach or 0, max(covered) + 1)
    return StallFindings(
        horizon=max(map(longest_run, launches)),
        patterns=sorted(patterns, key=lambda pattern: -pattern.share),
        start_up=frozenset(start_up),
        reach=reach,
        period_untested=bool(untested),
        unexplained=unexplained * median(levels),
        growth=median(slopes) if growing and len(slopes) > 1 else 0.0,
        strays=[
            size
            for own in spikes
            for step, size in own.items()
            if size > _LARGE_SPIKE - 1 and step not in recurring
        ],
        steps=sum(map(len, launches)),
    )


def large_spikes(series: Series) -> set[int]:
    """Their step numbers, in one launch."""
    if len(series) <= 2:
        return set()
    spikes = _spikes(series, median(series.values()))
    return {step for step, size in spikes.items() if size > _LARGE_SPIKE - 1}


def _start_up(recurring: Mapping[int, float]) -> dict[int, float]:
    """One or two slow steps are start-up, such as a cache that fills. A job pays for them once.

    So, from the largest down, a spike is start-up unless two more are of comparable size. Small
    spikes recur by chance, and must not turn the large ones into a stall.
    """
    steps = sorted(recurring, key=recurring.__getitem__, reverse=True)
    for index, (step, third) in enumerate(zip(steps, steps[2:], strict=False)):
        if recurring[step] < _FAR_LARGER * recurring[third]:
            return {larger: recurring[larger] for larger in steps[:index]}
    return dict(recurring)


def _alike(sizes: Sequence[float]) -> bool:
    """Small spikes are common enough to meet by chance, so they must also be of one size."""
    return min(sizes) > min(median(sizes) / 2, _LARGE_SPIKE)


def _spikes(series: Series, level: float) -> dict[int, float]:
    """What each spike adds, in usual steps. A slow stretch of the machine is no spike."""
    numbers = sorted(series)
    times = np.array([series[number] for number in numbers])
    window = min(_NEIGHBOURS, len(times))
    starts = np.clip(np.arange(len(times)) - window // 2, 0, len(times) - window)
    around = np.median(np.lib.stride_tricks.sliding_window_view(times, window), axis=1)[starts]
    slow = np.flatnonzero((times > _SPIKE * around) & (times > level))
    return {numbers[index]: float(times[index] / level - 1) for index in slow}


def _best_period(
    launches: Sequence[Series], levels: Sequence[float], spikes: Sequence[Mapping[int, float]]
) -> Pattern | None:
    sizes = {step: max(own.get(step, 0) for own in spikes) for own in spikes for step in own}
    largest = sorted(sorted(sizes, key=lambda step: -sizes[step])[:_CANDIDATES])
    pairs = [*combinations(largest, 2), *pairwise(sorted(sizes)[:_CANDIDATES])]
    candidates = {(later - first, first % (later - first)) for first, later in pairs}
    best = None
    for period, phase in sorted(candidates):
        seen = [
            (step, series[step] / level - 1, step in own)
            for series, level, own in zip(launches, levels, spikes, strict=True)
            for step in range(phase, max(series) + 1, period)
            if step in series
        ]
        usual = median_low(size for _, size, _ in seen)
        hits = [step for step, size, spike in seen if spike and size > usual / 2]
        # A few spikes can be evenly spaced by chance, unless one is at the same step twice.
        alike = [step for step, size, spike in seen if spike and usual / 2 < size < 2 * usual]
        repeats_across_launches = len(alike) > len(set(alike)) > 1
        enough = len(set(alike)) >= _HITS_IN_ONE_LAUNCH or repeats_across_launches
        if period < 2 or not enough:
            continue
        # Every launch times the early steps, which must not outvote the later ones.
        timed = Counter(step for step, _, _ in seen)
        if sum(1 / timed[step] for step in hits) < _HIT_RATE * len(timed):
            continue
        # The machine may have held up a stall too.
        excess = [min(size, 2 * usual) for _, size, _ in seen]
        share, error = fmean(excess) / period, stdev(excess) / math.sqrt(len(excess)) / period
        if best is None or share > best.share:
            best = Pattern(frozenset(hits), period, share, error, fmean(excess) * median(levels))
    return best


def _slope(series: Series) -> float:
    """Seconds per step if each quarter is slower than the one before, and else zero."""
    quarters = np.array_split(np.array(sorted(series.items())), 4)
    steps, times = np.array([np.median(quarter, axis=0) for quarter in quarters]).T
    steady = np.all(times[1:] > times[:-1]) and times[-1] > _GROWTH * times[0]
    return float((times[-1] - times[0]) / (steps[-1] - steps[0])) if steady else 0.0
