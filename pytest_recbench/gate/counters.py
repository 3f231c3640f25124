"""Turning each rank's counting passes into per-step counter readings."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from pytest_recbench.gate.stats.intervals import period_of
from pytest_recbench.records.baselines import Reading
from pytest_recbench.records.counts import Line, RankCount, Site
from pytest_recbench.records.metrics import METRICS, Metric
from pytest_recbench.units import quantity, rounded

RankCounts = Mapping[str, RankCount]
"""All that one rank counted in one launch, by metric."""
_Ranks = Sequence[RankCount]


def counter_readings(launches: Sequence[Sequence[RankCounts]]) -> dict[str, Reading]:
    """Return each counter's reading. One that varies by pass or launch keeps all in `by_pass`."""
    return {metric.name: _reading(metric, counts) for metric, counts in _by_metric(launches)}


def unstable_counters(launches: Sequence[Sequence[RankCounts]]) -> dict[str, str]:
    """Return the range of each counter that differs between launches at the same steps."""
    unstable = {}
    for metric, counts in _by_metric(launches):
        series = list(map(_series, counts))
        repeats = all(_agree(metric, same) for same in zip(*series, strict=False))
        if not (repeats or metric.memory):
            ends = min(map(min, series)), max(map(max, series))
            unstable[metric.name] = " to ".join(quantity(end, metric.unit) for end in ends)
    return unstable


def _by_metric(launches: Sequence[Sequence[RankCounts]]) -> list[tuple[Metric, list[_Ranks]]]:
    return [
        (metric, [[rank[name] for rank in ranks] for ranks in launches])
        for name, metric in METRICS.items()
        if launches and all(name in rank for ranks in launches for rank in ranks)
    ]


def _totals(count: RankCount, free: Sequence[str] = ()) -> list[float]:
    return [
        sum(amount for part, amount in parts.items() if part not in free) / count.steps
        for parts in count.passes
    ]


def _series(ranks: _Ranks) -> list[float]:
    """Return each pass's count per step on the rank with the most, without the free parts."""
    return list(map(max, zip(*(_totals(count, count.free) for count in ranks), strict=True)))


def _agree(metric: Metric, values: Sequence[float]) -> bool:
    """Tell whether counts are equal, apart from the variation that the metric allows."""
    if metric.lowest_pass:
        return True
    slack = max(metric.least_change, metric.default_tolerance * min(values)) / 2
    return max(values) - min(values) <= (slack if metric.jitters else 0)


def _reading(metric: Metric, launches: Sequence[_Ranks]) -> Reading:
    if metric.jitters:  # Prefer steady full-length launches: the others' scatter was jitter.
        passes = max(len(ranks[0].passes) for ranks in launches)
        full_length = [one for one in launches if len(one[0].passes) == passes]
        launches = [one for one in full_length if _agree(metric, _series(one))] or launches
    # A launch that looks constant may only have missed a rare branch.
    varying = [ranks for ranks in launches if not _agree(metric, _series(ranks))]
    longest = max(varying or launches, key=lambda ranks: len(ranks[0].passes))
    series, period, chosen = _series(longest), None, list(longest)
    if varying:
        period = period_of(series[longest[0].first_in_a_row :])
        chosen = [
            _with_passes(count, count.passes[-(period or len(series)) :]) for count in longest
        ]
    elif _agree(metric, means := [fmean(_series(ranks)) for ranks in launches]):
        series = []
        if metric.jitters:
            chosen = list(map(_lowest_pass, zip(*launches, strict=True)))
    else:
        series = means
    values = [(max if metric.is_peak else fmean)(_totals(count)) for count in chosen]
    most = chosen[values.index(max(values))]
    free = sorted({part for count in chosen for part in count.free})
    costly = [fmean(_totals(count, free)) for count in chosen]
    return Reading(
        value=max(values),
        unit=metric.unit,
        by_rank=values if len(set(values)) > 1 else [],
        passes=len(longest[0].passes),
        by_pass=list(map(rounded, series)),
        period=period,
        parts={part: amount for part, amount in _parts(most).items() if part and amount},
        free=free,
        backward=max((c.backward for c in chosen if c.backward is not None), default=None),
        costly_by_rank=(costly if len(set(costly)) > 1 else costly[:1]) if free else [],
        sites=_mean_sites(chosen),
    )


def _with_passes(count: RankCount, passes: Sequence[Mapping[str, float]]) -> RankCount:
    return count.model_copy(update={"passes": passes})


def _lowest_pass(launches: Sequence[RankCount]) -> RankCount:
    passes = [(count, parts) for count in launches for parts in count.passes]
    count, parts = min(passes, key=lambda found: sum(found[1].values()))
    return _with_passes(count, [parts])


def _parts(count: RankCount) -> dict[str, float]:
    totals = sum(map(Counter, count.passes), Counter[str]())
    return {part: totals[part] / (count.steps * len(count.passes)) for part in sorted(totals)}


def _mean_sites(ranks: Sequence[RankCount]) -> list[Site]:
    """Return each call site's counts, averaged over the ranks."""
    sums: dict[tuple[Line | None, Line | None], dict[str, float]] = defaultdict(dict)
    shapes: dict[Line | None, dict[str, str]] = {}
    for site in (site for count in ranks for site in count.sites):
        shapes.setdefault(site.line, site.shapes)
        parts = sums[site.line, site.library]
        for part, amount in site.parts.items():
            parts[part] = parts.get(part, 0.0) + amount
    return [
        Site(
            line=line,
            library=library,
            shapes=shapes[line],
            parts={part: round(parts[part] / len(ranks), 4) for part in sorted(parts)},
        )
        for (line, library), parts in sums.items()
    ]
