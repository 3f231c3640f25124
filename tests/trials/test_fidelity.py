"""Costs that a harness can hide or invent, on seeded machines that misbehave."""

import math
import random
import statistics
from collections import Counter

import pytest
from support.simulation import Machine, SimulatedSide
from support.trials import alone, live, run, sequential, stored

from pytest_recbench.controller.groups.failures import RanksError
from pytest_recbench.controller.trials.stored import UpdateTrial

STEP = 0.03
EARLY = {41, 46, 53, 55}


def noisy(monkeypatch, seed, spikes=0.02):
    machine = Machine(monkeypatch, seed, step_noise=0.1, launch_noise=0.01)
    machine.spikes = spikes
    return machine


def stalling(period, seconds):
    return lambda step, _: STEP + seconds * (step % period == period - 1)


def tally(monkeypatch, mode, before, after, seeds=12, **machine):
    results = []
    for seed in range(seeds):
        seeded = noisy(monkeypatch, seed, **machine)
        results.append(mode(SimulatedSide(seeded, before), SimulatedSide(seeded, after)))
    return Counter(result.verdict for result in results), results


@pytest.mark.parametrize("mode", [live, stored, sequential])
class TestStalls:
    @pytest.mark.parametrize(("period", "seconds"), [(10, 0.18), (50, 0.9), (100, 1.5)])
    def test_one_is_caught_with_its_period_and_its_cost(self, monkeypatch, mode, period, seconds):
        verdicts, results = tally(monkeypatch, mode, STEP, stalling(period, seconds))
        assert verdicts == {"regressed": 12}
        # The machine can hold up one of the few stalls that a run sees.
        cost = pytest.approx(seconds / period / STEP, rel=0.4)
        assert sum(result.metrics["mean_step_time"].change == cost for result in results) >= 11
        told = [result.diagnosis[0] for result in results]
        assert sum(f"every {period} steps" in one and "train.py:7" in one for one in told) >= 11

    def test_one_that_costs_about_the_tolerance_is_found(self, monkeypatch, mode):
        _, results = tally(monkeypatch, mode, STEP, stalling(100, 0.15), spikes=0)
        assert {result.metrics["mean_step_time"].stalls.period for result in results} == {100}

    def test_one_that_both_sides_have_is_no_regression(self, monkeypatch, mode):
        verdicts, _ = tally(monkeypatch, mode, stalling(50, 0.9), stalling(50, 0.9))
        assert not verdicts["regressed"]

    def test_the_machines_spikes_are_not_the_codes(self, monkeypatch, mode):
        _, results = tally(monkeypatch, mode, STEP, STEP, seeds=25, spikes=0.06)
        assert ["mean_step_time"] not in [result.failing for result in results]

    def test_one_slow_step_early_in_a_job_is_not_a_stall(self, monkeypatch, mode):
        verdicts, _ = tally(monkeypatch, mode, STEP, lambda step, _: 0.6 if step == 60 else STEP)
        assert not verdicts["regressed"]

    @pytest.mark.parametrize("slow", [(30, 45), (39, 99), (50, 130)])
    def test_two_slow_steps_do_not_make_a_period(self, monkeypatch, mode, slow):
        verdicts, _ = tally(monkeypatch, mode, STEP, lambda step, _: 0.6 if step in slow else STEP)
        assert not verdicts["regressed"]

    @pytest.mark.parametrize("extra", [{30: 3}, {20: 0.6, 35: 0.6}, {30: 3, 47: 1.5}])
    def test_start_up_cannot_fill_a_short_launch(self, monkeypatch, mode, extra):
        verdicts, _ = tally(monkeypatch, mode, STEP, lambda n, _: STEP + extra.get(n, 0), seeds=6)
        assert not verdicts["regressed"]

    def test_a_slow_first_step_does_not_shorten_a_period(self, monkeypatch, mode):
        def starting(then):
            return lambda step, launch: then(step, launch) + 1.5 * (step == 39)

        _, results = tally(
            monkeypatch, mode, starting(lambda *_: STEP), starting(stalling(100, 1.5))
        )
        assert {result.metrics["mean_step_time"].stalls.period for result in results} == {100}

    def test_a_hundred_steps_of_30_ms_are_watched(self, monkeypatch, mode):
        _, results = tally(monkeypatch, mode, STEP, STEP, seeds=3)
        assert min(result.metrics["mean_step_time"].stalls.horizon for result in results) >= 100


