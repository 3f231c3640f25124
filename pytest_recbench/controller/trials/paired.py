"""The runs of a benchmark in which the reference takes part."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pytest_recbench.controller.groups.failures import RanksError, RunEndedError
from pytest_recbench.controller.groups.starter import MissingTestError, Test
from pytest_recbench.controller.trials import captures, interleaving, stopping
from pytest_recbench.controller.trials.interleaving import (
    Measure,
    Participant,
    RunLauncher,
    interleave,
)
from pytest_recbench.controller.trials.launch import Launch
from pytest_recbench.controller.trials.log import TrialLog
from pytest_recbench.controller.trials.trial import Reference, TrialOptions, inputs_of
from pytest_recbench.gate.timing import Pair


class PairedRuns:
    """Runs the reference, alone or beside the candidate, and records the results in the log."""

    def __init__(
        self, first: Launch, reference: Reference, log: TrialLog, options: TrialOptions
    ) -> None:
        self.reference = reference
        self._first, self._side, self._log = first, first.side, log
        self._limit = options.run_limit
        self._on_this_host = options.on_this_host
        self._run_launcher = RunLauncher(options.why_sequential, first.side)

    @property
    def why_sequential(self) -> str | None:
        return self._run_launcher.why_sequential

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Wrap a run and tear the reference down. Its failures are logged, and not raised."""
        side = self.reference.side()
        try:
            yield
        except RanksError as error:
            fails_test = isinstance(error, RunEndedError) or error.side in (None, self._side)
            if fails_test or error.loop_steps:
                raise
            is_new = isinstance(error, MissingTestError) and not self._log.reference_counts
            if not (is_new and self._switch_to_candidate_tests()):
                self._log.give_up_reference(self.reference.name, error)
            if self._side.measuring:
                self._side.abandon()
        finally:
            with contextlib.suppress(RanksError):
                side.rest() if self._run_launcher.why_sequential else side.teardown()

    def _switch_to_candidate_tests(self) -> bool:
        """Give the reference the candidate's test files, and tell whether it is worth retrying.

        It is not if both sides would then run the same code.
        """
        log, inputs = self._log, self._log.inputs
        if not (self.reference.with_current_tests and inputs):
            return False
        self.reference = self.reference.with_current_tests()
        log.code_changed = self.reference.differs(inputs)
        log.is_new = log.code_changed or inputs.incomplete
        return log.is_new

    def launch_reference(self, test: Test) -> Launch:
        if self._run_launcher.why_sequential:
            self._side.stop()
        return interleaving.launch(self.reference.side(), self._for_reference(test))

    def _for_reference(self, test: Test) -> Test:
        return replace(test, id=self.reference.test_id or test.id)

    def check_reference(self, launch: Launch) -> None:
        """Raise if the reference imported code from outside its tree, which would hide changes."""
        inputs = inputs_of(launch.side)
        if inputs.misplaced:
            raise launch.side.failure(f"it did not run its own code: {inputs.misplaced[0]}")
        self._log.read_by_both = inputs.shared

    def interleave(self, test: Test) -> None:
        """Time the two sides in turns, for one run."""
        log, clock = self._log, self._side.time_breakdown.budget_clock
        started, comparison = clock(), log.comparison()

        def measure(launches: Sequence[Launch]) -> None:
            blocks, limit = log.prepare_run(launches, comparison, for_verdict=True)
            for launch in launches:
                if launch.side is not self._side and not (log.pairs or log.paired):
                    self.check_reference(launch)
            # More steps reduce noise more cheaply than more runs, which each need a set-up.
            limit *= len(launches)
            interleave(launches, blocks, limit, limit if len(launches) > 1 else 0)

        fresh = bool(log.pairs) and stopping.needs_fresh_processes(comparison, log.pairs)
        candidate, reference = self._run_both(replace(test, fresh=fresh), measure)
        if why_sequential := self._run_launcher.why_sequential:
            log.note(f"the two sides were timed one at a time: {why_sequential}")
        log.add_run(Pair(candidate.data, reference.data, not why_sequential), clock() - started)

    def explain(self, test: Test) -> None:
        """Profile the two sides."""
        log = self._log

        def measure(launches: Sequence[Launch]) -> None:
            interleave(launches, 0, self._limit)
            for launch in launches:
                if launch.side is self._side:
                    log.slow_line = captures.locate_stall(launch, log.samples[0].data)
                captures.take_profile(launch)

        log.explained = launches = self._run_both(test, measure)
        pair = log.pairs[-1]
        for launch, timed in zip(launches, (pair.candidate, pair.reference), strict=True):
            if profile := launch.data.profile:
                profile.growth, profile.thread_time = timed.memory_growth(), timed.thread_time

    def _run_both(self, test: Test, measure: Measure) -> list[Launch]:
        log, run_launcher = self._log, self._run_launcher
        counted = log.reference_counts[0].data if log.reference_counts else self._first.data
        participants = [
            Participant(self._side, test, self._first.data),
            Participant(self.reference.side(), self._for_reference(test), counted),
        ]
        if self._on_this_host and not (run_launcher.why_sequential or log.pairs):
            run_launcher.why_sequential = interleaving.why_too_large([log.samples[0].data] * 2)
        return run_launcher.run(participants, measure)
