"""Facts about this rank's process and machine."""

import contextlib
import ctypes
import os
import platform
import re
import resource
import sys
import threading
from functools import cache
from pathlib import Path

import psutil

from pytest_recbench.launcher.process import has_children

other_ranks: set[int] = set()
"""Process ids. In a command, one rank may have started the others."""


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
