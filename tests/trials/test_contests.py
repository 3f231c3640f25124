"""Ranking variants, on seeded timings."""

from dataclasses import replace

import pytest
from support.simulation import Machine, SimulatedSide, trial_options
from support.trials import measure

from pytest_recbench.controller.groups.failures import RanksError
from pytest_recbench.controller.trials.ranking import Variant, time_variants
from pytest_recbench.gate.rankings import VariantSet, build_rankings
from pytest_recbench.gate.results import build_result

STEP = 0.03


def rank(sides, budget=20.0, why_not_together=None):
    """Each side first has its own trial, as in a run. They are named a, b, c and so on."""
    variants = []
    for name, side in zip("abcdefgh", sides, strict=False):
        side.test = replace(side.test, id=name)
        trial = measure(side, trial_options(is_ranked=True))
        result = build_result(trial.trial_result())
        variants.append(Variant(side, side.test, trial.first.data, result, trial.sample))
    times = time_variants(variants, budget, lambda activity: None, why_not_together)
    all_ = VariantSet(setting="kind", ids=tuple(one.test.id for one in variants))
    (ranking,), _ = build_rankings([all_], [one.result for one in variants], {}, {all_: times})
    return ranking


def places(ranking):
    return {one.id: one.place for one in ranking.ranking}


def changes(ranking):
    return {one.id: one.change for one in ranking.ranking}


def noisy_rankings(monkeypatch, factors, launch_noise, **options):
    for seed in range(20):
        machine = Machine(monkeypatch, seed, step_noise=0.12, launch_noise=launch_noise)
        machine.spikes = 0.005
        yield rank([SimulatedSide(machine, STEP * factor) for factor in factors], **options)


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


def test_two_identical_variants_tie_ahead_of_one_that_is_a_tenth_slower(monkeypatch):
    found = [places(one) for one in noisy_rankings(monkeypatch, [1.1, 1, 1], launch_noise=0.01)]
    assert found.count({"a": 3, "b": 1, "c": 1}) >= 19


@pytest.mark.parametrize("why_not_together", [None, "they fill the device"])
def test_identical_variants_tie_when_launches_differ_more_than_assumed(
    monkeypatch, why_not_together
):
    rankings = noisy_rankings(monkeypatch, [1] * 3, 0.02, why_not_together=why_not_together)
    assert sum(set(places(one).values()) == {1} for one in rankings) >= 18


def test_a_machine_that_keeps_slowing_does_not_favour_the_first_variant(machine):
    def cost(step, launch):
        return STEP * (1 + machine.now / 30)

    assert places(rank([SimulatedSide(machine, cost) for _ in range(3)])) == dict.fromkeys("abc", 1)


def test_variants_behind_the_best_can_share_a_place_too(machine):
    ranking = rank([SimulatedSide(machine, STEP * factor) for factor in (2, 1, 2)])
    assert [(one.place, one.tied) for one in ranking.ranking] == [(1, False), *[(2, False)] * 2]


def test_a_stall_counts_against_a_variant_whose_usual_step_is_faster(machine):
    stalling = SimulatedSide(machine, lambda step, _: 0.62 if step % 30 == 29 else 0.02)
    ranking = rank([stalling, SimulatedSide(machine, STEP)])
    assert changes(ranking) == pytest.approx({"b": 0, "a": 0.04 / STEP - 1}, abs=0.07)


def test_a_slow_loader_does_not_catch_up_in_the_turns_of_others(machine):
    ranking = rank([SimulatedSide(machine, 0.01, loader=0.06), SimulatedSide(machine, STEP)])
    assert changes(ranking)["a"] == pytest.approx(1, rel=0.3)


def test_busy_helpers_slow_their_own_variant_alone(machine):
    ranking = rank([SimulatedSide(machine, STEP, helpers=0.5), SimulatedSide(machine, STEP)])
    assert changes(ranking) == pytest.approx({"b": 0, "a": 0.5}, abs=0.01)


@pytest.mark.parametrize("steps", [(2e-5, 0.05), (5.0, 15.0)])
def test_very_short_and_very_long_steps_are_ranked_in_two_launches(machine, steps):
    sides = [SimulatedSide(machine, step) for step in steps]
    ranking = rank(sides)
    assert [one.step_time for one in ranking.ranking] == pytest.approx(steps, rel=0.01)
    assert ranking.launches == 2


def test_a_tie_for_lack_of_data_says_so(monkeypatch):
    machine = Machine(monkeypatch, step_noise=0.4)
    ranking = rank([SimulatedSide(machine, STEP) for _ in range(2)], budget=1)
    assert ranking.notes == ["the budget ran out, so a tie may hide a difference; raise the budget"]


def test_variants_that_do_not_fit_together_are_timed_one_at_a_time(machine):
    def filling(seconds):
        def cost(step, launch):
            if len(machine.running) > 1:
                raise RanksError("failed", "rank 0: out of memory\n\nits traceback")
            return seconds

        return SimulatedSide(machine, cost)

    ranking = rank([filling(2 * STEP), filling(STEP)])
    assert places(ranking) == {"b": 1, "a": 2}
    assert ranking.notes[0].endswith("when alive together, rank 0: out of memory")
