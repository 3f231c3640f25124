"""The rules for which metrics are gated, with what tolerance, and what fails a test."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from pytest_recbench.gate.allowances import Allows
from pytest_recbench.records.baselines import Criteria, Reading, metric_of
from pytest_recbench.records.metrics import PHASE, Metric
from pytest_recbench.records.platform import Platform
from pytest_recbench.records.results import (
    ComparedWith,
    Gap,
    MetricResult,
    Verdict,
    Waiver,
)

GateMode = Literal["all", "counters", "none"]


@dataclass(frozen=True)
class Policy:
    """The gate's options for a whole run."""

    mode: GateMode = "all"
    strict: bool = False
    fail_inconclusive: bool = False
    updating: bool = False

    @property
    def enforces(self) -> bool:
        return self.mode != "none" and not self.updating

    def fails_verdict(self, verdict: Verdict) -> bool:
        """Whether a gated metric with this verdict fails its test."""
        if verdict == "inconclusive":
            return self.enforces and self.fail_inconclusive
        return self.enforces and verdict == "regressed"

    def fails_limit(self) -> bool:
        """Tell whether a broken limit fails its test, as it does even in an update."""
        return self.mode != "none"

    def fails_gap(self, gap: Gap, compared_with: ComparedWith) -> bool:
        """Tell whether a gated metric that went unchecked for this reason fails its test."""
        if gap == "new":
            # A paired revision cannot be expected to have what was added after it.
            return self.enforces and self.strict and not compared_with.paired
        return self.enforces and gap == "missing"


@dataclass(frozen=True)
class Rules:
    """The gate, tolerances, limits and allowances of one test, with the run's policy."""

    tolerance: Mapping[str, float] = field(default_factory=dict)
    gate: tuple[str, ...] | None = None
    policy: Policy = Policy()
    trusts_predicted_time: bool = False
    """Whether a simulation's hardware has been calibrated."""
    allowances: Sequence[Allows] = ()
    """The allowances that apply to this test."""
    limits: Mapping[str, float] = field(default_factory=dict)
    changed_devices: bool = False
    """Whether the test asks for other devices than its baseline's, though the run has those."""
    earlier: "Rules | None" = None
    """The reference's rules, if they gate metrics that these do not."""

    def held_to(
        self, old: Criteria, new: Criteria, known: Mapping[str, Metric], platform: Platform
    ) -> tuple["Rules", list[str]]:
        """Revert whatever `new` has loosened since `old`. Return the rules and those edits."""
        was, now = (Rules(one.tolerance, one.gate, self.policy) for one in (old, new))
        tolerance, limits, earlier, edits = dict(self.tolerance), dict(self.limits), None, []
        for name, metric in known.items():
            before, after = was.tolerance_for(metric), now.tolerance_for(metric)
            if was.gates(metric, platform) and not now.gates(metric, platform):
                earlier = was
            if after > before and name in {*old.tolerance, *new.tolerance}:
                tolerance.pop(name, None)
                tolerance |= {name: before} if name in old.tolerance else {}
                if was.gates(metric, platform) and not metric.tolerance_from:
                    edits.append(f"tolerance of {name} {before * 100:g}% → {after * 100:g}%")
            if name in old.limits:
                limit = new.limits.get(name)
                if limit is None or metric.sign * (limit - old.limits[name]) > 0:
                    limits[name] = old.limits[name]
                    edits.append(f"limit of {name} {'removed' if limit is None else 'eased'}")
        if earlier:
            gates = ("the default" if one.gate is None else list(one.gate) for one in (was, now))
            edits.append("gate {} → {}".format(*gates))
        return replace(self, tolerance=tolerance, limits=limits, earlier=earlier), edits

    @property
    def named(self) -> list[str]:
        """The metrics that the test's settings mention."""
        earlier = self.earlier.named if self.earlier else ()
        return list(dict.fromkeys([*(self.gate or ()), *self.tolerance, *self.limits, *earlier]))

    def allowing_change(self, name: str, metric: MetricResult) -> Waiver | None:
        """Return the waiver that covers this change of a metric, if any."""
        return next((a.waiver for a in self.allowances if a.covers_change(name, metric)), None)

    def allowing_gap(self, name: str, gap: Gap, *, taken: bool) -> Waiver | None:
        """Return the waiver for an unchecked metric, if any. `taken` says that it was measured."""
        covering = (one for one in self.allowances if one.covers_gap(name, gap, taken=taken))
        return next((one.waiver for one in covering), None)

    def allowing_limit(self, name: str) -> Waiver | None:
        """Return the waiver for a broken limit, if any. Bounded allowances cover only changes."""
        return self.allowing_gap(name, "excused", taken=True)

    def tolerance_of(self, name: str, reading: Reading | None = None) -> float:
        return self.tolerance_for(metric_of(name, reading))

    def tolerance_for(self, metric: Metric) -> float:
        leader = "step_time" if metric.name.startswith(PHASE) else metric.tolerance_from
        if metric.name not in self.tolerance and leader:
            return self.tolerance_of(leader)
        return self.tolerance.get(metric.name, metric.default_tolerance)

    def gates(self, metric: Metric, platform: Platform) -> bool:
        """Tell whether the metric is gated. `Comparison.exemption` may still exempt it."""
        if self.policy.mode == "counters" and not metric.exact:
            return False
        if self.earlier and self.earlier.gates(metric, platform):
            return True
        if self.gate is not None:
            return metric.name in self.gate
        if not platform.simulated:
            return metric.gated or (metric.on_request and metric.name in self.named)
        return metric.gated_when_predicted or (
            self.trusts_predicted_time and metric.name == "step_time"
        )
