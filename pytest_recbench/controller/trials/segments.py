"""Timing the segments of a launch's steps, or of a pair's in turns."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np

from pytest_recbench.controller.trials.launch import Launch
from pytest_recbench.gate.levelling import RankWork
from pytest_recbench.gate.segments import (
    SegmentChange,
    Segments,
    segment_change,
    time_that_work_adds_to,
)
from pytest_recbench.gate.stats.segments import typical_times
from pytest_recbench.gate.stats.turns import typical_costs
from pytest_recbench.protocol.measuring import Segmented, TimeSegments
from pytest_recbench.protocol.schedule import round_up

_TURNS = 8
"""A mean over this many steps holds all the work that `step_time` does, and one can be trimmed."""
_SLOWED_BY_TRACING = 10
_LEAST_ALIKE = 0.8
"""The share of turns that must have the same operators."""


def _has_segments(launch: Launch) -> bool:
    # On a GPU the host's time says little, and a bare collective has no other parts to go by.
    return not (launch.data.platform.device_type.accelerator or launch.ready.transfer)


def time_work(launch: Launch, limit: float) -> None:
    """For a comparison with stored timings, unless it would take over `limit` seconds."""
    steps = round_up(_TURNS, launch.ready.cycle)
    if _has_segments(launch) and not launch.has_background and steps * launch.step_time <= limit:
        ranks = _take_turn(launch, steps)
        if all(rank.operators for rank in ranks):
            launch.data.work = [RankWork.of(r.operators, r.nanoseconds, steps) for r in ranks]


def compare_segments(
    ours: Launch,
    theirs: Launch,
    blaming: Callable[[Launch], AbstractContextManager[None]],
    limit: float,
    worth_naming: float,
) -> SegmentChange | None:
    """Unless it would take over `limit` seconds. Lines are found for a change `worth_naming`."""
    cycle = math.lcm(ours.ready.cycle, theirs.ready.cycle)
    if not _has_segments(ours) or _TURNS * cycle * (ours.step_time + theirs.step_time) > limit:
        return None
    turns: dict[Launch, list[list[Segmented]]] = {ours: [], theirs: []}
    for _ in range(_TURNS):
        for launch, taken in turns.items():
            with blaming(launch):
                taken.append(_take_turn(launch, cycle))
            if not all(rank.operators for rank in taken[-1]):
                return None
    costs = typical_costs(theirs.data.turns)
    step_time = time_that_work_adds_to(costs["step_time"], costs.get("thread_time", 0.0))
    old = _typical_segments(turns[theirs], cycle, turns[theirs][-1])
    change = segment_change(_typical_segments(turns[ours], cycle, turns[ours][-1]), old, step_time)
    if change is None or change.share <= worth_naming:
        return change
    located = _take_turn(ours, cycle, locate=True)
    return segment_change(_typical_segments(turns[ours], cycle, located), old, step_time) or change


def _take_turn(launch: Launch, steps: int, *, locate: bool = False) -> list[Segmented]:
    launch.steps_done += steps
    command = TimeSegments(steps=steps, locate=locate)
    return launch.side.ask(command, Segmented, _SLOWED_BY_TRACING * steps * launch.step_time)


def _typical_segments(
    turns: Sequence[Sequence[Segmented]], cycle: int, model: Sequence[Segmented]
) -> list[Segments]:
    """By rank, from the turns with the operators of `model`, and with its lines if it has them.

    It is empty if any rank's operators vary from turn to turn.
    """
    ranks = []
    for own, *timed in zip(model, *turns, strict=True):
        alike = [turn.nanoseconds for turn in timed if turn.operators == own.operators]
        if len(alike) < _LEAST_ALIKE * len(timed):
            return []
        seconds, errors = typical_times([np.array(times) / 1e9 / cycle for times in alike])
        ranks.append(Segments(own.operators, seconds, errors, own.lines or [None] * len(seconds)))
    return ranks
