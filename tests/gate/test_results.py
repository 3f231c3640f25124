"""What a result says of its test's outcome, and of what could not be checked."""

import pydantic
import pytest
from support.records import VERSIONS, entry, result

from pytest_recbench.gate.policy import Policy
from pytest_recbench.gate.results import Ending, build_report
from pytest_recbench.records.results import ComparedWith

MAIN = ComparedWith("revision", "main")
STRICT = Policy(strict=True)


@pytest.mark.parametrize(
    ("new", "old", "others", "policy", "outcome"),
    [
        (entry(ops=2), entry(ops=1), {}, Policy(), "failed"),
        (entry(ops=2), entry(ops=1), {}, Policy(mode="none"), "passed"),
        (entry(ops=2), entry(ops=1), {}, Policy(updating=True), "passed"),
        (entry(cpu_time=2), entry(cpu_time=1), {}, Policy(), "passed"),
        (entry(step_time=1.06), entry(step_time=1), {}, STRICT, "passed"),
        (entry(step_time=1.06), entry(step_time=1), {}, Policy(fail_inconclusive=True), "failed"),
        (entry(ops=1), None, {}, Policy(), "passed"),
        (entry(ops=1), None, {}, STRICT, "failed"),
        (entry(ops=1), None, {"compared_with": MAIN}, STRICT, "passed"),
        (entry(), entry(ops=1), {}, Policy(), "failed"),
        (entry(ops=1), entry(ops=1), {"unavailable": {"step_time": "why"}}, Policy(), "failed"),
        (entry(), entry(ops=1), {}, Policy(updating=True), "passed"),
        (entry(), None, {"unavailable": {"step_time": "why"}}, Policy(), "passed"),
        (entry(), None, {"unavailable": {"step_time": "why"}}, STRICT, "failed"),
    ],
)
def test_what_fails_a_test(new, old, others, policy, outcome):
    assert result(new, old, rules={"policy": policy}, **others).outcome == outcome


def test_strict_fails_a_named_metric_that_the_device_lacks():
    found = result(entry(), rules={"gate": ("device_time",), "policy": STRICT})
    assert found.failing == ["device_time"]


def test_a_branch_named_baseline_is_a_revision_like_any_other():
    branch = ComparedWith("revision", "baseline")
    assert result(entry(ops=1), compared_with=branch, rules={"policy": STRICT}).outcome == "passed"


@pytest.mark.parametrize(
    ("new", "old", "others", "gap"),
    [
        (entry(ops=1), None, {}, "new"),
        (entry(), entry(ops=1), {"unavailable": {"ops": "why"}}, "missing"),
        (entry(), entry(), {"unavailable": {"ops": "why"}}, "excused"),
        (entry(ops=9, versions={**VERSIONS, "torch": "2.14.0"}), entry(ops=1), {}, "excused"),
    ],
)
def test_a_metric_that_was_not_checked_is_listed_outside_strict_too(new, old, others, gap):
    assert {name: why.gap for name, why in result(new, old, **others).unchecked.items()} == {
        "ops": gap
    }


def test_an_error_in_the_teardown_fails_the_report_whatever_the_verdict():
    found = result(entry(ops=1), entry(ops=1), ending=Ending("failed", "OSError", complete=False))
    assert (found.verdict, found.complete) == ("unchanged", False)
    assert build_report([found], Policy()).failed


def test_a_result_cannot_be_rewritten():
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        result(entry(ops=1)).verdict = "unchanged"
