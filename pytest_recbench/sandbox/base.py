"""The sandbox interface, and bytecode caching for the libraries that sandboxed ranks import.

Installers such as uv compile nothing, and a sandbox discards Python's bytecode cache. So the
launcher compiles those libraries, or else every launch would do it again.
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
from pytest_recbench.protocol.paths import module_files, within_packages


class Sandbox:
    """Confines the writes of one group's ranks. This base class confines nothing.

    The launcher makes one for each group, and the ranks inherit it. A revision's ranks are confined
    from their start. Other ranks are confined while a script runs, so that the test around it keeps
    its own writes.
    """

    def __init__(self, job: Job, refusal: str | None = None) -> None:
        self.job = job
        self._refusal = refusal

    def join(self) -> None:
        """Join the sandbox from a new rank that still has one thread, or raise the `refusal`."""
        if self._refusal:
            raise RecbenchError(self._refusal)

    @contextlib.contextmanager
    def running_script(self) -> Iterator[None]:
        """Confine this rank while a script runs."""
        yield

    def before_exit(self) -> None:
        """Confine this rank again before its exit handlers run, as some may be a script's."""

    def advice(self, error: BaseException) -> str | None:
        """Return what to do about a test's error, if the sandbox may have caused it."""
        return None

    def release(self) -> None:
        """Release the sandbox in a new rank of another group, which inherited it from the fork."""

    def close(self) -> None:
        """Clean up in the launcher, once the ranks have ended."""


def list_libraries(folder: Path) -> None:
    """Write the paths of the library modules that this rank has imported to a file in `folder`."""
    files = module_files(sys.modules.values())
    sources = (name for name in files if within_packages(name) and name.endswith(".py"))
    (folder / f"imported{os.getpid()}").write_bytes(os.fsencode("\0".join(sources)))


def compile_libraries(folder: Path) -> None:
    """In the launcher, compile the uncached modules that `list_libraries` has listed."""
    lists = [] if sys.dont_write_bytecode else folder.glob("imported*")
    for name in {name for path in lists for name in os.fsdecode(path.read_bytes()).split("\0")}:
        is_writable = name and os.access(Path(name).parent, os.W_OK)
        if is_writable and not Path(cache_from_source(name)).exists():
            compileall.compile_file(name, quiet=2)
