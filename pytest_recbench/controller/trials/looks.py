"""What a trial asks of a look, which is a comparison of the data that it has so far."""

import math
from collections.abc import Collection
from dataclasses import replace

from pytest_recbench.gate.allowances import interval_ends
from pytest_recbench.gate.comparison import Comparison, exceeds_tolerance
from pytest_recbench.gate.estimates import from_launches
from pytest_recbench.gate.limits import check_limits
from pytest_recbench.records.results import MetricResult

_STEP_TIMES = ("step_time", "mean_step_time")
_LARGE_SLOWDOWN = 0.15
_SIZE_ERROR = 0.1
"""A standard error of this share of a slowdown makes it unlikely to be off by a quarter."""
_LAUNCH_SPREAD = 0.05
"""Launches can differ by this much, although the first two or three happen to agree."""
_BASELINE_ERROR = 0.7
"""In tolerances. On CPU ranks, four launches get there if they differ by up to 4%."""


def varies_unexpectedly(look: Comparison) -> bool:
    return any(metric.by_pass and metric.verdict != "unchanged" for metric in look.metrics.values())


def may_be_faster(look: Comparison) -> bool:
    """Whether all that fails the test is more work, in a step that seems to take less time."""
    failing, step = regressed(look, exact=True), look.metrics.get("step_time")
    if not (failing and step and step.change is not None):
        return False
    return step.change < -step.tolerance / 2 and all(look.known[name].work for name in failing)


def _may_fail(look: Comparison) -> dict[str, MetricResult]:
    """An allowed regression must not end the trial, since the other metrics still need verdicts."""
    return {
        name: metric
        for name, metric in look.metrics.items()
        if metric.gated and not look.rules.allowing_change(name, metric)
    }


def regressed(look: Comparison, *, exact: bool) -> set[str]:
    return {
        name
        for name, metric in _may_fail(look).items()
        if metric.verdict == "regressed" and look.known[name].exact == exact
    }


def failing(look: Comparison) -> set[str]:
    return regressed(look, exact=True) | regressed(look, exact=False)


def confirming(look: Comparison, confirmed: Collection[str]) -> Comparison:
    """The look in which, of its measured regressions, only these stand."""
    return replace(look, unconfirmed=regressed(look, exact=False).difference(confirmed))


def is_open(look: Comparison) -> bool:
    verdicts = {metric.verdict for metric in _may_fail(look).values()}
    return "inconclusive" in verdicts and "regressed" not in verdicts


def has_suspect(look: Comparison) -> bool:
    return any(
        not look.known[name].exact and exceeds_tolerance(name, metric)
        for name, metric in _may_fail(look).items()
    )


def size_is_vague(look: Comparison) -> bool:
    """Whether the step may be much slower, and it is not yet known well by how much."""
    for name, metric in _may_fail(look).items():
        if name in _STEP_TIMES and metric.change and exceeds_tolerance(name, metric):
            least = _LAUNCH_SPREAD / math.sqrt(max(1, len(metric.launches)))
            error = max(least, look.estimate(name).standard_error) * (1 + metric.change)
            if metric.change + error > _LARGE_SLOWDOWN and error > _SIZE_ERROR * metric.change:
                return True
    return False


def is_known_well(look: Comparison) -> bool:
    """Whether every gated figure would be sharp against as many launches of the same code.

    This goes by whole steps, since they can object to whatever a step's segments say.
    """
    return all(
        from_launches(look.known[name], metric, metric, look.platform.device_type).standard_error
        <= _BASELINE_ERROR * metric.tolerance
        for name, metric in look.metrics.items()
        if metric.launches and look.rules.gates(look.known[name], look.platform)
    )


def straddles_a_bound(look: Comparison) -> bool:
    """Whether an allowance covers one end of a metric's interval, and not the other."""
    return any(
        len({not look.rules.allowing_change(name, end) for end in interval_ends(metric)}) > 1
        for name, metric in look.metrics.items()
        if metric.gated and exceeds_tolerance(name, metric)
    )


def beyond_a_limit(look: Comparison) -> bool:
    """Whether a measured metric is, which one slow launch could cause."""
    limits = check_limits(look)
    return any(one.kept is False and not look.known[name].exact for name, one in limits.items())
