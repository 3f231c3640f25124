"""When two runs are of the same workload on the same platform."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from pytest_recbench.records.baselines import Conditions
from pytest_recbench.records.device_types import DeviceKind
from pytest_recbench.records.files import whole_numbers
from pytest_recbench.records.metrics import Kind
from pytest_recbench.records.platform import Platform
from pytest_recbench.settings.vocabulary import complete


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
