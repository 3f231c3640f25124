"""Tracks what pytest collected and deselected, to explain why a given test does not run."""

import contextlib
import fnmatch
import importlib.util
from functools import cached_property
from pathlib import Path

import pytest

from pytest_recbench._compat import pytest_internals
from pytest_recbench.ids import file_of, function_of


class Collection:
    """A plugin that records the tests and files that pytest collects. Query it after collection."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.ids: set[str] = set()
        self.deselected: set[str] = set()
        self._complete: set[str] = set()
        self._modules: dict[str, pytest.Module] = {}
        self._uncollectable: dict[str, str] = {}
        """The files and folders that were skipped or failed to import, with the reason."""

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.Module):
            self._modules[collector.nodeid] = collector

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self.ids.add(item.nodeid)

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self.deselected.update(item.nodeid for item in items)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        file = file_of(report.nodeid)
        if report.passed:
            self._complete.add(file)
        elif report.skipped:
            self._uncollectable[file] = f"its file was skipped: {reason_of(report)}"
        else:
            self._uncollectable[file] = "its file could not be collected"

    def is_gone(self, test_id: str) -> bool:
        """Tell whether a test that was not collected has been removed or renamed."""
        return self.knows_all_tests_of(file_of(test_id)) and not self._exists_but_not_collected(
            test_id
        )

    def _exists_but_not_collected(self, test_id: str) -> bool:
        """Tell whether the function still exists, but pytest did not collect it as a test."""
        file, *names = function_of(test_id).split("::")
        if file not in self._complete or file not in self._modules or self.has_function_of(test_id):
            return False
        found = self._modules[file].obj
        for name in names:
            found = getattr(found, name, None)
        return callable(found)

    def knows_all_tests_of(self, file: str) -> bool:
        """Tell whether the whole file was collected, or does not exist."""
        path = self._config.rootpath / file
        if not path.exists():
            return True
        named = {target for target, name in self._targets if name}
        narrowed = path.resolve() in named or self._config.getoption("lf", False)
        return file in self._complete and file not in self._uncollectable and not narrowed

    def has_function_of(self, test_id: str) -> bool:
        """Tell whether the test's function was collected, perhaps with other parameters."""
        return function_of(test_id) in self._functions

    def why_uncollected(self, test_id: str) -> str:
        file = file_of(test_id)
        if self.is_gone(test_id):
            return "it was removed or renamed"
        if self._exists_but_not_collected(test_id):
            return "it exists, and pytest did not take it for a test; see `python_functions`"
        ignored = "it was not collected, as under a conftest's collect_ignore"
        return self._uncollectable.get(file, ignored)

    def is_selected(self, test_id: str) -> bool:
        """Tell whether the command line selects the test.

        Only the id of an uncollected test is known, not its markers, so `-m` cannot deselect it.
        """
        if any(self._config.getoption(name, False) for name in ("benchmark_skip", "setuponly")):
            return False
        if test_id in self.ids:
            return test_id not in self.deselected
        option = self._config.option
        if test_id.startswith(tuple(option.deselect or ())):
            return False
        if self._only_last_failed and file_of(test_id) not in self._uncollectable:
            return False
        if option.keyword.strip() and not pytest_internals.keyword_matcher(option.keyword)(test_id):
            return False
        file, _, name = test_id.partition("::")
        path = (self._config.rootpath / file).resolve()
        return not self._is_ignored(path) and any(
            path.is_relative_to(target) and _is_within(name, wanted)
            for target, wanted in self._targets
        )

    def target_paths(self) -> list[Path]:
        return list(dict.fromkeys(target for target, _ in self._targets))

    def _is_ignored(self, path: Path) -> bool:
        option, start = self._config.option, self._config.invocation_params.dir
        globs = [str(start / pattern) for pattern in option.ignore_glob or ()]
        return any(
            path.is_relative_to((start / one).resolve()) for one in option.ignore or ()
        ) or any(
            fnmatch.fnmatch(str(place), glob) for place in (path, *path.parents) for glob in globs
        )

    @cached_property
    def _targets(self) -> list[tuple[Path, str]]:
        """Each of pytest's arguments, as a path and the name of a test within it."""
        start = self._config.invocation_params.dir
        parts = (argument.partition("::") for argument in self._config.args)
        locate = _path_of_module if self._config.option.pyargs else Path
        return [((start / locate(path)).resolve(), name) for path, _, name in parts]

    @cached_property
    def _only_last_failed(self) -> bool:
        """Whether `--lf` narrows the run. With no recorded failures it runs everything."""
        config = self._config
        return bool(config.getoption("lf", False) and config.cache.get("cache/lastfailed", {}))

    @cached_property
    def _functions(self) -> set[str]:
        return set(map(function_of, self.ids))


def reason_of(report: pytest.CollectReport | pytest.TestReport) -> str:
    """Return the reason for a report's skip or xfail, or the text of its failure."""
    if isinstance(report.longrepr, tuple):  # a skip's (file, line, reason)
        return report.longrepr[2].removeprefix("Skipped: ")
    if hasattr(report, "wasxfail"):
        return f"xfail: {report.wasxfail}".removesuffix(": ")
    return report.longreprtext


def _path_of_module(argument: str) -> Path:
    """Resolve a `--pyargs` argument to its module's path, or else take it as a path."""
    with contextlib.suppress(ImportError, ValueError, AttributeError):
        if spec := importlib.util.find_spec(argument):
            return Path(next(iter(spec.submodule_search_locations or [spec.origin or argument])))
    return Path(argument)


def _is_within(name: str, wanted: str) -> bool:
    return not wanted or name == wanted or name.startswith((f"{wanted}[", f"{wanted}::"))
