"""Ranking a test's variants by their times. A ranking never fails a test."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pydantic import BaseModel, ConfigDict

from pytest_recbench.records.results import BenchmarkResult, RankedBy, RankedVariant, Ranking

_LEAST_DIFFERENCE = 0.2
"""Variants closer than this share of the tolerance are tied, even if the gap is significant."""


class VariantSet(BaseModel):
    """The tests of one function that differ only in the setting that `versus` names."""

    model_config = ConfigDict(frozen=True)

    setting: str
    ids: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.ids[0].partition('[')[0]} by {self.setting}"


@dataclass(frozen=True)
class VariantTimes:
    """The step time of each variant, and the uncertainty of each pair's difference."""

    step_times: Mapping[str, float]
    margins: Mapping[frozenset[str], float] = field(default_factory=dict)
    """The margin of each pair's log ratio. Predictions have none, since they repeat exactly."""
    launches: int = 0
    notes: Sequence[str] = ()

    def half_width(self, one: str, other: str) -> float:
        """Return half the width of the interval for the log ratio of two variants."""
        return self.margins.get(frozenset({one, other}), 0.0)


class Order:
    """Variants from the best to the worst, with those that share a place grouped together."""

    def __init__(self, results: Sequence[BenchmarkResult], times: VariantTimes) -> None:
        self.metric, self._work = _work_per_step(results)
        self._results = {result.id: result for result in results}
        self._times = times
        self._tolerance = min(result.metrics["step_time"].tolerance for result in results)
        self._costs = {id_: math.log(times.step_times[id_] / self._work[id_]) for id_ in self._work}
        self.places: list[list[str]] = []
        for id_ in sorted(self._costs, key=self._costs.__getitem__):
            if self.places and not self._is_worse(id_, self.places[-1][0]):
                self.places[-1].append(id_)
            else:
                self.places.append([id_])

    def _change(self, id_: str, leader: str) -> tuple[float, float, float]:
        """Return a variant's extra cost over `leader`: lower bound, estimate and upper bound."""
        center, half = self._costs[id_] - self._costs[leader], self._times.half_width(id_, leader)
        # Two noisy launches can give a bound whose exponential would overflow.
        return math.expm1(center - half), math.expm1(center), math.expm1(min(center + half, 700))

    def _is_worse(self, id_: str, leader: str) -> bool:
        low, change, _ = self._change(id_, leader)
        return low > 0 and change > _LEAST_DIFFERENCE * self._tolerance

    @property
    def is_settled(self) -> bool:
        """Whether every tie would pass for `unchanged`, and so is not just a lack of data."""
        ties = [self._change(id_, leader) for leader, *others in self.places for id_ in others]
        return all(
            change <= self._tolerance and high <= 2 * self._tolerance for _, change, high in ties
        )

    def ranked_variants(self, *, scaling: bool) -> list[RankedVariant]:
        ranked_variants: list[RankedVariant] = []
        for sharing in self.places:
            place = len(ranked_variants) + 1
            for id_ in sharing:
                low, change, high = self._change(id_, self.places[0][0])
                step_time = self._times.step_times[id_]
                ranked_variant = RankedVariant(
                    id=id_,
                    place=place,
                    tied=place == 1 and len(sharing) > 1,
                    change=change,
                    interval=(low, high),
                    step_time=step_time,
                    value=step_time if self.metric == "step_time" else self._work[id_] / step_time,
                    efficiency=self._efficiency(id_) if scaling else None,
                )
                ranked_variants.append(ranked_variant)
        return ranked_variants

    def _efficiency(self, id_: str) -> float:
        """Return the scaling efficiency, relative to the variant with the fewest ranks."""
        smallest = min(self._results.values(), key=lambda result: result.world_size)
        speedup = math.exp(self._costs[smallest.id] - self._costs[id_])
        # Throughput is that of all ranks together. The other two are already a rank's own.
        if self.metric == "throughput":
            return speedup * smallest.world_size / self._results[id_].world_size
        return speedup

    def previous_best(self) -> str | None:
        """Return the variant that was clearly best in the reference, if it has lost first place.

        This works back from each variant's own change, so the reference is not launched again.
        """
        best, before, margins = self.places[0][0], {}, {}
        for id_, result in self._results.items():
            step = result.metrics.get("mean_step_time") or result.metrics["step_time"]
            if step.change is not None and step.interval and step.interval[0] > -1:
                before[id_] = self._costs[id_] - math.log1p(step.change)
                margins[id_] = (math.log1p(step.interval[1]) - math.log1p(step.interval[0])) / 2
        if best not in before:
            return None
        was_best = min(before, key=before.__getitem__)
        margin = math.hypot(
            margins[best], margins[was_best], self._times.half_width(best, was_best)
        )
        lead = before[best] - before[was_best]
        was_clear = lead > max(margin, _LEAST_DIFFERENCE * self._tolerance)
        return was_best if was_clear and was_best not in self.places[0] else None


