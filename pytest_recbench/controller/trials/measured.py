"""The schedule of all trials on real devices: look, stop when clear, confirm before failing."""

import contextlib
import itertools
import time
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

from pytest_recbench.controller.groups.spinners import cores_awake
from pytest_recbench.controller.trials import looks
from pytest_recbench.controller.trials.captures import (
    locate_stall,
    record_trace,
    save_traces,
    take_profile,
)
from pytest_recbench.controller.trials.launch import Launch
from pytest_recbench.controller.trials.trial import Trial, TrialOptions
from pytest_recbench.diagnosis.causes import diagnose
from pytest_recbench.diagnosis.stated import Clues, describe_growth
from pytest_recbench.gate.combining import combine
from pytest_recbench.gate.comparison import Comparison
from pytest_recbench.gate.launches import LaunchData
from pytest_recbench.gate.results import Evidence
from pytest_recbench.gate.segments import SegmentChange, slowest_spot
from pytest_recbench.gate.stats.intervals import LAST_LOOK_ALPHA, look_alpha
from pytest_recbench.gate.stats.stalls import StallFindings, find_stalls, longest_run
from pytest_recbench.protocol.measuring import SlowLine
from pytest_recbench.records.baselines import Baseline
from pytest_recbench.records.metrics import METRICS, Kind
from pytest_recbench.records.results import BASELINES, Observations
from pytest_recbench.units import quantity

_FRESH_ALPHA = 0.1
_CONFIRMATION_BUDGETS = 2
LAUNCHES_BEYOND_A_LIMIT = 3
_LAUNCHES_FOR_A_SIZE = 5


