"""`recbench show`: print a report or baselines as tables."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from pytest_recbench.cli.sources import read_source
from pytest_recbench.records.baselines import BaselineFile
from pytest_recbench.records.metrics import METRICS
from pytest_recbench.records.results import BenchmarkResult, Report
from pytest_recbench.report import rankings, table
from pytest_recbench.report.remarks import account_lines, headline, run_problems
from pytest_recbench.report.wording import printable
from pytest_recbench.units import quantity


def run(path: Path) -> int:
    source = read_source(path)
    if isinstance(source, Report):
        print_report(source)
    else:
        print(printable("\n\n".join(map(_baseline_table, source))))
    return 0


def print_report(report: Report) -> None:
    _print_results(report.benchmarks)
    for line in rankings.render(report, _width()):
        print(line)
    for line in [*account_lines(report), *run_problems(report), headline(report)]:
        print(printable(line))


def _width() -> int:
    return shutil.get_terminal_size((120, 24)).columns


def _print_results(results: Sequence[BenchmarkResult]) -> None:
    for platform in dict.fromkeys(result.platform for result in results):
        print(printable(str(platform)))
        on_it = [result for result in results if result.platform == platform]
        for line in table.render(on_it, _width()):
            print(line.text)
        print()


def _baseline_table(file: BaselineFile) -> str:
    names = table.short_names(list(file.benchmarks))
    stored = (name for entry in file.benchmarks.values() for name in entry.metrics)
    metrics = [*METRICS, *stored]
    rows = [
        {
            "benchmark": names[test_id],
            **dict.fromkeys(metrics, ""),
            **{
                name: quantity(reading.value, reading.unit)
                for name, reading in entry.metrics.items()
            },
            "torch": entry.versions.get("torch", ""),
            "commit": entry.commit or "",
        }
        for test_id, entry in file.benchmarks.items()
    ]
    return "\n".join([f"{file.kind}: {file.platform}", *(table.align(rows) if rows else [])])
