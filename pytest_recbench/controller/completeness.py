"""Works out which benchmarks a run is expected to check, so that none goes missing unnoticed.

They come from the stored baselines or, in a paired run, from the reference. Test ids depend on
pytest's root directory, so a root that differs from the baselines' is detected here too.
"""

import contextlib
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import pairwise, product
from pathlib import Path

import pytest
from pydantic import BaseModel

from pytest_recbench.controller.collection import Collection
from pytest_recbench.controller.groups.failures import RanksError
from pytest_recbench.controller.groups.hosts import Devices
from pytest_recbench.controller.groups.side import Side
from pytest_recbench.controller.groups.starter import Test
from pytest_recbench.controller.run_options import RunOptions
from pytest_recbench.gate.allowances import OPTION, allowance_for_whole_test
from pytest_recbench.ids import file_of
from pytest_recbench.protocol.launching import SandboxSpec
from pytest_recbench.records.baselines import BaselineFile
from pytest_recbench.records.metrics import Kind
from pytest_recbench.records.platform import CPU, DeviceKind, Platform
from pytest_recbench.records.results import GONE
from pytest_recbench.settings.vocabulary import Settings

NOT_RUN = "it was not run"
_EVERY_TEST = "*"


class Expected(BaseModel):
    """A stored baseline for this run's kind of devices, which the run should check.

    Whether it is from this machine model is known only once there is a result: see `is_of`.
    """

    id: str
    kind: Kind
    platform: Platform
    reason: str
    """The reason to report if the benchmark gives no result."""
    optional: bool = False
    """Whether only a strict run requires it: its devices are absent or its file unselected."""
    is_orphan: bool = False
    """Whether the baseline's test has been removed or renamed."""

    def is_of(self, machines: Sequence[Platform]) -> bool:
        """Tell whether the baseline is from one of these machines. True if none has its device."""
        fields = ("gpu",) if self.kind == "counters" else ("gpu", "cpu", "cores", "threads")
        alike = [one for one in machines if one.device == self.platform.device]
        return not alike or any(
            all(getattr(one, name) == getattr(self.platform, name) for name in fields)
            for one in alike
        )


@dataclass(frozen=True)
class RunPlan:
    """What the run is going to do, once collection is over."""

    collection: Collection
    devices: Devices
    shapes: Mapping[str, tuple[DeviceKind, int]]
    """The device and world size of each test that is to run on ranks."""
    pinned: Container[str]
    """The tests that choose a device or a world size for themselves."""
    elsewhere: Mapping[str, DeviceKind]
    """The tests that were left out because they ask for another device."""
    sweeps_overridden: bool

    def why_unchecked(self, test_id: str) -> str | None:
        """Return the reason to report if the benchmark gives no result, or None if not selected."""
        if test_id in self.elsewhere:
            return f"it now asks for device={self.elsewhere[test_id]!r}"
        if not self.collection.is_selected(test_id):
            return None
        if test_id in self.shapes:
            return NOT_RUN
        if test_id in self.collection.ids:
            return "it no longer runs on ranks, or a hook has dropped it"
        return self.collection.why_uncollected(test_id)

    def expected_from(self, files: Sequence[BaselineFile]) -> Iterator[Expected]:
        """Yield the baselines in these files that this run should check, or that are orphans."""
        stored = [
            (test_id, file)
            for file in files
            if file.platform.simulated == self.devices.simulated
            for test_id in file.benchmarks
        ]
        matched = {id_ for id_, file in stored if self.shapes.get(id_) == _shape(file.platform)}
        for test_id, file in stored:
            # A test whose marker asks for other devices is still held to its old baseline.
            if test_id in matched or (test_id in self.shapes and test_id not in self.pinned):
                applies = self.shapes[test_id] == _shape(file.platform)
            else:
                applies = self._could_measure(file.platform)
            if not applies or self._is_hidden_by_overrides(test_id):
                continue
            is_orphan = test_id not in self.collection.ids and self.collection.is_gone(test_id)
            if why := GONE if is_orphan else self.why_unchecked(test_id):
                lacks_devices = self.devices.shortage(*_shape(file.platform)) is not None
                yield Expected(
                    id=test_id,
                    kind=file.kind,
                    platform=file.platform,
                    reason=why,
                    optional=lacks_devices
                    or (is_orphan and not self.collection.is_selected(test_id)),
                    is_orphan=is_orphan,
                )

    def _is_hidden_by_overrides(self, test_id: str) -> bool:
        """Tell whether a sweep might produce this uncollected id, were it not overridden."""
        return (
            self.sweeps_overridden
            and test_id not in self.collection.ids
            and self.collection.has_function_of(test_id)
        )

    def _could_measure(self, platform: Platform) -> bool:
        hosts = self.devices.hosts_for(*_shape(platform))
        return platform.device == self.devices.kind and hosts == platform.hosts


