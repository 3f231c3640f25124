"""Which launches of a suspect on a GPU are profiled, on seeded timings."""

from support.records import PLATFORM
from support.simulation import Machine, SimulatedSide
from support.trials import stored

from pytest_recbench.protocol import measuring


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
    side = SideInASuite(machine, lambda step, launch: 0.032 if launch < 3 else 0.036)
    stored(SideInASuite(machine, 0.03), side, await_round=lambda: None)
    assert side.profiled[:2] == [3, 4]
