"""Compare recbench's figures, and the time to get them, with those of the tools that it replaces.

    python scripts/peers.py FOLDER    # 5 minutes, on an otherwise idle machine

FOLDER holds a clone of facebookresearch/param, under the name param_bench. The tools take turns
on two CPU ranks. Each row is a geometric mean over its sizes, and the noise is the spread of that
between the peer's rounds.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean, median, stdev

from scratch import TIMEOUT, scratch_project

ROUNDS = 4
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
IN_PARAM = {
    "all_reduce": "all_reduce",
    "all_to_all": "all_to_all_single",
    "all_gather": "all_gather_base",
    "reduce_scatter": "reduce_scatter_base",
}
TESTS = f"""
import pytest

@pytest.mark.recbench(collective={list(IN_PARAM)}, size=dict(min="4KiB", max="64MiB", factor=4))
def test_sweep(recbench, collective):
    recbench(collective)

@pytest.mark.recbench(model="dlrm", sharding="table_wise")
def test_dlrm(recbench, train_step):
    recbench(train_step)
"""


def pytest(folder, *options):
    """Run pytest with all installed plugins, and return the benchmarks of its JSON report."""
    command = [sys.executable, "-m", "pytest", "-q", *options]
    environment = os.environ | LOOPBACK
    (folder / "report.json").unlink(missing_ok=True)
    subprocess.run(
        command, cwd=folder, env=environment, check=True, capture_output=True, timeout=TIMEOUT
    )
    return json.loads((folder / "report.json").read_text())["benchmarks"]


def on_two_ranks(folder, *arguments):
    """Run Python as two ranks, with no launcher's time added, and return rank 0's output."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with contextlib.ExitStack() as started:
        ranks = []
        for rank in "01":
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "MASTER_PORT": str(port)}
            environment = os.environ | LOOPBACK | place | {"PYTHONPATH": str(folder)}
            command = [sys.executable, "-Wignore", *arguments]
            output = subprocess.DEVNULL if ranks else subprocess.PIPE
            process = subprocess.Popen(command, cwd=folder, env=environment, stdout=output)
            ranks.append(started.enter_context(process))
            started.callback(process.kill)
        return ranks[0].communicate(timeout=TIMEOUT)[0].decode()


def ours(folder, test):
    figures = defaultdict(list)
    options = ["--recbench-cpus=2", "--recbench-json=report.json"]
    for result in pytest(folder, f"test_it.py::{test}", *options):
        name = next((kind for kind in IN_PARAM if kind in result["id"]), "DLRM step")
        figures[name].append(result["metrics"]["step_time"]["value"])
    return figures


def param(clones):
    """Blocking calls, and as many of them as one of our samples has at the least."""
    options = ["--backend=gloo", "--device=cpu", "--b=4K", "--e=64M", "--f=4", "--z=1", "--n=24"]
    script = "param_bench/train/comms/pt/comms.py"
    output = on_two_ranks(clones, script, *options, "--collective", ",".join(IN_PARAM.values()))
    row = r"COMMS-RES-{}-float32 +\d+ +\d+ +([\d.]+)"
    return {
        kind: [float(us) / 1e6 for us in re.findall(row.format(name), output)]
        for kind, name in IN_PARAM.items()
    }


def torchrec(folder):
    output = on_two_ranks(folder, "torchrec_runner.py")
    return {"DLRM step": [float(re.search(r"milliseconds (\S+)", output)[1]) / 1e3]}


def pytest_benchmark(folder):
    (result,) = pytest(folder, "rival.py", "--benchmark-json=report.json")
    return {"DLRM step": [result["stats"]["median"]]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    clones = parser.parse_args().folder.resolve()
    figures, seconds = defaultdict(lambda: defaultdict(list)), defaultdict(list)
    with scratch_project(TESTS) as project:
        folder = project.path
        shutil.copytree(Path(__file__).with_name("planted"), folder, dirs_exist_ok=True)
        (folder / "chosen.py").write_text("KIND, AMOUNT = 'sleep', 0")
        tools = {
            "sweep": lambda: ours(folder, "test_sweep"),
            "PARAM": lambda: param(clones),
            "step": lambda: ours(folder, "test_dlrm"),
            "TorchRec's `benchmark_func`": lambda: torchrec(folder),
            "pytest-benchmark": lambda: pytest_benchmark(folder),
        }
        for _ in range(ROUNDS):
            for tool, run in tools.items():
                start = time.monotonic()
                for name, values in run().items():
                    figures[tool][name].append(geometric_mean(values))
                seconds[tool].append(time.monotonic() - start)
    print("| figure | peer | its figure | its noise | ours, relative to it | its time | ours |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for peer in [tool for tool in tools if tool not in ("sweep", "step")]:
        own = "sweep" if peer == "PARAM" else "step"
        for name, values in figures[peer].items():
            usual = median(values)
            print(
                f"| {name} | {peer} | {usual * 1e3:.1f} ms | {stdev(values) / usual:.0%} "
                f"| {median(figures[own][name]) / usual - 1:+.0%} "
                f"| {median(seconds[peer]):.0f} s | {median(seconds[own]):.0f} s |"
            )


if __name__ == "__main__":
    main()
