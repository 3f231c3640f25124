"""Benchmarks share their groups on a GPU of the stand-in, at the default budget."""

import pytest

BENCHMARKS = """
import torch

def test_product(recbench):
    x = torch.ones(64, 64, device=recbench.device)
    recbench(lambda: (x @ x, torch.cuda._sleep(200_000_000)))

def test_sum(recbench):
    x = torch.ones(2**20, device=recbench.device)
    recbench(lambda: (x[:4].sum(), torch.cuda._sleep(200_000_000)))
"""


@pytest.fixture(scope="module")
def update(new_stand_in_project):
    project = new_stand_in_project(gpus=1)
    project.write("test_it.py", BENCHMARKS)
    return project.run("-v", "--gpus=1", "--recbench-update")


def test_an_update_takes_one_more_run_to_repeat_its_counters(update):
    assert update.groups() == 2


def test_an_earlier_benchmarks_workspace_is_not_the_next_ones_memory(update):
    launches = update.results["test_sum"]["metrics"]["peak_memory"]["launches"]
    assert launches == pytest.approx([4 * 2**20] * len(launches), rel=0.05)


def test_a_check_counts_and_samples_in_one_run(update):
    run = update.project.run("-v", "--gpus=1")
    assert set(run.verdicts().values()) == {"unchanged"}
    assert run.groups() == 1


def test_profiles_are_taken_in_a_run_of_their_own(update):
    assert update.project.run("-v", "--gpus=1", "--recbench-html=page.html").groups() == 2
