"""Driving the ranks through one launch. The controller decides every step count for them."""

import math
from collections.abc import Sequence
from statistics import fmean, median

from pytest_recbench.controller.groups.side import Side
from pytest_recbench.gate.launches import LaunchData
from pytest_recbench.gate.stats.step_times import RankTurn, Straggler, Turn, find_straggler, largest
from pytest_recbench.protocol.measuring import (
    STRAGGLER_STEPS,
    Arrivals,
    Background,
    Calibrate,
    Calibrated,
    Count,
    Counted,
    Ran,
    ReadBackground,
    Ready,
    Run,
    TimeArrivals,
    counting,
    counting_further,
    round_up,
    steps_before_counting,
)
from pytest_recbench.records.metrics import ALLOCATOR_RETRIES, METRICS
from pytest_recbench.records.platform import joint_platform

_STRAGGLER_TIME = 2.0
"""The seconds to spend on confirming a straggler."""
_SLOWED_BY_COUNTING = 3
_LEAST_THREAD_TIME = 0.05
"""The system counts a thread's time in ticks of 10 ms, and an idle thread can gain one."""


class Launch:
    """One call of `recbench(step)` in one group of processes, as the controller drives it.

    Call `begin`, optionally `count`, then any number of turns, and `finish`. The measurements
    collect in `data`.
    """

    def __init__(self, side: Side, ready: Sequence[Ready]) -> None:
        self.side = side
        self.ready = first = ready[0]
        for rank, other in enumerate(ready):
            if (other.cycle, other.conditions) != (first.cycle, first.conditions):
                raise side.failure(
                    f"ranks 0 and {rank} disagree on samples, cycle, workload, library versions or "
                    "the settings that they read. These identify the benchmark, so every rank must "
                    "give the same.",
                )
        self.own_loop = bool(first.step_ends_with)
        """Whether the steps are those of a loop that the user's code owns."""
        self.tracer = next(filter(None, (rank.tracer for rank in ready)), None)
        fullest = max(ready, key=lambda rank: rank.idle_memory)
        slowest = max((rank.setup for rank in ready), key=lambda setup: setup.seconds)
        self.data = LaunchData(
            first.conditions.model_copy(update={"threads": first.threads}),
            joint_platform([rank.platform for rank in ready]),
            first.plan,
            first.transfer,
            reused=slowest.reused,
            setup_time=slowest.seconds,
            idle_memory=fullest.idle_memory,
            import_memory=fullest.setup.import_memory,
            leftover_memory=max(rank.setup.leftover_memory for rank in ready),
        )
        self.queued_setup = slowest.queued
        self.has_background = False
        """Whether any rank has child processes or other Python threads."""
        self.straggler: Straggler | None = None
        self.steps_done = 0
        self.length = side.test.loop_steps or math.inf
        self.step_time = math.inf
        """A rough figure, for sizing turns. It includes what a step's `setup=` takes."""
        self._untimed = 0.0

    @property
    def steps_left(self) -> float:
        """The steps until the user's loop ends, or infinity if no end is known."""
        return self.length - self.steps_done

    def run(
        self, steps: int, stride: int = 1, *, reset_peak: bool = False, part: str | None = None
    ) -> Turn:
        """Take one turn, and read the clock after every `stride` steps."""
        command = Run(
            steps=steps,
            stride=stride,
            reset_peak=reset_peak,
            # Releasing pages slows the next steps, and a user's loop must time as under torchrun.
            release_memory=reset_peak and not self.own_loop,
            part=part,
        )
        replies = self.side.ask(command, Ran, (steps - 1) * self.step_time if steps > 1 else 0)
        self._untimed = max(reply.untimed for reply in replies) / steps
        self.steps_done += 0 if part else steps
        return Turn(steps, [RankTurn(reply.ends, reply.totals, reply.peaks) for reply in replies])

    def begin(self) -> None:
        """Take the first steps, and estimate `step_time` from them.

        They run one at a time, since their length is unknown and each reply shows progress.
        """
        steps = steps_before_counting(self.ready.cycle, self.ready.counting_cycle)
        with self.side.time_breakdown.charge_to("warm-up"):
            times = [self.run(1).seconds for _ in range(steps)]
        self.data.setup_time += times[0]
        self.data.warmup_time += sum(times)
        # Use the fastest cycle, so that a step that compiles does not inflate the estimate.
        cycle = self.ready.cycle
        usual = min(fmean(times[at : at + cycle]) for at in range(0, steps, cycle))
        self.step_time = max(1e-8, usual) + self._untimed

    def warm_up(self, steps: int, stride: int) -> None:
        with self.side.time_breakdown.charge_to("warm-up"):
            turn = self.run(steps, stride, reset_peak=True)
        self.data.warmup_time += turn.seconds
        self.step_time = max(1e-8, turn.seconds / steps) + self._untimed

    def time(self, blocks: int, block_steps: int, stride: int) -> float:
        """Take a timed turn of `blocks` blocks, add it to `data`, and return its seconds."""
        steps = blocks * block_steps
        if not self.data.turns:
            self.data.warmup_steps = self.steps_done
        turn = self.run(steps, stride)
        self.data.turns.append(turn)
        self.data.blocks += turn.blocks(block_steps)
        self.step_time = max(1e-8, median(self.data.series())) + self._untimed
        return turn.seconds + steps * self._untimed

    @property
    def ran_short(self) -> bool:
        """Whether a GPU's allocator had to free its cache during the timed steps."""
        return any(self.data.series(ALLOCATOR_RETRIES))

    def count(self) -> None:
        """Take the counters. Call this right after `begin`, so that it sees the same batches."""
        command = counting(
            self.ready.counting_cycle, own_loop=self.own_loop, steps_left=self.steps_left
        )
        replies = self._count(command)
        self.data.counts = [reply.counts for reply in replies]
        self.data.conditions.batches = replies[0].batches
        for reply in replies:
            self.data.unavailable |= reply.unavailable
        self.data.setup_times = largest([reply.setup_times for reply in replies])
        self.straggler = find_straggler([reply.arrivals for reply in replies])

    def count_further(self, seconds: float) -> None:
        """Take more counting passes, for up to about `seconds`."""
        affordable = min(seconds / _SLOWED_BY_COUNTING / self.step_time, self.steps_left / 2)
        command = counting_further(self.ready.counting_cycle, affordable)
        if command.all_steps > self.steps_left:
            return
        replies = self._count(command)
        self.data.counts = [
            {
                name: count.followed_by(reply.counts[name])
                if METRICS[name].per_step and name in reply.counts
                else count
                for name, count in counts.items()
            }
            for counts, reply in zip(self.data.counts, replies, strict=True)
        ]

    def _count(self, command: Count) -> list[Counted]:
        command.kernels = self.side.test.counts_kernels
        self.steps_done += command.all_steps
        expected = _SLOWED_BY_COUNTING * command.all_steps * self.step_time
        return self.side.ask(command, Counted, extra_time=expected)

    def confirm_straggler(self) -> None:
        """Drop the straggler unless it is late without counting, which slows ranks unevenly."""
        steps = round_up(min(STRAGGLER_STEPS, _STRAGGLER_TIME / self.step_time), self.ready.cycle)
        if self.straggler is None or steps > self.steps_left:
            self.straggler = None
            return
        replies = self.side.ask(TimeArrivals(steps=steps), Arrivals, 2 * steps * self.step_time)
        self.steps_done += steps
        again = find_straggler([reply.arrivals for reply in replies])
        self.straggler = again if again and again.rank == self.straggler.rank else None

    def calibrate(self) -> None:
        """Time a fixed workload, which shows how fast the machine is at the moment."""
        self.data.calibration = fmean(r.seconds for r in self.side.ask(Calibrate(), Calibrated))

    def read_background(self, *, code_memory: bool = False) -> list[Background]:
        """Ask what the ranks' other threads and child processes have done so far."""
        ranks = self.side.ask(ReadBackground(code_memory=code_memory), Background)
        self.has_background = any(rank.has_background for rank in ranks)
        return ranks

    def note_background(self, before: list[Background], steps: int) -> None:
        """Record peak memory, and the background work in the `steps` steps since `before`."""
        data, ranks = self.data, self.read_background(code_memory=True)
        data.peaks = data.turns[-1].peaks()
        data.child_memory = max(rank.child_memory for rank in (*before, *ranks))
        data.code_memory = max(rank.code_memory for rank in ranks)
        for was, now in zip(before, ranks, strict=True):
            children = (now.child_cpu_time - was.child_cpu_time) / steps
            data.child_cpu_time = max(data.child_cpu_time, children)
            used = sum(t - was.thread_times.get(id_, 0) for id_, t in now.thread_times.items())
            if used > _LEAST_THREAD_TIME:
                data.thread_time = max(data.thread_time, used / steps)

    def finish(self, counted: LaunchData) -> None:
        """Let `recbench(step)` return, with a `Measurement` that has the counters of `counted`."""
        self.data.recorded = self.side.finish(self.data.measurement(counted))
