"""Find step changes, drift and outliers in a series of runs, and describe them in words."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from pytest_recbench.history.runs import Point, SeriesKey
from pytest_recbench.stack import LIBRARIES
from pytest_recbench.units import percent, plural, quantity

FEWEST_RUNS = 3
"""A new level must hold for this many runs. Anything shorter is an outlier."""
_OUTLIER_STDDEVS = 3.5
_PENALTY = 4.0
"""The cost of adding a step, in variances times the logarithm of the number of runs."""
_MIN_STDDEV = 0.001
_Array = NDArray[np.float64]
LEAST_CHANGE = 0.02


@dataclass(frozen=True)
class LevelShift:
    """A step change in a series."""

    run: int
    """The index of the first run at the new level."""
    before: float
    after: float


@dataclass(frozen=True)
class Findings:
    """The changes found in one series. Runs are given by their index."""

    steps: list[LevelShift] = field(default_factory=list)
    drift: float = 0.0
    """The relative change over the whole series, apart from the steps."""
    outliers: list[int] = field(default_factory=list)
    unconfirmed: list[int] = field(default_factory=list)
    """Outliers at the end of the series, which may yet prove to be the start of a step."""


def find_changes(values: Sequence[float], least: float, *, exact: bool = False) -> Findings:
    """Find the steps, drift and outliers in `values`, skipping any that are NaN.

    Relative changes below `least` are left out. With `exact`, every change is a step.
    """
    known = [run for run, value in enumerate(values) if math.isfinite(value)]
    if exact:
        pairs = [(b, values[a], values[b]) for a, b in pairwise(known)]
        return Findings([LevelShift(*pair) for pair in pairs if pair[1] != pair[2]])
    runs = np.array([run for run in known if values[run] > 0])
    if len(runs) < 2 * FEWEST_RUNS:
        return Findings()
    logs = np.log(np.asarray(values, dtype=float)[runs])
    is_outlier = _outlier_mask(logs)
    last_usual = runs[~is_outlier][-1]
    outlier_runs = [int(run) for run in runs[is_outlier]]
    runs, logs = runs[~is_outlier], logs[~is_outlier]
    starts, slope = _best_model(runs.astype(float), logs)
    parts = np.split(logs - slope * runs, starts)
    steps = [
        LevelShift(
            int(runs[start]), *(math.exp(part.mean() + slope * runs[start]) for part in sides)
        )
        for start, sides in zip(starts, pairwise(parts), strict=True)
    ]
    drift = math.expm1(slope * (runs[-1] - runs[0]))
    return Findings(
        steps=[step for step in steps if abs(step.after / step.before - 1) >= least],
        drift=drift if abs(drift) >= least else 0.0,
        outliers=[run for run in outlier_runs if run < last_usual],
        unconfirmed=[run for run in outlier_runs if run > last_usual],
    )


def _noise_stddev(logs: _Array) -> float:
    """Estimate the noise's standard deviation from differences between neighbouring runs.

    Steps and drift hardly affect those differences.
    """
    jumps = np.abs(np.diff(logs))
    rough = np.median(jumps) / 0.6745
    usual = jumps[jumps <= _OUTLIER_STDDEVS * rough]
    return max(_MIN_STDDEV, math.sqrt(float(np.mean(usual**2)) / 2))


def _outlier_mask(logs: _Array) -> NDArray[np.bool_]:
    """Return a mask of the values that are far from the running median.

    That median follows a step at once, and ignores anything shorter than half its window.
    """
    window = 2 * FEWEST_RUNS - 1
    starts = np.clip(np.arange(len(logs)) - window // 2, 0, len(logs) - window)
    levels = np.median(np.lib.stride_tricks.sliding_window_view(logs, window), axis=1)[starts]
    return np.asarray(np.abs(logs - levels) > _OUTLIER_STDDEVS * _noise_stddev(logs))


def _best_model(runs: _Array, logs: _Array) -> tuple[list[int], float]:
    """Return the index at which each new level starts, and the slope common to all levels.

    The slope is zero unless it improves the fit by more than its penalty.
    """
    penalty = _PENALTY * _noise_stddev(logs) ** 2 * math.log(len(logs))
    cost, starts = _partition(logs, penalty)
    models = [(cost, starts, 0.0)]
    for guess in {(), tuple(starts)}:
        for _ in range(3):
            slope = _common_slope(runs, logs, guess)
            cost, found = _partition(logs - slope * runs, penalty)
            if tuple(found) == guess:
                break
            guess = tuple(found)
        # A slope costs less than a step, since it has no position to fit.
        models.append((cost + 0.75 * penalty, found, slope))
    return min(models)[1:]


def _common_slope(runs: _Array, logs: _Array, starts: Sequence[int]) -> float:
    x, y = (np.concatenate([p - p.mean() for p in np.split(a, starts)]) for a in (runs, logs))
    return float(x @ y / (x @ x))


def _partition(logs: _Array, penalty: float) -> tuple[float, list[int]]:
    """Split into the levels with the least squared error plus penalty, by dynamic programming.

    Return that cost, and the index at which each level after the first starts.
    """
    centred = logs - logs.mean()
    sums, squares = (np.concatenate([[0.0], np.cumsum(a)]) for a in (centred, centred**2))
    best, previous = np.full(len(sums), np.inf), np.zeros(len(sums), dtype=int)
    best[0] = -penalty
    lengths = np.arange(len(sums), 0.0, -1)
    for end in range(min(FEWEST_RUNS, len(logs)), len(sums)):
        at = slice(max(1, end - FEWEST_RUNS + 1))
        costs = best[at] - squares[at] - (sums[end] - sums[at]) ** 2 / lengths[-end:][at]
        previous[end] = costs.argmin()
        best[end] = costs[previous[end]] + squares[end] + penalty
    starts, start = [], previous[-1]
    while start:
        starts.append(int(start))
        start = previous[start]
    return float(best[-1]), starts[::-1]


def findings(key: SeriesKey, points: Sequence[Point], least: float = LEAST_CHANGE) -> Findings:
    """Find the changes in one series. For a counter that jitters, keep only the large steps."""
    values = [point.value for point in points]
    found, metric = find_changes(values, least, exact=key.exact), key.definition
    if not metric.jitters:
        return found
    steps = [
        step
        for step in found.steps
        if abs(step.after - step.before) > max(metric.least_change, least * step.before)
    ]
    return Findings(steps)


def describe(key: SeriesKey, points: Sequence[Point], found: Findings) -> Iterator[str]:
    """Yield a line of text for each step, for any drift, and for any unconfirmed change."""
    unit = key.definition.unit
    for step in found.steps:
        earlier, first = points[step.run - 1], points[step.run]
        change = f" {percent(step.after / step.before - 1)}" if step.before else ""
        upgrades = "".join(
            f"; {name} {earlier.versions[name]} → {first.versions[name]}"
            for name in (*LIBRARIES, "python")
            if name in earlier.versions.keys() & first.versions.keys()
            and earlier.versions[name] != first.versions[name]
        )
        yield (
            f"stepped{change} at {first.commit} ({first.time:%Y-%m-%d}), after {earlier.commit}: "
            f"{quantity(step.before, unit)} → {quantity(step.after, unit)}{upgrades}"
        )
    if found.drift:
        span = f"{points[0].commit} to {points[-1].commit}"
        yield f"drifted {percent(found.drift)} over {plural(len(points), 'run')}, from {span}"
    if found.unconfirmed:
        latest = points[found.unconfirmed[0]]
        yield (
            f"stands apart since {latest.commit}, at {quantity(latest.value, unit)}: too early to "
            "tell a step from an outlier"
        )
