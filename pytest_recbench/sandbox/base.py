"""What a launcher and its ranks ask of a sandbox.

Keeping the bytecode of the libraries that confined ranks have imported.

Installers such as uv compile nothing, and a sandbox discards what Python caches. So every launch
would compile them again.
"""

import compileall
import contextlib
import os
import sys
from collections.abc import Iterator
from importlib.util import cache_from_source
from pathlib import Path

from pytest_recbench.errors import RecbenchError
from pytest_recbench.protocol.launching import Job
from pytest_recbench.protocol.paths import module_files


class Sandbox:
    """The launcher makes one for each group, and its ranks inherit it. This one protects nothing.

    A revision's ranks are confined from their start. Other ranks are confined while a script runs,
    so that the test around it keeps its own writes.
    """

    def __init__(self, job: Job, refusal: str | None = None) -> None:
        self.job = job
        self._refusal = refusal

    def join(self) -> None:
        """Called by a new rank, before it has a second thread."""
        if self._refusal:
            raise RecbenchError(self._refusal)

    @contextlib.contextmanager
    def running_script(self) -> Iterator[None]:
        yield

    def before_exit(self) -> None:
        """Called by a rank before its exit handlers, among which may be a script's."""

    def advice(self, error: BaseException) -> str | None:
        """Say what to do about a test's error, if the sandbox may have caused it."""
        return None

    def let_go(self) -> None:
        """Called by a new rank of another group, which has inherited this too."""

    def close(self) -> None:
        """Called by the launcher, once the ranks have ended."""


def list_libraries(folder: Path) -> None:
    """On a rank that is ending, leave the list of their files in the group's folder."""
    files = module_files(sys.modules.values())
    sources = (name for name in files if "/site-packages/" in name and name.endswith(".py"))
    (folder / f"imported{os.getpid()}").write_bytes(os.fsencode("\0".join(sources)))


def compile_libraries(folder: Path) -> None:
    """In the launcher, cache what Python would have."""
    lists = [] if sys.dont_write_bytecode else folder.glob("imported*")
    for name in {name for path in lists for name in os.fsdecode(path.read_bytes()).split("\0")}:
        is_writable = name and os.access(Path(name).parent, os.W_OK)
        if is_writable and not Path(cache_from_source(name)).exists():
            compileall.compile_file(name, quiet=2)
