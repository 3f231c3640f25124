"""Phrases that the table, failures and commands share."""

from collections.abc import Iterable
from typing import NamedTuple

from pytest_recbench.gate.stats.intervals import CONFIDENCE
from pytest_recbench.records.baselines import metric_of
from pytest_recbench.records.results import BenchmarkResult, Gap, MetricResult
from pytest_recbench.units import percent, quantity


def is_untimed(result: BenchmarkResult, name: str) -> bool:
    """Tell whether a metric did not bear on the verdict, since the benchmark was not timed."""
    metric = result.metrics[name]
    others_decide = not metric.gated and any(one.gated for one in result.metrics.values())
    return bool(result.not_timed) and others_decide and not metric_of(name, metric).exact


def shown_metrics(result: BenchmarkResult) -> dict[str, MetricResult]:
    """Return the metrics, without the comparisons of those that were not timed."""
    uncompared = dict.fromkeys(("baseline", "change", "interval", "judged"))
    return {
        name: metric.model_copy(update=uncompared) if is_untimed(result, name) else metric
        for name, metric in result.metrics.items()
    }


def interval(metric: MetricResult) -> str:
    """Format the interval of a change. One below the metric's least change has none."""
    if metric.interval is None or (metric.verdict == "unchanged" and not any(metric.interval)):
        return ""
    low, high = metric.interval
    return f"{percent(low)} to {percent(high)}"


class Change(NamedTuple):
    """A metric's comparison as text. What does not apply is empty."""

    before: str
    now: str
    percentage: str = ""
    """The change from `before` to `now`."""
    judged: str = ""
    """How it was judged, where the figures alone would mislead."""


def change_of(metric: MetricResult) -> Change:
    """Format the figures that were compared, and the percentage that follows from them."""
    if metric.baseline is None:
        return Change("", quantity(metric.value, metric.unit))
    before, now = metric.judged or (metric.baseline, metric.value)
    was, became = (quantity(value, metric.unit) for value in (before, now))
    if was == became and before != now and metric.verdict != "unchanged":
        was, became = (f"{value:,.6g} {metric.unit}" for value in (before, now))
    without_views = (
        metric.judged and metric.free and (metric.by_pass or now in metric.costly_by_rank)
    )
    judged = "without views" if without_views else ""
    if not (metric.change and before):
        return Change(was, became, "", judged)
    # A measured change is estimated run by run, so it need not be the ratio of the two figures.
    if quantity(before * (1 + metric.change), metric.unit) == quantity(now, metric.unit):
        return Change(was, became, percent(metric.change), judged)
    shown, estimate = percent(now / before - 1), percent(metric.change)
    return Change(was, became, shown, judged if shown == estimate else f"judged as {estimate}")


def movement(name: str, metric: MetricResult) -> str:
    """Describe a change, as 'ops 16 → 17, +6.2% (exact, tolerance 5%)'."""
    if metric.shardings:
        return f"{name} changed" if metric.detail else name
    change = change_of(metric)
    if not change.before:
        return f"{name} {change.now}"
    if metric.launches:
        certainty = f"95% interval {interval(metric)}"
        certainty += "" if metric.interleaved else " against stored figures"
    elif metric.interval and metric.interval[0] != metric.interval[1]:
        certainty = f"{CONFIDENCE:.1%} interval {interval(metric)}"
    else:
        certainty = "it varies" if metric.by_pass and metric.change is None else "exact"
    figures = filter(None, [f"{change.before} → {change.now}", change.percentage])
    basis = filter(None, [change.judged, certainty, f"tolerance {metric.tolerance * 100:g}%"])
    return f"{name} {', '.join(figures)} ({', '.join(basis)})"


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