class MeasuredTrial(Trial):
    """Counts, and times unless the run gates counters alone or something disturbs the clock.

    A subclass says how more data is taken, and what it is compared with. This class looks at the
    data after each portion, until every gated metric has a clear verdict, and a large slowdown a
    known size. Every launch has run to its end before a look, since a test may record figures
    after its steps.
    """

    compared_with = BASELINES

    def __init__(self, first: Launch, options: TrialOptions) -> None:
        super().__init__(first, options)
        self.on_accelerator = first.data.platform.device_type.accelerator
        self.spent = 0.0
        """Seconds of the budget."""
        self.notes: list[str] = []
        self.failure: Comparison | None = None
        """The latest look that fails the test, once that is decided."""
        self._stalls: dict[tuple[Launch, int], StallFindings] = {}
        self._slow_line: SlowLine | None = None
        self._looks = itertools.count()
        self._on_its_own = False
        """Whether it is under suspicion, and so has left the rounds."""
        self._spinners = contextlib.ExitStack()
        self.launching_since = time.monotonic()
        self._why_untimed = None
        wants_timing = options.rules.policy.mode != "counters"
        if wants_timing and options.disturbance:
            self._why_untimed = options.disturbance
        elif wants_timing and first.tracer:
            self._why_untimed = (
                f"{first.tracer} is slowing the ranks down; run benchmarks without it"
            )
        self.timed = wants_timing and not self._why_untimed

    @abstractmethod
    def begin(self) -> None:
        """Count, and measure enough for a first look."""

    @abstractmethod
    def advance(self, until: float) -> bool:
        """Measure enough for another look, within `until` seconds in all. False if nothing fits."""

    @abstractmethod
    def relaunch(self, *, count: bool) -> None:
        """Go on in fresh processes, enough for another look."""

    @abstractmethod
    def comparison(self, alpha: float, since: int = 0) -> Comparison:
        """What has been measured so far, leaving out the launches before number `since`."""

    def first_launches(self) -> list[Launch]:
        """The first launch of each side being compared."""
        return self.launches[:1]

    def look_alpha(self, look: int) -> float:
        return look_alpha(look)

    @abstractmethod
    def has_had_its_launches(self) -> bool:
        """Whether a benchmark under no suspicion has reached its limit of launches."""

    def latest_launches(self) -> list[Launch]:
        return self.launches[-1:]

    def unstable_counters(self) -> dict[str, str]:
        return combine(data_of(self.launches), StallFindings()).unstable

    def stalls(self, launches: Sequence[Launch]) -> StallFindings:
        """Of one side. A bare collective has no code of its own that could stall."""
        series = [launch.data.series for launch in launches]
        key = (launches[0], sum(map(len, series)))
        if key not in self._stalls:
            if launches[0].ready.transfer:
                self._stalls[key] = StallFindings(horizon=max(map(longest_run, series)))
            else:
                least = self.options.rules.tolerance_of("mean_step_time")
                self._stalls[key] = find_stalls(series, least, self.options.budget / 2)
        return self._stalls[key]

    def reach(self, launch: Launch) -> int:
        """The step number that this launch must get to, for what is known of stalls so far."""
        return self.stalls(self.launches).reach or 0

    def stalls_in_doubt(self) -> bool:
        """Whether our side has slow steps that more launches could prove to be its own."""
        return self.timed and self.stalls(self.launches).is_open

    def irregular_gap(self) -> int | None:
        """The usual number of steps between our stalls, if they have no period."""
        return None

    def shares_groups(self) -> bool:
        """A confirmation has processes of its own, so that no other test can cause a failure."""
        return not self._on_its_own

    def _await_round(self) -> None:
        if self.options.await_round and self.shares_groups():
            self._spinners.close()
            self.options.await_round()
            self._keep_cores_awake()
        self.launching_since = time.monotonic()

    def launch_again(self, *, count: bool) -> Launch:
        self._await_round()
        self.options.progress(f"launch {len(self.launches) + 1}")
        self.launches.append(self.launches[0].again(timed=self.times_in_place(count=count)))
        return self.launches[-1]

    def times_in_place(self, *, count: bool) -> bool:
        """Counting kernels attaches CUPTI, which cannot safely be detached and slows a GPU."""
        return self.timed and not (count and self.on_accelerator)

    def start(self, *launches: Launch, count: bool) -> None:
        """Take their first steps and counters, and leave them in processes that can be timed."""
        for launch in launches:
            with self.blaming(launch):
                launch.begin(count=count)
        if self.timed and not self.times_in_place(count=count):
            self.move_to_fresh_processes(*launches)

    def move_to_fresh_processes(self, *launches: Launch) -> None:
        # Ours leaves last and returns first, so it can go on alone if the control fails.
        for launch in reversed(launches):
            with self.blaming(launch):
                launch.leave_processes(self.options.budget / 4)
        self._await_round()
        for launch in launches:
            with self.blaming(launch):
                launch.resume()

    def blaming(self, launch: Launch) -> contextlib.AbstractContextManager[None]:
        """Around work on that launch, so that a failure is put down to its side."""
        return contextlib.nullcontext()

    def compare(
        self, baselines: Mapping[Kind, Baseline | None], alpha: float, since: int = 0
    ) -> Comparison:
        """Our launches from number `since` on, against these baselines."""
        ours = combine(data_of(self.launches[since:]), self.stalls(self.launches))
        entry = ours.entry.model_copy(update={"commit": self.options.commit})
        platform = self.launches[0].data.platform
        return Comparison(
            entry,
            platform,
            baselines,
            self.options.rules,
            alpha,
            unstable_minima=ours.unstable_minima,
            confirming=since > 0,
        )

    def run(self) -> Evidence:
        first, options = self.launches[0], self.options
        if self.timed and options.wants_profile:
            self.plan_profile()
        if self.timed:
            first.before_finish.append(Launch.confirm_straggler)
        if options.profile_folder:
            first.profilers.append(partial(save_traces, options.profile_folder))
        if options.trace_folder:
            first.before_finish.append(partial(record_trace, options.trace_folder))
        with self._spinners:
            self._keep_cores_awake()
            return self._evidence(self.measure())

    def plan_profile(self) -> None:
        self.launches[0].profilers.append(take_profile)

    def _keep_cores_awake(self) -> None:
        first = self.launches[0]
        # Spinning changes the step's time, and a user's own loop is to read as under torchrun.
        if self.timed and self.options.on_this_host and not first.own_loop:
            self._spinners.enter_context(cores_awake(first.data.platform))

    def measure(self) -> Comparison:
        """Returns the comparison of the last look."""
        self.begin()
        look = self._look()
        if looks.regressed(look, exact=True) or looks.varies_unexpectedly(look):
            # A counter may repeat within a process and still differ between processes.
            if looks.regressed(look, exact=True):
                self._start_confirming()
            self.relaunch(count=True)
            look = self._look()
        while looks.may_be_faster(look) and self.advance(self.options.budget):
            look = self._look()
        confirmed: Collection[str] = ()
        if not looks.regressed(look, exact=True):
            look, confirmed = self._decide(look)
        else:
            # The test fails anyway. One more launch says whether a stall is part of the cost.
            if self.stalls_in_doubt():
                self.relaunch(count=False)
                look = self._look()
            confirmed = self._confirmed(look, since=1)
        while looks.beyond_a_limit(look) and len(self.launches) < LAUNCHES_BEYOND_A_LIMIT:
            self.relaunch(count=False)
            look = self._look()
        return self._measure_size(looks.confirming(look, confirmed))

    def _measure_size(self, look: Comparison) -> Comparison:
        """Narrow a failing test's estimate of its slowdown. This never takes back the failure."""
        if not (failing := looks.failing(look)):
            return look
        self.failure, since = look, len(self.launches)
        while (
            len(self.launches) < _LAUNCHES_FOR_A_SIZE
            and looks.size_is_vague(look)
            and self.advance(self.options.budget)
        ):
            look = self._look()
            look = looks.confirming(look, failing | self._confirmed(look, since))
            if failing & looks.failing(look):
                self.failure = look
        return self.failure

    def _look(self) -> Comparison:
        look = self.comparison(self.look_alpha(next(self._looks)))
        if self.options.await_round and not self._on_its_own:
            lenient = replace(look, alpha=_FRESH_ALPHA)
            self._on_its_own = bool(looks.failing(lenient)) or looks.beyond_a_limit(look)
        return look

    def _start_confirming(self) -> None:
        """Only a launch made from now on can fail the test, so that is the one to profile."""
        self.options.progress("confirming")
        if self.timed:
            for launch in self.first_launches():
                launch.for_next_launch = [take_profile]
            self.launches[0].for_next_launch.insert(0, self._locate_stall)

    def _ask_for_kernels(self, since: int) -> None:
        """A confirmation on a GPU needs a profile from among its own launches."""
        if self.on_accelerator and not any(data.profile for data in data_of(self.launches[since:])):
            for launch in self.first_launches():
                if take_profile not in launch.for_next_launch:
                    launch.for_next_launch.append(take_profile)

    def _locate_stall(self, launch: Launch) -> None:
        patterns, gap = self.stalls(self.launches).patterns, self.irregular_gap()
        if patterns or gap:
            pattern = patterns[0] if patterns else None
            if pattern and not gap:
                gap = max(pattern.steps) // len(pattern.steps)
            self._slow_line = locate_stall(launch, pattern, gap or 1)
        if self._slow_line is None and not patterns:
            self.launches[0].for_next_launch.append(self._locate_stall)

    def _decide(self, look: Comparison) -> tuple[Comparison, set[str]]:
        """A regression stands only if launches begun after the suspicion show it by themselves.

        Returns the last look, and the metrics for which they do.
        """
        since: int | None = None
        budget = self.options.budget
        until, last_look = budget, False
        while True:
            suspected = looks.has_suspect(look)
            if suspected and since is None:
                self._start_confirming()
                since = len(self.launches)
                until = max(until, self.spent) + _CONFIRMATION_BUDGETS * budget
            if since is not None and any(launch.shared for launch in self.latest_launches()):
                since = len(self.launches)
            if since is not None and self._on_its_own:
                self._ask_for_kernels(since)
            confirmed = self._confirmed(look, since)
            decided = confirmed or not (suspected or looks.is_open(look))
            if confirmed and self.stalls(self.launches).period_untested:
                decided = False
            if last_look or (decided and not looks.straddles_a_bound(look)):
                return look, confirmed
            needs_fresh = suspected and since == len(self.launches)
            if needs_fresh and looks.regressed(look, exact=False):
                self.relaunch(count=False)
            elif not self.advance(self._limit(until, suspected=suspected)):
                if needs_fresh:
                    self.relaunch(count=False)
                last_look = True
            look = self.comparison(LAST_LOOK_ALPHA) if last_look else self._look()

    def _limit(self, until: float, *, suspected: bool) -> float:
        """A stall is rare, so showing it takes more than the budget, as a confirmation does."""
        if suspected:
            return until
        if self.has_had_its_launches():
            return 0.0
        return self.options.budget * (1 + _CONFIRMATION_BUDGETS * self.stalls_in_doubt())

    def _confirmed(self, look: Comparison, since: int | None) -> set[str]:
        regressed = looks.regressed(look, exact=False)
        if not regressed or since is None or since == len(self.launches):
            return set()
        return regressed & looks.regressed(self.comparison(_FRESH_ALPHA, since), exact=False)

    def _evidence(self, comparison: Comparison) -> Evidence:
        first = self.launches[0]
        unavailable = dict(first.data.unavailable)
        if self._why_untimed:
            rules, platform = self.options.rules, first.data.platform
            measured = [metric for metric in METRICS.values() if not metric.exact]
            gated = [metric.name for metric in measured if rules.gates(metric, platform)]
            wanted = ["step_time", "peak_memory", *gated]
            unavailable |= dict.fromkeys(wanted, self._why_untimed)
        notes = [*first.ready.notes, *self.notes]
        timing = first.data.detail(data_of(self.launches[1:]))
        if growth := self.stalls(self.launches).growth:
            notes.append(describe_growth(growth))
        elif timing and not timing.settled:
            notes.append("the step time did not settle; look for a leak, a cache or a busy machine")
        straggler = first.straggler if self.timed else None
        if straggler:
            delay = quantity(straggler.delay, "s")
            notes.append(
                f"rank {straggler.rank} is the slowest: the others wait about {delay} for it"
            )
        observations = Observations(
            unavailable=unavailable,
            unstable=self.unstable_counters(),
            step_ends_with=first.ready.step_ends_with,
            notes=notes,
            timing=timing,
            transfer=first.data.transfer,
            overlap=first.data.overlap,
            setup_times=first.data.setup_times,
            straggler=straggler.rank if straggler else None,
            diagnosis=diagnose(comparison, self._clues()),
            measuring_time=self.spent,
        )
        return Evidence(first.side.test.id, comparison, observations, self.compared_with)

    def _clues(self) -> Clues:
        slow = self._slow_line
        queued = {"work that is queued on the GPU": self.launches[0].queued_setup}
        return Clues(
            threads_set_at=self.launches[0].ready.threads_set_at,
            busiest_child=self.launches[0].busiest_child,
            largest_child=self.launches[0].largest_child,
            busiest_thread=self.launches[0].background.busiest_thread,
            stall_line=slow.line if slow else None,
            stall_is_collection=bool(slow and slow.collecting > slow.seconds / 2),
            irregular_gap=self.irregular_gap(),
            setup_times=self.launches[0].data.setup_times | queued,
            slowest_spot=slowest_spot(segment_changes(self.launches)),
        )


def data_of(launches: Sequence[Launch]) -> list[LaunchData]:
    return [launch.data for launch in launches]


def segment_changes(launches: Sequence[Launch]) -> list[SegmentChange]:
    return [data.segment_change for data in data_of(launches) if data.segment_change]
