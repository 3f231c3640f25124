"""Write runs to a history folder, and read them back as one series for each metric.

Each run is a report in a file of its own, so merging two folders never conflicts.
"""

import contextlib
import secrets
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, ValidationError

from pytest_recbench.errors import RecbenchError
from pytest_recbench.gate.identity import Identity
from pytest_recbench.records.baselines import Conditions, Figure, metric_of
from pytest_recbench.records.files import parse_file, parse_json, read_bytes, write_file
from pytest_recbench.records.metrics import METRICS, Metric
from pytest_recbench.records.platform import Platform
from pytest_recbench.records.results import REPORT_FORMAT, BenchmarkResult, Report


class RunMetric(Figure):
    model_config = ConfigDict(extra="ignore")

    gated: bool

    def as_key(self) -> object:
        """Return what distinguishes a recorded metric from another of the same name."""
        return self.recorded and (self.unit, self.recorded.better, self.recorded.exact)


class RunResult(Conditions):
    model_config = ConfigDict(extra="ignore")

    id: str
    platform: Platform
    metrics: dict[str, RunMetric]

    def as_key(self) -> str:
        """Return text that only results of the same workload on the same platform share."""
        return self.model_dump_json(exclude={"metrics", "commit"})


class HistoryRun(BaseModel):
    """The fields of a report that a history needs, which are about a twentieth of it."""

    format: int
    time: datetime
    benchmarks: list[RunResult]


def read_run(path: Path) -> HistoryRun | dict[str, Any]:
    """Read a report of a history. A run of pytest-benchmark is returned as its data."""
    raw = read_bytes(path)
    with contextlib.suppress(ValidationError):
        if (run := HistoryRun.model_validate_json(raw)).format == REPORT_FORMAT:
            return run
    # The full reader migrates an older report, and says what is wrong with any other file.
    data = parse_json(path, raw)
    if isinstance(data, dict) and "machine_info" in data:
        return data
    report = parse_file(path, data)
    if not isinstance(report, Report) or report.time is None:
        raise RecbenchError(f"{path} is not the report of a run; move it out of the history")
    return HistoryRun.model_validate_json(report.model_dump_json())


@dataclass(frozen=True)
class SeriesKey:
    """Identifies a series: one metric of the same workload on the same platform."""

    id: str
    metric: str
    identity: Identity | None
    """None for a run of pytest-benchmark, which only `platform` describes."""
    platform: str
    exact: bool = False
    definition: Metric = METRICS["step_time"]

    @classmethod
    def of(cls, result: BenchmarkResult | RunResult, name: str) -> "SeriesKey":
        metric = metric_of(name, result.metrics.get(name))
        identity = Identity.of(result, result.platform, metric.kind)
        platform = result.platform.for_counters() if metric.follows_gpu else identity.platform
        exact = platform.repeats(metric)
        return cls(result.id, name, identity, str(platform), exact, metric)


class Point(NamedTuple):
    """One run's value in a series."""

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
    """Read files and folders of runs, and return each series in order of time."""
    history: dict[SeriesKey, dict[datetime, Point]] = defaultdict(dict)
    # Cache each series: a `SeriesKey` is slow to build, and most runs repeat the same keys.
    known: dict[tuple[object, ...], dict[datetime, Point]] = {}
    for path in paths:
        for file in sorted(path.rglob("[!.]*.json")) if path.is_dir() else [path]:
            run = read_run(file)
            if not isinstance(run, HistoryRun):
                for key, point in _from_pytest_benchmark(file, run):
                    history[key][point.time] = point
                continue
            time = _with_timezone(run.time)
            for result in run.benchmarks:
                benchmark, commit = result.as_key(), result.commit or "no commit"
                for name, metric in result.metrics.items():
                    if name == "plan":
                        continue
                    if (same := (benchmark, name, metric.as_key())) not in known:
                        known[same] = history[SeriesKey.of(result, name)]
                    # A run that is there twice counts once.
                    point = Point(time, commit, metric.value, result.versions, metric.gated)
                    known[same][time] = point
    return {key: [points[time] for time in sorted(points)] for key, points in history.items()}


def _from_pytest_benchmark(file: Path, data: Mapping[str, Any]) -> list[tuple[SeriesKey, Point]]:
    try:
        return list(_medians(data))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise RecbenchError(f"{file} is a damaged run of pytest-benchmark: {error!r}") from None


def _medians(data: Mapping[str, Any]) -> Iterator[tuple[SeriesKey, Point]]:
    """Yield the median of each benchmark in a run of pytest-benchmark, as its `step_time`."""
    machine, commit = data["machine_info"], data.get("commit_info") or {}
    processor = (machine.get("cpu") or {}).get("brand_raw") or machine.get("machine")
    platform = f"{processor}, {machine.get('python_implementation')} (pytest-benchmark)"
    time = _with_timezone(datetime.fromisoformat(data["datetime"].replace("Z", "+00:00")))
    name = str(commit.get("id", "no commit"))[:12]
    if commit.get("dirty"):
        name += "-dirty"
    versions = {"python": str(machine.get("python_version"))}
    for benchmark in data["benchmarks"]:
        key = SeriesKey(str(benchmark["fullname"]), "step_time", None, platform)
        yield key, Point(time, name, float(benchmark["stats"]["median"]), versions)


def _with_timezone(time: datetime) -> datetime:
    return time if time.tzinfo else time.replace(tzinfo=timezone.utc)
