"""Stands in for a distributed test: each phase runs on ranks, and its outcome is raised here.

Benchmarks share groups of ranks. Each run of a benchmark needs processes that have not run it
before, but they may have run others. So a benchmark that needs another run first lets the
benchmarks after it catch up, and one new group then serves them all. The later benchmarks keep
their outcomes until pytest reaches them.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from inspect import getsource
from itertools import groupby
from pathlib import Path

import pytest

from pytest_recbench.controller import other_plugins
from pytest_recbench.controller.groups.failures import RanksError
from pytest_recbench.controller.groups.starter import Test
from pytest_recbench.controller.phases import Phases
from pytest_recbench.controller.progress import Progress
from pytest_recbench.controller.rank_manager import RankManager
from pytest_recbench.controller.references import renamed
from pytest_recbench.controller.results import TestConclusion
from pytest_recbench.controller.run_options import RunOptions
from pytest_recbench.controller.runner import BenchmarkRunner, check_gate, remarks_on_settings
from pytest_recbench.controller.trials.launch import Launch
from pytest_recbench.controller.trials.trial import RUNS, Trial
from pytest_recbench.gate.launches import LaunchData
from pytest_recbench.gate.results import TrialResult, build_result
from pytest_recbench.plugin.config_files import ConfigBenchmark
from pytest_recbench.plugin.fixtures import our_fixtures
from pytest_recbench.plugin.markers import configs_read, swept_settings
from pytest_recbench.protocol.launching import SandboxSpec
from pytest_recbench.records.metrics import KERNEL_LAUNCHES
from pytest_recbench.records.platform import DEVICE_TYPES, DeviceKind
from pytest_recbench.report.table import short_name
from pytest_recbench.settings.vocabulary import NOT_WORKLOAD, Settings

_MAX_RESTARTS = 3


def consecutive_benchmarks(
    config: pytest.Config, items: Sequence[pytest.Item], proxies: Mapping[pytest.Item, "Proxy"]
) -> Iterator[list["Proxy"]]:
    """Yield each sequence of consecutive benchmarks, which may share groups of ranks.

    Any other test ends a sequence, since it may prepare something for the tests after it.
    """
    if any(config.getoption(name, None) for name in ("recbench_no_rounds", "usepdb", "trace")):
        return
    for is_benchmark, group in groupby(
        items, lambda item: item in proxies and "recbench" in our_fixtures(item)
    ):
        if is_benchmark:
            yield [proxies[item] for item in group]


def waiting(benchmarks: Sequence["Proxy"]) -> list["Proxy"]:
    """Return the benchmarks that need another run, in the order in which they get it."""
    places = [(one.schedule_key, index) for index, one in enumerate(benchmarks)]
    return [benchmarks[index] for _, index in sorted(pair for pair in places if pair[0])]


@dataclass(frozen=True)
class Services:
    """What all proxies of a run share."""

    options: RunOptions
    ranks: RankManager
    runner: BenchmarkRunner
    progress: Progress


class Proxy:
    """Replaces the set-up, call and teardown of one distributed test in the user's pytest.

    Each replacement has the ranks run that phase, and raises their outcome here. If the call
    reaches `recbench(step)`, a trial measures it in as many runs as it needs, and the test fails if
    the gate says so. Some or all of those runs may be taken while pytest is still on an earlier
    benchmark, so each phase's outcome is kept until pytest asks for it.
    """

    def __init__(self, item: pytest.Item, settings: Settings, services: Services) -> None:
        self.settings = settings
        self.following: Proxy | None = None
        self.sharing: Sequence[Proxy] = [self]
        """This proxy, and the later benchmarks that share groups of ranks with it."""
        self.launches: tuple[LaunchData, LaunchData] | None = None
        """The launches that gave its counters and its sample. Kept only if it is to be ranked."""
        self._item = item
        self._services = services
        self._ignored = ""
        self.chooses_its_ranks = self._runs_a_command = _calls(item, "command")
        self._runs_a_program = self._runs_a_command or _calls(item, "script")
        self._loop_lengths: list[int] = []
        """The number of steps after which the user's loop ended, for each time that it did."""
        self._reset()

    def _reset(self) -> None:
        services = self._services
        self.phases = Phases(self._item, services.options, services.ranks, services.progress)
        self._is_set_up = self._is_called = False
        self._trial: Trial | None = None
        self._trial_result: TrialResult | None = None

    def install(self) -> None:
        """Replace the item's phases in place: other plugins rely on its class, marks and id."""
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
    def schedule_key(self) -> tuple[object, ...] | None:
        """The sort key of the next run, or None if none is needed.

        It groups runs by kind, and then so that those which one group can serve are adjacent.
        """
        if self.phases.errors:
            return None
        if not self._is_called:
            return 0, 0
        if not (self._trial and (run := self._trial.next_run)):
            return None
        order = list(RUNS).index(run)
        return order, self._trial.runs.count(run), self.shape, self._trial.reference_name

    def _setup(self) -> None:
        if not self._is_set_up:
            self._services.progress.start(short_name(self.id))
            self._set_up()
        self.phases.replay("setup")

    def _set_up(self) -> None:
        self._is_set_up, settings = True, self.settings
        with self.phases.recording("setup"):
            if why := self._services.options.devices.shortage(settings.device, settings.world_size):
                raise RanksError("unsupported", why)
            if settings.cuda_graph and not DEVICE_TYPES[settings.device].accelerator:
                raise RanksError("unsupported", "cuda_graph needs a GPU, and these are CPU ranks")
            if settings.config:
                self._check_config_keys(settings.config)
            test = self.test()
            side = self._services.ranks.side
            with other_plugins.paused(self._item):
                side.get_ready(test)
            self.phases.on_ranks = True
            side.begin()

    def test(self) -> Test:
        """Describe the test for the side that is to run it."""
        following, options = self.following, self._services.options
        settings = self.settings
        on_accelerator = DEVICE_TYPES[settings.device].accelerator
        named = (*(settings.gate or ()), *settings.tolerance, *settings.limits)
        counts_kernels = on_accelerator and KERNEL_LAUNCHES in named
        attaches_cupti = counts_kernels or (on_accelerator and options.wants_profile)
        test = Test(
            self.id,
            *self.shape,
            self.settings.timeout,
            following.id if following and following.shape == self.shape else None,
            sandbox=SandboxSpec(writes=self.settings.writes),
            loop_steps=min(self._loop_lengths, default=None),
            timed=options.policy.mode != "counters" and not attaches_cupti,
            counts_kernels=counts_kernels,
            attaches_cupti=attaches_cupti,
        )
        test = options.trial.prepare(test, options.devices, self.settings, our_fixtures(self._item))
        if self._runs_a_program:
            return test.running_a_program(is_command=self._runs_a_command)
        return test

    def _check_config_keys(self, path: Path) -> None:
        """Raise if the config file has unsupported keys, and keep a note of its ignored ones."""
        file = configs_read(self._item.config)[path]
        if file.unsupported:
            lacking = "; ".join(file.unsupported)
            raise RanksError("unsupported", f"{path.name} asks for what recbench lacks: {lacking}")
        self._ignored = f"ignored in {path.name}: {file.ignored}" if file.ignored else ""

    def _call(self) -> None:
        while self.schedule_key:
            first, *others = waiting(self.sharing)
            alike = others and others[0].schedule_key == first.schedule_key
            with contextlib.nullcontext() if first is self else other_plugins.paused(self._item):
                first.take_run(others[0].id if alike else None)
        if self._trial and "call" not in self.phases.errors:
            with self.phases.recording("call"):
                self._judge(self._trial)
        self.phases.replay("call")
        self.phases.replay("setup")  # It may have been set up again.

    def take_run(self, next_id: str | None) -> None:
        """Run the test once more on ranks, to the end of its teardown."""
        progress = self._services.progress
        if self._is_called or not self._is_set_up:
            progress.start(short_name(self.id), announced=False)
        if not self._is_set_up:
            self._set_up()
        if not self.phases.errors:
            with self.phases.recording("call"), self._starting_over_if_the_loop_ends():
                if self._trial:
                    self.phases.on_ranks = True
                    self._trial.take_run(next_id)
                else:
                    self._take_first_run()
        self._tear_down()
        if self.schedule_key:
            progress.expect_another()

    @contextlib.contextmanager
    def _starting_over_if_the_loop_ends(self) -> Iterator[None]:
        """Discard the trial if the user's loop ends early. The next one fits its launches to it."""
        try:
            yield
        except RanksError as error:
            if not error.loop_steps or len(self._loop_lengths) == _MAX_RESTARTS:
                raise
            self._loop_lengths.append(error.loop_steps)
            self._is_set_up, self._is_called, self._trial = False, False, None

    def _take_first_run(self) -> None:
        side, runner = self._services.ranks.side, self._services.runner
        self._is_called = True
        self._services.progress.set("running")
        if not (ready := side.call()):
            runner.check_has_no_baseline(self._item)
            return
        sandbox = side.test.sandbox
        self._runs_a_program, self._runs_a_command = sandbox.script, sandbox.command
        self._trial = runner.trial_for(Launch(side, ready), self.settings)
        self._trial.begin()

    def _judge(self, trial: Trial) -> None:
        """Build the finished trial's result, and store a failure for the call if the gate fails."""
        trial_result = trial.trial_result()
        if (former := renamed(self.id, self._services.runner.former_names)) != self.id:
            trial_result = replace(
                trial_result, differences=[f"compared with its former name, {former}"]
            )
        trial_result.observations.notes += remarks_on_settings(self.settings, trial.sample)
        check_gate(trial_result)
        if self.settings.versus:
            self.launches = trial.first.data, trial.sample
        self._trial_result = trial_result
        self._note_unread_sweeps(self._trial_result)
        if self._ignored:
            self._trial_result.observations.notes.append(self._ignored)
        result = build_result(self._trial_result)
        other_plugins.hand_over(self._item, result, trial.sample.step_times())
        if result.outcome == "failed":
            message = self._services.runner.failure_message(self._item, result)
            self.phases.errors["call"] = pytest.fail.Exception(message, pytrace=False)

    def _note_unread_sweeps(self, trial_result: TrialResult) -> None:
        seen, read = trial_result.observations, trial_result.comparison.current.settings
        seen.unread_sweeps = [
            name
            for name in swept_settings(self._item)
            if name not in NOT_WORKLOAD
            and name not in read
            and getattr(self.settings, name) is not None
            # Every benchmark uses cuda_graph, but it is recorded as read only when it is on.
            and name != "cuda_graph"
        ]
        seen.notes += [
            f"{name} is swept, and this test does not read it" for name in seen.unread_sweeps
        ]

    def _teardown(self) -> None:
        self._tear_down()
        self.phases.replay("teardown")

    def _tear_down(self) -> None:
        if self.phases.on_ranks:
            with self.phases.recording("teardown"):
                self._services.ranks.side.teardown()
            self.phases.on_ranks = False

    def conclude(self) -> TestConclusion:
        """Return the test's conclusion, and reset the proxy in case the test is rerun."""
        conclusion = self.phases.conclude(self._trial_result)
        self._reset()
        return conclusion


def _calls(item: pytest.Item, method: str) -> bool:
    """Tell from its source whether a test calls `recbench.script` or `recbench.command`.

    Knowing this in advance saves a launch. A call from a helper is only detected at run time.
    """
    if isinstance(item.parent, ConfigBenchmark):
        return getattr(item, "originalname", None) == method
    try:
        source = getsource(item.function) if isinstance(item, pytest.Function) else ""
    except (OSError, TypeError):
        return False
    return bool(re.search(rf"^[^#'\"\n]*\brecbench\.{method}\(", source, re.MULTILINE))
