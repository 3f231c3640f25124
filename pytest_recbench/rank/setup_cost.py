"""Measuring the time and memory that a test uses before its first step, including its imports."""

import builtins
import contextlib
import os
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock
from weakref import WeakSet

import torch

from pytest_recbench.protocol.measuring import SetUp
from pytest_recbench.protocol.paths import in_project, module_files
from pytest_recbench.rank import host
from pytest_recbench.rank.devices import Device
from pytest_recbench.rank.instruments.call_sites import Places
from pytest_recbench.rank.instruments.memory import storages_in_python

_MIN_REPORTED_BYTES = 2**20
_STANDARD_LIBRARY = f"{Path(os.__file__).parent}/"


class ImportMemory:
    """Attributes the growth of the resident set during collection to the project's files.

    A rank imports every selected test file, so its resident set depends on what else was selected.
    A benchmark is charged only with its own file, its conftests, and the project's modules that
    those import. Libraries are left out, since the launcher may or may not have preloaded them.

    It patches `__import__` from construction until `stop`.
    """

    def __init__(self, project: Path) -> None:
        self._project = project.resolve()
        self._is_users = cache(self._is_in_project)
        self._sizes: Counter[str] = Counter()
        self._imports: dict[str, set[str]] = defaultdict(set)
        self._last_rss = host.resident_memory()
        self._original_import = builtins.__import__
        self._watching = True
        self._patch = mock.patch.object(builtins, "__import__", self._import)
        self._patch.start()

    def _is_in_project(self, file: str) -> bool:
        # In Python 3.12.3 pathlib's methods run imports, which would recurse into this. So rule out
        # the standard library without using pathlib.
        is_standard = file.startswith(_STANDARD_LIBRARY)
        return not is_standard and in_project(Path(file).resolve(), self._project)

    def stop(self) -> None:
        self._watching = False
        self._patch.stop()

    def charge(self, file: str | None) -> None:
        """Attribute the memory growth since the last call to `file`, or discard it for None."""
        before, self._last_rss = self._last_rss, host.resident_memory()
        if file:
            self._sizes[file] += self._last_rss - before

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        __tracebackhide__ = True
        importer = (globals or {}).get("__file__")
        if not (self._watching and isinstance(importer, str) and self._is_users(importer)):
            return self._original_import(name, globals, locals, fromlist, level)
        self.charge(importer)
        module = self._original_import(name, globals, locals, fromlist, level)
        full_name = resolve_name("." * level + name, (globals or {}).get("__package__"))
        parts = full_name.split(".")
        names = [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
        files = self._users_files([*names, *(f"{full_name}.{one}" for one in fromlist or ())])
        self._imports[importer].update(files)
        self.charge(files[-1] if files else None)
        return module

    def _users_files(self, names: list[str]) -> list[str]:
        files = module_files(map(sys.modules.get, names))
        return [file for file in files if file and self._is_users(file)]

    def _files_of(self, test_file: Path) -> list[str]:
        """Return the test file, its conftests, and the project files they transitively import."""
        files = [str(test_file), *(str(folder / "conftest.py") for folder in test_file.parents)]
        for file in files:
            files += self._imports[file].difference(files)
        return files

    def by_file(self, test_file: Path) -> dict[str, int]:
        """Return the bytes charged to each file that this test file uses, if at least 1 MiB."""
        return {
            str(Path(file).resolve().relative_to(self._project)): self._sizes[file]
            for file in self._files_of(test_file)
            if self._sizes[file] >= _MIN_REPORTED_BYTES and self._is_users(file)
        }


class SetupCost:
    """Tracks a test's set-up, from its start until it calls `recbench` or finishes."""

    def __init__(self, project: Path, test_file: Path, imports: ImportMemory | None = None) -> None:
        self._began = time.monotonic()
        self.seconds: float | None = None
        """The set-up's time on the host, or None until `end`."""
        self.earlier_fixtures: Callable[[], float] = lambda: 0.0
        """Returns the set-up time of the fixtures that this test reuses from earlier tests."""
        self.reused = False
        self.leftover_memory = 0
        self.test_file = test_file
        self._imports = imports
        self.places = Places(project)
        self.library_memory = 0
        """Bytes taken by the libraries that a loop imports. They count as idle memory."""
        self.earlier_tensors: WeakSet[torch.UntypedStorage] | None = None
        """Storages older than the test's own fixtures. They depend on what else was selected."""

    def note_earlier_tensors(self) -> None:
        if self.earlier_tensors is None and self.seconds is None:
            self.earlier_tensors = WeakSet(storages_in_python())

    def leave_out(self, seconds: float) -> None:
        """Exclude time from the set-up, such as a wait for the controller or a library's import."""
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
        """Return the set-up's cost, including work queued on the device, such as filling tables."""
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
