"""Whether hosts would run the same thing."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from importlib import metadata
from pathlib import Path

from pytest_recbench import stack
from pytest_recbench.protocol.hosts import Software
from pytest_recbench.protocol.paths import MISSING, PACKAGE_FOLDER, digest

_MOST_LISTED = 10


@cache
def own_software() -> Software:
    source = hashlib.sha256(
        b"".join(path.read_bytes() for path in sorted(PACKAGE_FOLDER.rglob("*.py")))
    )
    versions = {**stack.versions(), "pytest": metadata.version("pytest")}
    return Software(versions=versions, plugin=source.hexdigest())


def software_differences(theirs: Software, ours: Software, *, same_builds: bool) -> list[str]:
    """The controller may have CPU builds where the hosts have CUDA ones: 2.13.0+cpu."""

    def version(software: Software, name: str) -> str:
        text = software.versions.get(name, "missing")
        return text if same_builds else text.partition("+")[0]

    differences = [
        f"{name} {version(theirs, name)}, not {version(ours, name)}"
        for name in sorted({*theirs.versions, *ours.versions})
        if version(theirs, name) != version(ours, name)
    ]
    if theirs.plugin != ours.plugin and version(theirs, "recbench") == version(ours, "recbench"):
        differences.append("another commit of pytest-recbench")
    return differences


def code_differences(project: Path, seen: Iterable[tuple[str, dict[str, str]]]) -> str | None:
    """`seen` holds each rank's host, and the digests of the project's files that it uses."""
    own = cache(lambda name: digest(project / name))
    differing: dict[str, dict[str, str]] = defaultdict(dict)
    for host, files in seen:
        for name, theirs in files.items():
            if theirs != own(name):
                only_there = "is only there" if own(name) == MISSING else "differs"
                differing[host][name] = "is missing" if theirs == MISSING else only_there
    if not differing:
        return None
    lines = []
    for host, files in differing.items():
        lines.append(f"{host} is refused, because its code is not the one that pytest sees:")
        lines += [f"  {name} {how}" for name, how in sorted(files.items())[:_MOST_LISTED]]
        if len(files) > _MOST_LISTED:
            lines.append(f"  and {len(files) - _MOST_LISTED} more")
    lines.append("Give every host the same checkout, and start torchrun where you start pytest.")
    return "\n".join(lines)
