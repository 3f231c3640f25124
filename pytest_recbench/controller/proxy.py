"""Stands in for a distributed test: each phase runs on ranks, and its outcome is raised here."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from inspect import getsource
from pathlib import Path

import pytest
from greenlet import getcurrent, greenlet

from pytest_recbench._compat.pytest_internals import skip_at_the_test
from pytest_recbench.controller import other_plugins
from pytest_recbench.controller.collection import reason_of
from pytest_recbench.controller.groups.failures import (
    RanksError,
    RunEndedError,
    without_asserted_values,
)
from pytest_recbench.controller.groups.starter import Test
from pytest_recbench.controller.ledger import TestConclusion
from pytest_recbench.controller.progress import Progress
from pytest_recbench.controller.rank_manager import RankManager
from pytest_recbench.controller.run_options import RunOptions
from pytest_recbench.controller.runner import BenchmarkRunner
from pytest_recbench.controller.slips import remarks_on_settings
from pytest_recbench.controller.trials.launch import Launch
from pytest_recbench.errors import RecbenchError
from pytest_recbench.gate.allowances import allowing_all
from pytest_recbench.gate.launches import LaunchData
from pytest_recbench.gate.results import Ending, Evidence, build_result
from pytest_recbench.plugin.markers import configs_read, swept_settings
from pytest_recbench.plugin.selection import our_fixtures
from pytest_recbench.protocol.launching import SandboxSpec
from pytest_recbench.records.device_types import DEVICE_TYPES, DeviceKind
from pytest_recbench.records.results import TestOutcome
from pytest_recbench.redaction import redact
from pytest_recbench.settings.vocabulary import NOT_WORKLOAD, Settings


@dataclass(frozen=True)
class Services:
    """What all proxies of a run share."""

    options: RunOptions
    ranks: RankManager
    runner: BenchmarkRunner
    progress: Progress


class Proxy:
    """One distributed test in the user's pytest, in place of its set-up, call and teardown.

    Each of those has the ranks run that phase, and raises their outcome here. If the call reaches
    `recbench(step)` a trial measures it, and the test fails if the gate says so. The result is
    finished once pytest has reported the teardown, since only then is the outcome known.
    """

    def __init__(self, item: pytest.Item, settings: Settings, services: Services) -> None:
        self.settings = settings
        self.following: Proxy | None = None
        self.shares_groups = False
        """Whether its trial may wait for a later round."""
        self._trial: greenlet | None = None
        """Where it shares groups, its call runs in this, which can stop and go on later."""
        self.launches: list[LaunchData] = []
        """Those of its trial, which are kept only if it is to be ranked."""
        self._evidence: Evidence | None = None
        self._reports: list[pytest.TestReport] = []
        self._torn_down = False
        self._item = item
        self._services = services
        self._reached_ranks = False
        self._ignored = ""
        script = settings.script is not None or _calls_script(item)
        self._sandbox = SandboxSpec(script=script, writes=settings.writes)

    def install(self) -> None:
        """The item stays, with its class, marks and id: other plugins know it by those."""
        self._item.setup = self._setup  # type: ignore[method-assign]
        self._item.runtest = self._call  # type: ignore[method-assign]
        self._item.teardown = self._teardown  # type: ignore[method-assign]

    @property
    def id(self) -> str:
        return self._item.nodeid

    @property
    def shape(self) -> tuple[DeviceKind, int]:
        return self.settings.device, self.settings.world_size

    @property
    def usual_launches(self) -> int:
        options = self._services.options
        return options.trial.usual_launches(self.settings.budget, options.policy)

    @property
    def is_waiting(self) -> bool:
        """Whether its trial has stopped part of the way, to go on in the next round."""
        return self._trial is not None and not self._trial.dead

    def abandon(self) -> None:
        if self._trial:
            self._trial.throw()

    def _setup(self) -> None:
        settings = self.settings
        self._services.progress.start(self._item.name)
        if self.is_waiting:
            return
        with self._phase("setup"):
            if why := self._services.options.devices.shortage(settings.device, settings.world_size):
                raise RanksError("unsupported", why)
            if settings.cuda_graph and not DEVICE_TYPES[settings.device].accelerator:
                raise RanksError("unsupported", "cuda_graph needs a GPU, and these are CPU ranks")
            if settings.config:
                self._account_for_keys(settings.config)
            test = self.test()
            side = self._services.ranks.side
            with other_plugins.paused(self._item):
                side.get_ready(test)
            self._reached_ranks = True
            side.begin()

    def test(self) -> Test:
        following, options = self.following, self._services.options
        next_id = following.id if following and following.shape == self.shape else None
        test = Test(self.id, *self.shape, self.settings.timeout, next_id, sandbox=self._sandbox)
        return options.trial.prepare(test, options.devices, self.settings, our_fixtures(self._item))

    def _account_for_keys(self, path: Path) -> None:
        file = configs_read(self._item.config)[path]
        if file.unsupported:
            lacking = "; ".join(file.unsupported)
            raise RanksError("unsupported", f"{path.name} asks for what recbench lacks: {lacking}")
        self._ignored = f"ignored in {path.name}: {file.ignored}" if file.ignored else ""

    def _call(self) -> None:
        if not self.shares_groups:
            self._measure()
            return
        self._trial = self._trial or greenlet(self._measure)
        self._trial.switch()

    def _await_round(self) -> None:
        ranks = self._services.ranks
        sides = [ranks.side]
        ranks.side.teardown()
        if self._services.options.pairing:
            sides.append(ranks.control.side)
            # The control's teardown is no part of the test under way.
            with contextlib.suppress(RanksError):
                ranks.control.side.teardown()
        self._services.progress.clear()
        with contextlib.ExitStack() as stack:
            for transcript in ranks.transcripts:
                stack.enter_context(transcript.set_aside())
            protocol = getcurrent().parent
            assert protocol is not None
            protocol.switch()
        for side in sides:
            side.return_to(self.test())

    def _measure(self) -> None:
        side, runner = self._services.ranks.side, self._services.runner
        self._services.progress.set("running")
        with self._phase("call"):
            if not (ready := side.call()):
                runner.check_needs_no_measuring(self._item)
                return
            self._sandbox = side.test.sandbox
            launch = Launch(side, ready)
            trial = runner.trial_for(
                launch, self.settings, self._await_round if self.shares_groups else None
            )
            evidence = trial.run()
            if self.settings.versus:
                self.launches = [one.data for one in trial.launches]
            evidence.observations.notes += remarks_on_settings(self.settings, launch.data)
        self._evidence = evidence
        self._note_unread_sweeps(self._evidence)
        if self._ignored:
            self._evidence.observations.notes.append(self._ignored)
        result = build_result(self._evidence)
        step_times = [time for turn in launch.data.turns for time in turn.step_times()]
        other_plugins.hand_over(self._item, result, step_times)
        if result.outcome == "failed":
            pytest.fail(runner.failure_message(self._item, result), pytrace=False)

    def _note_unread_sweeps(self, evidence: Evidence) -> None:
        seen, read = evidence.observations, evidence.comparison.current.settings
        seen.unread_sweeps = [
            name
            for name in swept_settings(self._item)
            if name not in NOT_WORKLOAD
            and name not in read
            and getattr(self.settings, name) is not None
            # Every benchmark obeys it, though it joins the identity only when it is on.
            and name != "cuda_graph"
        ]
        seen.notes += [
            f"{name} is swept, and this test does not read it" for name in seen.unread_sweeps
        ]

    def _teardown(self) -> None:
        if self.is_waiting:
            return
        reached, self._reached_ranks = self._reached_ranks, False
        if not reached:
            return
        with self._phase("teardown"):
            self._services.ranks.side.teardown()
            self._torn_down = True

    def note_report(self, report: pytest.TestReport) -> None:
        """Called with pytest's report of each phase, after other plugins have had their say."""
        self._reports.append(report)
        if self.is_waiting and report.when == "teardown":
            self._reports.clear()
        elif self.is_waiting and not report.passed:
            # Another plugin has skipped or failed the test, and would do so in every round.
            self.abandon()

    def conclude(self) -> TestConclusion:
        """After the teardown's report. The proxy is then ready for a rerun of its test."""
        reports, self._reports = self._reports, []
        evidence, self._evidence = self._evidence, None
        torn_down, self._torn_down = self._torn_down, False
        if evidence is None:
            reason = next((_stored_reason(report) for report in reports if not report.passed), None)
            return TestConclusion(id=self.id, no_result=reason)
        # A failure that the gate gave is told by the result itself.
        gates_own = reports[1:2] if build_result(evidence).outcome == "failed" else []
        errors = [_stored_reason(one) for one in reports if one.failed and one not in gates_own]
        ending = Ending(_outcome(reports), errors[0] if errors else None, complete=torn_down)
        result = build_result(evidence, ending)
        return TestConclusion(id=self.id, result=result)

    @contextlib.contextmanager
    def _phase(self, when: str) -> Iterator[None]:
        try:
            yield
        except RanksError as error:
            raise self._as_outcome(error) from None
        except RecbenchError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        finally:
            self._services.progress.clear()
            for transcript in self._services.ranks.transcripts:
                transcript.replay(self._item, when)

    def _as_outcome(self, error: RanksError) -> BaseException:
        if isinstance(error, RunEndedError):
            return pytest.exit.Exception(error.text, error.returncode)
        if error.outcome == "xfailed":
            return pytest.xfail.Exception(error.text)
        text = error.text
        options = self._services.options
        may_skip = not options.policy.strict or allowing_all(options.allowances, self.id)
        if error.outcome == "unsupported" and not may_skip:
            text += "; --recbench-strict allows no skip for that. Deselect the test if it is meant"
        elif error.outcome != "failed":
            return skip_at_the_test(text)
        if self._reached_ranks:
            text = self._services.options.trial.explain_failure(
                self._services.ranks.side.test, text
            )
        wants_pdb = self._item.config.getoption("usepdb", False)
        if wants_pdb and (why := self._services.ranks.terminal.why_absent()):
            text += f"\n\n--pdb: {why}. Here, --showlocals shows each rank's variables."
        return pytest.fail.Exception(text, pytrace=False)


def _calls_script(item: pytest.Item) -> bool:
    """Knowing it beforehand saves a launch. A call from a helper is found when it is made."""
    try:
        return isinstance(item, pytest.Function) and "recbench.script(" in getsource(item.function)
    except (OSError, TypeError):
        return False


def _stored_reason(report: pytest.TestReport) -> str:
    return without_asserted_values(redact(reason_of(report)))


def _outcome(reports: list[pytest.TestReport]) -> TestOutcome:
    if any(report.failed for report in reports):
        return "failed"
    for report in reports:
        if report.skipped:
            return "xfailed" if hasattr(report, "wasxfail") else "skipped"
    return "passed"
