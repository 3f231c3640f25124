"""When a count fails."""

import pytest
from support.records import VERSIONS, compare, entry, plan, result

from pytest_recbench.records.baselines import Reading


def counted(unit="calls", free=(), **parts):
    costly = [sum(n for part, n in parts.items() if part not in free)] if free else []
    return Reading(
        value=sum(parts.values()), unit=unit, parts=parts, free=list(free), costly_by_rank=costly
    )


@pytest.mark.parametrize(
    ("now", "tolerance", "verdict"),
    [
        ({"mm": 100, "view": 90}, {}, "unchanged"),
        ({"mm": 104, "view": 10}, {}, "unchanged"),
        ({"mm": 110, "view": 0}, {}, "regressed"),
        ({"mm": 100, "view": 11}, {"ops": 0.0}, "regressed"),
    ],
)
def test_views_are_free_unless_the_test_gives_a_tolerance(now, tolerance, verdict):
    old = counted(mm=100, view=10, free=["view"])
    old, new = entry(ops=old), entry(ops=counted(**now, free=["view"]))
    assert compare(old, new, tolerance=tolerance).metrics["ops"].verdict == verdict


def test_a_rise_that_fewer_views_hide_in_the_total_is_shown_without_them():
    old = entry(ops=counted(mm=100, view=10, free=["view"]))
    new = entry(ops=counted(mm=110, view=1, free=["view"]))
    assert "without views: 100 → 110" in compare(old, new).metrics["ops"].detail


@pytest.mark.parametrize(
    ("after", "verdict"),
    [
        ({"b": ("table_wise", [0]), "a": ("table_wise", [1])}, "unchanged"),
        ({"b": ("table_wise", [0]), "a": ("table_wise", [0])}, "regressed"),
        ({"x": ("table_wise", [1]), "y": ("table_wise", [0])}, "regressed"),
    ],
)
def test_renamed_tables_are_the_same_plan(after, verdict):
    before = plan(x=("table_wise", [0]), y=("table_wise", [1]))
    assert compare(entry(plan=before), entry(plan=plan(**after))).metrics["plan"].verdict == verdict


def test_fewer_pipelined_modules_are_worse():
    found = compare(entry(pipelined_modules=1), entry(pipelined_modules=0))
    assert found.metrics["pipelined_modules"].verdict == "regressed"


def test_another_python_excuses_its_calls():
    old, new = (
        entry(python_calls=calls, versions={**VERSIONS, "python": python})
        for calls, python in ((1000, "3.11.7"), (2000, "3.12.1"))
    )
    assert result(new, old).unchecked["python_calls"].reason == "python 3.11 → 3.12"
