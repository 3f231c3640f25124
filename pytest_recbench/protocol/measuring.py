"""The messages that pass while a test is inside `recbench(step)`.

The steps that every launch begins with.
"""

import math

from pydantic import BaseModel, Field

from pytest_recbench.diagnosis.profiles import RankSummary
from pytest_recbench.protocol.messages import Message
from pytest_recbench.records.baselines import Batches, Conditions, Plan
from pytest_recbench.records.counts import Line, RankCount
from pytest_recbench.records.measurement import Measurement, Transfer
from pytest_recbench.records.platform import Platform
from pytest_recbench.records.traces import RankCalls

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


class SetUp(BaseModel):
    """What a rank took before the first step."""

    seconds: float = 0.0
    """Since the test began, without the waits for the controller."""
    queued: float = 0.0
    """The part of those that the device still needed once the host was done."""
    reused: bool = False
    """Whether the process has run other tests."""
    leftover_memory: int = 0
    import_memory: dict[str, int] = {}
    """What it took to import the test's file, its conftests, and their project modules."""


class Ready(Message):
    """The test has called `recbench(step)`."""

    conditions: Conditions
    platform: Platform
    cycle: int
    counting_cycle: int
    """Also covers the ring of built-in batches, which cost the same but count differently."""
    overlapped: bool
    """Work outlasts the call of the step: on CUDA, or in a pipeline."""
    tracer: str | None
    idle_memory: int = 0
    setup: SetUp = SetUp()
    threads: int | None = None
    plan: Plan
    stride: int | None = None
    """Steps per clock reading, if the step has a say in that."""
    parts: list[str] = []
    """What the step runs side by side."""
    transfer: Transfer | None = None
    step_ends_with: str | None = None
    """In a loop that the user's code owns, what is taken as the end of a step."""
    notes: list[str] = []


class Run(Message):
    """Take one timed turn."""

    steps: int
    stride: int = 1
    """Steps per clock reading."""
    reset_peak: bool = False
    """Count peaks anew from the end of this turn."""
    release_memory: bool = False
    """First give the heap's free pages back to the system."""
    part: str | None = None
    """Run only this part of the step."""


class Calibrate(Message):
    """Time a fixed workload."""


class Calibrated(Message):
    seconds: float


class Ran(Message):
    """One rank's readings of a turn."""

    ends: list[float]
    """Seconds from the shared start to the end of each stride."""
    totals: dict[str, float]
    """What the meters read over the whole turn, by metric."""
    peaks: dict[str, float] = {}
    untimed: float = 0.0
    """Seconds between the steps, which `setup=` took."""


class Count(Message):
    """Count over several passes of so many steps."""

    steps: int
    passes: int
    """Under the dispatch mode."""
    python_steps: int
    python_passes: int
    """After those, without it."""
    kernels: bool = False
    """Whether to count kernel launches too, which attaches CUPTI."""

    @property
    def all_steps(self) -> int:
        return self.steps * self.passes + self.python_steps * self.python_passes


class TimeArrivals(Message):
    steps: int


class Arrivals(Message):
    arrivals: list[list[float]]


class ReadBackground(Message):
    """Asks for what goes on beside the step."""

    code_memory: bool = False
    """Also ask how much of libraries' code the rank has read in, which is slow to find."""


class Background(Message):
    has_background: bool
    """Whether the rank has child processes, or Python threads besides the step's."""
    child_cpu_time: float
    """The total so far."""
    child_memory: int
    code_memory: int = 0
    """Libraries' code that a CPU rank has read in since it was idle."""
    thread_times: dict[int, float] = {}
    """The CPU time of the Python threads beside the step's, by their id in the system."""


class FindSlowLine(Message):
    steps: int


class SlowLine(Message):
    """The longest that the step stayed on one of the user's lines."""

    line: Line | None = None
    seconds: float = 0.0
    start: float = 0.0
    """Seconds since all ranks began together."""
    collecting: float = 0.0
    """The seconds of it that were spent in Python's garbage collector."""


class Counted(Message):
    """What one rank has counted."""

    counts: dict[str, RankCount]
    """By metric."""
    arrivals: list[list[float]]
    """For each step, when this rank reached each collective, and then the step's end."""
    unavailable: dict[str, str]
    setup_times: dict[str, float] = {}
    batches: Batches | None = None


class Record(Message):
    steps: int


class Recorded(Message):
    part: RankCalls
    problem: str | None


class TakeProfile(Message):
    steps: int


class Profiled(Message):
    summary: RankSummary | None
    """None if another profiler was at work."""
    state: dict[str, str] = {}


class TakeTrace(Message):
    steps: int


class TraceTaken(Message):
    packed: str
    """The profiler's file, in gzip and then base64."""
    resident: int


class NeedsSandbox(Message):
    """Sent in place of `Ready`: the test runs a script, and its ranks were not started for one."""

    command: bool = False
    """Whether it is a command, which needs a supervisor in place of ranks."""


class Relay(Message):
    """Have a command's supervisor pass this encoded message on to the processes that train."""

    command: str
    timeout: float


class Relayed(Message):
    """Their encoded replies, by rank."""

    replies: list[str] = Field(repr=False)


class Abandon(Message):
    """Leave the test's body without a measurement. It cleans up, and its outcome is dropped."""


class Finish(Message):
    """Return this from `recbench(step)`, and run the rest of the test's body."""

    measurement: Measurement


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
