"""Results in the terminal: a table for each kind of benchmark, and remarks beneath them."""

import posixpath
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pytest_recbench.ids import function_of
from pytest_recbench.records.counts import CONFIG_SUFFIXES
from pytest_recbench.records.metrics import Table
from pytest_recbench.records.results import BenchmarkResult, Verdict
from pytest_recbench.report import culprits
from pytest_recbench.report.columns import Cell, row_of, table_of
from pytest_recbench.report.remarks import how_timed, remarks
from pytest_recbench.report.wording import printable, sharper_answer

_GAP = "  "
_LEFT_ALIGNED = ("benchmark", "counters", "verdict", "#", "variant")

Row = dict[str, str]


@dataclass(frozen=True)
class Line:
    text: str
    verdict: Verdict | None = None


def short_names(ids: Sequence[str]) -> dict[str, str]:
    """Without the file where that is unambiguous, or else without the common folder."""
    names = list(map(short_name, ids))
    if len(set(names)) < len(set(ids)):
        folders = [posixpath.dirname(test_id.partition("::")[0].lstrip("/")) for test_id in ids]
        names = [test_id.removeprefix(f"{posixpath.commonpath(folders)}/") for test_id in ids]
    return dict(zip(ids, map(printable, names), strict=True))


def short_name(test_id: str) -> str:
    """Return a test's name, or a config file's, as `train` for `bench_train.yaml`."""
    file, _, name = test_id.partition("::")
    stem, suffix = posixpath.splitext(posixpath.basename(file))
    if suffix not in CONFIG_SUFFIXES:
        return name or test_id
    return stem.removeprefix("bench_") + test_id.removeprefix(function_of(test_id))


def align(rows: Sequence[Row]) -> list[str]:
    """A line of headings, and one for each row. Empty columns are left out."""
    widths = {
        heading: max(len(heading), *(len(row[heading]) for row in rows))
        for heading in rows[0]
        if any(row[heading] for row in rows)
    }
    return [
        _GAP.join(
            row[heading].ljust(width) if heading in _LEFT_ALIGNED else row[heading].rjust(width)
            for heading, width in widths.items()
        ).rstrip()
        for row in [{heading: heading for heading in widths}, *rows]
    ]


def render(results: Sequence[BenchmarkResult], width: int) -> Iterator[Line]:
    names = short_names([result.id for result in results])
    tables: dict[Table, list[BenchmarkResult]] = {}
    for result in results:
        tables.setdefault(table_of(result), []).append(result)
    sizes = Counter(result.world_size for result in results)
    for number, members in enumerate(tables.values()):
        if number:
            yield Line("")
        unusual = any(result.world_size != sizes.most_common(1)[0][0] for result in members)
        rows = [row_of(result, show_ranks=unusual) for result in members]
        yield from _table([names[one.id] for one in members], rows, members, width)
    yield from _remarks(results, names)


def _table(
    names: list[str], rows: list[dict[str, Cell]], results: list[BenchmarkResult], width: int
) -> Iterator[Line]:
    """Where room is short, optional columns go first, and then names give way to figures."""
    priorities = {heading: cell.priority for heading, cell in rows[0].items()}
    if any(row["95% interval"].text for row in rows):
        # A change needs its interval more than it needs these, which the step time tells too.
        priorities |= {
            heading: Cell.USEFUL for heading in ("p90", "p99", "samples") if heading in priorities
        }
    folded = [_case_alone(name) for name in names]

    def lay_out(labels: Sequence[str], least_priority: int) -> list[str]:
        kept = [heading for heading in priorities if priorities[heading] >= least_priority]
        return align(
            [
                {"benchmark": label, **{heading: row[heading].text for heading in kept}}
                for label, row in zip(labels, rows, strict=True)
            ]
        )

    levels = sorted(set(priorities.values()))
    optional = [level for level in levels if level <= Cell.USEFUL]
    attempts = [(names, level) for level in optional]
    attempts += [(folded, level) for level in levels if level >= Cell.USEFUL]
    for labels, level in attempts:
        lines = lay_out(labels, level)
        if max(map(len, lines)) <= width:
            break
    # A name that is too long even so gets a line of its own, as a device's does in `df`.
    room = max(map(len, labels)) - (max(map(len, lines)) - width)
    lines = lay_out([label if len(label) <= room else " " for label in labels], level)

    yield Line(lines[0])
    function = None
    for name, label, line, result in zip(names, labels, lines[1:], results, strict=True):
        previous, function = function, name.partition("[")[0]
        if label != name and function != previous:
            yield Line(function)
        if len(label) > room:
            yield Line(label, result.verdict)
        yield Line(line, result.verdict)


def _case_alone(name: str) -> str:
    """'test_train[dlrm-row_wise]' becomes ' dlrm-row_wise', below a line that names the test."""
    case = name.partition("[")[2]
    return f" {case.removesuffix(']')}" if case else name


def _remarks(results: Sequence[BenchmarkResult], names: dict[str, str]) -> Iterator[Line]:
    said: dict[str, list[str]] = {}
    for result in results:
        proven = [hunks for hunks in culprits.causes(result) if hunks[0].confirmed]
        why = [culprits.headline(result, hunks) for hunks in proven]
        for remark in [*remarks(result), *(why or (f"why: {x}" for x in result.diagnosis[:1]))]:
            said.setdefault(printable(remark), []).append(names[result.id])
    if said:
        yield Line("")
    for remark, about in said.items():
        everyone = len(about) == len(results) > 1
        yield Line(f"{'all' if everyone else ', '.join(about)}: {remark}")
    yield from (Line(printable(line)) for line in how_timed(results))
    if unsure := next((r for r in results if r.verdict == "inconclusive"), None):
        yield Line(sharper_answer(unsure))
