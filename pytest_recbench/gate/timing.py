"""The verdict on a measured metric, from interleaved runs or else from stored figures."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pytest_recbench.gate import estimates
from pytest_recbench.gate.differences import explained_by_size, size_ratio
from pytest_recbench.gate.estimates import Pair
from pytest_recbench.gate.stats.intervals import Interval
from pytest_recbench.gate.verdicts import NOTHING, Finding, verdict
from pytest_recbench.records.baselines import Baseline, Entry
from pytest_recbench.records.metrics import Metric
from pytest_recbench.records.results import Verdict
from pytest_recbench.units import quantity

_OUTSIDE = "the cause is outside the repository: a library, a driver, a variable or the data"
_CLEARED: tuple[Verdict, ...] = ("unchanged", "improved")


@dataclass(frozen=True)
class Timing:
    """What is known of a benchmark's time and memory, beyond its readings and stored baselines."""

    sample: Entry | None = None
    """The readings of the launches that ran alone, if others were interleaved."""
    reference: Baseline | None = None
    """The reference's readings in the interleaved runs."""
    pairs: Sequence[Pair] = ()
    final: bool = False
    """Whether no more runs will be taken, although a verdict is not clear."""
    has_commit: bool = False
    """Whether the code that gave the baseline is at hand."""
    same_code: bool = False
    """Whether nothing that the benchmark reads differs from the reference."""
    upgrades: Sequence[str] = ()
    """The libraries that differ from the baseline's."""
    not_timed: str | None = None
    obstacle: str | None = None
    """Why the reference could not be run."""

    def judge(self, metric: Metric, tolerance: float, stored: Finding, size: float) -> Finding:
        """Choose between the interleaved runs and `stored`, which is what stored figures say."""
        paired = self._interleaved(metric, tolerance, size)
        if paired and paired.verdict == "regressed":
            return paired
        if not (self.has_commit or paired):
            lacking = self.obstacle and stored.interval is None
            return Finding("incomparable", [self.obstacle or ""]) if lacking else stored
        # A set-up that is slow on both sides is most often a cold disk cache.
        if stored.verdict == "regressed" and metric.name != "setup_time":
            if paired and paired.verdict in _CLEARED:
                why = f"the baseline's own code is as bad today, so {_OUTSIDE}"
            elif self.same_code:
                why = f"no file that it was seen to read has changed, so most likely {_OUTSIDE}"
            else:
                return stored
            return replace(stored, detail=[why])
        if self.upgrades and stored.verdict not in _CLEARED:
            why = (
                f"{', '.join(self.upgrades)}: both sides would run the new version. To compare "
                "with the old one, add --recbench-against-python and an environment that has it"
            )
            return Finding("incomparable", [why])
        return paired or (stored if stored.verdict in _CLEARED else NOTHING)

    def _interleaved(self, metric: Metric, tolerance: float, size: float) -> Finding | None:
        old = self.reference and self.reference.entry.metrics.get(metric.name)
        if not (old and (interval := estimates.interleaved(metric, self.pairs))):
            return None
        found = _finding(metric, interval, old.value, tolerance, size, final=self.final)
        if (
            found.verdict == "regressed"
            and found.interval
            and min(map(metric.worsening, found.interval)) <= tolerance
        ):
            why = "when the runs ended, it was surely worse, and estimated beyond the tolerance"
            found = replace(found, detail=[*found.detail, why])
        return replace(found, interleaved=True)


def against_stored(metric: Metric, current: Entry, stored: Entry, tolerance: float) -> Finding:
    new, old = current.metrics[metric.name], stored.metrics[metric.name]
    interval = estimates.against_stored(metric, current, stored)
    found = _finding(metric, interval, old.value, tolerance, size_ratio(stored, current))
    shift = estimates.memory_left_out(new, old)
    if found.verdict == "regressed" and old.reused and not new.reused:
        why = "other tests ran before the baseline's set-up, and their caches may have shortened it"
        return replace(found, verdict="inconclusive", detail=[why])
    if new.stalls and new.stalls.seconds and not old.stalls and found.verdict != "regressed":
        why = "it has stalls, and the update did not look for any"
        return replace(found, verdict="inconclusive", detail=[why])
    if abs(shift) > 0.01 * old.value:
        size = f"{quantity(abs(shift), 'B')} {'more' if shift > 0 else 'less'}"
        return replace(found, detail=[f"leaving out that libraries and other tests take {size}"])
    return found


def _finding(
    metric: Metric,
    interval: Interval,
    baseline: float,
    tolerance: float,
    size: float,
    *,
    final: bool = False,
) -> Finding:
    scale = explained_by_size(metric, math.exp(interval.center), size)
    interval = interval.shifted(-math.log(scale))
    center, low, high = interval.center, interval.low, interval.high
    least, most = sorted(math.expm1(metric.sign * bound) for bound in (low, high))
    return Finding(
        verdict(math.expm1(center), math.expm1(low), math.expm1(high), tolerance, final=final),
        baseline=baseline,
        change=math.expm1(metric.sign * center),
        interval=(least, most),
        judged=None if scale == 1 else (scale * baseline, scale * baseline * math.exp(center)),
    )
