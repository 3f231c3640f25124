"""Paired runs that time the step's segments, on seeded timings and then on real ranks."""

from collections import Counter

import pytest
from support.simulation import Machine, SimulatedSide
from support.trials import live

from pytest_recbench.protocol.measuring import TimeSegments

STEP = 0.03


def side(machine, slowdown=0.0, local=0.0):
    """`local` is the part of a slowdown that one segment shows, or a function of the launch."""

    def segments(launch):
        added = local(launch) if callable(local) else local
        return [STEP / 40 + added * STEP, *[STEP / 40] * 39]

    return SimulatedSide(machine, STEP * (1 + slowdown), segments=segments)


def results(monkeypatch, slowdown, local, **rules):
    for seed in range(20):
        machine = Machine(monkeypatch, seed, step_noise=0.1, launch_noise=0.01)
        yield live(side(machine), side(machine, slowdown, local), **rules)


TIGHT = {"tolerance": 0.01, "budget": 30}


@pytest.mark.parametrize(
    ("slowdown", "local", "rules", "least", "most"),
    [
        pytest.param(0, 0, TIGHT, 0, 0, id="nothing"),
        pytest.param(0.02, 0.02, TIGHT, 18, 20, id="small, and in one place"),
        pytest.param(0.10, 0, {}, 19, 20, id="everywhere, or waiting"),
        pytest.param(0.15, 0.03, {}, 19, 20, id="mostly elsewhere"),
        pytest.param(0, 0.10, {}, 0, 0, id="hidden behind a wait"),
        pytest.param(0.03, 0.075, {}, 0, 2, id="partly hidden, and so within the tolerance"),
        pytest.param(0.03, 0.03, {}, 0, 0, id="within the tolerance"),
        pytest.param(0.03, lambda launch: 0.1 * (launch == 1), {}, 0, 0, id="in one launch"),
    ],
)
def test_failures_in_20(monkeypatch, slowdown, local, rules, least, most):
    verdicts = Counter(found.verdict for found in results(monkeypatch, slowdown, local, **rules))
    assert least <= verdicts["regressed"] <= most, verdicts


def test_a_slowdown_in_one_place_is_caught_sooner_than_one_everywhere(monkeypatch):
    local, everywhere = (
        sum(found.measuring_time for found in results(monkeypatch, 0.1, part)) for part in (0.1, 0)
    )
    assert local < 0.75 * everywhere


def test_segments_are_not_timed_where_whole_steps_are_clearly_slower(monkeypatch):
    machine = Machine(monkeypatch)
    after = side(machine, 1.0, 1.0)
    live(side(machine), after)
    assert not any(isinstance(command, TimeSegments) for command in after.commands)


def test_segments_that_show_nothing_are_timed_in_one_pair_only(monkeypatch):
    machine = Machine(monkeypatch)
    after = side(machine, 0.07)
    live(side(machine), after)
    assert after.launches > 2
    assert after.commands.count(TimeSegments(steps=1)) == 8


PROGRAM = """
import time, pytest, torch
from virtual_time import clock
@pytest.mark.recbench(gate="step_time", budget=2)
def test_a(recbench, clock, monkeypatch):
    for name in ("thread_time_ns", "perf_counter_ns"):
        monkeypatch.setattr(time, name, lambda: round(1e9 * clock.read()))
    monkeypatch.setattr(time, "thread_time", clock.read)
    weights = torch.ones(4)
    def step():
        for _ in range(10):
            clock.spend(0.001)
            weights.mul_(1)
        clock.now += {}
        weights.add_(1)
    recbench(step)
"""


@pytest.fixture(scope="module")
def slowed(new_project):
    project = new_project()
    project.write("test_it.py", PROGRAM.format(0).lstrip())
    project.commit()
    project.write("test_it.py", PROGRAM.format(0.001).lstrip())
    return project.run("--recbench-against=HEAD").results["test_a"]


def test_real_ranks_give_the_size_of_a_slowdown_and_say_how_it_was_measured(slowed):
    step = slowed["metrics"]["step_time"]
    assert (step["verdict"], step["change"]) == ("regressed", pytest.approx(0.1, abs=0.001))
    assert step["detail"] == ["measured on the step's segments; whole steps read +10.0%"]


def test_real_ranks_name_its_line(slowed):
    assert slowed["diagnosis"][0].endswith(
        "100% of the slowdown) at test_it.py:13: clock.now += 0.001"
    )
