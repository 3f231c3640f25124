"""The data and geometry of the page's charts. The templates draw them, and so escape all text."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pytest_recbench.history import changes
from pytest_recbench.history.runs import Point, SeriesKey
from pytest_recbench.ids import case_of, function_of
from pytest_recbench.records.baselines import TableSharding
from pytest_recbench.records.profiles import Profile
from pytest_recbench.records.results import BenchmarkResult, MetricResult, Ranking, Simulation
from pytest_recbench.settings.communication import size_label
from pytest_recbench.units import consecutive_runs, quantity

WIDTH, HEIGHT = 520, 190
LEFT, RIGHT, TOP, BOTTOM = 72, 496, 12, 166
Points = Sequence[tuple[float, float]]
_MOST_DEVICES = 8
_MOST_RUNS = 200


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    title: str
    kind: str = ""


@dataclass(frozen=True)
class Curve:
    name: str
    path: str
    dots: list[Dot] = field(default_factory=list)


@dataclass(frozen=True)
class Plot:
    curves: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    rules: list[float] = field(default_factory=list)


class Axes:
    def __init__(self, points: Points, unit: str, *, from_zero: bool = True) -> None:
        xs, ys = zip(*points, strict=True)
        self._unit = unit
        self._x: tuple[float, float] = (min(xs), max(xs) - min(xs) or 1.0)
        margin = 0.1 * (max(ys) - min(ys)) or 0.05 * max(ys) or 1.0
        low = 0.0 if from_zero else max(0.0, min(ys) - margin)
        self._y: tuple[float, float] = (low, max(ys) + margin - low)

    def _left(self, x: Any) -> Any:
        return LEFT + (x - self._x[0]) / self._x[1] * (RIGHT - LEFT)

    def _top(self, y: Any) -> Any:
        return BOTTOM - (y - self._y[0]) / self._y[1] * (BOTTOM - TOP)

    def x(self, value: float) -> float:
        return float(round(self._left(value), 1))

    def y(self, value: float) -> float:
        return float(round(self._top(value), 1))

    def path(self, points: Points) -> str:
        xs, ys = np.transpose(points)
        pixels = np.column_stack([self._left(xs), self._top(ys)]).round().astype(int)
        return " ".join(map(str, pixels.ravel().tolist()))

    def plot(
        self,
        curves: list[Curve],
        x_ticks: Sequence[float],
        label: Callable[[float], str],
        rules: Sequence[float] = (),
    ) -> Plot:
        low, span = self._y
        levels = [low + span * third / 3 for third in range(4)]
        return Plot(
            curves,
            [(self.x(tick), label(tick)) for tick in x_ticks[:: math.ceil(len(x_ticks) / 6)]],
            [(self.y(level), quantity(level, self._unit) if level else "0") for level in levels],
            list(map(self.x, rules)),
        )


@dataclass(frozen=True)
class IntervalBar:
    """An interval's positions on a bar from 0 to 100, with no change at 50."""

    low: float
    centre: float
    high: float
    tolerance: float


def interval_bar(metric: MetricResult | None) -> IntervalBar | None:
    if metric is None or metric.change is None or metric.interval is None:
        return None

    def position(change: float) -> float:
        # One scale for every row: fine near zero, and with room for any change.
        return round(50 + 30 * math.atan(math.log1p(max(change, -0.999)) / 0.12), 1)

    low, high = map(position, metric.interval)
    return IntervalBar(low, position(metric.change), high, position(metric.tolerance) - 50)


def memory(profile: Profile, numbers: Sequence[int]) -> Plot | None:
    return _memory({n: rank.memory for n, rank in zip(numbers, profile.ranks, strict=True)})


def simulated_memory(simulation: Simulation) -> Plot | None:
    return _memory({device.rank: device.memory for device in simulation.devices})


def _memory(every_series: Mapping[int, list[tuple[float, int]]]) -> Plot | None:
    """Plot memory over time, for the devices with the highest peaks."""
    series = {number: points for number, points in every_series.items() if points}
    peaks = {n: max(points, key=lambda point: point[1]) for n, points in series.items()}
    shown = sorted(sorted(series, key=lambda n: -peaks[n][1])[:_MOST_DEVICES])
    if not shown:
        return None
    every = [point for n in shown for point in series[n]]
    axes, curves = Axes(every, "B", from_zero=False), []
    for number in shown:
        time, peak = peaks[number]
        name = f"rank {number}, peak {quantity(peak, 'B')}"
        curves.append(
            Curve(name, axes.path(series[number]), [Dot(axes.x(time), axes.y(peak), name)])
        )
    start, end = min(every)[0], max(every)[0]
    ticks = [start + (end - start) * quarter / 4 for quarter in range(5)]
    return axes.plot(curves, ticks, lambda time: quantity(time, "s"))


