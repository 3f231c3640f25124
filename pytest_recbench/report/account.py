"""The account of a run in words. Every form of report gives these same lines."""

from collections.abc import Iterator

from pytest_recbench.gate.allowances import exact_pattern
from pytest_recbench.records.results import Report
from pytest_recbench.report.allowing import how_to_allow
from pytest_recbench.report.remarks import tally
from pytest_recbench.units import plural


def headline(report: Report) -> str:
    """The verdicts alone could all be green in a run that failed."""
    parts = [tally(report.benchmarks) or "no benchmarks"]
    if report.missing:
        allowed = all(missing.allowed_by for missing in report.missing.values())
        parts.append(f"{len(report.missing)} not checked{' (allowed)' * allowed}")
    if report.errors or report.failed_otherwise:
        parts.append("the run failed")
    return "; ".join(parts)


def run_problems(report: Report) -> Iterator[str]:
    """So that a page of green verdicts cannot pass for a green run."""
    if not report.finished:
        yield "The run was interrupted, so benchmarks may be missing."
    if failed := report.failed_otherwise:
        more = " and more" if len(failed) > 5 else ""
        names = ", ".join(failed[:5])
        yield f"{plural(len(failed), 'test')} failed without a verdict: {names}{more}"
    yield from report.errors


def account_lines(report: Report) -> Iterator[str]:
    """The benchmarks that have no verdict, and how to get past those that fail the run."""
    for test_id, missing in report.missing.items():
        allowed = f"; allowed by {missing.allowed_by}" if missing.allowed_by else ""
        yield f"not checked: {test_id}: {_first_line(missing.reason)}{allowed}"
    mentioned = {*report.missing, *report.failed_otherwise}
    for test_id, reason in report.no_result.items():
        if test_id not in mentioned:
            yield f"skipped: {test_id}: {_first_line(reason)}"
    yield from report.notes
    if failing := [test_id for test_id, missing in report.missing.items() if missing.fails]:
        by_commit = report.compared_with.kind == "revision"
        yield from how_to_allow(list(map(exact_pattern, failing)), by_commit=by_commit)
    if report.orphans:
        yield "--recbench-prune, on these devices, removes the baselines whose test is gone."
    if not report.compared_with.paired and set(failing) - set(report.orphans):
        yield "To remove the baseline of a test that stays skipped, allow it and prune in one run."


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0]
