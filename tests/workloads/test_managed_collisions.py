"""`shard` on a model whose ids are mapped to rows by managed collisions."""

import pytest

CASES = """
import pytest, torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.modules import mc_embedding_modules, mc_modules

ROWS = 64

@pytest.fixture
def model(shard):
    table = EmbeddingBagConfig(ROWS, 8, "users", feature_names=["user"])
    policy, meta = mc_modules.LFU_EvictionPolicy(), torch.device("meta")
    mapper = mc_modules.MCHManagedCollisionModule(ROWS, meta, policy, 1, buckets=4)
    bags = mc_embedding_modules.ManagedCollisionEmbeddingBagCollection(
        EmbeddingBagCollection([table], device=meta),
        mc_modules.ManagedCollisionCollection({"users": mapper}, [table]),
    )
    return shard(torch.nn.Sequential(bags))

def train(model):
    lengths = torch.ones(8, dtype=torch.long)
    pooled, _ = model(KeyedJaggedTensor(["user"], 10**12 + torch.arange(8), lengths=lengths))
    pooled.values().sum().backward()

@pytest.mark.recbench(optimizer={"name": "adagrad", "lr": 0.5})
def test_train(recbench, model):
    recbench(lambda: train(model))
    rate = float(model.fused_optimizer.param_groups[0]["lr"])
    recbench.record("rate", rate, better="higher", exact=True)
"""


@pytest.fixture(scope="module")
def run(new_project):
    project = new_project()
    project.write("test_it.py", CASES)
    run = project.run("--recbench-cpus=4", "--recbench-gate=counters")
    run.assert_endings({})
    return run


def test_the_planner_needs_no_hint_on_cpu(run):
    (table,) = run.results["test_train"]["metrics"]["plan"]["shardings"].values()
    assert (table["sharding"], table["kernel"]) == ("row_wise", "fused")


def test_the_optimizer_setting_reaches_its_tables(run):
    assert run.value("test_train", "rate") == 0.5


def test_a_simulation_makes_the_calls_of_real_ranks(run):
    simulated = run.project.run("--gpus=4", "--recbench-simulate=h100")
    simulated.assert_endings({})
    ours, theirs = (one.value("test_train", "collective_calls") for one in (simulated, run))
    assert ours == theirs
