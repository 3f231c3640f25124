"""Intervals and verdicts for measured metrics, from interleaved runs or from stored figures."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pytest_recbench.gate import combining
from pytest_recbench.gate.identity import explained_by_size, size_ratio
from pytest_recbench.gate.launches import LaunchData
from pytest_recbench.gate.stats.intervals import (
    Interval,
    Ratio,
    across_runs,
    scatter,
    shared_variance,
)
from pytest_recbench.gate.stats.step_times import variance_of_mean
from pytest_recbench.gate.verdicts import NOTHING, Finding, verdict
from pytest_recbench.records.baselines import Baseline, Entry, Reading
from pytest_recbench.records.metrics import Metric
from pytest_recbench.records.results import Verdict
from pytest_recbench.units import quantity

_DEDICATED_SCATTER = 0.005
"""The scatter between a sample's blocks, below which the device is taken to be dedicated."""
_SHARED_CORES_MARGIN = math.log(1.5)
"""The log of the factor by which the speed of shared cores may differ from day to day."""
_SCATTERS = 3
_WIDEST_MARGIN = math.log(2)
_OUTSIDE = "the cause is outside the repository: a library, driver, variable, data set or other job"
_CLEARED: tuple[Verdict, ...] = ("unchanged", "improved")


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
        """The total time of both sides' timed steps."""
        return sum(turn.seconds for turn in (*self.candidate.turns, *self.reference.turns))

    def ratio(self, metric: Metric) -> Ratio | None:
        """Return the log ratio of the two launches' costs, or None if either lacks the metric."""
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
            candidate, reference = (
                one.work()[metric.rate_of] for one in (self.candidate, self.reference)
            )
            return replace(steps, center=steps.center - math.log(candidate / reference))
        return Ratio(whole.center, steps.variance)

    def log_ratios(self) -> list[float]:
        """Return the logarithm of the ratio of the step times in each block."""
        candidate, reference = (
            _logs(launch.series()) for launch in (self.candidate, self.reference)
        )
        return [a - b for a, b in zip(candidate, reference, strict=False)]


def interleaved(metric: Metric, pairs: Sequence[Pair]) -> Interval | None:
    """Estimate the log change in cost over the runs. Memory and set-up prefer fresh processes."""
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
    # Every run draws the same batches, so their bias towards one side does not average out.
    is_shared = metric.timed and pairs[0].candidate.other_batches
    shared = shared_variance([pair.log_ratios() for pair in pairs]) if is_shared else 0.0
    return across_runs(ratios, metric.spread, shared)


def _figure(metric: Metric, launch: LaunchData) -> float | None:
    if readings := combining.by_launch([launch]).get(metric.name):
        return readings[0].value
    return launch.figures().get(metric.name) or (0.0 if metric.least_change else None)


def _log_ratio(metric: Metric, new: float, old: float) -> float:
    """Return the log change in cost. A value of zero counts as the metric's `least_change`."""
    if abs(new - old) <= metric.least_change:
        return 0.0
    new, old = (value if value > 0 else metric.least_change or 1e-12 for value in (new, old))
    return metric.sign * math.log(new / old)


def stored_interval(metric: Metric, current: Entry, stored: Entry) -> Interval:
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
        return Interval.around(center, min(_WIDEST_MARGIN, 2 * metric.spread + noise))
    # The speed of the cores matters only for the share of the step that keeps them busy. That share
    # reads too low while other processes take the cores, so the larger of the two counts.
    busy = max(map(_busy_share, (current, stored)))
    noisier = max(map(_sample_scatter, steps))
    noise = _SCATTERS * noisier + (
        busy * _SHARED_CORES_MARGIN if noisier > _DEDICATED_SCATTER else 0.0
    )
    interval = Interval.around(center, min(_WIDEST_MARGIN, 2 * metric.spread + noise))
    return replace(interval, low=interval.low - busy * _machine_slowdown(*steps))


def _busy_share(entry: Entry) -> float:
    cpu_time, step_time = entry.metrics.get("cpu_time"), entry.metrics.get("step_time")
    return min(1.0, cpu_time.value / step_time.value) if cpu_time and step_time else 1.0


def _sample_scatter(step_time: Reading | None) -> float:
    return scatter(_logs(step_time.sample)) if step_time and step_time.sample[1:] else math.inf


def _machine_slowdown(new: Reading | None, old: Reading | None) -> float:
    """Return by how much the fixed workload has slowed between two samples."""
    if not (new and old and new.calibration and old.calibration):
        return 0.0
    return max(0.0, math.log(new.calibration / old.calibration))


def memory_left_out(current: Reading, baseline: Reading) -> float:
    """Return the growth in a CPU rank's memory that is due to libraries and other tests' files."""
    if current.shared is None or baseline.shared is None:
        return 0.0
    return current.shared - baseline.shared


