"""How many steps a turn has, and how often the clock is read within it."""

import math
from dataclasses import dataclass

from pytest_recbench.protocol.schedule import BLOCK_STEPS, round_up

_TIME_BETWEEN_CLOCK_READS = 2e-4
_OVERLAPPED_TURN_TIME = 0.2
_OVERLAPPED_TURN_STEPS = 8
_LEAD_IN_STEPS = 3


@dataclass(frozen=True)
class TurnShape:
    """A turn's timed steps, the steps per clock reading, and the untimed steps before them."""

    steps: int
    stride: int = 1
    lead_in: int = 0


def turn_shape(
    step_time: float,
    multiple: int,
    *,
    cycle: int,
    overlapped: bool,
    seconds: float,
    limit: float,
    stride: int | None = None,
) -> TurnShape:
    """A multiple of `multiple` steps that lasts `seconds`, or up to `limit` if work overlaps."""
    stride = stride or math.ceil(_TIME_BETWEEN_CLOCK_READS / step_time)
    if not overlapped:
        return TurnShape(round_up(seconds / step_time, math.lcm(multiple, stride)), stride)
    # Draining and refilling the pipeline at the ends must be a small part of the window.
    several = _OVERLAPPED_TURN_STEPS if multiple >= BLOCK_STEPS else 2 * cycle
    lead_in = round_up(_LEAD_IN_STEPS, cycle)
    if (several + lead_in) * step_time > limit:
        return TurnShape(math.lcm(multiple, cycle, stride), stride, lead_in=cycle)
    steps = max(several, max(seconds, _OVERLAPPED_TURN_TIME) / step_time)
    return TurnShape(round_up(steps, math.lcm(multiple, cycle, stride)), stride, lead_in)
