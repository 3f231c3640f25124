"""Timing a turn of steps, and timing a fixed workload that shows the machine's speed."""

import contextlib
import time
from collections import defaultdict
from functools import cache
from itertools import repeat
from statistics import median

import numpy as np
from numpy.typing import NDArray

from pytest_recbench.protocol.measuring import Calibrated, Ran, Run
from pytest_recbench.rank import host
from pytest_recbench.rank.instruments.base import (
    Meter,
    Step,
    StepWithSetup,
    meters,
    without_waiting,
)
from pytest_recbench.rank.world import World

_CALIBRATIONS = 5


def time_steps(step: Step, run: Run, world: World) -> Ran:
    """Time one turn of the step, and read every meter over it."""
    __tracebackhide__ = True
    instruments = meters(world)
    with contextlib.ExitStack() as hooks:
        for meter in instruments:
            hooks.enter_context(meter.installed())
        if run.release_memory:
            host.release_memory()
        if run.reset_peak:
            # NCCL holds DDP's first buckets until its watchdog wakes, and then for one more call.
            world.device.drain()
        if isinstance(step, StepWithSetup):
            ran = _time_one_by_one(step, run, world, instruments)
        else:
            ran = _time_window(step, run.steps // run.stride, run.stride, world, instruments)
        ran.peaks = {name: peak for meter in instruments for name, peak in meter.peaks().items()}
        if run.reset_peak:
            for meter in instruments:
                meter.reset_peaks()
        return ran


def _time_one_by_one(step: StepWithSetup, run: Run, world: World, instruments: list[Meter]) -> Ran:
    """Time each step in its own window, so that no rank is timed waiting for another's set-up."""
    __tracebackhide__ = True
    ends, totals, began = [0.0], defaultdict[str, float](float), time.perf_counter()
    for _ in range(run.steps):
        one = _time_window(step.prepare(), 1, 1, world, instruments)
        ends.append(ends[-1] + one.ends[0])
        for name, total in one.totals.items():
            totals[name] += total
    untimed = time.perf_counter() - began - ends[-1]
    return Ran(ends=ends[run.stride :: run.stride], totals=totals, untimed=untimed)


def _time_window(
    step: Step, strides: int, stride: int, world: World, instruments: list[Meter]
) -> Ran:
    """Time `strides` × `stride` steps, reading the clock after each stride.

    The ranks and the device are synchronized at both ends of the window, and never within it.
    """
    __tracebackhide__ = True
    device, clock = world.device, time.perf_counter
    # If the step waits for the device, events between steps would only repeat the host's times.
    enqueue = without_waiting(step)
    events = [] if enqueue else device.events(strides + 1)
    marks = [0.0] * strides
    device.synchronize()
    world.barrier()

    for meter in instruments:
        meter.start()
    start = clock()
    if events:
        events[0].record()
    for index in range(strides):
        for _ in repeat(None, stride):
            step()
        if events:
            events[index + 1].record()
        marks[index] = clock()
    device.synchronize()  # every stream, which the events do not cover
    finished = clock() - start
    totals = {name: total for meter in instruments for name, total in meter.stop().items()}

    ends = [mark - start for mark in marks]
    on_device = [events[0].elapsed_time(event) / 1000 for event in events[1:]]
    if on_device:
        ends = list(map(max, ends, on_device))
    if device.asynchronous:
        # Other streams can be many steps behind. Their work cannot be traced to steps, so spread
        # it evenly: charged to the last step, it would look like a stall after very short steps.
        after_last_mark = max(0.0, finished - ends[-1])
        ends = [end + after_last_mark * number / strides for number, end in enumerate(ends, 1)]
        if on_device:
            totals["device_time"] = on_device[-1] + after_last_mark
    # A rank that is done must not wake the controller while another still needs the core.
    world.barrier()
    if enqueue and (per_stride := device.time_back_to_back(enqueue, stride)):
        totals["device_time"] = per_stride * strides
    return Ran(ends=ends, totals=totals)


@cache
def _operands() -> tuple[NDArray[np.float32], NDArray[np.int64], NDArray[np.float32]]:
    generator = np.random.default_rng(0)
    table = generator.random((16_384, 64), dtype=np.float32)
    return table, generator.integers(len(table), size=(16, 256)), table[:256].T.copy()


def calibrate() -> Calibrated:
    """Time a fixed workload. Baselines store the result, so the workload must never change."""
    return Calibrated(seconds=median(_time_fixed_workload() for _ in range(_CALIBRATIONS)))


def _time_fixed_workload() -> float:
    """Time lookups, matrix products, interpreter work and waits, as in a recommender's step."""
    table, bags, weights = _operands()
    start = time.perf_counter()
    for index, ids in enumerate(bags):
        table[ids] @ weights
        sorted({str(number): number for number in range(1000)})
        if index % 4 == 3:
            # Ranks wait for each other, and on a shared machine waking up is what varies most.
            time.sleep(1e-4)
    return time.perf_counter() - start
