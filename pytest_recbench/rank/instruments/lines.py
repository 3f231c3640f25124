"""When the step moves from one of the user's lines to the next."""

import gc
import sys
import time
from itertools import pairwise
from types import FrameType
from typing import Any

from pytest_recbench.protocol.measuring import FindSlowLine, SlowLine
from pytest_recbench.rank.devices import Device
from pytest_recbench.rank.instruments.compilation import has_compiled
from pytest_recbench.rank.instruments.places import Place, Places, run_steps
from pytest_recbench.rank.instruments.steps import Step, StepWithSetup, prepared
from pytest_recbench.rank.world import World

_ALL_MARKS = 2000
_SHORTEST_LINE = 20_000
"""Nanoseconds. After `_ALL_MARKS` in a step, as in a hot loop, a quicker line may go unmarked."""
_SAMPLED = 97
"""One such line in this many is marked, so that a hot loop's time is still charged to it."""


class LineTracer:
    """A function for `sys.settrace`, which it sets while it is entered, around each step."""

    def __init__(self, places: Places) -> None:
        self.marks: list[tuple[int, Place | None]] = []
        """Nanoseconds, and the innermost of the user's lines from then on."""
        self._places = places
        self._line: Place | None = None
        self._since = self._moves = 0
        self._last_was_long = False

    def __enter__(self) -> None:
        self._moves, self._previous = 0, sys.gettrace()
        self._line, self._since = None, time.perf_counter_ns()
        # No call event comes for the frames that a loop is already in.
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
        """Marks the line that is being left, now that it is known how long it took."""
        now = time.perf_counter_ns()
        self._moves += 1
        long = now - self._since > _SHORTEST_LINE
        if long or self._last_was_long or self._moves < _ALL_MARKS or not self._moves % _SAMPLED:
            self.marks.append((self._since, self._line))
        self._line, self._since, self._last_was_long = line, now, long

    def __call__(self, frame: FrameType, _event: str, _arg: object) -> Any:
        file, caller = frame.f_code.co_filename, self._line
        if not self._places.is_users(file):
            return None
        # A generator goes on in the middle of a line, for which no event comes.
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


def _length(marks: list[tuple[int, Place | None]]) -> int:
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
            if _length(tracer.marks) > _length(slowest):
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
