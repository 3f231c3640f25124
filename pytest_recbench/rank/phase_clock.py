"""The parts of a step that a test names with `recbench.phase`, and the time spent in each."""

import contextlib
import time
from typing import Any

import torch

from pytest_recbench.rank.devices import Device

_MOST_PHASES = 50
"""Further names are not timed, so that a name containing the step number cannot flood reports."""

_Moment = tuple[float, Any]
"""A host timestamp, and a timing event if the device has its own clock."""


class PhaseClock:
    """Adds up each phase's time from `start` to `stop`. A new one is made for each test.

    A loop's step may end inside a phase. That phase's timing then pauses until the next `start`.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._running = False
        self._depth: dict[str, int] = {}
        self._since: dict[str, _Moment] = {}
        self._spans: list[tuple[str, _Moment, _Moment]] = []

    def enter(self, name: str) -> None:
        if name not in self._depth and len(self._depth) >= _MOST_PHASES:
            return
        self._depth[name] = depth = self._depth.get(name, 0) + 1
        if self._running and depth == 1:
            self._since[name] = self._now()

    def leave(self, name: str) -> None:
        if name in self._depth:
            self._depth[name] -= 1
            if not self._depth[name] and name in self._since:
                self._spans.append((name, self._since.pop(name), self._now()))

    def start(self) -> None:
        self._running = True
        self._since = {name: self._now() for name, depth in self._depth.items() if depth}

    def stop(self) -> dict[str, float]:
        """Stop timing, and return each phase's seconds: the longer of its host and device times."""
        self._running = False
        self._spans += [(name, since, self._now()) for name, since in list(self._since.items())]
        spans, self._spans, self._since = self._spans, [], {}
        on_host, on_device = (dict.fromkeys(self._depth, 0.0) for _ in range(2))
        for name, (began, first), (ended, last) in spans:
            on_host[name] += ended - began
            if first and last:
                last.synchronize()
                on_device[name] += first.elapsed_time(last) / 1000
        return {name: max(seconds, on_device[name]) for name, seconds in on_host.items()}

    def _now(self) -> _Moment:
        return time.perf_counter(), self._device.mark()


class Phase(contextlib.ContextDecorator):
    """What `recbench.phase` returns: a label for the profiler, which is also timed."""

    def __init__(self, name: str, clock: PhaseClock) -> None:
        self._name = name
        self._clock = clock
        self._labels: list[torch.profiler.record_function] = []

    def __enter__(self) -> None:
        # torch.compile would have to split its graph at a clock reading.
        if not torch.compiler.is_compiling():
            self._labels.append(torch.profiler.record_function(self._name).__enter__())
            self._clock.enter(self._name)

    def __exit__(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._clock.leave(self._name)
            self._labels.pop().__exit__(None, None, None)
