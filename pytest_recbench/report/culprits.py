"""The hunks that caused a failure, in words."""

import textwrap
from collections.abc import Iterator, Sequence
from itertools import groupby

from pytest_recbench.records.results import BenchmarkResult, Culprit, Report
from pytest_recbench.report.wording import printable
from pytest_recbench.units import plural, quantity

_GO_ON = "--recbench-culprits unbounded goes on"
_NOT_CONFIRMED = {
    "out of budget": f"the budget ended before undoing it alone was measured; {_GO_ON}",
    "unsure": "undoing it seemed to help, but not beyond the noise",
    "does not run": "not measured: the benchmark does not run without it, or not in a copy",
}
_PLACES = 3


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
    if search.end != "no further cause":
        return [f"no hunk of {diff} was shown to cause it, in {plural(search.runs, 'run')}"]
    why = f"undoing its {plural(search.hunks, 'hunk')} does not help" if search.hunks else ""
    others = "look at variables, data, ignored files, libraries and the machine"
    if search.other_differences:
        others = f"what else differs: {'; '.join(search.other_differences)}"
    return [f"the cause is not in {diff} ({why or 'it is empty'}); {others}"]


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
