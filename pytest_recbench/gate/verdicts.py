"""The rule that turns an interval into a verdict, and the comparison of counters."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import get_args

from pytest_recbench.gate.identity import explained_by_size
from pytest_recbench.gate.policy import Rules
from pytest_recbench.gate.stats.intervals import ROUNDING, compare_samples
from pytest_recbench.records.baselines import Reading
from pytest_recbench.records.metrics import Metric
from pytest_recbench.records.results import MetricResult, Verdict

_WORST_FIRST: tuple[Verdict, ...] = get_args(Verdict)


@dataclass(frozen=True)
class Finding:
    """The part of a `MetricResult` that comes from comparing."""

    verdict: Verdict
    detail: list[str] = field(default_factory=list)
    baseline: float | None = None
    change: float | None = None
    interval: tuple[float, float] | None = None
    judged: tuple[float, float] | None = None
    interleaved: bool = False


NOTHING = Finding("new")
"""The finding for a metric that has nothing to be compared with."""


def verdict(
    worsening: float, low: float, high: float, tolerance: float, *, final: bool = False
) -> Verdict:
    """Return the verdict for an estimated `worsening` and its interval from `low` to `high`.

    All are fractions of the baseline's cost: 0.05 is 5% worse. `final` means that no more runs will
    be taken, so an estimate over the tolerance regresses if its interval is above zero.
    """
    tolerance += ROUNDING
    if low > tolerance or (final and low > 0 and worsening > tolerance):
        return "regressed"
    if high < -tolerance:
        return "improved"
    if worsening <= tolerance and high < 2 * tolerance:
        return "unchanged"
    return "inconclusive"


def worst(metrics: Iterable[MetricResult]) -> Verdict:
    """Return the worst verdict of the gated metrics, or of all metrics if none is gated."""
    metrics = list(metrics)
    verdicts = [metric.verdict for metric in metrics if metric.gated]
    verdicts = verdicts or [metric.verdict for metric in metrics]
    return min(verdicts, key=_WORST_FIRST.index, default="incomparable")


def judge_count(
    metric: Metric, old: Reading, new: Reading, rules: Rules, size: float = 1.0
) -> Finding:
    """Compare two readings of a counter. The new step takes `size` times as many samples."""
    tolerance = rules.tolerance_of(metric.name, new)
    # Parts that cost nothing are left out, unless the test gives the metric its own tolerance.
    before, after = _by_rank(old, new, literal=metric.name in rules.tolerance)
    margin, label = 0.0, ""
    if old.by_pass or new.by_pass:
        was, now, margin = _sampled(old, new)
    else:
        was, now = max(before), max(after)
    scale = explained_by_size(metric, now / was if was else math.inf, size)
    was *= scale

    def worsening(was: float, now: float) -> float:
        if abs(now - was) <= metric.least_change:
            return 0.0
        return (
            metric.worsening(now / was - 1) if was else metric.sign * math.copysign(math.inf, now)
        )

    # Judge single ranks only if the total got worse: moving work between ranks adds none.
    if not (old.by_pass or new.by_pass) and metric.sign * (sum(after) - scale * sum(before)) > 0:
        for rank, (one, other) in enumerate(zip(before, after, strict=True)):
            if worsening(scale * one, other) > max(tolerance, worsening(was, now)):
                was, now, label = scale * one, other, f"on rank {rank}"
    low, high = sorted(worsening(was, now + sign * margin) for sign in (-1, 1))
    change = now / was - 1 if was else None if now else 0.0
    return Finding(
        verdict(worsening(was, now), low, high, tolerance),
        detail=[label] if label else [],
        baseline=old.value,
        change=change,
        interval=None if change is None else _around(change, margin / (was or 1)),
        judged=None if (was, now) == (old.value, new.value) else (was, now),
    )


def _around(change: float, margin: float) -> tuple[float, float]:
    return max(-1.0, change - margin), change + margin


def _sampled(old: Reading, new: Reading) -> tuple[float, float, float]:
    """Return the means of a counter that varies, and the margin of their difference."""
    before, after = (
        one.by_pass or [max(one.costly_by_rank or [one.value])] * max(2, one.passes)
        for one in (old, new)
    )
    periods = [one.period if one.by_pass else 1 for one in (old, new)]
    return compare_samples(before, after, *periods)


def _by_rank(
    old: Reading, new: Reading, *, literal: bool
) -> tuple[Sequence[float], Sequence[float]]:
    """Return both sides' counts by rank, at equal lengths. `literal` includes the free parts."""
    before, after = (
        (None if literal else one.costly_by_rank) or one.by_rank or [one.value]
        for one in (old, new)
    )
    if len(before) == 1:
        before = before * len(after)
    if len(after) == 1:
        after = after * len(before)
    if len(before) != len(after):
        return [max(before)], [max(after)]
    return before, after
