"""Updating baselines from results, and treating an updated baseline as a waiver.

In a paired run, a change that updates its own baseline declares its cost to be intended.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter

from pytest_recbench.gate.allowances import worsening
from pytest_recbench.gate.comparison import Comparison
from pytest_recbench.gate.identity import Identity, explained_by_size, library_changes, size_ratio
from pytest_recbench.gate.policy import Policy, Rules
from pytest_recbench.gate.unchecked import vanished_work
from pytest_recbench.gate.verdicts import judge_count
from pytest_recbench.records.baselines import (
    Baseline,
    BaselineFile,
    Conditions,
    Criteria,
    Entry,
    Reading,
    metric_of,
    metrics_of,
)
from pytest_recbench.records.metrics import KINDS, Kind
from pytest_recbench.records.platform import Platform
from pytest_recbench.records.results import BenchmarkResult, Gap, MetricResult, Waiver
from pytest_recbench.records.store import BaselineStore, Revision, key_platform


def revised(old: Entry | None, result: BenchmarkResult, kind: Kind) -> Entry | None:
    """Return the entry to store for a result, or None if it has no metrics of this kind.

    Unchanged and unmeasured metrics keep their old values, so that small slowdowns accumulate until
    they fail. The comparison is made afresh, as `old` may not be the entry the result saw.

    The counters' entry is also rewritten if the benchmark's code has changed. Later runs are timed
    against the commit that last changed it, so that is how a slower step is accepted.
    """
    new = result.entry().of_kind(kind)
    if not new.metrics:
        return None
    if old is None or any(reading.outdated for reading in old.metrics.values()):
        return new
    if Identity.of(old, result.platform, kind).differences(Identity.of(new, result.platform, kind)):
        return new
    if size_ratio(old, new) != 1:
        return new
    rules = Rules(result.tolerance, policy=Policy(updating=True))
    baseline = Baseline(old, key_platform(kind, result.platform))
    comparison = Comparison(new, result.platform, {kind: baseline}, rules)
    replaced = {
        name: _successor(old.metrics.get(name), new.metrics[name])
        for name, metric in comparison.metrics.items()
        if (name in old.metrics and comparison.other_environment(name)) or _has_moved(name, metric)
    }
    entry = old.model_copy(
        update={
            "metrics": {**old.metrics, **replaced},
            "not_taken": _not_taken(old, result),
            "profile": None if "step_time" in replaced else old.profile,
        }
    )
    is_edited = kind == "counters" and (result.code_changed or old.criteria != new.criteria)
    if entry == old and not (is_edited or library_changes(old, new)):
        return old
    metrics = {
        name: _with_current_sites(one, new.metrics.get(name)) for name, one in entry.metrics.items()
    }
    return entry.model_copy(update={**new.conditions(), "metrics": metrics})


def _with_current_sites(kept: Reading, new: Reading | None) -> Reading:
    """Return the kept reading, with the new one's call sites if their counts are equal."""
    if new and new.sites and new.value == kept.value:
        return kept.model_copy(update={"sites": new.sites})
    return kept


def _not_taken(old: Entry, result: BenchmarkResult) -> list[str]:
    """Return the metrics that are gated by default, and that the result lacks.

    Others, such as `gc_time`, come and go. If a test's settings name one, its absence keeps failing
    until they no longer do.
    """
    gated = [name for name, metric in metrics_of(old.metrics).items() if metric.gated]
    return [name for name in gated if name not in result.metrics]


def _has_moved(name: str, metric: MetricResult) -> bool:
    if metric.verdict != "inconclusive":
        return metric.verdict != "unchanged"
    return metric_of(name, metric).worsening(metric.change or 0.0) > metric.tolerance


def _successor(old: Reading | None, new: Reading) -> Reading:
    """Return the new reading, with the value of the first baseline carried over."""
    if old is None or new.shardings:
        return new
    first = old.value if old.first is None else old.first
    return new.model_copy(update={"first": None if first == new.value else first})


@dataclass
class Accepted:
    """What an update did to one result's baselines."""

    written: bool = False
    losses: list[str] = field(default_factory=list)
    """Messages about stored figures that are no longer checked."""


