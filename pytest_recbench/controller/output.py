"""Captures what ranks print, log, warn of and record, and replays it in the user's pytest.

Long output is condensed. A debugger that stops on a rank is connected to the user's terminal.
"""

import contextlib
import os
import pdb
import re
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import pytest

from pytest_recbench._compat import pytest_internals
from pytest_recbench.controller.progress import Progress
from pytest_recbench.protocol.messages import PhaseDone, RankWarning
from pytest_recbench.protocol.output import BoundedText
from pytest_recbench.redaction import redact

_SHORT = 2000
_KEPT_AT_THE_END = 5
# The usual formats of Python's logging, and glog's, which torch uses.
_ROUTINE = re.compile(r"^(\[rank\d+\]:)?(.{0,60}?\b(INFO|DEBUG)\b|\[?[IV]\d{4} \d\d:)")
_NO_TERMINAL = "a debugger on a rank needs pytest to run in a terminal, and without -n"
_SEVERITY = ("passed", "skipped", "failed")
# torch prints these around every profile, and a regression's message would end in pages of them.
_PROFILER_CHATTER = re.compile(
    r"^.*(\] profiler_(start|stop)|allocated before the profiling started.*)\n", re.MULTILINE
)


def condensed(text: str) -> str:
    """Shorten long output by dropping INFO, DEBUG and repeated lines. The last lines are kept."""
    if len(text) <= _SHORT:
        return text
    # A progress bar draws over itself, and a terminal would show only its last state.
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in text.rstrip("\n").split("\n")]
    body, end = lines[:-_KEPT_AT_THE_END], lines[-_KEPT_AT_THE_END:]
    kept = []
    for _, run in groupby((line for line in body if not _ROUTINE.match(line)), key=_shape):
        alike = list(run)
        kept += alike if len(alike) <= 3 else [alike[0], alike[-1]]
    if left_out := len(body) - len(kept):
        kept.append(f"... {left_out:,} INFO, DEBUG or repeated lines left out; -s shows all ...")
    return "\n".join([*kept, *end, ""])


def _shape(line: str) -> str:
    """Return only the line's letters, so that lines that differ in numbers count as repeats."""
    return re.sub(r"[\W\d_]+", "", line)


class Terminal:
    """Lends the user's terminal to a debugger: the first rank to ask has it for the test phase."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.owner: int | None = None

    def why_absent(self) -> str | None:
        """Return why a debugger cannot use the terminal, or None if it can."""
        with self._uncaptured():
            present = os.isatty(0) and not hasattr(self._config, "workerinput")
        return None if present else _NO_TERMINAL

    def prompt(self, rank: int, text: str) -> str | None:
        """Show a debugger's text and return the reply, or None if another rank has the terminal."""
        if self.owner is None:
            self.owner, text = rank, f"\n{text}"
            # pytest-timeout and faulthandler_timeout stop their clocks on this.
            self._config.hook.pytest_enter_pdb(config=self._config, pdb=pdb.Pdb(readrc=False))
        if rank != self.owner:
            return None
        with self._uncaptured():
            sys.stdout.write(text)
            sys.stdout.flush()
            return sys.stdin.readline()

    @contextlib.contextmanager
    def _uncaptured(self) -> Iterator[None]:
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        if capture is None or not pytest_internals.is_capturing(self._config):
            yield
            return
        capture.suspend_global_capture(in_=True)
        try:
            yield
        finally:
            capture.resume_global_capture()


def disable_pdb_for(config: pytest.Config, proxied: Container[object]) -> None:
    """Stop `--pdb` from opening in the controller for the `proxied` tests.

    It has already opened on the rank, and here it would show only recbench's frames.
    """
    original: Any = config.pluginmanager.get_plugin("pdbinvoke")
    if original is None:
        return

    class LocalTestsOnly:
        def pytest_exception_interact(self, node: object, call: object, report: object) -> None:
            if node not in proxied:
                original.pytest_exception_interact(node, call, report)

        def pytest_internalerror(self, excinfo: object) -> None:
            original.pytest_internalerror(excinfo)

    config.pluginmanager.unregister(original)
    config.pluginmanager.register(LocalTestsOnly(), "pdbinvoke")


