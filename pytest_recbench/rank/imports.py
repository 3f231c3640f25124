"""Making a rank import the project from another revision, and listing what it did import."""

import os
import sys
from collections.abc import Iterable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from pytest_recbench.protocol.launching import Redirect
from pytest_recbench.protocol.messages import Imports
from pytest_recbench.protocol.paths import digest, in_project, is_library, module_files, redirected
from pytest_recbench.rank.installed_copies import installed_copies


class _Finder(MetaPathFinder):
    """Catches what `sys.path` does not decide: editable installs bring finders of their own."""

    def __init__(self, redirect: Redirect) -> None:
        self.redirect = redirect
        self._left_alone: set[tuple[object, ...]] = set()

    def invalidate_caches(self) -> None:
        self._left_alone.clear()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Some libraries look for an optional module in every step. To search for it here as well
        # would slow this side alone, and so hide a regression of the other.
        search = (name, len(sys.meta_path), *(sys.path if path is None else path))
        if search in self._left_alone:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None:
            self._left_alone.add(search)
            return None
        homes = list(spec.submodule_search_locations or filter(None, [spec.origin]))
        moved = [redirected(home, self.redirect) for home in homes]
        if moved == homes:
            self._left_alone.add(search)
            return spec
        spec = PathFinder.find_spec(name, [str(Path(home).parent) for home in moved])
        if spec is None:
            raise ModuleNotFoundError(f"No module named {name!r} at that revision", name=name)
        return spec


def install(redirect: Redirect) -> None:
    sys.path[:] = [redirected(entry, redirect) for entry in sys.path]
    if python_path := os.environ.get("PYTHONPATH"):
        entries = [redirected(entry, redirect) for entry in python_path.split(os.pathsep)]
        os.environ["PYTHONPATH"] = os.pathsep.join(entries)
    sys.meta_path.insert(0, _Finder(redirect))


def on_this_side(path: str) -> str:
    """Where a file of the project is, in the revision that this rank runs."""
    finder = next((one for one in sys.meta_path if isinstance(one, _Finder)), None)
    return redirected(path, finder.redirect) if finder else path


def list_imports(project: Path, redirect: Redirect | None, also: Iterable[str] = ()) -> Imports:
    """`also` names files that count although they were not imported, or are not there."""
    tree = Path(redirect.target) if redirect else project
    files, misplaced = {}, []
    own = {name for name in module_files(sys.modules.values()) if not is_library(name)}
    imported = {name for name in own if Path(name).is_file()}
    for name in sorted(imported.union(also)):
        path = Path(name)
        if not path.is_absolute():
            continue
        # Not resolved first: files that git ignores are links from the other tree into this one.
        path = path if path.is_relative_to(tree) else path.resolve()
        if in_project(path, tree):
            files[str(path.relative_to(tree))] = digest(path)
        elif redirect and name in imported and in_project(path, project):
            misplaced.append(f"{path.relative_to(project)} was imported from the working tree")
    if redirect:
        misplaced += installed_copies(project, tree)
    return Imports(files=files, misplaced=misplaced)
