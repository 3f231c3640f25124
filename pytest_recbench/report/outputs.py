"""The forms in which a report can be written."""

import re
from pathlib import Path

from pytest_recbench.errors import RecbenchError
from pytest_recbench.gate.series import History
from pytest_recbench.records.files import is_stream, write_text
from pytest_recbench.records.results import Report

FORMS = ("html", "markdown", "csv")
_BEGINNINGS = re.compile(
    r"""(?sx) \{\s*"format":\s*\d+,\s*"benchmarks":\s*\[
    | \{\s*"devices":.*"versions":  # of `recbench selftest`
    | <!doctype\ html>.*<title>recbench:
    | \#\#\#\ recbench:
    | id,device,world_size,
    """
)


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


def write(form: str, path: Path, report: Report, history: History) -> None:
    # Imported here, so that a run which writes none pays for no template engine.
    from pytest_recbench.report import csv, html, markdown

    if form == "html":
        write_text(path, html.report_page(report, history))
    else:
        write_text(path, (markdown if form == "markdown" else csv).render(report))
