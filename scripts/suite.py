"""Time the usual runs of benchmarks/ on two CPU ranks, in a clone of the last commit.

python scripts/suite.py    # on an otherwise idle machine
"""

import collections
import json
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from scratch import TIMEOUT, Project

ROOT = Path(__file__).parents[1]
EDITED = "benchmarks/test_infer.py"


def row(project, name, *options):
    report = project.path.with_name("report.json")
    report.unlink(missing_ok=True)
    options = ["benchmarks", "--recbench-cpus=2", f"--recbench-json={report}", *options]
    start = time.monotonic()
    project.run(*options, check=False, PYTEST_DISABLE_PLUGIN_AUTOLOAD="")
    seconds = time.monotonic() - start
    results = json.loads(report.read_text())["benchmarks"]
    verdicts = collections.Counter(result["verdict"] for result in results).most_common()
    paired = sum(bool(result["timed_against"]) for result in results)
    outcome = ", ".join(f"{count} {verdict}" for verdict, count in verdicts)
    print(f"| {name} | {seconds:.0f} s | {paired} | {outcome} |", flush=True)


def main():
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder, "clone"))
        subprocess.run(["git", "clone", "--quiet", ROOT, project.path], check=True, timeout=TIMEOUT)
        shutil.rmtree(project.path / "pytest_recbench")  # Use the installed one, as a user does.
        print("| run | time | timed beside a commit | verdicts |\n|---|--:|--:|---|")
        row(project, "counters alone", "--recbench-gate=counters")
        row(project, "a check of untouched code")
        with (project.path / EDITED).open("a") as file:
            file.write("# A comment.\n")
        row(project, f"a check after a comment is added to `{EDITED}`")
        shutil.rmtree(project.path / "baselines")
        row(project, "a first update", "--recbench-update")


if __name__ == "__main__":
    main()
