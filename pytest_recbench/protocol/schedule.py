"""The steps that every launch begins with. From them a rank knows how long a loop must be."""

import math

from pytest_recbench.protocol.measuring import Count

BLOCK_STEPS = 4
"""Figures are means over at least this many steps, so that work done every few steps counts."""
STRAGGLER_STEPS = 12
_CYCLES_BEFORE_COUNTING = 2
"""And one step: DDP rebuilds its buckets after its second reduction."""
_PYTHON_PASSES = 3
_COUNTED_STEPS = 8
"""Enough that a counter which varies seldom looks constant."""
_FURTHER_STEPS = 256
LOOP_TOO_SHORT = "and the benchmark needed more"
_LOOP_STEPS = 40
"""A user's own loop logs and evaluates every so many steps. This shows a period of 20 twice."""


def round_up(steps: float, multiple: int) -> int:
    return max(1, math.ceil(steps / multiple)) * multiple


def steps_before_counting(cycle: int, period: int) -> int:
    return round_up(_CYCLES_BEFORE_COUNTING * cycle + 1, period)


def counting(period: int, *, own_loop: bool) -> Count:
    return Count(
        steps=period,
        passes=max(2, math.ceil((_LOOP_STEPS if own_loop else _COUNTED_STEPS) / period)),
        python_steps=round_up(BLOCK_STEPS, period),
        python_passes=_PYTHON_PASSES if period <= 2 * BLOCK_STEPS else 2,
    )


def counting_further(period: int, affordable: float) -> Count:
    """Plan to go on counting, for a counter that varies, over about `affordable` steps at most."""
    steps, python_steps = min(_FURTHER_STEPS, affordable), round_up(BLOCK_STEPS, period)
    return Count(
        steps=period,
        passes=max(2, int(steps / period)),
        python_steps=python_steps,
        python_passes=max(2, int(steps / python_steps / 4)),
    )


def steps_for_counters(cycle: int) -> int:
    """The most that a launch of a loop takes if it is not timed."""
    first = steps_before_counting(cycle, cycle)
    return first + counting(cycle, own_loop=True).all_steps + round_up(STRAGGLER_STEPS, cycle)
