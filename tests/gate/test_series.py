import collections
import csv
import json
import math
import random
import statistics
from pathlib import Path

import pytest

from pytest_recbench.gate.stats import intervals
from pytest_recbench.gate.stats.stragglers import find_straggler
from pytest_recbench.gate.stats.turns import RankTurn, Turn, join
from pytest_recbench.gate.stats.warmup import has_settled, warmup_length


def turn(*ends_by_rank):
    return Turn(len(ends_by_rank[0]), [RankTurn(ends) for ends in ends_by_rank])


@pytest.mark.parametrize(
    ("series", "length"),
    [
        ([200] + [2] * 20, 1),
        ([200, 50, 2, 9, 9, 9, 9] + [2] * 20, 7),
        ([2] * 20, 0),
        ([200] + [2] * 9 + [900] + [2] * 9, 1),
        ([200] + [2, 2, 2, 8] * 6, 1),
    ],
)
def test_warmup_is_the_slow_start_alone(series, length):
    assert warmup_length(series) == length
    assert has_settled(series)


@pytest.mark.parametrize("factor", [0.97, 1.03])
def test_a_steady_trend_has_not_settled(factor):
    assert not has_settled([factor**step for step in range(40)])


def test_warmup_of_real_gpu_runs(public_data):
    runs = json.loads((public_data / "gpu-step-times/megatron_h100.json").read_text())
    assert len(runs) == 27
    for name, series in runs.items():
        level = statistics.median(series)
        spiked = [*series[:-9], 100 * level, *series[-8:]]
        for length in map(warmup_length, (series, spiked)):
            assert 1 <= length <= len(series) // 4, name
            assert series[length] < 1.2 * level, name


def test_the_slowest_rank_sets_the_time_and_a_delay_counts_once():
    merged = turn([1, 7, 8], [6, 7, 8])
    assert merged.step_times() == [6, 1, 1]
    assert merged.costs["step_time"] == pytest.approx(8 / 3)


def test_joined_turns_each_last_as_long_as_their_slowest_rank():
    assert join([turn([1], [3]), turn([3], [1])]).step_times() == [3, 3]


def test_the_straggler_is_the_rank_that_arrives_last():
    waiting = [[30 * step + 1, 30 * step + 30] for step in range(4)]
    late = [[30 * step + 21, 30 * step + 30] for step in range(4)]
    straggler = find_straggler([waiting, late, waiting])
    assert (straggler.rank, straggler.delay) == (1, 20)
    assert find_straggler([waiting, [late[0], *waiting[1:]]]) is None
    assert find_straggler([late, late, waiting]) is None


@pytest.mark.parametrize("alpha_of", [intervals.look_alpha, intervals.paired_look_alpha])
def test_all_looks_together_spend_no_more_than_alpha(alpha_of):
    early = sum(map(alpha_of, range(10_000)))
    assert early + 2 * intervals.LAST_LOOK_ALPHA <= intervals.ALPHA


def test_intervals_hold_under_repeated_looks_at_heavy_tailed_data():
    generator, misses = random.Random(0), 0
    for _ in range(400):
        data = [generator.gauss(0, 1) / generator.uniform(0.1, 1) for _ in range(320)]
        looks = [intervals.within_launch(data[: 5 * 2**look]) for look in range(7)]
        bounds = [found.bounds(intervals.look_alpha(look)) for look, found in enumerate(looks)]
        misses += any(not low <= 0 <= high for low, high in bounds)
    assert misses <= 400 * intervals.ALPHA


def test_recorded_pairs_of_identical_code_raise_no_alarm_and_show_a_planted_one():
    walls = collections.defaultdict(float)
    with (Path(__file__).parents[1] / "data/dlrm_2rank_cpu.csv").open() as file:
        for row in csv.DictReader(file):
            key = int(row["launch"]), row["side"], int(row["turn"])
            walls[key] = max(walls[key], float(row["wall_s"]))

    def block(launch, side, start):
        return sum(walls[launch, side, index] for index in range(start, start + 4))

    launches = [
        intervals.within_launch(
            [math.log(block(launch, "A", at) / block(launch, "B", at)) for at in range(0, 120, 4)]
        )
        for launch in range(16)
    ]
    alpha, tolerance = intervals.look_alpha(0), math.log(1.05)
    for launch in launches:
        low, high = intervals.across_paired_launches([launch], 0.02, 3).bounds(alpha)
        assert low < 0 < high
    for start in range(0, 16, 8):
        low, _ = intervals.across_paired_launches(launches[start : start + 8], 0.02, 3).bounds(
            alpha
        )
        assert low + math.log(1.10) > tolerance
