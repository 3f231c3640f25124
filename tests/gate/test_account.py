"""Whatever is done to a suite, a run is green only if all of it was compared or allowed.

Suites here are readings, and go through the real gate, store and account.
"""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.records import PLATFORM, VERSIONS, entry, result

from pytest_recbench.gate.allowances import parse_allowance
from pytest_recbench.gate.comparison import Comparison
from pytest_recbench.gate.policy import Policy, Rules
from pytest_recbench.gate.results import Ending, RunFacts, TrialResult, build_report, build_result
from pytest_recbench.gate.updates import accept
from pytest_recbench.records.baselines import Reading
from pytest_recbench.records.metrics import KINDS
from pytest_recbench.records.results import ComparedWith
from pytest_recbench.records.store import BaselineStore, nearest

DEFAULT, STRICT = Policy(), Policy(strict=True)
COUNTERS = ("ops", "collective_calls", "host_reads")


@dataclass
class Benchmark:
    counts: dict = field(default_factory=lambda: dict.fromkeys(COUNTERS, 10))
    skipped: bool = False

    def measure(self, test_id, files, rules):
        baselines = {kind: nearest(files, kind, PLATFORM, test_id) for kind in KINDS}
        comparison = Comparison(entry(**self.counts), PLATFORM, baselines, rules)
        return build_result(TrialResult(test_id, comparison))


def run(suite, store, policy=DEFAULT, allowed=(), stop_after=None):
    files = list(store.load().values())
    stored = {test_id for file in files for test_id in file.benchmarks}
    allowances = [parse_allowance(text, "--recbench-allow") for text in allowed]
    reached = dict(list(suite.items())[:stop_after])
    results = [
        one.measure(
            id_, files, Rules(policy=policy, allowances=[a for a in allowances if a.matches(id_)])
        )
        for id_, one in reached.items()
        if not one.skipped
    ]
    facts = RunFacts(
        expected=dict.fromkeys(stored & suite.keys(), "it was not run"),
        orphans=sorted(stored - suite.keys()),
        no_result={id_: "skipped" for id_, one in reached.items() if one.skipped},
        allowances=allowances,
        finished=len(reached) == len(suite),
    )
    return build_report(results, policy, facts)


def update(suite, store):
    """As `--recbench-update --recbench-prune`, with the skipped tests allowed."""
    report = run(suite, store, Policy(updating=True))
    accept(store, report.benchmarks)
    store.remove(lambda test_id, _: test_id in report.missing)


def apply(suite, edit, number, metric):
    if (test_id := f"t.py::test_{number}") not in suite:
        return
    if edit == "skip":
        suite[test_id].skipped = True
    elif edit == "rename":
        suite[f"{test_id}_renamed"] = suite.pop(test_id)
    elif edit == "delete":
        del suite[test_id]
    elif edit == "drop":
        suite[test_id].counts.pop(metric, None)
    else:
        suite[test_id].counts[metric] = 50 * suite[test_id].counts.get(metric, 10)


EDITS = st.lists(
    st.tuples(
        st.sampled_from(["skip", "rename", "delete", "drop", "grow"]),
        st.integers(1, 3),
        st.sampled_from(COUNTERS[1:]),
    ),
    max_size=4,
)


def recorded(folder):
    suite, store = {f"t.py::test_{n}": Benchmark() for n in range(4)}, BaselineStore(Path(folder))
    update(suite, store)
    return suite, store


@settings(max_examples=200)
@given(EDITS, st.sets(st.integers(1, 3)), st.sampled_from([None, None, None, 1, 3]))
def test_a_run_is_green_exactly_if_all_was_compared_or_allowed(edits, allowed, stop_after):
    with tempfile.TemporaryDirectory() as folder:
        suite, store = recorded(folder)
        for edit in edits:
            apply(suite, *edit)
        report = run(suite, store, allowed=[f"test_{n}*" for n in allowed], stop_after=stop_after)
    touched = {n for n in range(4) if suite.get(f"t.py::test_{n}") != Benchmark()}
    touched |= {n for n in range(4) if f"t.py::test_{n}" not in list(suite)[:stop_after]}
    assert report.failed == (not touched <= allowed)


@settings(max_examples=100)
@given(st.lists(EDITS, min_size=1, max_size=3))
def test_a_check_straight_after_an_update_is_green(rounds):
    with tempfile.TemporaryDirectory() as folder:
        suite, store = recorded(folder)
        for edits in rounds:
            for edit in edits:
                apply(suite, *edit)
            update(suite, store)
            assert not run(suite, store).failed


def test_an_update_drops_no_counter_so_that_a_large_rise_still_fails(tmp_path):
    suite, store = recorded(tmp_path)
    apply(suite, "drop", 1, "host_reads")
    update(suite, store)
    apply(suite, "grow", 1, "host_reads")
    assert run(suite, store).benchmarks[1].failing == ["host_reads"]


def operators(value, backward):
    return Reading(value=value, unit="calls", backward=backward)


@pytest.mark.parametrize(
    ("old", "new", "outcome"),
    [
        (entry(ops=operators(30, 20)), entry(ops=operators(10, 0)), "failed"),
        (entry(ops=operators(30, 20)), entry(ops=operators(10, 5)), "passed"),
        (entry(ops=operators(30, 0), flops=8), entry(ops=operators(10, 0), flops=2), "passed"),
        (entry(ops=operators(30, 0)), entry(ops=operators(0, 0)), "failed"),
    ],
)
def test_an_improvement_fails_if_the_work_has_vanished(old, new, outcome):
    found = result(new, old)
    assert (found.verdict == "improved", found.outcome) == (outcome == "passed", outcome)


def test_a_failure_that_a_plugin_turns_into_a_pass_fails_a_strict_run():
    quarantined = result(entry(ops=9), entry(ops=1), ending=Ending("passed"))
    assert build_report([quarantined], STRICT).failed


def test_another_version_excuses_operators_and_not_arithmetic():
    old = entry(ops=1, flops=1, versions={**VERSIONS, "fbgemm": "1.8.0.post1"})
    found = result(entry(ops=4, flops=4), old)
    assert (found.failing, list(found.unchecked)) == (["flops"], ["ops"])


def test_the_first_benchmark_of_a_project_passes_a_paired_strict_run():
    main = ComparedWith("revision", "main")
    first = result(entry(ops=1), compared_with=main, rules={"policy": STRICT})
    assert not build_report([first], STRICT).failed


@pytest.mark.parametrize(("second", "failed"), [(["size"], True), ([], False)])
def test_a_sweep_fails_only_if_no_variant_reads_it(second, failed):
    results = [
        result(entry(ops=1), entry(ops=1), test_id=f"t.py::test[{n}]", unread_sweeps=unread)
        for n, unread in enumerate([["size"], second])
    ]
    assert build_report(results, STRICT).failed == failed
