"""Facts about this rank's process and machine.

The folder that all ranks of a group see.
"""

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
"""Process ids. In a command, one rank may have started the others."""
_CACHE_TIME = 10.0
"""A network file system may take a while to show another host's file."""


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
    """Return this rank's helpers: all processes below it, but for other ranks and theirs."""
    found = psutil.Process().children(recursive=True) if has_children() else []
    for rank in [one for one in found if one.pid in other_ranks]:
        with contextlib.suppress(psutil.Error):
            theirs = [rank, *rank.children(recursive=True)]
            found = [one for one in found if one not in theirs]
    return found


def reset_peak_memory() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory() -> int:
    """The resident set's peak since the last reset. Sandboxes without VmHWM give its peak ever."""
    with contextlib.suppress(OSError):
        if match := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(match[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def resident_memory() -> int:
    return psutil.Process().memory_info().rss


def code_memory() -> int:
    """The part of the resident set that was read in from shared libraries. It takes some 15 ms."""
    files = psutil.Process().memory_maps()
    return sum(file.rss - file.anonymous for file in files if ".so" in Path(file.path).suffixes)


def release_memory() -> None:
    """glibc keeps freed memory, which would count towards the next test's peak."""
    with contextlib.suppress(AttributeError):  # musl has no malloc_trim
        ctypes.CDLL(None).malloc_trim(0)


def thread_switches() -> dict[int, int]:
    """How often each of Python's other threads has been scheduled, by its id."""
    switches = {}
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and thread.native_id:
            with contextlib.suppress(psutil.Error):
                switches[thread.native_id] = sum(
                    psutil.Process(thread.native_id).num_ctx_switches()
                )
    return switches


def active_tracer() -> str | None:
    """What, if anything, is slowing every line of Python down."""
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
            self._mark(spawn.rank).touch()
        except OSError as error:
            raise RecbenchError(
                f"cannot write to {self._folder.parent}: {error.strerror}. "
                "--recbench-shared-dir must exist on every host."
            ) from None

    def _mark(self, rank: int) -> Path:
        return self._folder / f"rank{rank}"

    def folder(self, name: str) -> Path:
        if self._spawn.store and not self._spawn.job.shared_folder:
            raise RecbenchError(
                "shared_tmp_path needs a file system that all hosts see. Name a folder on one "
                "with --recbench-shared-dir"
            )
        deadline, ranks = time.monotonic() + _CACHE_TIME, range(self._spawn.world_size)
        while unseen := [rank for rank in ranks if not self._mark(rank).exists()]:
            if time.monotonic() > deadline:
                raise RecbenchError(
                    f"{self._folder.parent} is not shared with {name_ranks(unseen)}. Give "
                    "--recbench-shared-dir a folder that every host mounts"
                )
            time.sleep(0.1)
        (self._folder / name).mkdir(exist_ok=True)
        return self._folder / name
