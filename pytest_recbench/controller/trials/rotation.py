"""Several live launches, whose steps need not be alike, taking turns."""

import contextlib
import math
import random
import time
from collections.abc import Iterator, Sequence

from pytest_recbench.controller.trials.launch import DRAIN_STEPS, LONG_TURN_TIME, Launch
from pytest_recbench.controller.trials.shapes import TurnShape, turn_shape
from pytest_recbench.gate.stats.turns import Turn, join
from pytest_recbench.protocol.schedule import BLOCK_STEPS, round_up

_TURN_TIME = 0.1
"""A turn starts with caches that the others have filled, which must be a small part of it."""
_BLOCKS = 5
_FEWEST_BLOCKS = 2
_SHARE_OF_A_BLOCK = 1 / 12
"""The most of a launch's budget that one block should take, if its steps allow."""

_order = random.SystemRandom()  # a test or a plugin may have seeded the shared generator


def take_turns(
    launches: Sequence[Launch], seconds: float, budget: float, reach: Sequence[int]
) -> float:
    """Give all the same number of blocks, in about `seconds` each. Returns the time for all.

    Each first runs alone to its step number in `reach`, where a stall is in question.
    """
    start = time.monotonic()
    with contextlib.ExitStack() as stack:
        for launch in launches:
            stack.enter_context(launch.surveying())
        rotation = _Rotation(launches, budget)
        stack.callback(rotation.resume)
        for launch, step in zip(launches, reach, strict=True):
            rotation.run_up(launch, launch.steps_to_reach(step, budget / 2))
        begun, blocks = time.monotonic(), 0
        while True:
            rotation.take_block()
            blocks += 1
            with_another = (time.monotonic() - begun) * (1 + 1 / blocks) / len(launches)
            allowed = seconds if blocks >= _BLOCKS else max(seconds, budget / 8)
            if blocks >= _FEWEST_BLOCKS and with_another > allowed:
                return time.monotonic() - start


class _Rotation:
    """Gives each launch turns of a length that suits its own steps.

    A loader would catch up in the others' turns, and busy helpers would slow them. So if any launch
    has background work, the turns are long, and all but the one whose turn it is are stopped.
    """

    def __init__(self, launches: Sequence[Launch], budget: float) -> None:
        self._budget = budget
        self._background = any(launch.has_background for launch in launches)
        self._pauses = {launch: contextlib.ExitStack() for launch in launches}
        overlapped = any(launch.ready.overlapped for launch in launches)
        self._shapes = {launch: self._shape(launch, overlapped) for launch in launches}
        shapes = self._shapes.items()
        turns = math.ceil(BLOCK_STEPS / min(shape.steps for _, shape in shapes))
        turn_time = max(launch.step_time * shape.steps for launch, shape in shapes)
        self._turns_per_block = turns if turns * turn_time <= _SHARE_OF_A_BLOCK * budget else 1
        for launch in launches:
            self._pause(launch)

    def _shape(self, launch: Launch, overlapped: bool) -> TurnShape:
        cycle, limit = launch.ready.cycle, _SHARE_OF_A_BLOCK * self._budget
        block = round_up(BLOCK_STEPS, cycle)
        return turn_shape(
            launch.step_time,
            block if overlapped and block * launch.step_time <= limit else cycle,
            cycle=cycle,
            overlapped=overlapped,
            seconds=min(limit, LONG_TURN_TIME if self._background else _TURN_TIME),
            limit=limit,
            stride=launch.ready.stride,
        )

    def run_up(self, launch: Launch, steps: int) -> None:
        """At least this many steps in a row, and enough to drain its queues."""
        if launch.has_background:
            steps = max(steps, min(DRAIN_STEPS, int(self._budget / 12 / launch.step_time)))
        if steps:
            stride = self._shapes[launch].stride
            with self._running(launch):
                launch.run(TurnShape(round_up(steps, math.lcm(launch.ready.cycle, stride)), stride))

    def take_block(self) -> None:
        turns: dict[Launch, list[Turn]] = {launch: [] for launch in self._shapes}
        for _ in range(self._turns_per_block):
            for launch in _order.sample(list(turns), len(turns)):
                first = not (launch.data.turns or turns[launch])
                with self._running(launch):
                    turns[launch].append(launch.run(self._shapes[launch], reset_peak=first))
        for launch, taken in turns.items():
            launch.data.turns.append(join(taken))

    def resume(self) -> None:
        for pause in self._pauses.values():
            pause.close()

    def _pause(self, launch: Launch) -> None:
        if self._background:
            self._pauses[launch].enter_context(launch.side.paused())

    @contextlib.contextmanager
    def _running(self, launch: Launch) -> Iterator[None]:
        self._pauses[launch].close()
        yield
        self._pause(launch)
