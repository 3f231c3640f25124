"""Charging every moment of one rank's steps to exactly one activity.

While a GPU computes, the time goes to the operator and the step that launched the kernel. While
only a collective runs, it goes to that. Otherwise it goes to whatever the host is doing.
"""

import bisect
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

from pytest_recbench.diagnosis import traces
from pytest_recbench.diagnosis.traces import Context, Contexts, Events, Span
from pytest_recbench.records.profiles import ActivityKind

_SECONDS_PER_MICROSECOND = 1e-6
_WAKE_UP_MICROSECONDS = 1000.0
"""A pause that ends this soon after a collective ends is taken as a wait for it."""


class Key(NamedTuple):
    """The identity of an activity."""

    kind: ActivityKind
    phase: str
    name: str
    """A layer or a collective."""
    line: str


@dataclass
class Tally:
    """One activity's totals on one rank."""

    seconds: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    """By step."""
    operators: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    calls: int = 0
    allocated: int = 0
    kept: int = 0


@dataclass
class CollectiveSpan:
    """One execution of a collective, by NCCL or gloo."""

    span: Span
    key: Key
    step: int
    exposed: float = 0.0
    """The seconds of it in which this rank did nothing else."""


class Timeline:
    """One rank's time, calls and allocations by activity (`tallies`), and its collectives."""

    def __init__(
        self,
        events: Events,
        lines: Sequence[tuple[float, str]] = (),
        own_phases: Collection[str] = (),
    ) -> None:
        """`lines` are the moments at which the user's code moved to another line."""
        self.tallies: dict[Key, Tally] = defaultdict(Tally)
        self._events, self._lines = events, lines
        self._line_starts = [moment for moment, _ in lines]
        self.windows = _windows(events)
        self._starts = [start for start, _ in self.windows]
        busiest = max(events.threads, key=lambda thread: len(events.threads[thread]))
        self._main = events.steps[0].thread if events.steps else busiest
        forwards: dict[int, tuple[str, float]] = {}
        self._threads = {
            thread: Contexts(spans, own_phases, forwards)
            for thread, spans in sorted(events.threads.items(), key=lambda t: t[0] != self._main)
            if thread == self._main or any(s.name.startswith(traces.AUTOGRAD) for s in spans)
        }
        self.transfers = list(self._find_transfers())
        self._charge_time()
        self._charge_calls()
        self._charge_memory()

    def _step_at(self, moment: float) -> int | None:
        step = bisect.bisect(self._starts, moment) - 1
        return step if step >= 0 and moment < self.windows[step][1] else None

    def _context(self, moment: float) -> Context:
        """Return the host's context at `moment`, from the backward thread if that is busy.

        On CUDA the backward pass has its own thread, and the main one waits for it.
        """
        main, *others = (contexts.at(moment) for contexts in self._threads.values())
        busy = next((other for other in others if other.built_in_phase), None)
        if busy is None:
            return main
        return replace(busy, own_phase=main.own_phase)

    def _key(self, moment: float, context: Context) -> Key:
        index = bisect.bisect(self._line_starts, context.origin or moment)
        line = self._lines[index - 1][1] if index else ""
        if context.collective:
            return Key("communication", context.phase, context.collective, line)
        if context.operator:
            return Key("compute", context.phase, context.layer, line)
        return Key("host", context.phase, "", line)

    def _launched(self, kernel: Span) -> tuple[Key, str]:
        """Return the activity and the operator that launched a kernel."""
        launch = self._events.launches.get(kernel.args.get("correlation", -2))
        context = self._context(launch.start) if launch else Context()
        key = self._key(launch.start, context) if launch else Key("host", traces.OTHER, "", "")
        if _is_collective(kernel):
            return key._replace(kind="communication", name=context.collective or "nccl"), ""
        name = "" if context.collective else context.layer
        return key._replace(kind="compute", name=name), context.operator or kernel.name[:60]

    def _launching_step(self, kernel: Span) -> int | None:
        """Return the step that launched a kernel. The host may be steps ahead when it runs."""
        launch = self._events.launches.get(kernel.args.get("correlation", -2), kernel)
        return self._step_at(launch.start)

    def _find_transfers(self) -> Iterator[CollectiveSpan]:
        for kernel in filter(_is_collective, self._events.kernels):
            yield CollectiveSpan(
                kernel, self._launched(kernel)[0], self._launching_step(kernel) or 0
            )
        if self._events.kernels:
            return
        calls = [call for call in self._threads[self._main].calls if call[1].collective]
        moments = [moment for moment, _ in calls]
        for span in self._events.transfers:
            # gloo implements some collectives by others. If no kind matches, take the latest call.
            earlier = calls[max(0, (end := bisect.bisect(moments, span.start)) - 8) : end]
            alike = [c for c in earlier if c[1].collective == traces.collective_of(span.name)]
            same_step = [c for c in alike if self._step_at(c[0]) == self._step_at(span.start)]
            if earlier and (step := self._step_at(span.start)) is not None:
                yield CollectiveSpan(span, self._key(*(same_step or earlier)[-1]), step)

    def _charge_time(self) -> None:
        computing = [kernel for kernel in self._events.kernels if not _is_collective(kernel)]
        owners = list(map(self._launched, computing))
        launched_in = list(map(self._launching_step, computing))
        moving = [transfer.span for transfer in self.transfers]
        host_edges = sorted(
            [*(e for t in self._threads.values() for e in t.edges), *self._line_starts]
        )
        edges = {moment for span in (*computing, *moving) for moment in (span.start, span.end)}
        edges |= {moment for window in self.windows for moment in window}
        kernels, transfers = _SpanCursor(computing), _SpanCursor(moving)
        on_device = bool(self._events.kernels)
        for start, end in pairwise(sorted(edges.union(host_edges))):
            middle, seconds = (start + end) / 2, (end - start) * _SECONDS_PER_MICROSECOND
            if (step := self._step_at(middle)) is None:
                continue
            context, in_flight = self._context(middle), transfers.at(middle)
            key, operator = self._key(middle, context), context.operator
            if (running := kernels.at(middle)) is not None:
                key, operator = owners[running]
                if (launching_step := launched_in[running]) is not None:
                    step = launching_step
            elif in_flight is not None and (
                on_device or _is_waiting(context, middle, moving[in_flight], host_edges)
            ):
                self.transfers[in_flight].exposed += seconds
                continue
            elif on_device:
                key, operator = key._replace(kind="host", name=""), operator or context.collective
            elif context.in_wait:
                key = key._replace(kind="communication", name="")
            self.tallies[key].seconds[step] += seconds
            if operator and key.kind != "communication":
                self.tallies[key].operators[operator] += seconds

    def _charge_calls(self) -> None:
        for moment, context in (call for t in self._threads.values() for call in t.calls):
            if self._step_at(moment) is not None:
                main = self._threads[self._main].at(moment)
                whole = replace(context, own_phase=main.own_phase)
                self.tallies[self._key(moment, whole)].calls += 1

    def _charge_memory(self) -> None:
        on_device = bool(self._events.kernels)
        live: dict[int, tuple[Key, int, int]] = {}
        for event in self._events.allocations:
            if event.on_device != on_device:
                continue
            step = self._step_at(event.time)
            live.pop(event.address, None)
            if event.bytes > 0 and step is not None:
                key = self._key(event.time, self._context(event.time))
                self.tallies[key].allocated += event.bytes
                live[event.address] = (key, event.bytes, step)
        # What the last steps allocated may yet be freed, so count the first half, and double it.
        for key, size, step in live.values():
            self.tallies[key].kept += 2 * size if step < len(self.windows) // 2 else 0


