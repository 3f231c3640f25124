"""Time each `recbench` command that reads results, at a usual size and at ten times that.

    python scripts/commands.py [--keep DIR]

The results of a real, profiled run are repeated. Each run of the history has ten of them, with 2%
of noise on the step time.
"""

import argparse
import itertools
import random
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

from scratch import TIMEOUT, scratch_project

from pytest_recbench.history.runs import append_run
from pytest_recbench.records.files import read_file, write_file

SIZES = (100, 1000)
TESTS = """
import pytest

@pytest.mark.recbench(model=["dlrm", "deepfm"], sharding=["table_wise", "row_wise"])
def test_train(recbench, train_step):
    recbench(train_step)
"""
COMMANDS = {
    "`report --html`": "report many.json --html page.html",
    "`report --markdown --csv`": "report many.json --markdown a.md --csv a.csv",
    "`show`": "show many.json",
    "`accept`": "accept many.json --baselines baselines",
    "`compare`": "compare baselines many.json",
    "`history`": "history history",
    "`report --html --history`": "report ten.json --html ten.html --history history",
}


def repeated(report, count):
    results = zip(range(count), itertools.cycle(report.benchmarks))
    renamed = [one.model_copy(update={"id": f"test_it.py::test[{n}]"}) for n, one in results]
    return report.model_copy(update={"benchmarks": renamed, "versus": []})


def with_noise(result, generator):
    step = result.metrics["step_time"]
    step = step.model_copy(update={"value": step.value * generator.gauss(1, 0.02), "gated": True})
    return result.model_copy(update={"metrics": {**result.metrics, "step_time": step}})


def prepare(folder, report, size):
    ten, generator = repeated(report, 10), random.Random(0)
    write_file(folder / "many.json", repeated(report, size))
    write_file(folder / "ten.json", ten)
    for run in range(size):
        results = [with_noise(one, generator) for one in ten.benchmarks]
        changes = {"benchmarks": results, "time": report.time + timedelta(hours=run)}
        append_run(folder / "history", ten.model_copy(update=changes))


def seconds(folder, arguments):
    command, start = [sys.executable, "-m", "pytest_recbench", *arguments.split()], time.monotonic()
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=TIMEOUT)
    if done.returncode > 1:
        sys.exit(done.stderr)
    return f"{time.monotonic() - start:.1f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--keep", type=Path, help="a folder for the inputs and outputs")
    args = parser.parse_args()
    with scratch_project(TESTS) as project:
        project.run("--recbench-cpus=2", "--recbench-json=r.json", "--recbench-html=r.html")
        folders = {size: Path(args.keep or project.path, str(size)) for size in SIZES}
        for size, folder in folders.items():
            if not folder.exists():
                prepare(folder, read_file(project.path / "r.json"), size)
        print(
            "| `recbench` |",
            " | ".join(f"{size:,} results or runs" for size in SIZES),
            "|\n|---|--:|--:|",
        )
        for name, arguments in COMMANDS.items():
            print(f"| {name} |", " | ".join(seconds(f, arguments) for f in folders.values()), "|")
        pages = [(folder / "page.html").stat().st_size / 2**20 for folder in folders.values()]
        print("| the page's size |", " | ".join(f"{size:.1f} MiB" for size in pages), "|")


if __name__ == "__main__":
    main()
