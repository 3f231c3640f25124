"""Meters of CPU time, data waits, garbage collection, phases and memory.

`read_background` measures the rank's child processes and other threads.
"""

import contextlib
import gc
import multiprocessing.queues
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from unittest import mock

import psutil

from pytest_recbench._compat.torch_runtime import DataLoaderIterator
from pytest_recbench.protocol.measuring import Background, ReadBackground
from pytest_recbench.rank import host
from pytest_recbench.rank.instruments.base import Meter
from pytest_recbench.rank.instruments.python import OLDEST_GENERATION
from pytest_recbench.rank.world import World
from pytest_recbench.records.metrics import ALLOCATOR_RETRIES, PHASE

_FETCH_METHODS: list[tuple[type, str]] = [
    (DataLoaderIterator, "__next__"),
    (queue.Queue, "get"),
    (multiprocessing.queues.Queue, "get"),
]


class CpuTime(Meter):
    def start(self) -> None:
        self._start = time.process_time()

    def stop(self) -> Mapping[str, float]:
        return {"cpu_time": time.process_time() - self._start}


class DataWait(Meter):
    """The time that the step's thread spends fetching from a `DataLoader` or from a queue."""

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._thread: int | None = None
        """The step's thread. None outside the turn, and in a fetch, so nested ones count once."""
        self._waited = 0.0

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as patches:
            for owner, name in _FETCH_METHODS:
                patches.enter_context(
                    mock.patch.object(owner, name, self._timed(vars(owner)[name]))
                )
            yield

    def _timed(self, fetch: Callable[..., object]) -> Callable[..., object]:
        def timed_fetch(*args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            if (thread := threading.get_ident()) != self._thread:
                return fetch(*args, **kwargs)
            self._thread, start = None, time.perf_counter()
            try:
                return fetch(*args, **kwargs)
            finally:
                self._thread = thread
                self._waited += time.perf_counter() - start

        return timed_fetch

    def start(self) -> None:
        self._thread, self._waited = threading.get_ident(), 0.0

    def stop(self) -> Mapping[str, float]:
        self._thread = None
        return {"data_wait": self._waited}


class CollectorTime(Meter):
    """The time in full garbage collections, which grows with the size of the whole heap."""

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._seconds = self._began = 0.0

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        gc.callbacks.append(self._on_collection)
        try:
            yield
        finally:
            gc.callbacks.remove(self._on_collection)

    def _on_collection(self, phase: str, info: dict[str, int]) -> None:
        if info["generation"] < OLDEST_GENERATION:
            return
        if phase == "start":
            self._began = time.perf_counter()
        else:
            self._seconds += time.perf_counter() - self._began

    def start(self) -> None:
        self._seconds = 0.0

    def stop(self) -> Mapping[str, float]:
        return {"gc_time": self._seconds}


class PhaseTime(Meter):
    """The time in each phase that the step marks."""

    def start(self) -> None:
        self.world.phases.start()

    def stop(self) -> Mapping[str, float]:
        return {PHASE + name: seconds for name, seconds in self.world.phases.stop().items()}


class AllocatorRetries(Meter):
    """How often the device's allocator had to free its cache and try again."""

    def start(self) -> None:
        self._before = self.world.device.allocator_retries()

    def stop(self) -> Mapping[str, float]:
        retries = self.world.device.allocator_retries() - self._before
        return {ALLOCATOR_RETRIES: retries} if retries else {}


class PeakMemory(Meter):
    """Peak memory. `peak_memory` is the device's if it has its own memory, and else the host's."""

    def reset_peaks(self) -> None:
        host.reset_peak_memory()
        self.world.device.reset_peak_memory()

    def peaks(self) -> Mapping[str, float]:
        on_host, on_device = host.peak_memory(), self.world.device.peak_memory()
        if on_device is None:
            return {"peak_memory": on_host, "host_memory": on_host}
        return {"peak_memory": on_device, "host_memory": on_host, "device_memory": on_device}


def read_background(
    command: ReadBackground, world: World, threads_before: Mapping[int, int]
) -> Background:
    """Measure the work of the rank's child processes and other threads.

    This is not a `Meter`, because listing the children is too slow for every turn. A thread that
    has not run since the test began, such as a plugin's idle one, is not background work.
    """
    cpu_time, memory = 0.0, 0
    children = host.children()
    for child in children:
        with contextlib.suppress(psutil.Error):
            cpu_time += sum(child.cpu_times()[:4])
            # A forked worker shares most of its pages with the rank, and those count once.
            memory += child.memory_full_info().uss
    ended = os.times()
    return Background(
        has_background=bool(children)
        or bool(host.thread_switches().items() - threads_before.items()),
        child_cpu_time=cpu_time + ended.children_user + ended.children_system,
        child_memory=memory,
        code_memory=world.code_since_idle() if command.code_memory else 0,
        thread_times=_thread_times(),
    )


def _thread_times() -> dict[int, float]:
    """Return the CPU seconds of every other Python thread, by its native id."""
    others = {one.native_id for one in threading.enumerate()} - {threading.get_native_id()}
    threads = psutil.Process().threads() if others else []
    return {one.id: one.user_time + one.system_time for one in threads if one.id in others}
