"""Phrases that the table, failures and commands share."""

from collections.abc import Iterable

from pytest_recbench.gate.stats.intervals import CONFIDENCE
from pytest_recbench.records.results import BenchmarkResult, Gap, MetricResult
from pytest_recbench.units import percent, quantity


def interval(metric: MetricResult) -> str:
    """Format the interval of a change. One below the metric's least change has none."""
    if metric.interval is None or (metric.verdict == "unchanged" and not any(metric.interval)):
        return ""
    low, high = metric.interval
    return f"{percent(low)} to {percent(high)}"


def movement(name: str, metric: MetricResult) -> str:
    """Describe a change, as 'ops 16 → 17, +6.2% (exact, tolerance 5%)'."""
    if metric.shardings:
        return f"{name} changed" if metric.detail else name
    if metric.baseline is None:
        return f"{name} {quantity(metric.value, metric.unit)}"
    before, now = metric.judged or (metric.baseline, metric.value)
    figures = [quantity(value, metric.unit) for value in (before, now)]
    if figures[0] == figures[1] and before != now:
        figures = [f"{value:,.6g} {metric.unit}" for value in (before, now)]
    text = f"{name} {figures[0]} → {figures[1]}"
    if metric.change is not None:
        text += f", {percent(metric.change)}"
    if metric.launches:
        certainty = f"95% interval {interval(metric)}"
    elif metric.interval and metric.interval[0] != metric.interval[1]:
        certainty = f"{CONFIDENCE:.1%} interval {interval(metric)}"
    else:
        certainty = "it varies" if metric.by_pass and metric.change is None else "exact"
    return f"{text} ({certainty}, tolerance {metric.tolerance * 100:g}%)"


def broken_limit(name: str, result: BenchmarkResult) -> str:
    limit = result.limits[name]
    value = result.metrics[name].value
    now, bound = quantity(value, limit.unit), quantity(limit.value, limit.unit)
    side = "below" if limit.is_floor else "above"
    return f"{name} {now} is {'just ' * (now == bound)}{side} its limit of {bound}"


def sharper_answer(result: BenchmarkResult) -> str:
    unsure = [one for one in result.metrics.values() if one.gated and one.verdict == "inconclusive"]
    if not any(one.launches for one in unsure):
        return (
            "A counter varies from step to step. For a sharper answer, seed the step, and update."
        )
    if result.timing and result.timing.runs:
        return "For a sharper answer, raise --recbench-budget."
    return (
        "Stored times decided, and they vary with the machine. For a sharper answer, commit the "
        "baselines with their code, or add --recbench-against REF."
    )


def grouped_gaps(result: BenchmarkResult, names: Iterable[str]) -> list[tuple[Gap, str, str]]:
    """Group those of the metrics that went unchecked by their gap and reason."""
    groups: dict[tuple[Gap, str], list[str]] = {}
    for name in names:
        if unchecked := result.unchecked.get(name):
            groups.setdefault((unchecked.gap, unchecked.reason), []).append(name)
    return [(gap, reason, ", ".join(group)) for (gap, reason), group in groups.items()]


def printable(text: str) -> str:
    """Escape control characters, so that users' text cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
