"""Finding the code that each benchmark is compared with."""

import difflib
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import takewhile
from pathlib import Path, PurePath

from pytest_recbench import git
from pytest_recbench.controller.rank_manager import RankManager
from pytest_recbench.controller.run_options import RunOptions
from pytest_recbench.controller.trials.reference import Changes, NoReference, Reference
from pytest_recbench.errors import RecbenchError
from pytest_recbench.ids import file_of
from pytest_recbench.protocol.launching import CurrentTests
from pytest_recbench.protocol.paths import PACKAGE_FOLDER
from pytest_recbench.records.baselines import Baseline, BaselineFile, Entry
from pytest_recbench.records.files import parse_old_baselines
from pytest_recbench.records.platform import Platform
from pytest_recbench.records.store import BaselineStore, nearest


class References:
    """Gives the run's `--recbench-against`, or else the commit of a benchmark's baseline.

    That is the commit that last changed its counters' entry. Unlike a hash that is stored in the
    entry, this survives dirty trees, rebases and squashes.
    """

    def __init__(self, options: RunOptions, ranks: RankManager, store: BaselineStore) -> None:
        self._options, self._ranks, self._store = options, ranks, store
        self._root = options.project
        self._changes = cache(self._find_changes)
        self._history = cache(partial(git.history, self._root))
        self._resolve = cache(partial(git.resolve, self._root))
        self._moves = cache(partial(git.moved_json_files, self._root))
        self._entries = cache(self._read_entries)

    def of(self, test_id: str, former_id: str, platform: Platform) -> Reference | NoReference:
        if self._options.pairing:
            return self._with_id(self._paired(), former_id)
        for id_ in (test_id, former_id):
            if found := nearest(self._files.values(), "counters", platform, id_):
                return self._of_baseline(id_, found)
        return NoReference()

    def _with_id(self, reference: Reference, test_id: str) -> Reference:
        self._ranks.let_references_collect(file_of(test_id))
        return replace(reference, test_id=test_id)

    def _paired(self) -> Reference:
        pairing = self._options.pairing
        assert pairing is not None
        name, commit = (
            pairing.compared_with.name,
            pairing.revision.commit if pairing.revision else None,
        )
        reference = self._reference(name, commit, pairing.python, self._ranks.current_tests)
        if not commit or self._ranks.current_tests.files:
            return reference
        return replace(
            reference,
            with_todays_tests=lambda: self._reference(
                name, commit, pairing.python, self._ranks.todays_tests
            ),
        )

    def _of_baseline(self, test_id: str, found: Baseline) -> Reference | NoReference:
        if not self._options.in_git:
            return NoReference()
        path = next(
            path
            for path, file in self._files.items()
            if (file.kind, file.platform) == ("counters", found.platform)
        )
        is_inside = path.is_relative_to(self._root)
        if not (last := is_inside and self._last_change(path, found.entry, "HEAD")):
            return self._as_recorded(found.entry)
        commit, entries = last
        if commit.is_cut_off:
            return NoReference(f"the baseline's commit {git.NOT_IN_SHALLOW_CLONE}")
        # The entry may have been moved since, with its test.
        ids = [id_ for id_, entry in entries.items() if entry == found.entry]
        (then,) = difflib.get_close_matches(test_id, ids, n=1, cutoff=0)
        return self._with_id(self._reference(commit.id[:12], commit.id, None, CurrentTests()), then)

    def _as_recorded(self, entry: Entry) -> NoReference:
        """An uncommitted baseline names the commit that was checked out when it was taken."""
        try:
            commit = self._resolve((entry.commit or "").removesuffix("-dirty"))
        except RecbenchError:
            return NoReference()
        return NoReference(changes=partial(self._changes, commit, CurrentTests()))

    def _last_change(
        self, path: Path, entry: Entry, start: str
    ) -> tuple[git.Commit, dict[str, Entry]] | None:
        """Return the commit that brought the entry, under any id, and all entries of its file."""

        def has_it(commit: str, file: Path) -> bool:
            return entry in self._entries(commit, file).values()

        same = list(takewhile(lambda commit: has_it(commit.id, path), self._history(path, start)))
        if not same:
            return None
        # A commit that only merges the entry in, or moves its file, may bring a slowdown with it.
        for parent in same[-1].parents:
            earlier = self._moves(parent, same[-1].id).get(path, path)
            if has_it(parent, earlier):
                return self._last_change(earlier, entry, parent)
        return same[-1], self._entries(same[-1].id, path)

    def _reference(
        self, name: str, commit: str | None, python: str | None, tests: CurrentTests
    ) -> Reference:
        changes = partial(self._changes, commit, tests) if commit else None
        side = partial(self._ranks.reference_side, name, commit, python, tests)
        return Reference(name, side, changes, is_other_python=bool(python))

    @cached_property
    def _files(self) -> dict[Path, BaselineFile]:
        return {path.resolve(): file for path, file in self._store.load().items()}

    def _read_entries(self, commit: str, path: Path) -> dict[str, Entry]:
        try:
            file = parse_old_baselines(path, git.read(self._root, commit, path))
        except RecbenchError:  # That commit has no such file.
            return {}
        return file.benchmarks if file else {}

    def _find_changes(self, commit: str, tests: CurrentTests) -> Changes:
        same = [PACKAGE_FOLDER, *(self._root / name for name in tests.files)]
        same += [self._store.folder.resolve() / kind for kind in ("counters", "timings")]
        same.append(self._store.folder.resolve() / ".gitignore")

        def relevant(names: list[str]) -> set[PurePath]:
            return {
                PurePath(name)
                for name in names
                if not any((self._root / name).is_relative_to(path) for path in same)
            }

        found = git.differences(self._root, commit, self._options.revision)
        return Changes(self._root, commit, self._options.revision, *map(relevant, found))
