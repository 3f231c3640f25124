"""Benchmarks share their fresh groups of ranks."""

import re

import pytest

BENCHMARKS = """
import os, pytest
from virtual_time import clock

@pytest.mark.recbench(budget=0.6, gate=["step_time"])
@pytest.mark.parametrize("name", "abcd")
def test_it(recbench, clock, name):
    with open("launches", "a") as launches:
        print(name, os.getpid(), file=launches)
    print("output of", name)
    recbench(lambda: clock.spend(0.02 if os.path.exists(f"slow_{name}") else 0.01))
"""
OPTIONS = ["-v", "--recbench-cpus=1", "-rA"]


def launches(run):
    return [tuple(line.split()) for line in run.project.read("launches").splitlines()]


@pytest.fixture(scope="module")
def counted(new_project):
    project = new_project()
    project.write("test_it.py", BENCHMARKS)
    return project.run(*OPTIONS, "--recbench-gate=counters", "--recbench-update")


def test_each_round_starts_one_group(counted):
    assert counted.groups() == 2
    assert "".join(name for name, _ in launches(counted)) == "abcdabcd"


def test_no_process_runs_a_benchmark_twice(counted):
    assert len(set(launches(counted))) == len(launches(counted))


def test_each_test_is_reported_once(counted):
    assert " 4 passed in " in counted.text


def test_output_stays_with_its_test(counted):
    sections = re.split(r"_+ test_it\[(\w)\] _+", counted.text)[1:]
    outputs = [set(re.findall(r"output of (\w)", text)) for text in sections[1::2]]
    assert outputs == [{name} for name in sections[::2]] != []


@pytest.fixture(scope="module")
def slowed(new_project):
    project = new_project()
    project.write("test_it.py", BENCHMARKS)
    project.run(*OPTIONS, "--recbench-update").assert_endings({})
    project.write("slow_b", "")
    project.write("launches", "")
    return project.run(*OPTIONS)


def test_a_regression_fails_its_own_test(slowed):
    slowed.assert_endings({"test_it[b]": ("failure", "step_time")})


def test_a_confirmation_starts_processes_of_its_own(slowed):
    seen = launches(slowed)
    last = max(index for index, (name, _) in enumerate(seen) if name == "b")
    assert seen[last][1] not in {process for _, process in seen[:last]}


def test_without_rounds_each_benchmark_is_finished_in_turn(project):
    project.write("test_it.py", BENCHMARKS)
    options = ["--recbench-gate=counters", "--recbench-update", "--recbench-no-rounds"]
    run = project.run(*OPTIONS, *options, "-k", "[a] or [b]")
    assert "".join(name for name, _ in launches(run)) == "aabb"


SECOND_LAUNCH = """
import os, signal, pytest

@pytest.mark.parametrize("name", "abc")
def test_it(recbench, name):
    again = os.path.exists(name)
    open(name, "w").close()
    if again and name == "b":
        {}
    recbench(lambda: None)
"""


def update_where_a_second_launch(project, does, *options):
    project.write("test_it.py", SECOND_LAUNCH.format(does))
    return project.run(*OPTIONS, "--recbench-gate=counters", "--recbench-update", *options)


def recorded(project):
    return set(re.findall(r"test_it\[(\w)\]", "".join(project.baselines().values())))


@pytest.mark.parametrize(
    ("does", "outcome", "text"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "failure", "SIGKILL"),
        ("raise ValueError('only now')", "failure", "only now"),
        ("pytest.skip('only now')", "skipped", "only now"),
    ],
)
def test_an_ending_in_a_later_round_is_that_tests_alone(project, does, outcome, text):
    run = update_where_a_second_launch(project, does)
    run.assert_endings({"test_it[b]": (outcome, text)})
    assert recorded(project) == {"a", "c"}


def test_exitfirst_stops_a_later_round_and_keeps_what_has_ended(project):
    run = update_where_a_second_launch(project, "assert False", "-x")
    assert (run.status, run.outcomes) == (1, {"test_it[a]": "passed", "test_it[b]": "failure"})
    assert recorded(project) == {"a"}


HOOKS = """
import os, pytest

def pytest_runtest_setup(item):
    if "RANK" not in os.environ:
        print(item.name, file=open("hooks", "a"))
        if item.name == "test_it[b]":
            pytest.skip("not today")
"""


def test_other_plugins_see_each_test_once_and_can_skip_one_that_has_run_ahead(project):
    project.write("conftest.py", HOOKS)
    run = update_where_a_second_launch(project, "pass")
    run.assert_endings({"test_it[b]": ("skipped", "not today")})
    assert project.read("hooks").split() == ["test_it[a]", "test_it[b]", "test_it[c]"]
    assert recorded(project) == {"a", "c"}


PREPARED = """
def test_first(recbench): recbench(int)
def test_prepare(): open("data", "w").close()
def test_second(recbench): open("data").close(); recbench(int)
"""


def test_no_benchmark_runs_ahead_of_an_ordinary_test(project):
    project.write("test_it.py", PREPARED)
    project.run(*OPTIONS, "--recbench-gate=counters", "--recbench-update").assert_endings({})


MEMORY = """
import os, pytest, torch
KEPT = []
pytestmark = pytest.mark.recbench(budget=0.6, gate=["peak_memory"])

@pytest.fixture(scope="module")
def table():
    return torch.ones(2**24)

def grow(name):
    return torch.ones(2**24 * os.path.exists(name))

def test_first(recbench, table):
    KEPT.append(grow("leak"))
    recbench(lambda: table[:4].sum())

def test_second(recbench, table):
    own = grow("grown")
    if os.path.exists("mapped"):
        torch.ones(2**24).numpy().tofile("mapped")
        own = torch.from_file("mapped", size=2**24)
    recbench(lambda: table[:4].sum() + own[::1024].sum())
"""


@pytest.fixture(scope="module")
def with_memory(new_project):
    project = new_project()
    project.write("test_it.py", MEMORY)
    return project.run(*OPTIONS, "--recbench-update")


@pytest.mark.parametrize(
    ("change", "guilty"),
    [("leak", "test_first"), ("grown", "test_second"), ("mapped", "test_second")],
)
def test_more_memory_fails_only_the_test_that_takes_it(project, with_memory, change, guilty):
    project.continue_from(with_memory)
    project.write(change, "")
    project.run(*OPTIONS).assert_endings({guilty: ("failure", "peak_memory")})


def test_a_shared_fixture_counts_alike_for_a_test_that_is_selected_alone(project, with_memory):
    project.continue_from(with_memory)
    run = project.run(*OPTIONS, "-k", "test_second")
    assert run.results["test_second"]["metrics"]["peak_memory"]["verdict"] == "unchanged"


def test_pairs_are_shared_too(project):
    project.write("test_it.py", BENCHMARKS)
    project.commit()
    project.write("test_it.py", BENCHMARKS + "# edited")
    run = project.run(*OPTIONS, "--recbench-against=HEAD")
    assert set(run.verdicts().values()) == {"unchanged"}
    assert len(set(launches(run))) == len(launches(run)) > run.groups()
    assert run.groups() <= 7
