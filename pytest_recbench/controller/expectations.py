"""Which stored baselines a run must account for, and which of them have lost their test."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

from pydantic import BaseModel

from pytest_recbench.controller.collection import Collection
from pytest_recbench.controller.groups.allocation import Devices
from pytest_recbench.records.account import GONE
from pytest_recbench.records.baselines import BaselineFile
from pytest_recbench.records.device_types import DeviceKind
from pytest_recbench.records.metrics import Kind
from pytest_recbench.records.platform import Platform

NOT_RUN = "it was not run"


class Expected(BaseModel):
    """A baseline of devices such as this run's. Only a result can tell if it is this machine's."""

    id: str
    kind: Kind
    platform: Platform
    reason: str
    """Why it was not checked, if nothing more is heard of it."""
    optional: bool = False
    """Whether the run lacks its devices, or was not asked to look at its file."""

    @property
    def is_orphan(self) -> bool:
        return self.reason == GONE

    def is_of(self, machines: Sequence[Platform]) -> bool:
        """With no result to go by, it may be."""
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
        """What to say if the benchmark gives no result. None if nobody has asked for it."""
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
        stored = [
            (test_id, file)
            for file in files
            if file.platform.simulated == self.devices.simulated
            for test_id in file.benchmarks
        ]
        matched = {id_ for id_, file in stored if self.shapes.get(id_) == _shape(file.platform)}
        for test_id, file in stored:
            # A test whose marker has changed still answers for the baseline that it had.
            if test_id in matched or (test_id in self.shapes and test_id not in self.pinned):
                is_ours = self.shapes[test_id] == _shape(file.platform)
            else:
                is_ours = self._could_measure(file.platform)
            if is_ours and (why := self._fate(test_id)):
                lacks_devices = self.devices.shortage(*_shape(file.platform)) is not None
                optional = lacks_devices or (
                    why == GONE and not self.collection.is_selected(test_id)
                )
                yield Expected(
                    id=test_id,
                    kind=file.kind,
                    platform=file.platform,
                    reason=why,
                    optional=optional,
                )

    def _fate(self, test_id: str) -> str | None:
        collection = self.collection
        if test_id in collection.ids:
            return self.why_unchecked(test_id)
        # A run with its usual settings may well have these parameters.
        if self.sweeps_overridden and collection.has_function_of(test_id):
            return None
        if collection.is_gone(test_id):
            return GONE
        return self.why_unchecked(test_id)

    def _could_measure(self, platform: Platform) -> bool:
        hosts = self.devices.hosts_for(*_shape(platform))
        return platform.device == self.devices.kind and hosts == platform.hosts


def _shape(platform: Platform) -> tuple[DeviceKind, int]:
    return platform.device, platform.world_size
