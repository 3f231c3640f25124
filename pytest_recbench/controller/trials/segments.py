"""Timing the segments of a pair's steps, in turns."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np

from pytest_recbench.controller.trials.launch import Launch
from pytest_recbench.gate.segments import SegmentChange, Segments, segment_change
from pytest_recbench.gate.stats.segments import typical_times
from pytest_recbench.gate.stats.turns import typical_costs
from pytest_recbench.protocol.measuring import Segmented, TimeSegments

_FEWEST_TURNS = 7
"""With fewer, none is trimmed."""
_MOST_TURNS = 32
_SLOWED_BY_TRACING = 10
_LEAST_ALIKE = 0.8
"""The share of turns that must have the same operators."""


def compare_segments(
    ours: Launch,
    theirs: Launch,
    blaming: Callable[[Launch], AbstractContextManager[None]],
    seconds: float,
    limit: float,
) -> SegmentChange | None:
    """Take turns for about `seconds`, unless too few of them would fit into `limit`."""
    # On a GPU the host's time says little, and a bare collective has no other parts to go by.
    if ours.data.platform.device_type.accelerator or ours.ready.transfer:
        return None
    cycle = math.lcm(ours.ready.cycle, theirs.ready.cycle)
    if _FEWEST_TURNS * cycle * (ours.step_time + theirs.step_time) > limit:
        return None
    turns: dict[Launch, list[list[Segmented]]] = {ours: [], theirs: []}
    start = time.monotonic()
    for number in range(1 + _MOST_TURNS):
        spent = time.monotonic() - start
        if number > _FEWEST_TURNS and spent > seconds:
            break
        if spent > limit:
            return None
        for launch in (ours, theirs):
            with blaming(launch):
                turns[launch].append(_take_turn(launch, cycle, locate=not number))
        if not all(rank.operators for taken in turns.values() for rank in taken[-1]):
            return None
    new, old = (_typical_segments(turns[launch], cycle) for launch in (ours, theirs))
    return segment_change(new, old, typical_costs(theirs.data.turns)["step_time"])


def _take_turn(launch: Launch, cycle: int, *, locate: bool) -> list[Segmented]:
    launch.steps_done += cycle
    command = TimeSegments(steps=cycle, locate=locate)
    return launch.side.ask(command, Segmented, _SLOWED_BY_TRACING * cycle * launch.step_time)


def _typical_segments(turns: Sequence[Sequence[Segmented]], cycle: int) -> list[Segments]:
    """By rank, from a turn that located the segments and those that timed them.

    It is empty if any rank's operators vary from turn to turn.
    """
    ranks = []
    for located, *timed in zip(*turns, strict=True):
        alike = [turn.nanoseconds for turn in timed if turn.operators == located.operators]
        if len(alike) < _LEAST_ALIKE * len(timed):
            return []
        seconds, errors = typical_times([np.array(times) / 1e9 / cycle for times in alike])
        ranks.append(Segments(located.operators, seconds, errors, located.lines))
    return ranks