def _work_per_step(results: Sequence[BenchmarkResult]) -> tuple[RankedBy, dict[str, float]]:
    """Choose the metric to rank by, and return it with each variant's work per step.

    A larger batch makes a longer step, so step time is the last resort.
    """
    samples = {r.id: float(r.samples * r.world_size) for r in results if r.samples}
    if len(samples) == len(results):
        return "throughput", samples
    sent = {r.id: r.transfer.bytes * r.transfer.bus_factor for r in results if r.transfer}
    if len(sent) == len(results) and all(sent.values()):
        return "bus_bandwidth", sent
    return "step_time", {result.id: 1.0 for result in results}


def why_left_out(result: BenchmarkResult) -> str | None:
    """Say why a result cannot be ranked, or return None."""
    if result.overflow:
        return result.overflow
    if result.error or not result.complete:
        return "its test failed"
    if result.transfer and not result.transfer.bus_factor:
        return "a collective of one rank sends nothing"
    return None if "step_time" in result.metrics else "no timing was taken"


def is_untouched(variants: VariantSet, results: Mapping[str, BenchmarkResult]) -> bool:
    """Tell whether nothing that any of the variants reads differs from its reference."""
    found = (results.get(id_) for id_ in variants.ids)
    return all(one and one.not_timed and not one.code_changed for one in found)


def build_rankings(
    sets: Sequence[VariantSet],
    results: Sequence[BenchmarkResult],
    absent: Mapping[str, str],
    measured: Mapping[VariantSet, VariantTimes],
) -> tuple[list[Ranking], list[str]]:
    """Return the rankings, and notes on unranked sets. `absent` says why a test has no time."""
    by_id, rankings, notes = {result.id: result for result in results}, [], []
    for variants in sets:
        left_out = {}
        for id_ in variants.ids:
            why = absent.get(id_) or (why_left_out(by_id[id_]) if id_ in by_id else "no result")
            if why:
                left_out[id_] = why.strip().partition("\n")[0]
        ranked = [by_id[id_] for id_ in variants.ids if id_ not in left_out]
        times = measured.get(variants)
        if len(ranked) < 2:
            ((why, _),) = Counter(left_out.values()).most_common(1)
            notes.append(f"not ranked: {variants}: fewer than two variants have a time ({why})")
        elif times or (times := _predicted(ranked)):
            rankings.append(_ranking(variants.setting, ranked, times, left_out))
        elif not is_untouched(variants, by_id):
            notes.append(f"not ranked: {variants}: the variants were not timed side by side")
    return rankings, list(dict.fromkeys(notes))


def _predicted(results: Sequence[BenchmarkResult]) -> VariantTimes | None:
    if not all(result.simulation for result in results):
        return None
    return VariantTimes({result.id: result.metrics["step_time"].value for result in results})


def _ranking(
    setting: str, results: Sequence[BenchmarkResult], times: VariantTimes, left_out: dict[str, str]
) -> Ranking:
    order, notes = Order(results, times), list(times.notes)
    if not order.is_settled:
        notes.append("the budget ran out, so a tie may hide a difference; raise the budget")
    if order.metric == "step_time" and any(result.samples for result in results):
        notes.append("not every variant gives its `samples`, so they are ranked by step time")
    return Ranking(
        setting=setting,
        metric=order.metric,
        ranking=order.ranked_variants(scaling=setting == "world_size"),
        left_out=left_out,
        previous_best=order.previous_best(),
        launches=times.launches,
        notes=notes,
    )
