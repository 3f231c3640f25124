"""Which files of the working tree are the benchmarks, for `--recbench-tests current`."""

import re
import sys
from collections.abc import Collection
from pathlib import Path

import pytest

from pytest_recbench.plugin.markers import configs_read
from pytest_recbench.protocol.launching import CurrentTests
from pytest_recbench.protocol.paths import in_project, module_files

_FOR_BENCHMARKS = re.compile(r"(^|[_-])(bench(marks?|es)?|tests?|perf(ormance)?)($|[_-])")


def current_tests(
    config: pytest.Config, test_files: Collection[str], project: Path
) -> CurrentTests:
    """The test files, their conftests and settings, and what they import from their own folder.

    Taking too much would compare today's code with itself. So a module counts as a helper only in
    a folder that is named for benchmarks or tests, and a script that a test runs is none.
    """
    tests = [Path(file).resolve() for file in test_files]
    modules = [*sys.modules.values(), *config.pluginmanager.get_plugins()]
    imported = {Path(name).resolve() for name in module_files(modules)}
    folders = {
        folder
        for test in tests
        for folder in test.parents
        if project in folder.parents and _FOR_BENCHMARKS.search(folder.name.lower())
    }
    files = {
        *tests,
        *(path.resolve() for path in [*configs_read(config), config.inipath] if path),
        *(path for path in imported if path.name == "conftest.py" or folders & set(path.parents)),
    }

    def within(paths: Collection[Path]) -> tuple[str, ...]:
        return tuple(sorted(str(p.relative_to(project)) for p in paths if in_project(p, project)))

    return CurrentTests(files=within(files), folders=within(folders))