def _logs(values: Sequence[float], floor: float = 0.0) -> list[float]:
    return [math.log(max(value, floor)) for value in values]


@dataclass(frozen=True)
class Timing:
    """The interleaved runs of a benchmark, and the facts that decide when stored times apply."""

    sample: Entry | None = None
    """The readings of the launches that ran alone, if others were interleaved."""
    reference: Baseline | None = None
    """The reference's readings in the interleaved runs."""
    pairs: Sequence[Pair] = ()
    final: bool = False
    """Whether no more runs will be taken, although a verdict is not clear."""
    has_commit: bool = False
    """Whether the baseline's commit is available to run."""
    same_code: bool = False
    """Whether nothing that the benchmark reads differs from the reference."""
    upgrades: Sequence[str] = ()
    """The libraries that differ from the baseline's."""
    not_timed: str | None = None
    """Why the reference did not need to be timed."""
    obstacle: str | None = None
    """Why the reference could not be run."""

    def judge(self, metric: Metric, tolerance: float, stored: Finding, size: float) -> Finding:
        """Return the finding of the interleaved runs, or `stored`, that of the stored figures."""
        paired = self._interleaved(metric, tolerance, size)
        if paired and paired.verdict == "regressed":
            return paired
        if not (self.has_commit or paired):
            lacking = self.obstacle and stored.interval is None
            return Finding("incomparable", [self.obstacle or ""]) if lacking else stored
        # A set-up that is slow on both sides is most often a cold disk cache.
        if stored.verdict == "regressed" and metric.name != "setup_time":
            if paired and paired.verdict in _CLEARED:
                why = f"the baseline's own code is as bad today, so {_OUTSIDE}"
            elif self.same_code:
                why = f"no file that it was seen to read has changed, so most likely {_OUTSIDE}"
            else:
                return stored
            return replace(stored, detail=[why])
        if self.upgrades and stored.verdict not in _CLEARED:
            why = (
                f"{', '.join(self.upgrades)}: both sides would run the new version. To compare "
                "with the old one, add --recbench-against-python and an environment that has it"
            )
            return Finding("incomparable", [why])
        return paired or (stored if stored.verdict in _CLEARED else NOTHING)

    def _interleaved(self, metric: Metric, tolerance: float, size: float) -> Finding | None:
        old = self.reference and self.reference.entry.metrics.get(metric.name)
        if not (old and (interval := interleaved(metric, self.pairs))):
            return None
        found = _finding(metric, interval, old.value, tolerance, size, final=self.final)
        if (
            found.verdict == "regressed"
            and found.interval
            and min(map(metric.worsening, found.interval)) <= tolerance
        ):
            why = "when the runs ended, it was surely worse, and estimated beyond the tolerance"
            found = replace(found, detail=[*found.detail, why])
        return replace(found, interleaved=True)


def against_stored(metric: Metric, current: Entry, stored: Entry, tolerance: float) -> Finding:
    """Judge a measured metric against its stored figure."""
    new, old = current.metrics[metric.name], stored.metrics[metric.name]
    interval = stored_interval(metric, current, stored)
    found = _finding(metric, interval, old.value, tolerance, size_ratio(stored, current))
    shift = memory_left_out(new, old)
    if found.verdict == "regressed" and old.reused and not new.reused:
        why = "other tests ran before the baseline's set-up, and their caches may have shortened it"
        return replace(found, verdict="inconclusive", detail=[why])
    if new.stalls and new.stalls.seconds and not old.stalls and found.verdict != "regressed":
        why = "it has stalls, and the update did not look for any"
        return replace(found, verdict="inconclusive", detail=[why])
    if abs(shift) > 0.01 * old.value:
        size = f"{quantity(abs(shift), 'B')} {'more' if shift > 0 else 'less'}"
        why = f"not part of this change: libraries and other tests take {size} than in the baseline"
        return replace(found, detail=[why])
    return found


def _finding(
    metric: Metric,
    interval: Interval,
    baseline: float,
    tolerance: float,
    size: float,
    *,
    final: bool = False,
) -> Finding:
    """Judge an interval of log ratios, after removing what a change of batch size explains."""
    scale = explained_by_size(metric, math.exp(interval.center), size)
    interval = interval.shifted(-math.log(scale))
    center, low, high = interval.center, interval.low, interval.high
    least, most = sorted(math.expm1(metric.sign * bound) for bound in (low, high))
    return Finding(
        verdict(math.expm1(center), math.expm1(low), math.expm1(high), tolerance, final=final),
        baseline=baseline,
        change=math.expm1(metric.sign * center),
        interval=(least, most),
        judged=None if scale == 1 else (scale * baseline, scale * baseline * math.exp(center)),
    )
