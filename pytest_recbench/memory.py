"""The total and free memory of this machine, capped by the container's limit if there is one."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_FILES = [
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
]
"""The files with a container's limit, usage and usage breakdown, in cgroups v2 and v1."""


def total_memory() -> int:
    limits = [psutil.virtual_memory().total]
    for limit, _, _ in _FILES:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int((_CGROUP / limit).read_text()))
    return min(limits)


def free_memory() -> int:
    return min([psutil.virtual_memory().available, *_left_in_container()])


def _left_in_container() -> Iterator[int]:
    for names in _FILES:
        with contextlib.suppress(OSError, ValueError):
            limit, used, kinds = ((_CGROUP / name).read_text() for name in names)
            # Cached files count as used, and the kernel drops them before it kills anything.
            cached = re.findall(r"^inactive_file (\d+)$", kinds, re.MULTILINE)
            yield int(limit) - int(used) + sum(map(int, cached))
