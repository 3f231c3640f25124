"""Reading only what a history needs of a report, which is a twentieth of it."""

import contextlib
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from pytest_recbench.errors import RecbenchError
from pytest_recbench.records.baselines import Conditions, Figure
from pytest_recbench.records.files import parse_file, parse_json, read_bytes
from pytest_recbench.records.platform import Platform
from pytest_recbench.records.results import REPORT_FORMAT, Report


class RunMetric(Figure):
    model_config = ConfigDict(extra="ignore")

    gated: bool

    def as_key(self) -> object:
        """What tells a recorded metric from another of the same name."""
        return self.recorded and (self.unit, self.recorded.better, self.recorded.exact)


class RunResult(Conditions):
    model_config = ConfigDict(extra="ignore")

    id: str
    platform: Platform
    metrics: dict[str, RunMetric]

    def as_key(self) -> str:
        """Text that is equal for the same workload on the same platform."""
        fields = {"id", "platform", "settings", "samples", "workload", "method"}
        return self.model_dump_json(include=fields)


class Run(BaseModel):
    format: int
    time: datetime
    benchmarks: list[RunResult]


def read_run(path: Path) -> Run | dict[str, Any]:
    """Read a report of a history. A run of pytest-benchmark is returned as its data."""
    raw = read_bytes(path)
    with contextlib.suppress(ValidationError):
        if (run := Run.model_validate_json(raw)).format == REPORT_FORMAT:
            return run
    # The full reader migrates an older report, and says what is wrong with any other file.
    data = parse_json(path, raw)
    if isinstance(data, dict) and "machine_info" in data:
        return data
    report = parse_file(path, data)
    if not isinstance(report, Report) or report.time is None:
        raise RecbenchError(f"{path} is not the report of a run; move it out of the history")
    return Run.model_validate_json(report.model_dump_json())
