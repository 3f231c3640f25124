"""The raw data of one launch of a benchmark, and the figures that are derived from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from pytest_recbench.gate.counters import RankCounts, counter_readings
from pytest_recbench.gate.stats.step_times import Turn, describe_stalls, trimmed_mean
from pytest_recbench.records.baselines import Conditions, Plan, Reading
from pytest_recbench.records.measurement import (
    Histogram,
    Measurement,
    OverlapDetail,
    RankFigures,
    TimingDetail,
    Transfer,
)
from pytest_recbench.records.metrics import METRICS, PHASE, Work
from pytest_recbench.records.platform import Platform
from pytest_recbench.records.profiles import Profile

_BINS = 32
_LEAST_LEAK = 2**20


@dataclass
class LaunchData:
    """What the ranks have sent during one launch."""

    conditions: Conditions
    platform: Platform
    plan: Plan = field(default_factory=dict)
    transfer: Transfer | None = None
    reused: bool = False
    """Whether its processes had run other tests."""
    setup_time: float = 0.0
    setup_times: dict[str, float] = field(default_factory=dict)
    idle_memory: int = 0
    import_memory: dict[str, int] = field(default_factory=dict)
    leftover_memory: int = 0
    code_memory: int = 0
    child_memory: int = 0
    child_cpu_time: float = 0.0
    thread_time: float = 0.0
    """The CPU time of other Python threads. Like `child_cpu_time`, it is per step."""
    counts: Sequence[RankCounts] = ()
    """By rank."""
    unavailable: dict[str, str] = field(default_factory=dict)
    warmup_steps: int = 0
    warmup_time: float = 0.0
    turns: list[Turn] = field(default_factory=list)
    blocks: list[dict[str, float]] = field(default_factory=list)
    """The turns, cut into equal blocks of steps: each metric's cost per step."""
    peaks: dict[str, float] = field(default_factory=dict)
    has_stalls: bool = False
    """Whether its slow steps are taken to be the code's own, so that they count in the mean."""
    other_batches: bool = False
    """Whether the other side draws batches of different sizes, as with another seed."""
    calibration: float | None = None
    """The seconds that a fixed workload took after its steps."""
    overlap: OverlapDetail | None = None
    profile: Profile | None = None
    recorded: Sequence[Mapping[str, Reading]] = ()
    """By rank, what the test gave to `recbench.record`. It is known once the test has ended."""

    @property
    def shared_memory(self) -> int:
        """The part of a CPU rank's memory that is libraries and other tests' files."""
        if self.platform.device_type.accelerator:
            return 0
        return max(0, self.idle_memory - sum(self.import_memory.values()))

    def series(self, name: str = "step_time") -> list[float]:
        """Return a metric's cost in each block. A phase costs nothing before it first runs."""
        return [block.get(name, 0.0) for block in self.blocks]

    def step_times(self) -> list[float]:
        return [time for turn in self.turns for time in turn.step_times()]

    @property
    def timed_steps(self) -> int:
        return sum(turn.steps for turn in self.turns)

    def stall(self) -> tuple[float, int | None]:
        """Return the seconds that one stall costs, and the steps between two if that is regular."""
        times = self.step_times()
        seconds, period = describe_stalls(times)
        stride = self.timed_steps // len(times)
        return seconds * stride, period and period * stride

    def figures(self) -> dict[str, float]:
        """Return the measured metrics."""
        if not self.blocks:
            return {}
        figures = {name: fmean(self.series(name)) for name in self.blocks[-1]}
        plain_mean = figures["step_time"]
        for name in ("step_time", "cpu_time", "device_time"):
            figures[name] = trimmed_mean(self.series(name))
        figures["mean_step_time"] = plain_mean if self.has_stalls else figures["step_time"]
        figures |= {"setup_time": self.setup_time, "child_cpu_time": self.child_cpu_time}
        on_host = 0 if self.platform.device_type.accelerator else self.child_memory
        figures["peak_memory"] = self.peaks["peak_memory"] + on_host
        work = self.work()
        for name, metric in METRICS.items():
            if metric.rate_of and work.get(metric.rate_of):
                figures[name] = work[metric.rate_of] / figures[self.time_for(metric.rate_of)]
        return {n: value for n, value in figures.items() if n in METRICS or n.startswith(PHASE)}

    def time_for(self, work: Work) -> str:
        """Name the time that a rate divides by. As in nccl-tests, bandwidth uses device time."""
        is_bandwidth = work != "samples" and "device_time" in self.blocks[-1]
        return "device_time" if is_bandwidth else "step_time"

    def work(self) -> dict[Work, float]:
        """Return what one step gets done, over all ranks."""
        work: dict[Work, float] = {}
        if self.conditions.samples:
            work["samples"] = self.conditions.samples * self.platform.world_size
        if self.transfer:
            work["bytes"] = self.transfer.bytes
            work["bus_bytes"] = self.transfer.bytes * self.transfer.bus_factor
        return work

    def memory_growth(self) -> float:
        """Return the rise in peak memory per step if it rose throughout the launch, or else 0."""
        if len(self.turns) < 3:
            return 0.0
        marks = [round(third * (len(self.turns) - 1) / 3) for third in range(4)]
        peaks = [self.turns[mark].peaks()["peak_memory"] for mark in sorted(set(marks))]
        rises = np.diff(peaks)
        if rises.min() < max(_LEAST_LEAK, rises.max() / 4):
            return 0.0
        return float(rises.sum() // sum(turn.steps for turn in self.turns[1:]))

    def detail(self, later: Sequence["LaunchData"] = ()) -> TimingDetail | None:
        """Describe this launch's warm-up and ranks, and the step times of it and of `later`."""
        if not self.turns:
            return None
        turns = [turn for launch in (self, *later) for turn in launch.turns]
        times = [time for turn in turns for time in turn.step_times()]
        p50, p90, p99 = map(float, np.percentile(times, [50, 90, 99]))
        counts, edges = np.histogram(np.minimum(times, p99), _BINS, (min(times), p99 * 1.001))
        return TimingDetail(
            histogram=Histogram(low=edges[0], high=edges[-1], counts=counts.tolist()),
            steps=sum(turn.steps for turn in turns),
            turns=len(turns),
            p50=p50,
            p90=p90,
            p99=p99,
            warmup_steps=self.warmup_steps,
            warmup_time=self.warmup_time,
            ranks=[self._rank_figures(rank) for rank in range(self.platform.world_size)],
        )

    def _rank_figures(self, rank: int) -> RankFigures:
        turns = [Turn(turn.steps, [turn.ranks[rank]]) for turn in self.turns]
        costs = {
            name: trimmed_mean([t.costs.get(name, 0) for t in turns]) for name in turns[0].costs
        }
        peaks = turns[-1].peaks()
        return RankFigures(
            step_time=costs["step_time"],
            cpu_time=costs.get("cpu_time", 0.0),
            device_time=costs.get("device_time"),
            peak_host_memory=int(peaks["host_memory"]),
            peak_device_memory=int(peaks["device_memory"]) if "device_memory" in peaks else None,
        )

    def measurement(self, counted: "LaunchData") -> Measurement:
        """Build the return value of `recbench(step)`, with the counters of `counted`."""
        counters = counter_readings([counted.counts] if counted.counts else [])
        values = {name: value for name, value in self.figures().items() if value}
        values |= {name: reading.value for name, reading in counters.items()}
        return Measurement.of(values, self.detail(), counted.setup_times, counted.overlap)
