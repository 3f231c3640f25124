"""The definitions of all metrics: their meaning, their tolerance and their column.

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
    meaning: str = ""
    """Its line in the reference, which `scripts/reference.py` writes."""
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
    """It is gated by default in a simulation, which predicts only some metrics well."""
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
        """Return -1 if higher is better, and else 1: the factor from log(value) to log(cost)."""
        return -1 if self.higher_is_better else 1

    def worsening(self, change: float) -> float:
        """Convert a change of the value to one of the cost. Half the throughput is 1.0 worse."""
        if self.higher_is_better:
            return 1 / (1 + change) - 1 if change > -1 else float("inf")
        return change


def _rate(name: str, unit: str, meaning: str, work: Work, column: Column) -> Metric:
    return Metric(
        name,
        unit,
        meaning,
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
"""A meter's reading that is not reported. It shows the controller that a GPU is nearly full."""
_NOW_AND_THEN = 0.25
"""Per step. Calls that are added to fewer steps, as for a log, are left to the clock."""

_DEFINITIONS = (
    Metric(
        "step_time",
        "s",
        "The time of a step, set by the slowest rank, without rare slow steps.",
        timed=True,
        column=Column("step", (*_TIMED, "simulations"), essential=True),
    ),
    Metric(
        "mean_step_time",
        "s",
        "The same with the code's own stalls, such as checkpoints, spread over all steps.",
        timed=True,
        tolerance_from="step_time",
        column=Column("mean"),
    ),
    _rate(
        "throughput",
        "samples/s",
        "`samples` × world size / `step_time`.",
        "samples",
        Column("throughput", (*_TIMED, "simulations"), essential=True),
    ),
    _rate(
        "algorithm_bandwidth",
        "B/s",
        "A collective's size divided by its time, as in nccl-tests.",
        "bytes",
        Column("algbw", ("collectives",)),
    ),
    _rate(
        "bus_bandwidth",
        "B/s",
        "That times the collective's bus factor, as in nccl-tests.",
        "bus_bytes",
        Column("busbw", ("collectives",), essential=True),
    ),
    Metric(
        "cpu_time",
        "s",
        "CPU time of all the rank's threads.",
        timed=True,
        gated=False,
        column=Column("CPU time"),
    ),
    Metric(
        "device_time",
        "s",
        "On CUDA, the time until every stream has finished, idle gaps included.",
        timed=True,
        gated=False,
        column=Column("GPU time"),
    ),
    Metric(
        "data_wait",
        "s",
        "Time that the step spends fetching from a `DataLoader` or a queue.",
        timed=True,
        gated=False,
        least_change=1e-4,
        column=Column("data wait"),
    ),
    Metric(
        "child_cpu_time",
        "s",
        "CPU time of the rank's child processes, such as loader workers.",
        timed=True,
        gated=False,
        least_change=1e-4,
    ),
    Metric(
        "gc_time",
        "s",
        "Time in full runs of the garbage collector.",
        timed=True,
        gated=False,
        least_change=1e-4,
    ),
    Metric(
        "setup_time",
        "s",
        "From the test's start to the end of its first step, fixtures included.",
        spread=0.1,
        least_change=1.0,
        per_step=False,
        tolerance=0.5,
        column=Column("set-up"),
    ),
    Metric(
        "peak_memory",
        "B",
        "On CUDA the allocator's peak, with CUDA graphs' pools. On CPU the resident set, with "
        "child processes; what libraries take at import is not compared.",
        memory=True,
        gated_when_predicted=True,
        column=Column("memory", (*_TIMED, "simulations"), essential=True),
    ),
    Metric(
        "ops",
        "calls",
        "Operators dispatched. Views count only if you give it a tolerance.",
        exact=True,
        tolerance=0.05,
        work=True,
        follows_libraries=True,
        column=Column("operators", ("counters",), essential=True),
    ),
    Metric(
        "flops",
        "FLOP",
        "Arithmetic of matrix products, convolutions and attention.",
        exact=True,
        work=True,
        column=Column("flops", ("counters",)),
    ),
    Metric(
        "allocated_bytes",
        "B",
        "Bytes of the new tensors that operators return.",
        exact=True,
        work=True,
        column=Column("allocated", ("counters",)),
    ),
    Metric(
        "collective_calls",
        "calls",
        "Collectives issued.",
        exact=True,
        least_change=_NOW_AND_THEN,
        gated_when_predicted=True,
        column=Column("collectives", ("counters",), essential=True),
    ),
    Metric(
        "collective_bytes",
        "B",
        "Bytes that the rank hands to them.",
        exact=True,
        least_change=8,
        gated_when_predicted=True,
        column=Column("sent", ("counters", "simulations"), essential=True),
    ),
    Metric(
        "host_reads",
        "reads",
        "What makes a GPU's host wait: `item`, `tolist`, `nonzero`, `unique`, a blocking copy, "
        "`synchronize` and the like. On CPU ranks, `.cpu()` too.",
        exact=True,
        least_change=_NOW_AND_THEN,
    ),
    Metric(
        KERNEL_LAUNCHES,
        "calls",
        "On CUDA, launches of kernels and graphs. Counted only if a setting names it, since that "
        "takes a run of its own.",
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
        "Function calls on the step's thread. On CUDA the backward pass has another.",
        exact=True,
        tolerance=0.05,
        least_change=200,
        jitters=True,
        work=True,
        follows_libraries=True,
        follows_python=True,
        column=Column("Python calls", ("counters",)),
    ),
    Metric(
        "retained_bytes",
        "B",
        "Memory that a step allocates and does not free, cyclic garbage included.",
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
        "The same for the rank's child processes.",
        exact=True,
        tolerance=0.25,
        least_change=16 * 1024,
        jitters=True,
        memory=True,
    ),
    Metric(
        PEAK,
        "B",
        "The most that live tensors take at once on the rank's device.",
        exact=True,
        tolerance=0.05,
        least_change=5 * 2**20,
        jitters=True,
        memory=True,
        is_peak=True,
        column=Column("tensor peak", ("counters",)),
    ),
    Metric(
        "gc_collections", "times", "Full garbage collections that the step asks for.", exact=True
    ),
    Metric(
        "pipelined_modules",
        "modules",
        "Sharded modules whose inputs a TorchRec pipeline distributes ahead. Fewer is worse.",
        exact=True,
        per_step=False,
        higher_is_better=True,
    ),
    Metric(
        "recompiles",
        "times",
        "Recompilations under `torch.compile`, in all.",
        exact=True,
        per_step=False,
    ),
    Metric(
        "model_size",
        "B",
        "Bytes of `infer_step`'s weights and buffers.",
        exact=True,
        memory=True,
        per_step=False,
        column=Column("model size", ("inference", "counters")),
    ),
    Metric(
        "plan",
        "tables",
        "Each table's sharding, kernel and ranks. Any change but a rename fails.",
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
