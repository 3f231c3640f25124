"""The geometry of the page's charts. The templates draw it, and so escape all text."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from pytest_recbench.units import quantity

WIDTH, HEIGHT = 520, 190
LEFT, RIGHT, TOP, BOTTOM = 72, 496, 12, 166
Points = Sequence[tuple[float, float]]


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

    def x(self, value: float) -> float:
        return round(LEFT + (value - self._x[0]) / self._x[1] * (RIGHT - LEFT), 1)

    def y(self, value: float) -> float:
        return round(BOTTOM - (value - self._y[0]) / self._y[1] * (BOTTOM - TOP), 1)

    def path(self, points: Points) -> str:
        xs, ys = np.transpose(points)
        left = LEFT + (xs - self._x[0]) / self._x[1] * (RIGHT - LEFT)
        top = BOTTOM - (ys - self._y[0]) / self._y[1] * (BOTTOM - TOP)
        return " ".join(map(str, np.column_stack([left, top]).round().astype(int).ravel().tolist()))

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
