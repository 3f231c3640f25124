"""The base class of measured and simulated trials, their options, and the reference code."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Literal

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

RunKind = Literal[
    "count", "count the reference", "sample", "interleave", "sample again", "explain", "undo"
]
RUNS: dict[RunKind, str] = {
    "count": "checking that the counters repeat",
    "count the reference": "taking the old code's counters",
    "sample": "timing the step",
    "interleave": "timing the old and new code in turns",
    "sample again": "timing the step again",
    "explain": "profiling the slowdown",
    "undo": "looking for the cause in the diff",
}
"""The kinds of run, in the order in which a benchmark may need them, with their progress text."""


@dataclass(frozen=True)
class Changes:
    """The files in which the candidate differs from a commit, by their path in the repository."""

    root: Path
    commit: str
    candidate: str | None
    """The candidate's commit, or None for the working tree."""
    tracked: Collection[PurePath]
    removed: Collection[PurePath]
    untracked: Collection[PurePath]

    def paths_read(self, inputs: Imports) -> set[PurePath]:
        """Return the files that were read, the targets of symlinks, and all their parents."""
        named = {PurePath(name) for name in (*inputs.files, *inputs.opened)}
        real = [(self.root / name).resolve() for name in named]
        read = named | {one.relative_to(self.root) for one in real if one.is_relative_to(self.root)}
        return read | {folder for path in read for folder in path.parents}

    def hunks(self, read: Collection[PurePath]) -> list[Hunk]:
        """Return the diff's hunks, and one for each untracked source file that was read."""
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
        # `read` includes folders, since git lists a submodule or a linked folder as one path.
        if not read.isdisjoint([*self.tracked, *self.untracked]):
            return True
        # Neither a deleted file nor one that `pip install .` has copied appears in `read`.
        installed = set(inputs.installed)
        return any(path.parent in read for path in self.removed) or any(
            installed.intersection(path.with_suffix("").parts)
            for path in self.tracked
            if path.suffix == ".py"
        )


@dataclass(frozen=True)
class Reference:
    """What the candidate is compared with: a commit, another Python environment, or both."""

    name: str
    side: Callable[[], Side]
    changes: Callable[[], Changes] | None
    """Returns the candidate's diff from it. None if the reference runs the working tree too."""
    is_other_python: bool = False
    """Whether it is another environment, in which anything may differ."""
    test_id: str | None = None
    """The benchmark's id in the reference, which differs if it was renamed."""
    with_current_tests: Callable[[], "Reference"] | None = None
    """Returns the same commit with the candidate's test files, for a benchmark that it lacks."""

    def differs(self, inputs: Imports) -> bool:
        """Tell whether a benchmark that reads `inputs` could behave differently here."""
        return self.is_other_python or not self.changes or self.changes().affect(inputs)


@dataclass(frozen=True)
class NoReference:
    """Takes the place of a `Reference` when the baseline's code is not available."""

    obstacle: str | None = None
    """Why the baseline's commit cannot be run. Set if it exists, but this clone lacks it."""
    changes: Callable[[], Changes] | None = None
    """Returns the diff from a nearby commit. That suffices for culprits, as runs confirm them."""
    test_id: str | None = None


def inputs_of(side: Side) -> Imports:
    """Ask a side's ranks which of the project's files their test has read."""
    ranks = side.ask(ListImports(of_this_test=True), Imports)
    return Imports(
        files={name: digest for rank in ranks for name, digest in rank.files.items()},
        misplaced=[name for rank in ranks for name in rank.misplaced],
        opened=sorted({name for rank in ranks for name in rank.opened}),
        shared=sorted({name for rank in ranks for name in rank.shared}),
        installed=sorted({name for rank in ranks for name in rank.installed}),
        incomplete=any(rank.incomplete for rank in ranks),
    )


@dataclass(frozen=True)
class TrialOptions:
    """How to measure one benchmark, and which profiles and traces to save."""

    rules: Rules
    budget: float
    """The seconds that timing it may take."""
    progress: Callable[[str], None]
    search_budget: float = 0.0
    """The seconds after which the search for culprits begins no further run."""
    copy_side: Callable[[Changes, Sequence[str], Collection[Hunk]], Side] | None = None
    """Makes a side with some hunks undone. None turns the search for culprits off."""
    root: Path = Path()
    """pytest's root directory, to which the lines of counters and profiles are relative."""
    commit: str | None = None
    baselines: Sequence[BaselineFile] = ()
    in_repository: bool = False
    """Whether the baselines are in a git repository, and so can be committed."""
    compared_with: ComparedWith = BASELINES
    reference: Reference | NoReference = field(default_factory=NoReference)
    why_sequential: str | None = None
    """Why the two sides must run one at a time, if they must."""
    disturbance: str | None = None
    """Why timings would be worthless in this run, such as under xdist."""
    on_this_host: bool = False
    is_ranked: bool = False
    wants_profile: bool = False
    """Whether to take a profile even if nothing regresses."""
    profile_folder: Path | None = None
    trace_folder: Path | None = None

    @property
    def run_limit(self) -> float:
        """The most seconds that one side's steps may take in one run or sample."""
        return self.budget / RUNS_PER_BUDGET


class Trial(ABC):
    """All the measuring of one benchmark, from its first launch to its `TrialResult`.

    It is made once the ranks have reached `recbench(step)`, and `begin` takes that launch to its
    end. Then `take_run` is called for as long as there is a `next_run`. Other benchmarks may use
    the ranks in between.
    """

    def __init__(self, first: Launch, options: TrialOptions) -> None:
        self.first = first
        self.options = options
        self.side, self.test = first.side, first.side.test
        self.next_run: RunKind | None = None
        self.runs: list[RunKind] = ["count"]
        """The runs taken so far."""

    @classmethod
    def prepare(
        cls, test: Test, devices: Devices, settings: Settings, fixtures: Collection[str]
    ) -> Test:
        """Adapt the test to this kind of trial. Raise `RanksError` if it cannot run this way."""
        return test

    @classmethod
    def explain_failure(cls, test: Test, text: str) -> str:
        """Return a rank's failure text, with any context that this kind of trial adds."""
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
        """The data of the first launch that was timed alone, or else of the first launch."""
        return self.first.data

    @property
    def reference_name(self) -> str:
        return ""

    def stored_baselines(self) -> dict[Kind, Baseline | None]:
        files, platform = self.options.baselines, self.first.data.platform
        return {kind: nearest(files, kind, platform, self.test.id) for kind in KINDS}
