"""Upgrade the files of earlier releases. No other module knows their formats."""

import copy
import re
from collections.abc import Iterator
from statistics import median
from typing import Any

from pytest_recbench.ids import case_of
from pytest_recbench.records.baselines import BASELINE_FORMAT, Figure, Stalls, metric_of
from pytest_recbench.records.counts import CONFIG_SUFFIXES
from pytest_recbench.records.metrics import METRICS
from pytest_recbench.records.results import BASELINES, GONE, REPORT_FORMAT
from pytest_recbench.redaction import MASK, learn_arguments

_ACTIVITY_FIELDS = (
    *("kind", "phase", "name", "place", "code"),
    *("seconds", "calls", "allocated", "kept", "rank", "operators"),
)
_TABLE = re.compile(r"(\w+), (\w+)(?:, (\d+) shards)?(?:, ranks? ([\d, -]+))?")
_MAX_RANK = 2**20
_ADDED_COUNTERS = ("child_retained_bytes", "peak_tensor_bytes")
_CHANGED_ON_GPUS = {"host_reads", "peak_memory", "algorithm_bandwidth", "bus_bandwidth"}
"""Metrics whose meaning on GPUs differs from that in format 2.

Format 2 counted no synchronizations or CUDA graph pools, and took bandwidths over `step_time`.
"""


def upgrade(data: dict[str, Any]) -> None:
    """Turn a baseline file or a report, in place, into today's format. No figure is lost."""
    is_report = "kind" not in data
    newest = REPORT_FORMAT if is_report else BASELINE_FORMAT
    if data["format"] == newest:
        return
    _mask_credentials(data)
    for entry in _entries(data):
        # An update kept the entries that it did not touch, so each carries its own version.
        platform = entry.get("platform") or data["platform"]
        if entry.pop("instruments", 1) == 1:
            _mark_outdated(entry, platform)
        elif platform["device"] == "cuda" and not platform.get("simulated"):
            for name in _CHANGED_ON_GPUS & entry["metrics"].keys():
                entry["metrics"][name]["outdated"] = True
        _convert_to_named_fields(entry)
        _retire_fields(entry)
        if is_report:
            _merge_gaps(entry)
            _infer_tolerance(entry)
        elif data["kind"] == "counters":
            _retire_unstable(entry)
        if platform.get("simulated") and not is_report:
            _retire_predictions(entry)
        if name := entry.pop("against", None):
            kind = "baselines" if name == BASELINES.name else "revision"
            entry.setdefault("compared_with", {"kind": kind, "name": name})
            data["compared_with"] = data.get("compared_with") or entry["compared_with"]
    for test_id in data.get("orphans", ()):
        data.setdefault("missing", {}).setdefault(test_id, {"reason": GONE})
    data["format"] = newest


def upgrade_graph(data: dict[str, Any]) -> None:
    """Upgrade a stored simulation graph in place."""
    if isinstance(conditions := data.get("conditions"), dict):
        conditions.pop("instruments", None)


def _mark_outdated(entry: dict[str, Any], platform: dict[str, Any]) -> None:
    """Mark the first release's figures that mean something else today.

    Its times and memory left out garbage collection, loaders, child processes and other streams.
    It counted fewer kinds of host read, and did not tell views from other operators.
    """
    for name, reading in entry["metrics"].items():
        is_measured = not (METRICS[name].exact or platform.get("simulated"))
        reading["outdated"] = is_measured or name in ("host_reads", "ops")


def _convert_to_named_fields(entry: dict[str, Any]) -> None:
    """Give named fields to a plan stored as sentences and to activities stored as lists."""
    for reading in entry["metrics"].values():
        if tables := reading.pop("tables", None):
            reading.setdefault("shardings", {name: _table(text) for name, text in tables.items()})
        # Drop the text of a config file's line, which may hold a script's arguments.
        for line in filter(None, (site.get("line") for site in reading.get("sites", ()))):
            line["code"] = "" if line["file"].endswith(CONFIG_SUFFIXES) else line.get("code", "")
    profile = entry.get("profile") or {}
    if "activities" in profile:
        profile.setdefault("breakdown", [_activity(row) for row in profile.pop("activities")])