def accept(store: BaselineStore, results: Sequence[BenchmarkResult]) -> dict[str, Accepted]:
    """Store the results as baselines, and return what changed, by test id.

    Each file is read and written once, however many results go into it.
    """
    outcomes = {result.id: Accepted() for result in results}
    commits: dict[str, str | None] = {}

    def revise(old: Entry | None, result: BenchmarkResult, kind: Kind) -> Entry | None:
        new = revised(old, result, kind)
        # Stored times are trusted only while they name the same commit as the counters do.
        if new and new.commit != (commit := commits.setdefault(result.id, new.commit)):
            new = new.model_copy(update={"commit": commit})
        if new is not None and new != old:
            outcomes[result.id].written = True
            outcomes[result.id].losses += _losses(old, new, result.platform, kind) if old else []
        return new

    by_file: dict[tuple[Kind, Platform], dict[str, Revision]] = defaultdict(dict)
    for kind in KINDS:
        for result in results:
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
    for name in new.not_taken:
        if name not in old.not_taken:
            yield f"{name} was not taken; its figure is kept, and checks pass without it"


@dataclass(frozen=True)
class ChangedFile:
    """A baseline file as the paired revision has it, and as it is now."""

    name: str
    old: BaselineFile
    new: BaselineFile | None


@dataclass(frozen=True)
class UpdatedBaseline:
    """Allows one test's metrics to move as far as its baseline has, and no further."""

    waiver: Waiver
    kind: Kind
    old: Entry
    new: Entry
    is_new_workload: bool
    """Whether the update changed the workload, to the one that is being run."""

    def covers_change(self, name: str, metric: MetricResult) -> bool:
        if not self._has_moved(name):
            return False
        old, new = self.old.metrics[name], self.new.metrics[name]
        definition = metric_of(name, metric)
        if metric.shardings:
            return metric.shardings == new.shardings
        if definition.exact:
            is_own = metric.tolerance != definition.default_tolerance
            rules = Rules({name: metric.tolerance} if is_own else {})
            counted = judge_count(definition, new, metric.reading(), rules)
            return counted.verdict != "regressed"
        # Stored times drift with the machine, so only their ratio carries over, and roughly.
        ratio = new.value / old.value if old.value else 1.0
        ratio /= explained_by_size(definition, ratio, size_ratio(self.old, self.new))
        recorded = definition.worsening(ratio - 1)
        return 1 + worsening(name, metric) <= (1 + recorded) * (1 + 2 * metric.tolerance)

    def covers_gap(self, name: str, gap: Gap, *, taken: bool) -> bool:
        if taken:
            is_recorded = self.is_new_workload or bool(vanished_work(self.old, self.new))
        else:
            is_recorded = name in self.new.not_taken and name not in self.old.not_taken
        return gap == "missing" and is_recorded

    def sets(self, criteria: Criteria | None) -> bool:
        return self.old.criteria != self.new.criteria == criteria

    def _has_moved(self, name: str) -> bool:
        old, new = self.old.metrics.get(name), self.new.metrics.get(name)
        figures = attrgetter("value", "by_rank", "costly_by_rank", "shardings")
        return bool(old and new and figures(old) != figures(new))


def updated_baselines(
    files: Sequence[ChangedFile], ids: tuple[str, str], conditions: Conditions, platform: Platform
) -> Iterator[UpdatedBaseline]:
    """Yield one test's updated baselines. `ids` are its id in the revision and its current id."""
    for file in files:
        kind, recorded_on = file.old.kind, file.old.platform
        old = file.old.benchmarks.get(ids[0])
        new = file.new.benchmarks.get(ids[1]) if file.new else None
        if old and new and old != new and recorded_on == key_platform(kind, platform):
            was, now, of_this_run = (
                Identity.of(one, platform, kind) for one in (old, new, conditions)
            )
            waiver = Waiver(text="an updated baseline", source=file.name)
            yield UpdatedBaseline(waiver, kind, old, new, was != now == of_this_run)
