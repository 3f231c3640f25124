"""Phrases that the table, failures and commands share."""

from collections.abc import Iterable

from pytest_recbench.records.results import BenchmarkResult, Gap, MetricResult
from pytest_recbench.units import percent, quantity


def interval(metric: MetricResult) -> str:
    if metric.interval is None:
        return ""
    low, high = metric.interval
    return f"{percent(low)} to {percent(high)}"


def movement(name: str, metric: MetricResult) -> str:
    """'step_time 30.5 ms → 34.2 ms, +12.1% (95% interval +9.0% to +15.0%, tolerance 5%)'."""
    if metric.shardings:
        return f"{name} changed" if metric.detail else name
    now = quantity(metric.value, metric.unit)
    if metric.baseline is None:
        return f"{name} {now}"
    text = f"{name} {quantity(metric.baseline, metric.unit)} → {now}"
    if metric.change is not None:
        text += f", {percent(metric.change)}"
    certainty = f"95% interval {interval(metric)}" if metric.launches else "exact"
    return f"{text} ({certainty}, tolerance {metric.tolerance * 100:g}%)"


def broken_limit(name: str, result: BenchmarkResult) -> str:
    limit = result.limits[name]
    value = result.unstable_most[name] if name in result.unstable else result.metrics[name].value
    now, bound = quantity(value, limit.unit), quantity(limit.value, limit.unit)
    side = "below" if limit.is_floor else "above"
    return f"{name} {now} is {'just ' * (now == bound)}{side} its limit of {bound}"


def sharper_answer(result: BenchmarkResult) -> str:
    if result.timing and result.timing.runs:
        return "For a sharper answer, raise --recbench-budget."
    return (
        "Stored times decided, and they vary with the machine. For a sharper answer, commit the "
        "baselines with their code, or add --recbench-against REF."
    )


def grouped_gaps(result: BenchmarkResult, names: Iterable[str]) -> list[tuple[Gap, str, str]]:
    """Of these metrics, those that went unchecked: each gap and reason once, with their names."""
    groups: dict[tuple[Gap, str], list[str]] = {}
    for name in names:
        if unchecked := result.unchecked.get(name):
            groups.setdefault((unchecked.gap, unchecked.reason), []).append(name)
    return [(gap, reason, ", ".join(group)) for (gap, reason), group in groups.items()]


def printable(text: str) -> str:
    """Stored files are users' text: control characters in them must not reach the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
