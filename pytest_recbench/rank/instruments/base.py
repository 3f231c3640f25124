"""The two kinds of instrument that give metrics their readings.

Every subclass in a module of this package is used for every benchmark, so a new one needs no
registration. Readings go by the metric's name in `records.metrics`.

What instruments need to know of a step, beyond calling it.
"""

import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import ClassVar

from pytest_recbench.protocol.measuring import Count
from pytest_recbench.rank.world import World

Totals = dict[str, Counter[str]]
"""By metric, and within that by part, such as the operator."""
Step = Callable[[], object]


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


@dataclass(frozen=True)
class StepWithSetup:
    """A step with work before each call, which is neither timed nor counted."""

    setup: Step
    step: Callable[..., object]
    in_setup: ClassVar[bool] = False
    """For the instruments that stay on from one step to the next."""

    def prepare(self) -> Step:
        __tracebackhide__ = True
        StepWithSetup.in_setup = True
        try:
            made = self.setup()
        finally:
            StepWithSetup.in_setup = False
        return self.step if made is None else partial(self.step, made)

    def __call__(self) -> object:
        __tracebackhide__ = True
        return self.prepare()()


def prepared(step: Step) -> Step:
    """Do the step's set-up, if it has one. Returns the rest of it, to be called once."""
    __tracebackhide__ = True
    return step.prepare() if isinstance(step, StepWithSetup) else step


def without_waiting(step: Step) -> Step | None:
    """Of a built-in step that waits for the device, its twin that does not."""
    ours = type(step).__module__.startswith("pytest_recbench.")
    return getattr(step, "enqueue", None) if ours else None
