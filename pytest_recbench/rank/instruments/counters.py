"""Taking the exact counters of a step, over passes that are not timed."""

import contextlib
import gc
import threading
import time
from collections import Counter
from collections.abc import Callable, Container, Iterator
from statistics import fmean, median_low

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from pytest_recbench._compat import dispatch
from pytest_recbench.protocol.measuring import Arrivals, Count, Counted
from pytest_recbench.rank import own_profilers
from pytest_recbench.rank.instruments.base import (
    Step,
    StepCounter,
    StepWithSetup,
    Totals,
    prepared,
    step_counters,
)
from pytest_recbench.rank.instruments.call_sites import Places, run_steps
from pytest_recbench.rank.instruments.compilation import has_compiled
from pytest_recbench.rank.instruments.memory import (
    LeakSuspects,
    LiveTensors,
    why_leaks_cannot_be_seen,
)
from pytest_recbench.rank.instruments.operators import (
    COLLECTIVE_COUNTERS,
    OPERATOR_COUNTERS,
    ArrivalWatcher,
    OperatorCounter,
)
from pytest_recbench.rank.instruments.python import (
    CallCounter,
    count_python,
    why_calls_cannot_be_counted,
)
from pytest_recbench.rank.instruments.watching import tensors_in
from pytest_recbench.rank.world import World
from pytest_recbench.records.baselines import Batches
from pytest_recbench.records.counts import RankCount
from pytest_recbench.records.metrics import KERNEL_LAUNCHES, PEAK

_PASSES_PER_COLLECTION = 12
"""Collect garbage this often. Over a loop's many passes, reference cycles could fill the device."""
_WHY_COMPILED = "torch.compile hides operators in its kernels, and counting them would turn it off"
_WHY_OWN_PROFILER = "counting them takes torch's profiler, which the benchmark's own code is using"
_WHY_NO_CUPTI = "the profiler saw none; it may lack access to CUPTI"
_WHY_WORK_ELSEWHERE = (
    "the step only waits for another thread or process, whose work cannot be counted; "
    "call that work from the step itself, or `gate` its times alone"
)


class BatchCounter:
    """Counts the batches that a step trains on, which is several under gradient accumulation.

    A batch is a call of the step's first module that is followed by a backward pass.
    """

    def __init__(self, backward_operators: Callable[[], int]) -> None:
        self._backward_operators = backward_operators
        self._thread = threading.get_ident()
        self._steps: list[list[int]] = []

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Watch one step, and record the number of rows in each of its batches."""
        first_module = None
        rows: dict[int, int] = {}  # keyed by how many backward operators ran before the batch

        def before_forward(module: torch.nn.Module, args: tuple[object, ...]) -> None:
            nonlocal first_module
            is_forward_of_step = (
                threading.get_ident() == self._thread and not dispatch.in_backward_pass()
            )
            if not (is_forward_of_step and torch.is_grad_enabled()):
                return
            first_module, batch = first_module or id(module), self._backward_operators()
            if id(module) == first_module:
                rows.setdefault(batch, 0)
            if rows.get(batch) == 0:
                dense = (one for one in tensors_in(args) if one.dim() and not one.is_nested)
                rows[batch] = next((one.shape[0] for one in dense), 0)

        with register_module_forward_pre_hook(before_forward):
            yield
        self._steps.append([n or 1 for at, n in rows.items() if at < self._backward_operators()])

    def usual(self) -> Batches | None:
        """Return the batches and rows of the median step, or None if it trains on none."""
        if not (count := median_low(map(len, self._steps)) if self._steps else 0):
            return None
        return Batches(count=count, rows=fmean(sum(s) for s in self._steps if len(s) == count))


class KernelLaunches(StepCounter):
    def counting(self, totals: Totals) -> contextlib.AbstractContextManager[object]:
        if not self.count.kernels or own_profilers.has_own_profiler():
            return contextlib.nullcontext()
        return self.world.device.counting_kernels(totals)


def count_steps(
    step: Step, count: Count, world: World, places: Places, earlier_tensors: Container[object]
) -> Counted:
    """Take all counters of the step, and give the reason for any that cannot be taken.

    Operators are counted first. Python's counters get passes of their own, because the dispatch
    mode would add to them.
    """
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

    world.device.drain()  # Otherwise NCCL may hold DDP's first buckets for several passes.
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
    unavailable = dict.fromkeys(OPERATOR_COUNTERS, _WHY_COMPILED) if compiled else {}
    if _works_elsewhere(counts, calls.waits):
        for name in (*OPERATOR_COUNTERS, *COLLECTIVE_COUNTERS):
            del counts[name]
            unavailable[name] = _WHY_WORK_ELSEWHERE
    if leaks_unseen:
        del counts["retained_bytes"]
        unavailable["retained_bytes"] = leaks_unseen
    if "python_calls" not in counts:
        unavailable["python_calls"] = why_calls_cannot_be_counted() or ""
    if count.kernels and KERNEL_LAUNCHES not in counts:
        unavailable[KERNEL_LAUNCHES] = (
            _WHY_OWN_PROFILER if own_profilers.has_own_profiler() else _WHY_NO_CUPTI
        )
    # Arrival times include the set-up, so a slow set-up would look like a straggler.
    arrivals = [] if has_setup else arrivals
    return Counted(
        counts=counts, arrivals=arrivals, unavailable=unavailable, batches=batches.usual()
    )


@contextlib.contextmanager
def _counting(world: World, count: Count, totals: Totals, enabled: bool) -> Iterator[None]:
    """Run every `StepCounter` over the block, if `enabled`.

    They surround a whole pass, or each single step if there is a set-up to leave out.
    """
    counted: Totals = {}
    with contextlib.ExitStack() as instruments:
        if enabled:
            for counter in step_counters(world, count):
                instruments.enter_context(counter.counting(counted))
        yield
    for name, parts in counted.items():
        totals.setdefault(name, Counter()).update(parts)


def _works_elsewhere(counts: dict[str, RankCount], waits: set[str]) -> bool:
    """Return whether the step leaves its work to another thread or process, and waits for it."""
    if not waits or "ops" not in counts:
        return False
    busy = {name for name, count in counts.items() if any(count.passes)}
    if busy & {"flops", "collective_calls"} or counts["ops"].backward:
        return False
    return "ops" not in busy or not waits.isdisjoint({"result", "join"})


def time_arrivals(step: Step, steps: int, world: World) -> Arrivals:
    """Time when this rank reaches each collective, with no counters running.

    Counting would skew the times, as it slows most the rank that has the most operators.
    """
    __tracebackhide__ = True
    return Arrivals(arrivals=_watch(step, steps, ArrivalWatcher(), world))


def _watch(step: Step, steps: int, watcher: ArrivalWatcher, world: World) -> list[list[float]]:
    """Run steps under `watcher`, and return each step's times of its collectives and of its end."""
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
