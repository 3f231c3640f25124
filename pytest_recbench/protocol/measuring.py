"""The messages sent while a test is inside `recbench(step)`, and the step counts for counting."""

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
"""The steps over which ranks' arrivals at collectives are timed, if time allows."""
_CYCLES_BEFORE_COUNTING = 2
"""Warm-up cycles. One step is added, as DDP rebuilds its buckets after its second reduction."""
_PYTHON_PASSES = 3
_COUNTED_STEPS = 8
"""Enough steps that a varying counter is unlikely to look constant."""
_FURTHER_STEPS = 256
FEWEST_LOOP_STEPS = 20
"""The steps that a launch needs to find a step's end, warm up, and count two passes."""
_LOOP_STEPS = 40
"""Steps counted in a user's loop, which logs and evaluates periodically: two periods of 20."""


class SetUp(BaseModel):
    """The time and memory that a rank used before the first step."""

    seconds: float = 0.0
    """The time since the test began, without the waits for the controller."""
    queued: float = 0.0
    """The part of `seconds` that the device still needed once the host was done."""
    reused: bool = False
    """Whether the process has run other tests."""
    leftover_memory: int = 0
    import_memory: dict[str, int] = {}
    """The memory taken by importing the test's file, its conftests, and their project modules."""


class Ready(Message):
    """The test has called `recbench(step)`."""

    conditions: Conditions
    platform: Platform
    cycle: int
    counting_cycle: int
    """`cycle`, extended to the ring of built-in batches, which time alike but count differently."""
    overlapped: bool
    """Whether work continues after the step returns, as on CUDA or in a pipeline."""
    tracer: str | None
    """The debugger or coverage tracer that slows this rank's Python, if any."""
    idle_memory: int = 0
    setup: SetUp = SetUp()
    threads: int | None = None
    plan: Plan
    stride: int | None = None
    """Steps per clock reading, if the step requires a particular number."""
    parts: list[str] = []
    """The names of the parts that the step overlaps, each of which can be run alone."""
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
    """Reset the peak readings at the end of this turn."""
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
    """Run untimed passes over the step, and take the counters."""

    steps: int
    """The steps in each of the `passes`."""
    passes: int
    """The passes under the dispatch mode, which sees operators."""
    python_steps: int
    """The steps in each of the `python_passes`."""
    python_passes: int
    """The passes that follow without the dispatch mode, for the Python counters."""
    kernels: bool = False
    """Whether to count kernel launches too, which attaches CUPTI."""

    @property
    def all_steps(self) -> int:
        return self.steps * self.passes + self.python_steps * self.python_passes


class TimeArrivals(Message):
    """Time when each rank reaches each collective, without the overhead of counting."""

    steps: int


class Arrivals(Message):
    arrivals: list[list[float]]


class ReadBackground(Message):
    """Ask for the CPU time and memory of the rank's child processes and other threads."""

    code_memory: bool = False
    """Also ask how much library code the rank has paged in, which is slow to find."""


class Background(Message):
    has_background: bool
    """Whether the rank has child processes, or Python threads besides the step's."""
    child_cpu_time: float
    """The children's total CPU time so far."""
    child_memory: int
    code_memory: int = 0
    """The library code that a CPU rank has paged in since it was idle."""
    thread_times: dict[int, float] = {}
    """The CPU time of each Python thread other than the step's, by native thread id."""


class FindSlowLine(Message):
    """Run steps, and find the line of user code on which they stall."""

    steps: int


class SlowLine(Message):
    """The longest that the step stayed on one of the user's lines."""

    line: Line | None = None
    seconds: float = 0.0
    start: float = 0.0
    """Seconds since all ranks began together."""
    collecting: float = 0.0
    """The part of `seconds` that was spent in Python's garbage collector."""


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
    """Run steps, and record their collectives for replay."""

    steps: int


class Recorded(Message):
    part: RankCalls
    problem: str | None


class TakeProfile(Message):
    """Run steps under the profiler, and reply with a summary."""

    steps: int


class Profiled(Message):
    summary: RankSummary | None
    """None if another profiler was running."""
    state: dict[str, str] = {}


class TakeTrace(Message):
    """Run steps under the profiler, and reply with the whole trace."""

    steps: int


class TraceTaken(Message):
    packed: str
    """The trace file, in gzip and then base64. Empty if another profiler was running."""
    resident: int
    """The rank's resident memory before the trace, in bytes."""


class NeedsSandbox(Message):
    """Sent in place of `Ready`: the test runs a script, and its ranks were not started for one."""

    command: bool = False
    """Whether it is a command, which needs a supervisor in place of ranks."""


class Relay(Message):
    """Have a command's supervisor pass this encoded message on to the processes that train."""

    command: str
    timeout: float


class Relayed(Message):
    """The encoded replies to a `Relay`, by rank."""

    replies: list[str] = Field(repr=False)


class Abandon(Message):
    """Leave the test's body without a measurement. It cleans up, and its outcome is dropped."""


class Finish(Message):
    """Return this from `recbench(step)`, and run the rest of the test's body."""

    measurement: Measurement


def round_up(steps: float, multiple: int) -> int:
    """Round `steps` up to a positive multiple of `multiple`."""
    return max(1, math.ceil(steps / multiple)) * multiple


def steps_before_counting(cycle: int, period: int) -> int:
    """Return how many warm-up steps precede the first count, in whole periods."""
    return round_up(_CYCLES_BEFORE_COUNTING * cycle + 1, period)


def counting(period: int, *, own_loop: bool, steps_left: float = math.inf) -> Count:
    """Return the usual `Count` command, shortened if a loop has only `steps_left` steps."""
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
    """Return a longer `Count` for a counter that varies, of about `affordable` steps at most."""
    steps, python_steps = min(_FURTHER_STEPS, affordable), round_up(BLOCK_STEPS, period)
    return Count(
        steps=period,
        passes=max(2, int(steps / period)),
        python_steps=python_steps,
        python_passes=max(2, int(steps / python_steps / 4)),
    )
