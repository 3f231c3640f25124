"""Finding the gated metrics that went unchecked, and checking absolute limits."""

from pytest_recbench.gate.comparison import OUTDATED, Comparison
from pytest_recbench.gate.stats.intervals import ROUNDING
from pytest_recbench.records.baselines import Entry
from pytest_recbench.records.metrics import PHASE
from pytest_recbench.records.results import Limit, Observations, Unchecked


def find_gaps(comparison: Comparison, seen: Observations) -> dict[str, Unchecked]:
    """Return the gated metrics that were not checked, with the reasons.

    This goes by what the gate and the reference expect, so a metric that the run lacks is found.
    """
    counted = comparison.baseline_entry("counters")
    vanished = counted and vanished_work(counted, comparison.current)
    gaps = {}
    for name, definition in comparison.known.items():
        if comparison.rules.gates(definition, comparison.platform):
            metric = comparison.metrics.get(name)
            if vanished and metric and metric.verdict == "improved":
                gaps[name] = Unchecked(gap="missing", reason=vanished)
            elif gap := (
                _when_taken(name, comparison) if metric else _when_absent(name, comparison, seen)
            ):
                gaps[name] = gap
    return gaps


def _when_taken(name: str, comparison: Comparison) -> Unchecked | None:
    metric = comparison.metrics[name]
    if exemption := comparison.exemption(name):
        return Unchecked(gap="excused", reason=exemption)
    if metric.verdict == "new" and name not in comparison.rules.limits:
        return Unchecked(gap="new", reason="there is nothing to compare it with")
    if metric.verdict != "incomparable":
        return None
    # A baseline of another method is no reference. Nor is one of other devices, unless the test
    # itself has moved off them.
    old_entry = comparison.baseline_entry("counters") or comparison.baseline_entry("timings")
    should_compare = comparison.obstacle or comparison.rules.changed_devices
    has_reference = (old_entry or should_compare) and metric.detail != [OUTDATED]
    return Unchecked(gap="missing" if has_reference else "new", reason="; ".join(metric.detail))


def _when_absent(name: str, comparison: Comparison, seen: Observations) -> Unchecked | None:
    metric, counted = comparison.known[name], comparison.baseline_entry("counters")
    old = comparison.baseline_entry(metric.kind)
    # Wherever counters are stored, time has a reference too: the commit that gave them.
    has_reference = (old and name in old.metrics) or (
        counted and name in seen.unavailable and not metric.exact
    )
    if not (has_reference or name in seen.unavailable or name in (comparison.rules.gate or ())):
        return None
    if exemption := comparison.exemption(name):
        return Unchecked(gap="excused", reason=exemption)
    lacking_too = old and name in seen.unavailable
    return Unchecked(
        gap="missing" if has_reference else "excused" if lacking_too else "new",
        reason=why_absent(name, comparison, seen),
    )


def why_absent(name: str, comparison: Comparison, seen: Observations) -> str:
    """Say why the run did not take a metric."""
    if name in seen.unavailable:
        return seen.unavailable[name]
    if name.startswith(PHASE):
        phases = [one for one in comparison.current.metrics if one.startswith(PHASE)]
        return f"the timed steps ran {', '.join(phases) or 'no phase'}, and not this one"
    if name == "throughput" and not comparison.current.samples:
        return "it needs `samples`, the number that each rank takes in a step"
    return "this step does not have it on these devices"


def vanished_work(old: Entry, new: Entry) -> str | None:
    """Describe work that every step used to do and none does, which is not a real speedup."""
    was, now = old.metrics.get("ops"), new.metrics.get("ops")
    if was and now and was.backward and now.backward == 0:
        return "work has vanished: the step seems no longer to run a backward pass"
    for name, work in (("ops", "runs any operator"), ("flops", "multiplies anything")):
        was, now = old.metrics.get(name), new.metrics.get(name)
        if was and now and all(was.by_pass or [was.value]) and not now.value:
            return f"work has vanished: the step no longer {work}"
    return None


def check_limits(comparison: Comparison) -> dict[str, Limit]:
    """Check each absolute limit, which needs no baseline. `kept` is None for an absent metric."""
    limits = {}
    for name, limit in comparison.rules.limits.items():
        metric, reading = comparison.known.get(name), comparison.current.metrics.get(name)
        kept = None
        if metric and reading:
            kept = metric.sign * (reading.value - limit) <= ROUNDING * limit
        limits[name] = Limit(
            value=limit,
            unit=metric.unit if metric else "",
            is_floor=bool(metric and metric.higher_is_better),
            kept=kept,
        )
    return limits


def why_unchecked(name: str, comparison: Comparison, seen: Observations) -> Unchecked:
    """Say why a limit's metric was not taken. That fails if this kind of run should take it."""
    metric, lead = comparison.known.get(name), "its limit was not checked"
    if comparison.platform.simulated:
        return Unchecked(gap="excused", reason=f"{lead}, as a simulation does not predict it")
    if comparison.rules.policy.mode == "counters" and not (metric and metric.exact):
        return Unchecked(gap="excused", reason=f"{lead}, as this run takes counters alone")
    return Unchecked(gap="missing", reason=f"{lead}: {why_absent(name, comparison, seen)}")
