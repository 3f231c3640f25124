"""Simulating a model that the user's code plans and shards by itself."""

from pathlib import Path

import pytest

GIB = 2**30


@pytest.fixture(scope="module")
def run(new_project):
    project = new_project()
    project.copy(Path(__file__).parent / "cases/own_sharding.py", "test_it.py")
    run = project.run("--gpus=4", "--recbench-simulate=h100")
    run.assert_endings({})
    return run


@pytest.mark.parametrize("test", ["test_planner[own]", "test_planner[default]"])
def test_a_table_that_fits_no_single_gpu_is_split(run, test):
    assert run.value(test, "peak_memory") < 24 * GIB
    assert "own planner was given cuda in place of cpu" in run.results[test]["notes"][0]


def test_fsdp_communicates_as_four_real_ranks_do(run):
    real = run.project.run("--recbench-cpus=4", "--recbench-gate=counters", "-k", "small_fsdp")
    for metric in ("collective_calls", "collective_bytes"):
        ours, theirs = (one.results["test_small_fsdp"]["metrics"][metric] for one in (run, real))
        assert (ours["value"], ours["parts"]) == (theirs["value"], theirs["parts"])


def test_fsdp_holds_its_shards_and_a_few_whole_layers(run):
    """The weights take 1 GiB, so a rank's share of them and their gradients takes half of that."""
    assert 0.5 * GIB < run.value("test_large_fsdp", "peak_memory") < GIB