@dataclass
class _PhaseOutput:
    """What the ranks have reported during one phase of one test."""

    texts: dict[str, BoundedText] = field(default_factory=lambda: defaultdict(BoundedText))
    warnings: dict[RankWarning, None] = field(default_factory=dict)
    properties: list[tuple[str, Any]] = field(default_factory=list)
    subtests: dict[tuple[str, int], dict[str, Any]] = field(default_factory=dict)
    xfail: tuple[str, bool] | None = None


class CapturedOutput:
    """Gathers one side's output during a phase, and hands it to pytest with that phase's report."""

    def __init__(
        self,
        config: pytest.Config,
        progress: Progress,
        *,
        terminal: Terminal | None = None,
        other_side: str | None = None,
    ) -> None:
        """`other_side` names a side that is not the candidate.

        Only its output is kept. Its warnings, properties and subtests do not belong to this test.
        """
        self._config = config
        self._progress = progress
        self._terminal = terminal
        self._other_side = other_side
        self.phase = ("", "")
        """The id of the test that is running, and its phase."""
        self._phases: dict[tuple[str, str], _PhaseOutput] = defaultdict(_PhaseOutput)

    @property
    def _gathered(self) -> _PhaseOutput:
        return self._phases[self.phase]

    def _label(self, rank: int) -> str:
        return f"rank {rank} at {self._other_side}" if self._other_side else f"rank {rank}"

    def output(self, rank: int, stream: str, text: str) -> None:
        if "profil" in text and not (text := _PROFILER_CHATTER.sub("", text)):
            return
        if self._config.getoption("capture", "no") != "no":
            self._gathered.texts[f"{stream} {self._label(rank)}"].add(text)
            return
        for line in redact(text).splitlines():
            self._progress.write_line(f"[{self._label(rank)}] {line}")

    def tick(self) -> None:
        self._progress.tick()

    def prompt(self, rank: int, text: str) -> str | None:
        self._progress.clear()
        return self._terminal.prompt(rank, text) if self._terminal else None

    def phase_done(self, rank: int, phase: PhaseDone) -> None:
        """Store what a rank reports at the end of a phase. A subtest gets its worst outcome."""
        for title, text in phase.sections:
            kind = title.removeprefix("Captured ").rpartition(" ")[0] or title
            self._gathered.texts[f"{kind} {self._label(rank)}"].add(text)
        if self._other_side:
            return
        self._gathered.warnings |= dict.fromkeys(phase.warnings)
        self._gathered.properties += phase.properties if rank == 0 else []
        self._gathered.xfail = phase.xfail or self._gathered.xfail
        seen: Counter[str] = Counter()
        for subtest in phase.subtests:
            context = pytest_internals.subtest_context(subtest)
            seen[context] += 1
            key = (context, seen[context])
            known = self._gathered.subtests.get(key, subtest)
            self._gathered.subtests[key] = max(
                known, subtest, key=lambda s: _SEVERITY.index(s["outcome"])
            )

    def replay(self, item: pytest.Item, when: str) -> None:
        """Give pytest the phase's output, subtests, warnings, properties and xfail mark."""
        gathered = self._phases.pop((item.nodeid, when), _PhaseOutput())
        for title, text in sorted(gathered.texts.items()):
            item.add_report_section(when, title, condensed(redact(text.take())))
        for data in gathered.subtests.values():
            report = self._config.hook.pytest_report_from_serializable(
                config=self._config, data=data
            )
            if isinstance(report.longrepr, list):
                report.longrepr = tuple(report.longrepr)  # JSON turned a skip's tuple into a list
            with self._progress.uncaptured():
                item.ihook.pytest_runtest_logreport(report=report)
        for warning in gathered.warnings:
            category = type(warning.category, (Warning,), {})
            message = warnings.WarningMessage(
                category(warning.text), category, warning.filename, warning.lineno
            )
            item.ihook.pytest_warning_recorded.call_historic(
                kwargs={
                    "warning_message": message,
                    "when": "runtest",
                    "nodeid": item.nodeid,
                    "location": None,
                }
            )
        for pair in gathered.properties:
            if pair not in item.user_properties:
                item.user_properties.append(pair)
        if gathered.xfail:
            # The mark may have been added while the test ran, where only the ranks saw it.
            item.add_marker(pytest.mark.xfail(reason=gathered.xfail[0], strict=gathered.xfail[1]))
        if self._terminal:
            self._terminal.owner = None
