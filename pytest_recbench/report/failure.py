"""The message of a test that the gate fails."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pytest_recbench.gate.allowances import exact_pattern
from pytest_recbench.records.baselines import metric_of
from pytest_recbench.records.platform import Platform
from pytest_recbench.records.results import BenchmarkResult
from pytest_recbench.report import culprits
from pytest_recbench.report.allowing import allowances_for, how_to_allow
from pytest_recbench.report.remarks import is_just_typical
from pytest_recbench.report.wording import (
    broken_limit,
    grouped_gaps,
    movement,
    printable,
    sharper_answer,
)
from pytest_recbench.units import percent

_MOST_LINES = 12
_MOST_TRAILERS = 3


@dataclass(frozen=True)
class BaselineHelp:
    """Where the baselines were looked for, and the commands that would replace them."""

    folder: Path
    platforms: Sequence[Platform]
    update_command: str
    accept_command: str | None


def failure_message(result: BenchmarkResult, help_: BaselineHelp) -> str:
    if result.overflow:
        return printable(
            f"{result.overflow}\n\non {result.platform}\n\n"
            "Shard its tables further, shrink them or the batch, or use more devices."
        )
    advice, gaps = _advice(result, help_), list(_gaps(result))
    findings = [*_limits(result), *map(partial(_movement, result), _failing_comparisons(result))]
    room = _MOST_LINES - len(advice) - len(gaps) - bool(result.diagnosis)
    hunks = culprits.described(result, room - min(2, len(findings)))
    is_proven = any(culprit.confirmed for culprit in result.culprits)
    where = [f"{'effect' if is_proven else 'why'}: {line}" for line in result.diagnosis[:1]]
    findings = _fitted(result, findings, room - len(hunks))
    lines = [*hunks, *where, *findings, *gaps] if is_proven else [*findings, *gaps, *hunks, *where]
    return printable("\n".join([*lines, *advice]))


def _fitted(result: BenchmarkResult, findings: list[str], room: int) -> list[str]:
    """Name the metrics that have no room in one line, or fill what is left with details."""
    names = _failing_comparisons(result)
    if len(findings) > max(2, room):
        kept, limits = findings[: max(1, room - 1)], len(findings) - len(names)
        rest = [*findings[len(kept) : limits]]
        for name in names[max(0, len(kept) - limits) :]:
            change = result.metrics[name].change
            rest.append(f"{name} {percent(change)}" if change else name)
        return [*kept, f"also: {', '.join(rest)}"]
    lines, spare = findings[: len(findings) - len(names)], max(0, room - len(findings))
    for name in names:
        details = result.metrics[name].detail[:spare]
        lines += [_movement(result, name), *(f"    {line}" for line in details)]
        spare -= len(details)
    return lines


def _advice(result: BenchmarkResult, help_: BaselineHelp) -> list[str]:
    """Say what it was compared with, and what to type next."""
    context = [f"on {result.platform}", *result.differences, *result.notes]
    gaps = {result.unchecked[name].gap for name in result.failing if name in result.unchecked}
    verdicts = {result.metrics[name].verdict for name in _failing_comparisons(result)}
    paired = result.compared_with.paired
    if paired:
        context[0] += f", against {result.compared_with}"
    elif result.timed_against:
        context[0] += f", against the baseline's commit {result.timed_against}"
    elif "new" in gaps:
        present = "; ".join(dict.fromkeys(map(str, help_.platforms))) or "none"
        context += [f"searched {help_.folder}", f"platforms there: {present}"]
    lines = ["; ".join(context)]
    if "inconclusive" in verdicts:
        lines.append(sharper_answer(result))
    is_untimed = "step_time" in result.unavailable
    if is_untimed and gaps:
        lines.append("To check the counters alone, add --recbench-gate counters.")
    lines += way_out(result, most=_MOST_TRAILERS)
    # No baseline makes up for a broken limit.
    beyond_a_limit = not set(result.failing).isdisjoint(result.broken_limits)
    if (verdicts or (gaps and not is_untimed)) and not (paired or beyond_a_limit):
        lines.append(f"To accept this as the baseline: {help_.update_command}")
        if help_.accept_command:
            lines.append(f"Or, without running it again: {help_.accept_command}")
    return lines


def way_out(result: BenchmarkResult, most: float = math.inf) -> list[str]:
    """Say how to allow the failure. In place of more than `most` trailers, one covers the test."""
    by_commit, allowances = result.compared_with.kind == "revision", allowances_for(result)
    if by_commit and len(allowances) > most:
        allowances = [exact_pattern(result.id)]
    return how_to_allow(allowances, by_commit=by_commit) if result.failing else []


def _failing_comparisons(result: BenchmarkResult) -> list[str]:
    """List those that fail against their baseline: counters first, since they are certain."""
    names = [
        name
        for name, metric in result.metrics.items()
        if name in result.failing
        and name not in result.unchecked
        and metric.gated
        and metric.verdict in ("regressed", "inconclusive")
    ]
    if "step_time" in names and is_just_typical(result):
        names = [name for name in names if name != "mean_step_time"]
    return sorted(names, key=lambda name: not metric_of(name, result.metrics[name]).exact)


def _limits(result: BenchmarkResult) -> list[str]:
    return [broken_limit(name, result) for name in result.broken_limits if name in result.failing]


def _movement(result: BenchmarkResult, name: str) -> str:
    return f"{result.metrics[name].verdict}: {movement(name, result.metrics[name])}"


def _gaps(result: BenchmarkResult) -> Iterator[str]:
    for gap, reason, names in grouped_gaps(result, result.failing):
        if gap == "new":
            yield f"new, under --recbench-strict: {names}: {reason}"
        else:
            yield f"not checked: {names}: {reason}"
