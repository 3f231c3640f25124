"""Stores the outcome of a test's set-up, call and teardown on ranks until pytest asks for it."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator

import pytest

from pytest_recbench._compat.pytest_internals import skip_at_the_test
from pytest_recbench.controller.collection import reason_of
from pytest_recbench.controller.groups.failures import (
    RanksError,
    RunEndedError,
    without_asserted_values,
)
from pytest_recbench.controller.progress import Progress
from pytest_recbench.controller.rank_manager import RankManager
from pytest_recbench.controller.results import TestConclusion
from pytest_recbench.controller.run_options import RunOptions
from pytest_recbench.errors import RecbenchError
from pytest_recbench.gate.allowances import allowance_for_whole_test
from pytest_recbench.gate.results import Ending, TrialResult, build_result
from pytest_recbench.records.results import TestOutcome
from pytest_recbench.redaction import redact


class Phases:
    """Each phase's output, time and error, for one execution of a test."""

    def __init__(
        self, item: pytest.Item, options: RunOptions, ranks: RankManager, progress: Progress
    ) -> None:
        self.errors: dict[str, BaseException] = {}
        self.on_ranks = False
        """Whether ranks have begun the test, and not yet torn it down."""
        self._item, self._options, self._ranks, self._progress = item, options, ranks, progress
        self._durations: dict[str, float] = defaultdict(float)
        self._reports: list[pytest.TestReport] = []

    def note_report(self, report: pytest.TestReport) -> None:
        """Keep pytest's final report of a phase, and set its duration to the recorded one."""
        self._reports.append(report)
        report.duration = self._durations.get(report.when or "", report.duration)

    def conclude(self, trial_result: TrialResult | None) -> TestConclusion:
        """Build the test's conclusion, once pytest has reported its teardown."""
        reports, torn_down = self._reports, "teardown" not in self.errors
        if trial_result is None:
            reason = next((_stored_reason(report) for report in reports if not report.passed), None)
            return TestConclusion(id=self._item.nodeid, no_result=reason)
        # If the gate failed the call, the result already says so. It is not a separate error.
        by_gate = reports[1:2] if build_result(trial_result).outcome == "failed" else []
        errors = [_stored_reason(one) for one in reports if one.failed and one not in by_gate]
        ending = Ending(_outcome(reports), errors[0] if errors else None, complete=torn_down)
        result = build_result(trial_result, ending)
        return TestConclusion(id=self._item.nodeid, result=result)

    @contextlib.contextmanager
    def recording(self, when: str) -> Iterator[None]:
        """Keep the output, the time and the error of a phase."""
        started = time.monotonic()
        for captured_output in self._ranks.captured_outputs:
            captured_output.phase = self._item.nodeid, when
        try:
            yield
        except RunEndedError as error:
            raise pytest.exit.Exception(error.text, error.returncode) from None
        except RanksError as error:
            self.errors[when] = self._as_outcome(error)
        except RecbenchError as error:
            self.errors[when] = pytest.fail.Exception(str(error), pytrace=False)
        except pytest.exit.Exception:
            raise
        except Exception as error:  # pytest may be running another test, so raise it later.
            self.errors[when] = error
        except BaseException:
            self._replay_output(when)  # as when another plugin's timeout ends the test
            raise
        finally:
            self._durations[when] += time.monotonic() - started
            self._progress.clear()

    def replay(self, when: str) -> None:
        """Give pytest a phase's output, and raise its error."""
        self._replay_output(when)
        if error := self.errors.get(when):
            raise error

    def _replay_output(self, when: str) -> None:
        for captured_output in self._ranks.captured_outputs:
            captured_output.replay(self._item, when)

    def _as_outcome(self, error: RanksError) -> BaseException:
        """Convert an error from the ranks into pytest's skip, xfail or failure exception."""
        if error.outcome == "xfailed":
            return pytest.xfail.Exception(error.text)
        text = error.text
        options = self._options
        may_skip = not options.policy.strict or allowance_for_whole_test(
            options.allowances, self._item.nodeid
        )
        if error.outcome == "unsupported" and not may_skip:
            text += "; --recbench-strict allows no skip for that. Deselect the test if it is meant"
        elif error.outcome != "failed":
            return skip_at_the_test(text)
        if self.on_ranks:
            text = self._options.trial.explain_failure(self._ranks.side.test, text)
        wants_pdb = self._item.config.getoption("usepdb", False)
        if wants_pdb and (why := self._ranks.terminal.why_absent()):
            text += f"\n\n--pdb: {why}. Here, --showlocals shows each rank's variables."
        return pytest.fail.Exception(text, pytrace=False)


def _stored_reason(report: pytest.TestReport) -> str:
    return without_asserted_values(redact(reason_of(report)))


def _outcome(reports: list[pytest.TestReport]) -> TestOutcome:
    if any(report.failed for report in reports):
        return "failed"
    for report in reports:
        if report.skipped:
            return "xfailed" if hasattr(report, "wasxfail") else "skipped"
    return "passed"
