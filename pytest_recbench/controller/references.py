"""Finding the code that each benchmark is compared with."""

import contextlib
from functools import cache, cached_property, partial
from pathlib import Path, PurePath

from pytest_recbench import git
from pytest_recbench.controller.rank_manager import RankManager
from pytest_recbench.controller.run_options import RunOptions
from pytest_recbench.controller.trials.reference import Changes, NoReference, Reference
from pytest_recbench.errors import RecbenchError
from pytest_recbench.protocol.paths import PACKAGE_FOLDER
from pytest_recbench.records.baselines import BaselineFile, Entry
from pytest_recbench.records.files import parse_file, parse_json
from pytest_recbench.records.platform import Platform
from pytest_recbench.records.store import BaselineStore, nearest

_SHALLOW = (
    "the baseline's commit is not in this shallow clone. Run `git fetch --unshallow`; with "
    "actions/checkout set `fetch-depth: 0`, on GitLab `GIT_DEPTH: 0`"
)


class References:
    """Gives the run's `--recbench-against`, or else the commit of a benchmark's baseline.

    That is the first-parent commit that last changed its counters' entry. Unlike a hash that is
    stored in the entry, this survives dirty trees, rebases and squashes.
    """

    def __init__(self, options: RunOptions, ranks: RankManager, store: BaselineStore) -> None:
        self._options, self._ranks, self._store = options, ranks, store
        self._root = options.project
        self._changes = cache(self._find_changes)
        self._history = cache(partial(git.history, self._root))
        self._entries = cache(self._read_entries)

    def of(self, test_id: str, platform: Platform) -> Reference | NoReference:
        if pairing := self._options.pairing:
            commit = pairing.revision.commit if pairing.revision else None
            return self._reference(pairing.compared_with.name, commit, pairing.python)
        found = nearest(self._files.values(), "counters", platform, test_id)
        if not (found and self._options.baselines_in_git):
            return NoReference()
        path = next(
            path
            for path, file in self._files.items()
            if (file.kind, file.platform) == ("counters", found.platform)
        )
        commit = None
        for earlier, is_cut_off in self._history(path):
            if self._entries(earlier, path).get(test_id) != found.entry:
                break
            if is_cut_off:
                return NoReference(_SHALLOW)
            commit = earlier
        return self._reference(commit[:12], commit, None) if commit else NoReference()

    def _reference(self, name: str, commit: str | None, python: str | None) -> Reference:
        changes = partial(self._changes, commit) if commit and not python else None
        return Reference(name, partial(self._ranks.reference_side, name, commit, python), changes)

    @cached_property
    def _files(self) -> dict[Path, BaselineFile]:
        return {path.resolve(): file for path, file in self._store.load().items()}

    def _read_entries(self, commit: str, path: Path) -> dict[str, Entry]:
        # The file may have been absent then, or damaged.
        with contextlib.suppress(RecbenchError):
            file = parse_file(path, parse_json(path, git.read(self._root, commit, path)))
            return file.benchmarks if isinstance(file, BaselineFile) else {}
        return {}

    def _find_changes(self, commit: str) -> Changes:
        same = [PACKAGE_FOLDER, *(self._root / name for name in self._ranks.current_tests.files)]
        same += [self._store.folder.resolve() / kind for kind in ("counters", "timings")]
        same.append(self._store.folder.resolve() / ".gitignore")

        def relevant(names: list[str]) -> set[PurePath]:
            return {
                PurePath(name)
                for name in names
                if not any((self._root / name).is_relative_to(path) for path in same)
            }

        found = git.differences(self._root, commit, self._options.revision)
        return Changes(self._root, *map(relevant, found))
