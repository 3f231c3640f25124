"""The record of a benchmark's runs so far, from which its comparison is built at any time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from pytest_recbench.controller.groups.failures import RanksError, without_asserted_values
from pytest_recbench.controller.groups.starter import MissingTestError
from pytest_recbench.controller.trials import stopping
from pytest_recbench.controller.trials.interleaving import LONG_BLOCKS, RUN_BLOCKS
from pytest_recbench.controller.trials.launch import Launch
from pytest_recbench.controller.trials.trial import NoReference, Reference, TrialOptions
from pytest_recbench.diagnosis.sites import Symptom
from pytest_recbench.diagnosis.symptoms import DiagnosisInput, diagnose
from pytest_recbench.gate.combining import add_sample, combine
from pytest_recbench.gate.comparison import Comparison
from pytest_recbench.gate.counters import unstable_counters
from pytest_recbench.gate.identity import library_changes
from pytest_recbench.gate.launches import LaunchData
from pytest_recbench.gate.results import TrialResult
from pytest_recbench.gate.stats.intervals import CHECKS
from pytest_recbench.gate.timing import Pair, Timing
from pytest_recbench.protocol.measuring import SlowLine
from pytest_recbench.protocol.messages import Imports
from pytest_recbench.records.baselines import Baseline
from pytest_recbench.records.measurement import RunTimes
from pytest_recbench.records.metrics import KINDS, METRICS, Kind
from pytest_recbench.records.results import Culprit, Observations, SearchRecord
from pytest_recbench.units import quantity, rounded


class TrialLog:
    """The launches of one `MeasuredTrial`, grouped by purpose."""

    def __init__(
        self, first: Launch, options: TrialOptions, stored: Mapping[Kind, Baseline | None]
    ) -> None:
        self._first, self._options, self._stored = first, options, stored
        self.paired = options.compared_with.paired
        """Whether the reference replaces the stored baselines, and so is counted too."""
        self.launches: list[Launch] = []
        """The candidate's launches that ran without the reference."""
        self.samples: list[Launch] = []
        """The timed ones among `launches`."""
        self.reference_counts: list[Launch] = []
        self.pairs: list[Pair] = []
        self.run_times: list[float] = []
        self.explained: Sequence[Launch] = ()
        """The profiled launches of the candidate and the reference."""
        self.slow_line: SlowLine | None = None
        self.culprits: list[Culprit] = []
        self.search: SearchRecord | None = None
        self.spent = 0.0
        """The seconds of the budget used so far."""
        self.final = False
        """Whether interleaving had to end before the verdict was clear."""
        self.read_by_both: Sequence[str] = ()
        self.reference_failed = False
        self.is_new = False
        """Whether the paired revision lacks the benchmark, and runs the candidate's test files."""
        self.inputs: Imports | None = None
        """The files that the candidate has read."""
        self.stall_blocks = 0
        """How many blocks it took to see the stalls."""
        self._not_timed: str | None = None
        self._notes: list[str] = []
        self._why_untimed = None
        wants_timing = options.rules.policy.mode != "counters"
        if wants_timing and options.disturbance:
            self._why_untimed = options.disturbance
        elif wants_timing and first.tracer:
            self._why_untimed = (
                f"{first.tracer} is slowing the ranks down; run benchmarks without it"
            )
        self.timed = wants_timing and not self._why_untimed
        needs_commit = self.timed or options.rules.policy.updating
        self._obstacle = getattr(options.reference, "obstacle", None) if needs_commit else None
        self.code_changed = self._obstacle is not None

    @property
    def watches_for_stalls(self) -> bool:
        """Whether samples must be long enough to show stalls."""
        options = self._options
        if self._first.ready.transfer:
            return False  # A collective microbenchmark has no code that could stall.
        if options.rules.policy.updating:
            return not options.in_repository  # Without a commit, checks rely on this sample.
        # With no reference, the sample also serves if this report is later accepted or compared.
        has_no_reference = isinstance(options.reference, NoReference)
        is_asked_for = options.is_ranked or "mean_step_time" in options.rules.named
        return has_no_reference or self.code_changed or is_asked_for

    def note(self, text: str) -> None:
        self._notes.append(text)

    def prepare_run(
        self, launches: Sequence[Launch], comparison: Comparison, *, for_verdict: bool
    ) -> tuple[int, float]:
        """Pass earlier runs' findings on to `launches`, and return a side's blocks and seconds.

        Only a run `for_verdict` is shortened to fit what is left of the verdict's budget.
        """
        has_stalls = self.samples[0].data.has_stalls
        other_batches = stopping.draws_other_batches(comparison)
        for launch in launches:
            launch.data.has_stalls, launch.data.other_batches = has_stalls, other_batches
        # With stalls, each side must get as far as the sample did when it showed them.
        blocks = self.stall_blocks if has_stalls else LONG_BLOCKS if other_batches else RUN_BLOCKS
        if blocks != RUN_BLOCKS:
            return blocks, self._options.run_limit
        left = self._left_for_steps if for_verdict and len(self.pairs) >= CHECKS[0] else math.inf
        return blocks, min(self._options.run_limit, left) / 2

    @property
    def _left_for_steps(self) -> float:
        """The seconds of budget left for another run's steps, after a set-up like the last one."""
        return self._options.budget - self.spent - (self.run_times[-1] - self.pairs[-1].seconds)

    @property
    def fits_another_run(self) -> bool:
        """Whether half of another run fits the budget. Stalls or other batches need all of it."""
        last = self.pairs[-1]
        share = 1 if last.candidate.has_stalls or last.candidate.other_batches else 0.5
        return self._left_for_steps >= share * last.seconds

    def add_run(self, pair: Pair, seconds: float) -> None:
        self.spent += seconds
        self.pairs.append(pair)
        self.run_times.append(seconds)

    def give_up_reference(self, name: str, error: RanksError) -> None:
        """Stop using a reference that failed. Keep its runs only if they suffice for a verdict."""
        self.reference_failed = True
        if len(self.pairs) >= CHECKS[0]:
            self.final = True
            self.note(f"a further launch of {name} gave no result")
            return
        self.pairs.clear()
        self.run_times.clear()
        if self.paired and not self.reference_counts and (self.is_new or error.outcome != "failed"):
            self.note(f"it does not run at {name}: {without_asserted_values(error.summary)}")
        elif not isinstance(error, MissingTestError):
            self._obstacle = f"{error.outcome} at {name}: {without_asserted_values(error.text)}"
        elif not self.paired or self.reference_counts:
            self._obstacle = f"{name} does not have this benchmark"

    def needs_interleaving(self, comparison: Comparison) -> bool:
        """Decide whether the reference must be timed, and note why if it need not be."""
        options, known = self._options, comparison.known
        assert isinstance(options.reference, Reference)
        if options.rules.policy.updating or comparison.baseline_entry("counters") is None:
            return False
        # A launch that only counts does not get as far as `recbench.record`.
        needs_figures = self.paired and not self.launches[0].data.turns
        needs_timing = any(
            comparison.rules.gates(known[name], comparison.platform)
            and (not known[name].exact or (metric.recorded and needs_figures))
            for name, metric in comparison.metrics.items()
        )
        if not needs_timing:
            self._not_timed = "only its counters are gated"
        elif stopping.fails_by_counter(comparison):
            self._not_timed = "a counter has failed already"
        elif self.code_changed or (self.paired and comparison.workload_changes):
            return self.paired or not stopping.agrees_with_stored(comparison)
        elif not (comparison.timing.upgrades or comparison.workload_changes):
            source = options.reference.name if self.paired else "its baseline's commit"
            self._not_timed = f"nothing that it reads differs from {source}"
        return False

    def comparison(self) -> Comparison:
        """Build the comparison from all launches so far."""
        alone, samples = _data(self.launches), _data(self.samples)
        candidates = [pair.candidate for pair in self.pairs]
        explained = _data(self.explained)
        named = self._options.rules.named
        candidate_entry = combine(
            [*alone, *candidates, *explained[:1]], candidates or samples, named
        )
        sampled = combine(alone, samples, named) if candidates else candidate_entry
        for entry in (candidate_entry, sampled) if candidates else (sampled,):
            entry.commit = self._options.commit
            add_sample(entry, samples, watched=self.watches_for_stalls)
        baselines, references = self._stored, [pair.reference for pair in self.pairs]
        reference_launches = [*_data(self.reference_counts), *references, *explained[1:]]
        reference = None
        if reference_launches:
            reference = Baseline(
                combine(reference_launches, references, named), reference_launches[0].platform
            )
        if self.paired:
            counted = reference and Baseline(
                reference.entry.of_kind("counters"), reference.platform
            )
            baselines = dict.fromkeys(KINDS, counted)
        counters = None if self.paired else baselines["counters"]
        has_commit = isinstance(self._options.reference, Reference) and not self.reference_failed
        has_commit = has_commit and not self._options.rules.policy.updating
        stored = baselines["timings"]
        if has_commit and counters and stored and stored.entry.commit != counters.entry.commit:
            # An update elsewhere has moved the baseline since these times were taken.
            baselines = {**baselines, "timings": None}
        timing = Timing(
            sample=sampled,
            reference=reference if self.pairs else None,
            pairs=self.pairs,
            final=self.final,
            has_commit=has_commit and not self.paired,
            same_code=not self.code_changed,
            upgrades=library_changes(counters.entry, candidate_entry) if counters else [],
            not_timed=self._not_timed,
            obstacle=self._obstacle,
        )
        comparison = Comparison(
            candidate_entry,
            self._first.data.platform,
            baselines,
            self._options.rules,
            timing,
            obstacle=self._obstacle if self.paired and not self.reference_counts else None,
        )
        if comparison.workload_changes and not (self.code_changed or timing.upgrades):
            # The reference would get the same changed options and variables, so use stored times.
            return replace(comparison, timing=replace(timing, has_commit=False))
        return comparison

    def trial_result(self, test_id: str) -> TrialResult:
        comparison, first, options = self.comparison(), self._first, self._options
        unavailable = dict(first.data.unavailable)
        if self._why_untimed:
            measured = [metric for metric in METRICS.values() if not metric.exact]
            gated = [
                one.name for one in measured if comparison.rules.gates(one, first.data.platform)
            ]
            unavailable |= dict.fromkeys(["step_time", "peak_memory", *gated], self._why_untimed)
        unstable = unstable_counters([one.data.counts for one in self.launches if one.data.counts])
        if first.data.plan and "plan" not in comparison.metrics:
            unavailable["plan"] = "it differs between launches"
        timed = [pair.candidate for pair in self.pairs] or _data(self.samples)
        timing = timed[0].detail(timed[1:]) if timed else None
        if timing:
            timing.runs = list(map(_run_times, self.pairs, self.run_times))
        straggler = first.straggler if self.timed else None
        reference = options.reference if self.pairs and not self.paired else None
        observations = Observations(
            unavailable=unavailable,
            unstable=unstable,
            step_ends_with=first.ready.step_ends_with,
            notes=list(dict.fromkeys([*first.ready.notes, *self._notes, *self._remarks()])),
            timing=timing,
            not_timed=self._not_timed,
            timed_against=reference.name if isinstance(reference, Reference) else None,
            code_changed=self.code_changed,
            transfer=first.data.transfer,
            overlap=first.data.overlap,
            setup_times=first.data.setup_times,
            straggler=straggler.rank if straggler else None,
            diagnosis=list(map(str, self.symptoms(comparison))),
            culprits=self.culprits,
            search=self.search,
            measuring_time=self.spent,
        )
        return TrialResult(test_id, comparison, observations, options.compared_with)

    def _remarks(self) -> list[str]:
        remarks = []
        if self.is_new and self.reference_counts:
            remarks.append(f"it is new, and was run on the code of {self._options.compared_with}")
        if self.read_by_both:
            remarks.append(
                f"both sides read {', '.join(self.read_by_both[:3])} from the working tree, so a "
                "change there is not compared; reach it by a path relative to the test's file"
            )
        stored = self._stored["timings"]
        if self._obstacle and stored and stored.platform == self._first.data.platform:
            first, *rest = self._obstacle.strip().splitlines()
            remarks.append(": ".join(["stored times decided", first, *rest[-1:]]))
        if self.timed and (straggler := self._first.straggler):
            delay = quantity(straggler.delay, "s")
            remarks.append(
                f"rank {straggler.rank} is the slowest: the others wait about {delay} for it"
            )
        return remarks

    def symptoms(self, comparison: Comparison) -> list[Symptom]:
        first, slow = self._first, self.slow_line
        inputs = DiagnosisInput(
            stall_line=slow.line if slow else None,
            stall_is_collection=bool(slow and slow.collecting > slow.seconds / 2),
            setup_times=first.data.setup_times
            | {"work that is queued on the GPU": first.queued_setup},
        )
        return diagnose(comparison, inputs)


def _data(launches: Sequence[Launch]) -> list[LaunchData]:
    return [launch.data for launch in launches]


def _run_times(pair: Pair, seconds: float) -> RunTimes:
    return RunTimes(
        candidate=list(map(rounded, pair.candidate.series())),
        reference=list(map(rounded, pair.reference.series())),
        together=pair.together,
        seconds=rounded(seconds),
    )
