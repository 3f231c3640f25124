"""What all ways of comparing have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_recbench.controller.groups.allocation import Devices
from pytest_recbench.controller.groups.side import Side
from pytest_recbench.controller.groups.starter import Test
from pytest_recbench.controller.trials.launch import Launch
from pytest_recbench.gate.policy import Policy, Rules
from pytest_recbench.gate.results import Evidence
from pytest_recbench.records.baselines import Baseline, BaselineFile
from pytest_recbench.records.metrics import KINDS, Kind
from pytest_recbench.records.results import ComparedWith
from pytest_recbench.records.store import nearest
from pytest_recbench.settings.vocabulary import Settings


@dataclass(frozen=True)
class Control:
    """In a paired run, the code that the working tree is compared with."""

    compared_with: ComparedWith
    side: Side


@dataclass(frozen=True)
class TrialOptions:
    """How one benchmark is to be measured, and what is to be kept of it."""

    rules: Rules
    budget: float
    """Seconds of measuring."""
    progress: Callable[[str], None]
    await_round: Callable[[], None] | None = None
    """Tears the test down, and returns once other tests have had their turn on the ranks."""
    commit: str | None = None
    baselines: Sequence[BaselineFile] = ()
    control: Control | None = None
    disturbance: str | None = None
    """What would make timings worthless in this run."""
    on_this_host: bool = False
    wants_profile: bool = False
    """Even if nothing regresses."""
    profile_folder: Path | None = None
    trace_folder: Path | None = None


class Trial(ABC):
    """One benchmark, measured and compared in one way. Each way of comparing is a subclass.

    The run's options choose the class. It may say how ranks are to be started for a test. Once
    they have reached `recbench(step)` a trial is made with that first launch, and `run` drives
    the ranks, relaunching them as it needs, until the test's body has ended.
    """

    def __init__(self, first: Launch, options: TrialOptions) -> None:
        self.options = options
        self.launches = [first]
        """Those of the working tree, in order."""

    @classmethod
    def prepare(
        cls, test: Test, devices: Devices, settings: Settings, fixtures: Collection[str]
    ) -> Test:
        """The test as its ranks are to be started. RanksError if it cannot be run in this way."""
        return test

    @classmethod
    def explain_failure(cls, test: Test, text: str) -> str:
        """Add to a failure on ranks what the user needs to know of how they were run."""
        return text

    @classmethod
    def usual_launches(cls, budget: float, policy: Policy) -> int:
        """How many an unchanged benchmark takes, from which the time left is estimated."""
        return 1

    @abstractmethod
    def run(self) -> Evidence:
        """Measure, and hand over what the result is to be built from."""

    def stored_baselines(self) -> dict[Kind, Baseline | None]:
        test_id, platform = self.launches[0].side.test.id, self.launches[0].data.platform
        return {kind: nearest(self.options.baselines, kind, platform, test_id) for kind in KINDS}
