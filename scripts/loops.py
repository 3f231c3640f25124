"""Compare the step time that recbench reports for a program with the program's own.

    python scripts/loops.py [--launches N] 'COMMAND'
    python scripts/loops.py [--launches N] --script 'train.py ARGUMENTS'    # beside torchrun
    python scripts/loops.py    # what it costs to find the end of a step

Two copies are alive, and take turns of equal length. The plain one runs in this folder, and its
writes are real. The program must step one optimizer in every step, for about 500 steps.
"""

import argparse
import contextlib
import json
import math
import os
import shlex
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import psutil
from scipy.stats import trim_mean
from scratch import TIMEOUT, scratch_project

BENCHMARK = """
import pytest
@pytest.mark.recbench(cwd={cwd!r})
def test_it(recbench): recbench.{method}(*{words!r})
"""

SITECUSTOMIZE = """
import os, socket, time
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

def turns():
    for _ in range(60):
        yield
    address = os.path.join(os.path.dirname(__file__), "../turns")
    with socket.create_server(address, family=socket.AF_UNIX) as server:
        server.settimeout(600)
        asker = server.accept()[0].makefile("rw")
    for steps in map(int, asker):
        yield  # Both sides leave out a step after a pause, when the caches are the other's.
        marks = [time.perf_counter()]
        for _ in range(steps):
            yield
            marks.append(time.perf_counter())
        print(*(end - start for start, end in zip(marks, marks[1:])), file=asker, flush=True)
    os._exit(1)

def after_step(optimizer, *_, first=[], clock=turns()):
    if not first:
        first.append(optimizer)
    if optimizer is first[0] and not (dist.is_initialized() and dist.get_rank()):
        next(clock)

register_optimizer_step_post_hook(after_step)
"""

CONFTEST = """
import functools, socket
from pytest_recbench.controller.trials.launch import Launch

@functools.cache
def plain_copy():
    link = socket.socket(socket.AF_UNIX)
    link.settimeout(600)
    link.connect("turns")
    return link.makefile("rw")

def in_turns(launch, blocks, steps, stride, time=Launch.time):
    with open("block", "w") as file:
        print(steps, file=file)
    spent = 0
    for _ in range(0, blocks, 2):
        print(2 * steps, file=plain_copy(), flush=True)
        with open("own", "a") as file:
            file.write(plain_copy().readline())
        launch.run(launch.ready.cycle)
        spent += time(launch, 2, steps, stride)
    return spent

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


def one_launch(line, is_script):
    """Returns the program's own step time, as a trimmed mean of blocks, and the reported one."""
    method, words = "command", [line]
    if is_script:
        script, *arguments = shlex.split(line)
        method, words = "script", [str(Path(script).resolve()), *arguments]
        line = f"{sys.executable} -m torch.distributed.run --standalone --nproc-per-node=2 {line}"
    benchmark = BENCHMARK.format(cwd=str(Path.cwd()), method=method, words=words)
    with scratch_project(benchmark, CONFTEST, blocks=48) as project:
        folder = project.path
        (folder / "site").mkdir()
        (folder / "site/sitecustomize.py").write_text(SITECUSTOMIZE)
        with (folder / "log").open("w") as log:
            environment = {**os.environ, "PYTHONPATH": str(folder / "site")}
            job = psutil.Popen(["bash", "-c", line], env=environment, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + TIMEOUT
            while not (folder / "turns").exists():
                if job.poll() is not None or time.monotonic() > deadline:
                    sys.exit((folder / "log").read_text())
                time.sleep(0.1)
            project.run("--recbench-cpus=2", "--recbench-json=report.json")
        finally:
            with contextlib.suppress(psutil.Error):
                for process in [*job.children(recursive=True), job]:
                    with contextlib.suppress(psutil.Error):
                        process.kill()
            job.wait(TIMEOUT)
        own, block = np.loadtxt(folder / "own"), int((folder / "block").read_text())
        (result,) = json.loads((folder / "report.json").read_text())["benchmarks"]
    # The blocks must be as long as recbench's, since trimming shorter ones drops more spikes.
    blocks = own.reshape(-1, block).mean(axis=1)
    return trim_mean(blocks, 0.2), result["metrics"]["step_time"]["value"]


def compare(line, is_script, launches):
    ratios = []
    for _ in range(launches):
        own, reported = one_launch(line, is_script)
        print(f"plain {own * 1e3:.2f} ms, recbench {reported * 1e3:.2f} ms", flush=True)
        ratios.append(math.log(reported / own))
    excess, error = math.expm1(statistics.fmean(ratios)), statistics.stdev(ratios) / launches**0.5
    print(f"recbench reports {excess:+.1%} (standard error {error:.1%}, {launches} launches)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=10)
    parser.add_argument("--script", action="store_true")
    parser.add_argument("line", nargs="?")
    options = parser.parse_args()
    if options.line:
        compare(options.line, options.script, options.launches)
        return
    with scratch_project(HOOKS) as project:
        project.run()
        print((project.path / "costs").read_text(), end="")


if __name__ == "__main__":
    main()