def _retire_fields(entry: dict[str, Any]) -> None:
    """Move fields that only earlier estimators read to `retired`, and derive the current ones."""
    (entry.get("timing") or {}).pop("settled", None)  # A result's notes say the same.
    for name, reading in entry["metrics"].items():
        names = ["drift", "work", "in_graph", "raw_change", "stalls"]
        names += ["leftovers"] if name == "setup_time" else []
        found = {field: reading.pop(field, None) for field in names}
        retired = reading["retired"] = {
            field: one for field, one in found.items() if one is not None
        }
        reading["reused"] = bool(retired.get("leftovers"))
        if stalls := retired.get("stalls"):
            reading["stalls"] = {k: stalls[k] for k in Stalls.model_fields if k in stalls}
        if reading.get("by_pass") and (costly := reading.get("costly_by_rank")):
            retired["by_pass"] = reading["by_pass"]  # These included the views.
            share = max(costly) / reading["value"]
            reading["by_pass"] = [share * value for value in retired["by_pass"]]
        if name == "step_time":
            reading["sample"] = reading.get("launches", [])
            if seconds := retired.get("drift", {}).get("seconds"):
                reading["calibration"] = median(seconds)


def _merge_gaps(result: dict[str, Any]) -> None:
    """Map the seven old reasons why a metric went unchecked onto the three values of `Gap`."""
    retired = {
        "unstable_most": result.pop("unstable_most", None),
        "unchecked": result.get("unchecked"),
    }
    result["retired"] = {
        name: copy.deepcopy(one) for name, one in retired.items() if one is not None
    }
    for unchecked in result.get("unchecked", {}).values():
        if not unchecked.pop("expected", False) and unchecked["gap"] == "unstable":
            unchecked["gap"] = "excused"
        elif unchecked["gap"] not in ("new", "excused"):
            unchecked["gap"] = "missing"


def _infer_tolerance(result: dict[str, Any]) -> None:
    """Infer the `tolerance` setting, which old reports lack, from each metric's tolerance."""
    result["tolerance"] = {}
    for name, found in result["metrics"].items():
        metric = metric_of(
            name, Figure(value=0, unit=found["unit"], recorded=found.get("recorded"))
        )
        if found["gated"] if metric.on_request else found["tolerance"] != metric.default_tolerance:
            result["tolerance"][name] = found["tolerance"]


def _retire_unstable(entry: dict[str, Any]) -> None:
    """Mark as not taken the counters that an old baseline has no reading for.

    Those are the counters that varied, which left no sample, and two that were not counted at all.
    """
    fields = ("unstable", "unstable_most")
    entry["retired"] = {name: one for name in fields if (one := entry.pop(name, None))}
    unstable = entry["retired"].get("unstable", {})
    entry["not_taken"] = [*entry.get("not_taken", ()), *unstable, *_ADDED_COUNTERS]


def _retire_predictions(entry: dict[str, Any]) -> None:
    """Keep an old simulation's counters gating, and excuse its predictions until an update.

    The digest of its hardware covered the cost model of that release, so it matches none of today.
    """
    settings = entry.get("settings", {})
    entry.setdefault("retired", {})["settings"] = dict(settings)
    settings.pop("hardware", None)
    for name, reading in entry["metrics"].items():
        if name in METRICS and not METRICS[name].exact:
            reading["outdated"] = True
            entry.setdefault("not_taken", []).append(name)


def _mask_credentials(data: dict[str, Any]) -> None:
    """Mask credentials from a script's arguments, which old formats hold as plain text.

    They also appear in test ids and in lines of code.
    """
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


def _entries(data: dict[str, Any]) -> Iterator[dict[str, Any]]:
    benchmarks = data["benchmarks"]
    yield from benchmarks.values() if isinstance(benchmarks, dict) else benchmarks


def _table(text: str) -> dict[str, Any]:
    """Parse a table's sharding from text such as 'column_wise, fused, 8 shards, ranks 0, 2-4'."""
    match = _TABLE.fullmatch(text)
    if match is None:
        raise ValueError(f"{text!r} is not a table's sharding")
    sharding, kernel, shards, spans = match.groups()
    ranks: list[int] = []
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", spans or ""):
        if int(last or first) > _MAX_RANK:
            raise ValueError(f"{text!r} names a rank that no job has")
        ranks += range(int(first), int(last or first) + 1)
    return {"sharding": sharding, "kernel": kernel, "ranks": ranks, "shards": shards or len(ranks)}


def _activity(row: list[Any]) -> dict[str, Any]:
    activity = dict(zip(_ACTIVITY_FIELDS, row, strict=True))
    return {**activity, "operators": dict(activity["operators"])}
