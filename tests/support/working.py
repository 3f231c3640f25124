"""A simulated side whose step has parts, and whose thread's CPU time is known."""

import math
from collections import Counter

from pytest_recbench.protocol import measuring
from support.simulation import Machine, SimulatedSide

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


def everything(factor):
    return {"heavy": factor, "light": factor, "waiting": 1 + 0.25 * factor}


def results(monkeypatch, trial, launch_noise, before=None, **change):
    for seed in range(20):
        machine = Machine(monkeypatch, seed, step_noise=0.1, launch_noise=launch_noise)
        yield trial(WorkingSide(machine, **before or {}), WorkingSide(machine, **change))


def verdicts(*arguments, **change):
    return Counter(found.verdict for found in results(*arguments, **change))
