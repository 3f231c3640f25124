"""`recbench selftest`: run benchmarks with known answers, to check measuring on this machine."""

import textwrap
from pathlib import Path

from pydantic import BaseModel

from pytest_recbench import stack
from pytest_recbench.child_pytest import scratch_folder
from pytest_recbench.controller.groups.hosts import choose_devices
from pytest_recbench.records.files import write_file
from pytest_recbench.records.results import Report
from pytest_recbench.report.outputs import check_replaceable
from pytest_recbench.report.wording import printable
from pytest_recbench.selftest.answers import Answer, Resolution
from pytest_recbench.selftest.stages import STAGES, Project
from pytest_recbench.units import plural, quantity


class SelfTest(BaseModel):
    """What `--json` writes: enough for someone without the machine to see what went wrong."""

    devices: str
    versions: dict[str, str]
    answers: list[Answer] = []
    resolution: Resolution | None = None
    finished: bool = False
    reports: list[Report] = []
    outputs: list[str] = []


def run(gpus: int | None, cpus: int | None, json_path: Path | None) -> int:
    devices = choose_devices(
        gpus=gpus, cpus=cpus, visible_gpus=stack.visible_gpus, forbidden_by="recbench selftest"
    )
    record = SelfTest(devices=str(devices), versions=stack.versions())
    if json_path:
        check_replaceable(json_path, "--json")
    # Save before starting too, so that a bad path fails before minutes of measuring.
    _save(record, json_path)
    print(f"Checking known answers on {devices}. This takes a few minutes.", flush=True)
    width = max(len(check.name) for stage in STAGES for check in stage.checks)
    with scratch_folder() as folder:
        project = Project(folder, devices)
        record.reports, record.outputs = project.reports, project.outputs
        for stage in STAGES:
            for answer in project.answers(stage):
                record.answers.append(answer)
                outcome = "WRONG" if answer.outcome == "wrong" else answer.outcome
                detail = printable(answer.detail.strip().partition("\n")[0])
                print(f"  {outcome:<7}  {answer.check:<{width}}  {detail}", flush=True)
            _save(record, json_path)
        record.resolution = project.resolution()
    record.finished = True
    _save(record, json_path)
    wrong = sum(answer.outcome == "wrong" for answer in record.answers)
    if wrong:
        attach = f"Attach {json_path}" if json_path else "Run it with --json PATH, and attach that"
        print(f"\n{plural(wrong, 'wrong answer')}. {attach} to a bug report.")
    if record.resolution:
        print(_describe(record.resolution))
    return int(wrong > 0)


def _save(record: SelfTest, path: Path | None) -> None:
    if path:
        write_file(path, record)


def _describe(resolution: Resolution) -> str:
    lines = [
        f"\nThe smallest slowdown that this machine resolved is about {resolution.slowdown:.1%}, "
        f"in {quantity(resolution.seconds, 's')} of paired steps.",
        "To sharpen it:",
    ]
    for advice in resolution.advice:
        lines += textwrap.wrap(printable(advice), 100, initial_indent="- ", subsequent_indent="  ")
    return "\n".join(lines)
