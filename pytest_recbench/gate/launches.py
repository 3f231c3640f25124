"""What one launch of a benchmark showed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from statistics import fmean, median

import numpy as np

from pytest_recbench.gate.levelling import RankWork
from pytest_recbench.gate.segments import SegmentChange
from pytest_recbench.gate.stats.stalls import StallFindings, find_stalls, large_spikes
from pytest_recbench.gate.stats.turns import Turn, typical, typical_costs
from pytest_recbench.gate.stats.warmup import is_running_away
from pytest_recbench.gate.tallies import RankCounts, counter_readings
from pytest_recbench.records.baselines import Conditions, Reading, metric_of
from pytest_recbench.records.counts import Site
from pytest_recbench.records.measurement import (
    Histogram,
    Measurement,
    OverlapDetail,
    RankFigures,
    TimingDetail,
    Transfer,
)
from pytest_recbench.records.metrics import METRICS, PHASE, Work
from pytest_recbench.records.plans import Plan
from pytest_recbench.records.platform import Platform
from pytest_recbench.records.profiles import Profile

_BUSY_BACKGROUND = 0.1
_TREND = 0.5
_BINS = 32
_LEAST_LEAK = 2**20


@dataclass
class LaunchData:
    """What the ranks have sent during one launch, as they sent it."""

    conditions: Conditions
    platform: Platform
    plan: Plan = field(default_factory=dict)
    idle_memory: int = 0
    import_memory: dict[str, int] = field(default_factory=dict)
    setup_sites: dict[str, list[Site]] = field(default_factory=dict)
    """The lines that took time or memory before the first step, by metric."""
    child_memory: int = 0
    code_memory: int = 0
    child_cpu_time: float = 0.0
    """Per timed step."""
    setup_time: float = 0.0
    head_start: float | None = None
    """What earlier tests in its processes may have saved of that. None if there were none."""
    leftover_memory: int = 0
    counts: Sequence[RankCounts] = ()
    """By rank."""
    unavailable: dict[str, str] = field(default_factory=dict)
    setup_times: dict[str, float] = field(default_factory=dict)
    warmup_steps: int = 0
    warmup_time: float = 0.0
    warmed_up: bool = True
    turns: list[Turn] = field(default_factory=list)
    """Those that its figures are made of."""
    series: dict[int, float] = field(default_factory=dict)
    """Every step that was timed after the warm-up, by number."""
    work: Sequence[RankWork] = ()
    """By rank, if its segments were timed."""
    segment_change: SegmentChange | None = None
    """On the working tree's side of a pair whose segments were timed."""
    transfer: Transfer | None = None
    overlap: OverlapDetail | None = None
    profile: Profile | None = None
    recorded: Sequence[Mapping[str, Reading]] = ()
    """By rank, what the test gave to `recbench.record`. It is known once the test has ended."""

    def costs(self, stalls: StallFindings, *, with_strays: bool = False) -> list[dict[str, float]]:
        """Each turn's metrics, per step. In the mean, stalls are spread evenly over all turns.

        Strays are spread too if they have proved to be the code's.
        """
        share, strays = stalls.share, set[int]()
        if with_strays:
            share, strays = share + stalls.stray_share, large_spikes(self.series)
        level = median(self.series.values()) if share and self.series else 0.0
        # A phase is unheard of until it first runs.
        phases = {name: 0.0 for turn in self.turns for name in turn.costs if name.startswith(PHASE)}
        costs = []
        for turn in self.turns:
            cost = phases | {n: v for n, v in turn.costs.items() if n in METRICS or n in phases}
            usual = cost["step_time"]
            if level:
                times = zip(turn.numbers, turn.step_times(), strict=True)
                usual = fmean(
                    level if stalls.covers(step) or step in strays else time for step, time in times
                )
            costs.append({**cost, "mean_step_time": usual * (1 + share)})
        return costs

    def steady(self, stalls: StallFindings) -> list[bool]:
        """Which turns have no start-up step. A short launch has too few turns to trim the rest."""
        return [stalls.start_up.isdisjoint(turn.numbers) for turn in self.turns]

    def figures(self, stalls: StallFindings) -> dict[str, float]:
        """Ratios are compared, so a figure of zero is left out, unless its metric has a floor."""
        if not self.turns:
            return {}
        costs = self.costs(stalls)
        steady = list(compress(costs, self.steady(stalls))) or costs
        names = [name for name in costs[0] if all(name in cost for cost in costs)]
        figures = {name: typical([cost[name] for cost in steady]) for name in names}
        for name in names:
            # Most of it may come at once, as at the start of an epoch, or in a rare phase.
            if name == "data_wait" or (name.startswith(PHASE) and not all(c[name] for c in costs)):
                figures[name] = fmean(cost[name] for cost in costs)
        figures |= {name: peak for name, peak in self.turns[-1].peaks().items() if name in METRICS}
        if not self.platform.device_type.accelerator:
            figures["peak_memory"] += self.child_memory
        figures |= {"setup_time": self.setup_time, "child_cpu_time": self.child_cpu_time}
        figures = {name: value for name, value in figures.items() if value or metric_of(name).floor}
        work = self._work()
        for name, metric in METRICS.items():
            if metric.rate_of and work.get(metric.rate_of):
                figures[name] = work[metric.rate_of] / figures["step_time"]
        return figures

    def _work(self) -> dict[Work, float]:
        work: dict[Work, float] = {}
        if self.conditions.samples:
            work["samples"] = self.conditions.samples * self.platform.world_size
        if self.transfer:
            work["bytes"] = self.transfer.bytes
            work["bus_bytes"] = self.transfer.bytes * self.transfer.bus_factor
        return work

    def memory_growth(self) -> float:
        """Bytes per step, if the peak rose all the way through. Else zero."""
        if len(self.turns) < 3:
            return 0.0
        marks = [round(third * (len(self.turns) - 1) / 3) for third in range(4)]
        peaks = [self.turns[mark].peaks()["peak_memory"] for mark in sorted(set(marks))]
        rises = np.diff(peaks)
        if rises.min() < max(_LEAST_LEAK, rises.max() / 4):
            return 0.0
        return float(rises.sum() // sum(turn.steps for turn in self.turns[1:]))

    def reference(self, clock: str) -> float | None:
        """None if it was not timed, or if the test's own threads were slowing it down."""
        times = [turn.reference[clock] for turn in self.turns if turn.reference]
        if not times or median(turn.background for turn in self.turns) > _BUSY_BACKGROUND:
            return None
        return median(times)

    def detail(self, later: Sequence["LaunchData"] = ()) -> TimingDetail | None:
        """The warm-up and the ranks of this launch, and the steps of later ones too."""
        if not self.turns:
            return None
        turns = [turn for launch in (self, *later) for turn in launch.turns]
        times = [time for turn in turns for time in turn.step_times()]
        p50, p90, p99 = map(float, np.percentile(times, [50, 90, 99]))
        means = [turn.seconds / turn.steps for turn in self.turns]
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
            settled=self.warmed_up and not is_running_away(means, _TREND),
            ranks=[self._rank_figures(rank) for rank in range(self.platform.world_size)],
        )

    def _rank_figures(self, rank: int) -> RankFigures:
        costs = typical_costs([Turn(turn.steps, [turn.ranks[rank]]) for turn in self.turns])
        peaks = self.turns[-1].ranks[rank].peaks
        return RankFigures(
            step_time=costs["step_time"],
            cpu_time=costs.get("cpu_time", 0.0),
            device_time=costs.get("device_time"),
            peak_host_memory=int(peaks["host_memory"]),
            peak_device_memory=int(peaks["device_memory"]) if "device_memory" in peaks else None,
        )

    def measurement(self, counted: "LaunchData") -> Measurement:
        """With the counters of `counted`, since later launches only repeat the timing."""
        counters, _ = counter_readings([counted.counts] if counted.counts else [])
        figures = self.figures(find_stalls([self.series], least=math.inf))
        values = {name: value for name, value in figures.items() if value}
        values |= {name: reading.value for name, reading in counters.items()}
        return Measurement.of(values, self.detail(), counted.setup_times, counted.overlap)
