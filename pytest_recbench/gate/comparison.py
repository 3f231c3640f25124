"""The comparison of one benchmark's readings with its reference, metric by metric."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from pytest_recbench.gate import identity
from pytest_recbench.gate.identity import Identity
from pytest_recbench.gate.policy import Rules
from pytest_recbench.gate.timing import Timing, against_stored
from pytest_recbench.gate.verdicts import NOTHING, Finding, judge_count
from pytest_recbench.records.baselines import Baseline, Entry, Reading, metric_of, metrics_of
from pytest_recbench.records.metrics import METRICS, PHASE, Kind, Metric
from pytest_recbench.records.platform import Platform
from pytest_recbench.records.results import MetricResult
from pytest_recbench.stack import LIBRARIES
from pytest_recbench.units import percent, quantity

OUTDATED = "an earlier release measured it in another way; --recbench-update replaces it"


@dataclass(frozen=True)
class Comparison:
    """A benchmark's readings, baselines and rules, and the only source of its metrics' verdicts.

    A trial makes one after every run. The last one goes into the result.
    """

    current: Entry
    platform: Platform
    baselines: Mapping[Kind, Baseline | None]
    own_rules: Rules
    """The test's current rules. `rules` has the ones that are enforced."""
    timing: Timing = field(default_factory=Timing)
    obstacle: str | None = None
    """Why nothing at all can be compared, such as a revision whose test fails."""

    @cached_property
    def metrics(self) -> dict[str, MetricResult]:
        return {
            name: MetricResult(
                **dict(reading),
                **vars(self._findings[name]),
                gated=self.rules.gates(self.known[name], self.platform)
                and not self.exemption(name),
                tolerance=self.rules.tolerance_of(name, reading),
            )
            for name, reading in self.current.metrics.items()
        }

    @cached_property
    def known(self) -> dict[str, Metric]:
        """The built-in metrics, and this test's own: its phases and what it records."""
        known = METRICS | {n: metric_of(n) for n in self.own_rules.named if n.startswith(PHASE)}
        for baseline in filter(None, [*self.baselines.values(), self.timing.reference]):
            known |= metrics_of(baseline.entry.metrics)
        return known | metrics_of(self.current.metrics)

    @property
    def rules(self) -> Rules:
        """The rules in force, which are no looser than the reference's until an update."""
        return self._rules_and_edits[0]

    @cached_property
    def _rules_and_edits(self) -> tuple[Rules, list[str]]:
        rules, new = self.own_rules, self.current.criteria
        old = self._reference.criteria if self._reference else None
        is_accepted = rules.policy.updating or any(one.sets(new) for one in rules.allowances)
        if is_accepted or not (old and new) or old == new:
            return rules, []
        return rules.held_to(old, new, self.known, self.platform)

    def exemption(self, name: str) -> str | None:
        """Say why a gated metric cannot fail in this run, if so."""
        metric, found = self.known[name], self._findings.get(name, NOTHING)
        if self.timing.not_timed and not metric.exact:
            return None if found.verdict == "regressed" else self.timing.not_timed
        if (old := self.baseline_entry(metric.kind)) is None:
            return None
        if name in old.not_taken and name not in self.current.metrics:
            return "the latest update did not take it"
        if name in old.not_taken and (name not in old.metrics or old.metrics[name].outdated):
            return "the baseline has no figure to compare with; --recbench-update records one"
        is_in_doubt = name not in self._findings or found.verdict in ("regressed", "inconclusive")
        if is_in_doubt and self.defers_to_timing(name) and self._timing_is_decisive:
            return "the step was timed, so the clock decides"
        return self.other_environment(name) if name in old.metrics else None

    def defers_to_timing(self, name: str) -> bool:
        """Tell whether a counter is only a proxy for step time, so that timing can overrule it."""
        rules, step_time = self.rules, METRICS["step_time"]
        is_named = name in rules.tolerance or any(
            name in (one.gate or ()) for one in (rules, rules.earlier) if one
        )
        return self.known[name].work and not is_named and rules.gates(step_time, self.platform)

    @cached_property
    def _timing_is_decisive(self) -> bool:
        """Whether the step was timed, and is not both inconclusive and over its tolerance."""
        step = self._findings.get("step_time", NOTHING)
        if step.change is None or self.timing.not_timed:
            return False
        return step.verdict != "inconclusive" or step.change <= self.rules.tolerance_of("step_time")

    def other_environment(self, name: str) -> str | None:
        """Name the change of library, Python or GPU that could explain a counter's change."""
        metric, new = self.known[name], self.current
        if (baseline := self.baselines.get(metric.kind)) is None:
            return None
        old = baseline.entry
        if metric.follows_libraries and (changes := identity.library_changes(old, new)):
            return ", ".join(changes)
        pythons = [".".join(one.versions.get("python", "").split(".")[:2]) for one in (old, new)]
        if metric.follows_python and pythons[0] != pythons[1]:
            return f"python {pythons[0]} → {pythons[1]}"
        if metric.follows_gpu and baseline.platform.gpu != self.platform.gpu:
            return f"the baseline is of {baseline.platform.gpu}"
        return None

    @cached_property
    def workload_changes(self) -> list[str]:
        """The settings, sizes and threads in which the benchmark differs from its reference."""
        old, new = self._reference, self.current
        if old is None:
            return []
        was, now = (Identity.of(one, self.platform, "counters") for one in (old, new))
        changes = was.differences(now)
        if old.threads and new.threads and old.threads != new.threads:
            changes.append(f"threads {old.threads} → {new.threads}")
        if old.batches and new.batches and old.batches.count != new.batches.count:
            changes.append(f"batches in a step {old.batches.count} → {new.batches.count}")
        return changes

    def differences(self) -> list[str]:
        """Say how the benchmark itself differs from its reference."""
        found, edits = [], self._rules_and_edits[1]
        if changes := self.workload_changes:
            found.append(f"compared across {'; '.join(changes)}")
        if self._size != 1:
            found.append(f"judged per sample, as a step has {self._size:.3g} times as many")
        if edits:
            found.append(f"{'; '.join(edits)}: the reference's holds until an update")
        return found

    def notes(self) -> list[str]:
        """Return remarks on other versions or GPUs, and on drift since the first baseline."""
        notes = []
        for kind in self.baselines:
            if (baseline := self._comparable(kind)) is None:
                continue
            names = (*LIBRARIES, "python")
            if changes := identity.version_changes(baseline.entry, self.current, names):
                notes.append(f"versions differ: {', '.join(changes)}")
            if baseline.platform.gpu != self.platform.gpu:
                notes.append(f"counters were compared with those of {baseline.platform}")
            for name, old in baseline.entry.metrics.items():
                new = self.metrics.get(name)
                if new and new.gated and old.first and not (new.interleaved or new.judged):
                    change = new.value / old.first - 1
                    if change * self.known[name].sign > new.tolerance:
                        first = quantity(old.first, old.unit)
                        notes.append(f"{name} is {percent(change)} on its first baseline, {first}")
        return list(dict.fromkeys(notes))

    def baseline_entry(self, kind: Kind) -> Entry | None:
        """Return the entry that metrics of this kind are compared with, if one is comparable."""
        if kind == "timings" and self.timing.reference:
            return self.timing.reference.entry
        baseline = None if self.obstacle else self._comparable(kind)
        return baseline.entry if baseline else None

    @property
    def _reference(self) -> Entry | None:
        return self.baseline_entry("counters") or self.baseline_entry("timings")

    @cached_property
    def _size(self) -> float:
        return identity.size_ratio(self._reference or self.current, self.current)

    def _mismatch(self, kind: Kind) -> list[str]:
        """Say why a baseline cannot be compared with: its devices, machine or method differ."""
        if (baseline := self.baselines.get(kind)) is None:
            return []
        if baseline.entry.method != self.current.method:
            return [OUTDATED]
        hardware = baseline.entry.settings.get("hardware")
        if hardware and hardware != self.current.settings.get("hardware"):
            return ["the hardware file, or the way of simulating it, has changed"]
        baseline_platform, current_platform = (
            Identity.of(self.current, one.model_copy(update={"threads": None}), kind).platform
            for one in (baseline.platform, self.platform)
        )
        return baseline_platform.differences(current_platform)

    def _comparable(self, kind: Kind) -> Baseline | None:
        return None if self._mismatches.get(kind) else self.baselines.get(kind)

    @cached_property
    def _mismatches(self) -> dict[Kind, list[str]]:
        return {kind: self._mismatch(kind) for kind in self.baselines}

    @cached_property
    def _findings(self) -> dict[str, Finding]:
        readings = self.current.metrics
        return {name: self._compare(self.known[name], one) for name, one in readings.items()}

    def _compare(self, metric: Metric, new: Reading) -> Finding:
        if self.obstacle:
            return Finding("incomparable", [self.obstacle])
        stored = self._against_baseline(metric, new)
        if self.platform.repeats(metric):
            return stored
        if stored.verdict == "incomparable" and self._mismatches.get("counters"):
            return stored
        return self.timing.judge(metric, self.rules.tolerance_for(metric), stored, self._size)

    def _against_baseline(self, metric: Metric, new: Reading) -> Finding:
        if mismatch := self._mismatches.get(metric.kind):
            return Finding("incomparable", mismatch)
        baseline = self.baselines.get(metric.kind)
        if baseline is None or metric.name not in baseline.entry.metrics:
            return NOTHING
        entry = baseline.entry
        old = entry.metrics[metric.name]
        if old.outdated != new.outdated:
            return Finding("incomparable", [OUTDATED], old.value)
        if new.recorded and old.unit != new.unit:
            return Finding("incomparable", [f"unit of {metric.name} {old.unit!r} → {new.unit!r}"])
        if new.shardings:
            # A changed plan is neither better nor worse, but someone has to accept it.
            moved = identity.plan_differences(old, new)
            return Finding("regressed" if moved else "unchanged", moved, old.value)
        if self.platform.repeats(metric):
            found = judge_count(metric, old, new, self.rules, self._size)
            parts = identity.part_differences(metric.name, entry.metrics, self.current.metrics)
            return replace(found, detail=[*found.detail, *parts])
        sample = self.timing.sample or self.current
        if metric.name not in sample.metrics:
            return NOTHING
        return against_stored(metric, sample, entry, self.rules.tolerance_for(metric))
