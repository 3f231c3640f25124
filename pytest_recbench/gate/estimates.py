"""How much a measured metric has changed: over interleaved runs, or against a stored figure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pytest_recbench.gate import recorded
from pytest_recbench.gate.launches import LaunchData
from pytest_recbench.gate.stats.intervals import (
    Interval,
    Ratio,
    across_runs,
    scatter,
    shared_variance,
)
from pytest_recbench.gate.stats.stalls import variance_of_mean
from pytest_recbench.records.baselines import Entry, Reading
from pytest_recbench.records.metrics import Metric

_QUIET = 0.005
"""The scatter between a sample's blocks, below which the device is taken to be dedicated."""
_SHARED_CORES = math.log(1.5)
"""Otherwise the speed of its cores may differ this much from one day to the next."""
_SCATTERS = 3
_WIDEST = math.log(2)


@dataclass(frozen=True)
class Pair:
    """One run: a launch of the candidate, and one of the reference."""

    candidate: LaunchData
    reference: LaunchData
    together: bool = True
    """False if one launch had ended before the other began."""

    @property
    def reused(self) -> bool:
        return self.candidate.reused or self.reference.reused

    @property
    def seconds(self) -> float:
        """What the timed steps of both sides took."""
        return sum(turn.seconds for turn in (*self.candidate.turns, *self.reference.turns))

    def ratio(self, metric: Metric) -> Ratio | None:
        """Compare the two launches. None if either lacks the metric."""
        new, old = (_figure(metric, launch) for launch in (self.candidate, self.reference))
        if new is None or old is None:
            return None
        if metric.name == "peak_memory":
            new -= self.candidate.shared_memory - self.reference.shared_memory
        whole = Ratio(_log_ratio(metric, new, old))
        if not metric.timed or (metric.least_change and not whole.center):
            return whole
        steps = Ratio.of_blocks(self.log_ratios())
        if not self.together:
            # The machine may have changed its speed in between, as it does from block to block.
            drift = scatter(_logs(self.reference.series()))
            steps = replace(steps, variance=steps.variance + drift**2)
        is_plain_mean = metric.name == "mean_step_time" and self.candidate.has_stalls
        if metric.name in ("step_time", "mean_step_time") and not is_plain_mean:
            return steps
        if metric.rate_of and self.candidate.time_for(metric.rate_of) == "step_time":
            ours, theirs = (one.work()[metric.rate_of] for one in (self.candidate, self.reference))
            return replace(steps, center=steps.center - math.log(ours / theirs))
        return Ratio(whole.center, steps.variance)

    def log_ratios(self) -> list[float]:
        """Return the logarithm of the ratio of the step times in each block."""
        ours, theirs = (_logs(launch.series()) for launch in (self.candidate, self.reference))
        return [a - b for a, b in zip(ours, theirs, strict=False)]


def interleaved(metric: Metric, pairs: Sequence[Pair]) -> Interval | None:
    """Estimate the change in cost. Memory and set-up go by fresh processes, if there were any."""
    if not metric.timed:
        pairs = [pair for pair in pairs if not pair.reused] or pairs
    ratios = [ratio for pair in pairs if (ratio := pair.ratio(metric))]
    if metric.name == "mean_step_time" and pairs[0].candidate.has_stalls:
        sides = zip(
            *((one.candidate.series(), one.reference.series()) for one in pairs), strict=True
        )
        noise = sum(map(variance_of_mean, sides))
        ratios = [replace(ratio, variance=max(ratio.variance, noise)) for ratio in ratios]
    if not ratios:
        return None
    # Every run draws the same batches, so by how much those favour one side does not average out.
    is_shared = metric.timed and pairs[0].candidate.other_batches
    shared = shared_variance([pair.log_ratios() for pair in pairs]) if is_shared else 0.0
    return across_runs(ratios, metric.spread, shared)


def _figure(metric: Metric, launch: LaunchData) -> float | None:
    if readings := recorded.by_launch([launch]).get(metric.name):
        return readings[0].value
    return launch.figures().get(metric.name) or (0.0 if metric.least_change else None)


def _log_ratio(metric: Metric, new: float, old: float) -> float:
    """Return the change in cost. A zero is taken to be the least change."""
    if abs(new - old) <= metric.least_change:
        return 0.0
    new, old = (value if value > 0 else metric.least_change or 1e-12 for value in (new, old))
    return metric.sign * math.log(new / old)


def against_stored(metric: Metric, current: Entry, stored: Entry) -> Interval:
    """Estimate the change in cost from figures that were taken at different times."""
    new, old = current.metrics[metric.name], stored.metrics[metric.name]
    steps = [entry.metrics.get("step_time") for entry in (current, stored)]
    if metric.name == "mean_step_time" and not (new.stalls and old.stalls):
        # Only one side, if any, has run long enough to show its stalls.
        new, old = steps[0] or new, steps[1] or old
    center = _log_ratio(metric, new.value - memory_left_out(new, old), old.value)
    if metric.least_change and not center and not new.recorded:
        return Interval.around(0.0, 0.0)
    if not metric.timed:
        launches = [_logs(one.launches, metric.least_change) for one in (new, old) if one.launches]
        noise = _SCATTERS * max(map(scatter, launches), default=0.0)
        return Interval.around(center, min(_WIDEST, 2 * metric.spread + noise))
    # A step that only waits does not care how fast the cores are.
    cpu_time, step_time = current.metrics.get("cpu_time"), steps[0]
    busy = min(1.0, cpu_time.value / step_time.value) if cpu_time and step_time else 1.0
    noisier = max(map(_sample_scatter, steps))
    noise = _SCATTERS * noisier + (busy * _SHARED_CORES if noisier > _QUIET else 0.0)
    interval = Interval.around(center, min(_WIDEST, 2 * metric.spread + noise))
    return replace(interval, low=interval.low - busy * _machine_slowdown(*steps))


def _sample_scatter(step_time: Reading | None) -> float:
    return scatter(_logs(step_time.sample)) if step_time and step_time.sample[1:] else math.inf


def _machine_slowdown(new: Reading | None, old: Reading | None) -> float:
    """Return by how much the fixed workload has slowed between two samples."""
    if not (new and old and new.calibration and old.calibration):
        return 0.0
    return max(0.0, math.log(new.calibration / old.calibration))


def memory_left_out(current: Reading, baseline: Reading) -> float:
    """Return the growth in a CPU rank's memory that is libraries and other tests' files."""
    if current.shared is None or baseline.shared is None:
        return 0.0
    return current.shared - baseline.shared


def _logs(values: Sequence[float], floor: float = 0.0) -> list[float]:
    return [math.log(max(value, floor)) for value in values]
