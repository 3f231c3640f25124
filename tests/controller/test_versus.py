"""`versus=`, through real pytest processes and ranks."""

import re

import pytest

from pytest_recbench.cli.main import main

RANKED = """
import pytest
from virtual_time import clock

pytestmark = pytest.mark.recbench(budget=0.3, versus="kernel")

@pytest.mark.parametrize(
    "kernel, seconds", [("slow", 0.03), ("one", 0.02), ("two", 0.02), ("absent", None)]
)
def test_kernels(recbench, clock, kernel, seconds):
    if seconds is None:
        pytest.skip("not built")
    measurement = recbench(lambda: clock.spend(seconds))
    assert measurement.counters["collective_calls"] == 0

@pytest.mark.recbench(world_size=[1, 2], versus="world_size")
def test_scaling(recbench, clock):
    recbench(lambda: clock.spend(0.015 + 0.005 * recbench.world_size), samples=100)

def test_without_variants(recbench, clock):
    recbench(lambda: clock.spend(0.01))
"""

SWEPT = """
import pytest

@pytest.mark.parametrize("size", [[1], [2]], ids=["small", "large"])
@pytest.mark.recbench(batch_size=[8, 16], world_size=1, versus={versus!r})
def test_a(recbench, size):
    recbench(int, samples=recbench.settings.batch_size)
"""

ONCE = """
import pytest
from pathlib import Path
from virtual_time import clock

@pytest.mark.parametrize("name", ["a", "b", "c"])
@pytest.mark.recbench(world_size=1, budget=0.3, versus="name")
def test_a(recbench, clock, name):
    if name == "b" and Path(name).exists():
        {second_time}
    Path(name).touch()
    recbench(lambda: clock.spend(0.01))
"""

SIMULATED = """
import pytest, torch

@pytest.mark.parametrize("rows", [4096, 1024, 2**27])
@pytest.mark.parametrize("width", [1024, 2048])
@pytest.mark.recbench(versus="rows")
def test_a(recbench, rows, width):
    recbench(lambda: torch.empty(rows, width) @ torch.empty(width, width))
"""


@pytest.fixture(scope="module")
def ranked(new_project):
    project = new_project()
    project.write("test_it.py", RANKED)
    return project.run("-v", "--recbench-cpus=2")


def case(ranked_variant):
    return ranked_variant["id"].partition("[")[2].removesuffix("]")


def test_the_report_ranks_the_variants_with_their_ties(ranked):
    kernels = ranked.report["versus"][0]
    found = {case(one): (one["tied"], round(one["change"], 3)) for one in kernels["ranking"]}
    assert (ranked.status, kernels["setting"]) == (0, "kernel")
    assert found == {"one-0.02": (True, 0), "two-0.02": (True, 0), "slow-0.03": (False, 0.5)}


def test_a_skipped_variant_is_named(ranked):
    assert "absent-None is left out: not built" in ranked.text


def test_world_sizes_get_their_scaling_efficiency(ranked):
    found = {case(one): one["efficiency"] for one in ranked.report["versus"][1]["ranking"]}
    assert found == pytest.approx({"world_size:2": 0.8, "world_size:1": 1}, rel=1e-3)


def test_a_saved_report_shows_its_rankings(ranked, capsys):
    assert main(["show", str(ranked.project.path / "report.json")]) == 0
    assert "test_scaling by world_size: world_size:2 is the best" in capsys.readouterr().out


def test_the_run_ends_with_where_its_time_went(ranked):
    (line,) = re.findall(r"^time in \d+ groups of ranks: (.*)$", ranked.text, re.MULTILINE)
    activities = [part.split()[0] for part in line.split(", ")]
    assert activities == ["starting", "set-up", "counting", "warm-up", "measuring"]


def test_variants_that_no_change_affects_are_ranked_only_on_request(project):
    project.write("test_it.py", source := ONCE.format(second_time="pass"))
    project.run("--recbench-update")
    project.commit()
    untouched = project.run("-v")
    assert (untouched.groups(), untouched.report["versus"]) == (1, [])
    assert "not ranked" not in untouched.text
    assert len(project.run("--recbench-set", "versus=name").report["versus"]) == 1
    project.write("test_it.py", source + "# edited")
    assert len(project.run().report["versus"]) == 1


def test_a_run_without_timings_says_that_it_ranked_nothing(project):
    project.write("test_it.py", SWEPT.format(versus="batch_size"))
    run = project.run("--recbench-gate=counters")
    assert (run.status, run.report["versus"]) == (0, [])
    assert "not ranked: test_it.py::test_a by batch_size" in run.text


@pytest.mark.parametrize(
    ("versus", "message"),
    [
        ("sharding", "names no swept setting or parameter of this test. It has size, batch_size"),
        (["size", "batch_size"], "expected the name of one swept setting or parameter"),
    ],
)
def test_a_versus_that_cannot_be_meant_is_refused(project, versus, message):
    project.write("test_it.py", SWEPT.format(versus=versus))
    run = project.run("--collect-only")
    assert (run.status != 0, message in run.text) == (True, True)


def test_a_variant_that_fails_when_launched_again_fails_the_run(project):
    project.write("test_it.py", ONCE.format(second_time="raise FileExistsError(name)"))
    run = project.run()
    (error,), (ranking,) = run.report["errors"], run.report["versus"]
    assert (run.status, sorted(map(case, ranking["ranking"]))) == (1, ["a", "c"])
    assert error.startswith("test_it.py::test_a[b] failed")
    assert "raise FileExistsError" in error


def test_a_variant_that_skips_when_launched_again_is_only_left_out(project):
    project.write("test_it.py", ONCE.format(second_time="pytest.skip('used up')"))
    run = project.run()
    assert (run.status, "b is left out: launched again, used up" in run.text) == (0, True)


def test_a_variant_can_end_the_run_with_its_own_status(project):
    project.write("test_it.py", ONCE.format(second_time="pytest.exit('enough', 7)"))
    assert project.run().status == 7


def test_selected_tests_that_differ_in_another_parameter_too_are_not_ranked(project):
    project.write("test_it.py", SWEPT.format(versus="batch_size"))
    run = project.run("--recbench-gate=counters", "-k", "(small and 8) or (large and 16)")
    assert "no two selected tests of test_it.py::test_a differ in batch_size alone" in run.text


def test_predictions_are_ranked_for_each_other_parameter_without_those_that_overflow(project):
    project.write("test_it.py", SIMULATED)
    run = project.run("--gpus=2", "--recbench-simulate=h100", "--recbench-gate=none")
    found = [list(map(case, ranking["ranking"])) for ranking in run.report["versus"]]
    assert found == [["1024-1024", "1024-4096"], ["2048-1024", "2048-4096"]]
