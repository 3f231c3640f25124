"""The stopping rule: what a comparison still needs. It sees figures, and no ranks."""

from collections.abc import Sequence

from pytest_recbench.gate.comparison import Comparison
from pytest_recbench.gate.estimates import Pair
from pytest_recbench.gate.limits import check_limits
from pytest_recbench.gate.stats.intervals import CHECKS
from pytest_recbench.records.results import MetricResult


def _may_fail(comparison: Comparison, *, exact: bool) -> dict[str, MetricResult]:
    """Return the gated metrics of one kind, but for those whose change is allowed."""
    return {
        name: metric
        for name, metric in comparison.metrics.items()
        if metric.gated
        and comparison.known[name].exact == exact
        and not comparison.rules.allowing_change(name, metric)
    }


def regressed(comparison: Comparison, *, exact: bool) -> list[str]:
    metrics = _may_fail(comparison, exact=exact)
    return [name for name, metric in metrics.items() if metric.verdict == "regressed"]


def needs_recount(comparison: Comparison) -> bool:
    """Tell whether a counter is about to fail or to be stored. It may differ between processes."""
    counters = [one for name, one in comparison.metrics.items() if comparison.known[name].exact]
    moved = [one for one in counters if one.verdict != "unchanged"]
    if comparison.rules.policy.updating:
        return bool(moved)
    return bool(regressed(comparison, exact=True)) or any(one.by_pass for one in moved)


def fails_by_counter(comparison: Comparison) -> bool:
    """Tell whether a counter fails the test however fast the step is."""
    names = regressed(comparison, exact=True)
    enforced = comparison.rules.policy.fails_verdict("regressed")
    return enforced and any(not comparison.known[name].work for name in names)


def agrees_with_stored(comparison: Comparison) -> bool:
    """Tell whether stored figures put every gated time and memory clearly within its tolerance."""
    mean = comparison.metrics.get("mean_step_time")
    if regressed(comparison, exact=True) or (mean and mean.stalls and mean.stalls.seconds):
        return False
    return all(
        metric.interval and max(map(abs, metric.interval)) <= metric.tolerance
        for metric in _may_fail(comparison, exact=False).values()
    )


def needs_another_sample(comparison: Comparison) -> bool:
    """Tell whether the samples alone would fail the test, as one busy moment can make them."""
    over_stored = any(
        not comparison.is_interleaved(name) for name in regressed(comparison, exact=False)
    )
    limits = {} if comparison.timing.pairs else check_limits(comparison)
    return over_stored or any(
        limit.kept is False and not comparison.known[name].exact for name, limit in limits.items()
    )


def needs_fresh_processes(comparison: Comparison, pairs: Sequence[Pair]) -> bool:
    """Tell whether memory or set-up is in doubt, which earlier tests in the processes can cause."""
    return sum(not pair.reused for pair in pairs) < CHECKS[0] and any(
        metric.verdict in ("regressed", "inconclusive") and comparison.is_interleaved(name)
        for name, metric in _may_fail(comparison, exact=False).items()
        if not comparison.known[name].timed
    )


def is_settled(comparison: Comparison, runs: int) -> bool:
    """Tell whether a check is due after so many runs, and finds the test's outcome clear."""
    if runs not in CHECKS:
        return False
    if regressed(comparison, exact=False):
        return True
    # More work is fine in a step that has become faster.
    if regressed(comparison, exact=True):
        step = comparison.metrics.get("step_time")
        return not (step and step.change is not None and step.change < -step.tolerance / 2)
    metrics = _may_fail(comparison, exact=False).values()
    return all(metric.verdict != "inconclusive" for metric in metrics)
