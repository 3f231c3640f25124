"""`shard` does as it is asked, or says why not."""

import pytest

OWN_MODELS = """
import pytest, torch, torchrec
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import ParameterConstraints

def model(collection=torchrec.EmbeddingBagCollection, config=torchrec.EmbeddingBagConfig):
    tables = [config(name=n, feature_names=[n], num_embeddings=64, embedding_dim=8) for n in "ab"]
    return torch.nn.ModuleDict({"sparse": collection(tables, device=torch.device("meta"))})

@pytest.fixture
def batches():
    return "not for the built-in model"

def test_own_batches_do_not_leak(train_step, batches):
    assert train_step().isfinite()

@pytest.mark.recbench(sharding="row_wise")
def test_constraints_win(recbench, shard):
    shard(model(), constraints={"a": ParameterConstraints(sharding_types=["table_wise"])})
    recbench(int)

@pytest.mark.recbench(sharding="row_wise")
def test_optimizer_is_kept(shard):
    module = model()
    _apply_optimizer_in_backward(torch.optim.Adagrad, module.parameters(), {"lr": 0.25})
    optimizer = shard(module).fused_optimizer
    assert {group["lr"] for group in optimizer.param_groups} == {0.25}
    assert any("momentum1" in key for state in optimizer.state.values() for key in state)

def test_self_sharded(recbench):
    recbench(int, model=DistributedModelParallel(model()))

@pytest.mark.recbench(sharding="data_parallel")
def test_unsupported(shard):
    shard(model(torchrec.EmbeddingCollection, torchrec.EmbeddingConfig))

def test_unsupported_kernel(shard):
    shard(model(), constraints={"a": ParameterConstraints(compute_kernels=["fused_uvm"])})

@pytest.mark.recbench(sharding="row_wise", kernel="fused_uvm_caching")
def test_unsupported_setting(train_step): pass

@pytest.mark.recbench(dtype="bf16")
def test_unsupported_dtype(train_step): pass

@pytest.mark.recbench(sharding="row_wise")
def test_contradicting_plan(shard):
    shard(model(), plan=DistributedModelParallel(model()).plan)

def test_misspelt_table(shard):
    shard(model(), constraints={"aa": ParameterConstraints()})

def test_no_tables(shard):
    shard(torch.nn.Linear(1, 1))
"""


ENDINGS = {
    "test_unsupported": ("skipped", "data_parallel cannot run on cpu for table a"),
    "test_unsupported_kernel": ("skipped", "fused_uvm cannot run on cpu"),
    "test_unsupported_setting": ("skipped", "row_wise with fused_uvm_caching cannot run on"),
    "test_unsupported_dtype": ("skipped", "dtype bf16"),
    "test_contradicting_plan": ("failure", "but the test asks for row_wise"),
    "test_misspelt_table": ("failure", "did you mean 'a'"),
    "test_no_tables": ("failure", "holds no embedding collection"),
}


@pytest.fixture(scope="module")
def run(new_project):
    project = new_project()
    project.write("test_it.py", OWN_MODELS)
    return project.run("--recbench-gate=counters")


def test_constraints_win_over_the_setting_for_their_own_table(run):
    tables = run.results["test_constraints_win"]["metrics"]["plan"]["shardings"]
    assert tables["sparse.a"]["sharding"] == "table_wise"
    assert (tables["sparse.b"]["sharding"], tables["sparse.b"]["ranks"]) == ("row_wise", [0, 1])


def test_only_settings_that_shard_reads_identify_the_benchmark(run):
    identity = run.results["test_constraints_win"]["settings"]
    assert (identity["sharding"], "batch_size" in identity) == ("row_wise", False)


def test_a_model_that_the_test_sharded_has_its_plan_recorded(run):
    assert run.results["test_self_sharded"]["metrics"]["plan"]["value"] == 2


def test_what_can_be_sharded_passes(run):
    assert run.messages.keys() == ENDINGS.keys(), run.messages


@pytest.mark.parametrize("case", ENDINGS)
def test_what_cannot_be_sharded_says_why(run, case):
    run.assert_ending(case, *ENDINGS[case])


def test_a_strict_run_does_not_skip_what_is_unsupported(project):
    project.write("test_it.py", OWN_MODELS)
    strict = project.run("-k", "unsupported", "--recbench-strict", "--recbench-cpus=2")
    assert sorted(strict.outcomes.values()) == ["error", "error", "failure", "failure"]
