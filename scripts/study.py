"""Plant known slowdowns in a 2-rank step, and count the gate's verdicts.

    python scripts/study.py                  # every row; two hours, on an otherwise idle machine
    python scripts/study.py paired-dlrm-work --scale 0.25

Each trial is a test of its own, run through the real command line with all installed plugins.
Trials come up to 25 to a pytest, and share their groups of ranks as a suite's benchmarks do.
"""

import argparse
import collections
import contextlib
import functools
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import scratch

TRIALS_PER_RUN = 25
TRIALS_PER_RIVAL_BASELINE = 5
TIMEOUT = 3600
PLANTED = Path(__file__).with_name("planted")
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
PLANTED_LINES = {"sleep": "time.sleep(", "work": "sum(range("}


@dataclass(frozen=True)
class Row:
    mode: str
    trials: int
    kind: str = "sleep"
    size: float = 0
    """The share of the step that is added."""
    model: str = "dlrm"
    busy: bool = False


ROWS = {
    **{
        f"{mode}-{model}-{name}": Row(mode, trials, kind, size, model=model)
        for mode in ("paired", "baselines")
        for model in ("dlrm", "sparsenn")
        for name, trials, kind, size in (
            ("harmless", 50, "sleep", 0),
            ("work", 10, "work", 0.1),
            ("sleep", 10, "sleep", 0.1),
        )
    },
    "paired-busy": Row("paired", 20, busy=True),
    "pytest-benchmark-harmless": Row("pytest-benchmark", 20),
    "pytest-benchmark-work": Row("pytest-benchmark", 10, "work", 0.1),
    "pytest-benchmark-sleep": Row("pytest-benchmark", 10, "sleep", 0.1),
}


