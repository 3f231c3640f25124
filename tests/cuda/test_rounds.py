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
    return project.run("--gpus=1", "--recbench-update")


def test_an_update_counts_twice_and_samples_once(update):
    assert update.groups() == 3


def test_an_earlier_benchmarks_workspace_is_not_the_next_ones_memory(update):
    launches = update.results["test_sum"]["metrics"]["peak_memory"]["launches"]
    assert launches == pytest.approx([4 * 2**20] * len(launches), rel=0.05)


def test_a_check_counts_and_samples(update):
    run = update.project.run("--gpus=1")
    assert set(run.verdicts().values()) == {"unchanged"}
    assert run.groups() == 2
