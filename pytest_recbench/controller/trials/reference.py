"""The code that a benchmark is compared with, and whether anything that it reads differs."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path, PurePath

from pytest_recbench import git
from pytest_recbench.controller.groups.side import Side
from pytest_recbench.diagnosis.hunks import Hunk, read_hunks
from pytest_recbench.protocol.messages import Imports, ListImports
from pytest_recbench.protocol.paths import is_data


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
