"""The message of a test that the gate fails."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_recbench.records.baselines import metric_of
from pytest_recbench.records.platform import Platform
from pytest_recbench.records.results import BenchmarkResult
from pytest_recbench.report.allowing import allowances_for, how_to_allow
from pytest_recbench.report.wording import (
    broken_limit,
    grouped_gaps,
    movement,
    printable,
    sharper_answer,
)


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
    lines = list(failure_lines(result))
    if result.diagnosis:
        lines += ["", f"why: {result.diagnosis[0]}", *(f"     {x}" for x in result.diagnosis[1:])]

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
    lines += ["", *context, ""]
    if "inconclusive" in verdicts:
        lines.append(sharper_answer(result))
    is_untimed = "step_time" in result.unavailable
    if is_untimed and gaps:
        lines.append("To check the counters alone, add --recbench-gate counters.")
    lines += way_out(result)
    # No baseline makes up for a broken limit.
    beyond_a_limit = not set(result.failing).isdisjoint(result.broken_limits)
    if (verdicts or (gaps and not is_untimed)) and not (paired or beyond_a_limit):
        commands = filter(None, [help_.update_command, help_.accept_command])
        lines.append("To accept this as the baseline:")
        lines.append(textwrap.indent("\nor\n".join(commands), "    "))
    return printable("\n".join(lines).strip())


def way_out(result: BenchmarkResult) -> list[str]:
    by_commit = result.compared_with.kind == "revision"
    return how_to_allow(allowances_for(result), by_commit=by_commit) if result.failing else []


def _failing_comparisons(result: BenchmarkResult) -> list[str]:
    """Those that fail against their baseline, and not only for a limit."""
    return [
        name
        for name, metric in result.metrics.items()
        if name in result.failing
        and name not in result.unchecked
        and metric.gated
        and metric.verdict in ("regressed", "inconclusive")
    ]


def failure_lines(result: BenchmarkResult) -> Iterator[str]:
    """What the gate fails the test for: counters first, since they are certain."""
    yield from (broken_limit(n, result) for n in result.broken_limits if n in result.failing)
    compared = _failing_comparisons(result)
    for name in sorted(compared, key=lambda name: not metric_of(name, result.metrics[name]).exact):
        metric = result.metrics[name]
        yield f"{metric.verdict}: {movement(name, metric)}"
        yield from (f"    {line}" for line in metric.detail)
    for gap, reason, names in grouped_gaps(result, result.failing):
        if gap == "new":
            yield f"new, under --recbench-strict: {names}: {reason}"
        else:
            yield f"not checked: {names}: {reason}"
