"""The corpus's recorded step times, judged by today's estimator. See corpus/README.md."""

import json
import math
from pathlib import Path

import pytest
from support.records import PLATFORM

from pytest_recbench.gate.launches import LaunchData
from pytest_recbench.gate.stats.intervals import CHECKS
from pytest_recbench.gate.timing import Pair, interleaved
from pytest_recbench.gate.verdicts import verdict
from pytest_recbench.records.baselines import METHOD, Conditions
from pytest_recbench.records.metrics import METRICS

LINES = (Path(__file__).parents[1] / "data/corpus_runs.jsonl").read_text().splitlines()
CASES = list(map(json.loads, LINES))


def cases(field):
    return [pytest.param(case, id=case["case"]) for case in CASES if case[field]]


def replay(case, sides=("candidate", "reference")):
    """Return the first clear verdict, or else the one at the end of the recorded runs."""

    def launch(times):
        blocks = [{"step_time": time} for time in times]
        data = {"blocks": blocks, "peaks": {"peak_memory": 1}, "has_stalls": case["has_stalls"]}
        return LaunchData(Conditions(method=METHOD), PLATFORM, **data)

    pairs = [Pair(*(launch(run[side]) for side in sides), run["together"]) for run in case["runs"]]
    for count in [*(runs for runs in (1, *CHECKS) if runs < len(pairs)), len(pairs)]:
        interval = interleaved(METRICS["mean_step_time"], pairs[:count])
        changes = map(math.expm1, (interval.center, interval.low, interval.high))
        found = verdict(*changes, 0.05, final=count == len(pairs))
        if found == "unchanged" or (found != "inconclusive" and count > 1):
            break
    return found


@pytest.mark.parametrize("case", cases("harmless"))
def test_a_harmless_change_passes(case):
    assert replay(case) != "regressed"


@pytest.mark.parametrize("case", cases("failed_on_time"))
def test_a_slowdown_that_was_caught_still_is_and_its_undoing_is_not(case):
    assert replay(case) == "regressed"
    assert replay(case, sides=("reference", "candidate")) != "regressed"
