"""Pairing with both groups alive."""

import contextlib
import math
import random
import time
from collections.abc import Iterator
from dataclasses import replace

from pytest_recbench.controller.trials.launch import Launch, horizon
from pytest_recbench.controller.trials.measured import MeasuredTrial, data_of, segment_changes
from pytest_recbench.controller.trials.paired import imports_of
from pytest_recbench.controller.trials.segments import compare_segments
from pytest_recbench.controller.trials.sequential import SequentialTrial
from pytest_recbench.controller.trials.shapes import TurnShape, turn_shape
from pytest_recbench.controller.trials.solo import Solo, SoloCheck
from pytest_recbench.controller.trials.stored import planned_launches
from pytest_recbench.controller.trials.trial import TrialOptions
from pytest_recbench.gate.comparison import Comparison
from pytest_recbench.gate.estimates import STEP_TIME_AND_RATES, WITH_MEAN_STEP_TIME
from pytest_recbench.gate.launches import LaunchData
from pytest_recbench.gate.pairs import added_cpu_time, from_pairs
from pytest_recbench.gate.segments import local_change, needs_segments
from pytest_recbench.gate.sharpening import by_added_work
from pytest_recbench.gate.stats import strays
from pytest_recbench.gate.stats.intervals import paired_look_alpha
from pytest_recbench.gate.stats.stalls import StallFindings, longest_run
from pytest_recbench.gate.stats.turns import Turn, join, split
from pytest_recbench.protocol.schedule import BLOCK_STEPS, round_up
from pytest_recbench.records.metrics import METRICS

_EARLY_PAIR_TIME, _LATER_PAIR_TIME = 1.5, 3.0
"""Seconds of turns for each of the first two pairs of launches, and for the others."""
_MOST_PAIRS = 4
_NEARLY = 0.75
"""A change beyond this share of the tolerance earns further pairs while it is in doubt."""
_SHORTEST_TURN = 0.005
_BLOCKS_PER_LAUNCH = 5
_FEWEST_BLOCKS = 3
"""If the budget cannot hold this many, blocks shrink to single cycles."""

_order = random.SystemRandom()  # a test or a plugin may have seeded the shared generator


