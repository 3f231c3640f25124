"""Checking that every host has the same package versions and project code."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from importlib import metadata
from pathlib import Path

from pytest_recbench import stack
from pytest_recbench.protocol.hosts import Software
from pytest_recbench.protocol.paths import MISSING, PACKAGE_FOLDER, digest

_MAX_LISTED_FILES = 10


@cache
def own_software() -> Software:
    """Return this process's package versions, and a digest of the plugin's source."""
    source = hashlib.sha256(
        b"".join(path.read_bytes() for path in sorted(PACKAGE_FOLDER.rglob("*.py")))
    )
    versions = {**stack.versions(), "pytest": metadata.version("pytest")}
    return Software(versions=versions, plugin=source.hexdigest())


def software_differences(actual: Software, expected: Software, *, same_builds: bool) -> list[str]:
    """Describe each way in which `actual` differs from `expected`.

    Without `same_builds`, suffixes such as `+cpu` are ignored: the controller may have CPU builds
    where the hosts have CUDA ones.
    """

    def version(software: Software, name: str) -> str:
        text = software.versions.get(name, "missing")
        return text if same_builds else text.partition("+")[0]

    differences = [
        f"{name} {version(actual, name)}, not {version(expected, name)}"
        for name in sorted({*actual.versions, *expected.versions})
        if version(actual, name) != version(expected, name)
    ]
    if actual.plugin != expected.plugin and version(actual, "recbench") == version(
        expected, "recbench"
    ):
        differences.append("another commit of pytest-recbench")
    return differences


def code_differences(project: Path, seen: Iterable[tuple[str, dict[str, str]]]) -> str | None:
    """Return an error message if any host's project files differ from those in `project`.

    `seen` holds each rank's host name, and the digests of the project's files that the rank uses.
    """
    local_digest = cache(lambda name: digest(project / name))
    differing: dict[str, dict[str, str]] = defaultdict(dict)
    for host, files in seen:
        for name, remote_digest in files.items():
            if remote_digest != local_digest(name):
                only_there = "is only there" if local_digest(name) == MISSING else "differs"
                differing[host][name] = "is missing" if remote_digest == MISSING else only_there
    if not differing:
        return None
    lines = []
    for host, files in differing.items():
        lines.append(f"{host} is refused, because its code is not the one that pytest sees:")
        lines += [f"  {name} {how}" for name, how in sorted(files.items())[:_MAX_LISTED_FILES]]
        if len(files) > _MAX_LISTED_FILES:
            lines.append(f"  and {len(files) - _MAX_LISTED_FILES} more")
    lines.append("Give every host the same checkout, and start torchrun where you start pytest.")
    return "\n".join(lines)
