"""Exact counts of what a step does, taken outside the timed window."""

import contextlib
import gc
import time
from collections.abc import Container, Iterator

from pytest_recbench.protocol.measuring import Arrivals, Count, Counted
from pytest_recbench.rank import own_profilers
from pytest_recbench.rank.instruments.base import StepCounter, Totals, step_counters
from pytest_recbench.rank.instruments.batches import BatchCounter
from pytest_recbench.rank.instruments.compilation import has_compiled
from pytest_recbench.rank.instruments.leaks import LeakSuspects, why_leaks_cannot_be_seen
from pytest_recbench.rank.instruments.operators import (
    COLLECTIVE_COUNTERS,
    OPERATOR_COUNTERS,
    ArrivalWatcher,
    OperatorCounter,
)
from pytest_recbench.rank.instruments.places import Places, run_steps
from pytest_recbench.rank.instruments.python import (
    CallCounter,
    count_python,
    why_calls_cannot_be_counted,
)
from pytest_recbench.rank.instruments.steps import Step, StepWithSetup, prepared
from pytest_recbench.rank.instruments.tensors import LiveTensors
from pytest_recbench.rank.world import World
from pytest_recbench.records.counts import RankCount
from pytest_recbench.records.metrics import KERNEL_LAUNCHES, PEAK

_PASSES_PER_COLLECTION = 12
"""Over all of a loop's many passes, garbage in cycles could fill the device."""
_COMPILED = "torch.compile hides operators in its kernels, and counting them would turn it off"
_OWN_PROFILER = "counting them takes torch's profiler, which the benchmark's own code is using"
_NO_CUPTI = "the profiler saw none; it may lack access to CUPTI"
_ELSEWHERE = (
    "the step only waits for another thread or process, whose work cannot be counted; "
    "call that work from the step itself, or `gate` its times alone"
)


class KernelLaunches(StepCounter):
    def counting(self, totals: Totals) -> contextlib.AbstractContextManager[object]:
        if not self.count.kernels or own_profilers.has_own_profiler():
            return contextlib.nullcontext()
        return self.world.device.counting_kernels(totals)


def count_steps(
    step: Step, count: Count, world: World, places: Places, earlier_tensors: Container[object]
) -> Counted:
    """First the operators, and then Python's part, which the dispatch mode would add to."""
    __tracebackhide__ = True
    compiled, suspects = has_compiled(), LeakSuspects()
    live = None if compiled else LiveTensors(world.device.torch, earlier_tensors)
    operators = OperatorCounter(world.device, places, suspects, live)
    batches = BatchCounter(lambda: operators.in_backward)
    passes, arrivals = [], []

    has_setup = isinstance(step, StepWithSetup)

    def watched_step() -> None:
        __tracebackhide__ = True
        work = prepared(step)
        suspects.begin_step()
        # A hook on modules would make dynamo compile them again.
        watching = contextlib.nullcontext() if compiled else batches.step()
        with _counting(world, count, operators.totals, has_setup), watching:
            run_steps(work, 1)

    world.device.drain()  # Or NCCL might hold DDP's first buckets for several passes.
    with _collector_off():
        for number in range(count.passes):
            if number and number % _PASSES_PER_COLLECTION == 0:
                gc.collect()
            totals = operators.begin_pass()
            with _counting(world, count, totals, not has_setup), operators.watching_host_methods():
                arrivals += _watch(watched_step, count.steps, operators, world)
            operators.end_pass()
            passes.append(totals)
        counts = {
            name: RankCount(
                passes=[dict(+totals[name]) for totals in passes],
                steps=count.steps,
                sites=operators.sites[name].sites(places, count.steps * count.passes),
                free=sorted(operators.views) if name == "ops" else [],
            )
            for name in passes[0]
            if all(name in totals for totals in passes)
        }
        if "ops" in counts:
            counts["ops"].backward = operators.in_backward / (count.steps * count.passes)
            operators.shapes.add_to(counts["ops"].sites, places)
            sites = operators.sites[PEAK].sites(places, count.passes - 1)
            counts[PEAK] = RankCount(passes=counts[PEAK].passes[1:], sites=sites)
        calls = CallCounter(places, suspects)
        counts |= count_python(step, count, world, places, suspects, calls)
        leaks_unseen = why_leaks_cannot_be_seen(world.device)
    unavailable = dict.fromkeys(OPERATOR_COUNTERS, _COMPILED) if compiled else {}
    if _works_elsewhere(counts, calls.waits):
        for name in (*OPERATOR_COUNTERS, *COLLECTIVE_COUNTERS):
            del counts[name]
            unavailable[name] = _ELSEWHERE
    if leaks_unseen:
        del counts["retained_bytes"]
        unavailable["retained_bytes"] = leaks_unseen
    if "python_calls" not in counts:
        unavailable["python_calls"] = why_calls_cannot_be_counted() or ""
    if count.kernels and KERNEL_LAUNCHES not in counts:
        unavailable[KERNEL_LAUNCHES] = (
            _OWN_PROFILER if own_profilers.has_own_profiler() else _NO_CUPTI
        )
    # A rank whose set-up takes longer is no straggler.
    arrivals = [] if has_setup else arrivals
    return Counted(
        counts=counts, arrivals=arrivals, unavailable=unavailable, batches=batches.usual()
    )


@contextlib.contextmanager
def _counting(world: World, count: Count, totals: Totals, now: bool) -> Iterator[None]:
    """These counters surround a whole pass, unless there is a set-up to leave out of each step."""
    with contextlib.ExitStack() as instruments:
        if now:
            for counter in step_counters(world, count):
                instruments.enter_context(counter.counting(totals))
        yield


def _works_elsewhere(counts: dict[str, RankCount], waits: set[str]) -> bool:
    """Whether the step only waits, or hands its work to another thread and reads the outcome."""
    if not waits or "ops" not in counts:
        return False
    busy = {name for name, count in counts.items() if any(count.passes)}
    if busy & {"flops", "collective_calls"} or counts["ops"].backward:
        return False
    return "ops" not in busy or not waits.isdisjoint({"result", "join"})


def time_arrivals(step: Step, steps: int, world: World) -> Arrivals:
    """Without the counting, which holds up most the rank that has the most operators."""
    __tracebackhide__ = True
    return Arrivals(arrivals=_watch(step, steps, ArrivalWatcher(), world))


def _watch(step: Step, steps: int, watcher: ArrivalWatcher, world: World) -> list[list[float]]:
    """For each step, when the rank reached each collective, and then the step's end."""
    __tracebackhide__ = True
    arrivals = []
    world.barrier()
    start = time.perf_counter()
    with watcher:
        for _ in range(steps):
            step()
            moments, watcher.arrivals = [*watcher.arrivals, time.perf_counter()], []
            arrivals.append([moment - start for moment in moments])
            # With no collective to bring the ranks together, delays would add up.
            if len(moments) == 1:
                start = moments[0]
    return arrivals


@contextlib.contextmanager
def _collector_off() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
