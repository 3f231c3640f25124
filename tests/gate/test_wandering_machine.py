"""Stored timings of format 2, from two shared cores whose speed changed between two runs.

The fixed workload became faster meanwhile, while many steps became slower.
"""

import json
from pathlib import Path

import pytest
from support.records import PLATFORM, compare

from pytest_recbench.records.baselines import METHOD, Entry
from pytest_recbench.records.migrations import upgrade

LINES = (Path(__file__).parents[1] / "data/wandering_machine.jsonl").read_text().splitlines()
HARMLESS = [case for case in map(json.loads, LINES) if case["harmless"]]


def as_read(step_time):
    old = {"method": METHOD, "instruments": 2, "metrics": {"step_time": dict(step_time)}}
    upgrade({"format": 2, "kind": "timings", "platform": dict(PLATFORM), "benchmarks": {"t": old}})
    return Entry.model_validate(old)


@pytest.mark.parametrize("case", HARMLESS, ids=lambda case: case["case"])
def test_a_harmless_change_passes_whichever_way_the_machine_has_changed(case):
    one, other = as_read(case["baseline"]), as_read(case["check"])
    found = [compare(*sides).metrics["step_time"] for sides in ((one, other), (other, one))]
    assert "regressed" not in {metric.verdict for metric in found}


def test_the_reader_keeps_what_no_estimator_reads():
    stored = HARMLESS[0]["baseline"]
    assert as_read(stored).metrics["step_time"].retired == {"drift": stored["drift"]}
