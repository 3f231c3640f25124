"""Runs for the culprit search, which follows a failing verdict.

`diagnosis.culprits` bisects the diff. The gauges here answer its questions by measuring private
copies of the candidate in which some hunks are undone.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from pytest_recbench.controller.groups.failures import RanksError, without_asserted_values
from pytest_recbench.controller.groups.side import Side
from pytest_recbench.controller.groups.starter import Test
from pytest_recbench.controller.trials import interleaving, stopping
from pytest_recbench.controller.trials.interleaving import interleave
from pytest_recbench.controller.trials.launch import Launch
from pytest_recbench.controller.trials.log import TrialLog
from pytest_recbench.controller.trials.trial import Changes, Trial
from pytest_recbench.diagnosis.culprits import Cause, Effect, OutOfBudgetError, Search
from pytest_recbench.diagnosis.hunks import Hunk, Hunks, Suspects
from pytest_recbench.gate.combining import combine
from pytest_recbench.gate.comparison import Comparison
from pytest_recbench.gate.identity import version_changes
from pytest_recbench.gate.launches import LaunchData
from pytest_recbench.gate.stats.intervals import CHECKS
from pytest_recbench.gate.timing import Pair, Timing
from pytest_recbench.records.baselines import Baseline
from pytest_recbench.records.results import Culprit, MetricResult, SearchEnd, SearchRecord
from pytest_recbench.records.store import key_platform
from pytest_recbench.redaction import redact
from pytest_recbench.units import rounded

_LEAST_TIMEOUT = 10.0
_MOST_LINES = 20
_LONGEST_LINE = 200


class Copies:
    """Starts copies of the candidate with hunks undone, a run at a time, within the budget."""

    def __init__(self, trial: Trial, new_side: Callable[[Hunks], Side], ids: Sequence[str]) -> None:
        """Take as `ids` the test's current id, and the id that it has if a rename is undone."""
        self.runs, self.spent = 0, 0.0
        self.error = ""
        """The summary of the latest failure of a copy."""
        self.first, self.options, test = trial.first, trial.options, trial.test
        self._new_side, self._ids = new_side, ids
        # A partly undone change can deadlock, so do not wait for the test's whole timeout.
        timeout = max(_LEAST_TIMEOUT, self.options.budget, 2 * trial.side.longest_wait)
        self._test = replace(test, timeout=min(test.timeout, timeout), next_id=None, last=True)

    @contextlib.contextmanager
    def run(self, *undone: Hunks, is_guaranteed: bool) -> Iterator[list[tuple[Side, Test]]]:
        """Yield a side for each set of `undone` hunks. Put a failure in `error`, without raising.

        Raise `OutOfBudgetError` once the budget is spent, unless the run `is_guaranteed`.
        """
        if self.spent >= self.options.search_budget and not is_guaranteed:
            raise OutOfBudgetError
        self.runs += 1
        self.options.progress(f"undoing hunks of the diff, run {self.runs}")
        clock, sides = (
            self.first.side.time_breakdown.budget_clock,
            list(map(self._new_side, undone)),
        )
        started, started_at = clock(), time.monotonic()
        try:
            yield [(side, self._test) for side in sides]
            self.spent += clock() - started
        except RanksError as error:
            self.error = without_asserted_values(error.summary)
            self.spent += time.monotonic() - started_at  # Wall time: it may have hung at start-up.
        finally:
            for side in sides:
                side.kill()

    def named_as_on(self, side: Side, test: Test) -> Test:
        """Return the test with the id under which this copy collects it."""
        collected = side.collect(test).ids
        return replace(test, id=next((id_ for id_ in self._ids if id_ in collected), test.id))


