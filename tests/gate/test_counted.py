"""When a count fails."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.records import VERSIONS, compare, entry, plan, result

from pytest_recbench.controller.trials.stopping import needs_more_steps, needs_recount
from pytest_recbench.gate.counters import counter_readings
from pytest_recbench.gate.policy import Policy
from pytest_recbench.records.baselines import Reading
from pytest_recbench.records.counts import RankCount
from pytest_recbench.report.wording import movement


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


def sample(name, values):
    passes = [{"": value} for value in values]
    return entry(**counter_readings([[{name: RankCount(passes=passes)}]]))


def ragged(seed, padding=1.0, distinct=264):
    lengths = random.Random(seed)
    batches = [round(padding * lengths.randint(300, 900)) for _ in range(distinct)]
    return sample("flops", (batches * 264)[:264])


@pytest.mark.parametrize("distinct", [4, 16, 64, 264])
def test_no_reseeding_of_ragged_batches_fails(distinct):
    seeds = [ragged(seed, distinct=distinct) for seed in range(51)]
    assert [new for new in seeds[1:] if result(new, seeds[0]).failing] == []


def test_padding_of_15_percent_fails_whatever_the_seed():
    assert all(result(ragged(seed, 1.15), ragged(0)).failing for seed in range(50))


@pytest.mark.parametrize("distinct", [3, 4])
def test_padding_fails_in_a_short_ring_of_the_same_batches(distinct):
    assert result(ragged(0, 1.15, distinct), ragged(0, distinct=distinct)).failing


def test_a_counter_that_differs_between_launches_has_one_value_from_each():
    new = counter_readings([[{"flops": RankCount(passes=[{"": n}] * 8)}] for n in (1100, 1200)])
    assert new["flops"].by_pass == [1100, 1200]
    assert result(entry(**new), entry(flops=1000)).verdict == "inconclusive"


def test_a_leak_fails_although_it_jitters_in_one_of_two_launches():
    name, launches = "child_retained_bytes", [(102, 102, 103), (116, 102, 103)]
    counts = [[{name: RankCount(passes=[{"": 1000 * n} for n in one])}] for one in launches]
    assert result(entry(**counter_readings(counts)), entry(**{name: 0})).failing == [name]


def counted_as_a_trial_does(draw, old, **rules):
    def count(steps):
        launches.append([{"flops": RankCount(passes=[{"": draw()} for _ in range(steps)])}])
        return entry(**counter_readings(launches))

    launches = []
    comparison = compare(old, first := count(8), **rules)
    if not needs_recount(comparison, will_be_timed=False):
        return first
    return count(264 if needs_more_steps(comparison) else 8)


@pytest.mark.parametrize(("usual", "rare"), [(0, (900, 900)), (0, (300, 900)), (900, (0, 0))])
def test_a_branch_that_chance_takes_fails_no_identical_code(usual, rare):
    chance = random.Random(0)

    def draw():
        return chance.randint(*rare) if chance.random() < 0.07 else usual

    for _ in range(400):
        old = counted_as_a_trial_does(draw, None, policy=Policy(updating=True))
        assert not result(counted_as_a_trial_does(draw, old), old).failing


@given(st.integers(1, 20), st.integers(0, 19))
def test_work_at_a_fixed_period_has_its_mean_wherever_the_count_begins(period, shift):
    reads = sample("host_reads", [(step + shift) % period == 0 for step in range(40)])
    assert reads.metrics["host_reads"].value == pytest.approx(1 / period)


@pytest.mark.parametrize(
    ("period", "verdict"), [(1, "regressed"), (3, "regressed"), (10, "unchanged")]
)
def test_a_collective_fails_by_itself_unless_it_is_rare(period, verdict):
    old, new = ([1 + n * (step % period == 0) for step in range(40)] for n in (0, 1))
    assert (
        result(sample("collective_calls", new), sample("collective_calls", old)).verdict == verdict
    )


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        (
            counted(mm=100, view=900, free=["view"]),
            counted(mm=108, view=900, free=["view"]),
            "100 → 108, +8.0%",
        ),
        (0.07, 0.0749, "0.07 calls → 0.0749 calls, +7.0%"),
    ],
)
def test_the_printed_line_has_the_figures_that_were_judged(old, new, line):
    assert line in movement("ops", result(entry(ops=new), entry(ops=old)).metrics["ops"])
