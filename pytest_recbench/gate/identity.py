"""When two runs are of the same workload on the same platform.

What differs between two runs of a benchmark.
"""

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
    """What is equal throughout a series of the history, and throughout a baseline's entry."""

    platform: Platform
    workload: str
    """As canonical JSON, so that identities can be the keys of a dict."""

    @classmethod
    def of(cls, conditions: Conditions, platform: Platform, kind: Kind) -> "Identity":
        if kind == "counters":
            platform = platform.for_counters().model_copy(update={"gpu": None})
        # A setting at its default is left out, so a run from before it existed is the same run.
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
        """In words. On another platform the workload's are left out, since its defaults differ."""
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

    Time goes by the sample. Any other cost has changed only as far as it has both per step and
    per sample, since some grow with the batch and some do not.
    """
    if not metric.per_step:
        return 1.0
    return size if metric.timed else median([1.0, size, ratio])


def library_changes(old: Conditions, new: Conditions) -> list[str]:
    return version_changes(old, new, LIBRARIES)


def version_changes(old: Conditions, new: Conditions, names: tuple[str, ...]) -> list[str]:
    """The part after `+` only names the build: 2.13.0+cpu runs the same operators as 2.13.0."""
    return [
        f"{name} {old.versions[name]} → {new.versions[name]}"
        for name in names
        if name in old.versions
        and name in new.versions
        and old.versions[name].partition("+")[0] != new.versions[name].partition("+")[0]
    ]


def plan_differences(old: Reading, new: Reading) -> list[str]:
    """A new table that is laid out like a removed one counts as renamed."""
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
    """A counter's parts that moved, largest first. Collectives show calls and bytes together."""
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
