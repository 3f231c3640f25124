"""What measuring a benchmark and simulating it have in common.

The code that a benchmark is compared with, and whether anything that it reads differs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Literal, get_args

from pytest_recbench import git
from pytest_recbench.controller.groups.hosts import Devices
from pytest_recbench.controller.groups.side import Side
from pytest_recbench.controller.groups.starter import Test
from pytest_recbench.controller.trials.interleaving import RUNS_PER_BUDGET
from pytest_recbench.controller.trials.launch import Launch
from pytest_recbench.diagnosis.hunks import Hunk, read_hunks
from pytest_recbench.gate.launches import LaunchData
from pytest_recbench.gate.policy import Rules
from pytest_recbench.gate.results import TrialResult
from pytest_recbench.protocol.messages import Imports, ListImports
from pytest_recbench.protocol.paths import is_data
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
class Changes:
    """The files in which the candidate differs from a commit, by their path in the repository."""

    root: Path
    commit: str
    candidate: str | None
    """A commit, or else the working tree."""
    tracked: Collection[PurePath]
    removed: Collection[PurePath]
    untracked: Collection[PurePath]

    def paths_read(self, inputs: Imports) -> set[PurePath]:
        """Return the files that were read, also where links lead, and the folders above them."""
        named = {PurePath(name) for name in (*inputs.files, *inputs.opened)}
        real = [(self.root / name).resolve() for name in named]
        read = named | {one.relative_to(self.root) for one in real if one.is_relative_to(self.root)}
        return read | {folder for path in read for folder in path.parents}

    def hunks(self, read: Collection[PurePath]) -> list[Hunk]:
        """Return the diff's hunks, and one for each untracked file of code that was read."""
        changed = {*self.tracked, *self.removed}
        files = git.file_changes(self.root, self.commit, self.candidate)
        files = [one for one in files if PurePath(one.path) in changed]
        new = sorted(str(path) for path in self.untracked if path in read and not is_data(path))
        files += [git.FileChange(name, name) for name in new]
        # A name that is not UTF-8 can be neither sent nor stored.
        return read_hunks([one for one in files if (one.path + one.old_path).isprintable()])

    def affect(self, inputs: Imports) -> bool:
        """Tell whether a benchmark that has read these files could behave differently."""
        if inputs.incomplete and (self.tracked or self.removed):
            return True
        read = self.paths_read(inputs)
        # A submodule, or a link to a folder, changes as a whole.
        if not read.isdisjoint([*self.tracked, *self.untracked]):
            return True
        # A file that is gone cannot be seen to be read, and `pip install .` reads a copy.
        installed = set(inputs.installed)
        return any(path.parent in read for path in self.removed) or any(
            installed.intersection(path.with_suffix("").parts)
            for path in self.tracked
            if path.suffix == ".py"
        )


@dataclass(frozen=True)
class Reference:
    """A commit, another Python environment, or a commit in another environment."""

    name: str
    side: Callable[[], Side]
    changes: Callable[[], Changes] | None
    """None if it is the working tree."""
    is_other_python: bool = False
    """Whether it is another environment, in which anything may differ."""
    test_id: str | None = None
    """The benchmark's id there, which differs if it was renamed."""
    with_todays_tests: Callable[[], "Reference"] | None = None
    """Gives the same commit with today's benchmarks laid over it, for one that it lacks."""

    def differs(self, inputs: Imports) -> bool:
        return self.is_other_python or not self.changes or self.changes().affect(inputs)


@dataclass(frozen=True)
class NoReference:
    """The code that gave a baseline is not at hand."""

    obstacle: str | None = None
    """Set if there is such a commit, and this clone lacks it."""
    changes: Callable[[], Changes] | None = None
    """Since a commit that is near enough to look for culprits, which experiments confirm."""
    test_id: str | None = None


def inputs_of(side: Side) -> Imports:
    """Ask a side's ranks which of the project's files their test has read."""
    ranks = side.ask(ListImports(of_this_test=True), Imports)
    return Imports(
        files={name: digest for rank in ranks for name, digest in rank.files.items()},
        misplaced=[stray for rank in ranks for stray in rank.misplaced],
        opened=sorted({name for rank in ranks for name in rank.opened}),
        shared=sorted({name for rank in ranks for name in rank.shared}),
        installed=sorted({name for rank in ranks for name in rank.installed}),
        incomplete=any(rank.incomplete for rank in ranks),
    )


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
    def trial_result(self) -> TrialResult: ...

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
