"""Base classes of the instruments, and helpers for calling a step.

Every direct subclass of `Meter` or `StepCounter` in this package is used for every benchmark, so a
new one needs no registration. Readings are keyed by the metric's name in `records.metrics`.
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
"""Counts by metric name, and within a metric by part, such as the operator."""
Step = Callable[[], object]


class Meter:
    """Reads a measured metric at the two ends of a timed turn. One is made for each turn."""

    def __init__(self, world: World) -> None:
        self.world = world

    def installed(self) -> AbstractContextManager[object]:
        """Return a context that surrounds the turn, for a meter that must install hooks."""
        return nullcontext()

    def reset_peaks(self) -> None:
        """Start tracking peaks afresh. Called before a launch's first timed turn."""

    def start(self) -> None:
        """Begin reading. Called just before the turn's first step."""

    def stop(self) -> Mapping[str, float]:
        """Return the turn's totals, just after its last step. They are divided among its steps."""
        return {}

    def peaks(self) -> Mapping[str, float]:
        """Return the highest levels since `reset_peaks`. This is not timed, so it may be slow."""
        return {}


class StepCounter(ABC):
    """Counts an exact metric over untimed steps: a whole pass, or one step if it has a `setup=`."""

    def __init__(self, world: World, count: Count) -> None:
        self.world, self.count = world, count

    @abstractmethod
    def counting(self, totals: Totals) -> AbstractContextManager[object]:
        """Return a context that surrounds the steps, and puts its counts in the empty `totals`."""


def meters(world: World) -> list[Meter]:
    """Return a new instance of every `Meter`."""
    _import_instruments()
    return [meter(world) for meter in Meter.__subclasses__()]


def step_counters(world: World, count: Count) -> list[StepCounter]:
    """Return a new instance of every `StepCounter`."""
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
    """True while a set-up runs, so that instruments that stay on between steps can ignore it."""

    def prepare(self) -> Step:
        """Run the set-up, and return the step with the set-up's result, if any, as its argument."""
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
    """Run the step's set-up, if it has one, and return the rest of the step, to be called once."""
    __tracebackhide__ = True
    return step.prepare() if isinstance(step, StepWithSetup) else step


def without_waiting(step: Step) -> Step | None:
    """Return the variant of a built-in step that does not wait for the device, if it has one."""
    is_built_in = type(step).__module__.startswith("pytest_recbench.")
    return getattr(step, "enqueue", None) if is_built_in else None
