"""Absolute limits, which need no baseline."""

from pytest_recbench.gate.comparison import Comparison
from pytest_recbench.gate.gaps import why_absent
from pytest_recbench.records.results import Limit, Observations, Unchecked

_ROUNDING = 1e-9


def check_limits(comparison: Comparison) -> dict[str, Limit]:
    limits = {}
    for name, limit in comparison.rules.limits.items():
        metric, reading = comparison.known.get(name), comparison.current.metrics.get(name)
        kept = None
        if metric and reading:
            kept = metric.sign * (reading.value - limit) <= _ROUNDING * limit
        limits[name] = Limit(
            value=limit,
            unit=metric.unit if metric else "",
            is_floor=bool(metric and metric.higher_is_better),
            kept=kept,
        )
    return limits


def why_unchecked(name: str, comparison: Comparison, seen: Observations) -> Unchecked:
    """Say why a limit's metric was not taken. That fails if this kind of run should take it."""
    metric, lead = comparison.known.get(name), "its limit was not checked"
    if comparison.platform.simulated:
        return Unchecked(gap="excused", reason=f"{lead}, as a simulation does not predict it")
    if comparison.rules.policy.mode == "counters" and not (metric and metric.exact):
        return Unchecked(gap="excused", reason=f"{lead}, as this run takes counters alone")
    return Unchecked(gap="missing", reason=f"{lead}: {why_absent(name, comparison, seen)}")
