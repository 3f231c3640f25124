"""The history makes one series of the runs of one workload on one platform."""

import pytest
from support.records import PLATFORM, entry, result

from pytest_recbench.history.runs import SeriesKey

H100 = PLATFORM.model_copy(update={"device": "cuda", "gpu": "H100"})


@pytest.mark.parametrize(
    ("metric", "conditions", "before", "platform", "same"),
    [
        ("step_time", {}, PLATFORM, {"threads": 8}, False),
        ("ops", {}, PLATFORM, {"threads": 8}, True),
        ("ops", {}, H100, {"gpu": "A100"}, True),
        ("step_time", {"settings": {"pooling_factor": 8}}, PLATFORM, {}, True),
        ("step_time", {"settings": {"pooling_factor": 9}}, PLATFORM, {}, False),
        ("ops", {"samples": 3}, PLATFORM, {}, False),
    ],
)
def test_which_runs_are_one_series(metric, conditions, before, platform, same):
    old, new = entry(**{metric: 1}), entry(**{metric: 1}, **conditions)
    now = before.model_copy(update=platform)
    keys = {SeriesKey.of(result(e, platform=p), metric) for e, p in ((old, before), (new, now))}
    assert (len(keys) == 1) == same