def bandwidth(results: Sequence[BenchmarkResult]) -> Iterator[tuple[str, Plot]]:
    """Plot bandwidth by size: a chart for each test function, with a curve for each sweep."""
    tests: dict[str, dict[str, list[tuple[str, int, float]]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for result in results:
        size, metric = result.settings.get("size"), result.metrics.get("bus_bandwidth")
        if metric and isinstance(size, int) and size > 0:
            test, case = function_of(result.id), case_of(result.id)
            name = "-".join(part for part in case.split("-") if part != size_label(size))
            same = json.dumps([name, result.world_size, {**result.settings, "size": 0}])
            tests[test][same].append((name, size, metric.value))
    for test, every in tests.items():
        sweeps = [sorted(sweep) for sweep in every.values() if len(sweep) > 1]
        if not sweeps:
            continue
        axes = Axes([(math.log2(size), y) for sweep in sweeps for _, size, y in sweep], "B/s")
        curves = []
        for sweep in sweeps:
            points = [(math.log2(size), y) for _, size, y in sweep]
            titles = [f"{quantity(size, 'B')}: {quantity(y, 'B/s')}" for _, size, y in sweep]
            dots = [Dot(axes.x(x), axes.y(y), t) for (x, y), t in zip(points, titles, strict=True)]
            curves.append(Curve(sweep[0][0], axes.path(points), dots))
        ticks = sorted({math.log2(size) for sweep in sweeps for _, size, _ in sweep})
        yield test, axes.plot(curves, ticks, lambda x: size_label(round(2**x)))


def efficiency(ranking: Ranking, results: Sequence[BenchmarkResult]) -> Plot | None:
    """Plot the scaling efficiency of a ranking by world size."""
    sizes = {result.id: result.world_size for result in results}
    points = sorted((math.log2(sizes[s.id]), s.efficiency) for s in ranking.ranking if s.efficiency)
    if not points:
        return None
    axes = Axes(points, "")
    dots = [Dot(axes.x(x), axes.y(y), f"{y:.0%} on {round(2**x)}") for x, y in points]
    curve = Curve("scaling efficiency, by the number of ranks", axes.path(points), dots)
    plot = axes.plot([curve], [x for x, _ in points], lambda x: str(round(2**x)))
    return replace(plot, y_ticks=[(axes.y(level), f"{level:.0%}") for level in (0, 0.5, 1)])


def scaling(
    results: Sequence[BenchmarkResult], rankings: Sequence[Ranking]
) -> Iterator[tuple[str, Plot]]:
    """Plot each test function's sweeps of world size, unless a ranking has better figures."""
    ranked = {one.id for ranking in rankings for one in ranking.ranking if one.efficiency}
    tests: dict[str, dict[str, list[BenchmarkResult]]] = defaultdict(lambda: defaultdict(list))
    for result in sorted(results, key=lambda result: result.world_size):
        if "throughput" in result.metrics and result.id not in ranked:
            test, case = function_of(result.id), case_of(result.id)
            parts = [part for part in case.split("-") if not part.startswith("world_size:")]
            tests[test]["-".join(parts)].append(result)
    for test, every in tests.items():
        sweeps = {
            name: {r.world_size: r.metrics["throughput"].value / r.world_size for r in sweep}
            for name, sweep in every.items()
            if len(sweep) > 1
        }
        sizes = sorted({size for sweep in sweeps.values() for size in sweep})
        if not sizes:
            continue
        axes = Axes([(math.log2(n), y) for s in sweeps.values() for n, y in s.items()], "samples/s")
        curves = [
            Curve(
                name,
                axes.path([(math.log2(size), y) for size, y in sweep.items()]),
                [
                    Dot(axes.x(math.log2(n)), axes.y(y), f"{quantity(n * y, 'samples/s')} on {n}")
                    for n, y in sweep.items()
                ],
            )
            for name, sweep in sweeps.items()
        ]
        yield test, axes.plot(curves, list(map(math.log2, sizes)), lambda x: str(round(2**x)))


def past(key: SeriesKey, points: Sequence[Point]) -> tuple[Plot, list[str]] | None:
    points = [point for point in points if math.isfinite(point.value)][-_MOST_RUNS:]
    if len(points) < 2:
        return None
    found, unit = changes.findings(key, points), key.definition.unit
    usual = [(run, point.value) for run, point in enumerate(points) if run not in found.outliers]
    # Outliers are drawn at the edge, or one of them would flatten all the rest.
    low, high = min(y for _, y in usual), max(y for _, y in usual)
    axes = Axes([(0, low), (len(points) - 1, high)], unit, from_zero=False)
    marked = {*found.outliers, *found.unconfirmed, *(s.run for s in found.steps), len(points) - 1}
    dots = [
        Dot(
            axes.x(run),
            axes.y(min(high, max(low, points[run].value))),
            f"{points[run].commit}: {quantity(points[run].value, unit)}",
            "outlier" if run in found.outliers else "",
        )
        for run in sorted(marked)
    ]
    plot = axes.plot(
        [Curve("", axes.path(usual), dots)],
        range(len(points)),
        lambda run: points[int(run)].commit[:7],
        [step.run - 0.5 for step in found.steps],
    )
    return plot, list(changes.describe(key, points, found))


def placement(result: BenchmarkResult) -> list[tuple[str, TableSharding, list[tuple[int, int]]]]:
    """List each table, how it is sharded, and the ranges of ranks that hold a part of it."""
    if "plan" not in result.metrics:
        return []
    return [
        (table, sharding, consecutive_runs(sharding.ranks or range(result.world_size)))
        for table, sharding in result.metrics["plan"].shardings.items()
    ]
