"""Sets up each benchmark's trial, with its baselines, reference and allowances.

It also suggests the commands that update baselines, and finds mistakes in a test's settings that
show only once the test has run.
"""

import math
import os
import shlex
from collections.abc import Collection, Iterator
from functools import cached_property, partial
from pathlib import Path

import pytest

from pytest_recbench import git
from pytest_recbench.controller import other_plugins
from pytest_recbench.controller.groups.starter import Test
from pytest_recbench.controller.progress import Progress
from pytest_recbench.controller.rank_manager import RankManager
from pytest_recbench.controller.references import References, find_renames, renamed
from pytest_recbench.controller.run_options import RunOptions
from pytest_recbench.controller.trials.launch import Launch
from pytest_recbench.controller.trials.trial import Trial, TrialOptions
from pytest_recbench.errors import RecbenchError, unknown_name
from pytest_recbench.gate.allowances import (
    Allowance,
    Allows,
    allowance_for_whole_test,
    exact_pattern,
    parse_allowance,
)
from pytest_recbench.gate.launches import LaunchData
from pytest_recbench.gate.policy import Rules
from pytest_recbench.gate.results import TrialResult
from pytest_recbench.gate.unchecked import why_absent
from pytest_recbench.gate.updates import ChangedFile, updated_baselines
from pytest_recbench.records.baselines import BaselineFile
from pytest_recbench.records.files import parse_old_baselines, read_file
from pytest_recbench.records.metrics import KINDS, METRICS, PHASE
from pytest_recbench.records.results import BASELINES, BenchmarkResult
from pytest_recbench.records.store import BaselineStore
from pytest_recbench.redaction import redact
from pytest_recbench.report.failure import BaselineHelp, failure_message
from pytest_recbench.settings.vocabulary import Settings

ONE_AT_A_TIME = "the run has --recbench-pairing sequential"
_XDIST = "xdist's workers compete for the machine; run benchmarks without -n"
_REPEATED_OPTIONS = ("baselines", "gate", "hosts", "launcher", "listen", "shared-dir", "simulate")
_SHORTEST_USEFUL_BUDGET = 1.0


