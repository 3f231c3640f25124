"""Results as tables, one for each kind of benchmark, and their layout in the terminal."""

import posixpath
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from pytest_recbench.gate.verdicts import worst
from pytest_recbench.ids import function_of
from pytest_recbench.records.counts import CONFIG_SUFFIXES
from pytest_recbench.records.metrics import METRICS, Table
from pytest_recbench.records.results import BenchmarkResult, Verdict
from pytest_recbench.report import failure
from pytest_recbench.report.remarks import failed_despite_verdict, how_timed, is_allowed, remarks
from pytest_recbench.report.wording import interval, printable, sharper_answer, shown_metrics
from pytest_recbench.units import percent, quantity

_GAP = "  "
_LEFT_ALIGNED = ("benchmark", "counters", "verdict", "#", "variant")
Row = dict[str, str]


@dataclass(frozen=True)
class Cell:
    """A cell's text and priority. A narrow terminal drops columns from the lowest priority up."""

    DETAIL: ClassVar[int] = 0
    OPTIONAL: ClassVar[int] = 1
    USEFUL: ClassVar[int] = 2
    ESSENTIAL: ClassVar[int] = 3

    text: str
    priority: int = ESSENTIAL


def table_of(result: BenchmarkResult) -> Table:
    if result.simulation:
        return "simulations"
    if "step_time" not in result.metrics:
        return "counters"
    if result.transfer or "bus_bandwidth" in result.metrics:
        return "collectives"
    return "inference" if "model_size" in result.metrics else "steps"


def row_of(result: BenchmarkResult, *, show_ranks: bool = False) -> dict[str, Cell]:
    """Return a result's cells by heading. All results of one table have the same headings."""
    table, step = table_of(result), shown_metrics(result).get("step_time")
    row = {"ranks": Cell(str(result.world_size) if show_ranks else "")}
    for name, metric in METRICS.items():
        if metric.column and table in metric.column.tables:
            found = result.metrics.get(name)
            row[metric.column.heading] = Cell(
                quantity(found.value, found.unit) if found else "",
                Cell.ESSENTIAL if metric.column.essential else Cell.OPTIONAL,
            )
            if name == "step_time":
                row |= _about_the_step(result, table)
            elif name == "peak_memory" and result.simulation:
                needs = result.simulation.memory_range
                row["max memory"] = Cell(quantity(needs[1], "B") if needs else "", Cell.USEFUL)
    if "mean" in row and row["mean"].text == row["step"].text:
        row["mean"] = Cell("", Cell.OPTIONAL)
    for activity in ("planning", "compile", "export"):
        row[activity] = _seconds(result.setup_times.get(activity), Cell.DETAIL)
    timing = result.timing
    warmup = timing.warmup_time if timing and timing.warmup_steps else None
    row["warm-up"] = _seconds(warmup, Cell.DETAIL)
    row["change"] = Cell(percent(step.change) if step and step.change is not None else "")
    row["95% interval"] = Cell(interval(step) if step and step.launches else "")
    counters = [
        one for name, one in result.metrics.items() if name in METRICS and METRICS[name].exact
    ]
    beside_timings = counters and table not in ("counters", "simulations")
    row["counters"] = Cell(worst(counters) if beside_timings else "", Cell.USEFUL)
    row["verdict"] = Cell(_verdict(result))
    return row


def cells(result: BenchmarkResult) -> dict[str, str]:
    """Return the texts of a result's row, for reports that choose their own columns."""
    return {heading: cell.text for heading, cell in row_of(result).items()}


def _about_the_step(result: BenchmarkResult, table: Table) -> dict[str, Cell]:
    if simulation := result.simulation:
        return {
            "exposed comm.": _seconds(simulation.exposed_communication, Cell.USEFUL),
            "imbalance": Cell(f"{simulation.imbalance:.0%}", Cell.OPTIONAL),
        }
    timing = result.timing
    p50, p90, p99 = (timing.p50, timing.p90, timing.p99) if timing else (None, None, None)
    if table == "steps":
        return {"p90": _seconds(p90, Cell.ESSENTIAL)}
    # Those who serve a model or tune a network read the tail.
    return {
        "p50": _seconds(p50, Cell.OPTIONAL),
        "p90": _seconds(p90, Cell.OPTIONAL),
        "p99": _seconds(p99, Cell.ESSENTIAL),
    }


