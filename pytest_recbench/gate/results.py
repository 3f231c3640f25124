"""The one way to a result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pytest_recbench.gate.comparison import Comparison
from pytest_recbench.gate.gaps import find_gaps
from pytest_recbench.gate.limits import check_limits, why_unchecked
from pytest_recbench.gate.verdicts import worst
from pytest_recbench.records.results import (
    BASELINES,
    BenchmarkResult,
    ComparedWith,
    Observations,
    TestOutcome,
    Unchecked,
    Verdict,
)


@dataclass(frozen=True)
class Evidence:
    """What a trial hands over: all that a result is made from, apart from how the test ends."""

    test_id: str
    comparison: Comparison
    observations: Observations = field(default_factory=Observations)
    compared_with: ComparedWith = BASELINES
    differences: Sequence[str] = ()
    """From its reference, besides those that the readings show."""


@dataclass(frozen=True)
class Ending:
    """How a test ended in pytest's eyes, once its teardown is over."""

    outcome: TestOutcome
    error: str | None = None
    """What went wrong besides the gate."""
    complete: bool = True
    """Whether the ranks got through the teardown, without which the figures are in doubt."""


def build_result(evidence: Evidence, ending: Ending | None = None) -> BenchmarkResult:
    """Without an `ending`, the outcome is the gate's own, which is what the test is failed by."""
    comparison, seen = evidence.comparison, evidence.observations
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
        if policy.fails_gap(why.gap, evidence.compared_with)
    }
    if policy.fails_limit():
        faults |= {name: rules.allowing_limit(name) for name in broken}
    failing = [name for name, permission in faults.items() if permission is None]
    if ending is None:
        # A model that does not fit has no figures to trust or to store, whatever the options.
        ending = Ending("failed" if failing or seen.overflow else "passed")
    observed = {**dict(seen), "notes": [*seen.notes, *comparison.notes()]}
    return BenchmarkResult(
        **entry.conditions(),
        **observed,
        id=evidence.test_id,
        device=platform.device,
        world_size=platform.world_size,
        platform=platform,
        compared_with=evidence.compared_with,
        verdict="regressed" if seen.overflow or broken else _verdict(comparison, unchecked),
        outcome=ending.outcome,
        failing=failing,
        allowed={name: permission for name, permission in faults.items() if permission},
        unchecked=unchecked,
        limits=limits,
        differences=[*evidence.differences, *comparison.differences()],
        error=ending.error,
        complete=ending.complete,
        gate=comparison.own_rules.gate,
        metrics=metrics,
        profile=entry.profile,
    )


def _verdict(comparison: Comparison, unchecked: Mapping[str, Unchecked]) -> Verdict:
    metrics, known = comparison.metrics, comparison.known
    found = worst(metrics.values())
    if found != "regressed" and any(one.gap == "missing" for one in unchecked.values()):
        return "incomparable"
    if found == "improved" and "step_time" in metrics and not comparison.platform.simulated:
        gains = [known[n] for n, one in metrics.items() if one.verdict == "improved" and one.gated]
        if not any(one.memory or not one.exact for one in gains):
            return "unchanged"
    return found
