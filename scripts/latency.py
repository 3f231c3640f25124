"""Compare recbench's all-reduce latency with a bare torch.distributed loop.

    python scripts/latency.py

Both live in the same ranks. With each of recbench's turns the loop takes one of the same length.
"""

import json
import statistics

from scratch import scratch_project

LAUNCHES = 100

IN_TURNS = """
import itertools, json, time
import pytest, torch, torch.distributed as dist
from scipy.stats import trim_mean
from pytest_recbench.rank import serving

@pytest.mark.parametrize("launch", range({launches}))
@pytest.mark.recbench(collective="all_reduce", size=["1KiB", "4MiB"])
def test_latency(recbench, collective, monkeypatch, launch):
    size, ours, turns, order = recbench.settings.size, serving.time_steps, [], itertools.count()
    tensor = torch.zeros(size // 4)

    def loop(run):
        dist.barrier()
        start = time.perf_counter()
        for _ in range(run.steps):
            dist.all_reduce(tensor)
        seconds = torch.tensor(time.perf_counter() - start)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        if run.steps > 1 and not run.reset_peak:  # a measured turn, and not warm-up
            turns.append(seconds.item() / run.steps)

    def in_turns(step, run, world):
        if loop_first := next(order) % 2:
            loop(run)
        ran = ours(step, run, world)
        if not loop_first:
            loop(run)
        return ran

    monkeypatch.setattr(serving, "time_steps", in_turns)
    reported = recbench(collective).step_time
    if recbench.rank == 0:
        with open("times", "a") as file:
            print(json.dumps([size, reported, trim_mean(turns, 0.2)]), file=file)
"""


def main():
    with scratch_project(IN_TURNS.format(launches=LAUNCHES), blocks=8) as project:
        project.run("--recbench-cpus=2")
        times = [json.loads(line) for line in (project.path / "times").read_text().splitlines()]
    for size in sorted({size for size, _, _ in times}):
        excess = [ours / bare - 1 for of, ours, bare in times if of == size]
        latency = statistics.median(ours for of, ours, _ in times if of == size)
        print(
            f"{size:,} B: {latency * 1e6:,.0f} µs, {statistics.fmean(excess):+.1%} on the loop "
            f"(standard error {statistics.stdev(excess) / len(excess) ** 0.5:.1%})"
        )


if __name__ == "__main__":
    main()
