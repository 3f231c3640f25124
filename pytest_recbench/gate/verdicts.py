"""The rule that turns an interval into a verdict."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import get_args

from pytest_recbench.records.results import MetricResult, Verdict

_ROUNDING = 1e-9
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


def verdict(
    worsening: float, low: float, high: float, tolerance: float, *, final: bool = False
) -> Verdict:
    """Judge an interval. All are fractions of the baseline's cost: 0.05 is 5% worse.

    `final` says that the measuring has ended without a clear answer.
    """
    tolerance += _ROUNDING
    if low > tolerance or (final and low > 0 and worsening > tolerance):
        return "regressed"
    if high < -tolerance:
        return "improved"
    if worsening <= tolerance and high < 2 * tolerance:
        return "unchanged"
    return "inconclusive"


def worst(metrics: Iterable[MetricResult]) -> Verdict:
    """Of the gated metrics, or of all when none is gated."""
    metrics = list(metrics)
    verdicts = [metric.verdict for metric in metrics if metric.gated]
    verdicts = verdicts or [metric.verdict for metric in metrics]
    return min(verdicts, key=_WORST_FIRST.index, default="incomparable")
