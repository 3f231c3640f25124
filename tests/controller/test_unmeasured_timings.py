"""No timing is saved or gated where it would be worthless."""

import pytest
from support.benchmarks import write

DISTURBANCES = {"xdist": ["-p", "xdist", "-n2"], "coverage": ["-p", "pytest_cov", "--cov=."]}


@pytest.fixture(scope="module", params=DISTURBANCES)
def cause(request):
    return request.param


@pytest.fixture(scope="module")
def updated(new_project, cause):
    project = new_project()
    write(project)
    return project.run("--recbench-update", "-k", "test_a", *DISTURBANCES[cause])


def test_the_run_passes_and_says_why_it_has_no_timing(updated, cause):
    assert updated.status == 0
    assert cause in updated.results["test_a"]["unavailable"]["step_time"]
    assert "step_time, peak_memory not measured" in updated.text


def test_only_counters_are_saved(updated):
    assert [name.split("/")[-2] for name in updated.project.baselines()] == ["counters"]


def test_a_check_against_that_baseline_fails(project, updated, cause):
    project.continue_from(updated)
    run = project.run("--recbench-cpus=2", "-k", "test_a", *DISTURBANCES[cause])
    assert run.messages["test_a"].startswith("not checked: step_time")
