"""The project's files that a rank's test has read, besides the modules that it imported."""

import contextlib
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from pytest_recbench.launcher.process import has_children
from pytest_recbench.protocol.launching import Job
from pytest_recbench.protocol.messages import Imports
from pytest_recbench.protocol.paths import in_project, is_library, module_files

_MOST_FILES = 2000
_NEW_PROCESS = frozenset({"os.fork", "os.posix_spawn", "os.system", "subprocess.Popen"})


class OpenedFiles:
    """Sees what Python opens, through an audit hook, and not what C++ or a child process does."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._project = Path(job.project)
        self._tree = Path(job.redirect.target) if job.redirect else self._project
        self._paths: set[str] = set()
        self._has_started_a_process = False
        self.tests_have_begun = False
        """Before that, pytest's plugins start processes, as to ask git for the commit."""

    def watch(self) -> None:
        sys.addaudithook(self._audit)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _NEW_PROCESS and (self.tests_have_begun or self._is_in_project_code()):
            self._has_started_a_process = True
        if event != "open" or isinstance(arguments[0], int) or len(self._paths) >= _MOST_FILES:
            return
        path = os.fsdecode(arguments[0])
        is_read = arguments[2] & os.O_ACCMODE != os.O_WRONLY
        if is_read and not (is_library(path) or path.startswith("/proc/")):
            with contextlib.suppress(FileNotFoundError):  # The working folder may be gone.
                self._paths.add(os.path.normpath(Path(path).absolute()))

    def _is_in_project_code(self) -> bool:
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
        paths = (Path(file).resolve() for file in files if file.startswith("/"))
        return any(in_project(path, self._tree) for path in paths)

    def add_to(self, imports: Imports, test_file: Path) -> None:
        """Make a list of the rank's imports one of all that this file's test has read."""
        paths = {_source_of(Path(name)) for name in list(self._paths)}
        # The reference's ignored files are links into the working tree, so they are not resolved.
        paths = {path if path.is_relative_to(self._tree) else path.resolve() for path in paths}
        opened = _within(paths, self._tree)
        if self._tree != self._project:
            imports.shared = [n for n in _within(paths, self._project) if not n.endswith(".py")]
        others = self._other_tests({*imports.files, *opened}, test_file)
        imports.files = {name: one for name, one in imports.files.items() if name not in others}
        imports.opened = [name for name in opened if name not in others]
        homes = (
            name.partition("/site-packages/")[2] for name in module_files(sys.modules.values())
        )
        imports.installed = sorted(
            {home.partition("/")[0].removesuffix(".py") for home in homes if home}
        )
        imports.incomplete = (
            self._job.sandbox.script
            or self._has_started_a_process
            or len(self._paths) >= _MOST_FILES
            or has_children()
        )

    def _other_tests(self, read: set[str], test_file: Path) -> set[str]:
        """Return the test files that the rank has only collected. One that is named may be used."""
        others = set(
            _within({Path(path).resolve() for path in self._job.files.values()}, self._tree)
        )
        others -= set(_within({test_file.resolve()}, self._tree))
        sources = [name for name in read - others if name.endswith(".py")]
        for name in sources:
            path = self._tree / name
            text = path.read_bytes() if path.is_file() else b""
            named = {other for other in others if os.fsencode(Path(other).stem) in text}
            others -= named
            sources += named
        return others


def _within(paths: set[Path], tree: Path) -> list[str]:
    inside = (path for path in paths if in_project(path, tree) and path.is_file())
    return sorted(str(path.relative_to(tree)) for path in inside)


def _source_of(path: Path) -> Path:
    """Python opens only the compiled form of a file that is loaded by its path."""
    if path.parent.name != "__pycache__":
        return path
    return path.parents[1] / f"{path.name.partition('.')[0]}.py"
