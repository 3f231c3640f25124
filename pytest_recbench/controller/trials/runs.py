"""One run: launching its sides, together or one at a time, and letting them end."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pytest_recbench.controller.groups.failures import (
    RanksError,
    RunEndedError,
    without_asserted_values,
)
from pytest_recbench.controller.groups.side import Side
from pytest_recbench.controller.groups.starter import MissingTestError, Test
from pytest_recbench.controller.trials.interleaving import in_random_order
from pytest_recbench.controller.trials.launch import Launch
from pytest_recbench.gate.launches import LaunchData
from pytest_recbench.memory import free_memory
from pytest_recbench.units import quantity

Measure = Callable[[Sequence[Launch]], None]


@dataclass(frozen=True)
class Entrant:
    """A side, the test to launch on it, and an earlier launch that has that test's counters."""

    side: Side
    test: Test
    counted: LaunchData


@dataclass
class Lineup:
    """Runs entrants together, or one at a time once it is known that they do not fit."""

    why_apart: str | None = None
    candidate: Side | None = None
    """A side that is launched first, and whose failures are its own unless memory ran out."""

    def run(self, entrants: Sequence[Entrant], measure: Measure) -> list[Launch]:
        """Launch each in processes that have not run its test, measure it, and let it end.

        The caller tears the tests down.
        """
        if not self.why_apart:
            try:
                return _together(entrants, measure)
            except (RunEndedError, MissingTestError):
                raise
            except RanksError as error:
                is_own = self.candidate is not None and error.side is self.candidate
                if error.loop_steps or (is_own and "out of memory" not in error.text.lower()):
                    raise
                summary = without_asserted_values(error.summary).partition(". ")[0]
                self.why_apart = f"when alive together, {summary}"
                for entrant in entrants:
                    with contextlib.suppress(RanksError):
                        entrant.side.rest()
        return _one_at_a_time(entrants, measure)


def _together(entrants: Sequence[Entrant], measure: Measure) -> list[Launch]:
    # What earlier tests have left in the processes cancels only if those were the same tests.
    if len({entrant.side.tests_before(entrant.test) for entrant in entrants}) > 1:
        for entrant in entrants:
            entrant.side.dismiss()
    alive = [launch(entrant.side, entrant.test) for entrant in entrants]
    measure(alive)
    if len(alive) > 1 and any(one.ran_short for one in alive):
        # Each retry synchronizes, and slows only the side that has it.
        raise RanksError("failed", "the GPU ran short of memory, and a side had to free its cache")
    for entrant, one in zip(entrants, alive, strict=True):
        one.finish(entrant.counted)
    return alive


def _one_at_a_time(entrants: Sequence[Entrant], measure: Measure) -> list[Launch]:
    for entrant in entrants:
        entrant.side.stop()
    launches = {}
    for index in in_random_order(len(entrants)):
        try:
            (launches[index],) = _together([entrants[index]], measure)
        finally:
            entrants[index].side.rest()
    return [launches[index] for index in range(len(entrants))]


def launch(side: Side, test: Test) -> Launch:
    """Run the test up to `recbench(step)`, and take its first steps."""
    if not (ready := side.launch(test)):
        error = MissingTestError("failed", "run again, the test did not call recbench(...)")
        error.side = side
        raise error
    launched = Launch(side, ready)
    launched.begin()
    return launched


def why_too_large(launches: Sequence[LaunchData]) -> str | None:
    """Say if these would overfill the host together. The kernel could then kill any process."""
    needed = sum(
        rank.peaks["host_memory"] + launch.child_memory - launch.shared_memory
        for launch in launches
        for rank in launch.turns[-1].ranks
    )
    if needed <= (free := free_memory()):
        return None
    return f"together they need {quantity(needed, 'B')}, and {quantity(free, 'B')} is free"
