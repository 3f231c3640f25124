"""Noticing that pytest's root directory, on which every test id depends, is not the usual one."""

from collections.abc import Collection
from itertools import pairwise
from pathlib import Path

import pytest

from pytest_recbench.controller.run_options import RunOptions
from pytest_recbench.gate.allowances import OPTION, allowing_all
from pytest_recbench.ids import file_of


def moved_by_an_option(config: pytest.Config) -> str | None:
    """pytest finds its root before it knows our options, so takes their values for test paths."""
    start, root = config.invocation_params.dir, config.rootpath
    has_own_ini = config.inipath and start.is_relative_to(config.inipath.parent)
    if config.option.rootdir or has_own_ini or root == start:
        return None
    for option, value in pairwise(map(str, config.invocation_params.args)):
        if option.startswith("--recbench-") and "=" not in option:
            path = (start / value).resolve()
            is_value = value == config.getoption(option, None)
            if is_value and path.exists() and not path.is_relative_to(start):
                return (
                    f"pytest's root directory is {root}, because it took {value} for a test path. "
                    f"That changes test ids and the baseline folder; write {option}={value}"
                )
    return None


def other_root(
    config: pytest.Config, options: RunOptions, stored: Collection[str], collected: Collection[str]
) -> str | None:
    """Why the baselines of the `stored` test ids seem recorded under another root."""
    root, folder, files = config.rootpath, options.baselines, set(map(file_of, stored))
    lost = {file for file in files if not (root / file).exists()}
    above = [folder.parent, config.invocation_params.dir, *root.parents]
    if not lost:
        return None
    if lost != files:
        # One update under the wrong root is enough to leave ids of both roots.
        kept = {file_of(id_) for id_ in stored if not allowing_all(options.allowances, id_)}
        return _partly_other_root(above, lost & kept)
    below = [root / parent for file in collected for parent in Path(file).parents]
    for candidate in dict.fromkeys(above + below):
        if any((candidate / file).exists() for file in files):
            return (
                f"the baselines in {folder} seem to have been recorded with {candidate} as "
                f"pytest's root directory. It is now {root}, which gives other test ids. "
                f"Pass --rootdir={candidate}, or delete the folder if the tests have moved"
            )
    if folder.resolve().is_relative_to(root):
        return None
    return (
        f"none of the test files of the baselines in {folder} is under pytest's root directory, "
        f"{root}. Pass the --rootdir that they were recorded with, or delete the folder if all "
        "of them are gone"
    )


def _partly_other_root(candidates: Collection[Path], files: Collection[str]) -> str | None:
    for candidate in candidates:
        for file in sorted(files):
            if (candidate / file).exists():
                return (
                    f"the baselines of {file} seem to have been recorded with {candidate} as "
                    f"pytest's root directory. Pass --rootdir={candidate}, or prune with "
                    f"{OPTION}={file} if they are no longer wanted"
                )
    return None
