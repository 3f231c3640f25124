"""The code that a benchmark is compared with, and whether anything that it reads differs."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path, PurePath

from pytest_recbench.controller.groups.side import Side
from pytest_recbench.protocol.messages import Imports, ListImports


@dataclass(frozen=True)
class Changes:
    """The files in which the candidate differs from a commit, by their path in the repository."""

    root: Path
    tracked: Collection[PurePath]
    removed: Collection[PurePath]
    untracked: Collection[PurePath]

    def affect(self, inputs: Imports) -> bool:
        """Tell whether a benchmark that has read these files could behave differently."""
        if inputs.incomplete and (self.tracked or self.removed):
            return True
        named = {PurePath(name) for name in (*inputs.files, *inputs.opened)}
        real = [(self.root / name).resolve() for name in named]
        read = named | {one.relative_to(self.root) for one in real if one.is_relative_to(self.root)}
        folders = {folder for path in read for folder in path.parents}
        # A submodule, or a link to a folder, changes as a whole.
        if not (read | folders).isdisjoint([*self.tracked, *self.untracked]):
            return True
        # A file that is gone cannot be seen to be read, and `pip install .` reads a copy.
        installed = set(inputs.installed)
        return any(path.parent in folders for path in self.removed) or any(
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
    """None for another environment, in which anything may differ."""
    test_id: str | None = None
    """The benchmark's id there, which differs if it was renamed."""
    with_todays_tests: Callable[[], "Reference"] | None = None
    """Gives the same commit with today's benchmarks laid over it, for one that it lacks."""

    def differs(self, inputs: Imports) -> bool:
        return self.changes is None or self.changes().affect(inputs)


@dataclass(frozen=True)
class NoReference:
    """The code that gave a baseline is not at hand."""

    obstacle: str | None = None
    """Set if there is such a commit, and this clone lacks it."""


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
