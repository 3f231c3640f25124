"""Whether two runs have the same workload and platform, and what differs between them."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from statistics import median
from typing import Any

from pytest_recbench.records.baselines import Conditions, Reading
from pytest_recbench.records.files import whole_numbers
from pytest_recbench.records.metrics import Kind, Metric
from pytest_recbench.records.platform import DeviceKind, Platform
from pytest_recbench.settings.vocabulary import complete
from pytest_recbench.stack import LIBRARIES
from pytest_recbench.units import quantity

_SHOWN = 4


@dataclass(frozen=True)
class Identity:
    """The platform and workload, which must be equal for readings to be comparable.

    A baseline's entry has one identity, and so does a series of the history.
    """

    platform: Platform
    workload: str
    """The workload as canonical JSON, so that identities are hashable."""

    @classmethod
    def of(cls, conditions: Conditions, platform: Platform, kind: Kind) -> "Identity":
        if kind == "counters":
            platform = platform.for_counters().model_copy(update={"gpu": None})
        # Settings at their defaults are left out, so adding a setting keeps old runs comparable.
        defaults = _defaults(platform.device)
        settings = {
            name: value
            for name, value in conditions.settings.items()
            if value != defaults.get(name)
        }
        workload = {
            "settings": settings,
            "arguments": {"samples": conditions.samples, "measuring method": conditions.method},
            "own": {
                name: value for name, value in conditions.workload.items() if value is not None
            },
        }
        return cls(platform, json.dumps(whole_numbers(workload), sort_keys=True))

    def differences(self, current: "Identity") -> list[str]:
        """Describe the differences. Across platforms, list only those, since defaults differ."""
        if self.platform != current.platform:
            return self.platform.differences(current.platform)
        old, new = json.loads(self.workload), json.loads(current.workload)
        defaults = _defaults(self.platform.device)
        return [
            *_changes({**defaults, **old["settings"]}, {**defaults, **new["settings"]}),
            *_changes(old["arguments"], new["arguments"]),
            *_changes(old["own"], new["own"]),
        ]


@cache
def _defaults(device: DeviceKind) -> Mapping[str, Any]:
    return complete({}, device).model_dump(mode="json")


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [
        f"{name} {old.get(name, 'unset')} → {new.get(name, 'unset')}"
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    ]


def size_ratio(old: Conditions, new: Conditions) -> float:
    """Return how many times as many samples a step takes now, as far as that is known."""
    if old.samples and new.samples:
        return new.samples / old.samples
    if old.batches and new.batches and old.batches.count != new.batches.count:
        return new.batches.rows / old.batches.rows
    return 1.0


def explained_by_size(metric: Metric, ratio: float, size: float) -> float:
    """Return the part of a metric's `ratio` that is due to a step of `size` times the samples.

    Time is compared per sample. Other costs may or may not grow with the batch, so they count as
    changed only as far as they have changed both per step and per sample.
    """
    if not metric.per_step:
        return 1.0
    return size if metric.timed else median([1.0, size, ratio])


def library_changes(old: Conditions, new: Conditions) -> list[str]:
    return version_changes(old, new, LIBRARIES)


def version_changes(old: Conditions, new: Conditions, names: tuple[str, ...]) -> list[str]:
    """Describe the changed versions among `names`, ignoring build suffixes such as `+cpu`."""
    return [
        f"{name} {old.versions[name]} → {new.versions[name]}"
        for name in names
        if name in old.versions
        and name in new.versions
        and old.versions[name].partition("+")[0] != new.versions[name].partition("+")[0]
    ]


def plan_differences(old: Reading, new: Reading) -> list[str]:
    """Describe the tables whose sharding changed.

    A new table that is sharded like a removed one counts as renamed, and is left out.
    """
    before, after = dict(old.shardings), dict(new.shardings)
    gone = defaultdict(list)
    for table in before.keys() - after.keys():
        gone[str(before[table])].append(table)
    for table in sorted(after.keys() - before.keys()):
        if twins := gone[str(after[table])]:
            twins.sort()
            del before[twins.pop(0)], after[table]
    return _shorten(
        [
            f"{table}: {before.get(table, 'absent')} → {after.get(table, 'absent')}"
            for table in {**before, **after}
            if before.get(table) != after.get(table)
        ]
    )


def part_differences(
    name: str, old: Mapping[str, Reading], new: Mapping[str, Reading]
) -> list[str]:
    """Describe a counter's changed parts, largest first. Collectives show both calls and bytes."""
    growth, free = _growth(old[name], new[name]), {*old[name].free, *new[name].free}
    parts = sorted(
        filter(growth.get, growth), key=lambda part: (part in free, -abs(growth[part]), part)
    )
    both = {"collective_calls", "collective_bytes"}
    if name in both and both <= old.keys() & new.keys():
        sent = _growth(old["collective_bytes"], new["collective_bytes"])
        lines = [
            _moved(part, old["collective_calls"], new["collective_calls"])
            + f", {'-' if sent.get(part, 0) < 0 else '+'}{quantity(abs(sent.get(part, 0)), 'B')}"
            for part in parts
        ]
    else:
        lines = [_moved(part, old[name], new[name]) for part in parts]
    return _shorten(lines)


def _growth(old: Reading, new: Reading) -> dict[str, float]:
    return {p: new.parts.get(p, 0) - old.parts.get(p, 0) for p in {**old.parts, **new.parts}}


def _moved(part: str, old: Reading, new: Reading) -> str:
    before, after = (quantity(side.parts.get(part, 0), new.unit) for side in (old, new))
    suffix = f" {new.unit}" if new.unit in ("calls", "reads") else ""
    return f"{part} {before} → {after}{suffix}"


def _shorten(lines: list[str]) -> list[str]:
    return (
        lines if len(lines) <= _SHOWN + 1 else [*lines[:_SHOWN], f"and {len(lines) - _SHOWN} more"]
    )
