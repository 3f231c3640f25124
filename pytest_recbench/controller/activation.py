"""Starts the controller once a test or an option calls for it, so that other runs pay nothing."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from pytest_recbench.controller.collection import Collection
from pytest_recbench.plugin import options
from pytest_recbench.plugin.fixtures import is_distributed

if TYPE_CHECKING:
    from pytest_recbench.controller.session import Controller


class Activator:
    """Creates the `Controller` when it is first needed. Every pytest but a rank's registers it."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._collection = Collection(config)
        config.pluginmanager.register(self._collection, "recbench-collection")
        self._active: Controller | None = None

    def _controller(self) -> Controller:
        if self._active is None:
            from pytest_recbench.controller.session import Controller

            self._active = Controller(self._config, self._collection)
        return self._active

    def pytest_sessionstart(self) -> None:
        if options.any_given(self._config):
            self._controller().prepare_early()

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        if any(map(is_distributed, items)):
            self._controller().before_selection(items)
        yield
        if self._active or any(map(is_distributed, items)):
            self._controller().adopt(items)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self,
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if report.failed and "fbgemm" in report.longreprtext.lower():
            from pytest_recbench import stack

            if problems := stack.explain_problems():
                report.longrepr = f"{report.longreprtext}\n\n{problems}"
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # Under xdist the main process collects nothing, so its controller may be created here.
        if hasattr(report, "recbench"):
            self._controller().summary.add(report.recbench)
        if report.failed and self._active:
            self._active.summary.run_results.failed[report.nodeid] = None
