"""Measure what the plugin itself costs, against its targets. Run it on an otherwise idle machine.

python scripts/overhead.py
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TIMEOUT = 600

STARTS = """
import json, time, pytest

def note(**event):
    with open("events", "a") as file:
        print(json.dumps(event), file=file)

@pytest.mark.recbench(model=["dlrm", "deepfm", "sparsenn"], sharding=["table_wise", "row_wise"])
def test_train(recbench, train_step):
    stepped = []
    def step():
        if not stepped and recbench.rank == 0:
            note(first_step=time.time())
        stepped[:] = [True]
        train_step()
    recbench(step)
    if recbench.rank == 0:
        note(done=time.time())
"""

EIGHT_RANKS = """
import json, time, psutil, torch.distributed as dist

def test_up(process_group, train_step):
    dist.barrier()
    up = time.time()
    train_step()
    dist.barrier()
    if dist.get_rank() == 0:
        controller = psutil.Process().parent().parent()
        family = [controller, *controller.children(recursive=True)]
        pss = sum(process.memory_full_info().pss for process in family)
        with open("events", "w") as file:
            print(json.dumps({"up": up, "pss": pss}), file=file)
    dist.barrier()
"""

ONE_MILLISECOND = """
import json, time

def test_harness(recbench):
    inside = []
    def step():
        start = now = time.perf_counter()
        while now < start + 0.001:
            now = time.perf_counter()
        inside.append((start, now))
    recbench(step)
    with open("events", "w") as file:
        print(json.dumps({"inside": inside}), file=file)
"""


def run(source, *options):
    """Return when pytest was started, and what the test noted."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "test_it.py").write_text(source)
        started = time.time()
        command = [sys.executable, "-m", "pytest", "-q", *options]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL, timeout=TIMEOUT)
        events = [json.loads(line) for line in (folder / "events").read_text().splitlines()]
        return started, events


def start_up():
    started, events = run(STARTS, "--recbench-cpus=2", "--recbench-budget=1")
    firsts = [event["first_step"] for event in events if "first_step" in event]
    ends = [event["done"] for event in events if "done" in event]
    return firsts[0] - started, max(
        first - end for first, end in zip(firsts[1:], ends, strict=False)
    )


def eight_ranks():
    started, (event,) = run(EIGHT_RANKS, "--recbench-cpus=8")
    return event["up"] - started, event["pss"] / 2**30


def harness_share():
    """The mean gap between steps, relative to a step, without the untimed pauses between turns."""
    _, (event,) = run(ONE_MILLISECOND, "--recbench-cpus=1")
    gaps = [start - end for (_, end), (start, _) in itertools.pairwise(event["inside"])]
    return (100 * statistics.fmean(gap for gap in gaps if gap < 0.0002) / 0.001,)


def unrelated_run():
    """The median difference between runs with and without the plugin, taken in turns."""
    with tempfile.TemporaryDirectory() as folder:
        source = "import sys\ndef test_it(): assert 'torch' not in sys.modules\n"
        Path(folder, "test_it.py").write_text(source)

        def seconds(*options):
            start = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "pytest", "-q", *options],
                cwd=folder,
                env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
                check=True,
                stdout=subprocess.DEVNULL,
            )
            return time.perf_counter() - start

        return (1000 * statistics.median(seconds("-p", "recbench") - seconds() for _ in range(15)),)


TARGETS = {
    start_up: [
        ("first 2-rank benchmark steps after", 8, "s"),
        ("each later one, at worst", 1, "s"),
    ],
    eight_ranks: [("8 ranks are up after", 10, "s"), ("their memory, with pytest's", 1.5, "GiB")],
    harness_share: [("added to a 1 ms step", 1, "%")],
    unrelated_run: [("added to an unrelated pytest run", 30, "ms")],
}


def main():
    missed = False
    print("| what | median of 3 | target |\n|---|---|---|")
    for measure, targets in TARGETS.items():
        columns = zip(*(measure() for _ in range(3)), strict=True)
        for (what, limit, unit), values in zip(targets, columns, strict=True):
            value = statistics.median(values)
            missed |= value >= limit
            print(f"| {what} | {value:.2f} {unit} | under {limit} {unit} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
