"""Check simulations against real 2-rank CPU runs, and time them at scale.

    python scripts/simulation.py accuracy    # about 13 minutes, on an otherwise idle machine
    python scripts/simulation.py scale

`accuracy` calibrates on one set of benchmarks and predicts another, through the real commands.
"""

import argparse
import contextlib
import itertools
import math
import statistics
import subprocess
import sys
import threading
import time

import psutil
import yaml
from scratch import TIMEOUT, scratch_project

from pytest_recbench.cli.calibrate import own_memory
from pytest_recbench.records.files import read_file

ROUNDS = 3
MIB = 2**20

ACCURACY = """
import pytest

def cases(*workloads):
    return [
        pytest.param(
            None,
            id=f"{model}, {tables} x {rows} x {dim}, batch {batch}, bags of {bag}: {sharding}",
            marks=pytest.mark.recbench(
                model=model, tables=tables, rows=rows, embedding_dim=dim, batch_size=batch,
                pooling_factor=bag, sharding=sharding,
            ),
        )
        for model, tables, rows, dim, batch, bag, *shardings in workloads
        for sharding in shardings
    ]

@pytest.mark.recbench(
    collective=["all_reduce", "all_to_all", "reduce_scatter", "all_gather"], size=["4KiB", "4MiB"]
)
def test_fit_collective(recbench, collective):
    recbench(collective)

@pytest.mark.parametrize("case", cases(
    ("dlrm", 8, 50_000, 64, 256, 8, "table_wise", "row_wise"),
    ("dlrm", 4, 20_000, 32, 128, 4, "column_wise", "data_parallel"),
    ("dlrm", 4, 100_000, 96, 512, 2, "table_wise"),
    ("deepfm", 6, 200_000, 32, 1024, 20, "table_wise", "row_wise"),
    ("deepfm", 4, 60_000, 64, 256, 8, "data_parallel"),
    ("sparsenn", 16, 50_000, 64, 512, 10, "column_wise", "row_wise"),
    ("sparsenn", 2, 10_000, 16, 64, 2, "table_wise"),
    ("ebc", 3, 300_000, 128, 1024, 30, "table_wise", "column_wise"),
    ("ebc", 8, 20_000, 64, 2048, 1, "row_wise", "data_parallel"),
    ("ebc", 14, 60_000, 96, 1280, 3, "table_wise", "row_wise"),
    ("dlrm", 14, 150_000, 56, 320, 10, "table_wise", "row_wise"),
    ("dlrm", 5, 70_000, 80, 160, 5, "column_wise", "data_parallel"),
    ("dlrm_dcn", 7, 300_000, 40, 448, 6, "table_wise", "row_wise"),
    ("deepfm", 9, 40_000, 40, 640, 12, "table_wise", "data_parallel"),
    ("sparsenn", 1, 1_500_000, 112, 2560, 20, "table_wise", "row_wise"),
    ("ebc", 18, 120_000, 72, 1792, 2, "column_wise", "row_wise"),
))
def test_fit(recbench, train_step, case):
    recbench(train_step)

@pytest.mark.parametrize("case", cases(
    ("dlrm", 12, 85_000, 76, 288, 7, "table_wise", "column_wise"),
    ("dlrm_dcn", 8, 65_000, 48, 544, 8, "row_wise", "data_parallel"),
    ("deepfm", 13, 75_000, 64, 1088, 4, "table_wise", "row_wise"),
    ("deepfm", 10, 110_000, 44, 704, 9, "column_wise", "data_parallel"),
    ("sparsenn", 6, 350_000, 96, 1344, 11, "table_wise", "column_wise"),
    ("ebc", 9, 175_000, 88, 1472, 5, "table_wise", "row_wise"),
))
def test_held_out(recbench, train_step, case):
    recbench(train_step)
"""

SCALE = """
import pytest

@pytest.mark.recbench(model="dlrm", tables=26, rows=75_200_000, embedding_dim=128)
def test_terabyte(recbench, train_step):
    recbench(train_step)
"""


