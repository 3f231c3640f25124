"""The per-test state on a rank, which the fixtures fill in and the `recbench` call reads."""

import contextlib
import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, SupportsFloat, get_args

from pytest_recbench.errors import RecbenchError
from pytest_recbench.protocol.messages import Message
from pytest_recbench.rank.inspection import describe_plan, with_unique_names
from pytest_recbench.rank.instruments.base import Step
from pytest_recbench.rank.setup_cost import SetupCost
from pytest_recbench.rank.world import World
from pytest_recbench.records.baselines import Criteria, Plan, Reading, Recording
from pytest_recbench.records.measurement import Transfer
from pytest_recbench.records.metrics import Better
from pytest_recbench.sandbox.base import Sandbox
from pytest_recbench.settings.values import RECORDED_NAME, built_in_like
from pytest_recbench.settings.vocabulary import SettingsUsage

_MOST_FIGURES = 100


class OwnFigures:
    """The values that a test passes to `recbench.record` on this rank, averaged by name."""

    def __init__(self) -> None:
        self._readings: dict[str, Reading] = {}
        self._calls: Counter[str] = Counter()
        self._taken = False

    def add(self, name: str, value: SupportsFloat, better: Better, unit: str, exact: bool) -> None:
        if self._taken:
            raise RecbenchError("recbench.record came after the verdict; call it within the test")
        if name not in self._readings:
            self._readings[name] = self._first(name, better, unit, exact)
        reading, number = self._readings[name], _checked_number(name, value)
        assert reading.recorded is not None
        if (reading.recorded.better, reading.unit, reading.recorded.exact) != (better, unit, exact):
            raise RecbenchError(f"record {name} with the same better, unit and exact every time")
        self._calls[name] += 1
        # A running mean keeps a constant exact, where a sum would add rounding error.
        reading.value += (number - reading.value) / self._calls[name]

    def take(self) -> dict[str, Reading]:
        """Return the means, and refuse any later `add`."""
        self._taken = True
        return self._readings

    def _first(self, name: str, better: Better, unit: str, exact: bool) -> Reading:
        if not (isinstance(name, str) and re.fullmatch(RECORDED_NAME, name)):
            raise RecbenchError(f'recbench.record needs a name such as "hit_rate", not {name!r}')
        # Settings reject a near match of a built-in name as a typo, so it could not be gated.
        if alike := built_in_like(name):
            raise RecbenchError(
                f"{name} is too like the built-in metric {alike}; record it by another name"
            )
        if better not in get_args(Better):
            raise RecbenchError(f'{name}: better is "higher" or "lower", not {better!r}')
        if not isinstance(unit, str) or not isinstance(exact, bool):
            raise RecbenchError(f"{name}: unit must be text, and exact True or False")
        if len(self._readings) >= _MOST_FIGURES:
            raise RecbenchError(
                f"a test may record {_MOST_FIGURES} figures, and {name} is one more"
            )
        return Reading(value=0.0, unit=unit, recorded=Recording(better=better, exact=exact))


def _checked_number(name: str, value: SupportsFloat) -> float:
    try:
        number = float(value) if isinstance(value, SupportsFloat) else math.nan
    except (TypeError, ValueError, RuntimeError):  # for example, a tensor with several elements
        number = math.nan
    if not 0 <= number < math.inf:
        raise RecbenchError(
            f"{name} is compared by ratio, so it must be one finite number of at least 0, "
            f"not {value!r}"
        )
    return number


class Link(Protocol):
    """A test's connection to the controller."""

    def exchange(self, message: Message) -> Message:
        """Send to the controller, and return its next command."""

    def tell_credentials(self) -> None:
        """Send the controller the credentials that this rank has found, so that it masks them."""


@dataclass
class TestState:
    """What one test's fixtures have set up on this rank."""

    __test__ = False

    world: World
    link: Link
    usage: SettingsUsage
    project: Path
    """The root folder of the user's code."""
    setup_cost: SetupCost
    sandbox: Sandbox
    threads_before: Mapping[int, int]
    """The rank's `thread_switches` when the test began."""
    criteria: Criteria
    plan: Plan = field(default_factory=dict)
    ring: int = 1
    """How many distinct batches the built-in workload cycles through."""
    cycle: int = 1
    """The period of the built-in step's work."""
    constants: dict[str, int] = field(default_factory=dict)
    """Exact metrics that are not per step."""
    setup_times: dict[str, float] = field(default_factory=dict)
    phases: set[str] = field(default_factory=set)
    """The names given to `recbench.phase`."""
    figures: OwnFigures = field(default_factory=OwnFigures)
    notes: list[str] = field(default_factory=list)
    after_body: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    """Closed when the test's body has ended, however it ended."""

    def add_time(self, activity: str, seconds: float) -> None:
        self.setup_times[activity] = self.setup_times.get(activity, 0.0) + seconds

    def record_plan(self, model: object) -> None:
        self.plan |= with_unique_names(describe_plan(model), self.plan)


class BuiltInStep:
    """The base class of the built-in workloads' steps, which carry metadata and a result check."""

    samples: int | None = None
    transfer: Transfer | None = None
    stride: int | None = None
    """A fixed number of steps per clock reading. With None, the controller chooses it."""
    parts: Mapping[str, Step] = {}
    """The parts that the step runs concurrently, by name, each as a step to be timed alone."""

    def check(self, step: Step) -> None:
        """Raise if `step`, which is this step or its CUDA graph, gives a wrong result."""
