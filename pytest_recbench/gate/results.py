"""Building each benchmark's result, and the run's report.

The report accounts for every expected benchmark: it is checked, allowed, or missing.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from pytest_recbench.gate.allowances import Allowance, allowance_for_whole_test
from pytest_recbench.gate.comparison import Comparison
from pytest_recbench.gate.policy import Policy
from pytest_recbench.gate.unchecked import check_limits, find_gaps, why_unchecked
from pytest_recbench.gate.verdicts import worst
from pytest_recbench.ids import function_of
from pytest_recbench.records.results import (
    BASELINES,
    GONE,
    REPORT_FORMAT,
    BenchmarkResult,
    ComparedWith,
    Missing,
    Observations,
    Ranking,
    Report,
    TestOutcome,
    Unchecked,
    Verdict,
    Waiver,
)
from pytest_recbench.units import plural

_STRICT = "--recbench-strict: "
_UNCHECKED = "not checked: "


@dataclass(frozen=True)
class TrialResult:
    """Everything from a trial that a result is built from, apart from how the test ends."""

    test_id: str
    comparison: Comparison
    observations: Observations = field(default_factory=Observations)
    compared_with: ComparedWith = BASELINES
    differences: Sequence[str] = ()
    """Differences from the reference, besides those that the readings show."""


@dataclass(frozen=True)
class Ending:
    """A test's outcome in pytest, after its teardown."""

    outcome: TestOutcome
    error: str | None = None
    """What went wrong besides the gate."""
    complete: bool = True
    """Whether the ranks got through the teardown, without which the figures are in doubt."""


def build_result(trial_result: TrialResult, ending: Ending | None = None) -> BenchmarkResult:
    """Build a benchmark's result. Without an `ending`, the gate alone decides its outcome."""
    comparison, seen = trial_result.comparison, trial_result.observations
    entry, platform, metrics = comparison.current, comparison.platform, comparison.metrics
    rules, policy = comparison.rules, comparison.rules.policy
    unchecked, limits = find_gaps(comparison, seen), check_limits(comparison)
    for name in limits:
        if limits[name].kept is None:
            unchecked[name] = why_unchecked(name, comparison, seen)
    broken = [name for name, limit in limits.items() if limit.kept is False]
    faults = {
        name: rules.allowing_change(name, one)
        for name, one in metrics.items()
        if one.gated and policy.fails_verdict(one.verdict)
    }
    faults |= {
        name: rules.allowing_gap(name, why.gap, taken=name in metrics)
        for name, why in unchecked.items()
        if policy.fails_gap(why.gap, trial_result.compared_with)
    }
    if policy.fails_limit():
        faults |= {name: rules.allowing_limit(name) for name in broken}
    failing = [name for name, waiver in faults.items() if waiver is None]
    if ending is None:
        # A model that does not fit has no figures to trust or to store, whatever the options.
        ending = Ending("failed" if failing or seen.overflow else "passed")
    observed = {**dict(seen), "notes": [*seen.notes, *comparison.notes()]}
    return BenchmarkResult(
        **entry.conditions(),
        **observed,
        id=trial_result.test_id,
        device=platform.device,
        world_size=platform.world_size,
        platform=platform,
        compared_with=trial_result.compared_with,
        verdict="regressed" if seen.overflow or broken else _verdict(comparison, unchecked),
        outcome=ending.outcome,
        failing=failing,
        allowed={name: waiver for name, waiver in faults.items() if waiver},
        unchecked=unchecked,
        limits=limits,
        differences=[*trial_result.differences, *comparison.differences()],
        error=ending.error,
        complete=ending.complete,
        gate=comparison.own_rules.gate,
        tolerance=dict(rules.tolerance),
        metrics=metrics,
        profile=entry.profile,
    )


def _verdict(comparison: Comparison, unchecked: Mapping[str, Unchecked]) -> Verdict:
    """Return the overall verdict. If timed, `improved` needs a measured or a memory gain."""
    metrics, known = comparison.metrics, comparison.known
    found = worst(metrics.values())
    if found != "regressed" and any(one.gap == "missing" for one in unchecked.values()):
        return "incomparable"
    if found == "improved" and "step_time" in metrics and not comparison.platform.simulated:
        gains = [known[n] for n, one in metrics.items() if one.verdict == "improved" and one.gated]
        if not any(one.memory or not one.exact for one in gains):
            return "unchanged"
    return found


@dataclass(frozen=True)
class RunFacts:
    """What the report needs to know about a run, besides its results."""

    expected: Mapping[str, str] = field(default_factory=dict)
    """The selected benchmarks that the baselines or the paired revision have.

    Each maps to the reason to report if it gives no result.
    """
    orphans: Sequence[str] = ()
    """The baselines whose test is gone."""
    optional: Collection[str] = ()
    """The expected or orphaned tests that only a strict run requires, as for lack of devices."""
    deselected: Sequence[str] = ()
    failed: Sequence[str] = ()
    """Every test that failed, whether it is a benchmark or not."""
    no_result: Mapping[str, str] = field(default_factory=dict)
    allowances: Sequence[Allowance] = ()
    errors: Sequence[str] = ()
    notes: Sequence[str] = ()
    rankings: Sequence[Ranking] = ()
    compared_with: ComparedWith = BASELINES
    time: datetime | None = None
    finished: bool = True


