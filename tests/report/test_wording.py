"""What the terminal, the comment and the page say of a result."""

from dataclasses import replace
from pathlib import Path

import pytest
from support.records import compare, entry, result

from pytest_recbench.gate.policy import Policy
from pytest_recbench.gate.results import TrialResult, build_result
from pytest_recbench.gate.timing import Timing
from pytest_recbench.records.baselines import Reading
from pytest_recbench.records.results import REPORT_FORMAT, Observations, Report, SearchRecord
from pytest_recbench.report import html, markdown, table
from pytest_recbench.report.failure import BaselineHelp, failure_message
from pytest_recbench.report.wording import movement


def terminal(found, failures=None):
    return "\n".join(line.text for line in table.render([found], 200, failures))


def comment(found, updated=()):
    return markdown.render(Report(format=REPORT_FORMAT, benchmarks=[found]), updated)


def page(found, updated=()):
    return html.report_page(Report(format=REPORT_FORMAT, benchmarks=[found]), {}, updated)


def failure(found):
    return failure_message(found, BaselineHelp(Path(), [], "pytest --recbench-update", None))


def not_timed(new, old):
    why = "nothing differs"
    comparison = replace(compare(old, new), timing=Timing(has_commit=True, not_timed=why))
    return build_result(TrialResult("a.py::a", comparison, Observations(not_timed=why)))


@pytest.mark.parametrize("form", [terminal, comment, page])
def test_stored_times_are_shown_only_if_they_bear_on_the_verdict(form):
    old = entry(step_time=0.01, ops=1)
    assert "-80.0%" not in form(not_timed(entry(step_time=0.002, ops=1), old))
    assert "+400%" in form(not_timed(entry(step_time=0.05, ops=1), old))


def test_the_page_does_not_call_a_step_new_that_was_not_timed():
    text = page(not_timed(entry(step_time=0.01, ops=1), entry(ops=1)))
    (row,) = [line for line in text.splitlines() if "<td>step_time" in line]
    assert row.endswith(">not timed")


@pytest.mark.parametrize("form", [comment, page])
def test_an_update_says_that_it_accepted_a_regression(form):
    found = result(entry(flops=2e6), entry(flops=1e6), rules={"policy": Policy(updating=True)})
    assert "1 regressed and accepted as the new baseline" in form(found, [found.id])
    assert "accepted" not in form(found)


def test_the_page_has_the_figures_that_a_percentage_is_of():
    old, new = (
        Reading(value=costly + 17, unit="calls", free=["view"], costly_by_rank=[costly])
        for costly in (16, 17)
    )
    text = page(result(entry(ops=new), entry(ops=old)))
    assert "ops<br><small>without views</small><td>16<td>17<td>+6.2%" in text


def test_an_estimate_that_is_not_the_ratio_of_the_figures_is_set_apart():
    metric = result(entry(step_time=0.02), entry(step_time=0.01)).metrics["step_time"]
    assert "10.0 ms → 20.0 ms, +100% (95% interval" in movement("step_time", metric)
    estimated = metric.model_copy(update={"change": 0.8})
    assert "20.0 ms, +100% (judged as +80.0%, 95% interval" in movement("step_time", estimated)


def test_a_mean_that_was_judged_by_the_step_time_is_not_repeated():
    new = entry(step_time=0.02, mean_step_time=0.023)
    found = result(new, entry(step_time=0.01, mean_step_time=0.01))
    assert "regressed: step_time" in failure(found)
    assert "regressed: mean_step_time" not in failure(found) + terminal(found)


def test_the_summary_leaves_out_what_the_failure_has_said():
    found = result(entry(flops=2e6), entry(flops=1e6), diagnosis=["mm"], step_ends_with="SGD")
    assert "regressed: flops" in terminal(found)
    remarks = terminal(found, {found.id: failure(found)}).splitlines()[3:]
    assert remarks == ["test_a: a step ends with SGD"]


@pytest.mark.parametrize("end", ["unsure", "no further cause"])
def test_a_search_without_a_cause_lists_what_else_differs(end):
    search = SearchRecord(
        end=end, since="abc", hunks=9, open_hunks=0, runs=3, seconds=1, other_differences=["torch"]
    )
    found = not_timed(entry(ops=200), entry(ops=100)).model_copy(update={"search": search})
    assert "; what else differs: torch" in failure(found)
    assert ("the cause is not in the diff" in failure(found)) == (end != "unsure")