def results(project, name):
    return {one.id.partition("[")[2][:-1]: one for one in read_file(project.path / name).benchmarks}


def accuracy():
    with scratch_project(ACCURACY) as project:
        reports = [f"real{number}.json" for number in range(ROUNDS)]
        for report in reports:
            project.run("--recbench-cpus=2", "--recbench-set=budget=4", f"--recbench-json={report}")
        simulate = ["--recbench-cpus=2", "--recbench-json=simulated.json", "--recbench-simulate"]
        project.run(*simulate, "cpu", "--recbench-profile=graphs", "-k", "test_fit")
        command = ["pytest_recbench", "calibrate", *reports, "graphs", "--output=here.yaml"]
        subprocess.run(
            [sys.executable, "-m", *command], cwd=project.path, check=True, timeout=TIMEOUT
        )
        project.run(*simulate, "cpu", "-k", "test_held_out")
        uncalibrated = results(project, "simulated.json")
        project.run(*simulate, "here.yaml", "-k", "test_held_out")
        hardware = yaml.safe_load((project.path / "here.yaml").read_text())
        fitted = ("factors", "cache", "scratch", "collective_scratch", "reserved_memory")
        print({key: hardware.get(key) for key in fitted}, "\n")
        rounds = [results(project, report) for report in reports]
        compare(results(project, "simulated.json"), uncalibrated, rounds)


def compare(calibrated, uncalibrated, rounds):
    """Print the errors of calibrated times, and of uncalibrated memory."""
    print("| configuration | step | error | live tensors | error | resident | error |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    times = {}
    for name, result in sorted(calibrated.items()):
        runs, plain = [real[name] for real in rounds], uncalibrated[name]
        step, tensors = (
            statistics.median(run.metrics[metric].value for run in runs)
            for metric in ("step_time", "peak_tensor_bytes")
        )
        resident, peak = own_memory(runs)[0], plain.metrics["peak_memory"].value
        times[name] = (step, result.metrics["step_time"].value)
        print(
            f"| {name.replace(' x ', ' × ')} "
            f"| {step * 1e3:.1f} ms | {times[name][1] / step - 1:+.0%} "
            f"| {tensors / MIB:.0f} MiB | {plain.simulation.memory_range[0] / tensors - 1:+.1%} "
            f"| {resident / MIB:.0f} MiB | {peak / resident - 1:+.0%} |"
        )
    errors = [abs(math.log(ours / real)) for real, ours in times.values()]
    print(f"\ngeometric mean error of the step time: {math.expm1(statistics.fmean(errors)):.1%}")
    pairs = [
        sorted(times[name] for name in pair)
        for _, pair in itertools.groupby(times, lambda name: name.partition(":")[0])
    ]
    apart = [faster[1] < slower[1] for faster, slower in pairs if slower[0] > 1.2 * faster[0]]
    print(f"the faster sharding picked in {sum(apart)} of {len(apart)} pairs over 20% apart")


def watch_memory(over, peaks):
    """Of pytest and all that it has started, with shared pages counted once."""
    while not over.wait(0.1):
        total = 0
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
        peaks.append(total)


def scale():
    with scratch_project(SCALE) as project:
        for gpus in (64, 512):
            over, peaks, start = threading.Event(), [], time.monotonic()
            watcher = threading.Thread(target=watch_memory, args=(over, peaks))
            watcher.start()
            try:
                print(project.run(f"--gpus={gpus}", "--recbench-simulate=h100"))
            finally:
                over.set()
                watcher.join(10)
            print(f"{gpus} GPUs: {time.monotonic() - start:.0f} s, {max(peaks) / 2**30:.1f} GiB\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", choices=["accuracy", "scale"])
    {"accuracy": accuracy, "scale": scale}[parser.parse_args().part]()


if __name__ == "__main__":
    main()
