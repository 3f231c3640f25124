"""What measuring a benchmark and simulating it have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from pytest_recbench.controller.groups.allocation import Devices
from pytest_recbench.controller.groups.side import Side
from pytest_recbench.controller.groups.starter import Test
from pytest_recbench.controller.trials.interleaving import RUNS_PER_BUDGET
from pytest_recbench.controller.trials.launch import Launch
from pytest_recbench.controller.trials.reference import Changes, NoReference, Reference
from pytest_recbench.diagnosis.hunks import Hunk
from pytest_recbench.gate.launches import LaunchData
from pytest_recbench.gate.policy import Rules
from pytest_recbench.gate.results import Evidence
from pytest_recbench.records.baselines import Baseline, BaselineFile
from pytest_recbench.records.metrics import KINDS, Kind
from pytest_recbench.records.results import BASELINES, ComparedWith
from pytest_recbench.records.store import nearest
from pytest_recbench.settings.vocabulary import Settings

Run = Literal[
    "count", "count the reference", "sample", "interleave", "sample again", "explain", "undo"
]
RUNS: tuple[Run, ...] = get_args(Run)
"""The kinds of run, in the order in which a benchmark may need them."""


@dataclass(frozen=True)
class TrialOptions:
    """How one benchmark is to be measured, and what is to be kept of it."""

    rules: Rules
    budget: float
    """The seconds that timing it may take."""
    progress: Callable[[str], None]
    search_budget: float = 0.0
    """The seconds after which the search for culprits begins no further run."""
    copy_side: Callable[[Changes, Sequence[str], Collection[Hunk]], Side] | None = None
    root: Path = Path()
    """pytest's root directory, to which the lines of counters and profiles are relative."""
    commit: str | None = None
    baselines: Sequence[BaselineFile] = ()
    in_repository: bool = False
    """Whether baselines can be committed where they are."""
    compared_with: ComparedWith = BASELINES
    reference: Reference | NoReference = field(default_factory=NoReference)
    why_apart: str | None = None
    """Why the two sides must not be alive at once."""
    disturbance: str | None = None
    """What would make timings worthless in this run."""
    on_this_host: bool = False
    is_ranked: bool = False
    wants_profile: bool = False
    """Even if nothing regresses."""
    profile_folder: Path | None = None
    trace_folder: Path | None = None

    @property
    def run_limit(self) -> float:
        """The seconds that one side's steps may take at a stretch."""
        return self.budget / RUNS_PER_BUDGET


class Trial(ABC):
    """One benchmark's way from its first launch to the evidence for its result.

    It is made once the ranks have reached `recbench(step)`, and `begin` takes that launch to its
    end. Then `take_run` is called for as long as there is a `next_run`. Other benchmarks may use
    the ranks in between.
    """

    def __init__(self, first: Launch, options: TrialOptions) -> None:
        self.first = first
        self.options = options
        self.side, self.test = first.side, first.side.test
        self.next_run: Run | None = None
        self.runs: list[Run] = ["count"]
        """Those that it has taken."""

    @classmethod
    def prepare(
        cls, test: Test, devices: Devices, settings: Settings, fixtures: Collection[str]
    ) -> Test:
        """Return the test as its ranks are to be started. RanksError if it cannot run this way."""
        return test

    @classmethod
    def explain_failure(cls, test: Test, text: str) -> str:
        """Add to a failure on ranks what the user needs to know of how they were run."""
        return text

    @abstractmethod
    def begin(self) -> None: ...

    def take_run(self, next_id: str | None) -> None:
        """Take `next_run`. `next_id` is the test that the same ranks will run afterwards."""
        raise NotImplementedError

    @abstractmethod
    def evidence(self) -> Evidence: ...

    @property
    def sample(self) -> LaunchData:
        """The first launch that ran to its end."""
        return self.first.data

    @property
    def reference_name(self) -> str:
        return ""

    def stored_baselines(self) -> dict[Kind, Baseline | None]:
        files, platform = self.options.baselines, self.first.data.platform
        return {kind: nearest(files, kind, platform, self.test.id) for kind in KINDS}
