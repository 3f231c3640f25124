"""The self-test's runs of pytest, and the checks that each one answers."""

import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pytest_recbench.child_pytest import run_pytest
from pytest_recbench.controller.groups.hosts import Devices
from pytest_recbench.errors import RecbenchError
from pytest_recbench.records.files import read_file
from pytest_recbench.records.results import Report
from pytest_recbench.selftest import answers, known
from pytest_recbench.selftest.answers import (
    Answer,
    Judge,
    NoResultError,
    Resolution,
    Results,
    resolution_of,
)
from pytest_recbench.settings.communication import COLLECTIVES

_FILE = "test_selftest.py"
_REFERENCE_PYTHON = "control-python"
_PAIRED = f"--recbench-against-python=./{_REFERENCE_PYTHON}"
_RESOLUTION_BUDGET = 10
_ATTEMPTS = 3
"""How often a timing check is tried before it counts as wrong, as a busy moment can spoil it."""
# Keeps the user's plugins and options out of the run.
_ISOLATED_ENVIRONMENT = {
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTEST_ADDOPTS": "",
    "PYTEST_PLUGINS": "",
}


@dataclass(frozen=True)
class Check:
    """A known answer, and the tests that it is read from."""

    name: str
    tests: tuple[str, ...]
    judge: Judge
    attempts: int = 1

    def answer(self, results: Results) -> Answer:
        try:
            outcome, detail = self.judge(results)
        except NoResultError as error:
            outcome, detail = error.outcome, error.detail
        return Answer(check=self.name, outcome=outcome, detail=detail)


@dataclass(frozen=True)
class Stage:
    """Checks whose tests share a run of pytest."""

    options: tuple[str, ...]
    checks: tuple[Check, ...]


def _duration_check(name: str, test: str) -> Check:
    return Check(name, (test,), partial(answers.kernel_length, test), _ATTEMPTS)


STAGES = (
    Stage(
        ("--recbench-gate=counters",),
        (
            Check("launches and syncs", ("test_counters",), answers.counts),
            Check("no false leak", ("test_no_leak",), answers.no_leak),
            *(
                Check(name, ("test_collective",), partial(answers.collective, name))
                for name in COLLECTIVES
            ),
            Check("a sharded step", ("test_sharded",), answers.sharded_step),
        ),
    ),
    Stage(
        (),
        (
            Check("speed after counting", ("test_counting",), answers.counting_is_free, _ATTEMPTS),
            _duration_check("a kernel's length", "test_kernel"),
            _duration_check("on a side stream", "test_side_stream"),
            Check("an allocation", ("test_memory_of_product", "test_memory"), answers.allocation),
            Check("a graph under DDP", ("test_graph",), answers.graph_memory),
        ),
    ),
    Stage(
        (_PAIRED,),
        (
            Check("identical code", ("test_identical",), answers.identical_code),
            Check("a planted slowdown", ("test_planted",), answers.planted_slowdown, _ATTEMPTS),
            Check("its line", ("test_planted",), answers.planted_line, _ATTEMPTS),
        ),
    ),
)


class Project:
    """An otherwise empty project that holds the self-test's benchmarks."""

    def __init__(self, folder: Path, devices: Devices) -> None:
        self.reports: list[Report] = []
        self.outputs: list[str] = []
        self._folder, self._devices = folder, devices
        shutil.copy(Path(__file__).with_name("cases.py"), folder / _FILE)
        (folder / "pytest.ini").write_text("[pytest]\n")
        # Pairing with "another" interpreter needs no git, which the machine may lack.
        python = shlex.quote(sys.executable)
        (folder / _REFERENCE_PYTHON).write_text(
            f'#!/bin/sh\n{known.REFERENCE_VARIABLE}=1 exec {python} "$@"\n'
        )
        (folder / _REFERENCE_PYTHON).chmod(0o700)

    def answers(self, stage: Stage) -> Iterator[Answer]:
        """Run a stage's tests, and yield each check's answer, retrying the checks that allow it."""
        results = self._run(stage.options, [test for one in stage.checks for test in one.tests])
        for check in stage.checks:
            answer, attempts = check.answer(results), 1
            while answer.outcome == "wrong" and attempts < check.attempts:
                answer = check.answer(self._run(stage.options, check.tests))
                attempts += 1
            if attempts > 1:
                answer.detail += f" (attempt {attempts})"
            yield answer

    def resolution(self) -> Resolution | None:
        """Estimate the smallest detectable slowdown, by pairing identical code for a whole budget.

        The tolerance is too tight to reach a verdict early. At the default, measuring would stop
        once 10% is ruled out, which says nothing about the machine.
        """
        options = (_PAIRED, "--recbench-tolerance=0.1%", f"--recbench-budget={_RESOLUTION_BUDGET}")
        try:
            identical = self._run(options, ["test_identical"]).paired("test_identical")
        except NoResultError:
            return None  # The check of identical code has given the reason.
        return resolution_of(identical, [one for run in self.reports for one in run.benchmarks])

    def _run(self, options: Sequence[str], names: Sequence[str]) -> Results:
        path = self._folder / "report.json"
        path.unlink(missing_ok=True)
        tests = dict.fromkeys(f"{_FILE}::{test}" for test in names)
        command = [sys.executable, "-m", "pytest", "-p", "recbench", *tests, *options]
        command += [f"{self._devices.type.count_option}={self._devices.count}"]
        command += [f"--recbench-json={path}"]
        status, output = run_pytest(
            command, self._folder / "output", _ISOLATED_ENVIRONMENT, self._folder
        )
        if status not in (0, 1) or not path.exists():
            raise RecbenchError(f"pytest ended with status {status}:\n{output}")
        report = read_file(path)
        assert isinstance(report, Report)
        self.reports.append(report)
        self.outputs.append(output)
        return Results(report)