class _Gauge:
    """The base of the two implementations of `diagnosis.culprits.HunkCosts`."""

    least_runs: int
    """The number of runs that it may take even if the budget is spent."""

    def __init__(self, copies: Copies, verdict: Comparison, names: Sequence[str]) -> None:
        self.regression: Effect = {name: verdict.metrics[name] for name in names}
        self._copies, self._verdict = copies, verdict
        self._runs = 0

    def _run(self, *undone: Hunks) -> contextlib.AbstractContextManager[list[tuple[Side, Test]]]:
        self._runs += 1
        return self._copies.run(*undone, is_guaranteed=self._runs <= self.least_runs)

    def _effect_of(self, comparison: Comparison) -> Effect:
        """Return the results of the regressed metrics. One that a copy lacks shows no effect."""
        return {
            name: comparison.metrics.get(name)
            or MetricResult(value=0, unit=metric.unit, verdict="new", gated=False, tolerance=0)
            for name, metric in self.regression.items()
        }


class Counters(_Gauge):
    """Measures hunks by counting each copy once. Precision 2 takes more passes."""

    precisions = range(1, 3)
    """The longer count is for counters that vary by step."""
    least_runs = 8
    """Enough to find one hunk among 64. As for a verdict, the budget does not refuse counting."""

    def __init__(self, copies: Copies, verdict: Comparison, names: Sequence[str]) -> None:
        super().__init__(copies, verdict, names)
        self._counted: dict[tuple[Hunks, bool], LaunchData | None] = {}

    def effect(self, part: Hunks, undone: Hunks, precision: int) -> Effect | None:
        if not (without := self._count(undone | part, further=precision > 1)):
            return None
        # Confirm against a copy: if copies lacked the regression, any undo would seem to fix it.
        is_copy = undone or precision
        with_part = (
            self._count(undone, further=precision > 1) if is_copy else self._copies.first.data
        )
        if not with_part:
            return None
        old, rules = Baseline(combine([without], []), without.platform), self._verdict.rules
        return self._effect_of(
            Comparison(combine([with_part], []), with_part.platform, {"counters": old}, rules)
        )

    def _count(self, undone: Hunks, *, further: bool) -> LaunchData | None:
        copies, key = self._copies, (undone, further)
        if key not in self._counted:
            self._counted[key] = None
            with self._run(undone) as [(side, test)]:
                launch = interleaving.launch(side, copies.named_as_on(side, test))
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
    """Measures hunks by interleaving two copies, for `precision + 1` runs."""

    precisions = range(CHECKS[0] - 1, CHECKS[2])
    least_runs = CHECKS[0]

    def __init__(
        self,
        copies: Copies,
        verdict: Comparison,
        names: Sequence[str],
        measure: interleaving.Measure,
        why_sequential: str | None,
    ) -> None:
        super().__init__(copies, verdict, names)
        self._measure, self._why_sequential = measure, why_sequential
        self._pairs: dict[tuple[Hunks, Hunks], list[Pair | None]] = {}

    def effect(self, part: Hunks, undone: Hunks, precision: int) -> Effect | None:
        taken = self._pairs.setdefault((part, undone), [])
        while len(taken) <= precision and all(taken):
            taken.append(self._interleave(part, undone))
        if not all(taken):
            return None
        pairs, rules = list(filter(None, taken)), self._verdict.rules
        with_part, without = [one.candidate for one in pairs], [one.reference for one in pairs]
        reference = Baseline(combine(without, without, rules.named), without[0].platform)
        timing = Timing(reference=reference, pairs=pairs)
        current = combine(with_part, with_part, rules.named)
        return self._effect_of(Comparison(current, with_part[0].platform, {}, rules, timing))

    def _interleave(self, part: Hunks, undone: Hunks) -> Pair | None:
        copies = self._copies
        with self._run(undone | part, undone) as sides:
            participants = []
            for side, test in sides:
                named = copies.named_as_on(side, replace(test, timed=True))
                participants.append(interleaving.Participant(side, named, copies.first.data))
                if self._why_sequential:
                    side.stop()
            run_launcher = interleaving.RunLauncher(self._why_sequential, participants[0].side)
            without, with_part = run_launcher.run(participants, self._measure)
            return Pair(with_part.data, without.data, not run_launcher.why_sequential)
        return None


