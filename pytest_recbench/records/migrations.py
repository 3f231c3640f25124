"""Format 1, as JSON data: reading its files, and keeping its fields in reports.

Format 1 holds a sharding plan as sentences, each activity of a profile as a list, and what a run
was compared with as a bare name. Baselines are migrated when they are read. A report keeps those
fields beside the named ones, because programs read them, and so is still of format 1.
"""

import re
from collections.abc import Iterator
from typing import Any

from pytest_recbench.ids import case_of
from pytest_recbench.records.baselines import BASELINE_FORMAT
from pytest_recbench.records.plans import TableSharding
from pytest_recbench.records.profiles import Activity
from pytest_recbench.records.results import BASELINES
from pytest_recbench.redaction import MASK, learn_arguments

_ACTIVITY_FIELDS = (
    *("kind", "phase", "name", "place", "code"),
    *("seconds", "calls", "allocated", "kept", "rank", "operators"),
)
_TABLE = re.compile(r"(\w+), (\w+)(?:, (\d+) shards)?(?:, ranks? ([\d, -]+))?")
_MOST_RANKS = 2**20


def upgrade(data: dict[str, Any]) -> None:
    """Turn a baseline file or a report, in place, into what this release's models take."""
    is_report = "kind" not in data
    _mask_credentials(data)
    for entry in _entries(data):
        for reading in entry["metrics"].values():
            if tables := reading.pop("tables", None):
                reading.setdefault("shardings", {name: _table(t) for name, t in tables.items()})
        profile = entry.get("profile") or {}
        if "activities" in profile:
            profile.setdefault("breakdown", [_activity(row) for row in profile.pop("activities")])
        if is_report and "against" in entry:
            name = entry.pop("against")
            kind = "baselines" if name == BASELINES.name else "revision"
            entry.setdefault("compared_with", {"kind": kind, "name": name})
    if not is_report:
        data["format"] = BASELINE_FORMAT


def _mask_credentials(data: dict[str, Any]) -> None:
    """Released formats hold a script's arguments as text, also in ids and in lines of code."""
    arguments = [entry.get("settings", {}).get("args") for entry in _entries(data)]
    benchmarks = data["benchmarks"]
    ids = benchmarks if isinstance(benchmarks, dict) else [one["id"] for one in benchmarks]
    arguments += [[case_of(test_id)] for test_id in ids]
    found = {one for words in arguments if words for one in learn_arguments(list(map(str, words)))}

    def masked(value: Any) -> Any:
        if isinstance(value, dict):
            keys = list(map(masked, value))
            # Two ids that differ only in a credential both stay.
            keys = keys if len(set(keys)) == len(keys) else list(value)
            return dict(zip(keys, map(masked, value.values()), strict=True))
        if isinstance(value, list):
            return list(map(masked, value))
        return pattern.sub(MASK, value) if isinstance(value, str) else value

    if found:
        words = "|".join(map(re.escape, sorted(found, key=len, reverse=True)))
        pattern = re.compile(rf"(?<=[+=:/\[\s'\"])({words})(?![\w.])")
        data.update(masked(data))


def add_released_fields(report: dict[str, Any]) -> None:
    for result in _entries(report):
        result["against"] = result["compared_with"]["name"]
        for reading in result["metrics"].values():
            shardings = reading.get("shardings", {})
            reading["tables"] = {name: str(TableSharding(**one)) for name, one in shardings.items()}
        if profile := result.get("profile"):
            profile["activities"] = [_row(Activity(**one)) for one in profile["breakdown"]]


def _entries(data: dict[str, Any]) -> Iterator[dict[str, Any]]:
    benchmarks = data["benchmarks"]
    yield from benchmarks.values() if isinstance(benchmarks, dict) else benchmarks


def _table(text: str) -> dict[str, Any]:
    """From a sentence such as 'column_wise, fused, 8 shards, ranks 0, 2-4'."""
    match = _TABLE.fullmatch(text)
    if match is None:
        raise ValueError(f"{text!r} is not a table's sharding")
    sharding, kernel, shards, spans = match.groups()
    ranks: list[int] = []
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", spans or ""):
        if int(last or first) > _MOST_RANKS:
            raise ValueError(f"{text!r} names a rank that no job has")
        ranks += range(int(first), int(last or first) + 1)
    return {"sharding": sharding, "kernel": kernel, "ranks": ranks, "shards": shards or len(ranks)}


def _activity(row: list[Any]) -> dict[str, Any]:
    activity = dict(zip(_ACTIVITY_FIELDS, row, strict=True))
    return {**activity, "operators": dict(activity["operators"])}


def _row(activity: Activity) -> list[Any]:
    values = {**dict(activity), "operators": [list(pair) for pair in activity.operators.items()]}
    return [values[name] for name in _ACTIVITY_FIELDS]
