"""Sharing fresh groups of ranks between benchmarks.

Each run of a benchmark needs processes that have not run it before, but they may have run others.
So a benchmark that needs another run first lets the benchmarks after it catch up, and one new
group then serves them all. Those keep their outcomes until pytest gets to them.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Protocol, TypeVar

import pytest

from pytest_recbench.plugin.selection import our_fixtures


class Benchmark(Protocol):
    @property
    def place_in_line(self) -> tuple[object, ...] | None:
        """Sorts its next run among those of others. None if it needs no more runs."""


_Benchmark = TypeVar("_Benchmark", bound=Benchmark)


def stretches(
    config: pytest.Config, items: Sequence[pytest.Item], proxies: Mapping[pytest.Item, _Benchmark]
) -> Iterator[list[_Benchmark]]:
    """Yield the benchmarks that follow each other. Another test may prepare for those after it."""
    if any(config.getoption(name, None) for name in ("recbench_no_rounds", "usepdb", "trace")):
        return
    for is_benchmark, group in groupby(
        items, lambda item: item in proxies and "recbench" in our_fixtures(item)
    ):
        if is_benchmark:
            yield [proxies[item] for item in group]


def waiting(benchmarks: Sequence[_Benchmark]) -> list[_Benchmark]:
    """Return those that need another run, in the order in which they get it."""
    places = [(one.place_in_line, index) for index, one in enumerate(benchmarks)]
    return [benchmarks[index] for _, index in sorted(pair for pair in places if pair[0])]
