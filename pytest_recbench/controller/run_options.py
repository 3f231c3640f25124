"""This run's options, checked against each other and the machine before any test runs."""

import os
import shutil
from dataclasses import dataclass
from importlib import util
from pathlib import Path

import pytest

from pytest_recbench import git, stack
from pytest_recbench.controller.groups.cluster import ClusterOptions
from pytest_recbench.controller.groups.hosts import Devices, choose_devices
from pytest_recbench.controller.trials.measured import MeasuredTrial
from pytest_recbench.controller.trials.simulated import SimulatedDevices, SimulatedTrial
from pytest_recbench.controller.trials.trial import Trial
from pytest_recbench.errors import RecbenchError
from pytest_recbench.gate.allowances import OPTION, Allowance, parse_allowance, read_trailers
from pytest_recbench.gate.policy import Policy
from pytest_recbench.plugin.options import DEFAULT_JOIN_TIMEOUT, DEFAULT_LISTEN, refuse_conflicts
from pytest_recbench.protocol.channel import parse_address
from pytest_recbench.records.metrics import KINDS
from pytest_recbench.records.platform import CPU, CUDA, DEVICE_TYPES
from pytest_recbench.records.results import ComparedWith
from pytest_recbench.report.outputs import FORMS, check_replaceable
from pytest_recbench.simulation.hardware import find_hardware


@dataclass(frozen=True)
class Revision:
    repository: Path
    commit: str


@dataclass(frozen=True)
class Pairing:
    """The reference of a paired run: a revision, another interpreter, or both."""

    compared_with: ComparedWith
    revision: Revision | None
    python: str | None


@dataclass(frozen=True)
class RunOptions:
    """The run's checked command-line options, with paths made absolute."""

    trial: type[Trial]
    project: Path
    """The folder of the code under test: the repository, in a run that may check a commit out."""
    in_repository: bool
    """Whether the baseline folder is within a git repository."""
    in_git: bool
    """Whether the tests have commits in that repository, so that earlier code can be run."""
    culprits: str
    """How far to search for culprits: `off`, `bounded` or `unbounded`."""
    revision: str | None
    """The commit that stands in for the working tree, in a bisection."""
    one_at_a_time: bool
    devices: Devices
    policy: Policy
    allowances: list[Allowance]
    notes: list[str]
    """Notes for the report, about the merge base and commit trailers that were not understood."""
    baselines: Path
    prune: bool
    json: Path | None
    reports: dict[str, Path]
    history: Path | None
    profile: Path | None
    record: Path | None
    pairing: Pairing | None
    under_xdist: bool
    cluster: ClusterOptions | None

    @property
    def wants_profile(self) -> bool:
        """Whether each benchmark is profiled, even if nothing regresses."""
        return bool(self.profile or "html" in self.reports)


def read_options(config: pytest.Config) -> RunOptions:
    option, start = config.option, config.invocation_params.dir
    under_xdist = hasattr(config, "workerinput") or bool(config.getoption("numprocesses", None))
    refuse_conflicts(config, under_xdist)
    files = {form: _file(config, f"--recbench-{form}") for form in ("json", *FORMS)}
    named = [path for path in files.values() if path]
    if len(set(named)) < len(named):
        raise RecbenchError("two reports have the same path; give each its own")
    baselines = config.rootpath / "baselines"
    if option.recbench_baselines:
        baselines = start / Path(option.recbench_baselines).expanduser()
    for path in named:
        if path.resolve().parent in {(baselines / kind).resolve() for kind in KINDS}:
            raise RecbenchError(f"{path} would be taken for a baseline; write the report elsewhere")
    pairing = _pairing(config)
    given = [parse_allowance(text, OPTION) for text in option.recbench_allow or []]
    trailers, notes = read_trailers(_commits_of_the_change(config, pairing))
    if pairing and (revision := pairing.revision):
        name = option.recbench_against
        if revision.commit != git.resolve(revision.repository, name):
            notes.append(f"{name} has moved on, so its merge base {revision.commit[:12]} was run")
    repository = None if pairing else _repository_of(config.rootpath, baselines)
    has_use = baselines.is_dir() and not option.recbench_simulate
    in_git = bool(repository and has_use and git.tracks(repository, config.rootpath.resolve()))
    project = repository if repository and in_git else config.rootpath
    if pairing and pairing.revision:
        project = pairing.revision.repository
    return RunOptions(
        trial=SimulatedTrial if option.recbench_simulate else MeasuredTrial,
        project=project,
        in_repository=repository is not None,
        in_git=in_git,
        culprits=option.recbench_culprits or "bounded",
        revision=option.recbench_revision,
        one_at_a_time=option.recbench_pairing == "sequential",
        devices=_devices(config),
        policy=Policy(
            mode=option.recbench_gate or "all",
            strict=option.recbench_strict,
            fail_inconclusive=option.recbench_inconclusive == "fail",
            updating=option.recbench_update,
        ),
        allowances=[*given, *trailers],
        notes=notes,
        baselines=baselines,
        prune=option.recbench_prune and not option.collectonly,
        json=files.pop("json"),
        reports={form: path for form, path in files.items() if path},
        history=_folder(config, "--recbench-history"),
        profile=_folder(config, "--recbench-profile"),
        record=_folder(config, "--recbench-record"),
        pairing=pairing,
        under_xdist=under_xdist,
        cluster=_cluster(config),
    )


