"""Whether the change of an exact metric would cost anything."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_recbench.gate.policy import Rules
from pytest_recbench.gate.verdicts import verdict
from pytest_recbench.records.baselines import Reading
from pytest_recbench.records.metrics import Metric
from pytest_recbench.records.results import Verdict
from pytest_recbench.units import quantity


@dataclass(frozen=True)
class CountedChange:
    verdict: Verdict
    remarks: list[str]
    judged: tuple[float, float] | None = None
    """The figure that regressed most, before and now, if it did so by more than the value."""


def judge_count(metric: Metric, old: Reading, new: Reading, rules: Rules) -> CountedChange:
    """By the rank with the most, and by any other rank whose count has grown.

    Parts that cost nothing are left out, unless the test gives the metric a tolerance of its own.
    """
    literal = metric.name in rules.tolerance
    before, after = _figures(old, new, literal=literal)
    tolerance = rules.tolerance_of(metric.name, new)

    def worsening(was: float, now: float) -> float:
        if abs(now - was) <= metric.least_change:
            return 0.0
        return metric.worsening(now / was - 1) if was else metric.sign * math.inf

    figures = {"without views": (max(before), max(after))}
    # Work that has only moved from one rank to another is no more work.
    if metric.sign * (sum(after) - sum(before)) > 0:
        pairs = enumerate(zip(before, after, strict=True))
        figures |= {f"on rank {rank}": pair for rank, pair in pairs}
    label = max(figures, key=lambda one: worsening(*figures[one]))
    worst = worsening(*figures[label])
    if verdict(worst, worst, worst, tolerance) != "regressed":
        overall = worsening(max(before), max(after))
        return CountedChange(verdict(overall, overall, overall, tolerance), [])
    # The values alone may understate the change, and even read as one within the tolerance.
    understated = worst > worsening(old.value, new.value)
    remarks = [f"{label}: {_moved(*figures[label], metric)}"] if understated else []
    if new.by_pass:
        each = ", ".join(quantity(value, metric.unit) for value in new.by_pass)
        remarks.append(f"it varies from step to step, alike in every launch: {each}")
    return CountedChange("regressed", remarks, figures[label] if understated else None)


def _moved(was: float, now: float, metric: Metric) -> str:
    return f"{quantity(was, metric.unit)} → {quantity(now, metric.unit)}"


def _figures(
    old: Reading, new: Reading, *, literal: bool
) -> tuple[Sequence[float], Sequence[float]]:
    """What to compare, for as many ranks on one side as on the other."""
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
