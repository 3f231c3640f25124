"""Which launches of a suspect on a GPU are profiled, on seeded timings."""

from support.records import PLATFORM
from support.simulation import Machine, SimulatedSide
from support.trials import run

from pytest_recbench.cli.sources import as_baseline_files
from pytest_recbench.controller.trials.stored import StoredTrial, UpdateTrial
from pytest_recbench.protocol import measuring
from pytest_recbench.records.results import REPORT_FORMAT, Report


class SideInASuite(SimulatedSide):
    """The first three of its launches follow other tests in their processes."""

    def __init__(self, machine, cost):
        super().__init__(machine, cost)
        self.ready.platform = PLATFORM.model_copy(update={"device": "cuda", "gpu": "Acme G1"})
        self.profiled = []

    def call(self):
        self.ready.setup = measuring.SetUp(head_start=0.0 if self.launches < 3 else None)
        return super().call()

    def abandon(self):
        self.measuring = False

    def ask(self, command, expected, extra_time=0):
        if isinstance(command, measuring.TakeProfile):
            self.profiled.append(self.launches)
        return super().ask(command, expected, extra_time)


def test_a_confirmation_that_leaves_the_rounds_is_profiled_again(monkeypatch):
    machine = Machine(monkeypatch)
    recorded = run(UpdateTrial, SideInASuite(machine, 0.03))
    baselines = as_baseline_files(Report(format=REPORT_FORMAT, benchmarks=[recorded]))
    side = SideInASuite(machine, lambda step, launch: 0.032 if launch < 3 else 0.036)
    run(StoredTrial, side, baselines=baselines, await_round=lambda: None)
    assert side.profiled[:2] == [3, 4]
