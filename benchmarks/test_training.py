"""The quick set for training: each model, sharding and pipeline that most jobs use."""

import pytest


@pytest.mark.recbench(
    model=["dlrm", "deepfm", "sparsenn"],
    sharding=["table_wise", "row_wise", "column_wise", "data_parallel", "auto"],
)
def test_train(recbench, train_step):
    recbench(train_step)


@pytest.mark.recbench(model=["dlrm_dcn", "ebc", "ec"], sharding="table_wise")
def test_model(recbench, train_step):
    recbench(train_step)


@pytest.mark.recbench(model="sequential", tables=2, bag_lengths="ragged", sharding="table_wise")
def test_sequential(recbench, train_step):
    recbench(train_step)


@pytest.mark.recbench(zch="sorted", tables=2, rows=2000)
def test_managed_collisions(recbench, train_step):
    recbench(train_step)


@pytest.mark.recbench(dense_sharding="fsdp2", sharding="table_wise")
def test_fsdp(recbench, train_step):
    recbench(train_step)


@pytest.mark.recbench(pipeline=["base", "sparse_dist", "eval"], sharding="table_wise")
def test_pipeline(recbench, train_step):
    recbench(train_step)


@pytest.mark.recbench(pipeline=["fused", "semi_sync"], sharding="table_wise", device="cuda")
def test_cuda_pipeline(recbench, train_step):
    recbench(train_step)


# It comes last, since the process groups that it makes keep its ranks from being used again.
@pytest.mark.recbench(replicas=2, sync_interval=4, sharding="table_wise")
def test_2d_parallel(recbench, train_step):
    recbench(train_step)
