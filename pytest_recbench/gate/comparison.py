"""One benchmark's readings against its baselines, metric by metric."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from pytest_recbench.gate import differences, excuses
from pytest_recbench.gate.counted import judge_count
from pytest_recbench.gate.identity import Identity
from pytest_recbench.gate.policy import Rules
from pytest_recbench.gate.timing import NOTHING, Finding, Timing, against_stored
from pytest_recbench.records.baselines import Baseline, Entry, Reading, metric_of, metrics_of
from pytest_recbench.records.metrics import METRICS, PHASE, Kind, Metric
from pytest_recbench.records.platform import Platform
from pytest_recbench.records.results import MetricResult
from pytest_recbench.stack import LIBRARIES
from pytest_recbench.units import percent, quantity

_UNSTABLE_MARGIN = 2.0
"""A counter that varies by chance may exceed the most that its baseline saw, but not this far."""
_OUTDATED = "an earlier release measured it in another way; --recbench-update replaces it"


@dataclass(frozen=True)
class Comparison:
    """All that bears on the verdicts of a benchmark's metrics, and the one place that gives them.

    A trial makes one after every run. The last one goes into the result.
    """

    current: Entry
    platform: Platform
    baselines: Mapping[Kind, Baseline | None]
    rules: Rules
    timing: Timing = field(default_factory=Timing)
    unstable_minima: Mapping[str, Reading] = field(default_factory=dict)
    """The least that each unstable counter came to."""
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
        for baseline in filter(None, [*self.baselines.values(), self.timing.reference]):
            known |= metrics_of(baseline.entry.metrics)
        return known | metrics_of(self._readings)

    def excuse(self, name: str) -> str | None:
        metric = self.known[name]
        if self.timing.not_timed and not metric.exact:
            is_worse = self._findings.get(name, NOTHING).verdict == "regressed"
            return None if is_worse else self.timing.not_timed
        baseline = self._comparable(metric.kind)
        if baseline is None or self.obstacle:
            return None
        if name in baseline.entry.unstable:
            far_above = self._findings.get(name, NOTHING).verdict == "regressed"
            return None if far_above else "it did not repeat when the baseline was recorded"
        if name not in baseline.entry.metrics:
            return None
        if (
            metric.work
            and self._faster
            and self._findings.get(name, NOTHING).verdict == "regressed"
        ):
            return "there is more of it, but the step is faster"
        return excuses.other_environment(metric, baseline, self.current, self.platform)

    @cached_property
    def _findings(self) -> dict[str, Finding]:
        return {name: self._compare(self.known[name], one) for name, one in self._readings.items()}

    @cached_property
    def _faster(self) -> bool:
        """Whether measured times, typical and mean alike, are surely below the baseline's."""
        found = [self._findings.get(name, NOTHING) for name in ("step_time", "mean_step_time")]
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
                if new and new.gated and old.first and not self.is_interleaved(name):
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
        """Return what the run is held to, if there is anything comparable."""
        if kind == "timings" and self.timing.reference:
            return self.timing.reference.entry
        baseline = None if self.obstacle else self._comparable(kind)
        return baseline.entry if baseline else None

    def is_interleaved(self, name: str) -> bool:
        """Tell whether the metric's verdict rests on interleaved runs."""
        return self._findings[name].interleaved

    def _comparable(self, kind: Kind) -> Baseline | None:
        return None if self._differences.get(kind) else self.baselines.get(kind)

    def _compare(self, metric: Metric, new: Reading) -> Finding:
        if self.obstacle:
            return Finding("incomparable", [self.obstacle])
        stored = self._against_baseline(metric, new)
        if self.platform.repeats(metric):
            return stored
        if stored.verdict == "incomparable" and self._differences.get("counters"):
            return stored
        return self.timing.judge(metric, self.rules.tolerance_of(metric.name, new), stored)

    def _against_baseline(self, metric: Metric, new: Reading) -> Finding:
        if different := self._differences.get(metric.kind):
            return Finding("incomparable", different)
        baseline = self.baselines.get(metric.kind)
        if baseline and metric.name in baseline.entry.unstable:
            return _against_unstable(metric, new, baseline.entry)
        if baseline is None or metric.name not in baseline.entry.metrics:
            return Finding("new")
        old = baseline.entry.metrics[metric.name]
        if old.outdated != new.outdated:
            return Finding("incomparable", [_OUTDATED], old.value)
        if new.recorded and old.unit != new.unit:
            return Finding("incomparable", [f"unit of {metric.name} {old.unit!r} → {new.unit!r}"])
        if self.platform.repeats(metric):
            return self._compare_exact(metric, new, baseline.entry)
        sample = self.timing.sample or self.current
        if metric.name not in sample.metrics:
            return NOTHING
        tolerance = self.rules.tolerance_of(metric.name, new)
        return against_stored(metric, sample, baseline.entry, tolerance)

    def _compare_exact(self, metric: Metric, new: Reading, baseline: Entry) -> Finding:
        old = baseline.metrics[metric.name]
        if new.shardings:
            # Neither better nor worse, but a different plan is for someone to accept.
            moved = differences.plan_differences(old, new)
            return Finding("regressed" if moved else "unchanged", moved, old.value)
        detail = differences.part_differences(metric.name, baseline.metrics, self._readings)
        counted = judge_count(metric, old, new, self.rules)
        detail = [*counted.remarks, *detail]
        if new.value and not old.value:
            return Finding(counted.verdict, detail, 0.0)
        change = new.value / old.value - 1 if old.value else 0.0
        return Finding(
            counted.verdict, detail, old.value, change, (change, change), judged=counted.judged
        )


def _against_unstable(metric: Metric, new: Reading, baseline: Entry) -> Finding:
    most = baseline.unstable_most.get(metric.name)
    if not most or metric.higher_is_better:
        return NOTHING
    if new.value <= _UNSTABLE_MARGIN * most + metric.least_change:
        return NOTHING
    detail = [f"the baseline did not repeat, but stayed within {baseline.unstable[metric.name]}"]
    change = new.value / most - 1
    return Finding("regressed", detail, most, change, (change, change))
