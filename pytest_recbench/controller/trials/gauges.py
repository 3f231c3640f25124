"""Measuring private copies of the candidate, in which some hunks are undone."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from pytest_recbench.controller.groups.failures import RanksError, without_asserted_values
from pytest_recbench.controller.groups.side import Side
from pytest_recbench.controller.groups.starter import Test
from pytest_recbench.controller.trials import runs
from pytest_recbench.controller.trials.interleaving import interleave
from pytest_recbench.controller.trials.trial import Trial
from pytest_recbench.diagnosis.culprits import Effect, OutOfBudgetError
from pytest_recbench.diagnosis.suspects import Hunks
from pytest_recbench.gate.combining import combine
from pytest_recbench.gate.comparison import Comparison
from pytest_recbench.gate.estimates import Pair
from pytest_recbench.gate.launches import LaunchData
from pytest_recbench.gate.stats.intervals import CHECKS
from pytest_recbench.gate.timing import Timing
from pytest_recbench.records.baselines import Baseline
from pytest_recbench.records.results import MetricResult

_LEAST_TIMEOUT = 10.0


class Copies:
    """Starts the copies for one run at a time, while the budget lasts."""

    def __init__(self, trial: Trial, new_side: Callable[[Hunks], Side], ids: Sequence[str]) -> None:
        """`ids` are the test's, and the one that it has if its renaming is undone."""
        self.runs, self.spent = 0, 0.0
        self.error = ""
        """Why the latest copy that failed did."""
        self.first, self.options, test = trial.first, trial.options, trial.test
        self._new_side, self._ids = new_side, ids
        # Half of a change can deadlock.
        patience = max(_LEAST_TIMEOUT, self.options.budget, 2 * trial.side.longest_wait)
        self._test = replace(test, timeout=min(test.timeout, patience), next_id=None, last=True)

    @contextlib.contextmanager
    def run(self, *undone: Hunks, is_due: bool) -> Iterator[list[tuple[Side, Test]]]:
        """Surround a run, and swallow its failure. A run that `is_due` is never refused."""
        if self.spent >= self.options.search_budget and not is_due:
            raise OutOfBudgetError
        self.runs += 1
        self.options.progress(f"undoing hunks of the diff, run {self.runs}")
        clock, sides = self.first.side.timesheet.budget_clock, list(map(self._new_side, undone))
        started, started_at = clock(), time.monotonic()
        try:
            yield [(side, self._test) for side in sides]
            self.spent += clock() - started
        except RanksError as error:
            self.error = without_asserted_values(error.summary)
            self.spent += time.monotonic() - started_at  # It may not have got past its start.
        finally:
            for side in sides:
                side.kill()

    def named_as_on(self, side: Side, test: Test) -> Test:
        collected = side.collect(test).ids
        return replace(test, id=next((id_ for id_ in self._ids if id_ in collected), test.id))


class _Gauge:
    least_runs: int
    """Those that it may take whatever the budget."""

    def __init__(self, copies: Copies, verdict: Comparison, names: Sequence[str]) -> None:
        self.regression: Effect = {name: verdict.metrics[name] for name in names}
        self._copies, self._verdict = copies, verdict
        self._runs = 0

    def _run(self, *undone: Hunks) -> contextlib.AbstractContextManager[list[tuple[Side, Test]]]:
        self._runs += 1
        return self._copies.run(*undone, is_due=self._runs <= self.least_runs)

    def _of(self, comparison: Comparison) -> Effect:
        """A metric that one copy lacks shows no effect."""
        return {
            name: comparison.metrics.get(name)
            or MetricResult(value=0, unit=metric.unit, verdict="new", gated=False, tolerance=0)
            for name, metric in self.regression.items()
        }


class Counters(_Gauge):
    """Counts each copy once. At precision 2 it goes on for longer, for counters that vary."""

    precisions = range(1, 3)
    least_runs = 8
    """Counting is outside the budget, as for a verdict. These find one hunk among 64."""

    def __init__(self, copies: Copies, verdict: Comparison, names: Sequence[str]) -> None:
        super().__init__(copies, verdict, names)
        self._counted: dict[tuple[Hunks, bool], LaunchData | None] = {}

    def effect(self, part: Hunks, undone: Hunks, precision: int) -> Effect | None:
        if not (without := self._count(undone | part, further=precision > 1)):
            return None
        # Only a copy can confirm. If copies lacked the regression, any undoing would seem a cure.
        is_copy = undone or precision
        having = self._count(undone, further=precision > 1) if is_copy else self._copies.first.data
        if not having:
            return None
        old, rules = Baseline(combine([without], []), without.platform), self._verdict.rules
        return self._of(
            Comparison(combine([having], []), having.platform, {"counters": old}, rules)
        )

    def _count(self, undone: Hunks, *, further: bool) -> LaunchData | None:
        copies, key = self._copies, (undone, further)
        if key not in self._counted:
            self._counted[key] = None
            with self._run(undone) as [(side, test)]:
                launch = runs.launch(side, copies.named_as_on(side, test))
                launch.count()
                if further:
                    launch.count_further(copies.options.run_limit)
                if any(metric.recorded for metric in self.regression.values()):
                    if test.timed:  # The test may look at its `Measurement`.
                        interleave([launch], 0, copies.options.run_limit)
                    launch.finish(launch.data)
                self._counted[key] = launch.data
        return self._counted[key]


class Clock(_Gauge):
    """Interleaves two copies, for one run more than the precision."""

    precisions = range(CHECKS[0] - 1, CHECKS[2])
    least_runs = CHECKS[0]

    def __init__(
        self,
        copies: Copies,
        verdict: Comparison,
        names: Sequence[str],
        measure: runs.Measure,
        why_apart: str | None,
    ) -> None:
        super().__init__(copies, verdict, names)
        self._measure, self._why_apart = measure, why_apart
        self._pairs: dict[tuple[Hunks, Hunks], list[Pair | None]] = {}

    def effect(self, part: Hunks, undone: Hunks, precision: int) -> Effect | None:
        taken = self._pairs.setdefault((part, undone), [])
        while len(taken) <= precision and all(taken):
            taken.append(self._interleave(part, undone))
        if not all(taken):
            return None
        pairs, rules = list(filter(None, taken)), self._verdict.rules
        having, without = [one.candidate for one in pairs], [one.reference for one in pairs]
        reference = Baseline(combine(without, without, rules.named), without[0].platform)
        timing = Timing(reference=reference, pairs=pairs)
        current = combine(having, having, rules.named)
        return self._of(Comparison(current, having[0].platform, {}, rules, timing))

    def _interleave(self, part: Hunks, undone: Hunks) -> Pair | None:
        copies = self._copies
        with self._run(undone | part, undone) as sides:
            entrants = []
            for side, test in sides:
                named = copies.named_as_on(side, replace(test, timed=True))
                entrants.append(runs.Entrant(side, named, copies.first.data))
                if self._why_apart:
                    side.stop()
            lineup = runs.Lineup(self._why_apart, entrants[0].side)
            without, having = lineup.run(entrants, self._measure)
            return Pair(having.data, without.data, not lineup.why_apart)
        return None
