"""The trial of a benchmark on real devices: count, sample, interleave, profile, find culprits."""

from dataclasses import replace

from pytest_recbench.controller.trials import captures, interleaving, stopping
from pytest_recbench.controller.trials.culprits import failing_metrics, find_culprits
from pytest_recbench.controller.trials.interleaving import (
    LONG_BLOCKS,
    SAMPLE_BLOCKS,
    interleave,
    measure_overlap,
)
from pytest_recbench.controller.trials.launch import Launch
from pytest_recbench.controller.trials.log import TrialLog
from pytest_recbench.controller.trials.paired import PairedRuns
from pytest_recbench.controller.trials.trial import (
    RUNS,
    NoReference,
    Reference,
    RunKind,
    Trial,
    TrialOptions,
    inputs_of,
)
from pytest_recbench.errors import RecbenchError
from pytest_recbench.gate.comparison import Comparison
from pytest_recbench.gate.launches import LaunchData
from pytest_recbench.gate.results import TrialResult
from pytest_recbench.gate.stats.intervals import CHECKS
from pytest_recbench.gate.stats.step_times import stall_share

_MOST_SAMPLES = 3
_STALL_WATCH_TIME = 4.0
"""The seconds for which a fast step is watched for stalls, not counting the stalls themselves."""


class MeasuredTrial(Trial):
    """Takes the runs that a benchmark needs, and records them in its `log`.

    `_choose` is the schedule. Every launch runs to its end before the next choice, since a test may
    record figures after its steps.
    """

    def __init__(self, first: Launch, options: TrialOptions) -> None:
        super().__init__(first, options)
        self.log = TrialLog(first, options, self.stored_baselines())
        self._limit = options.run_limit
        self._counts_further = False
        self._paired = None
        if isinstance(options.reference, Reference):
            self._paired = PairedRuns(first, options.reference, self.log, options)

    def begin(self) -> None:
        self.first.begin()
        self._count(self.first)
        self.next_run = self._next()

    def take_run(self, next_id: str | None) -> None:
        assert self.next_run is not None
        run = self.next_run
        test = replace(self.test, next_id=next_id, last=next_id is None)
        self.runs.append(run)
        self.options.progress(RUNS[run])
        timed = replace(test, timed=True)
        if run == "count":
            self._count(interleaving.launch(self.side, test))
        elif run in ("sample", "sample again"):
            launch = interleaving.launch(self.side, replace(timed, fresh=run != "sample"))
            self._sample(launch)
            self._finish(launch)
            self.log.launches.append(launch)
        elif run == "undo":
            self._find_culprits()
        else:
            assert self._paired is not None
            with self._paired.running():
                if run == "count the reference":
                    self._count(self._paired.launch_reference(test))
                elif run == "interleave":
                    self._paired.interleave(timed)
                else:
                    self._paired.explain(timed)
        self.next_run = self._next()

    def trial_result(self) -> TrialResult:
        return self.log.trial_result(self.test.id)

    @property
    def sample(self) -> LaunchData:
        return self.log.samples[0].data if self.log.samples else self.first.data

    @property
    def reference_name(self) -> str:
        return self._paired.reference.name if self._paired else ""

    def _choose(self) -> RunKind | None:
        """Return the next run that the verdict needs, or None."""
        log, counts = self.log, self.runs.count("count")
        can_pair = self._paired is not None and not log.reference_failed
        if can_pair and log.paired and len(log.reference_counts) < counts:
            return "count the reference"
        comparison = log.comparison()
        if counts == 1 and stopping.needs_recount(comparison, will_be_timed=log.timed):
            return self._recount(comparison)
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
        if counts == 1 and stopping.regressed(comparison, exact=True):
            return self._recount(comparison)  # Timing has not exempted the counter.
        explainable = can_pair and log.pairs and "explain" not in self.runs
        if explainable and stopping.regressed(comparison, exact=False):
            return "explain"
        return None

    def _next(self) -> RunKind | None:
        """Return the next run: those for the verdict, then a failure's search for culprits."""
        if "undo" in self.runs:
            return None
        if run := self._choose():
            return run
        can_undo = self.options.copy_side and self._reference.changes
        return "undo" if can_undo and failing_metrics(self.log.comparison()) else None

    @property
    def _reference(self) -> Reference | NoReference:
        return self._paired.reference if self._paired else self.options.reference

    def _find_culprits(self) -> None:
        log, changes = self.log, self._reference.changes
        assert changes is not None
        why_sequential = (
            self._paired.why_sequential if self._paired else self.options.why_sequential
        )
        try:
            log.culprits, log.search = find_culprits(self, log, changes(), why_sequential)
        except RecbenchError as error:
            log.note(f"no hunks were undone: {error}")

    def _recount(self, comparison: Comparison) -> RunKind:
        self._counts_further = stopping.needs_more_steps(comparison)
        return "count"

    def _needs_another_run(self, comparison: Comparison) -> bool:
        """Decide whether to interleave again. Set `log.final` if the runs or budget ran out."""
        log, taken = self.log, len(self.log.pairs)
        if taken < CHECKS[0]:
            return log.samples[0].data.has_stalls or not stopping.is_unchanged(comparison)
        if stopping.needs_fresh_processes(comparison, log.pairs):
            return True
        if log.final or stopping.is_settled(comparison, taken):
            return False
        log.final = taken >= CHECKS[-1] or not log.fits_another_run
        return not log.final

    def _count(self, launch: Launch) -> None:
        """Take either side's counters, and let its test end."""
        log, is_candidate = self.log, launch.side is self.side
        launch.count()
        if self._paired and not is_candidate:
            self._paired.check_reference(launch)
        if self._counts_further:
            launch.count_further(self.options.budget / 2)
        # Sample in a new launch if CUPTI is attached, or a short loop has too few steps left.
        samples_later = log.timed and (self.test.attaches_cupti or self.test.loop_steps is not None)
        if log.timed and not samples_later:
            if launch is self.first:
                self._sample(launch)
            else:
                interleave([launch], 0, self._limit)  # The test may look at its `Measurement`.
        if launch is self.first:
            captures.take_requested_captures(launch, self.options, timed=log.timed)
        if samples_later:
            if is_candidate:
                self._look_for_changes()
            launch.side.abandon()
        elif is_candidate:
            self._finish(launch)
        else:
            launch.finish(launch.data)
        (log.launches if is_candidate else log.reference_counts).append(launch)

    def _finish(self, launch: Launch) -> None:
        launch.finish(self.first.data)
        self._look_for_changes()

    def _look_for_changes(self) -> None:
        """Record the files that the candidate has read, and whether any of them has changed."""
        log = self.log
        if (self._paired or self._reference.changes) and (log.paired or not log.code_changed):
            log.inputs = inputs_of(self.side)
            if self._paired and (log.timed or log.paired or self.options.rules.policy.updating):
                log.code_changed |= self._paired.reference.differs(log.inputs)

    def _sample(self, launch: Launch) -> None:
        """Time the launch alone. Where stalls could matter, go on for long enough to see them."""
        log, clock = self.log, self.side.time_breakdown.budget_clock
        started = clock()
        interleave([launch], SAMPLE_BLOCKS, self._limit)
        launch.calibrate()
        self._look_for_changes()
        if log.watches_for_stalls:
            launch.data.has_stalls = self._shows_stalls(launch)
        if launch.ready.parts and not log.samples:
            self.first.data.overlap = measure_overlap(launch, self._limit)
        log.spent += clock() - started
        log.samples.append(launch)

    def _shows_stalls(self, launch: Launch) -> bool:
        """Extend the sample, and tell whether the code has stalls.

        Slow steps must recur in a second stretch, which rules out a slow start or a busy machine.
        """
        least = self.options.rules.tolerance_of("mean_step_time")
        interleave([launch], LONG_BLOCKS - SAMPLE_BLOCKS, self._limit)
        if stall_share(launch.data.series()) <= least:
            watched = launch.data.timed_steps * launch.step_time
            left = min(_STALL_WATCH_TIME, self._limit) - watched
            if left > 2 * watched / len(launch.data.blocks):
                interleave([launch], 0, left, left)
        if stall_share(so_far := launch.data.series()) <= least:
            return False
        self.log.stall_blocks = max(LONG_BLOCKS, len(so_far))
        if launch.steps_left < launch.data.timed_steps:
            return True  # The runs will show whether they come again.
        interleave([launch], self.log.stall_blocks, self._limit)
        return stall_share(launch.data.series()[len(so_far) :]) > least
