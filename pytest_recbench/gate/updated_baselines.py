"""In a paired run, a baseline that the change itself has updated says that it is intended."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from pytest_recbench.gate.allowances import worsening
from pytest_recbench.gate.counted import judge_count
from pytest_recbench.gate.differences import explained_by_size, size_ratio
from pytest_recbench.gate.gaps import vanished_work
from pytest_recbench.gate.identity import Identity
from pytest_recbench.gate.policy import Rules
from pytest_recbench.records.account import Permission
from pytest_recbench.records.baselines import BaselineFile, Conditions, Criteria, Entry, metric_of
from pytest_recbench.records.metrics import Kind
from pytest_recbench.records.platform import Platform
from pytest_recbench.records.results import Gap, MetricResult
from pytest_recbench.records.store import key_platform


@dataclass(frozen=True)
class ChangedFile:
    """A baseline file as the paired revision has it, and as it is now."""

    name: str
    old: BaselineFile
    new: BaselineFile | None


@dataclass(frozen=True)
class UpdatedBaseline:
    """Allows one test's metrics to move as far as its baseline has, and no further."""

    permission: Permission
    kind: Kind
    old: Entry
    new: Entry
    is_new_workload: bool
    """Whether the update has recorded another workload, and the one that now runs."""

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
    """Yield the updates of one test. `ids` are the revision's for it, and today's."""
    for file in files:
        kind, recorded_on = file.old.kind, file.old.platform
        old = file.old.benchmarks.get(ids[0])
        new = file.new.benchmarks.get(ids[1]) if file.new else None
        if old and new and old != new and recorded_on == key_platform(kind, platform):
            was, now, ours = (Identity.of(one, platform, kind) for one in (old, new, conditions))
            permission = Permission(text="an updated baseline", source=file.name)
            yield UpdatedBaseline(permission, kind, old, new, was != now == ours)
