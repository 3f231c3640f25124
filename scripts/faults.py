"""Inject seeded faults into real ranks, and check that each fails its own test and no other.

python scripts/faults.py --faults 200 --seed 0
"""

import argparse
import collections
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

HANG_TIMEOUT = 2
DEATHS = ["exit", "segfault", "abort", "kill", "terminate", "flood_and_die", "orphan_and_die"]
ERRORS = ["error", "system_exit", "out_of_memory"]
HANGS = ["sleep", "hold_the_gil", "stop", "flood_forever", "lone_receive"]
MOMENTS = ["import", "setup", "call", "step", "any_time", "teardown"]

LIBRARY = """
import ctypes, os, signal, subprocess, sys, threading, time
import torch, torch.distributed as dist

def reduce(times, salt=0):
    for _ in range(times):
        total = torch.full((1000,), float(salt + 1))
        dist.all_reduce(total)
        assert total.unique().tolist() == [(salt + 1) * dist.get_world_size()]

def flood(lines):
    for _ in range(lines):
        print("x" * 1000)

def orphan():
    subprocess.Popen(["sleep", "600"], start_new_session=True)

KINDS = {
    "exit": lambda: os._exit(3),
    "segfault": lambda: ctypes.string_at(0),
    "abort": os.abort,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "terminate": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "flood_and_die": lambda: (flood(20_000), os._exit(0)),
    "orphan_and_die": lambda: (orphan(), os.fork() or time.sleep(600), os._exit(1)),
    "error": lambda: 1 / 0,
    "system_exit": lambda: sys.exit(0),
    "out_of_memory": lambda: bytearray(2**60),
    "sleep": lambda: time.sleep(600),
    "hold_the_gil": lambda: ctypes.PyDLL(None).pause() or ctypes.PyDLL(None).sleep(600),
    "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "flood_forever": lambda: flood(10**12),
    "lone_receive": lambda: dist.recv(torch.ones(1), tag=99),
}

def strike(fault, moment):
    if moment == fault["moment"] and os.environ.get("RANK") == str(fault["rank"]):
        with open(f"struck{fault['number']}", "w") as file:
            file.write(str(time.time()))
        KINDS[fault["kind"]]()

def body(fault, recbench):
    reduce(fault["after"])
    strike(fault, "call")
    if fault["moment"] == "step":
        steps = iter(range(10**9))
        step = lambda: (reduce(1), next(steps) == fault["after"] and strike(fault, "step"))
        recbench(step, cycle=3)  # so that it takes more steps than any fault waits for
    if fault["moment"] == "any_time":
        threading.Timer(fault["after"] / 50, strike, (fault, "any_time")).start()
        reduce(10**9)
    reduce(2)
"""

PRELUDE = """
import pytest
from library import body, reduce, strike

@pytest.fixture
def fixture(request):
    strike(request.param, "setup")
    reduce(1)
    yield request.param
    strike(request.param, "teardown")
    reduce(1)
"""

FAULT = """
strike({fault}, "import")

@pytest.mark.recbench(world_size={ranks}, timeout={timeout})
@pytest.mark.parametrize("fixture", [{fault}], indirect=True, ids=["it"])
def test_fault{number}(recbench, fixture):
    body(fixture, recbench)
"""

NEIGHBOUR = """
@pytest.mark.recbench(world_size={ranks})
def test_neighbour{number}():
    reduce(3, {number})
"""

CONFTEST = """
import json, os, time

def pytest_runtest_logreport(report):
    if "RANK" not in os.environ:
        entry = [report.head_line.partition("[")[0], report.outcome, report.longreprtext]
        with open("reports", "a") as file:
            print(json.dumps([*entry, time.time()]), file=file)
"""


def draw(number, generator):
    moment = generator.choice(MOMENTS)
    kinds = DEATHS + ERRORS + HANGS
    if moment == "any_time":  # from another thread, whose errors and hangs are not the test's
        kinds = DEATHS
    ranks = generator.choice([2, 2, 3, 4])
    return {
        "number": number,
        "kind": generator.choice(kinds),
        "moment": moment,
        "ranks": ranks,
        "rank": generator.randrange(ranks),
        "after": generator.randrange(9),
    }


