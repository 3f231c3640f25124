"""Compare the step time that recbench reports with that of a hand-written TorchRec loop.

    python scripts/fidelity.py

Both live in the same ranks. With each of recbench's turns the loop takes one of the same length.
"""

import json
import shutil
import statistics
from pathlib import Path

from scratch import scratch_project

LAUNCHES = 20

TESTS = """
import itertools, json, os, time
import pytest, torch, torch.distributed as dist
from scipy.stats import trim_mean
from by_hand import by_hand
from pytest_recbench.rank import serving

@pytest.mark.parametrize("launch", range(int(os.environ["LAUNCHES"])))
@pytest.mark.recbench(sharding="table_wise", pipeline=["plain", "sparse_dist"])
def test_step(recbench, train_step, monkeypatch, launch):
    name, ours, turns = recbench.settings.pipeline.name, serving.time_steps, []
    step = by_hand(name != "plain")

    def loop(run):
        dist.barrier()
        start = time.perf_counter()
        for _ in range(run.steps):
            step()
        seconds = torch.tensor(time.perf_counter() - start)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        if run.steps > 1 and not run.reset_peak:  # a measured turn, and not warm-up
            turns.append(seconds.item() / run.steps)

    def in_turns(built_in, run, world, order=itertools.count()):
        if loop_first := next(order) % 2:
            loop(run)
        ran = ours(built_in, run, world)
        if not loop_first:
            loop(run)
        return ran

    monkeypatch.setattr(serving, "time_steps", in_turns)
    reported = recbench(train_step).step_time
    if recbench.rank == 0:
        with open("ratios", "a") as file:
            print(json.dumps([name, reported / trim_mean(turns, 0.2)]), file=file)
"""


def main():
    with scratch_project(TESTS, blocks=48) as project:
        shutil.copy(Path(__file__).with_name("planted") / "by_hand.py", project.path)
        project.run("--recbench-cpus=2", LAUNCHES=str(LAUNCHES))
        ratios = [json.loads(line) for line in (project.path / "ratios").read_text().splitlines()]
    print("| pipeline | reported time, relative to the loop's | standard error | launches |")
    print("|---|--:|--:|--:|")
    for pipeline in dict(ratios):
        excess = [ratio - 1 for name, ratio in ratios if name == pipeline]
        error = statistics.stdev(excess) / len(excess) ** 0.5
        print(f"| `{pipeline}` | {statistics.fmean(excess):+.1%} | {error:.1%} | {len(excess)} |")


if __name__ == "__main__":
    main()
