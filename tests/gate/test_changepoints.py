import csv

import numpy as np
import pytest

from pytest_recbench.history.changes import find_changes

SEEDS = range(200)


def noisy(seed, levels):
    return np.asarray(levels) * (
        1 + 0.02 * np.random.default_rng(seed).standard_normal(len(levels))
    )


def test_a_5_percent_step_in_2_percent_noise_is_placed_within_two_runs():
    found = [find_changes(noisy(seed, [1.0] * 30 + [1.05] * 30), 0.02).steps for seed in SEEDS]
    placed = [len(steps) == 1 and abs(steps[0].run - 30) <= 2 for steps in found]
    assert np.mean(placed) >= 0.9


def test_noise_and_outliers_raise_nothing():
    levels = np.ones(60)
    levels[[0, 17, 40, 41]] = 3, 0.5, 1.5, 1.5
    found = [find_changes(noisy(seed, levels), 0.02) for seed in SEEDS]
    assert np.mean([bool(one.steps or one.drift) for one in found]) <= 0.02
    assert all({0, 17, 40, 41} <= set(one.outliers) for one in found)


def test_creep_of_a_fifth_of_a_percent_a_run_is_drift():
    found = [find_changes(noisy(seed, 1.002 ** np.arange(60)), 0.02) for seed in SEEDS]
    assert np.mean([not one.steps and 0.08 < one.drift < 0.17 for one in found]) >= 0.9


def test_a_step_on_top_of_drift():
    found = find_changes(noisy(0, 1.003 ** np.arange(80) * np.repeat([1, 1.3], 40)), 0.02)
    (step,) = found.steps
    assert (step.run, step.after / step.before) == (40, pytest.approx(1.3, abs=0.03))
    assert found.drift == pytest.approx(0.27, abs=0.06)


@pytest.mark.parametrize("latest", [1, 2, 3])
def test_a_new_level_is_a_step_once_it_has_held_for_three_runs(latest):
    found = find_changes(noisy(0, [1.0] * 20 + [1.5] * latest), 0.02)
    assert ([step.run for step in found.steps], found.unconfirmed[:1]) == (
        ([20], []) if latest == 3 else ([], [20])
    )


def test_counters_need_no_statistics():
    steps = find_changes([0, 0, float("nan"), 2, 2], 0.02, exact=True).steps
    assert [(step.run, step.before, step.after) for step in steps] == [(3, 0, 2)]


@pytest.mark.parametrize(("name", "outliers"), [("A", [22, 29]), ("B", [31]), ("C", [17])])
def test_real_outliers_are_no_change_points(public_data, name, outliers):
    lines = (public_data / f"history/outlier_{name}.csv").read_text().splitlines()
    values = [float(row["svs"]) for row in csv.DictReader(x for x in lines if x and x[0] != "#")]
    found = find_changes(values, 0.02)
    assert set(outliers) <= set(found.outliers)
    assert not [step for step in found.steps for run in outliers if abs(step.run - run) <= 1]
    assert found.unconfirmed == ([26] if name == "C" else [])
