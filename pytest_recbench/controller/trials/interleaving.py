"""The measuring loop, which launches one or more sides and times their steps in turns."""

import contextlib
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from pytest_recbench.controller.groups.failures import (
    RanksError,
    RunEndedError,
    without_asserted_values,
)
from pytest_recbench.controller.groups.side import Side
from pytest_recbench.controller.groups.starter import MissingTestError, Test
from pytest_recbench.controller.trials.launch import Launch
from pytest_recbench.gate.launches import LaunchData
from pytest_recbench.gate.stats.intervals import Ratio
from pytest_recbench.gate.stats.step_times import trimmed_mean
from pytest_recbench.gate.timing import Pair
from pytest_recbench.memory import free_memory
from pytest_recbench.protocol.measuring import BLOCK_STEPS, round_up
from pytest_recbench.records.measurement import OverlapDetail
from pytest_recbench.records.metrics import METRICS
from pytest_recbench.units import quantity

SAMPLE_BLOCKS = 6
RUN_BLOCKS = 8
LONG_BLOCKS = 25
"""With four steps to a block, this shows a stall that comes once in 100 steps."""
RUNS_PER_BUDGET = 4
"""The steps of one run or sample take at most the budget divided by this."""
_FEWEST_BLOCKS = 2
_SHORTEST_BLOCK = 0.025
_LONG_TURN_BLOCKS = 4
_DRAIN_BLOCKS = 8
"""Enough to empty a prefetch queue that is filled more slowly than it is consumed."""
_TIME_BETWEEN_CLOCK_READS = 2e-4
_PRECISION = 0.1
"""No more blocks are needed once the standard error is this fraction of the change."""
_order = random.SystemRandom()  # a test or a plugin may have seeded the shared generator
_OVERLAP_ROUNDS = 5
_FEWEST_OVERLAP_ROUNDS = 2
Measure = Callable[[Sequence[Launch]], None]


def in_random_order(count: int) -> list[int]:
    return _order.sample(range(count), count)


def interleave(
    launches: Sequence[Launch], blocks: int, limit: float, seconds: float = 0, *, alike: bool = True
) -> None:
    """Time `blocks` blocks of each launch, or more until `seconds` have passed.

    The timed steps stay within about `limit` seconds, and a new launch gets a warm-up and at least
    two blocks. A pair stops short of `seconds` once its ratio is precise enough.

    The launches take turns in random order, so that machine noise affects all of them equally. A
    turn is one block, or several where a pause would change the next steps: on a GPU, in a
    pipeline, in the user's own loop, and with background work. With `alike`, all launches get
    blocks of the same number of steps.
    """
    is_new = not launches[0].data.turns
    backgrounds = [(launch.read_background(), launch.steps_done) for launch in launches if is_new]
    background = any(launch.has_background for launch in launches)
    needs_long_turns = any(launch.ready.overlapped or launch.own_loop for launch in launches)
    per_turn = _LONG_TURN_BLOCKS if background or needs_long_turns else 1
    # A slow start is not a stall, so a run that counts stalls warms up for longer.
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
            if len(launches) == 2 and done >= max(needed, fewest) and _is_precise_enough(launches):
                break
    for launch, (before, first_step) in zip(launches, backgrounds, strict=True) if is_new else ():
        launch.note_background(before, launch.steps_done - first_step)


def _is_precise_enough(launches: Sequence[Launch]) -> bool:
    """Tell whether the standard error is below the process spread, or small beside the change."""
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
    """Yield a context manager that surrounds one launch's turn.

    With `stop_others`, the waiting launches are paused, so that their loaders cannot catch up.
    """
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


@dataclass(frozen=True)
class Participant:
    """A side, the test to launch on it, and an earlier launch that has that test's counters."""

    side: Side
    test: Test
    counted: LaunchData


