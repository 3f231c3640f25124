"""Sharing fresh groups of ranks between benchmarks, by running the suite in rounds.

A trial needs each launch in processes that have not run its benchmark before, but they may have
run others. So a trial that wants another launch waits until every other test has had its turn,
and one new group then serves all that are waiting.
"""

from collections.abc import Mapping, Sequence
from itertools import zip_longest

import pytest

from pytest_recbench._compat.pytest_internals import run_unreported
from pytest_recbench.controller.progress import Progress
from pytest_recbench.controller.proxy import Proxy
from pytest_recbench.plugin.selection import our_fixtures


def sharing_groups(config: pytest.Config, items: Sequence[pytest.Item]) -> list[pytest.Item]:
    """The tests that may wait for a later round."""
    # A debugger and pytest-rerunfailures need a test to run from start to end in one go, and
    # --stepwise takes every test before a failure to have passed.
    in_one_go = [
        "recbench_no_rounds",
        *("usepdb", "trace", "reruns", "setuponly", "setupshow", "stepwise"),
    ]
    if any(config.getoption(name, None) for name in in_one_go):
        return []
    benchmarks = [
        item
        for item in items
        if "recbench" in our_fixtures(item)
        and not any(item.get_closest_marker(name) for name in ("flaky", "xfail"))
    ]
    return benchmarks if len(benchmarks) > 1 else []


class Rounds:
    """The plugin that takes a test through pytest's protocol once for each round that it is in.

    Only the last of those is reported, as with a test that is rerun. pytest's own loop is the first
    round, and `finish` holds the others.
    """

    def __init__(self, proxies: Mapping[pytest.Item, Proxy], progress: Progress) -> None:
        self._proxies = proxies
        self._progress = progress
        self._earlier: dict[pytest.Item, list[pytest.TestReport]] = {}
        for proxy in proxies.values():
            proxy.shares_groups = True
        progress.start_round(1, 0, self._launches_after(1, list(proxies)))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        if item not in self._proxies:
            return None
        reports = run_unreported(item, nextitem)
        if self._proxies[item].is_waiting:
            self._earlier.setdefault(item, []).extend(reports)
        else:
            _report(item, reports, self._earlier.pop(item, []))
        return True

    def finish(self, session: pytest.Session) -> None:
        number = 1
        while items := self._waiting():
            number += 1
            self._progress.start_round(number, len(items), self._launches_after(number, items))
            for item, following in zip_longest(items, items[1:]):
                self._proxies[item].following = self._proxies.get(following)
                item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
                if session.shouldfail:
                    raise session.Failed(session.shouldfail)
                if session.shouldstop:
                    raise session.Interrupted(session.shouldstop)

    def _launches_after(self, number: int, items: Sequence[pytest.Item]) -> int:
        return sum(max(0, self._proxies[item].usual_launches - number) for item in items)

    def _waiting(self) -> list[pytest.Item]:
        """Those of one shape together, since a group serves one shape."""
        by_shape: dict[object, list[pytest.Item]] = {}
        for item, proxy in self._proxies.items():
            if proxy.is_waiting:
                by_shape.setdefault(proxy.shape, []).append(item)
        return [item for items in by_shape.values() for item in items]

    def abandon(self) -> None:
        """For a run that ends early. The tests that were waiting get no result."""
        for proxy in self._proxies.values():
            proxy.abandon()


def _report(
    item: pytest.Item, last: Sequence[pytest.TestReport], earlier: Sequence[pytest.TestReport]
) -> None:
    for report in last:
        report.duration += sum(one.duration for one in earlier if one.when == report.when)
    # A teardown also ends the fixtures of ordinary tests nearby, and their errors must not be lost.
    errors = [one for one in earlier if one.when == "teardown" and one.failed]
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in [*last[:-1], *errors, last[-1]]:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
