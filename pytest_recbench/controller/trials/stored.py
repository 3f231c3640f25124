"""Against stored baselines. The launch is the unit of replication."""

import time

from pytest_recbench.controller.trials.captures import take_profile
from pytest_recbench.controller.trials.launch import Launch, horizon
from pytest_recbench.controller.trials.looks import is_known_well
from pytest_recbench.controller.trials.measured import MeasuredTrial
from pytest_recbench.controller.trials.segments import time_work
from pytest_recbench.gate.comparison import Comparison
from pytest_recbench.gate.policy import Policy
from pytest_recbench.gate.stats.intervals import ALPHA

_LAUNCH_TIME = 1.2
_SHORTEST_LAUNCH = 0.4
_ENOUGH_STEPS = 100
"""Beyond these, a launch is known better than launches agree."""
_BUDGET_PER_LAUNCH = 2.5
_LAUNCHES_FOR_A_STALL = 2


def planned_launches(budget: float) -> int:
    """Fewer than would fit: each also costs a start and a warm-up, which the budget leaves out."""
    return max(3, int(budget / _BUDGET_PER_LAUNCH))


def _fewest_for_an_update(budget: float) -> int:
    return max(3, planned_launches(budget) // 2)


class LaunchByLaunch(MeasuredTrial):
    """Runs each launch to its end on its own, and looks after every one."""

    def take(self, launch: Launch, *, count: bool) -> None:
        self.spent += run_alone(launch, self, count=count)

    def has_had_its_launches(self) -> bool:
        # A GPU's counters have taken a group of their own.
        return len(self.launches) >= max(
            3, planned_launches(self.options.budget) - self.on_accelerator
        )

    def advance(self, until: float) -> bool:
        allowed = planned_launches(self.options.budget)
        if until > self.options.budget:
            allowed *= 2
        done = len(self.launches)
        if done >= allowed or self.spent * (1 + 1 / done) > until:
            return False
        self.relaunch(count=False)
        return True


def run_alone(launch: Launch, trial: MeasuredTrial, *, count: bool) -> float:
    """Run one launch to its end, with no other beside it. Returns the measuring time."""
    spent, budget = 0.0, trial.options.budget
    if not launch.steps_done:
        trial.start(launch, count=count)
    if trial.timed:
        # A bare collective has nothing to compile or to cache, and comes in long sweeps.
        bare = launch.ready.transfer is not None
        launch.warm_up(min(budget / 4, _SHORTEST_LAUNCH) if bare else budget / 4)
        enough = min(_LAUNCH_TIME, max(_SHORTEST_LAUNCH, _ENOUGH_STEPS * launch.step_time))
        share = budget / planned_launches(budget)
        steps = launch.steps_to_reach(trial.reach(launch), budget / 2)
        if launch in trial.first_launches() and not bare:
            steps = max(
                steps, launch.steps_to_reach(launch.steps_done + horizon(budget), budget / 3)
            )
        spent = launch.measure(min(enough / 2 if bare else enough, share), share, budget, steps)
        start = time.monotonic()
        time_work(launch, share)
        spent += time.monotonic() - start
    launch.finish()
    return spent


class StoredTrial(LaunchByLaunch):
    """Against the baseline folder. It starts with one launch, and adds more while in doubt."""

    def begin(self) -> None:
        self.take(self.launches[0], count=True)

    def relaunch(self, *, count: bool) -> None:
        self.take(self.launch_again(count=count), count=count)

    def comparison(self, alpha: float, since: int = 0) -> Comparison:
        return self.compare(self.stored_baselines(), alpha, since)


class UpdateTrial(StoredTrial):
    """For an update. Later runs need the launches' spread, so it takes half of those planned.

    It goes on to the rest only while a gated figure is not known well.
    """

    @classmethod
    def usual_launches(cls, budget: float, policy: Policy) -> int:
        return 2 if policy.mode == "counters" else _fewest_for_an_update(budget)

    def plan_profile(self) -> None:
        """In the second launch, so that the first follows the same work as a check's does."""
        self.launches[0].for_next_launch.append(take_profile)

    def measure(self) -> Comparison:
        self.begin()
        self.relaunch(count=True)
        budget = self.options.budget
        while self.timed and len(self.launches) < planned_launches(budget) + _LAUNCHES_FOR_A_STALL:
            if self._has_enough() or not self.advance(budget * (1 + self.stalls_in_doubt())):
                break
        return self.comparison(ALPHA)

    def _has_enough(self) -> bool:
        if len(self.launches) < _fewest_for_an_update(self.options.budget):
            return False
        return not self.stalls_in_doubt() and is_known_well(self.comparison(ALPHA))
