"""Finds the code that each benchmark is compared with, following renamed and moved benchmarks."""

import ast
import contextlib
import difflib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import takewhile
from pathlib import Path, PurePath

from pytest_recbench import git
from pytest_recbench.controller.rank_manager import RankManager
from pytest_recbench.controller.run_options import RunOptions
from pytest_recbench.controller.trials.trial import Changes, NoReference, Reference
from pytest_recbench.errors import RecbenchError
from pytest_recbench.ids import file_of, function_of
from pytest_recbench.protocol.launching import CurrentTests
from pytest_recbench.protocol.paths import PACKAGE_FOLDER
from pytest_recbench.records.baselines import Baseline, BaselineFile, Entry
from pytest_recbench.records.counts import CONFIG_SUFFIXES
from pytest_recbench.records.files import parse_old_baselines
from pytest_recbench.records.platform import Platform
from pytest_recbench.records.store import BaselineStore, nearest

_MIN_SIMILARITY = 0.5
"""The similarity from which two functions count as a rename. It is git's default for files."""
_MAX_COMMITS = 20
_Sources = Mapping[str, str]
"""Source text by test id without parameters. A config file's key is its path alone."""


class References:
    """Finds each benchmark's reference: `--recbench-against`, or else its baseline's commit.

    A baseline's commit is the one that last changed its counters' entry. Unlike a hash stored in
    the entry, this survives dirty trees, rebases and squashes.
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
        """Return the test's reference. `former_id` is its id before a rename, or the same id."""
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
            with_current_tests=lambda: self._reference(
                name, commit, pairing.python, self._ranks.current_test_files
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
            return self._of_uncommitted(found.entry)
        commit, entries = last
        if commit.is_cut_off:
            return NoReference(f"the baseline's commit {git.NOT_IN_SHALLOW_CLONE}")
        # The entry may have been moved since, with its test.
        ids = [id_ for id_, entry in entries.items() if entry == found.entry]
        (then,) = difflib.get_close_matches(test_id, ids, n=1, cutoff=0)
        return self._with_id(self._reference(commit.id[:12], commit.id, None, CurrentTests()), then)

    def _of_uncommitted(self, entry: Entry) -> NoReference:
        """Handle an uncommitted baseline: no reference runs, but changes can still be listed.

        They are taken from the commit that was checked out when the baseline was recorded.
        """
        try:
            commit = self._resolve((entry.commit or "").removesuffix("-dirty"))
        except RecbenchError:
            return NoReference()
        return NoReference(changes=partial(self._changes, commit, CurrentTests()))

    def _last_change(
        self, path: Path, entry: Entry, start: str
    ) -> tuple[git.Commit, dict[str, Entry]] | None:
        """Return the commit that added the entry, under any id, and its file's entries then."""

        def has_it(commit: str, file: Path) -> bool:
            return entry in self._entries(commit, file).values()

        same = list(takewhile(lambda commit: has_it(commit.id, path), self._history(path, start)))
        if not same:
            return None
        # Look past a commit that only merges the entry in or moves its file: it may be slower.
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
        """List the files changed since `commit`, except baselines and those both sides share."""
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


def find_renames(
    root: Path, options: RunOptions, baselines: Sequence[BaselineFile], ids: Collection[str]
) -> dict[str, str]:
    """Map each renamed benchmark function to its former name, by the similarity of their source.

    `root` is pytest's root directory, and `ids` are those of the benchmarks that were collected.
    """
    root, functions = root.resolve(), set(map(function_of, ids))
    stored = {function_of(test_id) for file in baselines for test_id in file.benchmarks}

    @cache
    def sources(file: str, commit: str | None = None) -> _Sources:
        with contextlib.suppress(OSError, RecbenchError, SyntaxError, ValueError):
            path = root / file
            raw = git.read(repository, commit, path) if commit else path.read_bytes()
            return dict(_definitions(file, raw))
        return {}

    if revision := options.pairing and options.pairing.revision:
        repository, new = revision.repository, functions
        changed, removed, _ = git.differences(repository, revision.commit, None)
        paths = [repository / name for name in (*changed, *removed)]
        files = [str(path.relative_to(root)) for path in paths if _may_hold_benchmarks(path, root)]
        old, commits = (
            [key for file in files for key in sources(file, revision.commit)],
            [revision.commit],
        )
    elif options.in_repository and stored - functions and (new := functions - stored):
        repository, old = git.repository_root(root), list(map(_key, stored - functions))
        history = git.history(repository, options.baselines.resolve())[:_MAX_COMMITS]
        commits = ["HEAD", *(commit.id for commit in history)]
    else:
        return {}

    def source(key: str, commit: str | None = None) -> str:
        return sources(file_of(key), commit).get(key, "")

    names: dict[str, str] = {}
    gone = [key for key in old if not source(key)]
    for commit in commits:
        if last_here := {key: text for key in gone if (text := source(key, commit))}:
            added = [one for one in sorted(new - names.keys()) if not source(_key(one), commit)]
            names |= _match({one: source(_key(one)) for one in added}, last_here)
            gone = [key for key in gone if key not in last_here]
    return names


def renamed(test_id: str, names: Mapping[str, str]) -> str:
    """Return the test id with its function renamed by `names`, keeping its parameters."""
    function = function_of(test_id)
    return names.get(function, function) + test_id.removeprefix(function)


def _key(function: str) -> str:
    return file_of(function) if file_of(function).endswith(CONFIG_SUFFIXES) else function


def _may_hold_benchmarks(path: Path, root: Path) -> bool:
    return path.is_relative_to(root) and path.suffix in (".py", *CONFIG_SUFFIXES)


def _definitions(file: str, raw: bytes) -> Iterator[tuple[str, str]]:
    def within(prefix: str, body: Sequence[ast.stmt]) -> Iterator[tuple[str, str]]:
        for node in body:
            if isinstance(node, ast.ClassDef):
                yield from within(f"{prefix}::{node.name}", node.body)
            elif isinstance(node, ast.FunctionDef):
                yield f"{prefix}::{node.name}", ast.unparse(node)

    if file.endswith(CONFIG_SUFFIXES):
        yield file, raw.decode(errors="replace")
    elif b"recbench" in raw:
        yield from within(file, ast.parse(raw).body)


def _match(new: _Sources, gone: _Sources) -> dict[str, str]:
    """Pair new functions with removed ones: by equal name first, and then by similarity."""
    pairs = []
    for function, text in new.items():
        name, is_config = function.partition("::")[2], _key(function) != function
        alike = [key for key in gone if ("::" not in key) == is_config]
        moved = [key for key in alike if key.partition("::")[2] == name]
        for key in moved or alike:
            after, before = (re.findall(r"\w+", one) for one in (text, gone[key]))
            likeness = difflib.SequenceMatcher(None, after, before, autojunk=False).ratio()
            if text and likeness >= _MIN_SIMILARITY:
                old = f"{key}::{name}" if is_config else key
                pairs.append((not moved, -likeness, function, old))
    names: dict[str, str] = {}
    for *_, function, old in sorted(pairs):
        if function not in names and old not in names.values():
            names[function] = old
    return names
