"""Redirecting a rank's imports to another revision, and listing the project files that it used.

The list covers imported modules and opened files. It also reports code that came from the wrong
place: `pip install .` or a wheel leaves a copy that candidate and reference would both import.
"""

import contextlib
import json
import os
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib import metadata
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import unquote, urlparse

from pytest_recbench.launcher.process import has_children
from pytest_recbench.protocol.launching import Job, Redirect
from pytest_recbench.protocol.messages import Imports
from pytest_recbench.protocol.paths import (
    PACKAGE_FOLDER,
    digest,
    in_project,
    is_library,
    module_files,
    redirected,
    within_packages,
)

_MOST_FILES = 2000
_NEW_PROCESS = frozenset({"os.fork", "os.posix_spawn", "os.system", "subprocess.Popen"})


def installed_copies(project: Path, revision: Path) -> list[str]:
    """Return a message for each of the project's packages that was imported from site-packages.

    `revision` is the reference's tree. It holds only tracked files, so it is quick to search.
    """
    imported = _imported_packages()
    from_folder = set(_installed_from(project))
    return [
        f"{'.'.join(package.with_suffix('').parts)} came from an installed copy; "
        "install the project with `pip install -e`"
        for package, files in sorted(imported.items())
        if package.name != PACKAGE_FOLDER.name
        and (
            not from_folder.isdisjoint(files) or _is_from_project(revision, project, package, files)
        )
    ]


def _imported_packages() -> dict[Path, dict[Path, Path]]:
    """Map each imported site-packages package to its files, as {relative path: path on disk}."""
    packages: dict[Path, dict[Path, Path]] = defaultdict(dict)
    for name in module_files(sys.modules.values()):
        if name.endswith(".py") and (within := within_packages(name)):
            home, file = Path(name.removesuffix(within)), Path(within)
            packages[_package_of(home, file.parent) or file][file] = Path(name)
    return packages


@cache
def _package_of(home: Path, folder: Path) -> Path | None:
    """Return a folder's outermost regular package, since projects may share a namespace package."""
    folders = [one for one in (*reversed(folder.parents), folder) if one.parts]
    regular = (one for one in folders if (home / one / "__init__.py").exists())
    return next(regular, folder if folders else None)


def _installed_from(project: Path) -> Iterator[Path]:
    """Yield the files of the distributions that were installed from `project`, unless editable."""
    for distribution in metadata.distributions():
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        source = Path(unquote(urlparse(origin.get("url", "")).path))
        copied = "dir_info" in origin and not origin["dir_info"].get("editable")
        if copied and source.resolve().is_relative_to(project):
            yield from map(Path, distribution.files or [])


def _is_from_project(revision: Path, project: Path, package: Path, files: dict[Path, Path]) -> bool:
    """Return whether an installed package's source is in the project, under any folder."""
    for place in _places(revision).get(package.name, []):
        if place.parts[-len(package.parts) :] != package.parts:
            continue
        root = place.parents[len(package.parts) - 1]
        if root.parts and (revision / root / "__init__.py").exists():
            continue  # It is a part of another package, and only shares the name.
        by_copy = {
            copy: [tree / root / f for tree in (revision, project)] for f, copy in files.items()
        }
        if package.suffix == ".py":
            # For a single module a matching name is weak evidence, so compare the contents.
            ((copy, sources),) = by_copy.items()
            if any(one.is_file() and one.read_bytes() == copy.read_bytes() for one in sources):
                return True
        # Half of the files must match, since a build may add some, such as a version file.
        elif 2 * sum(any(map(Path.exists, sources)) for sources in by_copy.values()) >= len(
            by_copy
        ):
            return True
    return False


@cache
def _places(tree: Path) -> dict[str, list[Path]]:
    """Map each file or folder name to its paths in `tree`.

    Git-ignored folders are links, and are not entered.
    """
    places = defaultdict(list)
    for folder, _, files in os.walk(tree):
        here = Path(folder).relative_to(tree)
        if here.parts:
            places[here.name].append(here)
        for name in files:
            places[name].append(here / name)
    return places