def _commits_of_the_change(config: pytest.Config, pairing: Pairing | None) -> list[tuple[str, str]]:
    """List the commits since the reference revision, whose trailers may hold allowances."""
    # A bisection looks for the commit that made a difference, whether it was intended or not.
    if not (pairing and pairing.revision) or config.option.recbench_revision:
        return []
    return git.messages_since(pairing.revision.repository, pairing.revision.commit)


def _repository_of(root: Path, baselines: Path) -> Path | None:
    """Return the repository that holds both the tests and their baselines, if there is one."""
    try:
        repository = git.repository_root(root)
    except RecbenchError:
        return None
    return repository if baselines.resolve().is_relative_to(repository) else None


def _file(config: pytest.Config, option: str) -> Path | None:
    given = config.getoption(option)
    path = config.invocation_params.dir / Path(given).expanduser() if given else None
    if path:
        check_replaceable(path, option)
    return path


def _folder(config: pytest.Config, option: str) -> Path | None:
    if not (given := config.getoption(option)):
        return None
    folder = config.invocation_params.dir / Path(given).expanduser()
    if blocking := next((path for path in (folder, *folder.parents) if path.is_file()), None):
        raise RecbenchError(f"{option}: {blocking} is a file; name a folder")
    return folder


def _devices(config: pytest.Config) -> Devices:
    option = config.option
    gpus, cpus, hosts = option.recbench_gpus, option.recbench_cpus, option.recbench_hosts
    if option.recbench_simulate:
        return _simulated_devices(config)
    if hosts:  # each host's GPUs are counted when it joins
        if not (count := gpus or cpus) or count % hosts:
            raise RecbenchError(
                f"--recbench-hosts {hosts} needs --gpus N or --recbench-cpus N, where N counts the "
                f"devices of all hosts together and is a multiple of {hosts}"
            )
        return Devices(CUDA.name if gpus else CPU.name, count, hosts=hosts)
    forbidden_by = None
    if option.recbench_strict:
        forbidden_by = "--recbench-strict"
    elif option.recbench_update:
        forbidden_by = "--recbench-update"
    elif os.environ.get("CI", "").lower() not in ("", "0", "false"):
        forbidden_by = "CI"
    return choose_devices(
        gpus=gpus, cpus=cpus, visible_gpus=stack.visible_gpus, forbidden_by=forbidden_by
    )


def _simulated_devices(config: pytest.Config) -> Devices:
    option = config.option
    try:
        hardware = find_hardware(option.recbench_simulate, config.invocation_params.dir)
    except RecbenchError as error:
        raise RecbenchError(f"--recbench-simulate: {error}") from None
    device = DEVICE_TYPES[hardware.device]
    if not (count := option.recbench_gpus if device.accelerator else option.recbench_cpus):
        needed = "--gpus N" if device.accelerator else "--recbench-cpus N"
        raise RecbenchError(f"--recbench-simulate {hardware.name} needs {needed}")
    return SimulatedDevices(device.name, count, hosts=hardware.hosts_for(count), hardware=hardware)


def _cluster(config: pytest.Config) -> ClusterOptions | None:
    option = config.option
    if not option.recbench_hosts or option.collectonly:
        return None
    shared = option.recbench_shared_dir
    monarch = option.recbench_launcher == "monarch"
    if monarch and not util.find_spec("monarch"):
        raise RecbenchError(
            "--recbench-launcher monarch needs Monarch. Install it with `pip install torchmonarch`"
        )
    listen = option.recbench_listen or (None if monarch else DEFAULT_LISTEN)
    try:
        address = parse_address(listen) if listen else None
    except RecbenchError as error:
        raise RecbenchError(f"--recbench-listen: {error}") from None
    return ClusterOptions(
        address=address,
        join_timeout=option.recbench_join_timeout or DEFAULT_JOIN_TIMEOUT,
        shared_folder=shared and str(config.invocation_params.dir / Path(shared).expanduser()),
        launcher=option.recbench_launcher or "torchrun",
        keep_job=option.recbench_keep_job,
    )


def _pairing(config: pytest.Config) -> Pairing | None:
    name, interpreter = config.option.recbench_against, config.option.recbench_against_python
    if not (name or interpreter):
        return None
    revision = python = None
    if name:
        repository = git.repository_root(config.rootpath)
        revision = Revision(repository, git.base_of(repository, name))
    if interpreter:
        path = config.invocation_params.dir / Path(interpreter).expanduser()
        # Not resolved: a virtual environment's interpreter is a link, and must be run as one.
        python = shutil.which(str(path / "bin/python" if path.is_dir() else path))
        python = python or shutil.which(interpreter)
        if python is None:
            raise RecbenchError(
                f"--recbench-against-python: {interpreter} is not a Python interpreter or a "
                "virtual environment"
            )
    label = " in ".join(filter(None, [name, interpreter]))
    return Pairing(ComparedWith("revision" if revision else "environment", label), revision, python)
