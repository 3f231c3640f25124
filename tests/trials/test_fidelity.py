"""Costs that a harness can hide or invent, on seeded machines that misbehave."""

import random
from collections import Counter

import pytest
from support.simulation import Machine, SimulatedSide
from support.trials import alone, committed, live, recorded, sequential, stored

from pytest_recbench.controller.groups.failures import RanksError

STEP = 0.03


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


@pytest.mark.parametrize("mode", [live, committed, sequential])
class TestStalls:
    @pytest.mark.parametrize(("period", "seconds"), [(10, 0.18), (25, 0.45), (50, 0.9), (100, 1.5)])
    def test_one_is_caught_with_its_cost(self, monkeypatch, mode, period, seconds):
        verdicts, results = tally(monkeypatch, mode, STEP, stalling(period, seconds), spikes=0.005)
        assert verdicts["regressed"] >= 11
        cost = pytest.approx(seconds / period / STEP, rel=0.4)
        assert sum(result.metrics["mean_step_time"].change == cost for result in results) >= 10

    def test_its_period_and_its_line_are_named(self, monkeypatch, mode):
        _, results = tally(monkeypatch, mode, STEP, stalling(50, 0.9), seeds=3)
        for result in results:
            assert "every 50 steps" in result.diagnosis[0]
            assert "train.py:7" in result.diagnosis[0]

    def test_one_that_both_sides_have_is_no_regression(self, monkeypatch, mode):
        verdicts, _ = tally(monkeypatch, mode, stalling(50, 0.9), stalling(50, 0.9))
        assert not verdicts["regressed"]

    @pytest.mark.parametrize("spikes", [0.02, 0.06])
    def test_the_machines_spikes_are_not_the_codes(self, monkeypatch, mode, spikes):
        verdicts, _ = tally(monkeypatch, mode, STEP, STEP, seeds=25, spikes=spikes)
        assert not verdicts["regressed"]

    @pytest.mark.parametrize(
        "extra", [{60: 0.6}, {30: 0.6, 45: 0.6}, {30: 3}, {20: 0.6, 35: 0.6}, {30: 3, 47: 1.5}]
    )
    def test_slow_steps_at_the_start_of_a_job_are_no_stalls(self, monkeypatch, mode, extra):
        def cost(step, launch):
            return STEP + extra.get(step, 0)

        verdicts, _ = tally(monkeypatch, mode, STEP, cost, seeds=6, spikes=0.005)
        assert not verdicts["regressed"]

    def test_a_hundred_steps_of_30_ms_are_watched(self, monkeypatch, mode):
        _, results = tally(monkeypatch, mode, STEP, STEP, seeds=3)
        assert min(result.metrics["mean_step_time"].stalls.horizon for result in results) >= 100


def test_without_a_repository_stored_times_show_a_stall(monkeypatch):
    machine = Machine(monkeypatch)
    found = stored(SimulatedSide(machine, STEP), SimulatedSide(machine, stalling(50, 0.9)))
    assert found.failing == ["mean_step_time"]


def test_a_stall_that_the_update_did_not_look_for_is_no_regression(monkeypatch):
    machine = Machine(monkeypatch)
    sides = [SimulatedSide(machine, stalling(50, 0.9)) for _ in "ab"]
    assert committed(*sides).verdict == "unchanged"


def test_a_stall_is_not_called_unchanged_against_times_that_were_not_watched(monkeypatch):
    machine = Machine(monkeypatch)
    baselines = recorded(SimulatedSide(machine, STEP), in_repository=True)
    found = alone(SimulatedSide(machine, stalling(50, 0.9)), baselines=baselines)
    assert found.verdict == "inconclusive"


def test_stalls_at_random_are_seldom_called_unchanged(monkeypatch):
    chance = random.Random(0)
    verdicts, _ = tally(
        monkeypatch, live, STEP, lambda *_: STEP + 0.6 * (chance.random() < 0.03), spikes=0.002
    )
    assert verdicts["unchanged"] <= 2


def test_a_reference_that_breaks_later_leaves_the_verdict_of_its_runs(monkeypatch):
    def breaking(step, launch):
        if launch > 3:
            raise before.failure("it crashed")
        return STEP

    machine = Machine(monkeypatch)
    before = SimulatedSide(machine, breaking)
    result = live(before, SimulatedSide(machine, 1.4 * STEP))
    assert result.verdict == "regressed"
    assert any("gave no result" in note for note in result.notes)


@pytest.mark.parametrize("mode", [live, committed])
def test_sides_that_do_not_fit_together_are_timed_one_at_a_time(monkeypatch, mode):
    machine, sides = Machine(monkeypatch), []

    def filling(seconds):
        def cost(step, launch):
            if len(machine.running) > 1:
                raise sides[-1].failure("rank 0: CUDA out of memory")
            return seconds

        return SimulatedSide(machine, cost)

    sides += [filling(STEP), filling(1.2 * STEP)]
    result = mode(*sides)
    assert result.verdict == "regressed"
    assert "one at a time: when alive together, rank 0: CUDA out of memory" in str(result.notes)


