"""Kernels' times settle a slowdown on a GPU that noisy whole steps can only suspect."""

from dataclasses import replace

import pytest
from support.records import VERSIONS, compare, entry, result

from pytest_recbench.gate.kernels import added_kernel_time
from pytest_recbench.gate.stats.intervals import look_alpha
from pytest_recbench.gate.updates import revised
from pytest_recbench.records.baselines import Reading
from pytest_recbench.records.platform import Platform
from pytest_recbench.records.profiles import Activity, Profile

GPU = Platform(device="cuda", world_size=2, cpu="Acme 1", cores=8, threads=1, gpu="Acme G1")
KERNELS = {f"layer{number}(x)": 0.008 for number in range(10)}
STEP = 0.1
NOTHING = pytest.approx(0, abs=1e-12)
LAUNCHES = [0.95, 0.98, 1.02, 1.05]


def profile(kernels, pace=1.0):
    breakdown = [
        Activity(kind="compute", phase="forward", code=code, seconds=pace * seconds)
        for code, seconds in kernels.items()
    ]
    return Profile(steps=4, breakdown=breakdown, own_time=[STEP])


def side(slowing=0.0, added=0.0, **more):
    step = STEP * (1 + slowing)
    reading = Reading(value=step, unit="s", launches=[step * factor for factor in LAUNCHES])
    kernels = KERNELS | {"layer3(x)": 0.008 + added * STEP}
    return entry(step_time=reading, profile=profile(kernels), **more)


def step_time(old, new):
    comparison = compare(old, new, recorded_on=GPU, platform=GPU)
    return replace(comparison, alpha=look_alpha(1)).metrics["step_time"]


def test_a_longer_kernel_settles_what_whole_steps_suspect():
    found = step_time(side(), side(0.09, added=0.1))
    assert (found.verdict, found.change) == ("regressed", pytest.approx(0.1))
    assert found.detail == ["measured on the step's kernels; whole steps read +9.0%"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        pytest.param(side(), side(0.09), id="waiting"),
        pytest.param(side(), side(0.04, added=0.1), id="partly hidden"),
        pytest.param(side(), side(0.06, added=0.3), id="mostly hidden"),
        pytest.param(
            side(), side(0.09, added=0.1, versions=VERSIONS | {"torch": "2.14.0"}), id="upgrade"
        ),
    ],
)
def test_whole_steps_keep_the_last_word(old, new):
    found = step_time(old, new)
    assert found.change == pytest.approx(found.value / found.baseline - 1)
    assert found.verdict == "inconclusive"


def test_a_slower_gpu_has_added_nothing():
    assert added_kernel_time(profile(KERNELS, pace=1.4), profile(KERNELS)) == NOTHING


def test_a_new_kernel_is_measured_at_the_older_pace():
    new = profile(KERNELS | {"norm(x)": 0.005}, pace=0.8)
    assert added_kernel_time(new, profile(KERNELS)) == pytest.approx(0.005)


def test_an_edited_line_has_added_nothing():
    edited = {code.replace("layer3(x)", "layer3(y)"): time for code, time in KERNELS.items()}
    assert added_kernel_time(profile(edited), profile(KERNELS)) == NOTHING


def test_a_few_kernels_cannot_measure_the_gpu():
    new, old = profile({"a": 0.02, "b": 0.01}), profile({"a": 0.01, "b": 0.01})
    assert added_kernel_time(new, old) is None


def test_one_ranks_kernel_is_left_to_whole_steps():
    new = profile(KERNELS)
    new.breakdown.append(Activity(kind="compute", phase="forward", seconds=0.012, rank=1))
    assert added_kernel_time(new, profile(KERNELS)) == NOTHING


def test_kernels_that_a_full_profile_had_no_room_for_are_not_new():
    old = profile(KERNELS)
    old.breakdown += [Activity(kind="host", phase="forward", seconds=0.0002)] * 140
    new = profile(KERNELS | {f"small{number}(x)": 0.0001 for number in range(100)})
    assert added_kernel_time(new, old) == NOTHING


def test_an_update_after_an_upgrade_keeps_the_time_and_renews_the_kernels():
    new = side(0.01, added=0.05, versions=VERSIONS | {"torch": "2.14.0"})
    stored = revised(side(), result(new, platform=GPU), "timings")
    assert (stored.metrics["step_time"].value, stored.profile) == (STEP, new.profile)