def _shape(platform: Platform) -> tuple[DeviceKind, int]:
    return platform.device, platform.world_size


def root_moved_by_option(config: pytest.Config) -> str | None:
    """Return a warning if the value of a recbench option has changed pytest's root directory.

    pytest picks its root before it knows plugins' options, so it takes their values for test paths.
    """
    start, root = config.invocation_params.dir, config.rootpath
    has_own_ini = config.inipath and start.is_relative_to(config.inipath.parent)
    if config.option.rootdir or has_own_ini or root == start:
        return None
    for option, value in pairwise(map(str, config.invocation_params.args)):
        if option.startswith("--recbench-") and "=" not in option:
            path = (start / value).resolve()
            is_value = value == config.getoption(option, None)
            if is_value and path.exists() and not path.is_relative_to(start):
                return (
                    f"pytest's root directory is {root}, because it took {value} for a test path. "
                    f"That changes test ids and the baseline folder; write {option}={value}"
                )
    return None


def other_root(
    config: pytest.Config, options: RunOptions, stored: Set[str], collected: Iterable[str]
) -> str | None:
    """Return a warning if the `stored` test ids may be relative to another root directory.

    Baselines do not record their root, so this looks for their missing test files under others.
    """
    root, folder, files = config.rootpath, options.baselines, set(map(file_of, stored))
    lost = {file for file in files if not (root / file).exists()}
    wanted = {
        file_of(id_) for id_ in stored if not allowance_for_whole_test(options.allowances, id_)
    }
    roots = [folder.parent, config.invocation_params.dir, *root.parents]
    if lost == files:  # Otherwise a file that is found in a subfolder has just been moved there.
        roots += [root / parent for file in collected for parent in Path(file).parents]
    for other, file in product(dict.fromkeys(roots), sorted(lost & wanted)):
        if (other / file).exists():
            return (
                f"{file} has baselines, and is not under pytest's root directory, {root}, but "
                f"under {other}. Pass --rootdir={other}, or prune with {OPTION}={file} if they "
                "are no longer wanted"
            )
    if lost and lost == files and not folder.resolve().is_relative_to(root):
        return (
            f"none of the test files of the baselines in {folder} is under pytest's root "
            f"directory, {root}. Pass the --rootdir that they were recorded with, or delete the "
            "folder if all of them are gone"
        )
    return None


def reference_only_benchmarks(
    side: Side, plan: RunPlan, settled: Container[str], sandbox: SandboxSpec
) -> dict[str, str]:
    """Map each benchmark that the reference has and the candidate did not measure to the reason.

    `side` is the reference, and collects all that pytest's arguments name. The `settled` ids are
    already accounted for. A test counts only if it reaches `recbench(step)` on the reference, so
    that one which both sides skip does not fail every later change.
    """
    devices, found = plan.devices, {}
    try:
        collected = side.collect(Test("", devices.kind, 1, Settings().timeout, sandbox=sandbox))
    except RanksError as error:
        return {_EVERY_TEST: f"the other side's benchmarks could not be listed: {error.text}"}
    still_there = set(map(file_of, plan.collection.ids))
    for file in set(map(file_of, collected.broken)) - still_there:
        found[file] = "the other side cannot import this file, and this side has no test in it"
    for test_id, needs in collected.benchmarks.items():
        shape = (needs.device or devices.kind, needs.world_size or devices.count)
        test = Test(test_id, *shape, needs.timeout, sandbox=sandbox)
        can_run = not devices.shortage(test.device, test.world_size) and (
            test.device == devices.kind or test.device == CPU.name
        )
        why = None if test_id in settled else plan.why_unchecked(test_id)
        if why and can_run and _is_measured(side, test):
            found[test_id] = why
    return found


def _is_measured(side: Side, test: Test) -> bool:
    try:
        return bool(side.launch(test))
    except RanksError as error:
        # A test that fails on the reference may be a benchmark, so count it as one.
        return error.outcome == "failed"
    finally:
        with contextlib.suppress(RanksError):
            side.teardown()
