"""The message of a failed test: its cause, what got worse, and what to type next."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path

from pytest_recbench.gate.allowances import exact_pattern
from pytest_recbench.records.baselines import metric_of
from pytest_recbench.records.platform import Platform
from pytest_recbench.records.results import BenchmarkResult, Culprit, Report
from pytest_recbench.report.remarks import allowances_for, how_to_allow, mean_equals_step_time
from pytest_recbench.report.wording import (
    broken_limit,
    grouped_gaps,
    movement,
    printable,
    sharper_answer,
)
from pytest_recbench.units import percent, plural, quantity

_GO_ON = "--recbench-culprits unbounded goes on"
_NOT_CONFIRMED = {
    "out of budget": f"a guess, as the budget ended before it was confirmed; {_GO_ON}",
    "unsure": "undoing it seemed to help, but not beyond the noise",
    "does not run": "not measured: the benchmark does not run without it, or not in a copy",
}
_PLACES = 3
_MOST_LINES = 12
_MOST_TRAILERS = 3


def causes(result: BenchmarkResult) -> list[list[Culprit]]:
    """Return each cause's hunks, which were undone together."""
    return [list(hunks) for _, hunks in groupby(result.culprits, lambda one: one.cause)]


def headline(result: BenchmarkResult, hunks: Sequence[Culprit]) -> str:
    first, places = hunks[0], ", ".join(f"{one.path}:{one.line}" for one in hunks[:_PLACES])
    places += f" and {len(hunks) - _PLACES} more" if hunks[_PLACES:] else ""
    assert result.search is not None
    if not (first.metric and first.values):
        count = result.search.open_hunks
        among = f", the likeliest of {count:,} hunks" if count > 1 else ""
        return f"suspect: {places}{among} ({_NOT_CONFIRMED[result.search.end]})"
    metric = result.metrics[first.metric]
    without, having = (quantity(value, metric.unit) for value in first.values)
    restored = "the sharding plan"
    if not metric.shardings:
        restored = f"{first.metric} {having} → {without}, {first.share:.0%} of the regression"
    undoing = "undoing them together" if hunks[1:] else "undoing it"
    return f"cause: {places} ({undoing} restores {restored})"


def conclusion(result: BenchmarkResult) -> list[str]:
    """Say what the search has shown, where its culprits do not."""
    search = result.search
    if search is None or search.end == "explained":
        return []
    if result.culprits:
        is_cut_short = search.end != "no further cause" and result.culprits[0].confirmed
        return ["the rest was not traced to a hunk"] if is_cut_short else []
    diff = f"the diff from {search.since}"
    if search.end == "spread":
        return [f"no single hunk of {diff} was shown to cause it; it may be spread over many"]
    others = "; ".join(search.other_differences)
    others = others and f"; what else differs: {others}"
    if search.end != "no further cause":
        return [f"no hunk of {diff} was shown to cause it, in {plural(search.runs, 'run')}{others}"]
    why = f"undoing its {plural(search.hunks, 'hunk')} does not help" if search.hunks else ""
    others = others or "; look at variables, data, ignored files, libraries and the machine"
    return [f"the cause is not in {diff} ({why or 'it is empty'}){others}"]


def excerpt(hunk: Culprit, room: int) -> list[str]:
    """Return at most `room` lines of a hunk: the first of what it removes and of what it adds."""
    removed, added = ([one for one in hunk.diff if one[0] == sign and one[1:]] for sign in "-+")
    removed = removed[: max(room // 2, room - len(added))]
    lines = [*removed, *added[: max(0, room - len(removed))]]
    code = textwrap.dedent("\n".join(line[1:].expandtabs(4) for line in lines)).split("\n")
    return [f"    {line[0]} {text}" for line, text in zip(lines, code, strict=False)]


def described(result: BenchmarkResult, room: int) -> list[str]:
    """Describe the culprits in about `room` lines. Every cause gets its headline."""
    found, ending = causes(result), conclusion(result)
    each = max(0, room - len(ending)) // max(1, len(found)) - 1
    lines = []
    for hunks in found:
        lines += [headline(result, hunks), *excerpt(hunks[0], max(0, each))]
    return [*lines, *ending]


def annotations(report: Report) -> Iterator[str]:
    """Yield GitHub's workflow commands that mark each culprit's line in the pull request."""
    for result in report.benchmarks:
        for hunks in causes(result):
            text = _escaped(f"{result.id}: {headline(result, hunks)}")
            for hunk in hunks:
                level = "error" if hunk.confirmed else "warning"
                file = _escaped(hunk.path).replace(":", "%3A").replace(",", "%2C")
                yield f"::{level} file={file},line={hunk.line},title=recbench::{text}"


def _escaped(text: str) -> str:
    return printable(text).replace("%", "%25").replace("\n", "%0A")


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
    hunks = described(result, room - min(2, len(findings)))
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
    if "step_time" in names and mean_equals_step_time(result):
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