@dataclass
class RunLauncher:
    """Runs participants together, or one at a time once it is known that they do not fit."""

    why_sequential: str | None = None
    candidate: Side | None = None
    """The side launched first. Its failures are raised, not retried, unless memory ran out."""

    def run(self, participants: Sequence[Participant], measure: Measure) -> list[Launch]:
        """Launch each participant in processes that have not run its test, measure it, and end it.

        The caller tears the tests down.
        """
        if not self.why_sequential:
            try:
                return _together(participants, measure)
            except (RunEndedError, MissingTestError):
                raise
            except RanksError as error:
                is_candidate = self.candidate is not None and error.side is self.candidate
                if error.loop_steps or (is_candidate and "out of memory" not in error.text.lower()):
                    raise
                summary = without_asserted_values(error.summary).partition(". ")[0]
                self.why_sequential = f"when alive together, {summary}"
                for participant in participants:
                    with contextlib.suppress(RanksError):
                        participant.side.rest()
        return _one_at_a_time(participants, measure)


def _together(participants: Sequence[Participant], measure: Measure) -> list[Launch]:
    # State left by earlier tests cancels out only if every side ran the same tests.
    if len({participant.side.tests_before(participant.test) for participant in participants}) > 1:
        for participant in participants:
            participant.side.dismiss()
    alive = [launch(participant.side, participant.test) for participant in participants]
    measure(alive)
    if len(alive) > 1 and any(one.ran_short for one in alive):
        # Each allocator retry synchronizes the device, which slows only that side.
        raise RanksError("failed", "the GPU ran short of memory, and a side had to free its cache")
    for participant, one in zip(participants, alive, strict=True):
        one.finish(participant.counted)
    return alive


def _one_at_a_time(participants: Sequence[Participant], measure: Measure) -> list[Launch]:
    for participant in participants:
        participant.side.stop()
    launches = {}
    for index in in_random_order(len(participants)):
        try:
            (launches[index],) = _together([participants[index]], measure)
        finally:
            participants[index].side.rest()
    return [launches[index] for index in range(len(participants))]


def launch(side: Side, test: Test) -> Launch:
    """Run the test up to `recbench(step)`, and take its first steps."""
    if not (ready := side.launch(test)):
        error = MissingTestError("failed", "run again, the test did not call recbench(...)")
        error.side = side
        raise error
    launched = Launch(side, ready)
    launched.begin()
    return launched


def why_too_large(launches: Sequence[LaunchData]) -> str | None:
    """Say why these launches do not fit in host memory together, or return None.

    If they overfilled it, the kernel could kill any process.
    """
    needed = sum(
        rank.peaks["host_memory"] + launch.child_memory - launch.shared_memory
        for launch in launches
        for rank in launch.turns[-1].ranks
    )
    if needed <= (free := free_memory()):
        return None
    return f"together they need {quantity(needed, 'B')}, and {quantity(free, 'B')} is free"


def measure_overlap(launch: Launch, limit: float) -> OverlapDetail:
    """Measure how much of the shorter of a step's two parts is hidden behind the other.

    Each part alone and both together are interleaved, so that machine noise affects all three.
    """
    parts, cycle = launch.ready.parts, launch.ready.cycle
    block = launch.data.timed_steps // len(launch.data.blocks)
    times: dict[str | None, list[float]] = {part: [] for part in (None, *parts)}
    spent = 0.0
    for done in range(_OVERLAP_ROUNDS):
        if done >= _FEWEST_OVERLAP_ROUNDS and spent > limit:
            break
        for part, series in times.items():
            turn = launch.run(block // cycle * cycle, cycle, part=part)
            series.append(turn.seconds / turn.steps)
            spent += turn.seconds
    alone, together = {part: trimmed_mean(times[part]) for part in parts}, trimmed_mean(times[None])
    share = (sum(alone.values()) - together) / min(alone.values())
    return OverlapDetail(alone=alone, together=together, share=min(1.0, max(0.0, share)))
