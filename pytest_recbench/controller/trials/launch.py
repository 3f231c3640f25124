"""One launch of a benchmark: the controller decides every step count, for all ranks at once."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from pytest_recbench.controller.groups.failures import RanksError
from pytest_recbench.controller.groups.side import Side
from pytest_recbench.controller.trials.overlap import measure_overlap
from pytest_recbench.controller.trials.shapes import TurnShape, turn_shape
from pytest_recbench.gate.launches import LaunchData
from pytest_recbench.gate.stats.stragglers import Straggler, find_straggler
from pytest_recbench.gate.stats.turns import RankTurn, Turn, largest, split
from pytest_recbench.gate.stats.warmup import MIN_SERIES, has_settled, warmup_length
from pytest_recbench.gate.tallies import recurring
from pytest_recbench.protocol.measuring import (
    Arrivals,
    Counted,
    Ran,
    Ready,
    Run,
    Survey,
    Surveyed,
    TimeArrivals,
)
from pytest_recbench.protocol.schedule import (
    BLOCK_STEPS,
    STRAGGLER_STEPS,
    counting,
    round_up,
    steps_before_counting,
)
from pytest_recbench.records.counts import Line, Site
from pytest_recbench.records.platform import joint_platform

_LEAST_WARMUP_TIME = 0.1
_LONGEST_WARMUP_TURN = 4096
_TURN_TIME = 0.1
_ENOUGH_TURNS = 7
"""With fewer, none is trimmed, and one spike sets a launch's figure."""
_SLOW_TURN = 3
"""Until there are enough turns, each is charged at most this many times its expected length."""

_HORIZON = 100
_HORIZON_PER_SECOND = 5
DRAIN_STEPS = 32
"""Enough to empty a prefetch queue that is filled more slowly than it is drawn on."""
LONG_TURN_TIME = 0.5
"""For a step with background work, which catches up in every pause between turns. Also for a
user's own loop, whose time is held against torchrun's: each pause makes the next step slower."""
_STRAGGLER_TIME = 2.0
_LEAST_THREAD_TIME = 0.05
"""The system counts a thread's time in ticks of 10 ms, and an idle thread can gain one."""


def horizon(budget: float) -> int:
    """How many steps in a row to time, if they are quick enough. A rarer stall can pass unseen."""
    return max(_HORIZON, round(_HORIZON_PER_SECOND * budget))


def _total(sites: Sequence[Site]) -> float:
    return sum(site.total for site in sites)


@dataclass
class Background:
    """CPU seconds per step beside the step's own thread, on the rank with the most."""

    children: float = 0.0
    python_threads: float = 0.0
    busiest_thread: Line | None = None
    total: float = 0.0


