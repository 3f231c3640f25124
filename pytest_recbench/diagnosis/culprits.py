"""Finding the hunks that caused a regression, by undoing some and measuring again."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from pytest_recbench.diagnosis.hunks import Hunks, Suspects
from pytest_recbench.records.baselines import metric_of
from pytest_recbench.records.results import MetricResult, SearchEnd

Effect = Mapping[str, MetricResult]
"""The code with some hunks compared with the same code without them, by metric."""
_NO_HUNKS: Hunks = frozenset()
_MOST_ATTEMPTS = 4
_LEAST_SHARE = 0.25
"""A hunk with a smaller share of the regression is a cause only if it would fail the gate alone."""


class OutOfBudgetError(Exception):
    """Raised by a gauge when the search's budget allows no further run."""


class HunkCosts(Protocol):
    """A way to measure hunks: by counters, or by the clock."""

    regression: Effect
    """What the whole diff does to the metrics that this measures."""
    precisions: range
    """The rising levels of effort for confirming an effect. Level 0 is used for bisecting."""

    def effect(self, part: Hunks, undone: Hunks, precision: int) -> Effect | None:
        """Measure what `part` costs with `undone` reverted. Return None if that code fails."""


@dataclass(frozen=True)
class Cause:
    """Hunks that are confirmed to cause `share` of the regression in `metric`."""

    hunks: Hunks
    metric: str
    effect: MetricResult
    share: float


def excess(name: str, metric: MetricResult) -> float:
    """Return by how much a metric is worse than its reference, in its own unit."""
    if metric.shardings:
        return float(metric.verdict == "regressed")
    if metric.baseline is None:
        return 0.0
    was, now = metric.judged or (metric.baseline, metric.value)
    if metric.interleaved and metric.change is not None and now:
        was = now / (1 + metric.change)  # The paired change is more precise than the two medians.
    return metric_of(name, metric).sign * (now - was)


class Search:
    """Bisects the hunks for the largest cause, confirms it, and repeats for what is unexplained.

    `judge` is the gauge that confirms causes. `guide` is an optional cheaper gauge that also shows
    the regression. It may point to a harmless hunk, so it only proposes the first one to confirm.
    """

    def __init__(
        self, suspects: Suspects, judge: HunkCosts, guide: HunkCosts | None = None
    ) -> None:
        self.causes: list[Cause] = []
        self.open = suspects.all
        """The hunks that are still under suspicion."""
        self._suspects, self._judge, self._guide = suspects, judge, guide
        self._unexplained = {name: excess(name, one) for name, one in judge.regression.items()}

    def run(self) -> SearchEnd:
        """Search, add what is found to `causes`, and return why the search ended."""
        try:
            end = self._search()
            if end == "no further cause" and self._suspects.all and not self.causes:
                return self._judge_whole_diff()
            return end
        except OutOfBudgetError:
            return "out of budget"

    def _judge_whole_diff(self) -> SearchEnd:
        """Undo all hunks at once, since many small causes each look harmless.

        Only counters can clear the diff: one timed run can miss a cost that the verdict found.
        """
        if not self._is_harmless(self._judge, self._suspects.all, _NO_HUNKS):
            return "spread"
        self.open = _NO_HUNKS
        is_exact = all(metric_of(*one).exact for one in self._judge.regression.items())
        return "no further cause" if is_exact else "unsure"

    def _search(self) -> SearchEnd:
        undone = _NO_HUNKS
        for attempt in range(_MOST_ATTEMPTS):
            self.open = left = self._suspects.all - undone
            if not left or (attempt and self._is_harmless(self._judge, left, undone)):
                return "no further cause"
            gauge = self._guide if self._guide and not attempt else self._judge
            try:
                cleared = self._narrow(gauge, undone)
            except OutOfBudgetError:
                if gauge is self._judge:
                    raise
                # The judge's first runs are exempt from the budget. Spend them on the best guess.
                self.open, cleared = self._suspects.likeliest(self.open), undone
            if not self.open and gauge is self._judge:
                return "no further cause"
            if self.open and (unsure := self._confirm(self.open, cleared)):
                return unsure
            if not any(map(self._would_fail, self._unexplained)):
                return "explained"
            undone |= self.open
        return "spread"

    def _narrow(self, gauge: HunkCosts, undone: Hunks) -> Hunks:
        """Bisect `open` until no part of it can be undone alone, and return the undone hunks."""
        whole = {name: excess(name, one) for name, one in gauge.regression.items()}
        expected = dict(self._unexplained) if gauge is self._judge else dict(whole)
        name = max(whole, key=lambda one: expected[one] / (whole[one] or 1))
        guess = True
        while True:
            if self.open.isdisjoint(self._suspects.likely) and self._is_harmless(
                gauge, self.open, undone
            ):
                self.open = _NO_HUNKS
            for part in self._suspects.parts(self.open, guess=guess):
                if (effect := gauge.effect(part, undone, 0)) is not None:
                    break
            else:
                return undone
            cost, guess = excess(name, effect[name]), False
            if cost >= expected[name] / 2:
                self.open, expected[name] = part, min(cost, expected[name])
            else:
                self.open, undone = self.open - part, undone | part
                expected[name] -= max(0.0, cost)

    def _confirm(self, part: Hunks, undone: Hunks) -> SearchEnd | None:
        """Measure `part` ever more precisely, and add it to `causes` if it is one.

        Return None once it is confirmed or ruled out, and otherwise the reason to end the search.
        """
        for precision in self._judge.precisions:
            if (effect := self._judge.effect(part, undone, precision)) is None:
                return "does not run"
            shares = _shares(self._judge, effect)
            if sure := [name for name in shares if _is_significant(name, effect[name])]:
                name = max(sure, key=lambda name: min(1.0, round(shares[name], 1)))
                self.causes.append(Cause(part, name, effect[name], min(1.0, shares[name])))
                for name, metric in effect.items():
                    self._unexplained[name] -= max(0.0, excess(name, metric))
            if sure or not shares:
                return None
        return "unsure"

    def _is_harmless(self, gauge: HunkCosts, part: Hunks, undone: Hunks) -> bool:
        effect = gauge.effect(part, undone, 0)
        return effect is not None and not _shares(gauge, effect)

    def _would_fail(self, name: str) -> bool:
        """Return whether the unexplained part of a metric's regression would fail the gate."""
        return self._unexplained[name] > _allowed(name, self._judge.regression[name])


def _shares(gauge: HunkCosts, effect: Effect) -> dict[str, float]:
    """Return the effect's share of the regression, for each metric where it is large enough."""
    shares = {}
    for name, metric in gauge.regression.items():
        whole, cost = excess(name, metric), excess(name, effect[name])
        if whole > 0 and cost > min(_allowed(name, metric), _LEAST_SHARE * whole):
            shares[name] = cost / whole
    return shares


def _allowed(name: str, metric: MetricResult) -> float:
    """Return the excess that the gate lets through."""
    baseline = 0.0 if metric.shardings else metric.baseline or 0.0
    return max(metric.tolerance * baseline, metric_of(name, metric).least_change)


def _is_significant(name: str, metric: MetricResult) -> bool:
    bounds = map(metric_of(name, metric).worsening, metric.interval or ())
    return metric.verdict == "regressed" or min(bounds, default=0.0) > 0