class Project:
    """A git copy of planted/, whose one commit has an amount of zero."""

    def __init__(self, folder, kind, model="dlrm"):
        self.folder, self.kind, self.model = folder, kind, model
        self.seconds = None
        """What a trial of the first pytest took beyond a run of the counters alone."""
        shutil.copytree(PLANTED, folder, dirs_exist_ok=True)
        (folder / "pytest.ini").write_text("[pytest]\nfilterwarnings = ignore\n")
        (folder / ".gitignore").write_text("__pycache__\nreport.json\ntruth\n")
        self.plant(0)
        scratch.Project(folder).commit("Start")

    def plant(self, amount, remark=""):
        text = f"KIND = {self.kind!r}\nAMOUNT = {amount!r}\n{remark}"
        (self.folder / "chosen.py").write_text(text)
        shutil.rmtree(self.folder / "__pycache__", ignore_errors=True)

    def pytest(self, *arguments, trials=1):
        environment = {"TRIALS": str(trials), "MODEL": self.model}
        done = subprocess.run(
            [sys.executable, "-m", "pytest", "-q", *arguments],
            cwd=self.folder,
            env={**os.environ, **ENVIRONMENT, **environment},
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
        return done.stdout + done.stderr

    def gate(self, *arguments, trials):
        report = self.folder / "report.json"
        report.unlink(missing_ok=True)
        options = ["--recbench-cpus=2", "--recbench-culprits=off", f"--recbench-json={report}"]
        options += arguments
        output = self.pytest("test_step.py", *options, trials=trials)
        results = json.loads(report.read_text())["benchmarks"] if report.exists() else []
        if len(results) != trials:
            sys.exit(f"a run lost trials:\n{output}")
        return results

    def truth(self):
        """Return what the plant costs in a plain loop."""
        self.pytest("test_truth.py", "--recbench-cpus=2")
        return (self.folder / "truth").read_text()

    def record(self, trials):
        """One fresh baseline, stored under every trial's id."""
        shutil.rmtree(self.folder / "baselines", ignore_errors=True)
        self.plant(0)
        self.gate("--recbench-update", trials=1)
        for path in (self.folder / "baselines").glob("*/*.json"):
            file = json.loads(path.read_text())
            ((test_id, entry),) = file["benchmarks"].items()
            file["benchmarks"] = {test_id.replace("[0]", f"[{n}]"): entry for n in range(trials)}
            path.write_text(json.dumps(file))
        (self.folder / "recorded").write_text(str(time.time()))  # so that there is a change
        scratch.Project(self.folder).commit("Record baselines")


def run_batch(project, row, trials):
    options = ["--recbench-against=HEAD"] if row.mode == "paired" else []
    if row.mode == "baselines":
        project.record(trials)
    project.plant(row.size, "# edited")
    start = time.monotonic()
    results = project.gate(*options, trials=trials)
    checked = time.monotonic()
    if project.seconds is None:
        project.gate(*options, "--recbench-gate=counters", trials=trials)
        project.seconds = ((checked - start) - (time.monotonic() - checked)) / trials
    return results


def run_pytest_benchmark(project, row, trial):
    if trial % TRIALS_PER_RIVAL_BASELINE == 0:
        project.plant(0)
        project.pytest("rival.py", "--benchmark-autosave")
    project.plant(row.size)
    output = project.pytest("rival.py", "--benchmark-compare", "--benchmark-compare-fail=median:5%")
    if "Comparing against" not in output:
        sys.exit(f"pytest-benchmark compared nothing:\n{output}")
    return {"verdict": "regressed" if "Performance has regressed" in output else "passed"}


@contextlib.contextmanager
def busy_neighbour():
    """A process that spins for 1 to 4 s, rests as long, and so on."""
    over = threading.Event()

    def come_and_go():
        while not over.wait(random.uniform(1, 4)):
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
                over.wait(random.uniform(1, 4))
                spinner.kill()

    thread = threading.Thread(target=come_and_go)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join(10)


def run_row(project, row, trials, keep):
    if row.mode == "pytest-benchmark":
        return keep([run_pytest_benchmark(project, row, trial) for trial in range(trials)])
    results = []
    with busy_neighbour() if row.busy else contextlib.nullcontext():
        while len(results) < trials:
            results += run_batch(project, row, min(TRIALS_PER_RUN, trials - len(results)))
            keep(results)
    return results


def keep_results(folder, name, results):
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.json").write_text(json.dumps(results))
    return results


def describe(row, results, project):
    verdicts = collections.Counter(result["verdict"] for result in results)
    outcome = ", ".join(f"{n} {verdict}" for verdict, n in verdicts.most_common())
    if row.size and row.mode != "pytest-benchmark":
        outcome += f"; {sum(is_named(row, result) for result in results)} name the line"
    truth = project.truth() if row.size and row.mode == "paired" else ""
    change = row.kind if row.size else "none, on a busy machine" if row.busy else "none"
    cells = [row.mode, row.model, change, outcome, truth, "", ""]
    steps = [r["metrics"]["step_time"] for r in results if "step_time" in r.get("metrics", {})]
    if steps := [step for step in steps if step["change"] is not None]:
        cells[-2] = f"{statistics.median(step['change'] for step in steps):+.1%}"
        step_time = statistics.median(step["baseline"] for step in steps)
        cells[-1] = f"{project.seconds / step_time:.0f}"
    return "| " + " | ".join(map(str, cells)) + " |"


def is_named(row, result):
    is_shown = PLANTED_LINES[row.kind] in "\n".join(result["diagnosis"])
    return result["verdict"] == "regressed" and is_shown


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the trial counts")
    parser.add_argument("--keep", type=Path, help="a folder for each row's raw results")
    args = parser.parse_args()
    if unknown := set(args.rows) - ROWS.keys():
        parser.error(f"unknown rows: {', '.join(unknown)}")
    print("| check | model | plant | verdicts | in a plain loop | reported | cost in steps |")
    print("|---|---|---|---|--:|--:|--:|")
    for name in args.rows or ROWS:
        row = ROWS[name]
        with tempfile.TemporaryDirectory() as folder:
            trials = max(1, round(row.trials * args.scale))
            keep = functools.partial(keep_results, args.keep, name)
            project = Project(Path(folder), row.kind, row.model)
            results = run_row(project, row, trials, keep)
            print(describe(row, results, project), flush=True)


if __name__ == "__main__":
    main()
