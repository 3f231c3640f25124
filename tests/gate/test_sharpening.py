import pytest

from pytest_recbench.gate.levelling import Levelled
from pytest_recbench.gate.sharpening import FromSegments, by_added_work, by_levelling
from pytest_recbench.gate.stats.intervals import ALPHA, Estimate

WORK = Estimate(0.075, 0.005, 9)


def test_whole_steps_that_read_low_by_three_standard_errors_leave_added_work_in_question():
    estimate = by_added_work(Estimate(0.01, 0.02, 9), [WORK], 0.05, ALPHA)
    low, high = estimate.bounds(ALPHA)
    assert estimate.center == pytest.approx(WORK.center)
    assert low < 0.01 < WORK.center < high


def test_sharp_whole_steps_show_added_work_to_be_hidden():
    whole = Estimate(0.01, 0.008, 9)
    assert by_added_work(whole, [WORK], 0.05, ALPHA) == whole


@pytest.mark.parametrize(
    ("whole", "local"),
    [
        pytest.param(Estimate(0.04, 0.035, 9), WORK, id="added work"),
        pytest.param(Estimate(0.08, 0.025, 9), None, id="whole steps"),
    ],
)
def test_levelling_does_not_acquit_against_clear_evidence(whole, local):
    calm = Estimate(0.02, 0.015, 9)
    segments = FromSegments(local, Levelled(calm, calm), acquits_below=2)
    assert by_levelling(whole, segments, 0.05, ALPHA).center > 0.05
