"""Managed collisions: through `shard`, and built in, with the checks in `cases/zch.py`."""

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


ENDINGS = {
    "test_hashed": ("skipped", "fbgemm::zero_collision_hash cannot insert"),
    "test_rowwise_state": ("skipped", "fbgemm::reset_weight_momentum"),
    "test_half_a_collection": ("error", "b has no zch"),
    "test_eval": ("skipped", "maps no ids"),
    "test_serving": ("skipped", "infer_step cannot run with zch"),
}


@pytest.fixture(scope="module")
def built_in(run_cases):
    return run_cases("zch")


def test_built_in_models_remap_and_evict_ids(built_in):
    assert built_in.messages.keys() == ENDINGS.keys(), built_in.messages


@pytest.mark.parametrize("case", ENDINGS)
def test_a_case_that_cannot_pass_says_why(built_in, case):
    built_in.assert_ending(case, *ENDINGS[case])


def test_an_interval_that_a_run_may_not_reach_gets_a_note(built_in):
    assert "no rows before step 1000" in built_in.results["test_long_interval"]["notes"][0]


def test_hashed_tables_are_simulated_with_a_note(project):
    project.write("bench_it.yaml", "{zch: hashed, tables: 2, scale: 0.01}")
    (result,) = project.run("--gpus=2", "--recbench-simulate=h100").results.values()
    assert result["metrics"]["collective_bytes"]["parts"]["reduce_scatter"] == 2 * 82 * 2 * 128 * 4
    assert any("without evictions" in note for note in result["notes"])


def test_torchrecs_file_names_the_operator_that_the_cpu_lacks(project, public_data):
    file = public_data / "torchrec-configs/sparse_data_dist_mpzch.yml"
    project.copy(file, "bench_it.yml")
    assert "fbgemm::zero_collision_hash" in project.run("-rs", "--recbench-set=scale=0.002").text
