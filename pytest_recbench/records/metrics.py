"""What can be measured. Each metric describes itself in full, so nothing else lists them.

A new one needs its entry here, and an instrument that takes its readings.
"""

from dataclasses import dataclass
from functools import cache
from typing import Literal

Kind = Literal["counters", "timings"]
"""The two kinds of baseline: those that hold on any machine, and those that hold on one."""
KINDS: tuple[Kind, ...] = ("counters", "timings")

Table = Literal["steps", "inference", "collectives", "counters", "simulations"]
"""The terminal's tables: one for each kind of benchmark, and one for runs that take no timings."""
Work = Literal["samples", "bytes", "bus_bytes"]
"""What one step gets done, over all ranks."""

_TIMED: tuple[Table, ...] = ("steps", "inference", "collectives")


@dataclass(frozen=True)
class Column:
    """How a metric shows in the terminal."""

    heading: str
    tables: tuple[Table, ...] = _TIMED
    essential: bool = False
    """It stays when the terminal is too narrow for all columns."""


@dataclass(frozen=True)
class Metric:
    """One figure of a benchmark: what it is, how it is judged, and how it is shown."""

    name: str
    unit: str
    exact: bool = False
    """Repeats on any machine, so it needs no statistics and its baseline is shared."""
    timed: bool = False
    """Follows the speed of the machine, and takes the tolerance given as one percentage."""
    spread: float = 0.015
    """The standard deviation expected of its ratio between two launches of identical code."""
    tolerance: float | None = None
    """Its default, in place of the usual 1% for an exact metric and 5% for a measured one."""
    tolerance_from: str | None = None
    """The metric whose tolerance it takes, unless it is given one of its own."""
    least_change: float = 0.0
    """A smaller change costs nothing, so passes."""
    jitters: bool = False
    """Of an exact metric: it repeats closely, to within half of what would fail it."""
    lowest_pass: bool = False
    """Of an exact metric: chance can only add to it, so its lowest pass is its value."""
    work: bool = False
    """It stands in for time, so in a timed run the clock decides whether more of it matters."""
    memory: bool = False
    is_peak: bool = False
    """Of an exact metric: its value is that of its highest pass, and not their mean."""
    per_step: bool = True
    """It may grow with the samples that a step takes."""
    rate_of: Work | None = None
    """It has no instrument: it is this work divided by the time that a step takes."""
    higher_is_better: bool = False
    gated: bool = True
    """May fail a test whose `gate` setting names no metrics."""
    on_request: bool = False
    """It is gated as soon as a test's `tolerance` or `limits` names it."""
    gated_when_predicted: bool = False
    """The same for a simulation, which gets only some metrics right."""
    follows_libraries: bool = False
    """It counts how torch, TorchRec and FBGEMM divide the work, so is not gated across versions."""
    follows_python: bool = False
    """Expected to move with Python's minor version, so not gated across those."""
    follows_gpu: bool = False
    """Expected to move with the GPU model, so not gated across models."""
    column: Column | None = None

    @property
    def kind(self) -> Kind:
        return "counters" if self.exact else "timings"

    @property
    def default_tolerance(self) -> float:
        if self.tolerance is not None:
            return self.tolerance
        return 0.01 if self.exact else 0.05

    @property
    def sign(self) -> int:
        """Turns the logarithm of a value into that of a cost, and back."""
        return -1 if self.higher_is_better else 1

    def worsening(self, change: float) -> float:
        """A change of the value as one of the cost: half the throughput is 1.0, or 100% worse."""
        if self.higher_is_better:
            return 1 / (1 + change) - 1 if change > -1 else float("inf")
        return change


def _rate(name: str, unit: str, work: Work, column: Column) -> Metric:
    return Metric(
        name,
        unit,
        timed=True,
        per_step=False,
        rate_of=work,
        higher_is_better=True,
        gated=False,
        column=column,
    )


PEAK = "peak_tensor_bytes"
KERNEL_LAUNCHES = "kernel_launches"
ALLOCATOR_RETRIES = "allocator_retries"
"""No metric, but a meter's reading, from which the controller sees that a GPU is nearly full."""
_NOW_AND_THEN = 0.25
"""Per step. Calls that are added to fewer steps, as for a log, are left to the clock."""

