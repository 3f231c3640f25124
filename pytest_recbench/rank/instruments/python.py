"""Python-level instruments: counting calls, full collections and leaks, and timing source lines."""

import contextlib
import gc
import sys
import sysconfig
import time
from collections.abc import Iterator, Sized
from functools import cache
from itertools import pairwise
from statistics import median
from types import FrameType
from typing import Any

from pytest_recbench.protocol.measuring import Count, FindSlowLine, SlowLine
from pytest_recbench.protocol.paths import PACKAGE_FOLDER
from pytest_recbench.rank.devices import Device
from pytest_recbench.rank.instruments.base import Step, StepWithSetup, prepared
from pytest_recbench.rank.instruments.call_sites import Place, Places, SiteTally, run_steps
from pytest_recbench.rank.instruments.compilation import has_compiled
from pytest_recbench.rank.instruments.memory import LeakSuspects, MemoryLevel, memory_of_children
from pytest_recbench.rank.world import World
from pytest_recbench.records.counts import RankCount
from pytest_recbench.records.metrics import METRICS

_INSERTIONS = frozenset({"append", "appendleft", "extend", "add", "insert", "setdefault"})
_CONCURRENCY_FILES = tuple(
    f"{sysconfig.get_path('stdlib')}/{name}"
    for name in ("threading.py", "queue.py", "selectors.py", "multiprocessing/", "concurrent/")
)
"""Calls in these are not counted, as their number depends on which thread or process is first."""
_OWN_HOOK_FILES = (f"{PACKAGE_FOLDER}/rank/loops/", f"{PACKAGE_FOLDER}/rank/phase_clock.py")
"""recbench's hooks within a step. Counting their calls would tie baselines to one release of it."""
_WAIT_METHODS = frozenset({"result", "join", "wait", "get"})
OLDEST_GENERATION = 2
_CHILD_NOISE = METRICS["child_retained_bytes"].least_change / 2
_MOVES_ALWAYS_MARKED = 2000
_LONG_LINE_NS = 20_000
"""After `_MOVES_ALWAYS_MARKED` line changes in a step, a line quicker than this may go unmarked."""
_MARK_EVERY = 97
"""One such quick line in this many is marked, so that a hot loop is still charged its time."""


@cache
def _is_concurrency_code(file: str) -> bool:
    return file.startswith(_CONCURRENCY_FILES)


class CallCounter:
    """A `sys.setprofile` function that counts calls, by the user's innermost line."""

    def __init__(self, places: Places, suspects: LeakSuspects) -> None:
        self.calls = 0
        self.waits: set[str] = set()
        """The methods by which the step has waited for another thread or process."""
        self.sites = SiteTally()
        self._places, self._suspects = places, suspects
        self._users_frames: list[FrameType] = []

    def __call__(self, frame: FrameType, event: str, function: Any) -> None:
        frames = self._users_frames
        if event == "return" and frames and frames[-1] is frame:
            frames.pop()
        file = frame.f_code.co_filename
        if (
            event not in ("call", "c_call")
            or StepWithSetup.in_setup
            or file.startswith(_OWN_HOOK_FILES)
        ):
            return
        if _is_concurrency_code(file):
            if frame.f_code.co_name in _WAIT_METHODS:
                self.waits.add(frame.f_code.co_name)
            return
        self.calls += 1
        if frames:
            line = (frames[-1].f_code.co_filename, frames[-1].f_lineno)
            if event == "c_call" and frame is frames[-1]:
                callee, owner = function.__name__, getattr(function, "__self__", None)
                if callee in _INSERTIONS and isinstance(owner, Sized) and not _is_tensor(owner):
                    self._suspects.note_insertion(line, len(owner))
            elif event == "call" and frame.f_back is frames[-1]:
                callee = frame.f_code.co_name
            else:
                callee = ""
            self.sites.add(line, callee, 1)
        else:
            self.sites.add(None, "", 1)
        if event == "call" and self._places.is_users(file):
            frames.append(frame)

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        self._users_frames = self._places.waiting_frames()
        sys.setprofile(self)
        try:
            yield
        finally:
            sys.setprofile(None)
            self._users_frames = []


def _is_tensor(owner: object) -> bool:
    return hasattr(owner, "shape")


def why_calls_cannot_be_counted() -> str | None:
    if has_compiled():
        return "torch.compile would compile the function that counts them"
    if sys.getprofile() is not None:
        return "the test runs a Python profiler of its own"
    return None