class _RedirectingFinder(MetaPathFinder):
    """Redirects imports that bypass `sys.path`, such as those of an editable install's finder."""

    def __init__(self, redirect: Redirect) -> None:
        self.redirect = redirect
        self._unredirected_searches: set[tuple[object, ...]] = set()

    def invalidate_caches(self) -> None:
        self._unredirected_searches.clear()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Some libraries look for an optional module in every step. Repeating that search here
        # would slow only the reference, and so hide a regression of the candidate.
        search = (name, len(sys.meta_path), *(sys.path if path is None else path))
        if search in self._unredirected_searches:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None:
            self._unredirected_searches.add(search)
            return None
        homes = list(spec.submodule_search_locations or filter(None, [spec.origin]))
        moved = [redirected(home, self.redirect) for home in homes]
        if moved == homes:
            self._unredirected_searches.add(search)
            return spec
        spec = PathFinder.find_spec(name, [str(Path(home).parent) for home in moved])
        if spec is None:
            raise ModuleNotFoundError(f"No module named {name!r} at that revision", name=name)
        return spec


def install(redirect: Redirect) -> None:
    """Make this process and its children import the project from the redirect's target."""
    sys.path[:] = [redirected(entry, redirect) for entry in sys.path]
    if python_path := os.environ.get("PYTHONPATH"):
        entries = [redirected(entry, redirect) for entry in python_path.split(os.pathsep)]
        os.environ["PYTHONPATH"] = os.pathsep.join(entries)
    sys.meta_path.insert(0, _RedirectingFinder(redirect))


def on_this_side(path: str) -> str:
    """Map a path in the working tree to the same file in the revision that this rank runs."""
    finder = next((one for one in sys.meta_path if isinstance(one, _RedirectingFinder)), None)
    return redirected(path, finder.redirect) if finder else path


def list_imports(project: Path, redirect: Redirect | None, also: Iterable[str] = ()) -> Imports:
    """Return digests of the imported project files, and any code that came from the wrong tree.

    `also` names further files to include, which need not have been imported or even exist.
    """
    tree = Path(redirect.target) if redirect else project
    files, misplaced = {}, []
    own = {name for name in module_files(sys.modules.values()) if not is_library(name)}
    imported = {name for name in own if Path(name).is_file()}
    for name in sorted(imported.union(also)):
        path = Path(name)
        if not path.is_absolute():
            continue
        # Do not resolve a path in the tree: its git-ignored files link to the working tree.
        path = path if path.is_relative_to(tree) else path.resolve()
        if in_project(path, tree):
            files[str(path.relative_to(tree))] = digest(path)
        elif redirect and name in imported and in_project(path, project):
            misplaced.append(f"{path.relative_to(project)} was imported from the working tree")
    if redirect:
        misplaced += installed_copies(project, tree)
    return Imports(files=files, misplaced=misplaced)


class OpenedFiles:
    """Records the files that Python reads, by an audit hook. It misses C++ and child processes."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._project = Path(job.project)
        self._tree = Path(job.redirect.target) if job.redirect else self._project
        self._paths: set[str] = set()
        self._has_started_a_process = False
        self.tests_have_begun = False
        """Until then, only processes that project code starts count, since plugins run git too."""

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
        """Add opened files and installed packages to `imports`, and drop unrelated test files."""
        paths = {_source_of(Path(name)) for name in list(self._paths)}
        # The reference's ignored files are links into the working tree, so they are not resolved.
        paths = {path if path.is_relative_to(self._tree) else path.resolve() for path in paths}
        opened = _within(paths, self._tree)
        if self._tree != self._project:
            imports.shared = [n for n in _within(paths, self._project) if not n.endswith(".py")]
        others = self._other_tests({*imports.files, *opened}, test_file)
        imports.files = {name: one for name, one in imports.files.items() if name not in others}
        imports.opened = [name for name in opened if name not in others]
        homes = map(within_packages, module_files(sys.modules.values()))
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
        """Return the test files that were only collected, and that no file in use mentions."""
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
    """Map a `__pycache__` file to its source, which Python does not open if the cache is valid."""
    if path.parent.name != "__pycache__":
        return path
    return path.parents[1] / f"{path.name.partition('.')[0]}.py"
