"""Collectives and CUDA graphs. The benchmarks are in `cases/communication.py`."""

from pathlib import Path

import pytest
from support.cuda_stand_in import NO_CUPTI_VARIABLE

SEVERAL_RANKS = f"""
import pytest, torch

pytestmark = pytest.mark.recbench(tolerance={{"kernel_launches": "5%"}})

@pytest.mark.recbench(collective="ping_pong", size="1KiB")
def test_idle_rank(recbench, collective):
    recbench(collective)

def test_no_cupti(recbench, monkeypatch):
    monkeypatch.setenv("{NO_CUPTI_VARIABLE}", "1")
    recbench(lambda: torch.ones(1, device=recbench.device))
"""


@pytest.fixture(scope="module")
def run(new_cuda_project):
    project = new_cuda_project()
    project.copy(Path(__file__).parent / "cases/communication.py", "test_it.py")
    return project.run("--gpus=1", "--recbench-budget=0.1")


def test_only_steps_that_no_graph_can_hold_are_refused(run):
    run.assert_endings(
        {
            "test_reads": ("failure", "cuda_graph cannot capture this step"),
            "test_with_setup": ("failure", "cuda_graph captures a step function"),
        }
    )


@pytest.mark.parametrize(
    "test", ["test_collective[cuda_graph:False]", "test_collective[cuda_graph:True]", "test_queued"]
)
def test_a_collectives_device_time_leaves_out_the_launch_and_wait(run, test):
    assert 0 < run.value(test, "device_time") < 0.98 * run.value(test, "step_time")


@pytest.mark.parametrize("graphed", [False, True])
def test_overlap_is_measured(run, graphed):
    overlap = run.results[f"test_overlap[cuda_graph:{graphed}]"]["overlap"]
    assert overlap["alone"].keys() == {"all_gather", "matmul"}
    assert 0 <= overlap["share"] <= 1


def test_the_eager_side_of_a_sweep_is_not_said_to_ignore_cuda_graph(run):
    assert run.results["test_collective[cuda_graph:False]"]["unread_sweeps"] == []


def test_a_bandwidth_is_that_of_calls_that_are_queued_ahead_as_in_nccl_tests(run):
    test = "test_collective[cuda_graph:False]"
    expected = 4096 / run.value(test, "device_time")
    assert run.value(test, "algorithm_bandwidth") == pytest.approx(expected, rel=0.01)


def test_a_graphed_step_is_counted_as_an_eager_one(run):
    assert run.value("test_own_step", "ops") == run.value("test_own_step", "kernel_launches") == 1


@pytest.fixture(scope="module")
def three_ranks(new_stand_in_project):
    project = new_stand_in_project(gpus=3)
    project.write("test_it.py", SEVERAL_RANKS)
    return project.run("--gpus=3", "--recbench-gate=counters")


def test_a_rank_that_launches_nothing_is_not_taken_for_missing_cupti(three_ranks):
    assert three_ranks.results["test_idle_rank"]["unavailable"] == {}
    assert three_ranks.value("test_idle_rank", "kernel_launches") == 2


def test_missing_cupti_is_reported(three_ranks):
    assert "CUPTI" in three_ranks.results["test_no_cupti"]["unavailable"]["kernel_launches"]
