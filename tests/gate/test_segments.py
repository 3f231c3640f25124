"""What is made of two sides' segments."""

import numpy as np
import pytest

from pytest_recbench.gate.segments import (
    Segments,
    Spot,
    segment_change,
    slowest_spot,
    time_that_work_adds_to,
)
from pytest_recbench.gate.stats.segments import typical_times
from pytest_recbench.records.counts import Line

OPERATORS = [f"op{number % 7}" for number in range(100)]
USUAL = np.random.default_rng(0).lognormal(-9, 1, 200)
STEP = USUAL.sum()


def line(number):
    return Line(file="train.py", number=number)


def rank(seconds=USUAL, errors=None, operators=OPERATORS):
    errors = 0.01 * seconds if errors is None else errors
    return Segments(operators, seconds, errors, [line(number) for number in range(len(seconds))])


def slowed(share, *indices):
    seconds = USUAL.copy()
    seconds[list(indices)] += share * STEP / len(indices)
    return seconds


def change(*ours):
    return segment_change(ours, [rank()] * len(ours), STEP)


@pytest.mark.parametrize("machine", [0.6, 1.0, 1.7])
@pytest.mark.parametrize("share", [0.0, 0.02, 0.1, 3.0])
def test_added_work_is_read_in_full_at_any_pace_of_the_machine(machine, share):
    assert change(rank(machine * slowed(share, 40))).share == pytest.approx(share, abs=1e-9)


def test_work_that_only_moves_adds_nothing():
    moved, largest = USUAL.copy(), USUAL.argmax()
    moved[0], moved[largest] = USUAL[0] + USUAL[largest], 0
    assert change(rank(moved)).share == pytest.approx(0, abs=1e-9)


def test_segments_that_differ_within_their_scatter_add_nothing():
    scattered = USUAL * np.random.default_rng(2).uniform(0.98, 1.02, 200)
    assert change(rank(scattered)).share == 0


def test_work_on_one_rank_alone_is_left_to_whole_steps():
    assert change(rank(slowed(0.1, 40)), rank()).share == pytest.approx(0, abs=1e-9)


def test_ranks_that_agree_give_their_mean():
    assert change(rank(slowed(0.08, 40)), rank(slowed(0.12, 40))).share == pytest.approx(0.1)


@pytest.mark.parametrize(("work", "divisor"), [(1.0, 1.0), (0.64, 0.8), (0.2, 1.0), (0.0, 1.0)])
def test_only_the_waits_of_a_busy_step_grow_with_its_work(work, divisor):
    assert time_that_work_adds_to(1.0, work) == pytest.approx(divisor)


def with_operators(times, name="sort"):
    seconds = np.insert(USUAL, 60, np.ravel([[1e-6, time] for time in times]))
    return rank(seconds, operators=[*OPERATORS[:30], *[name] * len(times), *OPERATORS[30:]])


def test_a_new_operator_is_counted_and_named():
    found = change(with_operators([0.1 * STEP]))
    assert found.share == pytest.approx(0.1, abs=0.01)
    assert slowest_spot([found]) == (Spot(line(61), "sort"), pytest.approx(0.1, abs=0.01))


def test_a_further_call_of_an_operator_is_counted_and_no_other_call_is_blamed():
    found = change(with_operators([0.1 * STEP], "op3"))
    assert found.share == pytest.approx(0.1, abs=0.01)
    assert slowest_spot([found]) is None


def test_the_cost_of_timing_further_operators_is_no_slowdown():
    cheapest = USUAL.reshape(-1, 2).sum(axis=1).min()
    assert change(with_operators([cheapest] * 60)).share <= 0


def test_steps_that_have_little_in_common_are_not_compared():
    assert change(rank(operators=[*OPERATORS[:40], *["other"] * 60])) is None


def test_a_gap_is_named_as_python():
    assert slowest_spot([change(rank(slowed(0.1, 40)))])[0] == Spot(line(40), None)


def test_an_operator_that_only_replaces_another_is_not_blamed():
    old = with_operators([0.3 * STEP], "gather")
    new = with_operators([0.3 * STEP], "index")
    new.seconds[40] += 0.08 * STEP
    assert slowest_spot([segment_change([new], [old], STEP)]) is None


def test_no_spot_is_named_for_work_in_several():
    assert slowest_spot([change(rank(slowed(0.1, 40, 41, 90)))]) is None


def test_a_changing_pace_and_interruptions_hardly_move_the_typical_times():
    random = np.random.default_rng(1)

    def launch(seconds):
        cycles = seconds * random.lognormal(0, 0.3, (16, 1)) * random.lognormal(0, 0.05, (16, 200))
        cycles[range(16), random.integers(100, 200, size=16)] += STEP
        return [rank(*typical_times(list(cycles)))]

    shares = []
    for _ in range(20):
        ours, theirs = launch(slowed(0.02, 40)), launch(USUAL)
        shares.append(segment_change(ours, theirs, theirs[0].seconds.sum()).share)
    assert shares == pytest.approx([0.02] * 20, abs=0.005)
