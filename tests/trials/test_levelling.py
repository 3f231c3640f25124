"""Steps whose own segments measure the machine, on seeded timings and then on real ranks."""

import pytest
from support.simulation import Machine
from support.trials import live, run, sequential, stored
from support.working import WorkingSide, everything, results, verdicts

from pytest_recbench.controller.trials.stored import UpdateTrial
from pytest_recbench.gate.updates import revised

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


def test_a_slowdown_of_everything_is_left_to_whole_steps(monkeypatch):
    assert verdicts(monkeypatch, stored, 0.08, **everything(1.25))["unchanged"] <= 1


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
    assert verdicts(monkeypatch, sequential, 0.02, **everything(1.09))["unchanged"] <= 1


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