def count_python(
    step: Step,
    count: Count,
    world: World,
    places: Places,
    suspects: LeakSuspects,
    counter: CallCounter,
) -> dict[str, RankCount]:
    """Count Python calls, full collections and retained memory over several passes of the step.

    The caller must turn the garbage collector off, so that garbage in cycles counts as retained.
    """
    __tracebackhide__ = True
    steps = count.python_steps
    can_count = why_calls_cannot_be_counted() is None
    collections: list[dict[str, int]] = []
    collection_sites = SiteTally()
    calls, kept, kept_by_children = [], [], []

    def on_collection(phase: str, info: dict[str, int]) -> None:
        is_full = info["generation"] == OLDEST_GENERATION
        if phase == "start" and is_full and not StepWithSetup.in_setup:
            collections[-1]["full"] += 1
            collection_sites.add(places.here()[0], "full", 1)

    gc.callbacks.append(on_collection)
    try:
        for number in range(count.python_passes):
            collections.append({"full": 0})
            world.device.drain()
            world.barrier()
            children = memory_of_children()
            counter.calls, level = 0, MemoryLevel(world.device)
            with counter.counting() if can_count else contextlib.nullcontext():
                run_steps(step, steps)
            world.device.drain()
            world.barrier()
            kept.append(level.kept_per_step(steps))
            grown = {pid: n - children.get(pid, n) for pid, n in memory_of_children().items()}
            kept_by_children.append({"": max(0, sum(grown.values()))})
            calls.append({"": counter.calls})
            if number == 0:
                suspects.note_survivors()
            gc.collect(OLDEST_GENERATION - 1)
    finally:
        gc.callbacks.remove(on_collection)
    all_steps = steps * count.python_passes
    # A loader worker's heap varies with its batches, so only growth in most passes is a leak.
    if median(one[""] for one in kept_by_children) < steps * _CHILD_NOISE:
        kept_by_children = [{"": 0}] * count.python_passes
    counts = {
        "gc_collections": RankCount(
            passes=collections, steps=steps, sites=collection_sites.sites(places, all_steps)
        ),
        "child_retained_bytes": RankCount(passes=kept_by_children, steps=steps),
        "retained_bytes": RankCount(
            passes=[{"": size} for size in kept],
            sites=suspects.sites(places, min(kept)) if min(kept) else [],
        ),
    }
    if can_count:
        sites = counter.sites.sites(places, all_steps)
        counts["python_calls"] = RankCount(passes=calls, steps=steps, sites=sites)
    return counts


class LineTracer:
    """Records when a step moves from one of the user's lines to the next.

    Enter it around each step. It installs itself with `sys.settrace`.
    """

    def __init__(self, places: Places) -> None:
        self.marks: list[tuple[int, Place | None]] = []
        """Each is a time in nanoseconds, and the user's innermost line from then on."""
        self._places = places
        self._line: Place | None = None
        self._since = self._moves = 0
        self._last_was_long = False

    def __enter__(self) -> None:
        self._moves, self._previous = 0, sys.gettrace()
        self._line, self._since = None, time.perf_counter_ns()
        # A paused loop resumes in frames that already exist, and those get no call event.
        for frame in self._places.waiting_frames():
            frame.f_trace = self(frame, "call", None)
        sys.settrace(self)

    def __exit__(self, *_: object) -> None:
        sys.settrace(self._previous)
        for frame in self._places.waiting_frames():
            frame.f_trace = None
        self._move(None)
        self.marks.append((self._since, None))

    def _move(self, line: Place | None) -> None:
        """Move on to `line`, and mark the previous line, whose duration is known at this point."""
        now = time.perf_counter_ns()
        self._moves += 1
        long = now - self._since > _LONG_LINE_NS
        if (
            long
            or self._last_was_long
            or self._moves < _MOVES_ALWAYS_MARKED
            or not self._moves % _MARK_EVERY
        ):
            self.marks.append((self._since, self._line))
        self._line, self._since, self._last_was_long = line, now, long

    def __call__(self, frame: FrameType, _event: str, _arg: object) -> Any:
        file, caller = frame.f_code.co_filename, self._line
        if not self._places.is_users(file):
            return None
        # A generator resumes in the middle of a line, without a line event.
        self._move((file, frame.f_lineno))

        def on_line(frame: FrameType, event: str, _arg: object) -> Any:
            if event == "return":
                self._move(caller)
            elif event == "line":
                self._move((file, frame.f_lineno))
            return on_line

        return on_line


class _BlockingTracer(LineTracer):
    """Waits for the device after each line. Otherwise a kernel's time would go to a later line."""

    def __init__(self, places: Places, device: Device) -> None:
        super().__init__(places)
        self._device = device

    def _move(self, line: Place | None) -> None:
        self._device.wait_for_stream()
        super()._move(line)


def _duration(marks: list[tuple[int, Place | None]]) -> int:
    return marks[-1][0] - marks[0][0] if marks else -1


def find_slow_line(step: Step, command: FindSlowLine, world: World, places: Places) -> SlowLine:
    """Find the line on which the slowest of these steps spends the most time."""
    __tracebackhide__ = True
    if has_compiled():  # Dynamo would try to compile a tracing function.
        run_steps(step, command.steps)
        return SlowLine()
    tracer, collections = _BlockingTracer(places, world.device), []

    def on_collection(_phase: str, _info: dict[str, int]) -> None:
        collections.append(time.perf_counter_ns())

    slowest: list[tuple[int, Place | None]] = []
    world.device.synchronize()
    world.barrier()
    begun = time.perf_counter_ns()
    gc.callbacks.append(on_collection)
    try:
        for _ in range(command.steps):
            work = prepared(step)
            world.device.wait_for_stream()
            with tracer:
                work()
            if _duration(tracer.marks) > _duration(slowest):
                slowest = tracer.marks
            tracer.marks = []
    finally:
        gc.callbacks.remove(on_collection)
    # A stall may be one long call, or a loop of many short ones.
    spent: dict[Place | None, int] = {}
    longest: dict[Place | None, tuple[int, int]] = {}
    for (start, line), (end, _) in pairwise(slowest):
        if line is None and isinstance(step, StepWithSetup):
            continue
        spent[line] = spent.get(line, 0) + end - start
        longest[line] = max(longest.get(line, (0, 0)), (end - start, start))
    if not spent:
        return SlowLine()
    line = max(spent, key=spent.__getitem__)
    length, start = longest[line]
    runs = zip(collections[::2], collections[1::2], strict=False)
    collecting = sum(end - begin for begin, end in runs if start <= begin < start + length)
    return SlowLine(
        line=places.line(line),
        seconds=spent[line] / 1e9,
        start=(start - begun) / 1e9,
        collecting=collecting / 1e9,
    )
