"""The schedule, on seeded timings."""

import math
import random
from collections import Counter

import pytest
from support.simulation import Machine, SimulatedSide
from support.trials import alone, committed, live, recorded, sequential, stored

from pytest_recbench.protocol.measuring import Count, Run

STEP = 0.03


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


@pytest.mark.parametrize(
    ("mode", "slowdown", "rules", "least", "most"),
    [
        (live, 1.0, {}, 0, 0),
        (live, 1.10, {}, 36, 40),
        (committed, 1.0, {}, 0, 0),
        (committed, 1.10, {}, 36, 40),
        (stored, 1.0, {}, 0, 0),
        (stored, 2.5, {}, 40, 40),
    ],
)
def test_failures_in_40(monkeypatch, mode, slowdown, rules, least, most):
    verdicts = Counter()
    for seed in range(40):
        machine = Machine(monkeypatch, seed, step_noise=0.12, launch_noise=0.01)
        sides = SimulatedSide(machine, STEP), SimulatedSide(machine, STEP * slowdown)
        verdicts[mode(*sides, **rules).verdict] += 1
    assert least <= verdicts["regressed"] <= most, verdicts


@pytest.mark.parametrize("mode", [stored, committed, live, sequential])
class TestEveryMode:
    def test_a_slow_fourth_step_that_regresses_is_caught(self, machine, mode):
        def side(slow):
            return SimulatedSide(machine, lambda step, _: slow if step % 4 == 3 else 0.01)

        assert mode(side(0.03), side(0.06)).verdict == "regressed"

    @pytest.mark.parametrize("slow", [1, 2])
    def test_one_slow_launch_fails_nothing(self, machine, mode, slow):
        unlucky = SimulatedSide(machine, lambda _, launch: 3 * STEP if launch == slow else STEP)
        assert mode(SimulatedSide(machine, STEP), unlucky).verdict != "regressed"

    def test_a_faster_step_has_improved(self, machine, mode):
        found = mode(SimulatedSide(machine, STEP), SimulatedSide(machine, 0.7 * STEP))
        assert found.verdict == "improved"
        assert found.metrics["step_time"].change == pytest.approx(-0.3, abs=0.001)

    def test_a_five_second_step_that_triples_is_caught(self, machine, mode):
        found = mode(SimulatedSide(machine, 5.0), SimulatedSide(machine, 15.0))
        assert found.verdict == "regressed"

    def test_more_memory_is_caught(self, machine, mode):
        found = mode(SimulatedSide(machine, STEP), SimulatedSide(machine, STEP, memory=2**21))
        assert found.failing == ["peak_memory"]

    @pytest.mark.parametrize("budget", [10, 40])
    def test_an_unclear_answer_stops_within_the_budget(self, monkeypatch, mode, budget):
        machine = Machine(monkeypatch, step_noise=0.15)
        sides = SimulatedSide(machine, STEP), SimulatedSide(machine, STEP)
        found = mode(*sides, tolerance=0.001, budget=budget)
        assert found.verdict == "inconclusive"
        assert found.measuring_time < 1.1 * budget


@pytest.mark.parametrize("mode", [live, sequential])
@pytest.mark.parametrize(("factor", "ending"), [(1, ("unchanged", 1)), (3, ("regressed", 2))])
def test_one_run_can_clear_a_change_and_cannot_fail_it(machine, mode, factor, ending):
    sides = SimulatedSide(machine, STEP), SimulatedSide(machine, factor * STEP)
    found = mode(*sides, tolerance=0.5)
    assert (found.verdict, len(found.timing.runs)) == ending


def test_code_that_the_benchmark_does_not_read_is_not_timed(monkeypatch):
    machine = Machine(monkeypatch, step_noise=0.1)
    before, after = SimulatedSide(machine, STEP), SimulatedSide(machine, STEP)
    found = committed(before, after, edited="notes.md")
    assert (found.verdict, after.launches, found.timing.runs) == ("unchanged", 1, [])
    assert found.not_timed == "nothing that it reads differs from its baseline's commit"


def test_quiet_stored_times_spare_the_reference(machine):
    before, after = SimulatedSide(machine, STEP), SimulatedSide(machine, 1.01 * STEP)
    found = committed(before, after)
    assert (found.verdict, after.launches, found.timed_against) == ("unchanged", 1, None)


def test_a_faster_machine_does_not_hide_a_slowdown(monkeypatch):
    machine = Machine(monkeypatch, step_noise=0.1)
    sides = SimulatedSide(machine, STEP), SimulatedSide(machine, 1.3 * STEP)
    assert committed(*sides, slowness=1 / 1.3).verdict == "regressed"


@pytest.mark.parametrize("mode", [stored, committed])
@pytest.mark.parametrize("step_noise", [0, 0.1])
def test_a_slower_machine_fails_nothing(monkeypatch, mode, step_noise):
    machine = Machine(monkeypatch, step_noise=step_noise)
    sides = SimulatedSide(machine, STEP), SimulatedSide(machine, STEP)
    assert mode(*sides, slowness=3).outcome == "passed"


@pytest.mark.parametrize("edited", ["model.py", "notes.md"])
def test_a_slowdown_that_the_baselines_own_code_shares_is_put_down_to_outside(machine, edited):
    before = SimulatedSide(machine, lambda _, launch: STEP if launch <= 2 else 2 * STEP)
    found = committed(before, SimulatedSide(machine, 2 * STEP), edited=edited)
    assert found.verdict == "regressed"
    assert "outside the repository" in found.metrics["step_time"].detail[0]


