"""After the last test: timing the variants of each test with `versus=` against each other."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import pytest

from pytest_recbench.controller.groups.failures import (
    RanksError,
    RunEndedError,
    without_asserted_values,
)
from pytest_recbench.controller.ledger import Ledger
from pytest_recbench.controller.proxy import Proxy, Services
from pytest_recbench.controller.runner import ONE_AT_A_TIME
from pytest_recbench.controller.trials.contest import Variant, hold_contest
from pytest_recbench.controller.trials.runs import why_too_large
from pytest_recbench.gate.rankings import VariantSet, is_untouched, why_left_out

_MOST_ALIVE = 8
_TESTS_PER_VARIANT = 3
"""For the time left: a variant's launches take about as long as this many tests do."""


def length_in_tests(variants: VariantSet) -> int:
    return _TESTS_PER_VARIANT * len(variants.ids)


def hold_contests(
    proxies: Mapping[str, Proxy], ledger: Ledger, services: Services, *, is_asked_for: bool
) -> None:
    """Rank each set of variants. One that no change affects is skipped, unless `is_asked_for`."""
    results = {result.id: result for result in ledger.results}
    for variant_set in ledger.outlook.variant_sets:
        if is_untouched(variant_set, results) and not is_asked_for:
            continue
        variants = {}
        for test_id in variant_set.ids:
            result, proxy = results.get(test_id), proxies[test_id]
            if result and result.timing and proxy.launches and not why_left_out(result):
                test = replace(proxy.test(), next_id=None, timed=True)
                counted, sample = proxy.launches
                side = services.ranks.further_side()
                variants[test_id] = Variant(side, test, counted, result, sample)
        services.progress.start(f"ranking {variant_set}", length_in_tests(variant_set))
        budget = max(proxies[test_id].settings.budget for test_id in variant_set.ids)
        while len(variants) > 1 and variant_set not in ledger.variant_times:
            try:
                alive = list(variants.values())
                ledger.variant_times[variant_set] = hold_contest(
                    alive, budget, services.progress.set, _why_apart(alive, services)
                )
            except RunEndedError as error:
                pytest.exit(error.text, error.returncode)
            except RanksError as error:
                (failed,) = (id_ for id_, one in variants.items() if one.side is error.side)
                del variants[failed]
                _leave_out(failed, error, ledger)
            finally:
                services.progress.clear()


def _leave_out(test_id: str, error: RanksError, ledger: Ledger) -> None:
    ledger.out_of_ranking[test_id] = f"launched again, {without_asserted_values(error.summary)}"
    if error.outcome == "failed":
        ledger.errors.append(
            f"{test_id} failed when it was launched again to be ranked; -s shows its output\n"
            + without_asserted_values(error.text)
        )


def _why_apart(variants: Sequence[Variant], services: Services) -> str | None:
    if services.options.one_at_a_time:
        return ONE_AT_A_TIME
    if len(variants) > _MOST_ALIVE:
        return f"there are more than {_MOST_ALIVE}"
    if services.ranks.pool.remote:
        return "the other hosts' free memory is not known"
    return why_too_large([variant.sample for variant in variants])
