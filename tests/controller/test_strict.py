"""A strict run is never green without checking."""

import pytest
from support.benchmarks import write

LAX = ["--recbench-cpus=2", "--recbench-gate=counters"]
STRICT = ["--recbench-strict", *LAX]
TOO_BIG = "import pytest\n@pytest.mark.recbench(world_size=3)\ndef test_big(): 0"


@pytest.fixture(scope="module")
def recorded(new_project):
    project = new_project()
    write(project)
    return project.run("--recbench-update", "--recbench-gate=counters")


@pytest.fixture
def project(project, recorded):
    project.continue_from(recorded)
    return project


def run_what_cannot_be_checked(project, recorded, options):
    project.continue_from(recorded)
    project.write("test_big.py", TOO_BIG)
    project.write("test_new.py", "def test_new(recbench): recbench(int)")
    return project.run(*options)


@pytest.fixture(scope="module")
def lax(new_project, recorded):
    return run_what_cannot_be_checked(new_project(), recorded, LAX)


@pytest.fixture(scope="module")
def strict(new_project, recorded):
    return run_what_cannot_be_checked(new_project(), recorded, STRICT)


def test_a_mistyped_folder_of_baselines_is_named(project):
    message = project.run(*STRICT, "--recbench-baselines=baseline").messages["test_a"]
    assert f"searched {project.path / 'baseline'}; platforms there: none" in message


def test_a_baseline_from_another_platform_fails_with_the_difference(project):
    message = project.run(*STRICT, "--recbench-cpus=1").messages["test_a"]
    assert "world_size 2 → 1\non 1 CPU rank" in message
    assert "platforms there: 2 CPU ranks" in message


def test_without_strict_what_is_new_or_lacks_its_devices_passes(lax):
    assert (lax.status, lax.outcomes["test_big"], lax.verdicts()["test_new"]) == (
        0,
        "skipped",
        "new",
    )


def test_a_baseline_of_other_devices_fails_only_a_test_that_has_left_them(project):
    assert project.run(*LAX, "--recbench-cpus=1").status == 0
    assert "world_size 2 → 1" in project.run(*LAX, "--recbench-set=world_size=1").messages["test_a"]


def test_a_new_benchmark_fails(strict):
    assert "nothing to compare it with" in strict.messages["test_new"]


def test_a_test_that_needs_more_ranks_is_an_error(strict):
    strict.assert_ending("test_big", "error", "needs 3 ranks")


def test_a_test_that_has_a_baseline_and_measures_nothing_fails(project):
    project.write("test_it.py", "def test_a(recbench): pass")
    assert "did not call recbench" in project.run(*STRICT, "test_it.py").messages["test_a"]


def test_a_run_without_benchmarks_fails(project):
    project.write("test_plain.py", "def test_plain(): pass")
    run = project.run(*STRICT, "test_plain.py")
    assert run.status == 1
    assert "this run gated no benchmark" in run.text
