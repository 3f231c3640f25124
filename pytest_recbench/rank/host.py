"""Facts about this rank's process and machine, and the folder that a group's ranks share."""

import contextlib
import ctypes
import os
import platform
import re
import resource
import sys
import threading
import time
from functools import cache
from pathlib import Path

import psutil

from pytest_recbench.errors import RecbenchError
from pytest_recbench.launcher.process import has_children
from pytest_recbench.protocol.launching import Spawn
from pytest_recbench.protocol.paths import shared_folder
from pytest_recbench.units import name_ranks

other_ranks: set[int] = set()
"""The process ids of a command's ranks. One of them may be the parent of the others."""
_VISIBILITY_TIMEOUT = 10.0
"""Seconds to wait for a network file system to show another host's file."""


@cache
def cpu_model() -> str:
    with contextlib.suppress(OSError):
        info = Path("/proc/cpuinfo").read_text()
        # Arm processors have a part number in place of a name.
        if match := re.search(r"^(?:model name|CPU part)\s*: (.+)$", info, re.MULTILINE):
            name = " ".join(match[1].split())
            return f"{platform.machine()} {name}" if name.startswith("0x") else name
    return platform.processor() or platform.machine()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def children() -> list[psutil.Process]:
    """Return this rank's descendant processes, except other ranks and their descendants."""
    found = psutil.Process().children(recursive=True) if has_children() else []
    for rank in [one for one in found if one.pid in other_ranks]:
        with contextlib.suppress(psutil.Error):
            subtree = [rank, *rank.children(recursive=True)]
            found = [one for one in found if one not in subtree]
    return found


def reset_peak_memory() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory() -> int:
    """Return the peak resident set since the last reset, or since the start if VmHWM is missing.

    Some sandboxes do not provide VmHWM.
    """
    with contextlib.suppress(OSError):
        if match := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(match[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def resident_memory() -> int:
    return psutil.Process().memory_info().rss


def code_memory() -> int:
    """Return the resident bytes that were paged in from shared libraries. It takes about 15 ms."""
    files = psutil.Process().memory_maps()
    return sum(file.rss - file.anonymous for file in files if ".so" in Path(file.path).suffixes)


def release_memory() -> None:
    """Return glibc's freed memory to the system, or it would count towards the next test's peak."""
    with contextlib.suppress(AttributeError):  # musl has no malloc_trim
        ctypes.CDLL(None).malloc_trim(0)


def thread_switches() -> dict[int, int]:
    """Return the context switches of each other Python thread, by native thread id."""
    switches = {}
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and thread.native_id:
            with contextlib.suppress(psutil.Error):
                switches[thread.native_id] = sum(
                    psutil.Process(thread.native_id).num_ctx_switches()
                )
    return switches


def active_tracer() -> str | None:
    """Name the debugger, coverage tool or tracer that is slowing Python down, if there is one."""
    if sys.version_info >= (3, 12):
        for tool in (sys.monitoring.DEBUGGER_ID, sys.monitoring.COVERAGE_ID):
            if name := sys.monitoring.get_tool(tool):
                return name
    tracer = sys.gettrace() or sys.getprofile()
    if tracer is None:
        return None
    module = getattr(tracer, "__module__", None) or type(tracer).__module__
    return "a coverage tracer" if module.startswith("coverage") else "a debugger or tracer"


class Sharing:
    """Makes the folders behind `shared_tmp_path`, and checks that every rank sees them.

    Each rank leaves a marker file before the process group forms. A marker that is missing
    afterwards shows that its rank is on another file system.
    """

    def __init__(self, spawn: Spawn, group_folder: Path) -> None:
        self._spawn = spawn
        self._folder = shared_folder(spawn, group_folder)
        try:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            self._marker_file(spawn.rank).touch()
        except OSError as error:
            raise RecbenchError(
                f"cannot write to {self._folder.parent}: {error.strerror}. "
                "--recbench-shared-dir must exist on every host."
            ) from None

    def _marker_file(self, rank: int) -> Path:
        return self._folder / f"rank{rank}"

    def folder(self, name: str) -> Path:
        """Create and return a shared subfolder. Raise if some rank's marker is not visible."""
        if self._spawn.store and not self._spawn.job.shared_folder:
            raise RecbenchError(
                "shared_tmp_path needs a file system that all hosts see. Name a folder on one "
                "with --recbench-shared-dir"
            )
        deadline, ranks = time.monotonic() + _VISIBILITY_TIMEOUT, range(self._spawn.world_size)
        while unseen := [rank for rank in ranks if not self._marker_file(rank).exists()]:
            if time.monotonic() > deadline:
                raise RecbenchError(
                    f"{self._folder.parent} is not shared with {name_ranks(unseen)}. Give "
                    "--recbench-shared-dir a folder that every host mounts"
                )
            time.sleep(0.1)
        (self._folder / name).mkdir(exist_ok=True)
        return self._folder / name
