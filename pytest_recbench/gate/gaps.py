"""Which of a benchmark's gated metrics went unchecked, and why."""

from pytest_recbench.gate.comparison import Comparison
from pytest_recbench.records.baselines import Entry
from pytest_recbench.records.metrics import PHASE
from pytest_recbench.records.results import Observations, Unchecked


def find_gaps(comparison: Comparison, seen: Observations) -> dict[str, Unchecked]:
    """It goes by what the gate and the baseline expect, and not by what the run happens to have."""
    counted = comparison.baseline_entry("counters")
    vanished = counted and _vanished_work(counted, comparison.current)
    gaps = {}
    for name, definition in comparison.known.items():
        if comparison.rules.gates(definition, comparison.platform):
            found = _when_taken if name in comparison.metrics else _when_absent
            if gap := found(name, comparison, seen):
                gaps[name] = gap
            elif vanished and (one := comparison.metrics.get(name)) and one.verdict == "improved":
                gaps[name] = Unchecked(gap="vanished", reason=vanished)
    return gaps


def _when_taken(name: str, comparison: Comparison, seen: Observations) -> Unchecked | None:
    metric = comparison.metrics[name]
    if excuse := comparison.excuse(name):
        return Unchecked(gap="excused", reason=excuse)
    if metric.verdict == "new" and name not in comparison.rules.limits:
        return Unchecked(gap="new", reason="there is nothing to compare it with")
    if metric.verdict == "incomparable":
        return Unchecked(gap="incomparable", reason="; ".join(metric.detail))
    return None


def _when_absent(name: str, comparison: Comparison, seen: Observations) -> Unchecked | None:
    baseline = comparison.baseline_entry(comparison.known[name].kind)
    expected = bool(baseline and name in baseline.metrics and name not in baseline.unstable)
    if name in seen.unavailable and (excuse := comparison.excuse(name)):
        return Unchecked(gap="excused", reason=excuse)
    if name in seen.unstable:
        return Unchecked(gap="unstable", reason=seen.unstable[name], expected=expected)
    named = comparison.rules.named if name.startswith(PHASE) else comparison.rules.gate or ()
    if name in seen.unavailable or name in named:
        return Unchecked(gap="unavailable", reason=why_absent(name, comparison, seen))
    if baseline and name in baseline.not_taken:
        return Unchecked(gap="excused", reason="the latest update did not take it either")
    if expected:
        return Unchecked(gap="missing", reason="the baseline has it, and this run did not take it")
    return None


def why_absent(name: str, comparison: Comparison, seen: Observations) -> str:
    """Of a metric that the test names, and that the run did not take."""
    if name in seen.unavailable:
        return seen.unavailable[name]
    if name.startswith(PHASE):
        phases = [one for one in comparison.current.metrics if one.startswith(PHASE)]
        return f"the timed steps ran {', '.join(phases) or 'no phase'}, and not this one"
    if name == "throughput" and not comparison.current.samples:
        return "it needs `samples`, the number that each rank takes in a step"
    return "this benchmark or device does not have it"


def _vanished_work(old: Entry, new: Entry) -> str | None:
    """A step that no longer trains is faster by every measure, and is no improvement."""
    was, now = old.metrics.get("ops"), new.metrics.get("ops")
    flops = [entry.metrics["flops"].value for entry in (old, new) if "flops" in entry.metrics]
    share = flops[1] / flops[0] if len(flops) == 2 and flops[0] else 1.0
    if was and now and was.backward and now.backward == 0:
        return "work has vanished: the step seems no longer to run a backward pass"
    if was and now and was.value and not now.value:
        return "work has vanished: the step no longer runs any operator"
    return "work has vanished: the step no longer multiplies anything" if share == 0 else None