def _is_collective(kernel: Span) -> bool:
    return kernel.name.lower().startswith(("nccl", "rccl"))


def _is_waiting(context: Context, moment: float, transfer: Span, edges: list[float]) -> bool:
    """Return whether the host is waiting for `transfer` at `moment`.

    DDP waits in C++, which shows only as a pause in the backward pass that ends with the
    collective.
    """
    if context.in_wait or context.collective:
        return True
    following = edges[min(bisect.bisect(edges, moment), len(edges) - 1)]
    in_pause = context.built_in_phase == "backward" and not context.operator
    return in_pause and 0 <= following - transfer.end < _WAKE_UP_MICROSECONDS


def _windows(events: Events) -> list[tuple[float, float]]:
    """Return each step's start and end.

    A step ends where the next one or its set-up starts. The last ends when the device has finished.
    """
    spans = events.steps or [span for spans in events.threads.values() for span in spans]
    every = [*spans, *events.kernels]
    starts = [step.start for step in events.steps] or [min(span.start for span in every)]
    main = events.threads[events.steps[0].thread] if events.steps else []
    setups = [span.start for span in main if span.name == traces.SETUP]
    ends = [*(setups or starts)[1:], max(span.end for span in every)]
    return list(zip(starts, ends, strict=False))


class _SpanCursor:
    """Finds the index of the oldest span that is running at a moment. Ask in order of time."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._spans = spans
        self._oldest = 0

    def at(self, moment: float) -> int | None:
        while self._oldest < len(self._spans) and self._spans[self._oldest].end <= moment:
            self._oldest += 1
        started = self._oldest < len(self._spans) and self._spans[self._oldest].start <= moment
        return self._oldest if started else None