class Launch:
    """One call of `recbench(step)` in one group of processes, as the controller drives it.

    It goes through `begin`, `warm_up`, any number of turns and `finish`, and keeps what it sees
    in `data`. `again` makes the next launch, in processes that have not run the test.
    """

    def __init__(
        self, side: Side, ready: Sequence[Ready], counted: LaunchData | None = None
    ) -> None:
        self.side = side
        self.ready = first = ready[0]
        for rank, other in enumerate(ready):
            if (other.cycle, other.conditions) != (first.cycle, first.conditions):
                raise RanksError(
                    "failed",
                    f"ranks 0 and {rank} disagree on samples, cycle, workload, library versions or "
                    "the settings that they read. These identify the benchmark, so every rank must "
                    "give the same.",
                )
        self.own_loop = bool(first.step_ends_with)
        """Whether the steps are those of a loop that the user's code owns."""
        self.tracer = next(filter(None, (rank.tracer for rank in ready)), None)
        platform = joint_platform([rank.platform for rank in ready])
        self.data = LaunchData(
            first.conditions.model_copy(update={"threads": first.threads}),
            platform,
            first.plan,
            transfer=first.transfer,
        )
        self._note_setup(ready)
        self.has_background = False
        self.busiest_child: Line | None = None
        self.largest_child: Line | None = None
        self.background = Background()
        """As the latest survey found it."""
        self._counted = counted or self.data
        self.straggler: Straggler | None = None
        self.steps_done = 0
        self.step_time = 0.0
        """A rough figure, for sizing turns. It includes what a step's `setup=` takes."""
        self._untimed = 0.0
        self.before_finish: list[Callable[[Launch], None]] = []
        """For work that must not disturb the timing, and needs the step."""
        self.profilers: list[Callable[[Launch], None]] = []
        """Such work that runs torch's profiler."""
        self.for_next_launch: list[Callable[[Launch], None]] = []
        self._warmup: dict[int, float] = {}
        self._warm = False

    @property
    def shared(self) -> bool:
        """Whether its processes have run other tests."""
        return self.data.head_start is not None

    def _note_setup(self, ready: Sequence[Ready]) -> None:
        fullest = max(ready, key=lambda rank: rank.idle_memory)
        slowest = max((rank.setup for rank in ready), key=lambda setup: setup.seconds)
        memory_sites = max((rank.setup.memory_sites for rank in ready), key=_total)
        self.data.idle_memory = fullest.idle_memory
        self.data.import_memory = fullest.setup.import_memory
        self.data.setup_time, self.queued_setup = slowest.seconds, slowest.queued
        self.data.head_start = slowest.head_start
        self.data.leftover_memory = max(rank.setup.leftover_memory for rank in ready)
        self.data.setup_sites = {"setup_time": slowest.time_sites, "peak_memory": memory_sites}

    def run(
        self,
        shape: TurnShape,
        *,
        reference: bool = False,
        reset_peak: bool = False,
        part: str | None = None,
    ) -> Turn:
        command = Run(
            steps=shape.steps,
            stride=shape.stride,
            lead_in=shape.lead_in,
            reference=reference,
            reset_peak=reset_peak,
            # Steps are slower on released pages, and a user's loop is to read as under torchrun.
            release_memory=reset_peak and not self.own_loop,
            part=part,
        )
        steps = shape.steps + shape.lead_in
        replies = self.side.ask(command, Ran, extra_time=(steps - 1) * self.step_time)
        self._untimed = max(reply.untimed for reply in replies) / shape.steps
        first = self.steps_done + shape.lead_in
        self.steps_done += 0 if part else steps
        references = [reply.reference for reply in replies if reply.reference]
        times = {
            "step_time": [reference.seconds for reference in references],
            "cpu_time": [reference.cpu_time for reference in references],
        }
        turn = Turn(
            shape.steps,
            [RankTurn(reply.ends, reply.totals, reply.peaks) for reply in replies],
            reference={clock: fmean(values) for clock, values in times.items() if values},
            background=max((r.background / r.seconds for r in references), default=0.0),
            numbers=range(first, first + shape.steps, shape.stride),
        )
        # Of steps that share a clock reading, nothing says which one was slow.
        if self._warm and not part and shape.stride == 1:
            self.data.series |= dict(zip(turn.numbers, turn.step_times(), strict=True))
        return turn

    def begin(self, *, count: bool) -> None:
        """The first steps, then the counters: always at the same step numbers, and so batches."""
        self._take_first_steps()
        if count:
            self._count()

    def _take_first_steps(self) -> None:
        # One at a time: nothing is known of their length, and each one is progress.
        for _ in range(steps_before_counting(self.ready.cycle, self.ready.counting_cycle)):
            self._warmup_turn(1)
        self.data.setup_time += self._warmup[0]

    def leave_processes(self, warm_up_limit: float) -> None:
        """For a GPU that has counted. It is profiled here too, so that fresh processes stay so."""
        if self.profilers:
            self._settle(warm_up_limit)
            self._profile()
        self.side.abandon()

    def resume(self) -> None:
        """Start again, in processes that have not counted."""
        self._note_setup(self.side.relaunch())
        self.steps_done, self._warmup = 0, {}
        self._take_first_steps()

    def _profile(self) -> None:
        while self.profilers:
            self.profilers.pop(0)(self)

    def _count(self) -> None:
        command = counting(self.ready.counting_cycle, own_loop=self.own_loop)
        steps = command.all_steps
        replies = self.side.ask(command, Counted, extra_time=3 * steps * self.step_time)
        self.steps_done += steps
        self.data.counts = [recurring(r.counts) if self.own_loop else r.counts for r in replies]
        for reply in replies:
            self.data.unavailable |= reply.unavailable
        self.data.setup_times = largest([reply.setup_times for reply in replies])
        self.straggler = find_straggler([reply.arrivals for reply in replies])

    def confirm_straggler(self) -> None:
        """Counting slows ranks unequally, so a rank must be as late again without it."""
        if self.straggler is None:
            return
        steps = round_up(min(STRAGGLER_STEPS, _STRAGGLER_TIME / self.step_time), self.ready.cycle)
        replies = self.side.ask(TimeArrivals(steps=steps), Arrivals, 2 * steps * self.step_time)
        self.steps_done += steps
        again = find_straggler([reply.arrivals for reply in replies])
        self.straggler = again if again and again.rank == self.straggler.rank else None

    @contextlib.contextmanager
    def surveying(self) -> Iterator[Background]:
        """Around timed steps: what the ranks' other threads and processes do meanwhile."""
        first, background = self.steps_done, Background()
        before = self._survey()
        yield background
        steps = max(1, self.steps_done - first)
        for was, now in zip(before, self._survey(), strict=True):
            children = max(0.0, now.child_cpu_time - was.child_cpu_time) / steps
            threads = (now.thread_cpu_time - was.thread_cpu_time) / steps
            background.children = max(background.children, children)
            background.total = max(background.total, children + threads)
            used = {
                id_: thread.cpu_time
                - (was.python_threads[id_].cpu_time if id_ in was.python_threads else 0)
                for id_, thread in now.python_threads.items()
            }
            if sum(used.values()) > max(_LEAST_THREAD_TIME, steps * background.python_threads):
                background.python_threads = sum(used.values()) / steps
                busiest = now.python_threads[max(used, key=used.__getitem__)]
                background.busiest_thread = busiest.function
        self.background = background
        self.data.child_cpu_time = background.children

    def _survey(self) -> list[Surveyed]:
        ranks = self.side.ask(Survey(), Surveyed)
        self.has_background = any(rank.has_background for rank in ranks)
        self.data.child_memory = max(self.data.child_memory, *(rank.child_memory for rank in ranks))
        self.data.code_memory = max(rank.code_memory for rank in ranks)
        self.busiest_child = max(ranks, key=lambda rank: rank.child_cpu_time).busiest_child
        self.largest_child = max(ranks, key=lambda rank: rank.child_memory).largest_child
        return ranks

    def warm_up(self, limit: float) -> None:
        """Step until the times settle, for at most `limit` seconds more."""
        self._settle(limit)
        self._warm, cycle = True, self.ready.cycle
        if self.ready.parts and self._counted is self.data:
            shape = TurnShape(round_up(_TURN_TIME / 4 / self.step_time, cycle), cycle, cycle)
            self.data.overlap = measure_overlap(
                lambda part: self.run(shape, part=part), self.ready.parts, limit
            )

    def _settle(self, limit: float) -> None:
        cycle, spent = self.ready.cycle, 0.0
        while True:
            times = list(self._warmup.values())
            cycles = [sum(times[i : i + cycle]) for i in range(0, len(times), cycle)]
            settled = has_settled(cycles)
            affordable = int((limit - spent) / self.step_time / cycle)
            long_enough = spent >= _LEAST_WARMUP_TIME or len(cycles) >= _LONGEST_WARMUP_TURN
            if (settled and long_enough) or affordable < 1:
                break
            spent += self._warmup_turn(cycle * min(len(cycles), affordable, _LONGEST_WARMUP_TURN))
        self.data.warmup_steps = warmup_length(cycles) * cycle
        self.data.warmup_time = sum(times[: self.data.warmup_steps])
        self.data.warmed_up = settled or len(cycles) < 2 * MIN_SERIES

    def _warmup_turn(self, steps: int) -> float:
        with self.side.timesheet.booking("warm-up"):
            turn = self.run(TurnShape(steps))
        self._warmup |= dict(zip(turn.numbers, turn.step_times(), strict=True))
        times = list(self._warmup.values())
        cycle = min(self.ready.cycle, len(times))
        recent = times[-max(cycle, len(times) // 2 + 1) :]
        # Early on, a step that compiles would pass for the usual length, and cut warm-up short.
        early = len(times) < MIN_SERIES * cycle
        timed = max(1e-8, min(recent) if early and cycle == 1 else fmean(recent))
        self.step_time = timed + self._untimed
        return turn.seconds + steps * self._untimed

    def revise_step_time(self) -> None:
        """A stall in the warm-up makes steps seem too slow to watch as many as could be."""
        timed = fmean(turn.seconds / turn.steps for turn in self.data.turns)
        self.step_time = min(self.step_time, timed + self._untimed)

    def steps_to_reach(self, step: int, limit: float) -> int:
        """How many more steps get to that step number, or as far as `limit` seconds allow."""
        return max(0, min(step - self.steps_done, int(limit / self.step_time)))

    def measure(self, seconds: float, longest: float, limit: float, steps: int = 0) -> float:
        """Take turns for about `seconds`, and for at least `steps`. Returns the time.

        It goes on up to `longest` to have enough turns. Slow steps may take up to `limit`.
        """
        cycle, goal = self.ready.cycle, self.steps_done + steps
        block = cycle if self.ready.transfer else round_up(BLOCK_STEPS, cycle)
        shape = turn_shape(
            self.step_time,
            block if block * self.step_time <= limit * 1.1 else cycle,
            cycle=cycle,
            overlapped=self.ready.overlapped,
            seconds=min(_TURN_TIME, seconds / _ENOUGH_TURNS),
            limit=limit,
            stride=self.ready.stride,
        )
        # A reference on the host says nothing about a GPU.
        reference = not self.data.platform.device_type.accelerator
        turns, start = self.data.turns, time.monotonic()
        with self.surveying():
            blocks = 1
            if self.has_background or self.own_loop:
                blocks = max(1, int(min(LONG_TURN_TIME, seconds) / self.step_time / shape.steps))
            drain = min(DRAIN_STEPS, int(longest / 2 / self.step_time))
            if self.has_background and drain:
                self.run(TurnShape(round_up(drain, math.lcm(cycle, shape.stride)), shape.stride))
            if steps and shape.lead_in:
                # Untimed steps before every turn would hide the stalls that fall on them.
                blocks = max(blocks, math.ceil((goal - self.steps_done) / shape.steps))
            while True:
                long_shape = replace(shape, steps=blocks * shape.steps)
                turn = self.run(long_shape, reference=reference, reset_peak=not turns)
                turns += split(turn, shape.steps // shape.stride) if blocks > 1 else [turn]
                spent = time.monotonic() - start
                allowed = seconds if len(turns) >= _ENOUGH_TURNS else longest
                far_enough = self.steps_done >= goal or spent > limit
                charged = spent
                if len(turns) < _ENOUGH_TURNS and spent <= limit:
                    # One very slow step must not end the launch, and so become its figure.
                    charged = min(spent, len(turns) * _SLOW_TURN * shape.steps * self.step_time)
                if far_enough and charged * (1 + blocks / len(turns)) > allowed:
                    return spent

    def finish(self) -> None:
        while self.before_finish:
            self.before_finish.pop(0)(self)
        self._profile()
        if profile := self.data.profile:
            profile.growth = self.data.memory_growth()
            profile.thread_time = self.background.python_threads
        self.data.recorded = self.side.finish(self.data.measurement(self._counted))

    def again(self, *, timed: bool = True) -> "Launch":
        """The next launch. Processes that only count need not be fit to time."""
        launch = Launch(self.side, self.side.relaunch(timed=timed), self._counted)
        launch.profilers, self.for_next_launch = self.for_next_launch, []
        return launch
