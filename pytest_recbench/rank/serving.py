"""A rank's part of a measurement: running steps on the controller's commands.

The controller decides every step count. With the `cuda_graph` setting, a `GraphStep` is timed in
place of the step.
"""

import contextlib
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from pytest_recbench._compat.distributed import collectives_issued
from pytest_recbench._compat.torchrec_internals import pipelined_modules
from pytest_recbench.errors import RecbenchError
from pytest_recbench.protocol.measuring import (
    Calibrate,
    Count,
    Counted,
    FindSlowLine,
    Finish,
    Profiled,
    ReadBackground,
    Ready,
    Record,
    Run,
    TakeProfile,
    TakeTrace,
    TimeArrivals,
)
from pytest_recbench.protocol.messages import Message
from pytest_recbench.rank import host
from pytest_recbench.rank.inspection import describe_plan, live_pipelines
from pytest_recbench.rank.instruments import compilation
from pytest_recbench.rank.instruments.base import Step, StepWithSetup, without_waiting
from pytest_recbench.rank.instruments.call_sites import run_steps
from pytest_recbench.rank.instruments.counters import count_steps, time_arrivals
from pytest_recbench.rank.instruments.meters import read_background
from pytest_recbench.rank.instruments.profiler import take_profile, take_trace
from pytest_recbench.rank.instruments.python import find_slow_line
from pytest_recbench.rank.instruments.recorder import record_steps
from pytest_recbench.rank.instruments.timer import calibrate, time_steps
from pytest_recbench.rank.state import BuiltInStep, TestState
from pytest_recbench.rank.world import World
from pytest_recbench.records.baselines import METHOD, Conditions
from pytest_recbench.records.counts import RankCount
from pytest_recbench.records.measurement import Measurement
from pytest_recbench.settings.values import MAX_CYCLE
from pytest_recbench.stack import versions

_WARM_UP_STEPS = 11
"""The warm-up that torch requires before capturing a backward pass under DDP."""
NEVER_RUNS = (
    "the step makes a coroutine or a generator, so calling it does not run its body. Pass a plain "
    "function, such as `lambda: next(steps)` or `lambda: loop.run_until_complete(step())`"
)


class GraphStep:
    """A step that is captured as a CUDA graph, and replayed.

    One graph holds a whole cycle of steps, and the last call of each cycle launches it. The whole
    test runs on the capture stream, since DDP's gradient nodes stay on the stream that DDP was
    built on.
    """

    def __init__(self, step: Step, cycle: int, world: World) -> None:
        __tracebackhide__ = True
        enqueue_only = without_waiting(step)
        work = enqueue_only or step
        device = self._device = world.device
        self._waits = enqueue_only is not None
        self.enqueue = self._advance if self._waits else None
        """The step without its wait for the device, or None if it does not wait."""
        self._cycle, self._position = cycle, 0
        self._graph = torch.cuda.CUDAGraph()
        issued = collectives_issued(world.group)
        for _ in range(math.ceil(_WARM_UP_STEPS / cycle) * cycle):
            work()
        # After a capture, NCCL adds an event to every call on that communicator.
        world.reusable &= collectives_issued(world.group) == issued
        device.synchronize()
        world.barrier()
        stream = torch.cuda.current_stream()
        try:
            # Thread-local, since NCCL's watchdog thread queries earlier work during the capture.
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                for _ in range(cycle):
                    work()
        except RuntimeError as error:
            cause = str(error.__context__ or error).partition("\n")[0]
            raise RecbenchError(
                f"cuda_graph cannot capture this step: {cause}. A graph cannot read a value on "
                "the host, synchronize, leave work under way at the end of a cycle, or use a DDP "
                "model that was built for an earlier test without cuda_graph"
            ) from error

    def _advance(self) -> None:
        self._position = (self._position + 1) % self._cycle
        if not self._position:
            self._graph.replay()

    def __call__(self) -> None:
        self._advance()
        if self._waits and not self._position:
            self._device.synchronize()

    def close(self) -> None:
        """Free the graph, since NCCL cannot destroy a communicator while a graph uses it."""
        self._device.synchronize()
        self._graph.reset()


@dataclass(frozen=True)
class Description:
    """The arguments that describe a benchmark, besides its step. `Recbench` explains them."""

    samples: int | None
    cycle: int
    workload: Any
    model: object


