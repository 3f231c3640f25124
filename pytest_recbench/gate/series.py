"""A history folder: one report for each run, so that merging two folders never conflicts."""

import secrets
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from pytest_recbench.errors import RecbenchError
from pytest_recbench.gate.identity import Identity
from pytest_recbench.records.baselines import metric_of, metrics_of
from pytest_recbench.records.files import parse_file, read_json, write_file
from pytest_recbench.records.metrics import METRICS, Metric
from pytest_recbench.records.results import BenchmarkResult, Report


@dataclass(frozen=True)
class SeriesKey:
    """Runs are one series if they are of the same workload on the same platform."""

    id: str
    metric: str
    identity: Identity | None
    """None for a run of pytest-benchmark, which only `platform` describes."""
    platform: str
    exact: bool = False
    definition: Metric = METRICS["step_time"]

    @classmethod
    def of(cls, result: BenchmarkResult, name: str) -> "SeriesKey":
        metric = metric_of(name, result.metrics.get(name))
        identity = Identity.of(result, result.platform, metric.kind)
        platform = result.platform.for_counters() if metric.follows_gpu else identity.platform
        exact = platform.repeats(metric)
        return cls(result.id, name, identity, str(platform), exact, metric)


@dataclass(frozen=True)
class Point:
    time: datetime
    commit: str
    value: float
    versions: Mapping[str, str]
    gated: bool = True


History = dict[SeriesKey, list[Point]]


def append_run(folder: Path, report: Report) -> None:
    assert report.time is not None
    # Neither profiles nor tracebacks, which may show variables, belong in a folder that is kept.
    slim = [
        result.model_copy(update={"profile": None, "error": None}) for result in report.benchmarks
    ]
    name = f"{report.time:%Y%m%dT%H%M%S}-{secrets.token_hex(3)}.json"
    write_file(
        folder / name, report.model_copy(update={"benchmarks": slim, "no_result": {}}), compact=True
    )


def read_history(paths: Sequence[Path]) -> History:
    history: dict[SeriesKey, dict[datetime, Point]] = defaultdict(dict)
    for path in paths:
        for file in sorted(path.rglob("[!.]*.json")) if path.is_dir() else [path]:
            for key, point in _points(file):
                history[key][point.time] = point  # a run that is there twice counts once
    return {key: [points[time] for time in sorted(points)] for key, points in history.items()}


def _points(file: Path) -> Iterator[tuple[SeriesKey, Point]]:
    data = read_json(file)
    if isinstance(data, dict) and "machine_info" in data:
        try:
            yield from _from_pytest_benchmark(data)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise RecbenchError(f"{file} is a damaged run of pytest-benchmark: {error!r}") from None
        return
    report = parse_file(file, data)
    if not isinstance(report, Report) or report.time is None:
        raise RecbenchError(f"{file} is not the report of a run; move it out of the history")
    for result in report.benchmarks:
        for name in metrics_of(result.metrics):
            metric = result.metrics[name]
            if not metric.shardings:
                commit = result.commit or "no commit"
                point = Point(
                    _aware(report.time), commit, metric.value, result.versions, metric.gated
                )
                yield SeriesKey.of(result, name), point


def _from_pytest_benchmark(data: Mapping[str, Any]) -> Iterator[tuple[SeriesKey, Point]]:
    machine, commit = data["machine_info"], data.get("commit_info") or {}
    processor = (machine.get("cpu") or {}).get("brand_raw") or machine.get("machine")
    platform = f"{processor}, {machine.get('python_implementation')} (pytest-benchmark)"
    time = _aware(datetime.fromisoformat(data["datetime"].replace("Z", "+00:00")))
    name = str(commit.get("id", "no commit"))[:12]
    if commit.get("dirty"):
        name += "-dirty"
    versions = {"python": str(machine.get("python_version"))}
    for benchmark in data["benchmarks"]:
        key = SeriesKey(str(benchmark["fullname"]), "step_time", None, platform)
        yield key, Point(time, name, float(benchmark["stats"]["median"]), versions)


def _aware(time: datetime) -> datetime:
    return time if time.tzinfo else time.replace(tzinfo=timezone.utc)
