"""Timing a test's variants against each other, in rounds of fresh launches."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from pytest_recbench.controller.groups.failures import RanksError, RunEndedError
from pytest_recbench.controller.groups.side import Side
from pytest_recbench.controller.groups.starter import Test
from pytest_recbench.controller.trials.launch import Launch
from pytest_recbench.controller.trials.rotation import take_turns
from pytest_recbench.gate.launches import LaunchData
from pytest_recbench.gate.pairs import from_pairs
from pytest_recbench.gate.rankings import Order, VariantTimes
from pytest_recbench.gate.stats.intervals import (
    LAST_LOOK_ALPHA,
    Estimate,
    between_launches,
    look_alpha,
)
from pytest_recbench.gate.stats.stalls import StallFindings, find_stalls
from pytest_recbench.gate.stats.turns import typical
from pytest_recbench.records.results import BenchmarkResult

_FEWEST_ROUNDS = 3
_LAUNCH_TIME = 1.0
"""Seconds of timing for each launch, or more where launching takes long."""


@dataclass(frozen=True)
class Variant:
    """A test that has had its own trial, and a side on which to launch it again."""

    side: Side
    test: Test
    result: BenchmarkResult
    earlier: Sequence[LaunchData]
    """The launches of its trial. They have its counters, and the steps that show its stalls."""


class VariantError(Exception):
    """A variant did not pass when it was launched again, even on its own."""

    def __init__(self, test_id: str, error: RanksError) -> None:
        super().__init__(f"{test_id}: {error.text}")
        self.test_id = test_id
        self.error = error


class Contest:
    """Launches every variant once a round, until their order is settled or the budget is spent.

    All are alive at once and take turns, so whatever the machine does, it does to all. If they
    cannot be, as when one fills the device, they are launched one at a time.
    """

    def __init__(
        self, variants: Sequence[Variant], budget: float, progress: Callable[[str], None]
    ) -> None:
        """The `budget` is that of each variant."""
        self._variants = variants
        self._budget = budget
        self._progress = progress
        self._launches: dict[str, list[LaunchData]] = {}
        self._stalls: dict[str, StallFindings] = {}

    def run(self, why_not_together: str | None = None) -> VariantTimes:
        if why_not_together is None:
            try:
                return self._measure(together=True)
            except RunEndedError:
                raise
            except RanksError as error:
                why_not_together = f"when all were alive at once, {error.summary}"
        note = f"the variants were timed one at a time: {why_not_together}"
        return replace(self._measure(together=False), notes=[note])

    def _measure(self, *, together: bool) -> VariantTimes:
        self._launches = {variant.test.id: [] for variant in self._variants}
        self._find_stalls()
        results = [variant.result for variant in self._variants]
        rounds, spent = 0, 0.0
        while True:
            rounds += 1
            self._progress(f"round {rounds}")
            # Every other round runs backwards, so that a steady drift cancels.
            variants = self._variants[:: 1 if rounds % 2 else -1]
            if together:
                spent += self._run_together(variants) / len(variants)
            else:
                spent += fmean(map(self._run_alone, variants))
            self._find_stalls()
            if rounds < _FEWEST_ROUNDS:
                continue
            if spent * (1 + 1 / rounds) > self._budget:
                return self._times(LAST_LOOK_ALPHA, together=together)
            times = self._times(look_alpha(rounds - _FEWEST_ROUNDS), together=together)
            in_doubt = any(stalls.is_open for stalls in self._stalls.values())
            if Order(results, times).is_settled and not in_doubt:
                return times

    def _run_alone(self, variant: Variant) -> float:
        try:
            return self._run_together([variant])
        except RunEndedError:
            raise
        except RanksError as error:
            raise VariantError(variant.test.id, error) from None

    def _run_together(self, variants: Sequence[Variant]) -> float:
        """One launch of each, all alive at once. Returns the measuring time."""
        started = time.monotonic()
        with contextlib.ExitStack() as stack:
            launches = [stack.enter_context(self._launched(variant)) for variant in variants]
            launching = (time.monotonic() - started) / len(launches)
            seconds = min(max(_LAUNCH_TIME, launching / 3), self._budget / (2 * _FEWEST_ROUNDS))
            reach = [self._stalls[variant.test.id].reach or 0 for variant in variants]
            spent = take_turns(launches, seconds, self._budget, reach)
            for variant, launch in zip(variants, launches, strict=True):
                launch.finish()
                self._launches[variant.test.id].append(launch.data)
        return spent

    @contextlib.contextmanager
    def _launched(self, variant: Variant) -> Iterator[Launch]:
        side = variant.side
        try:
            if not (ready := side.launch(variant.test)):
                raise RanksError("failed", "the test did not call recbench(...)")
            launch = Launch(side, ready, variant.earlier[0])
            launch.begin(count=False)
            launch.warm_up(self._budget / 4)
            yield launch
        finally:
            side.rest()

    def _find_stalls(self) -> None:
        for variant in self._variants:
            launches = [*variant.earlier, *self._launches[variant.test.id]]
            # A bare collective has no code of its own that could stall.
            series = [] if variant.result.transfer else [launch.series for launch in launches]
            tolerance = variant.result.metrics["step_time"].tolerance
            # Variants differ in how long their steps are, and so in how many the machine holds up.
            stalls = replace(find_stalls(series, tolerance, self._budget / 2), strays=[])
            self._stalls[variant.test.id] = stalls

    def _times(self, alpha: float, *, together: bool) -> VariantTimes:
        costs = {
            id_: [math.log(one.figures(self._stalls[id_])["mean_step_time"]) for one in launches]
            for id_, launches in self._launches.items()
        }
        noise = replace(self._variants[0].result.platform.device_type.time_noise, run=0.0)
        # A variant's cost is its mean difference from all, so that the differences add up.
        levels = dict.fromkeys(costs, fmean(map(typical, costs.values())))
        differences: dict[frozenset[str], Estimate] = {}
        for one, other in itertools.combinations(costs, 2):
            if together:
                launches = self._launches[one], self._launches[other]
                paired = from_pairs(*launches, self._stalls[one], self._stalls[other])
                difference = paired["mean_step_time"]
            else:
                difference = between_launches(costs[one], costs[other], noise)
            differences[frozenset({one, other})] = difference
            levels[one] += difference.center / len(costs)
            levels[other] -= difference.center / len(costs)
        step_times = {id_: math.exp(level) for id_, level in levels.items()}
        return VariantTimes(step_times, differences, alpha, min(map(len, costs.values())))