class StepServer:
    """Tells the controller that a step is ready, and carries out its commands until `Finish`."""

    def __init__(self, state: TestState, description: Description) -> None:
        self.cycle = math.lcm(description.cycle, state.cycle)
        self._state = state
        self._description = description
        self._places = state.setup_cost.places
        self._sharded = False

    def measure(self, step: Step, step_ends_with: str | None = None) -> Measurement:
        """Run `step` as the controller commands, and return the controller's measurement.

        For a user's loop, `step_ends_with` names what ends each step, such as `SGD.step()`.
        """
        __tracebackhide__ = True
        state = self._state
        built_in = step if isinstance(step, BuiltInStep) else BuiltInStep()
        graphed = state.usage.settings.cuda_graph and state.usage.view.cuda_graph
        if graphed and (step_ends_with or isinstance(step, StepWithSetup)):
            raise RecbenchError("cuda_graph captures a step function, and no loop or setup=")
        ready = self._ready(built_in, graphed=graphed, step_ends_with=step_ends_with)
        self._sharded = bool(ready.plan)
        with contextlib.ExitStack() as stack:

            def as_timed(work: Step) -> Step:
                if not graphed:
                    return work
                graph = GraphStep(work, ready.counting_cycle, state.world)
                return stack.enter_context(contextlib.closing(graph))

            works = [(None, step), *built_in.parts.items()]
            timed = {part: as_timed(work) for part, work in works}
            measurement = self._serve_commands(step, timed, ready)
            built_in.check(timed[None])
        if late := state.usage.used().keys() - ready.conditions.settings.keys():
            raise RecbenchError(
                f"the step reads the setting {min(late)}, too late for it to join the benchmark's "
                "identity. Read it before calling recbench(...)"
            )
        return measurement

    def _ready(self, built_in: BuiltInStep, *, graphed: bool, step_ends_with: str | None) -> Ready:
        state, given = self._state, self._description
        period = math.lcm(self.cycle, state.ring)
        if self.cycle > MAX_CYCLE:
            raise RecbenchError(
                f"the work repeats only every {self.cycle:,} steps, and the limit is "
                f"{MAX_CYCLE:,}. Lower `cycle`, or choose intervals that divide each other"
            )
        state.setup_cost.end()
        setup = state.setup_cost.report(state.world.device)
        return Ready(
            conditions=Conditions(
                settings=state.usage.used(),
                samples=given.samples,
                workload=given.workload,
                method=METHOD,
                versions=versions(),
                criteria=state.criteria,
            ),
            platform=state.world.platform(),
            cycle=period if graphed else self.cycle,
            counting_cycle=period,
            stride=period if graphed else built_in.stride,
            parts=list(built_in.parts),
            transfer=built_in.transfer,
            step_ends_with=step_ends_with,
            notes=state.notes,
            overlapped=state.world.device.asynchronous or bool(live_pipelines()),
            idle_memory=state.world.idle_memory + state.setup_cost.library_memory,
            setup=setup,
            threads=torch.get_num_threads(),
            tracer=host.active_tracer(),
            plan=state.plan if given.model is None else describe_plan(given.model),
        )

    def _serve_commands(
        self, step: Step, timed: Mapping[str | None, Step], ready: Ready
    ) -> Measurement:
        """Answer commands until `Finish`.

        `timed` holds the step under None, and its parts by name, as CUDA graphs if those are on. A
        graph hides its operators, so counting and recording use `step` itself.
        """
        __tracebackhide__ = True
        state, world, places = self._state, self._state.world, self._places
        reply: Message = ready
        while True:
            command = state.link.exchange(reply)
            profiles_again = isinstance(reply, Profiled) and isinstance(command, TakeTrace)
            if ready.step_ends_with and profiles_again:
                # The loop may be paused inside a `record_function` whose record was freed with the
                # last profiler. End it first, or torch would write to it under the next one.
                run_steps(step, self.cycle)
            match command:
                case Run() if reply is ready and timed[command.part] is step:
                    reply = time_steps(_rejecting_lazy_results(step), command, world)
                case Run():
                    reply = time_steps(timed[command.part], command, world)
                case TakeProfile():
                    reply = take_profile(timed[None], command, world, places, state.phases)
                case TakeTrace():
                    reply = take_trace(timed[None], command, world)
                case Record():
                    reply = record_steps(step, command.steps, world.device)
                case Count():
                    reply = self._count(step, command)
                case TimeArrivals():
                    reply = time_arrivals(step, command.steps, world)
                case Calibrate():
                    reply = calibrate()
                case ReadBackground():
                    reply = read_background(command, world, state.threads_before)
                case FindSlowLine():
                    reply = find_slow_line(timed[None], command, world, places)
                case Finish():
                    return command.measurement
                case _:
                    reply = world.answer(command, step, state)

    def _count(self, step: Step, command: Count) -> Counted:
        __tracebackhide__ = True
        state = self._state
        setup = state.setup_cost
        counted = count_steps(step, command, state.world, self._places, setup.earlier_tensors or ())
        counted.setup_times = dict(state.setup_times)
        counted.counts |= {name: RankCount.constant(n) for name, n in state.constants.items()}
        pipelines = live_pipelines()
        # Also without a pipeline, so that dropping one shows as a loss.
        if pipelines or self._sharded:
            modules = sum(map(pipelined_modules, pipelines))
            counted.counts["pipelined_modules"] = RankCount.constant(modules)
        if compilation.has_compiled():
            counted.counts["recompiles"] = compilation.recompiles(self._places)
            earlier = state.setup_times.get("compile", 0.0)
            counted.setup_times["compile"] = earlier + compilation.compile_time()
        return counted


def _rejecting_lazy_results(step: Callable[..., object]) -> Step:
    """Wrap a step so that it raises if it returns a coroutine or a generator.

    Only the first turn uses this. It catches a lambda around an `async def` or generator function.
    """
    if isinstance(step, StepWithSetup):
        return replace(step, step=_rejecting_lazy_results(step.step))

    def checked(*arguments: object) -> None:
        __tracebackhide__ = True
        made = step(*arguments)
        if inspect.iscoroutine(made) or inspect.isgenerator(made):
            made.close()
            raise RecbenchError(NEVER_RUNS)
        if inspect.isasyncgen(made):
            raise RecbenchError(NEVER_RUNS)

    return checked
