"""Integration with pytest-benchmark, pytest-timeout, pytest-cov and pytest-randomly."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from pytest_recbench._compat import pytest_internals
from pytest_recbench.plugin.markers import SWEEP
from pytest_recbench.records.results import BenchmarkResult

_OUTPUTS = ("json", "save", "autosave", "compare", "histogram", "only")


def announce(item: pytest.Item) -> None:
    """Make pytest-benchmark's --benchmark-only and --benchmark-skip see the test as a benchmark."""
    names = getattr(item, "fixturenames", None)
    if item.config.pluginmanager.has_plugin("benchmark") and names and "benchmark" not in names:
        item.fixturenames = [*names, "benchmark"]  # type: ignore[attr-defined]


def why_untimed(config: pytest.Config) -> str | None:
    disabled = config.getoption("benchmark_disable", False)
    enabled = config.getoption("benchmark_enable", False)
    return "--benchmark-disable turns timing off" if disabled and not enabled else None


def hand_over(item: pytest.Item, result: BenchmarkResult, step_times: Sequence[float]) -> None:
    """Pass the step times to pytest-benchmark, if one of its outputs was asked for.

    Passing them always would end every run with two tables.
    """
    wanted = any(item.config.getoption(f"benchmark_{name}", None) for name in _OUTPUTS)
    if not (wanted and step_times and isinstance(item, pytest.Function)):
        return
    readings = itertools.cycle([moment for time in step_times for moment in (0.0, time)])

    def recorded_on_ranks() -> float:
        return next(readings)

    marker = item.get_closest_marker("benchmark")
    options = {**(marker.kwargs if marker else {}), "timer": recorded_on_ranks}
    item.add_marker(pytest.mark.benchmark(**options), append=False)
    benchmark = pytest_internals.fixture_value(item, "benchmark")
    if benchmark.params:
        params = dict(benchmark.params)
        benchmark.params = {**params.pop(SWEEP, {}), **params}
    benchmark.extra_info.update(
        device=result.device, world_size=result.world_size, verdict=result.verdict
    )
    benchmark.pedantic(lambda: None, rounds=len(step_times))


_TIMEOUT_SETTINGS = pytest.StashKey[object]()


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_timeout_set_timer(item: pytest.Item, settings: object) -> None:
    item.stash[_TIMEOUT_SETTINGS] = settings


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_timeout_cancel_timer(item: pytest.Item) -> None:
    item.stash[_TIMEOUT_SETTINGS] = None


@contextlib.contextmanager
def paused(item: pytest.Item) -> Iterator[None]:
    """Stop pytest-timeout's timer for the block.

    The timer then restarts from zero, so use this only near the beginning of a test.
    """
    settings = item.stash.get(_TIMEOUT_SETTINGS, None)
    if settings is not None:
        item.config.hook.pytest_timeout_cancel_timer(item=item)
    try:
        yield
    finally:
        if settings is not None:
            item.config.hook.pytest_timeout_set_timer(item=item, settings=settings)


def coverage_file(config: pytest.Config) -> str | None:
    """Return the absolute path of pytest-cov's data file, if coverage is being measured."""
    file = pytest_internals.coverage_data_file(config)
    return str(Path(file).absolute()) if file else None


def shared_options(config: pytest.Config) -> dict[str, Any]:
    """Return the option values that all ranks must share with the controller."""
    seed = config.getoption("randomly_seed", None)
    return {"randomly_seed": seed} if isinstance(seed, int) else {}
