"""A benchmark on real devices: count, see what differs, sample, interleave, and explain."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from pytest_recbench.controller.groups.failures import (
    RanksError,
    RunEndedError,
    without_asserted_values,
)
from pytest_recbench.controller.groups.starter import MissingTestError, Test
from pytest_recbench.controller.trials import captures, interleaving, stopping
from pytest_recbench.controller.trials.interleaving import (
    LONG_BLOCKS,
    RUN_BLOCKS,
    RUNS_PER_BUDGET,
    SAMPLE_BLOCKS,
    Entrant,
    interleave,
)
from pytest_recbench.controller.trials.launch import Launch
from pytest_recbench.controller.trials.log import TrialLog
from pytest_recbench.controller.trials.overlap import measure_overlap
from pytest_recbench.controller.trials.reference import Reference, inputs_of
from pytest_recbench.controller.trials.trial import Run, Trial, TrialOptions
from pytest_recbench.gate.comparison import Comparison
from pytest_recbench.gate.estimates import Pair
from pytest_recbench.gate.launches import LaunchData
from pytest_recbench.gate.results import Evidence
from pytest_recbench.gate.stats.intervals import CHECKS
from pytest_recbench.gate.stats.stalls import stall_share

_MOST_SAMPLES = 3


class MeasuredTrial(Trial):
    """Takes the runs that a benchmark needs, and enters them in its `log`.

    `_choose` is the whole schedule. Every launch runs to its end before the next choice, since a
    test may record figures after its steps.
    """

    def __init__(self, first: Launch, options: TrialOptions) -> None:
        super().__init__(first, options)
        self.log = TrialLog(first, options, self.stored_baselines())
        self._reference = options.reference if isinstance(options.reference, Reference) else None
        self._on_accelerator = first.data.platform.device_type.accelerator
        self._limit = options.budget / RUNS_PER_BUDGET
        self._why_apart = options.why_apart

    def begin(self) -> None:
        self.first.begin()
        self._count(self.first)
        self.next_run = self._choose()

    def take_run(self, next_id: str | None) -> None:
        assert self.next_run is not None
        run = self.next_run
        test = replace(self.test, next_id=next_id, last=next_id is None)
        self.runs.append(run)
        self.options.progress(run)
        timed = replace(test, timed=True)
        with self._blaming_reference():
            match run:
                case "count":
                    self._count(interleaving.launch(self.side, test))
                case "count the reference":
                    self._count_reference(test)
                case "sample" | "sample again":
                    launch = interleaving.launch(self.side, replace(timed, fresh=run != "sample"))
                    self._sample(launch)
                    self._finish(launch)
                case "interleave":
                    self._interleave(timed)
                case "explain":
                    self._explain(timed)
        self.next_run = self._choose()

    def evidence(self) -> Evidence:
        return self.log.evidence(self.test.id)

    @property
    def sample(self) -> LaunchData:
        return self.log.samples[0].data if self.log.samples else self.first.data

    @property
    def reference_name(self) -> str:
        return self._reference.name if self._reference else ""

    def _choose(self) -> Run | None:
        log, counts = self.log, self.runs.count("count")
        can_pair = self._reference is not None and not log.reference_failed
        if can_pair and log.paired and self.runs.count("count the reference") < counts:
            return "count the reference"
        comparison = log.comparison()
        if counts == 1 and stopping.needs_recount(comparison):
            return "count"
        if not log.timed:
            return None
        if not log.samples:
            return "sample"
        if can_pair and not log.pairs and log.needs_interleaving(comparison):
            return "interleave"
        if can_pair and log.pairs and self._needs_another_run(comparison):
            return "interleave"
        comparison = log.comparison()
        if len(log.samples) < _MOST_SAMPLES and stopping.needs_another_sample(comparison):
            return "sample again"
        explainable = can_pair and log.pairs and "explain" not in self.runs
        return "explain" if explainable and stopping.regressed(comparison, exact=False) else None

    def _needs_another_run(self, comparison: Comparison) -> bool:
        log, runs = self.log, len(self.log.pairs)
        if runs < CHECKS[0] or stopping.needs_fresh_processes(comparison, log.pairs):
            return True
        if log.final or stopping.is_settled(comparison, runs):
            return False
        log.final = runs >= CHECKS[-1] or log.spent + log.run_times[-1] > self.options.budget
        return not log.final

    def _count(self, launch: Launch) -> None:
        log, is_first = self.log, launch is self.first
        launch.count()
        log.launches.append(launch)
        # Counting kernels attaches CUPTI, which cannot safely be detached and slows a GPU.
        samples_later = log.timed and self._on_accelerator
        if log.timed and not samples_later and is_first:
            self._sample(launch)
        elif log.timed and not samples_later:
            interleave([launch], 0, self._limit)  # The test may look at its `Measurement`.
        if is_first:
            captures.take_those_asked_for(launch, self.options, timed=log.timed)
        if samples_later:
            self.side.abandon()
        else:
            self._finish(launch)

    def _finish(self, launch: Launch) -> None:
        launch.finish(self.first.data)
        self._look_for_changes()

    def _look_for_changes(self) -> None:
        log = self.log
        has_use = log.timed or self.options.rules.policy.updating
        if self._reference and has_use and not log.code_changed:
            log.code_changed = self._reference.differs(inputs_of(self.side))

    def _count_reference(self, test: Test) -> None:
        assert self._reference is not None
        side = self._reference.side()
        if self._why_apart:
            self.side.stop()
        launch = interleaving.launch(side, test)
        launch.count()
        self._check_reference(launch)
        if self.log.timed and self._on_accelerator:
            side.abandon()
        else:
            if self.log.timed:  # The test may look at its `Measurement`.
                interleave([launch], 0, self._limit)
            launch.finish(launch.data)
        self.log.reference_counts.append(launch)

    def _check_reference(self, launch: Launch) -> None:
        """Make sure that the reference runs its own code, or it would pass anything."""
        assert self._reference is not None
        inputs = inputs_of(launch.side)
        if inputs.misplaced:
            raise launch.side.failure(f"it did not run its own code: {inputs.misplaced[0]}")
        self.log.read_by_both = inputs.shared

    def _sample(self, launch: Launch) -> None:
        """Time the launch alone. Where stalls could matter, go on for long enough to see them."""
        log, started = self.log, self._clock()
        interleave([launch], SAMPLE_BLOCKS, self._limit)
        launch.calibrate()
        self._look_for_changes()
        if log.watches_for_stalls:
            launch.data.has_stalls = self._shows_stalls(launch)
        if launch.ready.parts and not log.samples:
            self.first.data.overlap = measure_overlap(launch, self._limit)
        log.spent += self._clock() - started
        log.samples.append(launch)
        if launch not in log.launches:
            log.launches.append(launch)

    def _shows_stalls(self, launch: Launch) -> bool:
        """A slow step at the start, or a busy moment of the machine, does not come twice."""
        least = self.options.rules.tolerance_of("mean_step_time")
        interleave([launch], LONG_BLOCKS - SAMPLE_BLOCKS, self._limit)
        if stall_share(so_far := launch.data.series()) <= least:
            return False
        interleave([launch], LONG_BLOCKS, self._limit)
        return stall_share(launch.data.series()[len(so_far) :]) > least

    def _interleave(self, test: Test) -> None:
        log, started = self.log, self._clock()
        has_stalls = log.samples[0].data.has_stalls
        # With stalls, each side must get as far as the sample did when it showed them.
        blocks, limit = (LONG_BLOCKS, self._limit) if has_stalls else (RUN_BLOCKS, self._limit / 2)

        def measure(launches: Sequence[Launch]) -> None:
            for launch in launches:
                launch.data.has_stalls = has_stalls
                if launch.side is not self.side and not (log.pairs or log.paired):
                    self._check_reference(launch)
            # Where launching is slow, steps are the cheaper way to a sharp answer.
            launching = self._clock() - started if len(launches) > 1 else 0.0
            interleave(launches, blocks, limit * len(launches), launching)

        fresh = bool(log.pairs) and stopping.needs_fresh_processes(log.comparison(), log.pairs)
        ours, theirs = self._run_both(replace(test, fresh=fresh), measure)
        log.add_run(Pair(ours.data, theirs.data, not self._why_apart), self._clock() - started)

    def _explain(self, test: Test) -> None:
        def measure(launches: Sequence[Launch]) -> None:
            interleave(launches, 0, self._limit)
            for launch in launches:
                if launch.side is self.side:
                    self.log.slow_line = captures.locate_stall(launch, self.log.samples[0].data)
                captures.take_profile(launch)

        self.log.explained = launches = self._run_both(test, measure)
        pair = self.log.pairs[-1]
        for launch, timed in zip(launches, (pair.candidate, pair.reference), strict=True):
            if profile := launch.data.profile:
                profile.growth, profile.thread_time = timed.memory_growth(), timed.thread_time

    def _run_both(self, test: Test, measure: Callable[[Sequence[Launch]], None]) -> list[Launch]:
        assert self._reference is not None
        log, side = self.log, self._reference.side()
        counted = log.reference_counts[0].data if log.reference_counts else self.first.data
        entrants = [Entrant(self.side, test, self.first.data), Entrant(side, test, counted)]
        if not (self._why_apart or log.pairs) and self.options.on_this_host:
            self._why_apart = interleaving.why_too_large([log.samples[0].data] * 2)
        if not self._why_apart:
            try:
                return interleaving.take_run(entrants, measure, together=True)
            except (RunEndedError, MissingTestError):
                raise
            except RanksError as error:
                # The side that comes second is the one to find a port, a lock or a device taken.
                if error.side is self.side and "out of memory" not in error.text.lower():
                    raise
                summary = without_asserted_values(error.summary).partition(". ")[0]
                self._why_apart = f"with both alive, {summary}"
                for entrant in entrants:
                    with contextlib.suppress(RanksError):
                        entrant.side.rest()
        launches = interleaving.take_run(entrants, measure, together=False)
        log.note(f"the two sides were timed one at a time: {self._why_apart}")
        return launches

    @contextlib.contextmanager
    def _blaming_reference(self) -> Iterator[None]:
        """Tear the reference down after a run. Its failures are no failures of the test."""
        try:
            yield
        except RanksError as error:
            if isinstance(error, RunEndedError) or error.side in (None, self.side):
                raise
            assert self._reference is not None
            self.log.give_up_reference(self._reference.name, error)
            if self.side.measuring:
                self.side.abandon()
        finally:
            if self._reference and self.runs[-1] in (
                "count the reference",
                "interleave",
                "explain",
            ):
                side = self._reference.side()
                with contextlib.suppress(RanksError):
                    side.rest() if self._why_apart else side.teardown()

    def _clock(self) -> float:
        """Read the clock of the budget, which leaves out starting groups, as tests share those."""
        return time.monotonic() - self.side.timesheet.seconds["starting"]
