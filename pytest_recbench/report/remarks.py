"""Remarks on a result or a run, and advice on allowances, which all forms of report share."""

import math
import shlex
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import get_args

from pytest_recbench.gate.allowances import OPTION, TRAILER, as_word, exact_pattern, worsening
from pytest_recbench.records.baselines import metric_of, metrics_of
from pytest_recbench.records.metrics import METRICS, PHASE, Metric
from pytest_recbench.records.results import BenchmarkResult, MetricResult, Report, Verdict
from pytest_recbench.report.wording import (
    broken_limit,
    grouped_gaps,
    movement,
    shown_metrics,
)
from pytest_recbench.units import percent, plural, quantity

_USUAL_CYCLE = 8
"""Slow steps this frequent are part of the typical time, and are no news."""
_ROUND_TO = 5


def worst_first(results: Sequence[BenchmarkResult]) -> list[BenchmarkResult]:
    return sorted(
        results,
        key=lambda result: (not needs_attention(result), get_args(Verdict).index(result.verdict)),
    )


def failed_despite_verdict(result: BenchmarkResult) -> bool:
    """Return whether a test failed without a regression, as under strict or in its teardown."""
    failed = result.outcome == "failed" if result.outcome else not result.complete
    return failed and result.verdict != "regressed"


def is_allowed(result: BenchmarkResult) -> bool:
    """Return whether a test passes only because of an allowance."""
    return bool(result.allowed) and result.outcome == "passed"


def needs_attention(result: BenchmarkResult) -> bool:
    return result.verdict in ("regressed", "incomparable") or failed_despite_verdict(result)


def tally(results: Sequence[BenchmarkResult], updated: Collection[str]) -> str:
    def label(result: BenchmarkResult) -> str:
        is_passed = result.verdict == "regressed" and result.outcome == "passed"
        is_accepted = is_passed and result.id in updated
        return "regressed and accepted as the new baseline" if is_accepted else result.verdict

    counts = Counter(map(label, results))
    text = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    if failed := sum(map(failed_despite_verdict, results)):
        text += f"; {failed} failed"
    if allowed := sum(map(is_allowed, results)):
        text += f"; {allowed} of them allowed"
    return f"{text} (simulated)" if any(result.platform.simulated for result in results) else text


def own_figures(result: BenchmarkResult) -> Iterator[str]:
    """Yield the figures that have no column: the end of a step, phases, recorded ones, limits."""

    def figure(name: str, metric: MetricResult) -> str:
        change = f" ({percent(metric.change)})" if metric.change else ""
        return f"{name.removeprefix(PHASE)} {quantity(metric.value, metric.unit)}{change}"

    metrics = shown_metrics(result)
    if result.step_ends_with:
        yield f"a step ends with {result.step_ends_with}"
    if phases := [figure(n, one) for n, one in metrics.items() if n.startswith(PHASE)]:
        yield f"phases: {', '.join(phases)}"
    if recorded := [figure(n, one) for n, one in metrics.items() if one.recorded]:
        yield f"recorded: {', '.join(recorded)}"
    if kept := {name: limit for name, limit in result.limits.items() if limit.kept}:
        limits = (
            f"{name} at {'least' if one.is_floor else 'most'} {quantity(one.value, one.unit)}"
            for name, one in kept.items()
        )
        yield f"limits kept: {', '.join(limits)}"