@pytest.mark.parametrize("mode", [live, stored])
@pytest.mark.parametrize("ops", [1, 2])
class TestSize:
    def slowed(self, monkeypatch, mode, ops, factor, seed=0):
        machine = Machine(monkeypatch, seed, step_noise=0.1, launch_noise=0.05)
        after = SimulatedSide(machine, STEP * factor, ops=1000 * ops)
        result = mode(SimulatedSide(machine, STEP, ops=1000), after)
        assert result.verdict == "regressed"
        return result.metrics["mean_step_time"]

    def test_a_large_slowdown_is_nearly_always_right_to_a_quarter(self, monkeypatch, mode, ops):
        changes = [self.slowed(monkeypatch, mode, ops, 1.4, seed).change for seed in range(40)]
        assert sum(change == pytest.approx(0.4, rel=0.25) for change in changes) >= 37

    def test_an_odd_launch_made_for_the_size_takes_back_no_failure(self, monkeypatch, mode, ops):
        machine = Machine(monkeypatch)
        after = SimulatedSide(machine, lambda _, n: STEP * (1.4 if n < 3 else 0.5), ops=1000 * ops)
        result = mode(SimulatedSide(machine, STEP, ops=1000), after)
        assert after.launches > 2
        assert result.verdict == "regressed"

    def test_one_whose_size_is_plain_gets_no_further_launch(self, monkeypatch, mode, ops):
        assert len(self.slowed(monkeypatch, mode, ops, 3).launches) == 2


def test_a_control_that_breaks_after_the_verdict_takes_back_no_failure(monkeypatch):
    def breaking(step, launch):
        if launch > 2:
            raise RanksError("failed", "out of memory")
        return STEP

    machine = Machine(monkeypatch)
    result = live(SimulatedSide(machine, breaking), SimulatedSide(machine, 1.4 * STEP))
    assert result.verdict == "regressed"
    assert any("gave no result" in note for note in result.notes)


def test_stalls_without_a_period_are_known_by_their_side(monkeypatch):
    chance = random.Random(0)
    verdicts, results = tally(
        monkeypatch, live, STEP, lambda *_: STEP + 0.6 * (chance.random() < 0.03), spikes=0.002
    )
    assert verdicts["regressed"] >= 11
    assert any("on this side only" in line for result in results for line in result.diagnosis)


def test_stalls_that_fall_into_the_first_turns_do_not_discredit_turns(monkeypatch):
    machine = Machine(monkeypatch)
    after = SimulatedSide(machine, lambda n, launch: STEP + 0.6 * (launch == 1 and n in EARLY))
    assert not any(
        "one at a time" in note for note in live(SimulatedSide(machine, STEP), after).notes
    )


def test_frequent_stalls_without_a_period_are_counted_once(monkeypatch):
    chance = random.Random(0)
    _, results = tally(monkeypatch, live, STEP, lambda *_: STEP * (1 + 4 * (chance.random() < 0.2)))
    changes = [result.metrics["mean_step_time"].change for result in results]
    assert statistics.median(changes) == pytest.approx(0.8, rel=0.25)


@pytest.mark.parametrize("mode", [live, stored])
def test_a_loader_that_falls_behind_cannot_catch_up_between_turns(monkeypatch, mode):
    machine = noisy(monkeypatch, 0, spikes=0)
    found = mode(*(SimulatedSide(machine, 0.04, loader=time) for time in (0.005, 0.07)))
    assert found.verdict == "regressed"
    assert found.metrics["step_time"].change == pytest.approx(0.75, rel=0.1)
    assert found.metrics["data_wait"].value == pytest.approx(0.03, rel=0.1)


