"""Steps whose own segments measure the machine, on seeded timings and then on real ranks."""

import math
from collections import Counter

import pytest
from support.simulation import Machine, SimulatedSide
from support.trials import live, run, sequential, stored

from pytest_recbench.controller.trials.stored import UpdateTrial
from pytest_recbench.gate.updates import revised
from pytest_recbench.protocol import measuring

HEAVY, LIGHT = [0.006, 0.005, 0.004], [0.0003] * 30
WORK = sum(HEAVY) + sum(LIGHT)


class WorkingSide(SimulatedSide):
    """Works through its parts, and then waits. The reference misses the launch's own pace."""

    def __init__(self, machine, *, heavy=1.0, light=1.0, added=0.0, waiting=1.25, torch="2.13"):
        self.parts = [heavy * time for time in HEAVY] + [light * time for time in LIGHT]
        self.parts[-1] += added * WORK * waiting
        self.step = sum(self.parts) + (waiting - 1) * WORK
        super().__init__(machine, self.step)
        self.ready.conditions.versions = {**self.ready.conditions.versions, "torch": torch}

    def ask(self, command, expected, extra_time=0):
        noise = self.machine.noise
        if isinstance(command, measuring.TimeSegments):
            paces = [self._take_step() / self.step for _ in range(command.steps)]
            times = [pace * time / 2 for pace in paces for time in self.parts for _ in range(2)]
            reply = measuring.Segmented(
                operators=[f"op{number}" for number in range(len(self.parts))] * command.steps,
                nanoseconds=[round(1e9 * time * noise(0.05)) for time in times],
            )
            return [reply] * 2
        replies = super().ask(command, expected, extra_time)
        if isinstance(command, measuring.Run):
            busy = sum(self.parts) / self.step * noise(0.05 / math.sqrt(command.steps))
            replies[0].totals["thread_time"] = busy * replies[0].ends[-1]
        return replies


def results(monkeypatch, trial, launch_noise, before=None, **change):
    for seed in range(20):
        machine = Machine(monkeypatch, seed, step_noise=0.1, launch_noise=launch_noise)
        yield trial(WorkingSide(machine, **before or {}), WorkingSide(machine, **change))


def verdicts(*arguments, **change):
    return Counter(found.verdict for found in results(*arguments, **change))


MODES = pytest.mark.parametrize(("trial", "noise"), [(stored, 0.08), (live, 0.02)])


@pytest.mark.parametrize(("trial", "noise"), [(stored, 0.08), (live, 0.02), (sequential, 0.08)])
def test_identical_code_is_unchanged(monkeypatch, trial, noise):
    found = verdicts(monkeypatch, trial, noise)
    assert found["unchanged"] >= 18
    assert not found["regressed"]


@MODES
@pytest.mark.parametrize("change", [{"added": 0.1}, {"waiting": 1.45}], ids=["work", "waiting"])
def test_a_slowdown_in_one_place_is_caught(monkeypatch, trial, noise, change):
    assert verdicts(monkeypatch, trial, noise, **change)["regressed"] >= 18


@pytest.mark.parametrize(("trial", "noise", "factor"), [(stored, 0.08, 1.25), (live, 0.02, 1.14)])
def test_a_slowdown_of_everything_is_left_to_whole_steps(monkeypatch, trial, noise, factor):
    change = {"heavy": factor, "light": factor, "waiting": 1 + 0.25 * factor}
    assert verdicts(monkeypatch, trial, noise, **change)["unchanged"] <= 1


@MODES
def test_a_few_heavy_operators_do_not_pass_for_the_machine(monkeypatch, trial, noise):
    assert verdicts(monkeypatch, trial, noise, heavy=1.3)["unchanged"] == 0


@MODES
def test_most_of_a_step_getting_faster_is_no_slowdown_of_the_rest(monkeypatch, trial, noise):
    assert verdicts(monkeypatch, trial, noise, light=0.7)["regressed"] == 0


@MODES
def test_work_that_is_hidden_behind_a_wait_does_not_fail(monkeypatch, trial, noise):
    assert verdicts(monkeypatch, trial, noise, added=0.1, waiting=1.135)["regressed"] == 0


@pytest.mark.parametrize(
    ("before", "after"),
    [({}, {"torch": "2.14"}), ({"waiting": 3}, {"waiting": 3})],
    ids=["after an upgrade", "in a step that mostly waits"],
)
def test_whole_steps_alone_decide(monkeypatch, before, after):
    for found in results(monkeypatch, stored, 0.08, before, **after):
        assert "segments" not in str(found.metrics["step_time"].detail)


def test_alternating_launches_acquit_no_more_than_turns_do(monkeypatch):
    everything = {"heavy": 1.09, "light": 1.09, "waiting": 1 + 0.25 * 1.09}
    assert verdicts(monkeypatch, sequential, 0.02, **everything)["unchanged"] <= 1


def updated(monkeypatch, change, **after):
    """The step time before and after an update, where `change` has altered the stored one."""
    machine = Machine(monkeypatch, step_noise=0.01)
    old = run(UpdateTrial, WorkingSide(machine)).entry().of_kind("timings")
    change(old.metrics["step_time"])
    new = revised(old, run(UpdateTrial, WorkingSide(machine, **after)), "timings")
    return old.metrics["step_time"], new.metrics["step_time"]


def test_a_time_that_is_kept_gets_no_work_of_later_code(monkeypatch):
    old, new = updated(monkeypatch, lambda step: setattr(step, "work", None))
    assert (new.value, new.work) == (old.value, None)


def test_an_upgrade_renews_the_work_with_its_time(monkeypatch):
    old, new = updated(monkeypatch, lambda step: None, torch="2.14")
    assert (new.first, new.work != old.work) == (old.value, True)


def test_identical_code_takes_at_most_eight_groups(monkeypatch):
    for seed in range(20):
        machine = Machine(monkeypatch, seed, step_noise=0.1, launch_noise=0.02)
        sides = WorkingSide(machine), WorkingSide(machine)
        live(*sides)
        assert sum(side.launches for side in sides) <= 8


PROGRAM = """
import time, pytest, torch
from virtual_time import clock
NAMES = "abs neg exp sin cos tanh sqrt relu sigmoid ceil floor round".split()
@pytest.mark.recbench(gate="step_time", budget=3)
def test_a(recbench, clock, monkeypatch):
    monkeypatch.setattr(time, "thread_time", clock.read)
    monkeypatch.setattr(time, "thread_time_ns", lambda: round(1e9 * clock.read()))
    weights = torch.ones(4)
    def step():
        for name in NAMES:
            clock.spend(0.001)
            getattr(torch, name)(weights)
    recbench(step)
"""


def test_real_ranks_store_their_work_by_operator(project):
    project.write("test_it.py", PROGRAM)
    work = project.run("--recbench-update").results["test_a"]["metrics"]["step_time"]["work"]
    assert [parts["before tanh"] for parts in work["by_rank"]] == [0.001] * 2
    assert work["waiting"] == pytest.approx(1, abs=0.01)