def failing_beside_another(machine, text):
    def cost(step, launch):
        if len(machine.running) > 1:
            raise side.failure(text)
        return STEP

    side = SimulatedSide(machine, cost)
    return side


def test_a_candidates_other_failures_are_not_tried_again(monkeypatch):
    machine = Machine(monkeypatch)
    with pytest.raises(RanksError, match="IndexError"):
        live(SimulatedSide(machine, STEP), failing_beside_another(machine, "IndexError"))


@pytest.mark.parametrize("mode", [live, committed])
def test_a_loader_that_falls_behind_cannot_catch_up_between_turns(monkeypatch, mode):
    machine = noisy(monkeypatch, 0, spikes=0)
    found = mode(*(SimulatedSide(machine, 0.04, loader=time) for time in (0.005, 0.07)))
    assert found.verdict == "regressed"
    assert found.metrics["step_time"].change == pytest.approx(0.75, rel=0.2)
    assert found.metrics["data_wait"].value == pytest.approx(0.03, rel=0.15)


def test_a_loader_that_keeps_up_costs_nothing(monkeypatch):
    machine = noisy(monkeypatch, 0, spikes=0)
    found = live(*(SimulatedSide(machine, 0.04, loader=time) for time in (0.005, 0.03)))
    assert (found.verdict, found.notes) == ("unchanged", [])


def test_helpers_that_slow_both_sides_are_charged_to_their_own(monkeypatch):
    machine = noisy(monkeypatch, 0, spikes=0)
    found = live(SimulatedSide(machine, 0.019), SimulatedSide(machine, 0.019, helpers=1.5))
    assert found.verdict == "regressed"
    assert found.metrics["step_time"].change == pytest.approx(1.5, rel=0.15)
    assert "child processes" in found.diagnosis[0]


def test_a_cost_that_grows_is_caught(monkeypatch):
    verdicts, _ = tally(monkeypatch, live, STEP, lambda n, _: STEP * (1 + n / 150), spikes=0)
    assert verdicts == {"regressed": 12}


@pytest.mark.parametrize("bias", [0.0, 0.02])
def test_intervals_hold_when_launches_differ(monkeypatch, bias):
    missed = 0
    for seed in range(40):
        machine = Machine(monkeypatch, seed, step_noise=0.08, launch_noise=bias)
        found = live(SimulatedSide(machine, STEP), SimulatedSide(machine, 1.1 * STEP))
        low, high = found.metrics["step_time"].interval
        missed += not low <= 0.1 <= high
    # An interval that misses one time in twenty does so more often than this in 1.4% of studies.
    assert missed <= 5


def test_a_very_noisy_step_gets_long_runs_and_fails_nothing(monkeypatch):
    found = []
    for seed in range(20):
        machine = Machine(monkeypatch, seed, step_noise=0.3)
        found.append(live(SimulatedSide(machine, 0.007), SimulatedSide(machine, 0.007)))
    assert Counter(result.verdict for result in found)["unchanged"] >= 18
    assert [result.failing for result in found] == [[]] * 20
    assert max(len(result.timing.runs) for result in found) <= 4


def test_an_unclear_verdict_gets_a_shorter_last_run_from_the_rest_of_the_budget(monkeypatch):
    machine = Machine(monkeypatch, step_noise=0.4)
    found = live(SimulatedSide(machine, 0.007), SimulatedSide(machine, 0.0071), tolerance=0.01)
    *earlier, last = found.timing.runs
    assert last.seconds < min(run.seconds for run in earlier)
    assert found.measuring_time == pytest.approx(20, rel=0.02)


def test_a_large_change_needs_only_short_runs_however_noisy(monkeypatch):
    machine = Machine(monkeypatch, step_noise=0.15)
    found = live(SimulatedSide(machine, 0.007), SimulatedSide(machine, 0.021))
    assert [len(run.candidate) for run in found.timing.runs] == [8, 8]


@pytest.mark.parametrize("mode", [live, committed])
@pytest.mark.parametrize(
    ("factor", "verdict"), [(0.5, "improved"), (1.0, "unchanged"), (1.3, "regressed")]
)
def test_the_clock_decides_on_more_operators(monkeypatch, mode, factor, verdict):
    machine = noisy(monkeypatch, 0, spikes=0)
    found = mode(SimulatedSide(machine, STEP), SimulatedSide(machine, factor * STEP, ops=3))
    assert found.verdict == verdict


def test_a_steady_step_has_the_same_mean_as_typical_time(monkeypatch):
    metrics = alone(SimulatedSide(noisy(monkeypatch, 0, spikes=0), STEP)).metrics
    assert metrics["mean_step_time"].value == metrics["step_time"].value