def test_a_loader_that_keeps_up_leaves_the_turns_in_place(monkeypatch):
    machine = noisy(monkeypatch, 0, spikes=0)
    found = live(*(SimulatedSide(machine, 0.04, loader=time) for time in (0.005, 0.03)))
    assert (found.verdict, found.notes) == ("unchanged", [])


def test_helpers_that_slow_both_sides_are_charged_to_their_own(monkeypatch):
    machine = noisy(monkeypatch, 0)
    found = live(SimulatedSide(machine, 0.019), SimulatedSide(machine, 0.019, helpers=1.5))
    assert found.verdict == "regressed"
    assert found.metrics["step_time"].change == pytest.approx(1.5, rel=0.15)
    assert "child processes" in found.diagnosis[0]


@pytest.mark.parametrize("mode", [live, stored])
def test_a_cost_that_grows_is_named_and_never_unchanged(monkeypatch, mode):
    verdicts, results = tally(monkeypatch, mode, STEP, lambda step, _: STEP * (1 + step / 300))
    assert not verdicts["unchanged"]
    assert sum("grows with the step number" in "".join(one.notes) for one in results) >= 8


def test_a_machine_that_slows_mildly_during_two_launches_is_no_growing_cost(monkeypatch):
    def cost(step, launch):
        return STEP * (1 + step / 600 * (launch <= 2))

    found = run(UpdateTrial, SimulatedSide(Machine(monkeypatch), cost))
    assert not found.metrics["mean_step_time"].stalls.growth


@pytest.mark.parametrize("bias", [0.0, 0.05])
def test_paired_intervals_hold_when_launches_differ(monkeypatch, bias):
    missed = 0
    for seed in range(40):
        machine = Machine(monkeypatch, seed, step_noise=0.08, launch_noise=bias)
        found = live(SimulatedSide(machine, STEP), SimulatedSide(machine, 1.1 * STEP))
        low, high = found.metrics["step_time"].interval
        missed += not low <= 0.1 <= high
    # An interval that misses one time in twenty does so more often than this in 1.4% of studies.
    assert missed <= 5


@pytest.mark.parametrize("mode", [live, sequential])
def test_one_pair_of_launches_is_never_enough_for_unchanged(monkeypatch, mode):
    machine = Machine(monkeypatch)
    sides = [SimulatedSide(machine, STEP) for _ in "ab"]
    assert mode(*sides, tolerance=5.0).verdict == "unchanged"
    assert [side.launches for side in sides] == [2, 2]


@pytest.mark.parametrize("mode", [live, stored])
@pytest.mark.parametrize(("factor", "verdict"), [(0.5, "improved"), (1.0, "regressed")])
def test_more_operators_fail_unless_the_step_is_faster(monkeypatch, mode, factor, verdict):
    machine = noisy(monkeypatch, 0)
    found = mode(SimulatedSide(machine, STEP), SimulatedSide(machine, factor * STEP, ops=3))
    assert found.verdict == verdict


def test_the_percentiles_are_of_the_same_steps_as_the_step_time(monkeypatch):
    machine = Machine(monkeypatch)
    slower_later = SimulatedSide(machine, lambda _, launch: STEP if launch == 1 else 2 * STEP)
    found = stored(SimulatedSide(machine, STEP / 2), slower_later)
    assert found.timing.p90 >= found.metrics["step_time"].value


def test_a_steady_step_has_the_same_mean_as_typical_time(monkeypatch):
    metrics = alone(SimulatedSide(noisy(monkeypatch, 0, spikes=0), STEP)).metrics
    assert math.isclose(metrics["mean_step_time"].value, metrics["step_time"].value)


@pytest.mark.parametrize(("launch_noise", "launches"), [(0.01, 4), (0.15, 8)])
def test_an_update_ends_once_its_launches_agree(monkeypatch, launch_noise, launches):
    machine = Machine(monkeypatch, step_noise=0.05, launch_noise=launch_noise)
    result = run(UpdateTrial, SimulatedSide(machine, STEP))
    assert len(result.metrics["step_time"].launches) == launches
