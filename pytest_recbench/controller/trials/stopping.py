"""Stopping rules: which further runs a comparison needs. They use its figures, and no ranks."""

from collections.abc import Sequence

from pytest_recbench.gate.comparison import Comparison
from pytest_recbench.gate.stats.intervals import CHECKS, margin_of_mean
from pytest_recbench.gate.timing import Pair
from pytest_recbench.gate.unchecked import check_limits
from pytest_recbench.records.results import MetricResult


def _may_fail(comparison: Comparison, *, exact: bool) -> dict[str, MetricResult]:
    """Return the gated counters (`exact`) or measured metrics that no allowance covers."""
    return {
        name: metric
        for name, metric in comparison.metrics.items()
        if metric.gated
        and comparison.known[name].exact == exact
        and not comparison.rules.allowing_change(name, metric)
    }


def regressed(comparison: Comparison, *, exact: bool) -> list[str]:
    """Return the names of the regressed counters, or measured metrics, that may fail the test."""
    metrics = _may_fail(comparison, exact=exact)
    return [name for name, metric in metrics.items() if metric.verdict == "regressed"]


def _unsettled_counters(comparison: Comparison) -> dict[str, MetricResult]:
    """Return the counters that are about to fail or to be stored, or that may have regressed."""
    if comparison.rules.policy.updating:
        metrics = comparison.metrics.items()
        return {n: m for n, m in metrics if comparison.known[n].exact and m.verdict != "unchanged"}
    metrics = _may_fail(comparison, exact=True).items()
    return {name: one for name, one in metrics if one.verdict in ("regressed", "inconclusive")}


def needs_recount(comparison: Comparison, *, will_be_timed: bool) -> bool:
    """Tell whether to count again, as an unsettled counter may vary by process or by step."""
    is_timing = will_be_timed and not comparison.rules.policy.updating
    names = _unsettled_counters(comparison)
    return any(not (is_timing and comparison.defers_to_timing(name)) for name in names)


def needs_more_steps(comparison: Comparison) -> bool:
    """Tell whether an unsettled counter varies enough for a longer count to help."""
    baseline = comparison.baseline_entry("counters")
    for name, new in _unsettled_counters(comparison).items():
        least = max(comparison.known[name].least_change, new.tolerance * new.value)
        old = baseline.metrics.get(name) if baseline else None
        for one in (reading for reading in (old, new) if reading and reading.by_pass):
            if (new.verdict == "regressed" or not one.period) and margin_of_mean(
                one.by_pass
            ) > least:
                return True
    return False


def draws_other_batches(comparison: Comparison) -> bool:
    """Tell whether the reference's work varies by step, and the candidate's does not follow it."""
    tolerance = comparison.rules.tolerance_of("step_time")
    counted = comparison.baselines.get("counters")
    for name, metric in comparison.metrics.items():
        if counted and comparison.known[name].work and metric.interval:
            passes = counted.entry.metrics[name].by_pass
            is_ragged = passes and max(passes) > (1 + tolerance) * min(passes)
            if is_ragged and metric.interval[1] - metric.interval[0] > 2 * tolerance:
                return True
    return False


def fails_by_counter(comparison: Comparison) -> bool:
    """Tell whether a counter fails the test however fast the step is."""
    names = regressed(comparison, exact=True)
    enforced = comparison.rules.policy.fails_verdict("regressed")
    return enforced and any(not comparison.known[name].work for name in names)


def agrees_with_stored(comparison: Comparison) -> bool:
    """Tell whether stored figures put every gated time and memory clearly within its tolerance."""
    mean = comparison.metrics.get("mean_step_time")
    if mean and mean.stalls and mean.stalls.seconds:
        return False
    return all(
        metric.interval and max(map(abs, metric.interval)) <= metric.tolerance
        for metric in _may_fail(comparison, exact=False).values()
    )


def needs_another_sample(comparison: Comparison) -> bool:
    """Tell whether the samples alone would fail the test. A busy machine could cause that."""
    over_stored = any(
        not comparison.metrics[name].interleaved for name in regressed(comparison, exact=False)
    )
    limits = {} if comparison.timing.pairs else check_limits(comparison)
    return over_stored or any(
        limit.kept is False and not comparison.known[name].exact for name, limit in limits.items()
    )


def needs_fresh_processes(comparison: Comparison, pairs: Sequence[Pair]) -> bool:
    """Tell whether memory or set-up time is in doubt, and needs a run in fresh processes.

    Earlier tests in reused processes can affect both.
    """
    return sum(not pair.reused for pair in pairs) < CHECKS[0] and any(
        metric.verdict in ("regressed", "inconclusive") and metric.interleaved
        for name, metric in _may_fail(comparison, exact=False).items()
        if not comparison.known[name].timed
    )


def is_unchanged(comparison: Comparison) -> bool:
    """Tell whether every gated time and memory is unchanged, the only verdict one run can give."""
    return all(one.verdict == "unchanged" for one in _may_fail(comparison, exact=False).values())


def is_settled(comparison: Comparison, runs: int) -> bool:
    """Tell whether `runs` is one of the `CHECKS`, and the test's outcome is clear at that check."""
    if runs not in CHECKS:
        return False
    if regressed(comparison, exact=False):
        return True
    metrics = _may_fail(comparison, exact=False).values()
    return all(metric.verdict != "inconclusive" for metric in metrics)
