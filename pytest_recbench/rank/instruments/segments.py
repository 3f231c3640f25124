"""Timing a step's segments: each operator, and the gap before it."""

import contextlib
import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from pytest_recbench._compat import dispatch
from pytest_recbench.protocol.measuring import Segmented, TimeSegments
from pytest_recbench.rank.instruments.compilation import has_compiled
from pytest_recbench.rank.instruments.lines import LineTracer
from pytest_recbench.rank.instruments.places import Place, Places
from pytest_recbench.rank.instruments.steps import Step, prepared
from pytest_recbench.rank.instruments.watching import StepWatcher
from pytest_recbench.rank.world import World


class _SegmentClock(StepWatcher):
    """Reads a clock before and after every operator of one step."""

    def __init__(self, *, wall: bool) -> None:
        super().__init__()
        # The thread's CPU time leaves out what other processes take, which is most of the noise.
        self.read = time.perf_counter_ns if wall else time.thread_time_ns
        self.operators: list[Any] = []
        self.marks: list[int] = []

    def run_operator(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.operators.append(func)
        self.marks.append(self.read())
        try:
            return func(*args, **kwargs)
        finally:
            self.marks.append(self.read())


def time_segments(step: Step, command: TimeSegments, world: World, places: Places) -> Segmented:
    __tracebackhide__ = True
    reply = Segmented()
    # A compiled step hides its operators in kernels, and dynamo would try to compile the tracer.
    compiled = has_compiled()
    for _ in range(command.steps):
        work = prepared(step)
        # Lines are traced on the wall clock, so the marks that are to find them must be too.
        clock, tracer = _SegmentClock(wall=command.locate), LineTracer(places)
        world.barrier()
        if compiled:
            work()
            continue
        with clock, tracer if command.locate else contextlib.nullcontext():
            clock.marks.append(clock.read())
            work()
            clock.marks.append(clock.read())
        names = [dispatch.operator_name(one).removeprefix("aten::") for one in clock.operators]
        # A nameless operator that takes no time ends the step, so that every gap comes before one.
        spans = list(pairwise([*clock.marks, clock.marks[-1]]))
        reply.operators += [*names, ""]
        reply.nanoseconds += [end - start for start, end in spans]
        if command.locate:
            found = [_longest_line(tracer.marks, *span) for span in spans]
            lines = {place: places.line(place) for place in set(found)}
            reply.lines += [lines[place] for place in found]
    world.barrier()
    return reply


def _longest_line(marks: Sequence[tuple[int, Place | None]], start: int, end: int) -> Place | None:
    """The user's line on which the step spent the most time between two moments."""
    first, last = (bisect_right(marks, moment, key=lambda m: m[0]) for moment in (start, end))
    spent = Counter[Place | None]()
    for (since, line), (until, _) in pairwise(marks[max(0, first - 1) : last + 1]):
        spent[line] += min(until, end) - max(since, start)
    return max(spent, key=spent.__getitem__, default=None)
