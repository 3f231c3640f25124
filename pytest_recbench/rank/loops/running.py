"""Running a user's loop for as many steps as the controller wants, and then stopping it."""

import contextlib
import gc
import math
from collections.abc import Callable, Generator, Iterable
from functools import partial
from typing import TypeVar

from pytest_recbench.errors import LoopEndedError, RecbenchError
from pytest_recbench.protocol.measuring import FEWEST_LOOP_STEPS
from pytest_recbench.rank.inspection import accumulation_period, live_plan
from pytest_recbench.rank.instruments.base import Step
from pytest_recbench.rank.loops import surroundings
from pytest_recbench.rank.loops.boundaries import NAME_THE_STEP, Boundaries, StepOn
from pytest_recbench.rank.loops.handover import EnoughSteps, Handover, Stopper, follows_the_stop
from pytest_recbench.rank.serving import StepServer
from pytest_recbench.rank.state import TestState
from pytest_recbench.records.measurement import Measurement
from pytest_recbench.units import plural

_Batch = TypeVar("_Batch")
_STEPS_TO_CHOOSE = 2
"""The steps that `Boundaries` needs to choose what ends a step. They are not measured."""


def run_loop(
    loop: Callable[[], object],
    name: str,
    step_on: StepOn | None,
    server: StepServer,
    state: TestState,
    at_first_step: Callable[[], None] = lambda: None,
    at_own_group: Callable[[], None] = lambda: None,
) -> Measurement:
    """Call `loop`, measure its steps, and stop it.

    `at_first_step` is called before measuring begins. `at_own_group` is called if the loop asks for
    a default process group that differs from the rank's.
    """
    __tracebackhide__ = True
    world, until_first_step = state.world, contextlib.ExitStack()
    # A whole program leaves more behind than can be checked for.
    world.reusable = False

    def serve(step: Step) -> Measurement:
        __tracebackhide__ = True
        until_first_step.close()
        at_first_step()
        return serve_loop(step, boundaries.label, server, state)

    def at_boundary() -> None:
        __tracebackhide__ = True
        if not handover.pause():
            stopper.stop()

    def after_library() -> None:
        world.before_test()
        boundaries.watch_pipelines()

    handover, stopper = Handover(serve), Stopper()
    boundaries = Boundaries(step_on, at_boundary)
    state.setup_cost.places.waiting_loop = handover.waiting_frame
    with (
        world.running_loop(state),
        surroundings.sharing_default_group(world, at_own_group),
        surroundings.without_pytests_logging(),
        boundaries,
        until_first_step,
        contextlib.closing(handover),
    ):
        until_first_step.enter_context(
            surroundings.watching_imports(state.setup_cost, after_library)
        )
        _run_to_its_end(partial(stopper.run, loop), name, handover)
    gc.collect()  # A DataLoader in a reference cycle stops its workers only when collected.
    if handover.error:
        raise handover.error
    if handover.measurement:
        return handover.measurement
    if not boundaries.seen:
        raise RecbenchError(_no_boundary(name, step_on))
    raise loop_ended(name, handover.steps)


def serve_loop(
    step: Step, ends_with: str | None, server: StepServer, state: TestState
) -> Measurement:
    """Measure a loop that is waiting at its first boundary."""
    __tracebackhide__ = True
    state.plan = state.plan or live_plan()
    server.cycle = math.lcm(server.cycle, accumulation_period())
    return server.measure(step, ends_with)


def _run_to_its_end(loop: Callable[[], object], name: str, handover: Handover) -> None:
    """Call `loop`, swallow `EnoughSteps`, and explain a failing exit status or clean-up."""
    __tracebackhide__ = True
    try:
        loop()
    except EnoughSteps:
        pass
    except SystemExit as exiting:
        # Ignore the status if the program has merely turned `EnoughSteps` into one.
        if exiting.code not in (None, 0) and not follows_the_stop(exiting):
            raise RecbenchError(
                f"{name} called sys.exit({exiting.code!r}); see the captured stderr"
            ) from None
    except Exception as error:
        if handover.error:
            return
        if follows_the_stop(error):
            raise RecbenchError(
                f"{name} was stopped in the middle, having run enough steps, and its clean-up "
                f"then raised {error!r}. Let that cope with a loop that has not run to its end"
            ) from error
        raise


def _no_boundary(name: str, step_on: StepOn | None) -> str:
    if step_on is not None:
        shown = getattr(step_on, "__qualname__", step_on)
        return (
            f"{name} ended, and step_on={shown!r} had ended no step on its main thread. Name a "
            'function that it calls once in each step, as in step_on="Trainer.train_step"'
        )
    return (
        f"{name} ended, and no step was seen: neither a TorchRec pipeline nor an optimizer ran on "
        f"its main thread. {NAME_THE_STEP}"
    )


def loop_ended(name: str, measured: int) -> RecbenchError:
    """Return the error for a loop that ended before measuring did.

    If it ran enough steps, this is a `LoopEndedError`, on which the controller runs it again.
    """
    steps = _STEPS_TO_CHOOSE + measured
    text = (
        f"{name} ended after about {plural(steps, 'step')}, which is too few. Let it go on for at "
        f"least {FEWEST_LOOP_STEPS} on every rank, times its `cycle`, as with more epochs"
    )
    return LoopEndedError(text, measured) if steps >= FEWEST_LOOP_STEPS else RecbenchError(text)


def iterate_batches(
    loader: Iterable[_Batch], server: StepServer, state: TestState
) -> Generator[_Batch, None, Measurement]:
    """Yield batches until measuring is done, restarting the loader whenever it runs out.

    Fetching a batch is part of its step, and so is restarting the loader.
    """
    __tracebackhide__ = True
    handover = Handover(lambda step: server.measure(step, "the body of the loop"))
    state.setup_cost.places.waiting_loop = handover.waiting_frame
    # A test that breaks out of the loop may keep this generator alive, delaying its clean-up.
    state.after_body.callback(handover.close)
    with contextlib.closing(handover):
        wanted, passes = handover.pause(), 0
        while wanted:
            before = handover.steps
            for batch in loader:
                yield batch
                if not (wanted := handover.pause()):
                    break
            if wanted and handover.steps == before:
                raise RecbenchError(_no_batches(passes, before))
            passes += 1
    if handover.error:
        raise handover.error
    assert handover.measurement is not None
    return handover.measurement


def _no_batches(passes: int, steps: int) -> str:
    if not passes:
        return "recbench.iterate got a loader without a batch"
    return (
        f"the loader ran out after {plural(steps, 'step')}, and cannot be started again. Give "
        "recbench.iterate the DataLoader or the list itself, and no iterator or generator"
    )
