"""The end of a run: its baselines, its reports, its exit status, and the terminal's summary."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from pytest_recbench.controller.completeness import Expected
from pytest_recbench.controller.progress import TimeBreakdown
from pytest_recbench.controller.results import CollectionSummary, RunResults, TestConclusion
from pytest_recbench.controller.run_options import RunOptions
from pytest_recbench.errors import RecbenchError
from pytest_recbench.gate.updates import Accepted, accept
from pytest_recbench.history.runs import History, append_run, read_history
from pytest_recbench.records.baselines import metric_of
from pytest_recbench.records.files import is_stream, write_file
from pytest_recbench.records.results import BenchmarkResult, Report
from pytest_recbench.records.store import BaselineStore
from pytest_recbench.report import outputs, rankings, table
from pytest_recbench.report.remarks import account_lines, headline
from pytest_recbench.report.wording import printable
from pytest_recbench.units import plural

_QUICK = 0.05
_REST_PER_SECOND = 20
_COLOURS = {
    "regressed": "red",
    "improved": "green",
    "inconclusive": "yellow",
    "incomparable": "yellow",
}
_NOTHING_FAILED = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)


class Pacing:
    """Spaces slow writes out, since rewriting a growing file after every test is quadratic."""

    def __init__(self) -> None:
        self._next = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self._next = start + _REST_PER_SECOND * (time.monotonic() - start - _QUICK)


class BaselineChanges:
    """Updates and prunes baselines. It writes as tests end, so an interrupt loses little."""

    def __init__(self, folder: Path) -> None:
        self._store = BaselineStore(folder)
        self._pacing = Pacing()
        self._waiting: list[BenchmarkResult] = []
        self._accepted: dict[str, Accepted] = {}
        self._pruned: dict[str, list[Path]] = defaultdict(list)

    def add(self, result: BenchmarkResult) -> None:
        if result.complete:
            self._waiting.append(result)
        if self._pacing.is_due:
            self.flush()

    def flush(self) -> None:
        with self._pacing.writing():
            self._accepted |= accept(self._store, self._waiting)
        self._waiting = []

    def prune(self, unwanted: Sequence[Expected]) -> None:
        keys = {(one.id, one.kind, one.platform) for one in unwanted}
        for path, test_id in self._store.remove(lambda id_, f: (id_, f.kind, f.platform) in keys):
            self._pruned[test_id].append(path.relative_to(self._store.folder))

    @property
    def updated(self) -> set[str]:
        """The ids of the benchmarks whose baselines have been written."""
        return {test_id for test_id, one in self._accepted.items() if one.written}

    def update_remarks(self, results: int, folder: str) -> Iterator[str]:
        written = len(self.updated)
        kept = results - written
        others = f", and left {kept} unchanged" if kept else ""
        yield f"wrote {plural(written, 'baseline')} to {folder}{others}"
        for test_id, one in self._accepted.items():
            yield from (f"  {test_id}: {loss}" for loss in one.losses)

    def prune_remarks(self) -> Iterator[str]:
        yield f"pruned {plural(len(self._pruned), 'orphan')}{':' * bool(self._pruned)}"
        for test_id, files in sorted(self._pruned.items()):
            yield f"  {test_id}, from {' and '.join(map(str, files))}"


class Summary:
    """Collects the tests' results, writes every report, and sets the exit status.

    Under xdist, only the main process's instance does so.
    """

    def __init__(
        self,
        config: pytest.Config,
        options: RunOptions,
        update_command: Callable[[list[str]], str],
        time_breakdown: TimeBreakdown,
    ) -> None:
        self.run_results = RunResults(options)
        self.remarks: list[str] = []
        self._config = config
        self._options = options
        self._update_command = update_command
        self._time_breakdown = time_breakdown
        self._is_worker = hasattr(config, "workerinput")
        self._changes = BaselineChanges(options.baselines)
        self._pacing = Pacing()
        self._final: Report | None = None

    def add(self, data: Any) -> None:
        if self._is_worker:
            return
        conclusion = TestConclusion.model_validate(data)
        # A rerun's conclusion replaces the one before it.
        self.run_results.conclusions[conclusion.id] = conclusion
        if conclusion.result is None:
            return
        if self._options.policy.updating:
            with contextlib.suppress(RecbenchError):  # It is tried again at the end, and reported.
                self._changes.add(conclusion.result)
        if self._pacing.is_due:
            self._write_report_so_far()

    def save(self) -> None:
        """Write what has been held back, before work that could get the run killed."""
        with contextlib.suppress(RecbenchError):
            self._changes.flush()
        self._write_report_so_far()

    def _write_report_so_far(self) -> None:
        """Write the JSON report, in case the run is killed. A stream gets only the final one."""
        if (path := self._options.json) and not is_stream(path):
            with contextlib.suppress(RecbenchError), self._pacing.writing():
                write_file(path, self.run_results.report(finished=False))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if collection_summary := getattr(node, "workeroutput", {}).get("recbench"):
            self.run_results.collection_summary = CollectionSummary.model_validate(
                collection_summary
            )

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        run_results, status = self.run_results, session.exitstatus
        if self._is_worker:
            summary = run_results.collection_summary.model_dump(mode="json")
            self._config.workeroutput["recbench"] = summary  # type: ignore[attr-defined]
            return
        if status == pytest.ExitCode.USAGE_ERROR or self._config.option.collectonly:
            return
        finished = status != pytest.ExitCode.INTERRUPTED and run_results.ran_all
        self._change_baselines(finished)
        if finished and status not in _NOTHING_FAILED and not run_results.failed:
            run_results.errors.append(f"pytest ended with status {int(status)}; see its output")
        self._write_reports(finished)
        report = self._final = run_results.report(finished=finished)
        if report.errors and status == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        # A change may remove the last benchmark, which leaves pytest nothing to collect.
        elif status == pytest.ExitCode.NO_TESTS_COLLECTED and report.missing:
            if report.errors:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
            elif all(missing.allowed_by for missing in report.missing.values()):
                session.exitstatus = pytest.ExitCode.OK

    def _change_baselines(self, finished: bool) -> None:
        with self._noting_errors():
            self._changes.flush()
            if self._options.prune and finished:
                unwanted = self.run_results.unwanted_baselines()
                self._changes.prune(unwanted)
                self.run_results.forget(unwanted)

    def _write_reports(self, finished: bool) -> None:
        """Write each report. One that cannot be written does not stop the others."""
        options, run_results = self._options, self.run_results
        history: History = {}
        if options.json and not is_stream(options.json):
            # This comes first, in case the run is interrupted while the others are written.
            with contextlib.suppress(RecbenchError):
                write_file(options.json, run_results.report(finished=finished))
        with self._noting_errors():
            if options.history and run_results.results:
                append_run(options.history, run_results.report(finished=finished))
                history = read_history([options.history]) if "html" in options.reports else {}
        for form, path in options.reports.items():
            with self._noting_errors():
                report = run_results.report(finished=finished)
                outputs.write(form, path, report, history, self._changes.updated)
        with self._noting_errors():
            if options.json:
                write_file(options.json, run_results.report(finished=finished))

    @contextlib.contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except RecbenchError as error:
            self.run_results.errors.append(str(error))

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        results, report = self.run_results.results, self._final
        if report is None:
            orphans = sorted(
                {one.id for one in self.run_results.collection_summary.expected if one.is_orphan}
            )
            remarks = [f"orphan: {test_id}" for test_id in orphans]
        else:
            remarks = [*account_lines(report), *self._remarks(results), *self.remarks]
        errors = report.errors if report else []
        if not (results or remarks or errors):
            return
        verdicts = f": {headline(report, self._changes.updated)}" if results and report else ""
        terminalreporter.write_sep("=", f"recbench{verdicts}")
        if results:
            pairing = self._options.pairing
            against = pairing.compared_with if pairing else self._baselines()
            terminalreporter.write_line(f"against {against}, on {self._devices_of(results)}")
            width = self._config.get_terminal_writer().fullwidth
            for line in table.render(results, width, _printed_failures(terminalreporter)):
                colour = _COLOURS.get(line.verdict or "")
                terminalreporter.write_line(line.text, **({colour: True} if colour else {}))
            for text in rankings.render(report, width) if report else []:
                terminalreporter.write_line(text)
        for remark in remarks:
            terminalreporter.write_line(printable(remark))
        for error in errors:
            terminalreporter.write_line(f"FAILED {printable(error)}", red=True, bold=True)

    def _devices_of(self, results: list[BenchmarkResult]) -> str:
        """Name the run's devices, unless all benchmarks chose others, as a command does."""
        devices = self._options.devices
        used = dict.fromkeys((one.world_size, one.platform.device_type.noun) for one in results)
        if devices.simulated or (devices.count, devices.type.noun) in used:
            return str(devices)
        return " and ".join(plural(count, noun) for count, noun in used)

    def _baselines(self) -> str:
        folder, start = self._options.baselines, self._config.invocation_params.dir
        return f"{folder.relative_to(start) if folder.is_relative_to(start) else folder}/"

    def _remarks(self, results: list[BenchmarkResult]) -> Iterator[str]:
        options = self._options
        if options.devices.instead_of_gpus and self.run_results.conclusions and not results:
            yield f"ran on {options.devices}"
        if results:
            yield from options.devices.remarks()
        if options.policy.updating:
            yield from self._changes.update_remarks(len(results), self._baselines())
        elif not options.pairing:
            for why, ids in _reasons_to_update(results).items():
                yield f"{why}: {self._update_command(ids)}"
        if options.policy.mode == "none" and results:
            yield "--recbench-gate none: no verdict failed a test"
        if options.prune:
            yield from self._changes.prune_remarks()
        written_to = {"results": options.json, **options.reports}
        if results:
            written_to |= {"traces": options.record, "profiles": options.profile}
            written_to |= {"history": options.history}
        # Under xdist it is the workers that have ranks.
        if results and self._time_breakdown.groups and self._config.get_verbosity() > 0:
            yield str(self._time_breakdown)
        yield from (f"{what}: {to}" for what, to in written_to.items() if to and to.exists())


def _printed_failures(reporter: pytest.TerminalReporter) -> dict[str, str]:
    """Return the messages that pytest has printed in full above the summary, by test id."""
    if reporter.config.option.tbstyle in ("no", "line"):
        return {}
    return {report.nodeid: report.longreprtext for report in reporter.getreports("failed")}


def _reasons_to_update(results: list[BenchmarkResult]) -> dict[str, list[str]]:
    """Group the ids that an update would help by the reason. Possible regressions are left out."""
    reasons = defaultdict(list)
    for result in results:
        gated = {name: metric for name, metric in result.metrics.items() if metric.gated}
        verdicts = {metric.verdict for metric in gated.values()}
        new = [metric_of(name, one) for name, one in gated.items() if one.verdict == "new"]
        if result.overflow or verdicts & {"regressed", "inconclusive"}:
            continue
        if new:
            what = "" if any(one.exact for one in new) else " for time and memory on this machine"
            reasons[f"To record baselines{what}"].append(result.id)
        elif result.verdict == "improved":
            reasons["To hold on to the improvement"].append(result.id)
    return reasons
