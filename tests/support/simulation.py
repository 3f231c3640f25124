"""Ranks that exist only as seeded numbers, on a clock of their own."""

import contextlib
import math
import random
from types import SimpleNamespace

from pytest_recbench.controller.groups.failures import RanksError
from pytest_recbench.controller.groups.starter import Test
from pytest_recbench.controller.progress import TimeBreakdown
from pytest_recbench.controller.trials.launch import Launch
from pytest_recbench.controller.trials.trial import TrialOptions
from pytest_recbench.gate.policy import Rules
from pytest_recbench.protocol import measuring, messages
from pytest_recbench.records.baselines import METHOD, Conditions
from pytest_recbench.records.counts import Line, RankCount
from support.records import PLATFORM, VERSIONS


class Machine:
    def __init__(self, monkeypatch, seed=0, *, step_noise=0.0, launch_noise=0.0):
        self.random = random.Random(seed)
        self.now = 0.0
        self.slowness = 1.0
        self.spikes = 0.0
        """The chance that it holds a step up for several times its length."""
        self.running = set()
        self.step_noise = step_noise
        self.launch_noise = launch_noise
        clock = SimpleNamespace(monotonic=lambda: self.now)
        for module in ("trials.ranking", "progress"):
            monkeypatch.setattr(f"pytest_recbench.controller.{module}.time", clock)
        monkeypatch.setattr("pytest_recbench.controller.trials.interleaving._order", self.random)

    def noise(self, spread):
        return math.exp(self.random.gauss(0, spread))


class SimulatedSide:
    """`cost(step, launch)` is the time of that step on a machine at its usual speed.

    `helpers` is by how much its busy processes slow down every side. `loader` is how long a worker
    takes over a batch, of which it keeps two ready.
    """

    def __init__(
        self,
        machine,
        cost,
        *,
        cycle=1,
        overlapped=False,
        helpers=0.0,
        loader=0.0,
        ops=1,
        memory=2**20,
    ):
        self.memory = memory if callable(memory) else lambda launch: memory
        self.ops = ops if callable(ops) else lambda step: ops
        self.helpers, self.loader = helpers, loader
        self.machine = machine
        self.cost = cost if callable(cost) else lambda step, launch: cost
        self.ready = measuring.Ready(
            conditions=Conditions(method=METHOD, versions=VERSIONS, samples=100),
            platform=PLATFORM,
            cycle=cycle,
            counting_cycle=cycle,
            overlapped=overlapped,
            tracer=None,
            plan={},
        )
        self.test = Test("test_a.py::test_a", "cpu", 2, 300)
        self.time_breakdown = TimeBreakdown()
        self.launches = 0
        self.commands = []
        self.measuring = False

    def call(self):
        self.launches += 1
        self.machine.now += 0.3
        self.measuring = True
        self._step, self._batch_ready = 0, 0.0
        self.machine.running.add(self)
        self._bias = self.machine.noise(self.machine.launch_noise)
        return [self.ready] * 2

    def tests_before(self, test):
        return ()

    def failure(self, text):
        error = RanksError("failed", text)
        error.side = self
        return error

    def launch(self, test):
        return self.call()

    @property
    def turns(self):
        return [command for command in self.commands if isinstance(command, measuring.Run)]

    def first_launch(self):
        return Launch(self, self.call())

    def finish(self, measurement):
        self.measuring = False
        return []

    @contextlib.contextmanager
    def paused(self):
        self.machine.running.discard(self)
        since = self.machine.now
        yield
        # A stopped worker does no work, though a wait that it was in runs out meanwhile.
        self._batch_ready += max(0.0, self.machine.now - since - self.loader)
        self.machine.running.add(self)

    def teardown(self):
        self.measuring = False
        self.machine.running.discard(self)

    rest = stop = dismiss = abandon = teardown

    def _take_step(self):
        machine = self.machine
        time = self.cost(self._step, self.launches) * self._bias * machine.slowness
        time *= machine.noise(machine.step_noise)
        time *= 1 + sum(side.helpers for side in machine.running)
        if machine.random.random() < machine.spikes:
            time *= machine.random.uniform(2, 8)
        if self.loader:
            self._batch_ready = max(self._batch_ready + self.loader, machine.now - self.loader)
            wait = max(0.0, self._batch_ready - machine.now)
            self._waited, time = self._waited + wait, time + wait
        self._step += 1
        machine.now += time
        return time

    def ask(self, command, expected, extra_time=0):
        self.commands.append(command)
        if isinstance(command, messages.ListImports):
            return [messages.Imports(files={"model.py": ""}, misplaced=[])]
        if isinstance(command, measuring.Count):
            firsts = range(self._step, self._step + command.steps * command.passes, command.steps)
            passes = [{"add": sum(map(self.ops, range(at, at + command.steps)))} for at in firsts]
            self._step += command.all_steps
            counts = {"ops": RankCount(passes=passes, steps=command.steps)}
            return [measuring.Counted(counts=counts, arrivals=[[0.0]], unavailable={})] * 2
        if isinstance(command, measuring.ReadBackground):
            surveyed = measuring.Background(
                has_background=bool(self.helpers or self.loader),
                child_cpu_time=self.helpers * self.machine.now,
                child_memory=0,
            )
            return [surveyed] * 2
        if isinstance(command, measuring.FindSlowLine):
            times = [self._take_step() for _ in range(command.steps)]
            line = Line(file="train.py", number=7, code="save()")
            return [measuring.SlowLine(line=line, seconds=max(times))] * 2
        if isinstance(command, measuring.Calibrate):
            return [measuring.Calibrated(seconds=0.005 * self.machine.slowness)] * 2
        if isinstance(command, measuring.TakeProfile):
            self._step += command.steps
            return [measuring.Profiled(summary=None)] * 2
        self._waited = 0.0
        ends = [0.0]
        for _ in range(command.steps // command.stride):
            ends.append(ends[-1] + sum(self._take_step() for _ in range(command.stride)))
        ran = measuring.Ran(
            ends=ends[1:],
            totals={"cpu_time": ends[-1], "data_wait": self._waited},
            peaks=dict.fromkeys(["peak_memory", "host_memory"], self.memory(self.launches)),
        )
        return [ran] * 2


def trial_options(tolerance=0.05, budget=20.0, **others):
    rules = Rules({"step_time": tolerance, "mean_step_time": max(0.05, tolerance)})
    return TrialOptions(rules, budget, progress=lambda activity: None, **others)
