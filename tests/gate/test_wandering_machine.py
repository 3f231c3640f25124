"""Stored timings on a machine whose speed changes in ways that the reference does not follow.

The data are the step times of one `scripts/corpus.py stored`, on two shared cores of an AMD EPYC.
Between the update and the check, the reference became faster while many steps became slower.
"""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from support.records import compare, entry

from pytest_recbench.gate.stats.intervals import LAST_LOOK_ALPHA
from pytest_recbench.records.baselines import Reading

RECORDED = Path(__file__).parents[1] / "data/wandering_machine.jsonl"
CASES = [json.loads(line) for line in RECORDED.read_text().splitlines()]


def cases(harmless):
    return [pytest.param(one, id=one["case"]) for one in CASES if one["harmless"] == harmless]


def last_look(old, new):
    found = compare(*(entry(step_time=Reading.model_validate(side)) for side in (old, new)))
    return replace(found, alpha=LAST_LOOK_ALPHA).metrics["step_time"].verdict


@pytest.mark.parametrize("case", cases(harmless=True))
def test_a_harmless_change_passes(case):
    assert last_look(case["baseline"], case["check"]) != "regressed"


@pytest.mark.parametrize("case", cases(harmless=True))
def test_it_would_pass_had_the_machine_changed_the_other_way(case):
    assert last_look(case["check"], case["baseline"]) != "regressed"


@pytest.mark.parametrize("case", cases(harmless=False))
def test_a_regression_that_no_counter_fails_is_still_caught(case):
    assert last_look(case["baseline"], case["check"]) == "regressed"
