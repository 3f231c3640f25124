"""Run `benchmarks/` on the CUDA stand-in: an update, a strict check, and a pair of edited code.

    python scripts/cuda_suite.py [--gpus 1 4] [pytest's options, such as -k or -m full]

It works on a copy, so no baseline of the repository changes. It lists the groups of ranks that
each run started, and what was skipped or failed.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from scratch import Project

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))
from support import cuda_stand_in  # noqa: E402

SHRUNK = ["--recbench-set=scale=0.001", "--recbench-set=tables=4", "--recbench-budget=0.3"]
# `scale` leaves the dense layers alone, and reducing their gradients would take most of the time.
SHRUNK += ["--recbench-set=dense_layers=[32]", "--recbench-set=over_layers=[32]"]
# It leaves these matrices alone too, and the CPU takes seconds for each product of a GPU's.
SMALLER_PRODUCT = ('"matmul"', '{"name": "matmul", "dim": 64}')
MODES = {
    "update": ["--recbench-update"],
    "check": ["--recbench-strict"],
    "pair": ["--recbench-strict", "--recbench-against=HEAD"],
}
WORKLOADS = [f"pytest_recbench.workloads.torchrec.{name}" for name in ("training", "inference")]


def copy_benchmarks(folder):
    shutil.copytree(ROOT / "benchmarks", folder / "benchmarks")
    (folder / "pytest.ini").write_text("[pytest]\n")
    for file in folder.glob("benchmarks/test_*.py"):
        # The budgets that tests set for themselves would outrank the option.
        text = file.read_text().replace(*SMALLER_PRODUCT).replace("budget=5", "budget=0.3")
        file.write_text(text.replace("4MiB", "16KiB"))
    (folder / ".gitignore").write_text("report.json\n__pycache__\n")


def run(folder, gpus, mode, options):
    environment = cuda_stand_in.environment(os.environ, gpus) | {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        cuda_stand_in.PRELOAD_VARIABLE: ",".join(WORKLOADS),
    }
    command = [sys.executable, "-m", "pytest", "-p", "recbench", "-Wignore", "-v", "--tb=short"]
    command += [
        "benchmarks/",
        f"--gpus={gpus}",
        *MODES[mode],
        "--recbench-json=report.json",
    ]
    start = time.monotonic()
    command += [*SHRUNK, *options]
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE) as pytest:
        output = [print(line := raw.decode(), end="", flush=True) or line for raw in pytest.stdout]
    status, groups = pytest.returncode, re.search(r"time in (\d+ groups?)", "".join(output))[1]
    report = json.loads((folder / "report.json").read_text())
    lines = [
        f"--gpus {gpus}, {mode}: {'FAILED' if status else 'passed'} with "
        f"{len(report['benchmarks'])} benchmarks and {groups}, in {time.monotonic() - start:.0f} s"
    ]
    lines += [f"  {test}: {why.splitlines()[0]}" for test, why in report["no_result"].items()]
    return status, lines


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("--gpus", type=int, nargs="+", default=[1, 4])
    given, options = parser.parse_known_args()
    outcomes = []
    for gpus in given.gpus:
        with tempfile.TemporaryDirectory() as name:
            copy_benchmarks(folder := Path(name))
            for mode in MODES:
                Project(folder).commit(f"Before the {mode}")
                if mode == "pair":
                    with (folder / "benchmarks/conftest.py").open("a") as file:
                        file.write("# Every benchmark reads this file.\n")
                outcomes.append(run(folder, gpus, mode, options))
    print("\n".join(line for _, lines in outcomes for line in lines))
    return any(status for status, _ in outcomes)


if __name__ == "__main__":
    sys.exit(main())
