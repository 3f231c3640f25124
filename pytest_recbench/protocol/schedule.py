"""The steps that every launch begins with."""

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
FEWEST_LOOP_STEPS = 20
"""What a launch needs to find the end of a step, to warm up, and to count two passes."""
_LOOP_STEPS = 40
"""A user's own loop logs and evaluates every so many steps. This shows a period of 20 twice."""


def round_up(steps: float, multiple: int) -> int:
    return max(1, math.ceil(steps / multiple)) * multiple


def steps_before_counting(cycle: int, period: int) -> int:
    return round_up(_CYCLES_BEFORE_COUNTING * cycle + 1, period)


def counting(period: int, *, own_loop: bool, steps_left: float = math.inf) -> Count:
    """Plan the usual count, or as much of it as a short loop has steps for."""
    python_steps = round_up(BLOCK_STEPS, period)
    python_passes = _PYTHON_PASSES if period <= 2 * BLOCK_STEPS else 2
    wanted = round_up(_LOOP_STEPS if own_loop else _COUNTED_STEPS, period)
    return Count(
        steps=period,
        passes=max(2, int(min(wanted, steps_left - python_steps * python_passes) / period)),
        python_steps=python_steps,
        python_passes=python_passes,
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