def build_report(
    results: Sequence[BenchmarkResult], policy: Policy, facts: RunFacts | None = None
) -> Report:
    """Build the run's report, with its missing benchmarks and the errors that fail it."""
    facts = facts or RunFacts()
    missing = {}
    for test_id, reason in _missing(results, policy, facts):
        allowance = allowance_for_whole_test(facts.allowances, test_id)
        is_required = policy.strict or (policy.enforces and test_id not in facts.optional)
        missing[test_id] = Missing(
            reason=reason,
            allowed_by=allowance.waiver if allowance else None,
            fails=is_required and not allowance,
        )
    ids = {result.id for result in results}
    used = [one for result in results for one in result.allowed.values()]
    used += [one.allowed_by for one in missing.values() if one.allowed_by]
    errors = list(facts.errors)
    failing = [one for one in missing.values() if one.fails]
    if any(one.reason == GONE for one in failing):
        errors.append(f"{_UNCHECKED}there are baselines whose test is gone")
    if count := sum(one.reason != GONE for one in failing):
        errors.append(f"{_UNCHECKED}{plural(count, 'benchmark')}")
    if policy.strict:
        errors += [_STRICT + one for one in _strict_errors(results, missing, policy, facts)]
    return Report(
        format=REPORT_FORMAT,
        benchmarks=list(results),
        versus=list(facts.rankings),
        compared_with=facts.compared_with,
        orphans=list(facts.orphans),
        missing=missing,
        failed_otherwise=[test_id for test_id in facts.failed if test_id not in ids],
        no_result=dict(facts.no_result),
        strict=policy.strict,
        counters_only=policy.mode == "counters",
        allowances=[one.waiver for one in facts.allowances],
        notes=[
            *facts.notes,
            *_unused_allowance_notes(facts.allowances, used, [*ids, *facts.no_result, *missing]),
        ],
        errors=errors,
        time=facts.time,
        finished=facts.finished,
    )


def own_errors(report: Report) -> list[str]:
    """Return the errors of the run itself, which `build_report` cannot derive from its results."""
    return [error for error in report.errors if not error.startswith((_STRICT, _UNCHECKED))]


def _missing(
    results: Sequence[BenchmarkResult], policy: Policy, facts: RunFacts
) -> Iterator[tuple[str, str]]:
    """Yield the id of each benchmark that escaped the gate, with the reason."""
    # A test that failed needs no second mention.
    settled = {*facts.failed, *(result.id for result in results)}
    expected = {**facts.expected, **dict.fromkeys(facts.orphans, GONE)}
    if policy.strict and not (results or expected):
        # A strict run that gates nothing fails. List its skips, so that allowances can cover them.
        expected = dict(facts.no_result)
    for test_id, reason in expected.items():
        if test_id not in settled:
            skip = facts.no_result.get(test_id)
            yield test_id, reason if skip is None else f"it was skipped: {skip}"
    for result in results:
        # Besides a marker, a plugin that quarantines flaky tests can rewrite an outcome.
        if (result.failing or result.overflow) and result.outcome != "failed":
            yield result.id, f"it ended as {result.outcome}, which hid that the gate fails it"


def _strict_errors(
    results: Sequence[BenchmarkResult],
    missing: Mapping[str, Missing],
    policy: Policy,
    facts: RunFacts,
) -> Iterator[str]:
    yield from _unread_sweep_errors(results, facts)
    # A paired revision cannot be expected to have a project's first benchmark.
    accounted = any(r.was_checked or r.allowed or r.compared_with.paired for r in results)
    if not facts.finished:
        yield "the run did not finish"
    elif not (accounted or missing or (policy.updating and results)):
        yield "this run gated no benchmark"


def _unread_sweep_errors(results: Sequence[BenchmarkResult], facts: RunFacts) -> Iterator[str]:
    """Yield an error for each swept setting that no variant of a test reads.

    Some variants may rightly ignore a setting, as a barrier ignores `size`.
    """
    partly_run = {function_of(test_id) for test_id in (*facts.deselected, *facts.no_result)}
    variants = defaultdict(list)
    for result in results:
        function = function_of(result.id)
        if function not in partly_run and not allowance_for_whole_test(facts.allowances, result.id):
            variants[function].append(set(result.unread_sweeps))
    for function, unread in variants.items():
        for name in sorted(set.intersection(*unread) if len(unread) > 1 else ()):
            yield (
                f"{function} sweeps {name} and never reads it, so its variants are all the same. "
                f"Read recbench.settings.{name}, or drop the sweep"
            )


def _unused_allowance_notes(
    allowances: Sequence[Allowance], used: Sequence[Waiver], ids: Sequence[str]
) -> Iterator[str]:
    for allowance in allowances:
        if allowance.waiver not in used:
            matched = any(map(allowance.matches, ids))
            what = "let nothing through" if matched else "matches no benchmark of this run"
            yield f"the allowance of {allowance.waiver} {what}"