class BenchmarkRunner:
    """Creates each benchmark's trial, and holds the baselines of the whole run."""

    def __init__(
        self, config: pytest.Config, options: RunOptions, ranks: RankManager, progress: Progress
    ) -> None:
        self._config = config
        self._options = options
        self._ranks = ranks
        self._progress = progress
        self.store = BaselineStore(options.baselines)
        self._references = References(options, ranks, self.store)
        self.former_names: dict[str, str] = {}
        """The old name of each benchmark function that was renamed since its reference."""

    @cached_property
    def baselines(self) -> list[BaselineFile]:
        return [] if self._options.pairing else list(self.store.load().values())

    def follow_renames(self, ids: Collection[str]) -> None:
        """Detect renamed benchmarks, and give them the baselines and references of their old ids.

        An update also renames the stored baselines.
        """
        if not (self._ranks.current_tests.files or self._options.revision):
            root = self._config.rootpath
            self.former_names = find_renames(root, self._options, self.baselines, ids)
        names = {old: new for new, old in self.former_names.items()}
        for index, file in enumerate(self.baselines):
            entries = {renamed(id_, names): entry for id_, entry in file.benchmarks.items()}
            self.baselines[index] = file.model_copy(update={"benchmarks": entries})
        if names and self._options.policy.updating and not self._config.option.collectonly:
            self.store.rename(partial(renamed, names=names))

    @cached_property
    def changed_baselines(self) -> list[ChangedFile]:
        """In a run paired with a revision, the baseline files that the change has touched."""
        pairing, folder = self._options.pairing, self.store.folder.resolve()
        revision = pairing.revision if pairing else None
        # A bisection looks for a difference, whether it was intended or not.
        if self._config.option.recbench_revision:
            return []
        if not (revision and folder.is_relative_to(revision.repository)):
            return []
        changed = []
        for name, raw in git.changed_since(revision.repository, revision.commit, folder).items():
            path = revision.repository / name
            if path.suffix != ".json" or path.parent.name not in KINDS:
                continue
            new = read_file(path) if path.exists() else None
            if (old := parse_old_baselines(path, raw)) and isinstance(new, BaselineFile | None):
                changed.append(ChangedFile(name, old, new))
        return changed

    def removal_of(self, test_id: str) -> Allowance | None:
        """Return an allowance for a missing benchmark, if the change also pruned its baselines."""
        device = self._options.devices.kind
        changed = [file for file in self.changed_baselines if file.old.platform.device == device]
        had = next((file for file in changed if test_id in file.old.benchmarks), None)
        # If another file still has the test, a file was only renamed or a machine retired.
        if had is None or any(
            test_id in file.benchmarks and file.platform.device == device
            for file in self.store.load().values()
        ):
            return None
        return parse_allowance(exact_pattern(test_id), f"the removal from {had.name}")

    @cached_property
    def _commit(self) -> str | None:
        return git.current_commit(self._config.rootpath)

    def check_has_no_baseline(self, item: pytest.Item) -> None:
        """Raise if a test that did not call `recbench(...)` has an enforced baseline."""
        if not self._options.policy.enforces or allowance_for_whole_test(
            self._options.allowances, item.nodeid
        ):
            return
        if any(item.nodeid in file.benchmarks for file in self.baselines):
            raise RecbenchError(
                "not measured: this test has a baseline, and did not call recbench(...). If it is "
                "not meant to be a benchmark, rename it and run --recbench-prune"
            )

    def trial_for(self, launch: Launch, settings: Settings) -> Trial:
        self._progress.set("measuring")
        run, test_id = self._options, launch.side.test.id
        former_id = renamed(test_id, self.former_names)
        options = TrialOptions(
            rules=Rules(
                settings.tolerance,
                settings.gate,
                run.policy,
                allowances=self._allowances(launch, former_id),
                limits=settings.limits,
                changed_devices=self._has_changed_devices(launch.side.test, settings),
            ),
            budget=settings.budget,
            progress=self._progress.set,
            search_budget=math.inf if run.culprits == "unbounded" else settings.budget,
            copy_side=None if run.culprits == "off" else self._ranks.copy_side,
            root=self._config.rootpath.resolve(),
            commit=self._commit,
            baselines=self.baselines,
            in_repository=run.in_repository,
            compared_with=run.pairing.compared_with if run.pairing else BASELINES,
            reference=self._references.of(test_id, former_id, launch.data.platform),
            why_sequential=ONE_AT_A_TIME if run.one_at_a_time else None,
            disturbance=_XDIST if run.under_xdist else other_plugins.why_untimed(self._config),
            on_this_host=not self._ranks.pool.remote,
            is_ranked=settings.versus is not None,
            wants_profile=run.wants_profile,
            profile_folder=run.profile,
            trace_folder=run.record,
        )
        return run.trial(launch, options)

    def _has_changed_devices(self, test: Test, settings: Settings) -> bool:
        """Tell whether the test chose its own devices, though the run has its baseline's."""
        devices = self._options.devices
        if test.sandbox.command and self._options.pairing:
            return True
        has_others = (settings.device, settings.world_size) != (devices.kind, devices.count)
        return (has_others or test.sandbox.command) and any(
            file.platform.device == devices.kind
            and not devices.shortage(devices.kind, file.platform.world_size)
            for file in self.baselines
            if test.id in file.benchmarks
        )

    def _allowances(self, launch: Launch, former_id: str) -> list[Allows]:
        test_id, data = launch.side.test.id, launch.data
        ids = former_id, test_id
        return [
            *(one for one in self._options.allowances if one.matches(test_id)),
            *updated_baselines(self.changed_baselines, ids, data.conditions, data.platform),
        ]

    def failure_message(self, item: pytest.Item, result: BenchmarkResult) -> str:
        folder, start = (
            self._config.getoption("recbench_baselines"),
            self._config.invocation_params.dir,
        )
        if not folder and not start.is_relative_to(self._config.rootpath):
            folder = os.path.relpath(self.store.folder, start)
        accept = None
        if report := self._config.getoption("recbench_json"):
            words = ["recbench", "accept", report, "--test", item.nodeid]
            words += ["--baselines", folder] if folder else []
            accept = shlex.join(words)
        help_ = BaselineHelp(
            self.store.folder,
            [file.platform for file in self.baselines],
            self.update_command([as_argument(self._config, item.path, item.nodeid)]),
            accept,
        )
        return failure_message(result, help_)

    def update_command(self, targets: list[str]) -> str:
        """Return the command that updates the baselines of `targets` with this run's options."""
        devices, option = self._options.devices, self._config.option
        words = ["pytest", *targets]
        if devices.limited:
            words += [devices.type.count_option, str(devices.count)]
        words += ["-m", option.markexpr] if option.markexpr else []
        for name in _REPEATED_OPTIONS:
            value = self._config.getoption(f"--recbench-{name}")
            if value and value not in ("all", "none"):
                words.append(f"--recbench-{name}={value}")
        words += [f"--recbench-set={redact(one)}" for one in option.recbench_set or []]
        return shlex.join([*words, "--recbench-update"])


def as_argument(config: pytest.Config, path: Path, test_id: str) -> str:
    """Return the pytest argument for a test or file, relative to where pytest was started."""
    _, separator, name = test_id.partition("::")
    return os.path.relpath(path, config.invocation_params.dir) + separator + name


def remarks_on_settings(settings: Settings, launch: LaunchData) -> Iterator[str]:
    """Yield notes on likely mistakes. Raise if `gate` or `limits` names an unknown metric."""
    if launch.platform.simulated:
        return
    if launch.turns and settings.budget < _SHORTEST_USEFUL_BUDGET:
        yield (
            f"budget={settings.budget:g} is the seconds to spend measuring, and no limit on the "
            'step; for that, write limits={"step_time": "50ms"}'
        )
    known = {*METRICS, *(name for rank in launch.recorded for name in rank)}
    for setting in ("gate", "limits", "tolerance"):
        for name in getattr(settings, setting) or ():
            if name in known or name.startswith(PHASE):
                continue
            problem = f"{setting}: {unknown_name('metric', name, known)}"
            # An unused tolerance is harmless, and may be meant for other tests.
            if setting != "tolerance":
                raise RecbenchError(problem)
            yield problem


def check_gate(trial_result: TrialResult) -> None:
    """Raise if `gate` names a metric that the benchmark lacks, and so would check nothing."""
    comparison, seen = trial_result.comparison, trial_result.observations
    taken = {*comparison.metrics, *seen.unavailable}
    for name in comparison.own_rules.gate or ():
        is_due = "step_time" in comparison.metrics or (name in METRICS and METRICS[name].exact)
        if is_due and name not in taken and not comparison.platform.simulated:
            raise RecbenchError(f"gate: {name} was not taken: {why_absent(name, comparison, seen)}")
