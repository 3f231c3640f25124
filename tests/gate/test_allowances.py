"""What an allowance lets through, and what it does not."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.records import PLATFORM, compare, entry, result

from pytest_recbench.controller.trials import stopping
from pytest_recbench.errors import RecbenchError
from pytest_recbench.gate.allowances import exact_pattern, parse_allowance, read_trailers
from pytest_recbench.gate.policy import Policy
from pytest_recbench.gate.results import RunFacts, build_report
from pytest_recbench.gate.updates import ChangedFile, updated_baselines
from pytest_recbench.records.baselines import BASELINE_FORMAT, BaselineFile, Reading
from pytest_recbench.report.remarks import allowances_for

STRICT = Policy(strict=True)


def allowing(*texts):
    return [parse_allowance(text, "--recbench-allow") for text in texts]


def judged(old, new, allowances):
    return result(new, old, rules={"policy": STRICT, "allowances": allowances})


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        *((p, True) for p in ["test_rank*", "test_ranker", "bench/test_a.py", "*[dlrm-a b]"]),
        *((p, True) for p in ["Suite::test_ranker", "test_ranker[dlrm-a b]", "test_ranker[*]"]),
        *(
            (p, False)
            for p in ["test_rank", "ranker", "test_ranker[d]", "test_a.py", "test_r.nker"]
        ),
    ],
)
def test_which_tests_a_pattern_names(pattern, matches):
    assert allowing(pattern)[0].matches("bench/test_a.py::Suite::test_ranker[dlrm-a b]") == matches


@given(st.text("a*?[] \t-+%", max_size=8), st.sampled_from(["", " ops", " ops +5%"]))
def test_the_printed_pattern_names_its_test_and_not_a_longer_one(parameter, rest):
    (allowance,) = allowing(exact_pattern(f"my tests/t.py::test[{parameter}]") + rest)
    assert allowance.matches(f"my tests/t.py::test[{parameter}]")
    assert not allowance.matches(f"my tests/t.py::test[{parameter}b]")
    assert allowance.metric == ("ops" if rest else None)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("test_a step_tim +5%", "did you mean 'step_time'"),
        ("test_a step_time 20", "as a percentage"),
        ("test_a +20%", "a metric and a bound"),
        ("test_a step_time -20%", "no regression"),
        ("test_a step_time +nan%", "as a percentage"),
    ],
)
def test_a_malformed_allowance_is_refused(text, cause):
    with pytest.raises(RecbenchError, match=cause):
        allowing(text)


def test_trailers_count_in_any_paragraph_and_a_malformed_one_is_named():
    message = "Widen\r\n\r\nrecbench-allow: a ops +9%\r\n\nRecbench-Allow: b 9%\n\nSigned-off-by: x"
    allowances, problems = read_trailers([("1a2b3c4d5e6f7a8b", message)])
    assert [str(one.waiver) for one in allowances] == ["commit 1a2b3c4d5e6f (a ops +9%)"]
    assert "commit 1a2b3c4d5e6f: 'b 9%'" in problems[0]


@pytest.mark.parametrize(
    ("text", "failing"),
    [
        ("test_a", []),
        ("test_a ops", ["step_time", "mean_step_time"]),
        ("test_a step_time +60%", []),
        ("test_a step_time +40%", ["step_time", "mean_step_time"]),
        ("test_a throughput -90%", ["step_time", "mean_step_time"]),
    ],
)
def test_an_allowance_covers_its_metric_within_its_bound(text, failing):
    old, new = (entry(step_time=n, mean_step_time=n, ops=100 * n) for n in (1, 1.5))
    assert judged(old, new, allowing(text)).failing == failing


def test_a_bound_does_not_cover_a_metric_that_was_not_compared():
    old, new = entry(ops=1), entry()
    assert judged(old, new, allowing("test_a ops +900%")).failing == ["ops"]


@pytest.mark.parametrize(
    "new",
    [
        entry(step_time=1.3, mean_step_time=2, host_reads=0, ops=107),
        entry(step_time=1, mean_step_time=1, host_reads=1, ops=100),
        entry(step_time=1, mean_step_time=1, ops=100),
        entry(step_time=1, samples=3),
    ],
)
def test_the_printed_allowances_let_the_failure_through(new):
    old = entry(step_time=1, mean_step_time=1, host_reads=0, ops=100)
    failure = judged(old, new, [])
    assert failure.outcome == "failed"
    assert judged(old, new, allowing(*allowances_for(failure))).outcome == "passed"


def on_ranks(*counts):
    return entry(ops=Reading(value=max(counts), unit="calls", by_rank=counts))


@pytest.mark.parametrize("most", [100, 110])
def test_a_bound_is_on_the_rank_that_regressed_most(most):
    old, new = on_ranks(100, 10), on_ranks(most, 49)
    failure = judged(old, new, allowing("test_a ops +10%"))
    assert allowances_for(failure) == ["test_a.py::test_a ops +390%"]
    assert (failure.metrics["ops"].detail, failure.metrics["ops"].judged) == (
        ["on rank 1"],
        (10, 49),
    )


def test_a_run_of_skips_alone_is_red_until_they_are_allowed():
    def failed(*texts):
        facts = RunFacts(no_result={"t.py::test_a": "no data"}, allowances=allowing(*texts))
        return build_report([], STRICT, facts).failed

    assert (failed(), failed("test_a")) == (True, False)


def test_an_allowed_counter_does_not_stop_the_timing():
    old, new = entry(step_time=1, ops=100), entry(step_time=1.06, ops=200)
    look = compare(old, new, allowances=allowing("test_a ops"))
    assert not (stopping.fails_by_counter(look))
    assert not (stopping.is_settled(look, runs=2))


def test_an_allowance_that_matches_nothing_is_named():
    facts = RunFacts(allowances=allowing("test_b"))
    report = build_report([result(entry(ops=1), entry(ops=1))], STRICT, facts)
    assert report.notes == [
        "the allowance of --recbench-allow (test_b) matches no benchmark of this run"
    ]


@pytest.mark.parametrize(
    ("new", "failing"),
    [
        (entry(ops=150, flops=100), []),
        (entry(ops=200, flops=100), ["ops"]),
        (entry(ops=150, flops=200), ["flops"]),
    ],
)
def test_an_updated_baseline_allows_as_much_as_it_has_moved(new, failing):
    assert after_an_update(entry(ops=100, flops=100), entry(ops=150, flops=100), new) == failing


@pytest.mark.parametrize(("lesser", "failing"), [(30, []), (60, ["ops"])])
def test_an_updated_baseline_covers_a_lesser_rank(lesser, failing):
    assert after_an_update(on_ranks(99, 10), on_ranks(99, 30), on_ranks(99, lesser)) == failing


def test_a_new_workload_in_the_baseline_does_not_allow_a_run_that_took_no_time():
    old, new = entry(ops=100, settings={"rows": 1}), entry(ops=100, settings={"rows": 2})
    updated = an_update(old, new, new)
    assert updated[0].is_new_workload
    seen = {"unavailable": {"step_time": "coverage is on"}}
    assert result(new, old, rules={"allowances": updated}, **seen).failing == ["step_time"]


def an_update(old, recorded, new):
    header = {"format": BASELINE_FORMAT, "kind": "counters", "platform": PLATFORM.for_counters()}
    files = (BaselineFile(**header, benchmarks={"t": one}) for one in (old, recorded))
    return list(updated_baselines([ChangedFile("b.json", *files)], ("t", "t"), new, PLATFORM))


def after_an_update(old, recorded, new):
    return judged(old, new, an_update(old, recorded, new)).failing