def remarks(result: BenchmarkResult) -> Iterator[str]:
    if result.error:
        yield f"the test failed after its benchmark: {result.error.splitlines()[0]}"
    yield from result.differences
    said_below = {"; ".join(one.detail) for one in result.metrics.values()}
    said_below |= set(result.unavailable.values())
    for gap, reason, names in grouped_gaps(result, result.unchecked):
        if gap == "excused" and reason not in (result.not_timed, *said_below):
            yield f"{names} not gated: {reason}"
        elif gap == "missing" and reason not in said_below:
            yield f"not checked: {names}: {reason}"
    allowed: dict[str, list[str]] = {}
    for name, waiver in result.allowed.items():
        allowed.setdefault(str(waiver), []).append(name)
    for source, group in allowed.items():
        yield f"{', '.join(group)} allowed by {source}"
    gaps = [name for name in result.failing if name in result.unchecked]
    if gaps and result.outcome == "failed":
        yield f"fails, since it could not check {', '.join(gaps)}"
    if result.overflow:
        yield "; ".join(map(str.strip, result.overflow.splitlines()))
    yield from (broken_limit(name, result) for name in result.broken_limits)
    incomparable: dict[str, list[str]] = {}
    known = metrics_of(result.metrics)
    for name, definition in known.items():
        metric = result.metrics[name]
        if metric.verdict == "incomparable":
            incomparable.setdefault("; ".join(metric.detail), []).append(name)
        elif name == "mean_step_time" and mean_equals_step_time(result):
            continue
        elif _is_worth_a_line(definition, metric, simulated=bool(result.platform.simulated)):
            verdict = metric.verdict if metric.gated else "not gated"
            yield "; ".join([f"{verdict}: {movement(name, metric)}", *metric.detail[:2]])
    for why, group in incomparable.items():
        kinds = {"counters" if known[name].exact else "time and memory" for name in group}
        yield f"incomparable ({', '.join(sorted(kinds))}): {why}"
    for name, seen in result.unstable.items():
        yield f"{name} differs between launches ({seen}); seed the step for a closer check"
    unavailable: dict[str, list[str]] = {}
    for name, why in result.unavailable.items():
        unavailable.setdefault(why, []).append(name)
    for why, group in unavailable.items():
        yield f"{', '.join(group)} not measured: {why}"
    if (recompiles := result.metrics.get("recompiles")) and recompiles.value:
        yield f"{plural(int(recompiles.value), 'recompile')}{_guard(recompiles)}"
    if (mean := result.metrics.get("mean_step_time")) and mean.stalls and mean.stalls.period:
        stalls = mean.stalls
        if (stalls.period or 0) > _USUAL_CYCLE:
            yield f"a stall of {quantity(stalls.seconds, 's')} every {stalls.period} steps"
    if overlap := result.overlap:
        alone = ", ".join(f"{name} {quantity(time, 's')}" for name, time in overlap.alone.items())
        together = quantity(overlap.together, "s")
        yield f"alone {alone}; together {together}: {overlap.share:.0%} overlap"
    yield from own_figures(result)
    yield from result.notes


def _guard(recompiles: MetricResult) -> str:
    guards = [guard for site in recompiles.sites for guard in site.parts if guard]
    return f", first for the guard {guards[0]}" if guards else "; TORCH_LOGS=recompiles says why"


def mean_equals_step_time(result: BenchmarkResult) -> bool:
    """Return whether `mean_step_time` only repeats `step_time`, as it does without stalls."""
    typical, mean = result.metrics.get("step_time"), result.metrics.get("mean_step_time")
    if not (typical and mean) or (typical.verdict, typical.gated) != (mean.verdict, mean.gated):
        return False
    return typical.value == mean.value or typical.change == mean.change


def how_timed(results: Sequence[BenchmarkResult]) -> list[str]:
    """Say what was timed against a baseline's commit, and what was not timed."""
    commits = Counter(result.timed_against for result in results if result.timed_against)
    reasons = Counter(result.not_timed for result in results if result.not_timed)
    return [
        *(f"{count} timed beside the baseline's commit {name}" for name, count in commits.items()),
        *(f"{count} not timed: {reason}" for reason, count in reasons.items()),
    ]


def _is_worth_a_line(definition: Metric, metric: MetricResult, *, simulated: bool) -> bool:
    if metric.verdict in ("new", "unchanged") or (
        metric.verdict == "inconclusive" and not metric.gated
    ):
        return False
    return metric.gated or definition.exact or (simulated and definition.name == "step_time")


