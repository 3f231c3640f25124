"""What a test takes before its first step, its imports included."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from weakref import WeakSet

import torch

from pytest_recbench.protocol.measuring import SetUp
from pytest_recbench.rank.devices import Device
from pytest_recbench.rank.import_memory import ImportMemory
from pytest_recbench.rank.instruments.places import Places
from pytest_recbench.rank.instruments.tensors import storages_in_python


class SetupCost:
    """Made when a test begins, and ended when it calls `recbench`, or else when it is over."""

    def __init__(self, project: Path, test_file: Path, imports: ImportMemory | None = None) -> None:
        self._began = time.monotonic()
        self.seconds: float | None = None
        """On the host, once it has ended."""
        self.earlier_fixtures: Callable[[], float] = lambda: 0.0
        """The time of its fixtures that were set up for an earlier test, and not replaced since."""
        self.reused = False
        self.leftover_memory = 0
        self.test_file = test_file
        self._imports = imports
        self.places = Places(project)
        self.library_memory = 0
        """What the libraries take that a loop has imported. They count as the idle rank's."""
        self.earlier_tensors: WeakSet[torch.UntypedStorage] | None = None
        """Those from before its own fixtures and body, which depend on what else was selected."""

    def note_earlier_tensors(self) -> None:
        if self.earlier_tensors is None and self.seconds is None:
            self.earlier_tensors = WeakSet(storages_in_python())

    def leave_out(self, seconds: float) -> None:
        """For a wait for the controller, or the import of a library."""
        self._began += seconds

    @contextlib.contextmanager
    def leaving_out(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.leave_out(time.monotonic() - began)

    def end(self) -> None:
        if self.seconds is None:
            self.seconds = time.monotonic() - self._began

    def report(self, device: Device) -> SetUp:
        """What the set-up has queued on the device is part of it, such as filling the tables."""
        on_host, since = time.monotonic() - self._began, time.perf_counter()
        device.wait_for_stream()
        queued = time.perf_counter() - since
        imports = self._imports
        return SetUp(
            seconds=self.earlier_fixtures() + on_host + queued,
            queued=queued,
            reused=self.reused,
            leftover_memory=self.leftover_memory,
            import_memory=imports.by_file(self.test_file) if imports else {},
        )