def _seconds(value: float | None, priority: int) -> Cell:
    return Cell(quantity(value, "s") if value else "", priority)


def _verdict(result: BenchmarkResult) -> str:
    if failed_despite_verdict(result):
        return f"{result.verdict} (failed)"
    if is_allowed(result):
        return f"{result.verdict} (allowed)"
    if result.outcome == "xfailed":
        return f"{result.verdict} (xfail)"
    if not any(metric.gated for metric in result.metrics.values()):
        return f"{result.verdict} (not gated)"
    return result.verdict


@dataclass(frozen=True)
class TableLine:
    text: str
    verdict: Verdict | None = None


def short_names(ids: Sequence[str]) -> dict[str, str]:
    """Shorten ids: drop the file if they stay distinct, or else the common folder."""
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
    """Return a line of headings, and one for each row. Empty columns are left out."""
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


def render(
    results: Sequence[BenchmarkResult], width: int, failures: Mapping[str, str] | None = None
) -> Iterator[TableLine]:
    """Yield the tables, and the remarks that are not in `failures`, the messages printed by id."""
    names = short_names([result.id for result in results])
    tables: dict[Table, list[BenchmarkResult]] = {}
    for result in results:
        tables.setdefault(table_of(result), []).append(result)
    sizes = Counter(result.world_size for result in results)
    for number, members in enumerate(tables.values()):
        if number:
            yield TableLine("")
        unusual = any(result.world_size != sizes.most_common(1)[0][0] for result in members)
        rows = [row_of(result, show_ranks=unusual) for result in members]
        yield from _table([names[one.id] for one in members], rows, members, width)
    yield from _remarks(results, names, failures or {})


def _table(
    names: list[str], rows: list[dict[str, Cell]], results: list[BenchmarkResult], width: int
) -> Iterator[TableLine]:
    """Lay a table out. If it is too wide, drop optional columns, and then fold the names."""
    priorities = {heading: cell.priority for heading, cell in rows[0].items()}
    if any(row["95% interval"].text for row in rows):
        # A change needs its interval more than it needs these, which the step time tells too.
        priorities |= {
            heading: Cell.USEFUL
            for heading in ("p90", "p99", "throughput")
            if heading in priorities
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

    yield TableLine(lines[0])
    function = None
    for name, label, line, result in zip(names, labels, lines[1:], results, strict=True):
        previous, function = function, name.partition("[")[0]
        if label != name and function != previous:
            yield TableLine(function)
        if len(label) > room:
            yield TableLine(label, result.verdict)
        yield TableLine(line, result.verdict)


def _case_alone(name: str) -> str:
    """Fold 'test_train[dlrm-row_wise]' to ' dlrm-row_wise', for use below the test's name."""
    case = name.partition("[")[2]
    return f" {case.removesuffix(']')}" if case else name


def _remarks(
    results: Sequence[BenchmarkResult], names: dict[str, str], failures: Mapping[str, str]
) -> Iterator[TableLine]:
    said: dict[str, list[str]] = {}
    for result in results:
        proven = [hunks for hunks in failure.causes(result) if hunks[0].confirmed]
        why = [failure.headline(result, hunks) for hunks in proven]
        for remark in [*remarks(result), *(why or (f"why: {x}" for x in result.diagnosis[:1]))]:
            # A failure puts the details that follow a semicolon on lines of their own.
            if printable(remark).partition("; ")[0] not in failures.get(result.id, ""):
                said.setdefault(printable(remark), []).append(names[result.id])
    if said:
        yield TableLine("")
    for remark, about in said.items():
        everyone = len(about) == len(results) > 1
        yield TableLine(f"{'all' if everyone else ', '.join(about)}: {remark}")
    yield from (TableLine(printable(line)) for line in how_timed(results))
    unsure = next((r for r in results if r.verdict == "inconclusive"), None)
    if unsure and sharper_answer(unsure) not in failures.get(unsure.id, ""):
        yield TableLine(sharper_answer(unsure))
