"""Stored timings on a machine whose speed changes in ways that the reference does not follow.

The data are from two shared cores of an AMD EPYC. `CASES` are those of one `scripts/corpus.py
stored`. Between the update and the check, the reference became faster while many steps became
slower. `UPDATES` are those of the study's DLRM step, some with 1.9 ms of work planted in it.
"""

import json
from dataclasses import replace
from itertools import permutations, product
from pathlib import Path

import pytest
from support.records import compare, entry

from pytest_recbench.gate.stats.intervals import LAST_LOOK_ALPHA
from pytest_recbench.records.baselines import Reading


def recorded(name):
    path = Path(__file__).parents[1] / "data" / name
    return [json.loads(line) for line in path.read_text().splitlines()]


CASES, UPDATES = recorded("wandering_machine.jsonl"), recorded("planted_work.jsonl")
PLAIN = [one["step_time"] for one in UPDATES if not one["planted"]]
PLANTED = [one["step_time"] for one in UPDATES if one["planted"]]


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


def test_added_work_is_caught_although_the_levelled_step_may_read_low():
    assert {last_look(old, new) for old, new in product(PLAIN, PLANTED)} == {"regressed"}


def test_updates_of_the_same_code_do_not_fail_each_other():
    pairs = [*permutations(PLAIN, 2), *permutations(PLANTED, 2)]
    assert "regressed" not in {last_look(old, new) for old, new in pairs}
