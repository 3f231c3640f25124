"""Converting a rank's pytest reports into messages for the controller.

The values of arguments, locals and environment variables are removed from failure texts, since they
may be secrets.
"""

import bdb
import json
import os
import re
import traceback
import warnings
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from pytest_recbench import redaction
from pytest_recbench.errors import LoopEndedError, RecbenchError, UnsupportedError
from pytest_recbench.protocol.messages import Outcome, PhaseDone, RankWarning
from pytest_recbench.protocol.output import bounded
from pytest_recbench.redaction import redact
from pytest_recbench.sandbox.base import Sandbox

_SHORTEST = 8
_LIKE_A_TOKEN = re.compile(r"(?=.*\d)(?=.*[A-Za-z])\S+")
_MAX_WARNINGS = 200
_STRICT_XPASS = "[XPASS(strict)] "


class Scrubber:
    """Removes possible secrets from the texts of one report, given the exception behind it.

    An exception's message can contain any value. An environment variable's value is replaced by its
    name, and so is the value of a local in the traceback that looks like a token.
    """

    def __init__(self, error: BaseException | None) -> None:
        redaction.learn_variables()
        values = {value: f"${name}" for name, value in os.environ.items() if not _is_path(value)}
        for name, value in _text_locals(error):
            # A local named `key` is usually a dict key, and not a credential.
            if name != "key" and redaction.is_credential(name, value) and " " not in value:
                redaction.learn([value])
            elif _LIKE_A_TOKEN.fullmatch(value) and not _is_path(value):
                values.setdefault(value, f"<{name}>")
        self._names = {value: name for value, name in values.items() if len(value) >= _SHORTEST}

    def message(self, text: str) -> str:
        """Scrub an exception's message."""
        for value in sorted(self._names, key=len, reverse=True):
            if value in text:
                text = re.sub(rf"(?<![\w/-]){re.escape(value)}(?![\w/-])", self._name_of, text)
        return redaction.redact(text)

    def _name_of(self, match: re.Match[str]) -> str:
        return self._names[match[0]]

    def traceback(self, text: str) -> str:
        """Scrub pytest's traceback. Its `E` lines are messages; the rest is code and paths."""
        return redaction.redact(re.sub(r"(?m)^E .*", lambda line: self.message(line[0]), text))


def redact_values(report: pytest.TestReport | pytest.CollectReport) -> str:
    """Remove arguments and locals from a report's traceback, and return the --showlocals text."""
    shown = []
    for entry in _entries(report.longrepr):
        if getattr(entry, "reprlocals", None):
            shown += [
                f"{entry.reprfileloc.path}:{entry.reprfileloc.lineno}" if entry.reprfileloc else ""
            ]
            shown += [f"    {line}" for line in entry.reprlocals.lines]
        entry.reprfuncargs = entry.reprlocals = None
    return "\n".join(shown)


def _entries(longrepr: object) -> Iterator[Any]:
    for shown, *_ in getattr(longrepr, "chain", ()):
        # runpy's frames have no source to show.
        shown.reprentries = [one for one in shown.reprentries if "<frozen runpy>" not in str(one)]
        yield from shown.reprentries


def _text_locals(error: BaseException | None) -> Iterator[tuple[str, str]]:
    """Yield the name and value of each string local in the tracebacks of an exception chain."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        for frame, _ in traceback.walk_tb(error.__traceback__):
            for name, value in list(frame.f_locals.items()):
                if type(value) is str and not name.startswith(("@", "__")):
                    yield name, value
        error = error.__cause__ or error.__context__


def _is_path(value: str) -> bool:
    return os.path.exists(value) or ("/" in value and os.path.isdir(Path(value).parent))  # noqa: PTH110, PTH112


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
        """The exception behind the report that is about to be logged."""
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
        """Convert a report to a message. For a subtest, return None and send it with its phase."""
        error, self.error = self.error, None
        variables, scrubber = redact_values(report), Scrubber(error)
        if isinstance(report, getattr(pytest, "SubtestReport", ())):
            data = self._config.hook.pytest_report_to_serializable(
                config=self._config, report=report
            )
            self._subtests.append(_as_json(data, scrubber.traceback))
            return None
        sections, self._sections_sent = report.sections[self._sections_sent :], len(report.sections)
        subtests, self._subtests = self._subtests, []
        # As a captured section, the locals reach the terminal but none of recbench's reports.
        sections += [(f"Captured locals {report.when}", variables)] if variables else []
        done = PhaseDone(
            **_outcome(report, error),
            sections=[(title, redact(bounded(text))) for title, text in sections],
            properties=_as_json(report.user_properties, redact),
            subtests=subtests,
            loop_steps=error.steps if isinstance(error, LoopEndedError) else None,
        )
        done.text = scrubber.traceback(done.text)
        is_safe_summary = isinstance(error, RecbenchError) or not error
        done.summary = redact(done.summary) if is_safe_summary else scrubber.message(done.summary)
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
