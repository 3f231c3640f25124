"""Making a result the baseline, without letting small steps add up unseen."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from pytest_recbench.gate.comparison import Comparison, exceeds_tolerance
from pytest_recbench.gate.differences import library_changes
from pytest_recbench.gate.estimates import WITH_MEAN_STEP_TIME
from pytest_recbench.gate.excuses import other_environment
from pytest_recbench.gate.identity import Identity
from pytest_recbench.gate.policy import Rules, given_tolerances
from pytest_recbench.records.baselines import Baseline, Entry, Reading, metrics_of
from pytest_recbench.records.metrics import KINDS, Kind
from pytest_recbench.records.platform import Platform
from pytest_recbench.records.results import BenchmarkResult, MetricResult
from pytest_recbench.records.store import BaselineStore, Revision, key_platform


def revised(old: Entry | None, result: BenchmarkResult, kind: Kind) -> Entry | None:
    """Unchanged and unmeasured metrics keep their values, so that small steps add up and show.

    It compares afresh, because the stored entry may not be the one that the result saw.
    """
    new = result.entry().of_kind(kind)
    if not new.metrics:
        return None
    if old is None or any(reading.outdated for reading in old.metrics.values()):
        return new
    if Identity.of(old, result.platform, kind).differences(Identity.of(new, result.platform, kind)):
        return new
    rules = Rules(given_tolerances(result))
    baseline = Baseline(old, key_platform(kind, result.platform))
    judged = Comparison(new, result.platform, {kind: baseline}, rules).metrics
    known = metrics_of(new.metrics)
    upgraded = bool(library_changes(old, new))
    replaced = {
        name: _successor(old.metrics.get(name), new.metrics[name])
        for name, metric in judged.items()
        if (name in old.metrics and other_environment(known[name], baseline, new, result.platform))
        or _has_moved(name, metric, old)
        or _has_another_reference(old.metrics.get(name), metric)
        or (name in WITH_MEAN_STEP_TIME and _needs_new_work(metric, old, new))
    }
    kept = {
        name: _better_watched(reading, new.metrics.get(name))
        for name, reading in old.metrics.items()
    }
    # A profile stays with the time that it explains, unless its kernels could mislead the gate.
    stale = result.platform.device_type.accelerator and old.versions != new.versions
    profile = new.profile if "step_time" in replaced or stale else old.profile or new.profile
    entry = old.model_copy(
        update={
            "metrics": {**kept, **replaced},
            "unstable": new.unstable,
            "unstable_most": new.unstable_most,
            "not_taken": _not_taken(old, result),
            "profile": profile,
        }
    )
    if entry == old and not upgraded:
        return old
    return entry.model_copy(update=new.conditions())


def _not_taken(old: Entry, result: BenchmarkResult) -> list[str]:
    """Those that a check would miss. Metrics that are not gated, such as `gc_time`, come and go."""
    taken = {*result.metrics, *result.unstable, *result.unavailable}
    return [
        name for name, one in metrics_of(old.metrics).items() if one.gated and name not in taken
    ]


def _has_another_reference(old: Reading | None, new: Reading) -> bool:
    """After an upgrade of Python or NumPy, the old one could never again correct for drift."""
    return bool(old and old.drift and new.drift and old.drift.workload != new.drift.workload)


def _needs_new_work(metric: MetricResult, old: Entry, new: Entry) -> bool:
    """A step's work is stored only with its time, or the two would be of different code."""
    had, has = (one.metrics.get("step_time") for one in (old, new))
    if had and had.work:
        return old.versions != new.versions
    return bool(has and has.work) and metric.verdict == "inconclusive"


def _has_moved(name: str, metric: MetricResult, old: Entry) -> bool:
    if metric.verdict != "inconclusive":
        return metric.verdict != "unchanged"
    # A baseline of too few launches can never give a sharp answer.
    sharper = len(metric.launches) >= 2 * len(old.metrics[name].launches)
    return sharper or exceeds_tolerance(name, metric)


def _better_watched(old: Reading, new: Reading | None) -> Reading:
    """A time that keeps its value still gains from a run that looked better for stalls."""
    if not (old.stalls and new and new.stalls and new.stalls.settled):
        return old
    if old.stalls.settled and new.stalls.horizon < 1.5 * old.stalls.horizon:
        return old
    return old.model_copy(update={"stalls": new.stalls})


def _successor(old: Reading | None, new: Reading) -> Reading:
    if old is None or new.shardings:
        return new
    first = old.value if old.first is None else old.first
    return new.model_copy(update={"first": None if first == new.value else first})


@dataclass
class Accepted:
    """What became of one result's baselines."""

    written: bool = False
    losses: list[str] = field(default_factory=list)
    """What they were held to before, and no longer are."""


def accept(store: BaselineStore, results: Sequence[BenchmarkResult]) -> dict[str, Accepted]:
    """By test id. Each file is read and written once, however many results it takes."""
    outcomes = {result.id: Accepted() for result in results}

    def revise(old: Entry | None, result: BenchmarkResult, kind: Kind) -> Entry | None:
        new = revised(old, result, kind)
        if new is not None and new != old:
            outcomes[result.id].written = True
            outcomes[result.id].losses += _losses(old, new, result.platform, kind) if old else []
        return new

    by_file: dict[tuple[Kind, Platform], dict[str, Revision]] = defaultdict(dict)
    for result in results:
        for kind in KINDS:
            if not result.overflow:
                revision = partial(revise, result=result, kind=kind)
                by_file[kind, key_platform(kind, result.platform)][result.id] = revision
    for (kind, platform), revisions in by_file.items():
        store.revise(kind, platform, revisions)
    return outcomes


def _losses(old: Entry, new: Entry, platform: Platform, kind: Kind) -> Iterator[str]:
    if changes := Identity.of(old, platform, kind).differences(Identity.of(new, platform, kind)):
        yield f"its {kind} of another workload were removed ({'; '.join(changes)})"
        return
    for name in new.unstable.keys() - old.unstable.keys():
        yield f"{name} no longer repeats, so it now fails only at twice the most that was seen"
    for name in new.not_taken:
        if name not in old.not_taken:
            yield f"{name} was not taken; its figure is kept, and checks pass without it"
