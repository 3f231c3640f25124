"""A report for a pull-request comment or a job summary."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from pytest_recbench.records.results import BenchmarkResult, Report
from pytest_recbench.report import failure, rankings, table
from pytest_recbench.report.failure import way_out
from pytest_recbench.report.remarks import (
    account_lines,
    headline,
    how_timed,
    needs_attention,
    own_figures,
    remarks,
    run_problems,
    worst_first,
)
from pytest_recbench.report.table import cells
from pytest_recbench.report.wording import printable
from pytest_recbench.units import plural

_ROOM = 9_000
"""For each of seven parts: GitHub refuses a comment of more than 65,536 characters."""
_HUNK_LINES = 16
_COLUMNS = ("step", "change", "95% interval", "memory", "counters")


def render(report: Report, updated: Collection[str] = ()) -> str:
    results = worst_first(report.benchmarks)
    names = table.short_names([result.id for result in results])
    lines = [f"### recbench: {headline(report, updated)}", ""]
    for against, platform in dict.fromkeys(
        (r.compared_with.name, str(r.platform)) for r in results
    ):
        lines += [f"Against {_code(against)}, on {_code(platform)}.", ""]
    for problem in run_problems(report):
        lines += [f"**Note:** {_code(problem)}", ""]
    if account := list(_within_room(account_lines(report))):
        lines.append(_block(account))
    notable = [one for one in results if one.verdict != "unchanged" or needs_attention(one)]
    lines += _table(notable, names)
    lines += _within_room(
        _explanation(result, names[result.id]) for result in notable if needs_attention(result)
    )
    lines += _within_room(map(_ranking, rankings.tables(report)), "more ranking")
    unchecked, figures = list[str](), list[str]()
    for result in results:
        if needs_attention(result):
            continue
        if result.unchecked or result.allowed:
            unchecked += [f"{names[result.id]}: {remark}" for remark in remarks(result)]
        else:
            figures += [
                f"{names[result.id]}: {line}"
                for line in (*result.differences, *own_figures(result))
            ]
    if unchecked:
        lines += ["Not checked in full:", _block(list(_within_room(unchecked)))]
    if figures:
        lines.append(_block(list(_within_room(figures))))
    if timed := list(_within_room(how_timed(results))):
        lines.append(_block(timed))
    if rest := [one for one in results if one.verdict == "unchanged" and not needs_attention(one)]:
        lines += [f"<details><summary>{len(rest)} unchanged</summary>", ""]
        lines += [*_table(rest, names), "</details>", ""]
    return "\n".join(lines)


def _table(results: Sequence[BenchmarkResult], names: dict[str, str]) -> Iterator[str]:
    rows = [cells(result) for result in results]
    columns = [column for column in _COLUMNS if any(row.get(column) for row in rows)]
    if not rows:
        return
    yield f"| {' | '.join(['benchmark', 'verdict', *columns])} |"
    yield f"|---|---|{'--:|' * len(columns)}"
    lines = []
    for result, row in zip(results, rows, strict=True):
        verdict = f"**{row['verdict']}**" if needs_attention(result) else row["verdict"]
        name = _code(names[result.id]).replace("|", "\\|")
        figures = [row.get(column, "") for column in columns]
        lines.append(f"| {' | '.join([name, verdict, *figures])} |")
    yield from [*_within_room(lines), ""]


def _ranking(shown: rankings.RankingTable) -> str:
    return _block([shown.title, *table.align(shown.rows), *shown.remarks])


def _explanation(result: BenchmarkResult, name: str) -> str:
    text = "\n".join([*remarks(result), *result.diagnosis])[:4000]
    advice = way_out(result) if result.outcome == "failed" else []
    hunks = [line.removeprefix("    ") for line in failure.described(result, _HUNK_LINES)]
    return f"{_code(name)}\n{_block(hunks, 'diff') if hunks else ''}{_block([text, *advice])}"


def _block(lines: Sequence[str], language: str = "text") -> str:
    text = printable("\n".join(lines))
    fence = "`" * max(3, _longest_ticks(text) + 1)
    return f"{fence}{language}\n{text}\n{fence}\n"


def _within_room(parts: Iterable[str], noun: str = "more benchmark") -> Iterator[str]:
    used = left_out = 0
    for part in parts:
        used += len(part) + 1
        if used <= _ROOM:
            yield part
        else:
            left_out += 1
    if left_out:
        yield f"\nAnd {plural(left_out, noun)}, in the HTML and JSON reports.\n"


def _code(text: str) -> str:
    """Return text as a code span, in which no markup, mention or link is live."""
    ticks, line = "`" * (_longest_ticks(text) + 1), printable(text).replace("\n", "\\n")
    return f"{ticks} {line} {ticks}" if "`" in text else f"`{line}`"


def _longest_ticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
