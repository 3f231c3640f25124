"""How much a measured metric has changed: over interleaved runs, or against a stored figure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pytest_recbench.gate import recorded
from pytest_recbench.gate.launches import LaunchData
from pytest_recbench.gate.stats.intervals import Interval, Ratio, across_runs, scatter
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

    def ratio(self, metric: Metric) -> Ratio | None:
        """Compare the two launches. None if either lacks the metric."""
        new, old = (_figure(metric, launch) for launch in (self.candidate, self.reference))
        if not (new and old):
            return None
        if metric.name == "peak_memory":
            new -= self.candidate.shared_memory - self.reference.shared_memory
        whole = Ratio(metric.sign * math.log(max(new, metric.floor) / old))
        if not metric.timed:
            return whole
        ours, theirs = (_logs(launch.series()) for launch in (self.candidate, self.reference))
        steps = Ratio.of_blocks([a - b for a, b in zip(ours, theirs, strict=False)])
        if not self.together:
            # The machine may have changed its speed in between, as it does from block to block.
            steps = replace(steps, variance=steps.variance + scatter(theirs) ** 2)
        is_plain_mean = metric.name == "mean_step_time" and self.candidate.has_stalls
        is_step_time = metric.name in ("step_time", "mean_step_time") or metric.rate_of
        return steps if is_step_time and not is_plain_mean else Ratio(whole.center, steps.variance)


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
    return across_runs(ratios, metric.spread) if ratios else None


def _figure(metric: Metric, launch: LaunchData) -> float:
    if readings := recorded.by_launch([launch]).get(metric.name):
        return max(readings[0].value, metric.floor)
    return max(launch.figures().get(metric.name, 0.0), metric.floor)


def against_stored(metric: Metric, current: Entry, stored: Entry) -> Interval:
    """Estimate the change in cost from figures that were taken at different times."""
    new, old = current.metrics[metric.name], stored.metrics[metric.name]
    steps = [entry.metrics.get("step_time") for entry in (current, stored)]
    if metric.name == "mean_step_time" and not (new.stalls and old.stalls):
        # Only one side, if any, has run long enough to show its stalls.
        new, old = steps[0] or new, steps[1] or old
    now, before = (
        max(value, metric.floor, 1e-12)
        for value in (new.value - memory_left_out(new, old), old.value)
    )
    center = metric.sign * math.log(now / before)
    if not metric.timed:
        launches = [_logs(one.launches, metric.floor) for one in (new, old) if one.launches]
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
