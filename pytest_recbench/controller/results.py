"""Collects the results of the run's tests, from which a report can be built at any time."""

from collections.abc import Sequence
from datetime import datetime, timezone

from pydantic import BaseModel

from pytest_recbench.controller.completeness import NOT_RUN, Expected
from pytest_recbench.controller.run_options import RunOptions
from pytest_recbench.gate.allowances import allowance_for_whole_test
from pytest_recbench.gate.rankings import VariantSet, VariantTimes, build_rankings
from pytest_recbench.gate.results import RunFacts, build_report
from pytest_recbench.records.results import BASELINES, BenchmarkResult, Report


class TestConclusion(BaseModel):
    """How a distributed test ended. It is attached to the test's teardown report."""

    __test__ = False

    id: str
    result: BenchmarkResult | None = None
    no_result: str | None = None
    """Why it was skipped or failed, if that left no result."""


class CollectionSummary(BaseModel):
    """What is known once collection is over. Under xdist, workers send it to the main process."""

    planned: list[str] = []
    """The tests that are to run on ranks."""
    deselected: list[str] = []
    expected: list[Expected] = []
    variant_sets: list[VariantSet] = []
    notes: list[str] = []


class RunResults:
    """The run's results so far. Under xdist, only the main process has all of them."""

    def __init__(self, options: RunOptions) -> None:
        self.collection_summary = CollectionSummary()
        self.conclusions: dict[str, TestConclusion] = {}
        self.failed: dict[str, None] = {}
        self.reference_only: dict[str, str] = {}
        """The benchmarks that only the reference of a paired run measures, and why."""
        self.variant_times: dict[VariantSet, VariantTimes] = {}
        self.out_of_ranking: dict[str, str] = {}
        """The variants that have a result and did not pass when launched again, and why."""
        self.allowances = list(options.allowances)
        self.errors: list[str] = []
        self._options = options
        self._started = datetime.now(timezone.utc)

    @property
    def results(self) -> list[BenchmarkResult]:
        return [one.result for one in self.conclusions.values() if one.result]

    @property
    def ran_all(self) -> bool:
        return all(test_id in self.conclusions for test_id in self.collection_summary.planned)

    def unwanted_baselines(self) -> list[Expected]:
        """Return this machine's baselines to prune: orphans, and those allowed to go unchecked."""
        results = self.results
        machines = list({result.platform for result in results})
        settled = {*self.failed, *(result.id for result in results)}
        return [
            one
            for one in self.collection_summary.expected
            if one.is_of(machines)
            and one.id not in settled
            and (one.is_orphan or allowance_for_whole_test(self.allowances, one.id))
        ]

    def forget(self, pruned: Sequence[Expected]) -> None:
        """Stop expecting the pruned orphans.

        Other pruned baselines stay expected, so that the report names the allowance for each.
        """
        gone = {one.id for one in pruned if one.is_orphan}
        self.collection_summary.expected = [
            one for one in self.collection_summary.expected if one.id not in gone
        ]

    def report(self, *, finished: bool) -> Report:
        results, options = self.results, self._options
        due = self._due(results)
        expected = {one.id: one.reason for one in due if not one.is_orphan} | self.reference_only
        for test_id, reason in expected.items():
            if reason == NOT_RUN and test_id in self.conclusions:
                expected[test_id] = "it did not call recbench(...)"
        no_result = {id_: one.no_result for id_, one in self.conclusions.items() if one.no_result}
        # Variants are ranked after the last test. Until then, do not report any as unranked.
        is_ranked = finished and not options.policy.updating
        sets = self.collection_summary.variant_sets if is_ranked else list(self.variant_times)
        absent = no_result | self.out_of_ranking
        rankings, unranked = build_rankings(sets, results, absent, self.variant_times)
        facts = RunFacts(
            expected=expected,
            orphans=sorted({one.id for one in due if one.is_orphan}),
            optional={one.id for one in due} - {one.id for one in due if not one.optional},
            failed=list(self.failed),
            no_result=no_result,
            deselected=self.collection_summary.deselected,
            allowances=self.allowances,
            errors=self.errors,
            notes=[*options.notes, *self.collection_summary.notes, *unranked],
            rankings=rankings,
            compared_with=options.pairing.compared_with if options.pairing else BASELINES,
            time=self._started,
            finished=finished,
        )
        return build_report(results, options.policy, facts)

    def _due(self, results: Sequence[BenchmarkResult]) -> list[Expected]:
        """Return the expected baselines that apply to this machine and this gate mode."""
        machines = list({result.platform for result in results})
        expected = self.collection_summary.expected
        due = [one for one in expected if one.is_of(machines)]
        # A GPU model without stored counters is compared with another model's.
        if not any(one.kind == "counters" for one in due):
            due += [one for one in expected if one.kind == "counters"]
        if self._options.policy.mode == "counters":
            return [one for one in due if one.kind == "counters" or one.is_orphan]
        return due
