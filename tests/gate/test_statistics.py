"""The arithmetic, on seeded and on recorded step times.

`dlrm_2rank_cpu.csv` has 16 runs of two identical DLRM groups on CPU ranks, in turns of one step.
`h100_steps.jsonl` has runs of two identical processes on an H100, in turns of eight steps, for
three sizes of a model with embedding bags, from one that waits for Python to one that does not.
"""

import collections
import csv
import json
import math
import random
from itertools import combinations, permutations
from pathlib import Path
from statistics import fmean

import pytest
from scipy import stats
from support.records import compare, entry

from pytest_recbench.gate.stats.intervals import CHECKS, Ratio, across_runs
from pytest_recbench.gate.stats.step_times import (
    RankTurn,
    Turn,
    describe_stalls,
    find_straggler,
    stall_share,
    trimmed_mean,
)
from pytest_recbench.records.baselines import Reading
from pytest_recbench.records.metrics import METRICS

DATA = Path(__file__).parents[1] / "data"
SPREAD = METRICS["step_time"].spread


def turn(*ends_by_rank):
    return Turn(len(ends_by_rank[0]), [RankTurn(ends) for ends in ends_by_rank])


def test_the_slowest_rank_sets_the_time_and_a_delay_counts_once():
    merged = turn([1, 7, 8], [6, 7, 8])
    assert merged.step_times() == [6, 1, 1]
    assert merged.costs["step_time"] == pytest.approx(8 / 3)


def test_the_straggler_is_the_rank_that_arrives_last():
    waiting = [[30 * step + 1, 30 * step + 30] for step in range(4)]
    late = [[30 * step + 21, 30 * step + 30] for step in range(4)]
    straggler = find_straggler([waiting, late, waiting])
    assert (straggler.rank, straggler.delay) == (1, 20)
    assert find_straggler([waiting, [late[0], *waiting[1:]]]) is None
    assert find_straggler([late, late, waiting]) is None


def test_a_run_has_yuens_trimmed_mean_and_error():
    values = [random.Random(seed).gauss(0, 1) for seed in range(20)]
    ratio = Ratio.of_blocks(values)
    assert ratio.center == pytest.approx(stats.trim_mean(values, 0.2))
    error = stats.mstats.trimmed_stde(values, (0.2, 0.2))
    assert math.sqrt(ratio.variance) == pytest.approx(error, rel=0.03)


def test_intervals_hold_over_all_checks_of_heavy_tailed_data():
    generator, misses = random.Random(0), 0
    for _ in range(300):
        runs = []
        for _ in range(CHECKS[-1]):
            bias = generator.gauss(0, SPREAD)
            noise = [generator.gauss(0, 0.03) / generator.uniform(0.2, 1) for _ in range(8)]
            runs.append(Ratio.of_blocks([bias + one for one in noise]))
        intervals = [across_runs(runs[:count], SPREAD) for count in CHECKS]
        misses += any(not one.low <= 0 <= one.high for one in intervals)
    assert misses <= 300 * 0.05


def blocks(steps):
    return [fmean(steps[at : at + 4]) for at in range(0, len(steps), 4)]


def recorded(model):
    """For each run, the blocks of both sides."""
    steps = collections.defaultdict(lambda: collections.defaultdict(dict))
    if model == "cpu":
        with (DATA / "dlrm_2rank_cpu.csv").open() as file:
            for row in csv.DictReader(file):
                times = steps[row["launch"]][row["side"]]
                times[row["turn"]] = max(times.get(row["turn"], 0), float(row["wall_s"]))
    for row in map(json.loads, (DATA / "h100_steps.jsonl").read_text().splitlines()):
        if row["model"] == model:
            steps[row["run"]][row["side"]] = dict(enumerate(row["steps_us"]))
    return [[blocks(list(side.values())[-32:]) for side in run.values()] for run in steps.values()]


def ratios(model, slowdown=1.0):
    return [
        Ratio.of_blocks([math.log(slowdown * a / b) for a, b in zip(*run, strict=True)])
        for run in recorded(model)
    ]


@pytest.mark.parametrize("model", ["cpu", "launch_bound", "mixed", "gpu_bound"])
def test_no_single_recorded_run_clears_a_slowdown_of_ten_percent(model):
    intervals = [across_runs([run], SPREAD) for run in ratios(model, 1.1)]
    assert min(one.high for one in intervals) >= math.log(1.1)


@pytest.mark.parametrize("model", ["cpu", "launch_bound", "mixed", "gpu_bound"])
def test_no_two_recorded_runs_of_identical_code_raise_an_alarm(model):
    intervals = [across_runs(runs, SPREAD) for runs in combinations(ratios(model), 2)]
    assert max(max(one.low, -one.high) for one in intervals) < math.log(1.05)


def test_any_two_runs_show_a_tenth_on_a_gpu_that_is_kept_busy():
    intervals = [across_runs(runs, SPREAD) for runs in combinations(ratios("gpu_bound", 1.1), 2)]
    assert min(one.low for one in intervals) > math.log(1.05)


def stored_verdicts(model, slowdown=1.0):
    def sample(times, factor=1.0):
        times = [factor * time for time in times[:6]]
        return entry(step_time=Reading(value=trimmed_mean(times), unit="s", sample=times))

    # A sample is one turn, so the first step of each recorded turn is left out.
    rows = map(json.loads, (DATA / "h100_steps.jsonl").read_text().splitlines())
    steps = [row["steps_us"] for row in rows if row["model"] == model]
    pairs = permutations([blocks([t for n, t in enumerate(one) if n % 8]) for one in steps], 2)
    found = [compare(sample(old), sample(new, slowdown)) for old, new in pairs]
    return {comparison.metrics["step_time"].verdict for comparison in found}


def test_stored_times_decide_on_a_gpu_that_is_kept_busy():
    assert stored_verdicts("gpu_bound") == {"unchanged"}
    assert stored_verdicts("gpu_bound", 1.1) == {"regressed"}


@pytest.mark.parametrize("model", ["launch_bound", "mixed"])
def test_stored_times_raise_no_alarm_on_a_gpu_that_waits_for_python(model):
    assert "regressed" not in stored_verdicts(model)


def test_a_stall_is_what_trimming_leaves_out():
    steps = [0.01 + 0.5 * (step % 50 == 49) for step in range(100)]
    assert stall_share(blocks(steps)) == pytest.approx(1)
    assert describe_stalls(steps) == (pytest.approx(0.5), 50)