def allowances_for(result: BenchmarkResult) -> list[str]:
    """Return the narrowest allowances that would let this test pass."""
    pattern = exact_pattern(result.id)
    if sum(name in result.unchecked for name in result.failing) > 1:
        return [pattern]
    bounds: dict[str, float] = {}
    for name in result.failing:
        leader = METRICS[name].tolerance_from if name in METRICS else None
        if name in result.unchecked or name in result.broken_limits:
            bounds[name] = math.inf
        elif leader in result.failing and leader not in result.unchecked:
            bounds[leader] = max(bounds.get(leader, 0), _bound(name, result.metrics[name]))
        else:
            bounds[name] = max(bounds.get(name, 0), _bound(name, result.metrics[name]))
    return [
        f"{pattern} {as_word(name)}" + (f" +{bound:.0f}%" if math.isfinite(bound) else "")
        for name, bound in bounds.items()
    ]


def _bound(name: str, metric: MetricResult) -> float:
    """Return the percentage to allow: the interval's far end, so that the next run fits too."""
    definition = metric_of(name, metric)
    worst = max(map(definition.worsening, metric.interval or ()), default=math.inf)
    worst = max(worst, worsening(name, metric))
    if math.isinf(worst):
        return worst
    return _ROUND_TO * math.ceil(100 * (worst + definition.jitters * 0.01) / _ROUND_TO - 1e-9)


def how_to_allow(allowances: Sequence[str], *, by_commit: bool) -> list[str]:
    """Say how to give allowances: in a commit if paired with a revision, or else as options."""
    if by_commit:
        lines = [f"    {TRAILER}: {text}" for text in allowances]
        return ["If this is intended, put this in the message of a commit of the change:", *lines]
    options = shlex.join(word for text in allowances for word in (OPTION, text))
    return [f"To let it through once, add: {options.replace(f'{OPTION} ', f'{OPTION}=')}"]


def headline(report: Report, updated: Collection[str] = ()) -> str:
    """Count the verdicts, and say if the run failed or left benchmarks unchecked.

    `updated` has the ids of the benchmarks whose baselines the run has written.
    """
    parts = [tally(report.benchmarks, updated) or "no benchmarks"]
    if report.missing:
        allowed = all(missing.allowed_by for missing in report.missing.values())
        parts.append(f"{len(report.missing)} not checked{' (allowed)' * allowed}")
    if report.errors or report.failed_otherwise:
        parts.append("the run failed")
    return "; ".join(parts)


def run_problems(report: Report) -> Iterator[str]:
    """Yield what went wrong with the run, which its verdicts do not show."""
    if not report.finished:
        yield "The run was interrupted, so benchmarks may be missing."
    if failed := report.failed_otherwise:
        more = " and more" if len(failed) > 5 else ""
        names = ", ".join(failed[:5])
        yield f"{plural(len(failed), 'test')} failed without a verdict: {names}{more}"
    yield from report.errors


def account_lines(report: Report) -> Iterator[str]:
    """Yield the benchmarks that have no verdict, and how to get past those that fail the run."""
    for test_id, missing in report.missing.items():
        allowed = f"; allowed by {missing.allowed_by}" if missing.allowed_by else ""
        yield f"not checked: {test_id}: {_first_line(missing.reason)}{allowed}"
    mentioned = {*report.missing, *report.failed_otherwise}
    for test_id, reason in report.no_result.items():
        if test_id not in mentioned:
            yield f"skipped: {test_id}: {_first_line(reason)}"
    yield from report.notes
    if failing := [test_id for test_id, missing in report.missing.items() if missing.fails]:
        by_commit = report.compared_with.kind == "revision"
        yield from how_to_allow(list(map(exact_pattern, failing)), by_commit=by_commit)
    if report.orphans:
        yield "--recbench-prune, on these devices, removes the baselines whose test is gone."
    if not report.compared_with.paired and set(failing) - set(report.orphans):
        yield "To remove the baseline of a test that stays skipped, allow it and prune in one run."


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0]
