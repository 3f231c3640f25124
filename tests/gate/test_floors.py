import pytest
from support.records import compare, entry

from pytest_recbench.records.baselines import Reading


def set_up_in(seconds):
    return entry(setup_time=Reading(value=seconds, unit="s", launches=[seconds] * 4))


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        (0.16, 1.65, "regressed"),
        (0.16, 1.4, "unchanged"),
        (0.16, 0.9, "unchanged"),
        (0.99, 1.65, "inconclusive"),
    ],
)
def test_a_rise_from_below_the_floor_is_as_sure_as_its_whole_size(before, after, verdict):
    assert compare(set_up_in(before), set_up_in(after)).metrics["setup_time"].verdict == verdict


def test_a_change_that_is_counted_from_the_floor_says_so():
    found = compare(set_up_in(0.05), set_up_in(1.7)).metrics["setup_time"]
    assert found.change == pytest.approx(0.7)
    assert found.detail == ["the change is counted from 1.0 s, its floor"]