def write_project(folder, faults):
    (folder / "pytest.ini").write_text("[pytest]\n")
    (folder / "conftest.py").write_text(CONFTEST)
    (folder / "library.py").write_text(LIBRARY)
    files = [""]
    for fault in faults:
        timeout = HANG_TIMEOUT if fault["kind"] in HANGS else 300
        test = FAULT.format(fault=fault, timeout=timeout, **fault)
        if fault["moment"] == "import":
            files += [test, ""]
        else:
            files[-1] += test
        files[-1] += NEIGHBOUR.format(**fault)
    for index, tests in enumerate(files):
        (folder / f"test_{index:04}.py").write_text(PRELUDE + tests)


def run_pytest(folder, faults):
    """Returns the processes and temporary files that outlived it."""
    (temp := folder / "temp").mkdir()
    environment = {**os.environ, "TMPDIR": str(temp), "FAULTS_RUN": str(folder)}
    environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "pytest", "-p", "recbench", "--recbench-gate=counters"]
    with (folder / "output").open("w") as output:
        options = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        subprocess.run(command, cwd=folder, env=environment, timeout=300 + 60 * faults, **options)
    orphans = [
        process
        for process in psutil.process_iter(["environ", "cmdline"])
        if (process.info["environ"] or {}).get("FAULTS_RUN") == str(folder)
    ]
    for process in orphans:
        process.kill()
    return [*(f"orphan: {p.info['cmdline']}" for p in orphans), *map(str, temp.iterdir())]


def judge(folder, fault, reports, limit):
    """Returns the problems, and how long after the fault it was reported."""
    number, problems = fault["number"], []
    neighbour = reports[f"test_neighbour{number}"]
    if [outcome for outcome, _, _ in neighbour] != ["passed"] * 3:
        problems.append(f"its neighbour did not pass: {neighbour}")
    failures = [
        (text, at) for outcome, text, at in reports[f"test_fault{number}"] if outcome == "failed"
    ]
    if len(failures) != 1:
        return [*problems, f"it failed {len(failures)} times: {failures}"], None
    ((text, reported),) = failures
    hang = fault["kind"] in HANGS
    if not text.startswith("no progress" if hang else f"rank {fault['rank']}"):
        problems.append(f"the report leads with something else: {text[:300]}")
    struck = folder / f"struck{number}"
    delay = reported - float(struck.read_text()) if struck.exists() else None
    if not hang and (delay is None or delay > limit):
        problems.append(f"reported after {delay} s")
    return problems, delay


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--report-within", type=float, default=5.0, metavar="SECONDS")
    args = parser.parse_args()
    generator = random.Random(args.seed)
    faults = [draw(number, generator) for number in range(args.faults)]
    reports, delays = collections.defaultdict(list), collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_project(folder, faults)
        problems = run_pytest(folder, len(faults))
        if not (folder / "reports").exists():
            sys.exit((folder / "output").read_text())
        for test, *report in map(json.loads, (folder / "reports").read_text().splitlines()):
            reports[test].append(report)
        for fault in faults:
            found, delay = judge(folder, fault, reports, args.report_within)
            problems += [f"{fault}: {problem}" for problem in found]
            kind = "deaths" if fault["kind"] in DEATHS else "errors"
            if fault["kind"] in HANGS:
                kind = "hangs at import" if fault["moment"] == "import" else "hangs"
            delays[kind] += [delay] * (delay is not None)
    print("| faults | reported within |\n|---|--:|")
    for kind, seconds in sorted(delays.items()):
        print(f"| {len(seconds)} {kind} | {max(seconds, default=0):.1f} s |")
    print("", *problems, f"Problems in {len(faults)} faults: {len(problems)}.", sep="\n")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
