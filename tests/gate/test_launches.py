import pytest
from support.records import PLATFORM

from pytest_recbench.gate.launches import LaunchData
from pytest_recbench.gate.stats.step_times import RankTurn, Turn
from pytest_recbench.records.baselines import METHOD, Conditions


@pytest.mark.parametrize("metric", ["data_wait", "phase:save"])
def test_a_cost_that_comes_at_once_counts_although_its_step_is_trimmed(metric):
    launch = LaunchData(Conditions(method=METHOD), PLATFORM, peaks={"peak_memory": 1})
    for cost in [0, 0, 5, 0, 0]:
        launch.blocks += Turn(1, [RankTurn([0.1 + cost], {metric: cost})]).blocks(1)
    figures = launch.figures()
    assert (figures[metric], figures["step_time"]) == pytest.approx((1, 0.1))
