"""A simulation against real ranks."""

import pytest

H100 = "--recbench-simulate=h100"


SHARDINGS = """
import pytest

@pytest.mark.recbench(sharding=["table_wise", "row_wise", "column_wise", "data_parallel"])
@pytest.mark.recbench(tables=3, rows=512, embedding_dim=32, batch_size=8, pooling_factor=3)
def test_train(recbench, train_step):
    recbench(train_step)
"""


def test_communication_equals_that_of_eight_real_ranks(project):
    project.write("test_it.py", SHARDINGS)
    real = project.run("--recbench-cpus=8", "--recbench-gate=counters")
    simulated = project.run("--gpus=8", H100)
    assert len(real.results) == 4
    for name, result in real.results.items():
        for metric in ("collective_calls", "collective_bytes"):
            ours, theirs = simulated.results[name]["metrics"][metric], result["metrics"][metric]
            assert (name, ours["value"], ours["parts"]) == (name, theirs["value"], theirs["parts"])


WORKLOADS = {
    "ddp": {"sharding": "table_wise"},
    "fsdp2": {"sharding": "table_wise", "dense_sharding": "fsdp2"},
    "zch": {"zch": "sorted"},
    "sequential": {"sharding": "table_wise", "model": "sequential"},
    "2d_tables": {"sharding": "table_wise", "replicas": 2, "optimizer": "rowwise_adagrad"},
    "2d_rows": {"sharding": "row_wise", "replicas": 2, "sync_interval": 2, "optimizer": "adagrad"},
}


@pytest.fixture(scope="module")
def on_four_ranks(new_project):
    project = new_project()
    sizes = {"tables": 3, "rows": 512, "embedding_dim": 32, "batch_size": 8, "pooling_factor": 3}
    tests = [
        f"@pytest.mark.recbench(**{sizes | settings})\n"
        f"def test_{name}(recbench, train_step): recbench(train_step)\n"
        for name, settings in WORKLOADS.items()
    ]
    project.write("test_it.py", "\n".join(["import pytest", *tests]))
    real = project.run("--recbench-cpus=4", "--recbench-gate=counters")
    simulated = project.run("--gpus=4", H100)
    for run in (real, simulated):
        run.assert_endings({})
    return real, simulated


@pytest.mark.parametrize("metric", ["collective_calls", "collective_bytes"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workloads_communication_equals_that_of_four_real_ranks(on_four_ranks, name, metric):
    real, simulated = (run.results[f"test_{name}"]["metrics"][metric] for run in on_four_ranks)
    assert (simulated["value"], simulated["parts"]) == (real["value"], real["parts"])


@pytest.mark.parametrize("name", ["ddp", "sequential", "2d_tables"])
def test_a_workloads_tensors_are_those_that_real_ranks_count(on_four_ranks, name):
    real, simulated = (run.results[f"test_{name}"] for run in on_four_ranks)
    counted = real["metrics"]["peak_tensor_bytes"]["value"]
    least, most = simulated["simulation"]["memory_range"]
    assert least == pytest.approx(counted, rel=0.1)
    assert most > counted


UNEVEN = """
import torch, torch.distributed as dist

def test_exchange(recbench):
    rank = dist.get_rank()
    given, output = torch.ones(3 * 1000 * (rank + 1)), torch.empty(6000)
    splits = [1000, 2000, 3000], [1000 * (rank + 1)] * 3
    recbench(lambda: dist.all_to_all_single(output, given, *splits))
"""


def test_a_replay_of_an_uneven_exchange_sends_what_was_recorded(project):
    project.write("test_it.py", UNEVEN)
    real = project.run("--recbench-cpus=3", "--recbench-gate=counters", "--recbench-record=traces")
    project.write("bench_it.yaml", f"trace: {next(project.path.glob('traces/*'))}")
    (replayed,) = project.run("bench_it.yaml", "--gpus=3", H100).results.values()
    sent = replayed["metrics"]["collective_bytes"]["value"]
    assert sent == real.value("test_exchange", "collective_bytes") == 36_000