_DEFINITIONS = (
    Metric(
        "step_time",
        "s",
        timed=True,
        column=Column("step", (*_TIMED, "simulations"), essential=True),
    ),
    Metric(
        "mean_step_time",
        "s",
        timed=True,
        tolerance_from="step_time",
        column=Column("mean"),
    ),
    _rate(
        "throughput",
        "samples/s",
        "samples",
        Column("samples", (*_TIMED, "simulations"), essential=True),
    ),
    _rate("algorithm_bandwidth", "B/s", "bytes", Column("algbw", ("collectives",))),
    _rate("bus_bandwidth", "B/s", "bus_bytes", Column("busbw", ("collectives",), essential=True)),
    Metric("cpu_time", "s", timed=True, gated=False, column=Column("cpu")),
    Metric("device_time", "s", timed=True, gated=False, column=Column("device")),
    Metric("data_wait", "s", timed=True, gated=False, least_change=1e-4, column=Column("data")),
    Metric("child_cpu_time", "s", timed=True, gated=False, least_change=1e-4),
    Metric("gc_time", "s", timed=True, gated=False, least_change=1e-4),
    Metric(
        "setup_time",
        "s",
        spread=0.1,
        least_change=1.0,
        per_step=False,
        tolerance=0.5,
        column=Column("set-up"),
    ),
    Metric(
        "peak_memory",
        "B",
        memory=True,
        gated_when_predicted=True,
        column=Column("memory", (*_TIMED, "simulations"), essential=True),
    ),
    Metric(
        "ops",
        "calls",
        exact=True,
        tolerance=0.05,
        work=True,
        follows_libraries=True,
        column=Column("ops", ("counters",), essential=True),
    ),
    Metric(
        "flops",
        "FLOP",
        exact=True,
        work=True,
        column=Column("flops", ("counters",)),
    ),
    Metric(
        "allocated_bytes",
        "B",
        exact=True,
        work=True,
        column=Column("allocated", ("counters",)),
    ),
    Metric(
        "collective_calls",
        "calls",
        exact=True,
        least_change=_NOW_AND_THEN,
        gated_when_predicted=True,
        column=Column("collectives", ("counters",), essential=True),
    ),
    Metric(
        "collective_bytes",
        "B",
        exact=True,
        least_change=8,
        gated_when_predicted=True,
        column=Column("sent", ("counters", "simulations"), essential=True),
    ),
    Metric("host_reads", "reads", exact=True, least_change=_NOW_AND_THEN),
    Metric(
        KERNEL_LAUNCHES,
        "calls",
        exact=True,
        tolerance=0.05,
        work=True,
        gated=False,
        on_request=True,
        follows_libraries=True,
        follows_gpu=True,
    ),
    Metric(
        "python_calls",
        "calls",
        exact=True,
        tolerance=0.05,
        least_change=200,
        jitters=True,
        work=True,
        follows_libraries=True,
        follows_python=True,
        column=Column("python", ("counters",)),
    ),
    Metric(
        "retained_bytes",
        "B",
        exact=True,
        tolerance=0.25,
        least_change=4096,
        jitters=True,
        lowest_pass=True,
        memory=True,
    ),
    Metric(
        "child_retained_bytes",
        "B",
        exact=True,
        tolerance=0.25,
        least_change=16 * 1024,
        jitters=True,
        memory=True,
    ),
    Metric(
        PEAK,
        "B",
        exact=True,
        tolerance=0.05,
        least_change=5 * 2**20,
        jitters=True,
        memory=True,
        is_peak=True,
        column=Column("tensors", ("counters",)),
    ),
    Metric("gc_collections", "times", exact=True),
    Metric("pipelined_modules", "modules", exact=True, per_step=False, higher_is_better=True),
    Metric("recompiles", "times", exact=True, per_step=False),
    Metric(
        "model_size",
        "B",
        exact=True,
        memory=True,
        per_step=False,
        column=Column("size", ("inference", "counters")),
    ),
    Metric(
        "plan",
        "tables",
        exact=True,
        per_step=False,
        gated_when_predicted=True,
        follows_gpu=True,
    ),
)
METRICS = {metric.name: metric for metric in _DEFINITIONS}

PHASE = "phase:"
"""How the metric of each `recbench.phase` is named."""
Better = Literal["higher", "lower"]


@cache
def phase_metric(name: str) -> Metric:
    return Metric(name, "s", timed=True, gated=False, on_request=True, least_change=1e-6)


@cache
def recorded_metric(name: str, unit: str, better: Better, *, exact: bool) -> Metric:
    """A figure that a test gives to `recbench.record`."""
    return Metric(
        name,
        unit,
        exact=exact,
        higher_is_better=better == "higher",
        per_step=False,
        least_change=1e-12,
    )
