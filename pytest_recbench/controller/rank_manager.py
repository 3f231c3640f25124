"""Creates the sides of a run, and decides the hosts, Python, imports and files of their ranks."""

import os
import re
import secrets
import sys
import time
from collections.abc import Collection, Sequence
from functools import cached_property, partial
from importlib import util
from pathlib import Path

import psutil
import pytest

from pytest_recbench._compat.names import DYNAMO_MODULE
from pytest_recbench.controller import other_plugins
from pytest_recbench.controller.groups.cluster import Cluster
from pytest_recbench.controller.groups.hosts import HostPool, LocalPool, Placement
from pytest_recbench.controller.groups.monarch import MonarchPool
from pytest_recbench.controller.groups.side import Side
from pytest_recbench.controller.groups.starter import GroupStarter, ImportLimits
from pytest_recbench.controller.output import CapturedOutput, Terminal
from pytest_recbench.controller.progress import Progress, TimeBreakdown
from pytest_recbench.controller.run_options import RunOptions
from pytest_recbench.controller.trials.trial import Changes
from pytest_recbench.diagnosis.hunks import Hunk
from pytest_recbench.ids import file_of
from pytest_recbench.plugin.markers import configs_read
from pytest_recbench.protocol.channel import read_secret
from pytest_recbench.protocol.hosts import Admitted
from pytest_recbench.protocol.launching import CurrentTests, Job, Revert, Runtime, Undo
from pytest_recbench.protocol.paths import in_project, module_files
from pytest_recbench.records.platform import DEVICE_TYPES, DeviceKind
from pytest_recbench.units import name_ranks

_FOR_BENCHMARKS = re.compile(r"(^|[_-])(bench(marks?|es)?|tests?|perf(ormance)?)($|[_-])")
# What a launcher imports before it forks ranks. Each list extends the one before it.
TORCH = ["torch", "pytest_recbench.rank.reuse"]
COMMUNICATING = [*TORCH, "pytest_recbench.rank.benchmark"]
# Optimizers import dynamo, which would otherwise cost every launch seconds, and count as memory.
MEASURING = [*COMMUNICATING, DYNAMO_MODULE]
TORCHREC = [*MEASURING, "torchrec", "torchrec.distributed", "torch.distributed.optim"]
BUILT_IN = [
    *TORCHREC,
    "pytest_recbench.workloads.torchrec.training",
    "pytest_recbench.workloads.torchrec.batches",
]
_FORWARDED = (
    "PYTEST_ADDOPTS",
    "PYTEST_PLUGINS",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD",
    "PYTHONHASHSEED",
)
"""The only variables sent to other hosts, which need them to collect the same tests."""
_MIN_IMPORT_SECONDS = 5.0


def current_tests(
    config: pytest.Config, test_files: Collection[str], project: Path
) -> CurrentTests:
    """Return the working tree's files that both sides run under `--recbench-tests current`.

    These are the test files, their conftests and settings, and the helpers that they import.
    Including too much would compare the candidate with itself. So a module counts as a helper only
    within a test's folder that is named for benchmarks or tests, and a script never does.
    """
    tests = [Path(file).resolve() for file in test_files]
    modules = [*sys.modules.values(), *config.pluginmanager.get_plugins()]
    imported = {Path(name).resolve() for name in module_files(modules)}
    folders = {
        folder
        for test in tests
        for folder in test.parents
        if project in folder.parents and _FOR_BENCHMARKS.search(folder.name.lower())
    }
    files = {
        *tests,
        *(path.resolve() for path in [*configs_read(config), config.inipath] if path),
        *(path for path in imported if path.name == "conftest.py" or folders & set(path.parents)),
    }

    def within(paths: Collection[Path]) -> tuple[str, ...]:
        return tuple(sorted(str(p.relative_to(project)) for p in paths if in_project(p, project)))

    return CurrentTests(files=within(files), folders=within(folders))


@pytest.hookimpl(trylast=True)
def pytest_recbench_make_hosts(config: pytest.Config, options: RunOptions) -> HostPool:
    if options.cluster is None:
        return LocalPool()
    start = str(config.invocation_params.dir)
    admitted = Admitted(started_in=start, project=[start, str(options.project)])
    if options.cluster.launcher == "monarch":
        hook = config.hook.pytest_recbench_monarch_job
        job = partial(hook, config=config, hosts=options.devices.hosts)
        return MonarchPool(options.cluster, options.devices, admitted, job)
    return Cluster(options.cluster, read_secret(os.environ), options.devices, admitted)


