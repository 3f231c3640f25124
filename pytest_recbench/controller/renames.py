"""Following benchmarks that were renamed, or moved to another file."""

import ast
import contextlib
import difflib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

from pytest_recbench import git
from pytest_recbench.controller.run_options import RunOptions
from pytest_recbench.errors import RecbenchError
from pytest_recbench.ids import file_of, function_of
from pytest_recbench.records.baselines import BaselineFile
from pytest_recbench.records.counts import CONFIG_SUFFIXES

_LEAST_LIKENESS = 0.5
"""As for the renames that git itself finds."""
_MOST_COMMITS = 20
_Sources = Mapping[str, str]
"""By a test's id without its parameters. A config file goes by its path alone."""


def find_renames(
    root: Path, options: RunOptions, baselines: Sequence[BaselineFile], ids: Collection[str]
) -> dict[str, str]:
    """Map each new benchmark function to the one that it was, by the likeness of their source.

    `root` is pytest's, and `ids` are those of the benchmarks that were collected.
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
        history = git.history(repository, options.baselines.resolve())[:_MOST_COMMITS]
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
    """Return the id with its function's other name, if it has one."""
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
    """Pair them off: those that have kept their name first, and then the most alike."""
    pairs = []
    for function, text in new.items():
        name, is_config = function.partition("::")[2], _key(function) != function
        alike = [key for key in gone if ("::" not in key) == is_config]
        moved = [key for key in alike if key.partition("::")[2] == name]
        for key in moved or alike:
            ours, theirs = (re.findall(r"\w+", one) for one in (text, gone[key]))
            likeness = difflib.SequenceMatcher(None, ours, theirs, autojunk=False).ratio()
            if text and likeness >= _LEAST_LIKENESS:
                old = f"{key}::{name}" if is_config else key
                pairs.append((not moved, -likeness, function, old))
    names: dict[str, str] = {}
    for *_, function, old in sorted(pairs):
        if function not in names and old not in names.values():
            names[function] = old
    return names
