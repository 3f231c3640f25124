"""Paired runs in which the step's CPU time is much steadier than its waits, on seeded timings."""

from collections import Counter

import pytest
from support.simulation import Machine, SimulatedSide
from support.trials import live
from support.working import WorkingSide, everything

from pytest_recbench.protocol import measuring


class WaitingSide(WorkingSide):
    """The machine's noise from step to step falls mostly on the waits."""

    def ask(self, command, expected, extra_time=0):
        replies = super().ask(command, expected, extra_time)
        if isinstance(command, measuring.Run):
            work = sum(self.parts) * self._bias * self.machine.noise(0.05)
            replies[0].totals["thread_time"] = command.steps * work
        return replies


def runs(monkeypatch, launch_noise=0.015, **change):
    for seed in range(20):
        machine = Machine(monkeypatch, seed, step_noise=0.12, launch_noise=launch_noise)
        sides = WaitingSide(machine), WaitingSide(machine, **change)
        yield live(*sides), sides


def spread(work, step):
    """Every part takes longer alike, by `work` in all, and the step by `step`."""
    factor = 1 + 1.25 * work
    return {"heavy": factor, "light": factor, "waiting": 1.25 * (1 + step - work)}


@pytest.mark.parametrize(
    ("change", "least", "most"),
    [
        pytest.param(spread(0.10, 0.10), 19, 20, id="work all over the step"),
        pytest.param(everything(1.11), 19, 20, id="work and waits alike"),
        pytest.param(spread(0, 0.10), 18, 20, id="waiting"),
        pytest.param(spread(0.10, 0), 0, 1, id="hidden behind a wait"),
        pytest.param(spread(0.08, 0.02), 0, 1, id="partly hidden, and so within the tolerance"),
        pytest.param(spread(0.03, 0.03), 0, 0, id="within the tolerance"),
    ],
)
def test_failures_in_20(monkeypatch, change, least, most):
    verdicts = Counter(found.verdict for found, _ in runs(monkeypatch, **change))
    assert least <= verdicts["regressed"] <= most, verdicts


def test_work_all_over_the_step_is_caught_sooner_than_waiting(monkeypatch):
    work, waiting = (
        sum(found.measuring_time for found, _ in runs(monkeypatch, **spread(part, 0.1)))
        for part in (0.1, 0)
    )
    assert work < waiting


def test_a_result_from_cpu_time_says_so(monkeypatch):
    found = [one.metrics["step_time"].detail for one, _ in runs(monkeypatch, **spread(0.1, 0.1))]
    assert "measured on the step's CPU time; whole steps read +" in str(found)


def test_intervals_hold_when_launches_differ(monkeypatch):
    intervals = [found.metrics["step_time"].interval for found, _ in runs(monkeypatch, 0.035)]
    assert sum(low <= 0 <= high for low, high in intervals) >= 19


def test_identical_code_takes_at_most_eight_groups(monkeypatch):
    assert max(a.launches + b.launches for _, (a, b) in runs(monkeypatch)) <= 8


@pytest.mark.parametrize(("slowing", "goes_on"), [(0.02, False), (0.045, True)])
def test_an_open_answer_earns_further_pairs_only_near_the_tolerance(monkeypatch, slowing, goes_on):
    def ours(step, launch):
        return 0.03 * (1 + slowing) * (0.94 if launch % 2 else 1 / 0.94)

    machine = Machine(monkeypatch)
    side = SimulatedSide(machine, ours)
    live(SimulatedSide(machine, 0.03), side)
    assert (side.launches > 4) == goes_on


def test_identical_code_seldom_has_its_segments_timed(monkeypatch):
    segments = measuring.TimeSegments(steps=1)
    assert sum(segments in ours.commands for _, (_, ours) in runs(monkeypatch)) <= 5


@pytest.mark.parametrize(("added", "runs_alone"), [(0, False), (0.15, True)])
def test_the_control_runs_alone_only_with_something_to_explain(monkeypatch, added, runs_alone):
    machine = Machine(monkeypatch)
    control = WorkingSide(machine)
    live(control, WorkingSide(machine, added=added))
    assert any(turn.steps > 12 for turn in control.turns) == runs_alone