def _folder_name() -> str:
    return f"recbench-{secrets.token_hex(6)}"


def as_revert(hunk: Hunk) -> Revert:
    return Revert(
        path=hunk.path,
        old_path=hunk.old_path,
        lines=None if hunk.is_whole_file else (hunk.start, hunk.start + len(hunk.added)),
        old_lines=(hunk.old_start, hunk.old_start + len(hunk.removed)),
    )


class RankManager:
    """Starts ranks for this run: on which hosts, in which Python, with which job.

    It lives as long as the pytest session. It makes each side when a test first needs it, and ends
    all of their processes when pytest ends.
    """

    def __init__(self, config: pytest.Config, options: RunOptions, progress: Progress) -> None:
        self.time_breakdown = TimeBreakdown()
        self._config = config
        self._options = options
        self._progress = progress
        self.pool: HostPool = config.hook.pytest_recbench_make_hosts(config=config, options=options)
        self._files: dict[str, str] = {}
        self.current_tests = CurrentTests()
        self._reference_files: dict[str, str] = {}
        """The files that references collect: the test files, and where moved ones used to be."""
        self._limits = ImportLimits({}, _MIN_IMPORT_SECONDS)
        self._modules = TORCH
        self._prepared = False
        self._sides: list[Side] = []
        self._environment = dict(os.environ)
        self._path = [str(config.invocation_params.dir / entry) for entry in sys.path]
        self.terminal = Terminal(config)
        self.captured_outputs = [CapturedOutput(config, progress, terminal=self.terminal)]
        self._references: dict[tuple[str, CurrentTests], Side] = {}
        pairing = options.pairing
        self._checks_out = bool(pairing and pairing.revision) or (
            options.in_git and not options.policy.updating
        )

    def expect(self, timeouts: dict[pytest.Item, float], modules: list[str]) -> None:
        """Record the selected tests' files and timeouts, and the modules to import for them.

        Call it after collection and before any test. It copies the environment, so that one test's
        changes to that do not reach another's ranks.
        """
        self._environment, self._modules = dict(os.environ), modules
        by_file: dict[str, float] = {}
        for item, timeout in timeouts.items():
            file = file_of(item.nodeid)
            self._files[file] = self._reference_files[file] = str(item.path)
            by_file[file] = max(timeout, by_file.get(file, 0))
        if self._config.option.recbench_tests == "current":
            self.current_tests = self.current_test_files
        # Allow twice this process's time to import the same files, as ranks import concurrently.
        own_time = time.time() - psutil.Process().create_time()
        self._limits = ImportLimits(by_file, max(_MIN_IMPORT_SECONDS, 2 * own_time))

    def warm_up(self) -> None:
        """Start importing, or letting hosts join, while pytest collects or runs other tests."""
        self._prepared = True
        pairing, device = self._options.pairing, self._options.devices.runs_on
        pythons = [None, pairing.python] if pairing and pairing.python else [None]
        self.pool.prepare([self._runtime(python, device) for python in pythons])

    @cached_property
    def side(self) -> Side:
        """The candidate's side."""
        job = self._job()
        if revision := self._options.revision:
            job.revision, job.reference = revision, _folder_name()
        return self._new_side(None, job, self.captured_outputs[0])

    def extra_side(self) -> Side:
        """Return a new side of the working tree, for launches outside any running test."""
        return self._new_side(None, self._job(), CapturedOutput(self._config, self._progress))

    @cached_property
    def current_test_files(self) -> CurrentTests:
        return current_tests(self._config, self._files.values(), self._options.project)

    def let_references_collect(self, file: str) -> None:
        self._reference_files.setdefault(file, str(self._config.rootpath / file))

    def reference_side(
        self, name: str, commit: str | None, python: str | None, tests: CurrentTests
    ) -> Side:
        """Return the side that runs this reference. Only one reference keeps ranks at a time."""
        if (key := (name, tests)) not in self._references:
            job = self._job()
            job.current_tests, job.files = (
                tests,
                self._files if tests.files else self._reference_files,
            )
            self._references[key] = self._reference_side(job, name, commit, python)
        for other in self._references.keys() - {key}:
            self._references[other].stop()
        return self._references[key]

    def copy_side(self, changes: Changes, ids: Sequence[str], undone: Collection[Hunk]) -> Side:
        """Return a side that runs these tests in a copy of the candidate with some hunks undone.

        The candidate's and the references' ranks are stopped first, to free their devices.
        """
        self.side.stop()
        for side in self._references.values():
            side.stop()
        job, files = self._job(), set(map(file_of, ids))
        job.files = {id_: path for id_, path in self._reference_files.items() if id_ in files}
        job.revision, job.reference = changes.commit, _folder_name()
        job.undo = Undo(candidate=changes.candidate, reverts=tuple(map(as_revert, undone)))
        job.no_terminal = "this is a copy of the code, with hunks undone"
        return self._new_side(
            None, job, CapturedOutput(self._config, self._progress, other_side="a copy")
        )

    def listing_side(self, paths: list[Path]) -> Side:
        """Return a reference side that collects `paths`, and not only the candidate's files."""
        job, pairing = self._job(), self._options.pairing
        assert pairing is not None
        # Use the reference's own test files, or a removed benchmark would go unnoticed.
        job.list_paths, job.current_tests = list(map(str, paths)), CurrentTests()
        commit = pairing.revision.commit if pairing.revision else None
        return self._reference_side(job, pairing.compared_with.name, commit, pairing.python)

    def _reference_side(self, job: Job, name: str, commit: str | None, python: str | None) -> Side:
        job.revision, job.reference = commit, _folder_name()
        captured_output = CapturedOutput(self._config, self._progress, other_side=name)
        captured_output.phase = self.captured_outputs[0].phase
        self.captured_outputs.append(captured_output)
        return self._new_side(python, job, captured_output)

    def _new_side(self, python: str | None, job: Job, captured_output: CapturedOutput) -> Side:
        starter = GroupStarter(partial(self._place, python), job, captured_output, self._limits)
        self._sides.append(Side(starter, self.time_breakdown))
        return self._sides[-1]

    def _place(self, python: str | None, device: DeviceKind, world_size: int) -> Placement:
        if not self._prepared:  # as in an xdist worker, which may never get a test
            self.warm_up()
        count = self._options.devices.hosts_for(device, world_size)
        assert count is not None
        hosts = self.pool.hosts(count, self._progress.show)
        return Placement(hosts, world_size, self._runtime(python, device), remote=self.pool.remote)

    def _job(self) -> Job:
        return Job(
            args=[str(arg) for arg in self._config.invocation_params.args],
            cwd=str(self._config.invocation_params.dir),
            rootdir=str(self._config.rootpath),
            files=self._files,
            libraries=self._libraries(),
            options=other_plugins.shared_options(self._config),
            has_cache=self._config.pluginmanager.has_plugin("cacheprovider"),
            coverage_file=other_plugins.coverage_file(self._config),
            project=str(self._options.project),
            current_tests=self.current_tests,
            shared_folder=self.pool.shared_folder,
            timed=self._options.policy.mode != "counters",
            watches_files=self._options.in_git or self._options.pairing is not None,
            checks_out=self._checks_out,
            no_terminal=self.terminal.why_absent(),
        )

    def _runtime(self, python: str | None, device: DeviceKind) -> Runtime:
        remote = self.pool.remote
        is_same_python = python is None and not remote
        forwarded = {name: self._environment.get(name, "") for name in _FORWARDED}
        with_torchrec = DEVICE_TYPES[device].forks_with_torchrec
        return Runtime(
            python=python,
            device=device,
            path=[
                p
                for p in self._path
                if is_same_python or in_project(Path(p).resolve(), self._options.project)
            ],
            replace_path=is_same_python,
            environment=forwarded if remote else self._environment,
            modules=[name for name in self._libraries() if with_torchrec or name in MEASURING],
        )

    def _libraries(self) -> list[str]:
        return [] if self._project_holds_libraries() else self._modules

    def _project_holds_libraries(self) -> bool:
        """Tell whether the project holds torch, TorchRec or FBGEMM, so each side needs its own."""
        if not self._checks_out:
            return False
        specs = [util.find_spec(name) for name in ("torch", "torchrec", "fbgemm_gpu")]
        origins = [Path(spec.origin).resolve() for spec in specs if spec and spec.origin]
        return any(in_project(origin, self._options.project) for origin in origins)

    def stop_ranks(self) -> list[str]:
        """Stop every side's ranks, and return the unreported remarks on the candidate's."""
        unclean = {side: side.stop() for side in self._sides}
        if "side" not in vars(self):
            return []
        remarks, self.side.remarks = self.side.remarks, []
        if unclean[self.side]:
            remarks.append(
                f"{name_ranks(unclean[self.side])} did not exit cleanly after the last test, "
                "and had to be killed; the results stand"
            )
        return remarks

    def close(self) -> None:
        for side in self._sides:
            side.kill()
        self.pool.close()