@pytest.mark.parametrize(
    ("step_noise", "slowdown", "verdict"),
    [(0, 1.0, "unchanged"), (0.1, 1.0, "incomparable"), (0.1, 1.3, "regressed")],
)
def test_after_an_upgrade_interleaving_may_fail_but_not_clear(
    monkeypatch, step_noise, slowdown, verdict
):
    machine = Machine(monkeypatch, step_noise=step_noise)
    before, after = SimulatedSide(machine, STEP), SimulatedSide(machine, slowdown * STEP)
    after.ready.conditions.versions = {"torch": "2.14.0"}
    step = committed(before, after).metrics["step_time"]
    assert step.verdict == verdict
    assert ("--recbench-against-python" in "".join(step.detail)) == (verdict == "incomparable")


def test_heavy_work_in_every_300th_step_of_a_fast_loop_is_caught(machine):
    rare = SimulatedSide(machine, lambda step, _: 6 if step % 300 == 299 else 0.01)
    assert live(SimulatedSide(machine, 0.01), rare).failing == ["mean_step_time"]


def stalling_by_the_clock(machine, interval):
    last = {}

    def cost(_, launch):
        if machine.now < last.setdefault(launch, machine.now) + interval:
            return 0.01
        last[launch] = machine.now + 0.6
        return 0.61

    return SimulatedSide(machine, cost)


@pytest.mark.parametrize("interval", [0.5, 1, 1.25, 2])
@pytest.mark.parametrize("is_new", [True, False])
def test_a_stall_by_the_clock_fails_if_it_is_new(monkeypatch, interval, is_new):
    outcomes = Counter()
    for seed in range(10):
        machine = Machine(monkeypatch, seed, step_noise=0.1)
        before = stalling_by_the_clock(machine, math.inf if is_new else interval)
        outcomes[live(before, stalling_by_the_clock(machine, interval)).outcome] += 1
    assert outcomes == {"failed" if is_new else "passed": 10}


def test_no_reseeding_of_ragged_batches_fails_on_time(monkeypatch):
    def side(machine, seed):
        sizes = [random.Random(f"{seed} {step}").randint(300, 900) for step in range(2000)]
        return SimulatedSide(machine, lambda step, _: sizes[step] / 3e4, ops=sizes.__getitem__)

    machine = Machine(monkeypatch, step_noise=0.05)
    assert {live(side(machine, 0), side(machine, seed)).outcome for seed in range(1, 51)} == {
        "passed"
    }


@pytest.mark.parametrize("mode", [live, committed])
def test_a_new_stall_that_moves_a_counter_is_not_taken_for_other_batches(monkeypatch, mode):
    machine = Machine(monkeypatch, step_noise=0.1)
    before = SimulatedSide(machine, 0.015, ops=lambda step: 2000)
    after = SimulatedSide(
        machine,
        lambda step, _: 0.105 if step % 10 == 9 else 0.015,
        ops=lambda step: 4500 if step % 10 == 9 else 2000,
    )
    assert "mean_step_time" in mode(before, after).failing


def test_an_update_counts_twice_only_for_what_is_new(machine):
    side = SimulatedSide(machine, STEP)
    baselines = recorded(side, in_repository=True)
    assert side.launches == 2
    recorded(side, in_repository=True, baselines=baselines)
    assert side.launches == 3


@pytest.mark.parametrize("seconds", [20e-6, 5.0])
def test_very_short_and_very_long_steps(machine, seconds):
    side = SimulatedSide(machine, seconds)
    found = alone(side)
    assert found.metrics["step_time"].value == pytest.approx(seconds)
    assert found.measuring_time <= 5 * max(seconds, 4) + 1e-3
    assert side.turns[-1].stride * seconds >= 2e-4


def test_early_steps_that_compile_do_not_set_the_pace(machine):
    def side(time):
        return SimulatedSide(machine, lambda step, _: 30 if step < 2 else time)

    found = live(side(STEP), side(1.2 * STEP))
    assert found.metrics["step_time"].change == pytest.approx(0.2)


def test_counting_is_at_fixed_steps_over_whole_cycles(machine):
    for cost in (0.001, lambda step, _: 1 / (1 + step)):
        side = SimulatedSide(machine, cost, cycle=5)
        alone(side)
        assert side.commands[:16] == [Run(steps=1)] * 15 + [
            Count(steps=5, passes=2, python_steps=5, python_passes=3)
        ]
        assert all(turn.steps % 5 == 0 for turn in side.turns[15:])


def turns_taken(machine, **options):
    order = []
    sides = [
        SimulatedSide(machine, lambda *_, name=name: order.append(name) or STEP, **options)
        for name in "ab"
    ]
    live(*sides)
    return "".join(order[-64:])


def test_the_sides_take_blocks_in_random_order(machine):
    order = turns_taken(machine)
    assert {order[at : at + 8] for at in range(0, 64, 8)} == {"aaaabbbb", "bbbbaaaa"}


def test_overlapped_steps_take_longer_turns(machine):
    order = turns_taken(machine, overlapped=True)
    assert {order[at : at + 16] for at in range(0, 64, 16)} == {"a" * 16, "b" * 16}
