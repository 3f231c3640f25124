"""Simulating a script that names CUDA outright."""

from pathlib import Path

import pytest

TABLE = 2**24 * 128 * 4
LAYERS = 2 * 1025 * 1024 * 4
TESTS = """
import pytest, torch

@pytest.mark.parametrize("way", ["planner", "by_hand", "composed", "2d", "ddp", "half", "fsdp"])
def test_it(recbench, way):
    recbench.script("train.py", way)

def test_body(recbench):
    assert not torch.cuda.is_available()
    layer, data = torch.nn.LazyLinear(4).to("cuda"), torch.ones(2**20, 8, pin_memory=True)
    recbench(lambda: layer(data[:4].to("cuda")))
"""


@pytest.fixture(scope="module")
def run(new_project):
    project = new_project()
    project.copy(Path(__file__).parent / "cases/cuda_script.py", "train.py")
    project.write("test_it.py", TESTS)
    run = project.run("--gpus=4", "--recbench-simulate=h100")
    run.assert_endings({})
    return run


def test_its_planner_needs_no_correction(run):
    result = run.results["test_it[planner]"]
    assert result["metrics"]["plan"]["shardings"].keys() == {"bags.users"}
    assert not any("planner" in note for note in result["notes"])


@pytest.mark.parametrize("way", ["by_hand", "composed"])
def test_a_plan_that_it_wrote_for_gpus_is_followed(run, way):
    assert run.value(f"test_it[{way}]", "peak_memory") == pytest.approx(TABLE / 4, rel=0.03)


def test_a_slice_of_the_hosts_data_gets_a_note(run):
    assert any("a slice is moved" in note for note in run.results["test_body"]["notes"])


def test_each_replica_holds_the_table_once(run):
    assert run.value("test_it[2d]", "peak_memory") == pytest.approx(TABLE / 2, rel=0.03)


def test_replicas_send_their_shards(run):
    assert run.part("test_it[2d]", "collective_bytes", "all_reduce") == TABLE / 2 + 129 * 4


def test_ddp_reduces_every_gradient(run):
    assert run.value("test_it[ddp]", "collective_bytes") == LAYERS


def test_fsdp_counts_its_shards_as_weights(run):
    assert run.part("test_it[fsdp]", "collective_bytes", "reduce_scatter") == LAYERS
    assert run.part("test_it[fsdp]", "peak_memory", "weights") >= LAYERS / 4


def test_autocast_for_cuda_takes_effect(run):
    def in_products(way):
        path = run.results[f"test_it[{way}]"]["simulation"]["critical_path"]
        return sum(stretch[3] for stretch in path if stretch[1] == "matrix products")

    assert in_products("half") < in_products("ddp") / 4


def test_its_own_streams_get_a_note(run):
    assert any("streams are simulated as one" in n for n in run.results["test_it[ddp]"]["notes"])
