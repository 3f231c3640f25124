"""The gate, at 64 simulated GPUs."""

from pathlib import Path

import pytest

from pytest_recbench.cli.main import main
from pytest_recbench.simulation.hardware import PRESETS

H100 = "--recbench-simulate=h100"


OWN_MODEL = """
import os, pytest
if "RANK" in os.environ: import torch, torchrec

@pytest.mark.recbench(sharding="table_wise", kernel="fused")
def test_ranker(recbench, shard):
    config = torchrec.EmbeddingBagConfig(100_000_000, {dim}, "user", feature_names=["user"])
    bags = torchrec.EmbeddingBagCollection([config], device=torch.device("meta"))
    model = shard(torch.nn.Sequential(bags))
    ids = torchrec.KeyedJaggedTensor(["user"], torch.arange(512), lengths=torch.ones(512).int())

    def step():
        pooled = model(ids).values()
        pooled.repeat({copies}, 1).sum().backward()

    recbench(step, samples=512)
"""


@pytest.fixture(scope="module")
def recorded(new_project):
    project = new_project()
    project.write("test_it.py", OWN_MODEL.format(dim=64, copies=1))
    return project.run("--gpus=64", H100, "--recbench-update")


@pytest.fixture(scope="module")
def calibrated(new_project, recorded):
    project = new_project()
    project.continue_from(recorded)
    project.write("h.yaml", (PRESETS / "h100.yaml").read_text() + "calibrated: true\n")
    return project.run("--gpus=64", "--recbench-simulate=h.yaml", "--recbench-strict")


@pytest.fixture(scope="module")
def wider(new_project, recorded):
    project = new_project()
    project.continue_from(recorded)
    project.write("test_it.py", OWN_MODEL.format(dim=128, copies=1))
    return project.run("--gpus=64", H100)


@pytest.fixture(scope="module")
def overflowing(new_project, recorded):
    project = new_project()
    project.continue_from(recorded)
    project.write("test_it.py", OWN_MODEL.format(dim=64, copies=500_000))
    return project.run("--gpus=64", H100, "--recbench-update")


def test_a_simulation_has_baselines_of_its_own(recorded):
    names = {Path(path).name for path in recorded.project.baselines()}
    assert names == {"simulated-h100-cuda-x64-8hosts.json"}


def test_the_summary_says_that_it_was_simulated(recorded):
    assert "1 new (simulated)" in recorded.text


def test_the_same_hardware_gives_the_same_figures_again(recorded, calibrated):
    before, after = (run.results["test_ranker"] for run in (recorded, calibrated))
    assert calibrated.verdicts() == {"test_ranker": "unchanged"}
    assert {**before["simulation"], "calibrated": True} == after["simulation"]
    assert after["metrics"]["step_time"]["change"] == 0


def test_the_step_time_is_gated_on_calibrated_hardware_only(recorded, calibrated):
    assert recorded.results["test_ranker"]["metrics"]["step_time"]["gated"] is False
    assert calibrated.results["test_ranker"]["metrics"]["step_time"]["gated"] is True


def test_more_traffic_fails_and_names_the_collective(wider):
    message = wider.messages["test_ranker"]
    assert "regressed: collective_bytes 8.1 MiB → 16.3 MiB" in message
    assert "all_to_all 5 → 5 calls, +8.1 MiB" in message


def test_a_failure_names_the_hardware_and_how_to_update_its_baseline(wider):
    message = wider.messages["test_ranker"]
    assert "on 64 × simulated h100 on 8 hosts" in message
    assert "--recbench-simulate=h100 --recbench-update" in message


def test_a_rank_that_overflows_fails_with_its_tables(overflowing):
    message = overflowing.messages["test_ranker"]
    assert message.startswith("rank 0 overflows: it needs 84.9 GiB to 94.3 GiB, and h100 has 78.0")
    assert "its tables: user 23.8 GiB (table_wise)" in message


def test_what_does_not_fit_is_neither_saved_nor_accepted(project, recorded, overflowing, capsys):
    project.continue_from(overflowing)
    assert main(["accept", "report.json"]) == 0
    assert "does not fit" in capsys.readouterr().out
    assert project.baselines() == recorded.project.baselines()


def test_comparing_a_report_that_overflows_fails(project, overflowing):
    project.continue_from(overflowing)
    assert main(["compare", "baselines", "report.json"]) == 1


def test_a_measurement_is_not_compared_with_a_simulation(project, recorded):
    project.continue_from(recorded)
    measured = project.path / "report.json"
    measured.write_text(measured.read_text().replace('"simulated": "h100"', '"simulated": null'))
    assert main(["compare", "baselines", "report.json"]) == 2
