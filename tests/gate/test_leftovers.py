"""Memory and set-up times of launches that followed other tests."""

import pytest

from pytest_recbench.gate.leftovers import like_for_like, unseen
from pytest_recbench.records.baselines import Reading


def reading(launches, leftovers=(), code=()):
    return Reading(value=launches[0], unit="", launches=launches, leftovers=leftovers, code=code)


def compared(name, new, old, *, confirming=False):
    return like_for_like(name, new, old, confirming=confirming)[0].launches


AFTER_OTHERS = reading([440, 440], [40, 40])


def test_fresh_launches_do_not_dilute_a_rise_that_was_seen_in_the_baselines_place():
    assert compared("peak_memory", reading([470, 430], [40, 0]), AFTER_OTHERS) == [470, 470]


def test_a_fresh_launch_can_confirm_such_a_rise():
    assert compared("peak_memory", reading([430]), AFTER_OTHERS, confirming=True) == [470]


def test_another_tests_leak_raises_a_suspicion():
    assert compared("peak_memory", reading([540], [140]), AFTER_OTHERS) == [540]


def test_a_fresh_launch_clears_that_suspicion():
    assert max(compared("peak_memory", reading([540, 400], [140, 0]), AFTER_OTHERS)) == 440


def test_code_that_other_tests_have_read_in_is_left_out():
    new, old = reading([450], [1], [80]), reading([400], [1], [30])
    assert compared("peak_memory", new, old) == [400]


def test_a_cache_that_only_the_baseline_found_filled_is_no_regression():
    assert compared("setup_time", reading([4.0]), reading([1.0], [3.0])) == [1.0]


def test_a_set_up_that_is_slower_in_the_same_place_counts_in_full():
    assert compared("setup_time", reading([3.0, 3.0], [3.0, 0]), reading([1.0], [3.0])) == [3, 3]


@pytest.mark.parametrize(("leftovers", "hidden"), [([], 40), ([40], 0), ([90], 0)])
def test_what_a_baselines_leftovers_can_hide(leftovers, hidden):
    assert unseen("peak_memory", reading([400], leftovers), AFTER_OTHERS) == hidden
