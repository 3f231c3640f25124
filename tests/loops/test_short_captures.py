"""Traces are taken from the steps that a loop has left after counting."""

import pytest

TESTS = """
import pytest, torch, pytest_recbench

@pytest.mark.parametrize("steps", [30, 70])
def test_it(recbench, steps):
    def loop():
        for _ in range(steps):
            torch.distributed.all_reduce(torch.ones(1))
            pytest_recbench.tick()
    recbench.loop(loop)
"""
OPTIONS = ["--recbench-record", "--recbench-profile"]


@pytest.fixture(scope="module")
def run(new_project):
    project = new_project()
    project.write("test_it.py", TESTS)
    return project.run("--recbench-gate=counters", *(f"{one}=traces" for one in OPTIONS))


def test_a_loop_without_steps_to_spare_passes_and_says_what_is_missing(run):
    assert run.outcomes["test_it[30]"] == "passed"
    expected = {f"{option} wrote nothing: the loop is too short" for option in OPTIONS}
    assert expected <= set(run.results["test_it[30]"]["notes"])


def test_a_loop_with_steps_to_spare_is_traced(run):
    assert run.outcomes["test_it[70]"] == "passed"
    assert len(list(run.project.path.glob("traces/*70*"))) == len(OPTIONS)
