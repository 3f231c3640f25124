"""What a test takes before its first step, its imports included.

What the user's own modules take when they are imported.

A rank imports every selected test file, so its resident set depends on what else was selected.
A benchmark is charged only with its own file, its conftests, and the project's modules that those
import. Libraries are left out, since the launcher may or may not have loaded them beforehand.
"""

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

_SMALLEST = 2**20
_STANDARD_LIBRARY = f"{Path(os.__file__).parent}/"


class ImportMemory:
    """Watches `import` statements from when it is made until `stop`, at the end of collection."""

    def __init__(self, project: Path) -> None:
        self._project = project.resolve()
        self._is_users = cache(self._is_in_project)
        self._sizes: Counter[str] = Counter()
        self._imports: dict[str, set[str]] = defaultdict(set)
        self._level = host.resident_memory()
        self._plain_import = builtins.__import__
        self._watching = True
        self._patch = mock.patch.object(builtins, "__import__", self._import)
        self._patch.start()

    def _is_in_project(self, file: str) -> bool:
        # pathlib imports as it runs in Python 3.12.3, so its own file must be ruled out without it.
        is_standard = file.startswith(_STANDARD_LIBRARY)
        return not is_standard and in_project(Path(file).resolve(), self._project)

    def stop(self) -> None:
        self._watching = False
        self._patch.stop()

    def charge(self, file: str | None) -> None:
        """All growth since the last charge is this file's doing, or else nobody's."""
        before, self._level = self._level, host.resident_memory()
        if file:
            self._sizes[file] += self._level - before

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
            return self._plain_import(name, globals, locals, fromlist, level)
        self.charge(importer)
        module = self._plain_import(name, globals, locals, fromlist, level)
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
        files = [str(test_file), *(str(folder / "conftest.py") for folder in test_file.parents)]
        for file in files:
            files += self._imports[file].difference(files)
        return files

    def by_file(self, test_file: Path) -> dict[str, int]:
        """Bytes, for the files that took a megabyte or more."""
        return {
            str(Path(file).resolve().relative_to(self._project)): self._sizes[file]
            for file in self._files_of(test_file)
            if self._sizes[file] >= _SMALLEST and self._is_users(file)
        }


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
