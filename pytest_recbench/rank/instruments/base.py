"""The two kinds of instrument that give metrics their readings.

Every subclass in a module of this package is used for every benchmark, so a new one needs no
registration. Readings go by the metric's name in `records.metrics`.
"""

import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path

from pytest_recbench.protocol.measuring import Count
from pytest_recbench.rank.world import World

Totals = dict[str, Counter[str]]
"""By metric, and within that by part, such as the operator."""


class Meter:
    """Reads a measured metric at the two ends of a timed turn. One is made for each turn."""

    def __init__(self, world: World) -> None:
        self.world = world

    def installed(self) -> AbstractContextManager[object]:
        """Surrounds the turn, for a meter that must hook into something."""
        return nullcontext()

    def reset_peaks(self) -> None:
        """Before a launch's first timed turn."""

    def start(self) -> None:
        """Just before the turn's first step."""

    def stop(self) -> Mapping[str, float]:
        """Just after its last. Returns the turn's totals, which are divided among its steps."""
        return {}

    def peaks(self) -> Mapping[str, float]:
        """The highest levels since `reset_peaks`. It is read after the window, so may be slow."""
        return {}


class StepCounter(ABC):
    """Counts an exact metric over a pass of untimed steps. One is made for each pass."""

    def __init__(self, world: World, count: Count) -> None:
        self.world, self.count = world, count

    @abstractmethod
    def counting(self, totals: Totals) -> AbstractContextManager[object]:
        """Surrounds the pass, and has added its metrics to `totals` when it ends."""


def meters(world: World) -> list[Meter]:
    _import_instruments()
    return [meter(world) for meter in Meter.__subclasses__()]


def step_counters(world: World, count: Count) -> list[StepCounter]:
    _import_instruments()
    return [counter(world, count) for counter in StepCounter.__subclasses__()]


@cache
def _import_instruments() -> None:
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{module.name}")
