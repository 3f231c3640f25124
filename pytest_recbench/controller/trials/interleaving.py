"""The measuring loop, for one side or for several."""

import contextlib
import math
import random
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

from pytest_recbench.controller.trials.launch import Launch
from pytest_recbench.gate.estimates import Pair
from pytest_recbench.gate.stats.intervals import Ratio
from pytest_recbench.protocol.schedule import BLOCK_STEPS, round_up
from pytest_recbench.records.metrics import METRICS

SAMPLE_BLOCKS = 6
RUN_BLOCKS = 8
LONG_BLOCKS = 25
"""With four steps to a block, this shows a stall that comes once in 100 steps."""
RUNS_PER_BUDGET = 4
"""The steps of one run or sample take at most this part of the budget."""
_FEWEST_BLOCKS = 2
_SHORTEST_BLOCK = 0.025
_STRETCH_BLOCKS = 4
_DRAIN_BLOCKS = 8
"""Enough to empty a prefetch queue that is filled more slowly than it is drawn on."""
_TIME_BETWEEN_CLOCK_READS = 2e-4
_PRECISION = 0.1
"""A change that is known to this part of itself needs no more blocks."""

_order = random.SystemRandom()  # a test or a plugin may have seeded the shared generator


def in_random_order(count: int) -> list[int]:
    return _order.sample(range(count), count)


def interleave(
    launches: Sequence[Launch], blocks: int, limit: float, seconds: float = 0, *, alike: bool = True
) -> None:
    """Time `blocks` blocks of each launch, or more until `seconds` have passed, within `limit`.

    A pair stops sooner, once more blocks would tell little.

    The launches take turns in random order, so whatever the machine does, it does to all. A turn
    is one block. It is several where a pause would change the next steps: on a GPU, in a pipeline,
    in the user's own loop, and with background work. `alike` launches take the same steps.
    """
    is_new = not launches[0].data.turns
    surveys = [(launch.survey(), launch.steps_done) for launch in launches if is_new]
    background = any(launch.has_background for launch in launches)
    flowing = any(launch.ready.overlapped or launch.own_loop for launch in launches)
    per_turn = _STRETCH_BLOCKS if background or flowing else 1
    # Slow steps at the start of a job are no stalls, so a run that counts stalls begins after them.
    has_stalls = launches[0].data.has_stalls
    warm_up = LONG_BLOCKS if has_stalls else _DRAIN_BLOCKS if background else 1
    with _taking_turns(launches, stop_others=background) as turn_of:
        if is_new:
            sizes = _block_sizes(launches, limit, alike=alike)
            affordable = limit / _seconds_per_block(launches, sizes)
            warm_up = max(1, int(min(warm_up, affordable, _blocks_left(launches, sizes) / 3)))
            for launch, (steps, stride) in zip(launches, sizes, strict=True):
                with turn_of(launch):
                    launch.warm_up(warm_up * steps, stride)
        sizes = _block_sizes(launches, limit, alike=alike)
        each, done, spent = _seconds_per_block(launches, sizes), 0, 0.0
        needed = blocks
        blocks = int(min(max(blocks, seconds / each), _blocks_left(launches, sizes)))
        fewest = _FEWEST_BLOCKS if is_new else min(_FEWEST_BLOCKS, blocks)
        while done < (goal := max(fewest, min(blocks, done + int((limit - spent) / each)))):
            taken = min(per_turn, goal - done) if len(launches) > 1 else goal - done
            for index in in_random_order(len(launches)):
                with turn_of(launches[index]):
                    spent += launches[index].time(taken, *sizes[index])
            done += taken
            if len(launches) == 2 and done >= max(needed, fewest) and _is_sharp(launches):
                break
    for launch, (survey, first_step) in zip(launches, surveys, strict=True) if is_new else ():
        launch.note_background(survey, launch.steps_done - first_step)


def _is_sharp(launches: Sequence[Launch]) -> bool:
    """Tell whether the blocks' noise is below what differs between processes, or the change."""
    ratio = Ratio.of_blocks(Pair(launches[0].data, launches[1].data).log_ratios())
    return ratio.variance <= max(METRICS["step_time"].spread, _PRECISION * abs(ratio.center)) ** 2


def _block_sizes(launches: Sequence[Launch], limit: float, *, alike: bool) -> list[tuple[int, int]]:
    """Return each launch's steps per block, and per clock reading."""
    sizes = []
    is_slow = _FEWEST_BLOCKS * BLOCK_STEPS * sum(one.step_time for one in launches) > limit
    for launch in launches:
        peers = launches if alike else [launch]
        step_time = fmean(peer.step_time for peer in peers)
        cycle = math.lcm(*(peer.ready.cycle for peer in peers))
        stride = cycle if launch.ready.stride else math.ceil(_TIME_BETWEEN_CLOCK_READS / step_time)
        steps = math.lcm(cycle if is_slow else round_up(BLOCK_STEPS, cycle), stride)
        wanted = min(_SHORTEST_BLOCK, limit / RUN_BLOCKS) / step_time
        sizes.append((round_up(min(wanted, launch.length / LONG_BLOCKS), steps), stride))
    return sizes


def _blocks_left(launches: Sequence[Launch], sizes: Sequence[tuple[int, int]]) -> float:
    return min(one.steps_left / steps for one, (steps, _) in zip(launches, sizes, strict=True))


def _seconds_per_block(launches: Sequence[Launch], sizes: Sequence[tuple[int, int]]) -> float:
    return sum(one.step_time * steps for one, (steps, _) in zip(launches, sizes, strict=True))


@contextlib.contextmanager
def _taking_turns(
    launches: Sequence[Launch], *, stop_others: bool
) -> Iterator[Callable[[Launch], contextlib.AbstractContextManager[None]]]:
    """Keep the waiting launches stopped, or their loaders would catch up in the pause."""
    pauses = {launch: contextlib.ExitStack() for launch in launches}

    def pause(launch: Launch) -> None:
        if stop_others and len(launches) > 1:
            pauses[launch].enter_context(launch.side.paused())

    @contextlib.contextmanager
    def turn_of(launch: Launch) -> Iterator[None]:
        pauses[launch].close()
        yield
        pause(launch)

    with contextlib.ExitStack() as stack:
        for launch in launches:
            stack.enter_context(pauses[launch])
            pause(launch)
        yield turn_of
