"""`pip install .`, or a wheel of the project, leaves a copy that both sides of a pair import."""

import json
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlparse

from pytest_recbench.protocol.paths import PACKAGE_FOLDER, module_files

_INSTALLED = "/site-packages/"


def installed_copies(project: Path, revision: Path) -> list[str]:
    """The project's packages that were imported from site-packages.

    `revision` is the other side's tree. It holds the tracked files alone, so is quick to search.
    """
    imported = _imported_packages()
    from_folder = set(_installed_from(project))
    return [
        f"{'.'.join(package.with_suffix('').parts)} came from an installed copy; "
        "install the project with `pip install -e`"
        for package, files in sorted(imported.items())
        if package.name != PACKAGE_FOLDER.name
        and (not from_folder.isdisjoint(files) or _is_in(revision, project, package, files))
    ]


def _imported_packages() -> dict[Path, dict[Path, Path]]:
    """For each package, its imported files: their paths within site-packages, and on disk."""
    packages: dict[Path, dict[Path, Path]] = defaultdict(dict)
    for name in module_files(sys.modules.values()):
        if _INSTALLED in name and name.endswith(".py"):
            home, _, within = name.rpartition(_INSTALLED)
            file = Path(within)
            packages[_package_of(Path(home + _INSTALLED), file.parent) or file][file] = Path(name)
    return packages


@cache
def _package_of(home: Path, folder: Path) -> Path | None:
    """The outermost regular package, since several projects may share a namespace package."""
    folders = [one for one in (*reversed(folder.parents), folder) if one.parts]
    regular = (one for one in folders if (home / one / "__init__.py").exists())
    return next(regular, folder if folders else None)


def _installed_from(project: Path) -> Iterator[Path]:
    for distribution in metadata.distributions():
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        source = Path(unquote(urlparse(origin.get("url", "")).path))
        copied = "dir_info" in origin and not origin["dir_info"].get("editable")
        if copied and source.resolve().is_relative_to(project):
            yield from map(Path, distribution.files or [])


def _is_in(revision: Path, project: Path, package: Path, files: dict[Path, Path]) -> bool:
    """Whether the package's source is in the project, under whichever folder."""
    for place in _places(revision).get(package.name, []):
        if place.parts[-len(package.parts) :] != package.parts:
            continue
        root = place.parents[len(package.parts) - 1]
        if root.parts and (revision / root / "__init__.py").exists():
            continue  # It is a part of another package, and only shares the name.
        twins = {
            copy: [tree / root / f for tree in (revision, project)] for f, copy in files.items()
        }
        if package.suffix == ".py":
            # One file's name proves too little, so its text must be the same too.
            ((copy, sources),) = twins.items()
            if any(one.is_file() and one.read_bytes() == copy.read_bytes() for one in sources):
                return True
        # A build may add a file or two, such as one that holds the version.
        elif 2 * sum(any(map(Path.exists, sources)) for sources in twins.values()) >= len(twins):
            return True
    return False


@cache
def _places(tree: Path) -> dict[str, list[Path]]:
    """Where each name of a file or a folder occurs. Ignored folders are links, and not entered."""
    places = defaultdict(list)
    for folder, _, files in os.walk(tree):
        here = Path(folder).relative_to(tree)
        if here.parts:
            places[here.name].append(here)
        for name in files:
            places[name].append(here / name)
    return places
