from types import SimpleNamespace

import pytest

from pytest_recbench.controller.progress import Progress, TimeBreakdown


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("pytest_recbench.controller.progress.time", clock)
    return clock


@pytest.mark.parametrize(
    ("tests", "ending"), [(2, "40 s, about 20 s left"), (11, "40 s, about 9 min left")]
)
def test_the_time_left_follows_the_pace_so_far(pytester, capsys, clock, tests, ending):
    progress = Progress(pytester.parseconfigure("--capture=no"))
    progress.expect(tests)
    progress.start("test_a")
    clock.now = 60
    progress.start("test_b")
    clock.now = 100
    progress.show("measuring")
    assert capsys.readouterr().out == f"recbench: test_b: measuring, {ending}\n"


def test_progress_is_shown_where_isatty_is_a_bool_as_in_pytest_8_4_0(pytester, capsys, clock):
    config = pytester.parseconfigure("--capture=no")
    config.pluginmanager.get_plugin("terminalreporter").isatty = False
    progress = Progress(config)
    progress.start("test_a")
    clock.now = 40
    progress.show("measuring")
    assert capsys.readouterr().out == "recbench: test_a: measuring, 40 s\n"


def test_time_is_booked_once_and_to_the_outer_activity(clock):
    time_breakdown = TimeBreakdown()
    with time_breakdown.charge_to("warm-up"), time_breakdown.charge_to("measuring"):
        clock.now += 2
    with time_breakdown.charge_to("measuring"):
        clock.now += 5
    assert str(time_breakdown).endswith(": warm-up 2.0 s, measuring 5.0 s")