def failing_metrics(comparison: Comparison) -> list[str]:
    """Return the metrics that a cause must account for: all exact, or all measured."""
    if not comparison.rules.policy.fails_verdict("regressed"):
        return []
    counted, measured = (stopping.regressed(comparison, exact=one) for one in (True, False))
    return [one for one in counted if not comparison.defers_to_timing(one)] or measured or counted


def find_culprits(
    trial: Trial, log: TrialLog, changes: Changes, why_sequential: str | None
) -> tuple[list[Culprit], SearchRecord]:
    """Search the diff for the hunks that failed the test, and return them with a record."""
    options = trial.options
    assert options.copy_side is not None
    verdict = log.comparison()
    read = changes.paths_read(log.inputs) if log.inputs else set()
    leads = [
        line.model_copy(update={"file": os.path.relpath(options.root / line.file, changes.root)})
        for line in (symptom.line for symptom in log.symptoms(verdict))
        if line
    ]
    suspects = Suspects(changes.hunks(read), leads, set(map(str, read)))
    ids = [trial.test.id, options.reference.test_id or trial.test.id]
    copies = Copies(trial, partial(options.copy_side, changes, ids), ids)

    def measure(launches: Sequence[Launch]) -> None:
        blocks, limit = log.prepare_run(launches, verdict, for_verdict=False)
        interleave(launches, blocks, limit * len(launches))

    if verdict.known[(names := failing_metrics(verdict))[0]].exact:
        search = Search(suspects, Counters(copies, verdict, names))
    else:
        guide = None
        metrics, known = verdict.metrics, verdict.known
        if risen := [n for n in metrics if known[n].exact and metrics[n].verdict == "regressed"]:
            guide = Counters(copies, verdict, risen)
        search = Search(suspects, Clock(copies, verdict, names, measure, why_sequential), guide)
    if (end := search.run()) == "does not run":
        log.note(f"the copy failed: {copies.error}")
    record = SearchRecord(
        end=end,
        since=changes.commit[:12],
        hunks=len(suspects.all),
        open_hunks=len(search.open),
        runs=copies.runs,
        seconds=rounded(copies.spent),
        other_differences=[] if search.causes else _other_differences(verdict),
    )
    return list(_culprits(search, suspects, end)), record


def _culprits(search: Search, suspects: Suspects, end: SearchEnd) -> Iterator[Culprit]:
    """Yield the confirmed hunks, largest cause first, or an unfinished search's best guess."""
    causes = sorted(search.causes, key=lambda cause: -cause.share)
    for number, cause in enumerate(causes):
        yield from (_culprit(hunk, number, cause) for hunk in suspects.ranked(cause.hunks))
    if not causes and end in ("out of budget", "unsure", "does not run"):
        candidates = suspects.ranked(search.open & suspects.likely)
        yield from (_culprit(hunk, 0, None) for hunk in candidates[:1])


def _culprit(hunk: Hunk, number: int, cause: Cause | None) -> Culprit:
    diff = [
        sign + redact(line.encode(errors="replace").decode().rstrip())[:_LONGEST_LINE]
        for sign, lines in (("-", hunk.removed), ("+", hunk.added))
        for line in lines[:_MOST_LINES]
    ]
    culprit = Culprit(path=hunk.path, line=hunk.line, confirmed=False, diff=diff, cause=number)
    if cause is None:
        return culprit
    effect = cause.effect
    return culprit.model_copy(
        update={
            "confirmed": True,
            "metric": cause.metric,
            "values": effect.judged or (effect.baseline, effect.value),
            "share": round(cause.share, 2),
        }
    )


def _other_differences(verdict: Comparison) -> list[str]:
    """List what is known to differ from the reference, besides the files."""
    found = list(verdict.workload_changes)
    for kind, baseline in verdict.baselines.items():
        if baseline:
            found += version_changes(baseline.entry, now := verdict.current, tuple(now.versions))
            found += baseline.platform.differences(key_platform(kind, verdict.platform))
    return list(dict.fromkeys(found))
