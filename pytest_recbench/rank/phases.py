"""On a rank: pytest's reports as messages for the controller."""

import bdb
import json
import warnings
from collections.abc import Callable, Generator
from typing import Any

import pytest

from pytest_recbench.errors import LoopEndedError, RecbenchError, UnsupportedError
from pytest_recbench.protocol.messages import Outcome, PhaseDone, RankWarning
from pytest_recbench.protocol.output import bounded
from pytest_recbench.rank.tracebacks import Scrubber, take_out_values
from pytest_recbench.redaction import redact
from pytest_recbench.sandbox.base import Sandbox

_MAX_WARNINGS = 200
_STRICT_XPASS = "[XPASS(strict)] "


class PhaseRecorder:
    """A pytest plugin that gathers what happens in a test's setup, call and teardown.

    It lives as long as the rank's pytest. After each phase, `phase_done` turns pytest's report and
    the subtests seen since the last one into a message for the controller.
    """

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._warnings: dict[RankWarning, None] = {}
        self._subtests: list[dict[str, Any]] = []
        self.error: BaseException | None = None
        """Behind the report that is about to be logged."""
        self._sections_sent = 0

    def pytest_configure(self, config: pytest.Config) -> None:
        self._config = config

    def pytest_runtest_logstart(self) -> None:
        self._sections_sent = 0

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        # The controller collects too, and has its own warnings from that.
        if when == "runtest" and len(self._warnings) < _MAX_WARNINGS:
            warning = RankWarning(
                category=warning_message.category.__name__,
                text=redact(bounded(str(warning_message.message))),
                filename=warning_message.filename,
                lineno=warning_message.lineno,
            )
            self._warnings[warning] = None

    def take_warnings(self) -> list[RankWarning]:
        taken, self._warnings = list(self._warnings), {}
        return taken

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        self.error = call.excinfo.value if call.excinfo else None
        return (yield)

    def phase_done(self, report: pytest.TestReport) -> PhaseDone | None:
        """None for a subtest, which is sent along with the end of its phase."""
        error, self.error = self.error, None
        variables, scrubber = take_out_values(report), Scrubber(error)
        if isinstance(report, getattr(pytest, "SubtestReport", ())):
            data = self._config.hook.pytest_report_to_serializable(
                config=self._config, report=report
            )
            self._subtests.append(_as_json(data, scrubber.traceback))
            return None
        sections, self._sections_sent = report.sections[self._sections_sent :], len(report.sections)
        subtests, self._subtests = self._subtests, []
        # As a section they reach the terminal, and none of our reports.
        sections += [(f"Captured locals {report.when}", variables)] if variables else []
        done = PhaseDone(
            **_outcome(report, error),
            sections=[(title, redact(bounded(text))) for title, text in sections],
            properties=_as_json(report.user_properties, redact),
            subtests=subtests,
            loop_steps=error.steps if isinstance(error, LoopEndedError) else None,
        )
        done.text = scrubber.traceback(done.text)
        ours = isinstance(error, RecbenchError) or not error
        done.summary = redact(done.summary) if ours else scrubber.message(done.summary)
        if report.failed and error and (advice := self._sandbox.advice(error)):
            done.text = f"{done.text}\n\n{redact(advice)}".strip()
        return done


def _outcome(report: pytest.TestReport, error: BaseException | None) -> dict[str, Any]:
    def result(outcome: Outcome, summary: str, text: str = "") -> dict[str, Any]:
        return {"outcome": outcome, "summary": bounded(summary), "text": bounded(text)}

    # An xfail mark that passed here may fail on another rank, so the controller applies it.
    if isinstance(report.longrepr, str) and report.longrepr.startswith(_STRICT_XPASS):
        return {"outcome": "passed", "xfail": (report.longrepr.removeprefix(_STRICT_XPASS), True)}
    if hasattr(report, "wasxfail"):
        if report.passed:
            return {"outcome": "passed", "xfail": (report.wasxfail, False)}
        return result("xfailed", report.wasxfail)
    if report.passed:
        return {"outcome": "passed"}
    if report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
        return result("skipped", reason.removeprefix("Skipped: "))
    if isinstance(error, UnsupportedError):
        return result("unsupported", str(error))
    if isinstance(error, RecbenchError):
        return result("failed", str(error))
    if isinstance(error, bdb.BdbQuit):
        return result("failed", "this debugger cannot reach the terminal; use breakpoint()")
    crash = getattr(getattr(report.longrepr, "reprcrash", None), "message", None)
    text = report.longreprtext
    summary = (crash or (repr(error) if error else text)).strip().partition("\n")[0]
    return result("failed", summary, "" if text == summary else text)


def _as_json(value: Any, clean: Callable[[str], str]) -> Any:
    def cleaned(data: Any) -> Any:
        if isinstance(data, dict):
            return {key: cleaned(item) for key, item in data.items()}
        if isinstance(data, list):
            return list(map(cleaned, data))
        return clean(data) if isinstance(data, str) else data

    return cleaned(json.loads(json.dumps(value, default=str, skipkeys=True)))
