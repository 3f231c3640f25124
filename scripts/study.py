"""Plant known slowdowns in a 2-rank DLRM step, and count the gate's verdicts.

    python scripts/study.py                  # every row; hours, on an otherwise idle machine
    python scripts/study.py paired-10-work --scale 0.25

Each trial is a test of its own, run through the real command line, in freshly started ranks.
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
from dataclasses import dataclass
from pathlib import Path

import scratch

TRIALS_PER_RUN = 5
TIMEOUT = 3600
PLUGINS = ["--disable-plugin-autoload", "-p", "recbench", "-p", "benchmark"]
PLANTED = Path(__file__).with_name("planted")
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
PLANTED_LINES = {"sleep": "time.sleep(", "work": "sum(range(", "spread": "sum(range("}


@dataclass(frozen=True)
class Row:
    mode: str
    trials: int
    kind: str = "sleep"
    size: float = 0
    """The share of the step that is added. For a counted kind, 1 turns it on."""
    options: tuple[str, ...] = ()
    busy: bool = False
    named: str = ""
    """What a counter's failure must mention."""


ROWS = {
    "counters-0": Row("counters", 50),
    "counters-all-reduce": Row("counters", 5, "all-reduce", 1, named="all_reduce 2 → 3 calls"),
    "counters-payload": Row("counters", 5, "payload", 1, named="all_reduce 2 → 2 calls, +1.0 MiB"),
    "counters-copy": Row("counters", 5, "copy", 1, named="clone"),
    "counters-read": Row("counters", 5, "read", 1, named="item"),
    "paired-0": Row("paired", 100),
    "paired-10-work": Row("paired", 20, "work", 0.10),
    "paired-10-spread": Row("paired", 20, "spread", 0.10),
    "paired-10-sleep": Row("paired", 20, "sleep", 0.10),
    "paired-2-work": Row(
        "paired", 20, "work", 0.02, ("--recbench-tolerance=1%", "--recbench-budget=30")
    ),
    "paired-busy": Row("paired", 20, busy=True),
    "stored-0": Row("stored", 50),
    "stored-10-work": Row("stored", 20, "work", 0.10),
    "stored-30-sleep": Row("stored", 20, "sleep", 0.30),
    "pytest-benchmark-0": Row("pytest-benchmark", 20),
    "pytest-benchmark-10-work": Row("pytest-benchmark", 20, "work", 0.10),
    "pytest-benchmark-30-sleep": Row("pytest-benchmark", 10, "sleep", 0.30),
}


