"""Compare the step time that recbench reports for a script with the script's own under torchrun.

    python scripts/loops.py [--launches N] train.py [its arguments]
    python scripts/loops.py    # what it costs to find the end of a step

Both are alive, and take turns of equal length. The script must step one optimizer in every step.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from scipy.stats import trim_mean
from scratch import TIMEOUT, scratch_project

BENCHMARK = "def test_it(recbench): recbench.script(*{!r})"

UNDER_TORCHRUN = """
import os, runpy, socket, sys, time
from torch.optim.optimizer import register_optimizer_step_post_hook

def turns():
    for _ in range(60):
        yield
    with socket.create_server("turns", family=socket.AF_UNIX) as server:
        server.settimeout(600)
        asker = server.accept()[0].makefile("rw")
    for steps in map(int, asker):
        yield  # Both sides leave out a step after a pause, when the caches are the other's.
        marks = [time.perf_counter()]
        for _ in range(steps):
            yield
            marks.append(time.perf_counter())
        print(*(end - start for start, end in zip(marks, marks[1:])), file=asker, flush=True)
    os._exit(1)  # torchrun then ends the other rank

def after_step(optimizer, *_, first=[], clock=turns()):
    if not first:
        first.append(optimizer)
    if optimizer is first[0]:
        next(clock)

if os.environ["RANK"] == "0":
    register_optimizer_step_post_hook(after_step)
sys.argv = sys.argv[1:]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""

CONFTEST = """
import functools, socket
from pytest_recbench.controller.trials.launch import Launch

@functools.cache
def torchrun():
    link = socket.socket(socket.AF_UNIX)
    link.settimeout(600)
    link.connect("turns")
    return link.makefile("rw")

def in_turns(launch, blocks, steps, stride, time=Launch.time):
    print(blocks * steps, file=torchrun(), flush=True)
    with open("own", "a") as file:
        file.write(torchrun().readline())
    with open("block", "w") as file:
        print(steps, file=file)
    launch.run(launch.ready.cycle)
    return time(launch, blocks, steps, stride)

Launch.time = in_turns
"""

HOOKS = """
import time
import pytest, torch
from torchrec.distributed import TrainPipeline
from pytest_recbench import tick

class Idle(TrainPipeline):
    def progress(self, batches):
        pass

def train_step():
    pass

@pytest.mark.recbench(world_size=1)
@pytest.mark.parametrize("ending", ["optimizer", "pipeline", "step_on", "tick"])
def test_it(recbench, ending):
    optimizer, pipeline = torch.optim.SGD([torch.ones(1, requires_grad=True)]), Idle()
    steps = {"optimizer": optimizer.step, "pipeline": lambda: pipeline.progress(None)}
    step = (steps | {"step_on": train_step, "tick": tick})[ending]

    def loop(count=10**12):
        for _ in range(count):
            step()

    loop(1000)
    start = time.perf_counter()
    loop(50_000)
    plain = (time.perf_counter() - start) / 50_000
    measured = recbench.loop(loop, step_on=train_step if ending == "step_on" else None)
    with open("costs", "a") as file:
        print(f"{ending}: {(measured.step_time - plain) * 1e6:.1f} µs a step", file=file)
"""


def one_launch(command):
    """Returns the script's own step time, as a trimmed mean of its blocks, and the reported one."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    with scratch_project(BENCHMARK.format(command), CONFTEST, blocks=48) as project:
        folder = project.path
        (folder / "timed.py").write_text(UNDER_TORCHRUN)
        with (folder / "log").open("w") as log:
            job = subprocess.Popen(
                [*torchrun, "timed.py", *command], cwd=folder, stdout=log, stderr=log
            )
        try:
            deadline = time.monotonic() + TIMEOUT
            while not (folder / "turns").exists():
                if job.poll() is not None or time.monotonic() > deadline:
                    sys.exit((folder / "log").read_text())
                time.sleep(0.1)
            project.run("--recbench-cpus=2", "--recbench-json=report.json")
        finally:
            job.terminate()
            job.wait(TIMEOUT)
        own, block = np.loadtxt(folder / "own"), int((folder / "block").read_text())
        (result,) = json.loads((folder / "report.json").read_text())["benchmarks"]
    # The blocks must be as long as recbench's, since trimming shorter ones drops more spikes.
    blocks = own.reshape(-1, block).mean(axis=1)
    return trim_mean(blocks, 0.2), result["metrics"]["step_time"]["value"]


def compare(command, launches):
    ratios = []
    for _ in range(launches):
        own, reported = one_launch(command)
        print(f"torchrun {own * 1e3:.2f} ms, recbench {reported * 1e3:.2f} ms", flush=True)
        ratios.append(math.log(reported / own))
    excess, error = math.expm1(statistics.fmean(ratios)), statistics.stdev(ratios) / launches**0.5
    print(f"recbench reports {excess:+.1%} (standard error {error:.1%}, {launches} launches)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=10)
    parser.add_argument("script", type=Path, nargs="?")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if options.script:
        compare([str(options.script.resolve()), *options.arguments], options.launches)
        return
    with scratch_project(HOOKS) as project:
        project.run()
        print((project.path / "costs").read_text(), end="")


if __name__ == "__main__":
    main()
