"""Keeping the bytecode of the libraries that confined ranks have imported.

Installers such as uv compile nothing, and a sandbox discards what Python caches. So every launch
would compile them again.
"""

import compileall
import os
import sys
from importlib.util import cache_from_source
from pathlib import Path

from pytest_recbench.protocol.paths import module_files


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
