"""After the last test: timing the variants of each test with `versus=` against each other."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import pytest

from pytest_recbench.controller.groups.failures import (
    RanksError,
    RunEndedError,
    without_asserted_values,
)
from pytest_recbench.controller.groups.spinners import cores_awake
from pytest_recbench.controller.ledger import Ledger
from pytest_recbench.controller.proxy import Proxy, Services
from pytest_recbench.controller.trials.contest import Contest, Variant, VariantError
from pytest_recbench.controller.trials.sequential import SequentialTrial
from pytest_recbench.gate.rankings import VariantSet, VariantTimes, why_left_out
from pytest_recbench.memory import free_memory
from pytest_recbench.records.results import BenchmarkResult
from pytest_recbench.units import quantity

_MOST_ALIVE = 8
_TESTS_PER_VARIANT = 3
"""For the time left: a variant's launches take about as long as this many tests do."""


def length_in_tests(variants: VariantSet) -> int:
    return _TESTS_PER_VARIANT * len(variants.ids)


def hold_contests(proxies: Mapping[str, Proxy], ledger: Ledger, services: Services) -> None:
    results = {result.id: result for result in ledger.results}
    for variant_set in ledger.outlook.variant_sets:
        variants = {}
        for test_id in variant_set.ids:
            result, proxy = results.get(test_id), proxies[test_id]
            if result and result.timing and not why_left_out(result):
                side, test = services.ranks.further_side(), replace(proxy.test(), next_id=None)
                variants[test_id] = Variant(side, test, result, proxy.launches)
        services.progress.start(f"ranking {variant_set}", length_in_tests(variant_set))
        budget = max(proxies[test_id].settings.budget for test_id in variant_set.ids)
        while len(variants) > 1 and variant_set not in ledger.variant_times:
            try:
                ledger.variant_times[variant_set] = _hold([*variants.values()], budget, services)
            except VariantError as failure:
                del variants[failure.test_id]
                _leave_out(failure.test_id, failure.error, ledger)
            except RunEndedError as error:
                pytest.exit(error.text, error.returncode)
            finally:
                services.progress.clear()


def _leave_out(test_id: str, error: RanksError, ledger: Ledger) -> None:
    ledger.out_of_ranking[test_id] = f"launched again, {without_asserted_values(error.summary)}"
    if error.outcome == "failed":
        ledger.errors.append(
            f"{test_id} failed when it was launched again to be ranked; -s shows its output\n"
            + without_asserted_values(error.text)
        )


def _hold(variants: Sequence[Variant], budget: float, services: Services) -> VariantTimes:
    results = [variant.result for variant in variants]
    platform, *others = {result.platform for result in results}
    own_loop = any(result.step_ends_with for result in results)
    with contextlib.ExitStack() as stack:
        # Spinners would burden a variant that leaves cores idle more than one that fills them.
        if not (others or own_loop or services.ranks.pool.remote):
            stack.enter_context(cores_awake(platform))
        contest = Contest(variants, budget, services.progress.set)
        return contest.run(_why_not_together(results, services))


def _why_not_together(results: Sequence[BenchmarkResult], services: Services) -> str | None:
    if services.options.trial is SequentialTrial:
        return "the run has --recbench-pairing sequential"
    if len(results) > _MOST_ALIVE:
        return f"there are more than {_MOST_ALIVE}"
    # A full GPU raises an error. A full host has the kernel kill a process, and it may be any.
    if services.ranks.pool.remote:
        return "the other hosts' free memory is not known"
    needed, free = sum(map(_host_memory, results)), free_memory()
    if needed > free:
        return f"together they need {quantity(needed, 'B')}, and {quantity(free, 'B')} is free"
    return None


def _host_memory(result: BenchmarkResult) -> float:
    """Of all its ranks, without the libraries' pages that they share with the launcher."""
    assert result.timing is not None
    peak = result.metrics["peak_memory"]
    beyond_own = peak.children - (peak.shared or 0)
    return sum(rank.peak_host_memory + beyond_own for rank in result.timing.ranks)
