"""`recbench report`: render a JSON report in other formats, or summarise profiler traces."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_recbench.cli.show import print_report
from pytest_recbench.diagnosis.profiles import profile_of_traces
from pytest_recbench.errors import RecbenchError
from pytest_recbench.history.runs import read_history
from pytest_recbench.records.files import read_file, write_text
from pytest_recbench.records.results import Report
from pytest_recbench.report import failure, html, outputs
from pytest_recbench.report.html import profile_page
from pytest_recbench.report.wording import printable


def run(
    sources: Sequence[Path], targets: Mapping[str, Any], history: Path | None, *, annotations: bool
) -> int:
    wanted = {form: path for form, path in targets.items() if path}
    if clash := {path.resolve() for path in wanted.values()} & {s.resolve() for s in sources}:
        raise RecbenchError(f"{clash.pop()} is being read; write the report elsewhere")
    for form, path in wanted.items():
        outputs.check_replaceable(path, f"--{form}")
    if len(sources) == 1 and _is_recbench_file(sources[0]):
        report = read_file(sources[0])
        if not isinstance(report, Report):
            raise RecbenchError(f"{sources[0]} holds baselines; `recbench show` prints those")
        past = read_history([history]) if history else {}
        for form, path in wanted.items():
            outputs.write(form, path, report, past)
        if annotations:
            sys.stdout.writelines(f"{line}\n" for line in failure.annotations(report))
        elif not wanted:
            print_report(report)
    else:
        if history or annotations or wanted.keys() - {"html"}:
            raise RecbenchError("profiler traces have no verdicts or history; use --html alone")
        profile, numbers = profile_of_traces(sources)
        print(printable("\n".join(html.render(profile, numbers))))
        for path in wanted.values():
            write_text(path, profile_page(", ".join(s.name for s in sources), profile, numbers))
    for path in wanted.values():
        print(printable(f"wrote {path}"))
    return 0


def _is_recbench_file(path: Path) -> bool:
    """Tell a recbench file from a profiler trace by its first bytes, as a trace can be huge."""
    try:
        with path.open("rb") as file:
            start = file.read(4096)
    except OSError:
        return False
    return b'"format"' in start.replace(b"\0", b"") and b'"traceEvents"' not in start