class LiveTrial(SequentialTrial):
    """Both groups stay alive and take turns, so whatever the machine does, it does to both.

    Turns flatter a side whose loader catches up while the other runs, and burden both with the
    helpers of either. So the first pair of launches is checked by running alone. If that tells
    another story, the turns are dropped, and the trial goes on one group at a time.
    """

    def __init__(self, first: Launch, options: TrialOptions) -> None:
        super().__init__(first, options)
        self._in_turns = True
        self._tries_segments = not options.rules.allowances and any(
            options.rules.gates(METRICS[name], first.data.platform) for name in STEP_TIME_AND_RATES
        )
        self._block_time = self._pair_time = 0.0

    def comparison(self, alpha: float, since: int = 0) -> Comparison:
        comparison = super().comparison(alpha, since)
        if not self._in_turns:
            return comparison
        turns = self._turns(since)
        paired = from_pairs(*turns)
        # Added work may be only part of a slowdown, so it cannot be held to an allowance's bound.
        if "step_time" in paired and not self.options.rules.allowances:
            local = local_change(segment_changes(self.launches[since:]))
            added = list(filter(None, [local, added_cpu_time(*turns)]))
            for name in STEP_TIME_AND_RATES if self._has_stalls() else WITH_MEAN_STEP_TIME:
                tolerance = self.options.rules.tolerance_of(name)
                paired[name] = by_added_work(paired[name], added, tolerance, alpha)
        return replace(comparison, paired=paired)

    def _turns(
        self, since: int = 0
    ) -> tuple[list[LaunchData], list[LaunchData], StallFindings, StallFindings]:
        ours, theirs = self.launches, self._theirs
        stalls = self.stalls(ours), self.stalls(theirs)
        return data_of(ours[since:]), data_of(theirs[since:]), *stalls

    def _has_stalls(self) -> bool:
        """Estimates of added work leave them out, and so say nothing of the mean step."""
        ours, theirs = self.stalls(self.launches), self.stalls(self._theirs)
        one_sided = strays.are_one_sided(ours, theirs) or strays.lean_our_way(ours, theirs)
        return ours.matter or theirs.matter or one_sided

    def look_alpha(self, look: int) -> float:
        return paired_look_alpha(look) if self._in_turns else super().look_alpha(look)

    def has_had_its_launches(self) -> bool:
        if not self._in_turns:
            return super().has_had_its_launches()
        # Each pair takes two groups, and a GPU's counters have taken a pair of their own.
        pairs = max(_MOST_PAIRS, planned_launches(self.options.budget) // 2) - self.on_accelerator
        if len(self.launches) < pairs or self.stalls_in_doubt():
            return False
        # A real slowdown can read just under the tolerance by chance, and identical code seldom.
        whole = from_pairs(*self._turns()).get("step_time")
        least = math.log1p(self.options.rules.tolerance_of("step_time"))
        return not whole or whole.center < _NEARLY * least

    def stalls_in_doubt(self) -> bool:
        if super().stalls_in_doubt():
            return True
        sides = (self.launches, self._theirs)
        return self.timed and self._in_turns and strays.lean_our_way(*map(self.stalls, sides))

    def irregular_gap(self) -> int | None:
        if not (self._in_turns and self._theirs):
            return None
        ours = self.stalls(self.launches)
        one_sided = strays.are_one_sided(ours, self.stalls(self._theirs))
        return ours.steps // len(ours.strays) if one_sided else None

    def shares_groups(self) -> bool:
        return self._in_turns and MeasuredTrial.shares_groups(self)

    def begin(self) -> None:
        self._prepare(count=True)
        self._check_imports(imports_of(self.launches[0].side))
        if self.timed:
            self._take_turns()
            # A bare collective has neither helpers nor queues.
            if not self.launches[0].ready.transfer:
                self._check_turns()
        if self._in_turns:
            self._time_segments()
            self._finish()

    def relaunch(self, *, count: bool) -> None:
        if not self._in_turns:
            super().relaunch(count=count)
            return
        self.launch_again(count=count)
        self._prepare(count=count)
        if self.timed:
            self._take_turns()
        self._time_segments()
        self._finish()

    def advance(self, until: float) -> bool:
        if not self._in_turns:
            return super().advance(until)
        if len(self.launches) > 1 and self.spent + max(self._pair_time, self._block_time) > until:
            return False
        # Looks are ever further apart, so that few are needed.
        for _ in range(max(1, len(self.launches) // 4)):
            self.relaunch(count=False)
            if self.spent + self._pair_time > until:
                break
        return True

    def _finish(self) -> None:
        for launch in self._pair:
            with self.blaming(launch):
                launch.finish()

    def _prepare(self, *, count: bool) -> None:
        self._pair = (self.launches[-1], self._launch_theirs(count=count))
        self.start(*self._pair, count=count)
        if not self.timed:
            return
        for launch in self._pair:
            with self.blaming(launch):
                launch.warm_up(self.options.budget / 4)
        # At equal step numbers, the slow steps of a cycle fall into the same pair.
        for launch in self._pair:
            behind = max(other.steps_done for other in self._pair) - launch.steps_done
            if behind * launch.step_time > 1:
                behind %= math.lcm(BLOCK_STEPS, launch.ready.cycle)
            if behind:
                with self.blaming(launch):
                    launch.run(TurnShape(behind))
        self._plan_turns()
        launching = time.monotonic() - self.launching_since
        usual = _EARLY_PAIR_TIME if len(self.launches) <= 2 else _LATER_PAIR_TIME
        self._pair_time = min(max(usual, launching / 3), self.options.budget / 4)

    def _plan_turns(self) -> None:
        ours, theirs = self._pair
        cycle = math.lcm(ours.ready.cycle, theirs.ready.cycle)
        pair_time = ours.step_time + theirs.step_time
        block = round_up(BLOCK_STEPS, cycle)
        if _FEWEST_BLOCKS * block * pair_time > self.options.budget:
            block = cycle
        overlapped = ours.ready.overlapped or theirs.ready.overlapped
        self._shape = turn_shape(
            pair_time / 2,
            block if overlapped else 1,
            cycle=cycle,
            overlapped=overlapped,
            seconds=_SHORTEST_TURN,
            limit=self.options.budget / (2 * _FEWEST_BLOCKS),
            stride=ours.ready.stride and cycle,
        )
        self._block_steps = math.lcm(self._shape.stride, block)
        steps = self._shape.steps
        self._turns_per_block = math.lcm(steps, block) // steps
        self._block_time = self._turns_per_block * (steps + self._shape.lead_in) * pair_time

    def _take_turns(self) -> None:
        ours, budget = self._pair[0], self.options.budget
        least = max(2, min(_BLOCKS_PER_LAUNCH, int(budget / 2 / self._block_time)))
        until, goal = self.spent + self._pair_time, 0
        if self.stalls(self.launches).growth:
            # A cost that grows is compared best where it has grown the most.
            furthest = max(step for launch in self.launches for step in launch.data.series)
            goal = ours.steps_done + ours.steps_to_reach(furthest, budget / 4)
        # Turns with untimed steps before them could step over the very stall that is in question.
        if self._shape.lead_in:
            until += self._follow_stalls()
        with contextlib.ExitStack() as surveys:
            for launch in self._pair:
                surveys.enter_context(self._surveying(launch))
            while (
                len(ours.data.turns) < least
                or ours.steps_done < goal
                or self.spent + self._block_time <= until
            ):
                self._take_block()
        if len(self.launches) > 1:
            self._follow_stalls()

    def _follow_stalls(self) -> float:
        """Take each side as far as its open questions need. Returns the time that it took."""
        before = self.spent
        for launch in self._pair:
            if steps := launch.steps_to_reach(self.reach(launch), self.options.budget / 2):
                self._solo(launch, steps)
        return self.spent - before

    def _take_block(self) -> None:
        start = time.monotonic()
        turns: dict[Launch, list[Turn]] = {launch: [] for launch in self._pair}
        for _ in range(self._turns_per_block):
            for launch in _order.sample(self._pair, 2):
                first = not (launch.data.turns or turns[launch])
                with self.blaming(launch):
                    turns[launch].append(launch.run(self._shape, reset_peak=first))
        for launch, taken in turns.items():
            launch.data.turns.append(join(taken))
        self.spent += time.monotonic() - start

    def _time_segments(self) -> None:
        whole = from_pairs(*self._turns()).get("step_time") if self.timed else None
        tolerance = self.options.rules.tolerance_of("step_time")
        changes = segment_changes(self.launches)
        if not (self._tries_segments and whole):
            return
        if not needs_segments(whole, added_cpu_time(*self._turns()), changes, tolerance):
            return
        start = time.monotonic()
        change = self._pair[0].data.segment_change = compare_segments(
            *self._pair, self.blaming, self.options.budget / 4, tolerance / 2
        )
        self._tries_segments = bool(change or changes)
        self.spent += time.monotonic() - start

    def _solo(self, launch: Launch, steps: int) -> Solo:
        (other,) = set(self._pair) - {launch}
        shape = TurnShape(round_up(steps, self._block_steps), self._shape.stride)
        start = time.monotonic()
        with other.side.paused(), self.blaming(launch), launch.surveying() as background:
            turn = launch.run(shape)
        self.spent += time.monotonic() - start
        blocks = split(turn, self._block_steps // shape.stride)
        # The queues were full at the start.
        drained = blocks[len(blocks) // 3 :]
        return Solo(drained, background.total, turn.costs.get("data_wait", 0.0))

    def _check_turns(self) -> None:
        """Running our side alone also times enough steps in a row to show stalls."""
        for launch in self._pair:
            launch.revise_step_time()
        budget, rules = self.options.budget, self.options.rules
        check = SoloCheck(self._pair, self._solo, budget / 5)
        in_a_row = 0 if self._shape.lead_in else longest_run(self._pair[0].data.series)
        check.run_ours(horizon(budget) - in_a_row)
        reason = check.objection(self.stalls(self.launches), rules.tolerance_of("step_time"))
        if not reason:
            return
        self.notes.append(f"the two sides were timed one at a time: {reason}")
        for launch, solo in zip(self._pair, check.solos, strict=True):
            launch.data.turns[:] = solo.blocks
        self._finish()
        self._in_turns = False
        for launch in self._pair:
            with self.blaming(launch):
                launch.side.rest()

    @contextlib.contextmanager
    def _surveying(self, launch: Launch) -> Iterator[None]:
        """Blames the control for a failure of its survey, and not for one of the turns within."""
        with contextlib.ExitStack() as survey:
            with self.blaming(launch):
                survey.enter_context(launch.surveying())
            yield
            with self.blaming(launch):
                survey.close()