@functools.cache
def calibrate(kind, size):
    """The amount to plant, and for added work the share that it cost in a plain loop."""
    if kind not in {"work", "spread"}:
        return size, None
    done = subprocess.run(
        [sys.executable, "-B", PLANTED / "plain.py", kind, str(size)],
        env={**os.environ, **ENVIRONMENT},
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
    if done.returncode:
        sys.exit(f"the plain loop failed:\n{done.stderr}")
    found = json.loads(done.stdout)
    return found["amount"], found["added"]


class Project:
    """A git copy of planted/, whose one commit has an amount of zero."""

    def __init__(self, folder, kind):
        self.folder, self.kind = folder, kind
        shutil.copytree(PLANTED, folder, dirs_exist_ok=True)
        (folder / "pytest.ini").write_text("[pytest]\nfilterwarnings = ignore\n")
        self.plant(0)
        scratch.Project(folder).commit("Start")

    def plant(self, amount):
        (self.folder / "chosen.py").write_text(f"KIND = {self.kind!r}\nAMOUNT = {amount!r}\n")
        shutil.rmtree(self.folder / "__pycache__", ignore_errors=True)

    def pytest(self, *arguments, trials=1, counting=False):
        environment = {"TRIALS": str(trials), "COUNTING": str(int(counting))}
        done = subprocess.run(
            [sys.executable, "-m", "pytest", "-q", *PLUGINS, *arguments],
            cwd=self.folder,
            env={**os.environ, **ENVIRONMENT, **environment},
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
        return done.stdout + done.stderr

    def gate(self, *arguments, trials, counting=False):
        report = self.folder / "report.json"
        report.unlink(missing_ok=True)
        options = ["--recbench-cpus=2", f"--recbench-json={report}", *arguments]
        output = self.pytest("test_step.py", *options, trials=trials, counting=counting)
        results = json.loads(report.read_text())["benchmarks"] if report.exists() else []
        if len(results) != trials:
            sys.exit(f"a run lost trials:\n{output}")
        return results

    def record(self, *arguments, trials, counting=False):
        """One fresh baseline, stored under every trial's id."""
        shutil.rmtree(self.folder / "baselines", ignore_errors=True)
        self.plant(0)
        self.gate("--recbench-update", *arguments, trials=1, counting=counting)
        for path in (self.folder / "baselines").glob("*/*.json"):
            file = json.loads(path.read_text())
            ((test_id, entry),) = file["benchmarks"].items()
            file["benchmarks"] = {test_id.replace("[0]", f"[{n}]"): entry for n in range(trials)}
            path.write_text(json.dumps(file))


def run_batch(project, row, trials):
    options, counting = list(row.options), row.mode == "counters"
    if row.mode == "paired":
        options.append("--recbench-against=HEAD")
    else:
        options += ["--recbench-gate=counters"] * counting
        project.record(*options, trials=trials, counting=counting)
    project.plant(calibrate(row.kind, row.size)[0])
    return project.gate(*options, trials=trials, counting=counting)


def run_pytest_benchmark(project, row, trial):
    if trial % TRIALS_PER_RUN == 0:
        project.plant(0)
        project.pytest("rival.py", "--benchmark-autosave")
    project.plant(calibrate(row.kind, row.size)[0])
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
    # Several runs, so that the trials do not all share one interpreter, or one stored baseline.
    size = TRIALS_PER_RUN * (1 if trials <= 20 else 2)
    results = []
    with busy_neighbour() if row.busy else contextlib.nullcontext():
        while len(results) < trials:
            results += run_batch(project, row, min(size, trials - len(results)))
            keep(results)
    return results


def keep_results(folder, name, results):
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.json").write_text(json.dumps(results))
    return results


def describe(name, row, results):
    verdicts = collections.Counter(result["verdict"] for result in results)
    outcome = ", ".join(f"{n} {verdict}" for verdict, n in verdicts.most_common())
    if row.size and row.mode != "pytest-benchmark":
        outcome += f"; {sum(is_named(row, result) for result in results)} name it"
    added = calibrate(row.kind, row.size)[1]
    cells = [name, len(results), "" if added is None else f"{added:+.1%}", outcome, "", ""]
    steps = [r["metrics"]["step_time"] for r in results if "step_time" in r.get("metrics", {})]
    if steps:
        cells[-2] = f"{statistics.median(step['change'] for step in steps):+.1%}"
        cells[-1] = f"{statistics.median(r['measuring_time'] for r in results):.1f} s"
    return "| " + " | ".join(map(str, cells)) + " |"


def is_named(row, result):
    if result["verdict"] != "regressed":
        return False
    if row.named:
        return row.named in str([metric["detail"] for metric in result["metrics"].values()])
    return PLANTED_LINES[row.kind] in "\n".join(result["diagnosis"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the trial counts")
    parser.add_argument("--keep", type=Path, help="a folder for each row's raw results")
    args = parser.parse_args()
    if unknown := set(args.rows) - ROWS.keys():
        parser.error(f"unknown rows: {', '.join(unknown)}")
    print("| row | trials | in a plain loop | verdicts | median change | median measuring time |")
    print("|---" * 6 + "|")
    for name in args.rows or ROWS:
        row = ROWS[name]
        with tempfile.TemporaryDirectory() as folder:
            trials = max(1, round(row.trials * args.scale))
            keep = functools.partial(keep_results, args.keep, name)
            results = run_row(Project(Path(folder), row.kind), row, trials, keep)
        print(describe(name, row, results), flush=True)


if __name__ == "__main__":
    main()
