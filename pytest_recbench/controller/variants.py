"""Groups the tests with `versus=` into sets of variants, and times each set after the last test."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import pytest

from pytest_recbench.controller.groups.failures import (
    RanksError,
    RunEndedError,
    without_asserted_values,
)
from pytest_recbench.controller.proxy import Proxy, Services
from pytest_recbench.controller.results import RunResults
from pytest_recbench.controller.runner import ONE_AT_A_TIME
from pytest_recbench.controller.trials.interleaving import why_too_large
from pytest_recbench.controller.trials.ranking import Variant, time_variants
from pytest_recbench.errors import RecbenchError
from pytest_recbench.gate.rankings import VariantSet, is_untouched, why_left_out
from pytest_recbench.ids import function_of
from pytest_recbench.plugin.markers import SWEEP, configs_read
from pytest_recbench.settings.vocabulary import Settings

_Variants = Mapping[str, Mapping[str, str]]
"""By test id, the values of its parameters and swept settings."""
_MAX_INTERLEAVED = 8
"""The most variants whose ranks are kept alive together, to be interleaved."""
_TESTS_PER_VARIANT = 3
"""For the progress estimate: a variant's launches take about as long as this many tests do."""


def variant_sets(
    tests: Mapping[pytest.Item, Settings], collected: Sequence[pytest.Item]
) -> tuple[list[VariantSet], list[str]]:
    """Group the selected `tests` into sets of two or more variants, with notes on any left over."""
    functions: dict[tuple[str, str], dict[str, Mapping[str, str]]] = defaultdict(dict)
    for item, settings in tests.items():
        if settings.versus is None:
            continue
        parameters = _parameters(item)
        if settings.versus in parameters:
            functions[function_of(item.nodeid), settings.versus][item.nodeid] = parameters
        elif _sets_versus_itself(item, settings):
            swept = f"It has {', '.join(parameters)}; name one" if parameters else "Sweep it"
            raise RecbenchError(
                f"{item.name}: versus={settings.versus!r} names no swept setting or parameter of "
                f"this test. {swept}, or drop `versus`"
            )
    idle = {settings.versus for settings in tests.values()} - {name for _, name in functions}
    notes = [f"not ranked: no selected test sweeps {name}" for name in sorted(filter(None, idle))]
    sets = []
    for (function, name), variants in functions.items():
        # Include deselected tests, or two that differ in every parameter would look like variants.
        siblings = {
            one.nodeid: variants.get(one.nodeid) or _parameters(one)
            for one in collected
            if function_of(one.nodeid) == function
        }
        divided = _group_by_other_parameters(siblings | variants, name)
        selected = ([test_id for test_id in ids if test_id in variants] for ids in divided)
        found = [ids for ids in selected if len(ids) > 1]
        sets += [VariantSet(setting=name, ids=tuple(ids)) for ids in found]
        if not found and len(variants) > 1:
            notes.append(f"not ranked: no two selected tests of {function} differ in {name} alone")
    return sets, notes


def _parameters(item: pytest.Item) -> dict[str, str]:
    """Return the test's parameters and swept settings as text, since some are not hashable."""
    given = dict(item.callspec.params) if hasattr(item, "callspec") else {}
    swept = given.pop(SWEEP, {})
    return {name: repr(value) for name, value in {**given, **swept}.items()}


def _sets_versus_itself(item: pytest.Item, settings: Settings) -> bool:
    """Tell whether `versus` is set on the test itself or in its config file.

    Set for a class, a module or a run, it applies only to the tests that sweep that setting.
    """
    given = [mark.kwargs for mark in item.own_markers if mark.name == "recbench"]
    if settings.config:
        given.append(configs_read(item.config)[settings.config].layer)
    return any(values.get("versus") == settings.versus for values in given)


def _group_by_other_parameters(variants: _Variants, name: str) -> Sequence[list[str]]:
    """Group the ids by the values of all parameters other than `name`.

    A parameter that varies together with `name`, as in `parametrize("name, kernel", ...)`, is part
    of the variant, and does not split a group.
    """
    distinct = len({values.get(name) for values in variants.values()})
    others = [
        other
        for other in {other for values in variants.values() for other in values}
        if len({(values.get(name), values.get(other)) for values in variants.values()}) > distinct
    ]
    divided = defaultdict(list)
    for test_id, values in variants.items():
        divided[tuple(map(values.get, others))].append(test_id)
    return list(divided.values())


def length_in_tests(variants: VariantSet) -> int:
    """Estimate how long ranking the set takes, as a number of tests."""
    return _TESTS_PER_VARIANT * len(variants.ids)


def time_variant_sets(
    proxies: Mapping[str, Proxy], run_results: RunResults, services: Services, *, is_asked_for: bool
) -> None:
    """Time each set of variants. Skip those that no change affects, unless `is_asked_for`."""
    results = {result.id: result for result in run_results.results}
    for variant_set in run_results.collection_summary.variant_sets:
        if is_untouched(variant_set, results) and not is_asked_for:
            continue
        variants = {}
        for test_id in variant_set.ids:
            result, proxy = results.get(test_id), proxies[test_id]
            if result and result.timing and proxy.launches and not why_left_out(result):
                test = replace(proxy.test(), next_id=None, timed=True)
                counted, sample = proxy.launches
                side = services.ranks.extra_side()
                variants[test_id] = Variant(side, test, counted, result, sample)
        services.progress.start(f"ranking {variant_set}", length_in_tests(variant_set))
        budget = max(proxies[test_id].settings.budget for test_id in variant_set.ids)
        while len(variants) > 1 and variant_set not in run_results.variant_times:
            try:
                alive = list(variants.values())
                run_results.variant_times[variant_set] = time_variants(
                    alive, budget, services.progress.set, _why_sequential(alive, services)
                )
            except RunEndedError as error:
                pytest.exit(error.text, error.returncode)
            except RanksError as error:
                (failed,) = (id_ for id_, one in variants.items() if one.side is error.side)
                del variants[failed]
                _leave_out(failed, error, run_results)
            finally:
                services.progress.clear()


def _leave_out(test_id: str, error: RanksError, run_results: RunResults) -> None:
    run_results.out_of_ranking[test_id] = (
        f"launched again, {without_asserted_values(error.summary)}"
    )
    if error.outcome == "failed":
        run_results.errors.append(
            f"{test_id} failed when it was launched again to be ranked; -s shows its output\n"
            + without_asserted_values(error.text)
        )


def _why_sequential(variants: Sequence[Variant], services: Services) -> str | None:
    """Return why the variants cannot be interleaved, or None if they can."""
    if services.options.one_at_a_time:
        return ONE_AT_A_TIME
    if len(variants) > _MAX_INTERLEAVED:
        return f"there are more than {_MAX_INTERLEAVED}"
    if services.ranks.pool.remote:
        return "the other hosts' free memory is not known"
    return why_too_large([variant.sample for variant in variants])
