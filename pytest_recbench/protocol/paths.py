"""Which paths belong to the project, and where they lie in another copy of it."""

import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path, PurePath
from types import ModuleType

from pytest_recbench.protocol.launching import Job, Redirect, Spawn

MISSING = "missing"
PACKAGE_FOLDER = Path(__file__).resolve().parent.parent
_INSTALLED_CODE = (f"{PACKAGE_FOLDER}/", f"{Path(os.__file__).parent}/")
Move = Callable[[str], str]


def moved(job: Job, move: Move) -> Job:
    """Return a copy of the job with `move` applied to its arguments, test paths and folders."""

    def move_argument(argument: str) -> str:
        option, equals, value = (
            argument.partition("=") if argument[:1] == "-" else ("", "", argument)
        )
        return option + equals + move(value)

    return job.model_copy(
        update={
            "args": [move_argument(argument) for argument in job.args],
            "files": {id_: move(path) for id_, path in job.files.items()},
            "list_paths": job.list_paths and [move(path) for path in job.list_paths],
            "cwd": move(job.cwd),
            "rootdir": move(job.rootdir),
        }
    )


def translation(project: list[str], started_in: str, here: Path) -> Move:
    """Return a function that maps the controller's project paths to a remote host's.

    The host's folder `here` corresponds to the one that pytest was `started_in`.
    """

    def translate(text: str) -> str:
        if not any(Path(text).is_relative_to(folder) for folder in project):
            return text
        return os.path.normpath(here / os.path.relpath(text, started_in))

    return translate


def within_packages(path: str) -> str:
    """Return the part of a path below `site-packages`, or Debian's `dist-packages`. Else ""."""
    return "".join(re.split("/(?:site|dist)-packages/", path)[1:][-1:])


def is_library(path: str) -> bool:
    """Return whether a file belongs to a package, Python or this plugin, by its path alone."""
    return bool(within_packages(path)) or path.startswith(_INSTALLED_CODE)


def in_project(path: Path, project: Path) -> bool:
    """Return whether a path is the project's. This plugin and virtual environments are not."""
    if not path.is_relative_to(project) or path.is_relative_to(PACKAGE_FOLDER):
        return False
    prefixes = {Path(sys.prefix).resolve(), Path(sys.base_prefix).resolve()}
    installed = any(path.is_relative_to(p) and p.is_relative_to(project) for p in prefixes)
    return not installed and not within_packages(f"/{path.relative_to(project)}/.")


def is_data(path: PurePath) -> bool:
    """Return whether an untracked file is data, which both sides get, and not new code."""
    is_code = path.suffix in (".py", ".ini", ".toml", ".cfg")
    return not (is_code or path.name.startswith("bench_"))


def module_files(modules: Iterable[object]) -> list[str]:
    """Return the modules' file paths, skipping non-modules and modules without a file."""
    # `vars`, because lazy modules answer any attribute by importing something.
    names = [vars(one).get("__file__") for one in list(modules) if isinstance(one, ModuleType)]
    return [name for name in names if isinstance(name, str)]


def redirected(text: str, redirect: Redirect) -> str:
    """Return `text` moved to the redirect's target, if it is an absolute path into the project."""
    if not text.startswith("/"):
        return text
    path, source = Path(text).resolve(), Path(redirect.source)
    if not in_project(path, source):
        return text
    return str(redirect.target / path.relative_to(source))


def digest(path: Path) -> str:
    """Return a file's SHA-256, or `MISSING` if there is no such file."""
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else MISSING


def coverage_file(job: Job, group_folder: Path) -> Path | None:
    """Return where ranks write coverage data, or None if coverage is off.

    A sandbox may keep ranks from the real file, so the launcher moves the data there afterwards.
    """
    return group_folder / Path(job.coverage_file).name if job.coverage_file else None


def shared_folder(spawn: Spawn, group_folder: Path) -> Path:
    """Return the folder that all ranks of a group can see, which backs `shared_tmp_path`."""
    if spawn.store and spawn.job.shared_folder:
        return Path(spawn.job.shared_folder) / spawn.run_id
    return group_folder / "shared"
