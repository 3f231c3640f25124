"""Finding the source lines at which exact counters rose. This needs no profile or timing."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from pytest_recbench.records.baselines import Entry, Reading, metric_of
from pytest_recbench.records.counts import Line, Site
from pytest_recbench.records.results import MetricResult
from pytest_recbench.units import quantity

_LEAST_SHARE = 0.2
_SHOWN = 3
_ROUNDED_FROM = 10
"""Counts above this are shown rounded. They are means over steps and ranks, so may be fractions."""

# In order of priority: a line that raises several counters is described by the first.
_SUBJECTS = {
    "recompiles": "a guard fails, and it is compiled again: {parts}",
    "collective_calls": "an extra {parts}",
    "collective_bytes": "a larger {parts}",
    "gc_collections": "a full run of the garbage collector",
    "retained_bytes": "a memory leak, through {parts}",
    "peak_tensor_bytes": "more live tensors, from {parts}",
    "host_reads": "a host read: {parts}",
    "flops": "more arithmetic, in {parts}",
    "allocated_bytes": "new tensors, from {parts}",
    "ops": "more operators: {parts}",
    "python_calls": "more Python calls, to {parts}",
}
_FIGURES = {
    "collective_bytes": "{} sent",
    "allocated_bytes": "{} allocated",
    "retained_bytes": "{} kept by every step",
    "peak_tensor_bytes": "{} at the peak",
    "ops": "{} operators",
    "python_calls": "{} Python calls",
    "host_reads": "{} reads",
    "collective_calls": "{} calls",
    "gc_collections": "{} a step",
}


@dataclass(frozen=True)
class Symptom:
    """Something that got worse, and where."""

    what: str
    line: Line | None = None
    figures: list[str] = field(default_factory=list)
    library: Line | None = None

    def __str__(self) -> str:
        text = self.what + (f" ({'; '.join(self.figures)})" if self.figures else "")
        if self.line and self.library:
            return f"{text} at {self.line} (within {self.library.file}:{self.library.number})"
        return f"{text} at {place}" if (place := self.line or self.library) else text


def symptoms_from_counters(old: Entry, metrics: Mapping[str, MetricResult]) -> list[Symptom]:
    """Return the lines at which the counters that regressed have grown."""
    regressed = {
        name for name, m in metrics.items() if m.verdict == "regressed" and _matters(name, m)
    }
    causes: dict[object, Symptom] = {}
    for name in _SUBJECTS:
        if name not in regressed:
            continue
        metric = metrics[name]
        growth: dict[object, float] = defaultdict(float)
        for site in _grown_sites(old, name, metric):
            largest = sorted(filter(None, site.parts), key=lambda part: -site.parts[part])
            largest = [part for part in largest if site.parts[part] >= site.parts[largest[0]] / 10]
            parts = ", ".join(largest[: 1 if name == "recompiles" else 3]) or "what it calls"
            what, place = _SUBJECTS[name].format(parts=parts), site.line or site.library
            causes.setdefault(place, Symptom(what, site.line, [], site.library))
            # One of the user's lines has a site for each line of a library that it reaches.
            growth[place] += site.total
        rise = _total(metric.sites) - _total(old.metrics[name].sites)
        for key, amount in growth.items():
            causes[key].figures.append(_figure(name, metric.unit, amount, rise))
    return list(causes.values())[:_SHOWN]


def _total(sites: Sequence[Site]) -> float:
    return sum(site.total for site in sites)


def _figure(name: str, unit: str, amount: float, rise: float) -> str:
    """Format a line's growth, as '+2 reads', or as '+2 of +3 reads' if the counter rose by more."""
    own, whole = (
        f"+{quantity(round(one) if one > _ROUNDED_FROM else one, unit)}"
        for one in (amount, max(amount, rise))
    )
    figure = _FIGURES.get(name, "{}").format(own if own == whole else f"{own} of {whole}")
    return figure.removesuffix("s") if whole == "+1" else figure


def changed_shape(old: Entry, new: Entry) -> Symptom | None:
    """Return the step's first input of an operator whose shape has changed."""
    if "ops" not in old.metrics.keys() & new.metrics.keys():
        return None
    before, after = (_by_text(one.metrics["ops"].sites) for one in (old, new))
    for key, (site, *_) in after.items():
        for label, shape in site.shapes.items():
            if key in before and (was := before[key][0].shapes.get(label, shape)) != shape:
                return Symptom(f"{label} {was} → {shape}", site.line)
    return None


def _matters(name: str, metric: MetricResult) -> bool:
    """Return whether a counter is gated, or stands in for time and so can explain a slowdown."""
    return metric.gated or metric_of(name, metric).work


def _grown_sites(old: Entry, name: str, new: Reading) -> list[Site]:
    """Return the sites that account for a counter's rise, largest first, each with its growth."""
    before = old.metrics[name]
    if before.value and not before.sites:
        return []  # The baseline has no sites, so any line could have done that work before.
    grown = list(_growth_by_site(before.sites, new.sites))
    total = sum(site.total for site in grown)
    grown.sort(key=lambda site: -site.total)
    large = [site for site in grown if site.total >= _LEAST_SHARE * total]
    return [site for site in large if site.line or site.library]


def _growth_by_site(old: Sequence[Site], new: Sequence[Site]) -> Iterator[Site]:
    """Yield the sites that grew, with their growth. Lines are matched by text, as numbers shift."""
    before, after = _by_text(old), _by_text(new)
    gone = _sum_parts([site for key in before.keys() - after.keys() for site in before[key]])
    changes = []
    for key, sites in after.items():
        was, now = _sum_parts(before.get(key, [])), _sum_parts(sites)
        growth = {part: now.get(part, 0) - was.get(part, 0) for part in {*was, *now}}
        changes.append((key in before, growth, max(sites, key=lambda site: site.total)))
    # An edited or moved line looks new. Credit new lines, largest first, with removed lines' work.
    for existed, growth, site in sorted(changes, key=lambda change: -sum(change[1].values())):
        if not existed:
            for part in growth.keys() & gone.keys():
                inherited = min(gone[part], growth[part])
                growth[part] -= inherited
                gone[part] -= inherited
        net, rising = sum(growth.values()), {part: n for part, n in growth.items() if n > 1e-3}
        if net > 1e-3 and rising:
            scale = net / sum(rising.values())
            yield site.model_copy(update={"parts": {part: n * scale for part, n in rising.items()}})


def _by_text(sites: Sequence[Site]) -> dict[object, list[Site]]:
    groups: dict[object, list[Site]] = defaultdict(list)
    for site in sites:
        key = tuple(line and (line.file, line.code) for line in (site.line, site.library))
        groups[key].append(site)
    return dict(groups)


def _sum_parts(sites: Sequence[Site]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for site in sites:
        for part, amount in site.parts.items():
            totals[part] += amount
    return dict(totals)
