"""One benchmark's readings against its baselines, metric by metric."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from pytest_recbench.gate import differences, excuses, leftovers
from pytest_recbench.gate.counted import judge_count
from pytest_recbench.gate.doubts import doubt_about_correction, doubt_about_stalls
from pytest_recbench.gate.estimates import (
    STEP_TIME_AND_RATES,
    child_load_differs,
    from_launches,
    from_stored_segments,
    memory_left_out,
)
from pytest_recbench.gate.identity import Identity
from pytest_recbench.gate.kernels import from_kernels
from pytest_recbench.gate.policy import Rules
from pytest_recbench.gate.sharpening import by_kernels, by_levelling
from pytest_recbench.gate.stats.intervals import ALPHA, Estimate
from pytest_recbench.gate.verdicts import verdict
from pytest_recbench.records.baselines import Baseline, Entry, Reading, metric_of, metrics_of
from pytest_recbench.records.metrics import METRICS, PHASE, Kind, Metric
from pytest_recbench.records.platform import Platform
from pytest_recbench.records.results import MetricResult, Verdict
from pytest_recbench.stack import LIBRARIES
from pytest_recbench.units import percent, quantity

_LARGEST_LOG_RATIO = 20.0
"""Bounds are cut off here, since an interval from very few launches can overflow a float."""
_UNSTABLE_MARGIN = 2.0
"""A counter that varies by chance may exceed the most that its baseline saw, but not this far."""


@dataclass(frozen=True)
class _Finding:
    """The part of a `MetricResult` that comes from comparing."""

    verdict: Verdict
    detail: list[str] = field(default_factory=list)
    baseline: float | None = None
    change: float | None = None
    interval: tuple[float, float] | None = None
    raw_change: float | None = None
    judged: tuple[float, float] | None = None


_NOTHING = _Finding("new")
_OUTDATED = "an earlier release measured it in another way; --recbench-update replaces it"


@dataclass(frozen=True)
class Comparison:
    """All that bears on the verdicts of a benchmark's metrics, and the one place that gives them.

    A trial makes one for every look at its data. The last one goes into the result.
    """

    current: Entry
    platform: Platform
    baselines: Mapping[Kind, Baseline | None]
    rules: Rules
    alpha: float = ALPHA
    paired: Mapping[str, Estimate] = field(default_factory=dict)
    """Sharper estimates than the launches' figures alone can give."""
    unstable_minima: Mapping[str, Reading] = field(default_factory=dict)
    """The least that each unstable counter came to."""
    unconfirmed: Collection[str] = ()
    """Metrics whose regression did not show again in fresh processes."""
    confirming: bool = False
    """Whether it holds only the launches that are to confirm a suspicion."""
    same_run: bool = False
    """Whether the baseline was measured in this run, and so on the machine as it is now."""
    one_pair: bool = False
    """Whether a paired run has launched each side only once."""
    obstacle: str | None = None
    """Why nothing at all can be compared, such as a revision whose test fails."""

    @cached_property
    def metrics(self) -> dict[str, MetricResult]:
        """An unstable counter is left out, unless even its least is a regression."""
        metrics = {}
        for name, finding in self._findings.items():
            reading = self._readings[name]
            if name in self.unstable_minima and finding.verdict != "regressed":
                continue
            gated = self.rules.gates(self.known[name], self.platform) and not self.excuse(name)
            tolerance = self.rules.tolerance_of(name, reading)
            metrics[name] = MetricResult(
                **dict(reading), **vars(finding), gated=gated, tolerance=tolerance
            )
        return metrics

    @cached_property
    def known(self) -> dict[str, Metric]:
        """The built-in metrics, and this test's own: its phases and what it records."""
        known = METRICS | {n: metric_of(n) for n in self.rules.named if n.startswith(PHASE)}
        for baseline in filter(None, self.baselines.values()):
            known |= metrics_of(baseline.entry.metrics)
        return known | metrics_of(self._readings)

    def excuse(self, name: str) -> str | None:
        metric = self.known[name]
        baseline = self._comparable(metric.kind)
        if baseline is None or self.obstacle:
            return None
        if name in baseline.entry.unstable:
            far_above = self._findings.get(name, _NOTHING).verdict == "regressed"
            return None if far_above else "it did not repeat when the baseline was recorded"
        if name not in baseline.entry.metrics:
            return None
        if (
            metric.work
            and self._faster
            and self._findings.get(name, _NOTHING).verdict == "regressed"
        ):
            return "there is more of it, but the step is faster"
        return excuses.other_environment(metric, baseline, self.current, self.platform)

    @cached_property
    def _findings(self) -> dict[str, _Finding]:
        return {name: self._compare(self.known[name], one) for name, one in self._readings.items()}

    @cached_property
    def _faster(self) -> bool:
        """Whether measured times, typical and mean alike, are surely below the baseline's."""
        found = [self._findings.get(name, _NOTHING) for name in ("step_time", "mean_step_time")]
        highs = [finding.interval[1] for finding in found if finding.interval]
        return bool(highs) and max(highs) < 0 and not self.platform.simulated

    def notes(self) -> list[str]:
        notes = []
        for kind in self.baselines:
            if (baseline := self._comparable(kind)) is None:
                continue
            names = (*LIBRARIES, "python")
            if changes := differences.version_changes(baseline.entry, self.current, names):
                notes.append(f"versions differ: {', '.join(changes)}")
            if baseline.platform.gpu != self.platform.gpu:
                notes.append(f"counters were compared with those of {baseline.platform}")
            for name, old in baseline.entry.metrics.items():
                new = self.metrics.get(name)
                if new and new.gated and old.first:
                    change = new.value / old.first - 1
                    if change * self.known[name].sign > new.tolerance:
                        first = quantity(old.first, old.unit)
                        notes.append(f"{name} is {percent(change)} on its first baseline, {first}")
        return list(dict.fromkeys(notes))

    @cached_property
    def _readings(self) -> dict[str, Reading]:
        return {**self.current.metrics, **self.unstable_minima}

    @cached_property
    def _differences(self) -> dict[Kind, list[str]]:
        found = {}
        for kind, baseline in self.baselines.items():
            if baseline is None:
                continue
            theirs = Identity.of(baseline.entry, baseline.platform, kind)
            found[kind] = theirs.differences(Identity.of(self.current, self.platform, kind))
        return found

    def baseline_entry(self, kind: Kind) -> Entry | None:
        """What the run is held to, if there is anything comparable."""
        baseline = None if self.obstacle else self._comparable(kind)
        return baseline.entry if baseline else None

    def _comparable(self, kind: Kind) -> Baseline | None:
        return None if self._differences.get(kind) else self.baselines.get(kind)

    def _compare(self, metric: Metric, new: Reading) -> _Finding:
        if self.obstacle:
            return _Finding("incomparable", [self.obstacle])
        if different := self._differences.get(metric.kind):
            return _Finding("incomparable", different)
        baseline = self.baselines.get(metric.kind)
        if baseline and metric.name in baseline.entry.unstable:
            return _against_unstable(metric, new, baseline.entry)
        if baseline is None or metric.name not in baseline.entry.metrics:
            return _Finding("new")
        old = baseline.entry.metrics[metric.name]
        if old.outdated != new.outdated:
            return _Finding("incomparable", [_OUTDATED], old.value)
        if new.recorded and old.unit != new.unit:
            return _Finding("incomparable", [f"unit of {metric.name} {old.unit!r} → {new.unit!r}"])
        if self.platform.repeats(metric):
            return self._compare_exact(metric, new, baseline.entry)
        return self._compare_measured(metric, new, baseline.entry)

    def _compare_exact(self, metric: Metric, new: Reading, baseline: Entry) -> _Finding:
        old = baseline.metrics[metric.name]
        if new.shardings:
            # Neither better nor worse, but a different plan is for someone to accept.
            moved = differences.plan_differences(old, new)
            return _Finding("regressed" if moved else "unchanged", moved, old.value)
        detail = differences.part_differences(metric.name, baseline.metrics, self._readings)
        counted = judge_count(metric, old, new, self.rules)
        detail = [*counted.remarks, *detail]
        if new.value and not old.value:
            return _Finding(counted.verdict, detail, 0.0)
        change = new.value / old.value - 1 if old.value else 0.0
        return _Finding(
            counted.verdict, detail, old.value, change, (change, change), judged=counted.judged
        )

    def estimate(self, name: str) -> Estimate:
        """The change in a measured metric, which must have been compared with a baseline."""
        metric, new = self.known[name], self._readings[name]
        baseline = self.baseline_entry(metric.kind)
        assert baseline is not None
        estimate = self._from_timings(metric, new, baseline)
        on_gpu = self.platform.device_type.accelerator
        # Added work may be only part of a slowdown, so it cannot be held to an allowance's bound.
        if not on_gpu or name not in STEP_TIME_AND_RATES or self.rules.allowances:
            return estimate
        added, tolerance = from_kernels(self.current, baseline), self.rules.tolerance_of(name, new)
        return by_kernels(estimate, added, tolerance, self.alpha) if added else estimate

    def _from_timings(self, metric: Metric, new: Reading, baseline: Entry) -> Estimate:
        name = metric.name
        if child_load_differs(self.current, baseline):
            new = new.model_copy(update={"drift": None})
        if name in self.paired:
            return self.paired[name]
        new, old = leftovers.like_for_like(
            name, new, baseline.metrics[name], confirming=self.confirming
        )
        whole = from_launches(metric, new, old, self.platform.device_type)
        # What keeps the reference from measuring the machine keeps the segments from it too.
        if whole.raw and (segments := from_stored_segments(name, self.current, baseline)):
            if self.same_run:
                segments = replace(segments, acquits_below=1)
            if self.rules.allowances:
                segments = replace(segments, local=None)  # It may be only part of a slowdown.
            return by_levelling(whole, segments, self.rules.tolerance_of(name, new), self.alpha)
        return whole

    def _compare_measured(self, metric: Metric, new: Reading, baseline: Entry) -> _Finding:
        old, estimate = baseline.metrics[metric.name], self.estimate(metric.name)
        bounds = [
            max(-_LARGEST_LOG_RATIO, min(_LARGEST_LOG_RATIO, bound))
            for bound in estimate.bounds(self.alpha)
        ]
        low, high = map(math.expm1, bounds)
        tolerance = self.rules.tolerance_of(metric.name, new)
        found = verdict(math.expm1(estimate.center), low, high, tolerance)
        doubt = doubt_about_correction(estimate, self.alpha, found, high, tolerance)
        if found == "unchanged" and self.one_pair and metric.timed:
            doubt = "one pair of launches cannot show how much launches differ"
        if new.stalls and old.stalls:
            doubt = doubt_about_stalls(new.stalls, old.stalls, found) or doubt
        if metric.name in self.unconfirmed:
            doubt = "not confirmed in fresh processes"
        least, most = sorted(math.expm1(metric.sign * bound) for bound in bounds)
        return _Finding(
            verdict="inconclusive" if doubt else found,
            detail=[doubt] if doubt else self._caveats(metric, new, baseline, estimate),
            baseline=old.value,
            change=math.expm1(metric.sign * estimate.center),
            interval=(least, most),
            raw_change=math.expm1(metric.sign * estimate.raw.center) if estimate.raw else None,
        )

    def _caveats(
        self, metric: Metric, new: Reading, baseline: Entry, estimate: Estimate
    ) -> list[str]:
        old = baseline.metrics[metric.name]
        if estimate.whole_steps is not None:
            whole = percent(math.expm1(metric.sign * estimate.whole_steps))
            return [f"measured on {estimate.part}; whole steps read {whole}"]
        hidden = leftovers.unseen(metric.name, new, old)
        if hidden > self.rules.tolerance_of(metric.name, new) * max(old.value, metric.floor):
            size = quantity(hidden, metric.unit)
            return [f"other tests ran before it than for the baseline, which can hide up to {size}"]
        if old.value < metric.floor < new.value and not metric.timed:
            return [f"the change is counted from {quantity(metric.floor, metric.unit)}, its floor"]
        shift = memory_left_out(new, old)
        if abs(shift) > 0.01 * old.value:
            size = f"{quantity(abs(shift), 'B')} {'more' if shift > 0 else 'less'}"
            return [f"leaving out that libraries and other tests' files take {size}"]
        if estimate.raw is not None or self.paired or not old.drift:
            return []
        if child_load_differs(self.current, baseline):
            return ["not corrected for drift: the load of child processes has changed"]
        if new.drift:
            return ["not corrected for drift: Python or NumPy differs from the baseline's"]
        return ["not corrected for drift: other threads were busy between steps"]


def _against_unstable(metric: Metric, new: Reading, baseline: Entry) -> _Finding:
    most = baseline.unstable_most.get(metric.name)
    if not most or metric.higher_is_better:
        return _NOTHING
    if new.value <= _UNSTABLE_MARGIN * most + metric.least_change:
        return _NOTHING
    detail = [f"the baseline did not repeat, but stayed within {baseline.unstable[metric.name]}"]
    change = new.value / most - 1
    return _Finding("regressed", detail, most, change, (change, change))


def exceeds_tolerance(name: str, metric: MetricResult) -> bool:
    """Whether the best estimate, however unsure, is worse than the tolerance."""
    if metric.change is None or metric.judged:
        return metric.verdict == "regressed"
    return metric_of(name, metric).worsening(metric.change) > metric.tolerance + 1e-9
