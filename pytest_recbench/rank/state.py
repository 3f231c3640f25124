"""What a test's fixtures tell the `recbench` call."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from pytest_recbench.protocol.messages import Message
from pytest_recbench.rank.inspection import describe_plan, told_apart
from pytest_recbench.rank.instruments.steps import Step
from pytest_recbench.rank.own_figures import OwnFigures
from pytest_recbench.rank.setup_cost import SetupCost
from pytest_recbench.rank.world import World
from pytest_recbench.records.baselines import Criteria
from pytest_recbench.records.measurement import Transfer
from pytest_recbench.records.plans import Plan
from pytest_recbench.sandbox.base import Sandbox
from pytest_recbench.settings.usage import SettingsUsage


class Link(Protocol):
    """A test's connection to the controller."""

    def exchange(self, message: Message) -> Message:
        """Send to the controller, and return its next command."""

    def tell_credentials(self) -> None:
        """Let the controller mask those that this rank has learnt, in its output too."""


@dataclass
class TestState:
    """What one test's fixtures have set up on this rank."""

    __test__ = False

    world: World
    link: Link
    usage: SettingsUsage
    project: Path
    """Where the user's code is."""
    setup_cost: SetupCost
    sandbox: Sandbox
    threads_before: Mapping[int, int]
    """The rank's `thread_switches` when the test began."""
    criteria: Criteria
    plan: Plan = field(default_factory=dict)
    ring: int = 1
    """How many built-in batches take turns."""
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
        self.plan |= told_apart(describe_plan(model), self.plan)


class BuiltInStep:
    """A step that can say more of itself than a user's."""

    samples: int | None = None
    transfer: Transfer | None = None
    stride: int | None = None
    """Steps per clock reading, for a step whose every call is worth timing however short."""
    parts: Mapping[str, Step] = {}
    """What the step runs side by side, each alone."""

    def check(self, step: Step) -> None:
        """Raises if `step`, which is this one as it was measured, gives a wrong result."""
