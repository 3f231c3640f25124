"""Writing a report as HTML, Markdown or CSV, without overwriting any other file."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from pytest_recbench.errors import RecbenchError
from pytest_recbench.history.runs import History
from pytest_recbench.records.files import is_stream, write_text
from pytest_recbench.records.results import Report, Waiver

_COLUMNS = (
    *("id", "device", "world_size", "commit", "against", "metric", "unit", "value", "baseline"),
    *("change", "low", "high", "tolerance", "gated", "verdict", "simulated", "outcome"),
    *("unchecked", "allowed_by", "limit"),
)
FORMS = ("html", "markdown", "csv")
_BEGINNINGS = re.compile(
    r"""(?sx) \{\s*"format":\s*\d+,\s*"benchmarks":\s*\[
    | \{\s*"devices":.*"versions":  # of `recbench selftest`
    | <!doctype\ html>.*<title>recbench:
    | \#\#\#\ recbench:
    | id,device,world_size,
    """
)


def _as_csv(report: Report) -> str:
    """Return a row for each benchmark and metric, and one for each missing benchmark."""
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS, extrasaction="ignore")
    writer.writeheader()
    for row in _rows(report):
        writer.writerow({column: _inert(row.get(column)) for column in _COLUMNS})
    return text.getvalue()


def _rows(report: Report) -> Iterator[dict[str, object]]:
    for result in report.benchmarks:
        common = {
            **dict(result),
            "against": result.compared_with.name,
            "simulated": result.platform.simulated,
        }
        for name in {**result.metrics, **result.unchecked}:
            gap, metric = result.unchecked.get(name), result.metrics.get(name)
            row = {**common, "metric": name, "verdict": None, "unchecked": gap and gap.reason}
            if metric:
                low, high = metric.interval or (None, None)
                row |= {**dict(metric), "low": low, "high": high}
            limit = result.limits.get(name)
            yield row | {"allowed_by": result.allowed.get(name), "limit": limit and limit.value}
    for test_id, missing in report.missing.items():
        row = {"id": test_id, "unchecked": missing.reason, "allowed_by": missing.allowed_by}
        yield row | {"outcome": "failed" if missing.fails else "skipped"}
    for test_id in report.failed_otherwise:
        yield {"id": test_id, "outcome": "failed", "unchecked": "it failed without a result"}
    for error in report.errors:
        yield {"outcome": "failed", "unchecked": error}


def _inert(cell: object) -> object:
    """Quote text that a spreadsheet would take for a formula."""
    cell = str(cell) if isinstance(cell, Waiver) else cell
    risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if risky else cell


def check_replaceable(path: Path, option: str) -> None:
    """Refuse to write a report over anything but an earlier report."""
    if path.is_dir():
        raise RecbenchError(f"{option}: {path} is a folder; name a file")
    if not path.exists() or is_stream(path):
        return
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            beginning = file.read(1024).strip()
    except OSError as error:
        raise RecbenchError(f"{option}: cannot read {path}: {error.strerror}") from None
    if beginning and not _BEGINNINGS.match(beginning):
        raise RecbenchError(
            f"{option} would overwrite {path}, which is not a report of recbench's. Name another "
            "file after the option, or delete that one"
        )


def write(
    form: str, path: Path, report: Report, history: History, updated: Collection[str] = ()
) -> None:
    """Write a report. `updated` has the ids whose baselines the run has written."""
    # Imported here, so that a run which writes none pays for no template engine.
    from pytest_recbench.report import html, markdown

    if form == "html":
        write_text(path, html.report_page(report, history, updated))
    else:
        write_text(
            path, markdown.render(report, updated) if form == "markdown" else _as_csv(report)
        )
