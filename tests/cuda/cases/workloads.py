"""TorchRec warns as it is imported, so this file leaves importing it to the ranks."""

import pytest
import torch

settings = pytest.mark.recbench
pytestmark = [
    settings(tables=3, rows=50, embedding_dim=16, batch_size=8, pooling_factor=2),
    settings(sharding="table_wise", optimizer={"lr": 0.1}, dense_optimizer={"lr": 0.1}),
]
# TorchRec quantizes and exports through parts of torch that are deprecated.
deprecated = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def check_learns(train_step):
    losses = torch.stack([train_step() for _ in range(16)])
    assert losses[-4:].mean() < losses[:4].mean()


def check_serves(recbench, batches, infer_step):
    from pytest_recbench.workloads.torchrec.inference import float_model

    exact = float_model(recbench.settings, recbench.device)
    torch.testing.assert_close(infer_step(), exact(batches[0]), atol=0.01, rtol=0)


@settings(pipeline="sparse_dist", tolerance={"kernel_launches": "5%"})
def test_counted(recbench, train_step):
    recbench(train_step)


@settings(pipeline=["base", "lite", "fused", "semi_sync"], accumulate=2)
def test_pipeline(train_step):
    check_learns(train_step)


@settings(model="sequential", bag_lengths="ragged")
def test_sequential(train_step):
    check_learns(train_step)


@settings(kernel="fused_uvm_caching", pipeline="prefetch", rows=10_000)
def test_prefetch(train_step):
    check_learns(train_step)


@settings(pipeline={"name": "sparse_dist", "enable_inplace_copy_batch": True})
def test_copying_in_place(train_step):
    check_learns(train_step)


@settings(pipeline="sparse_dist", batch_size=4096)
def test_ring(sharded_model, request):
    before = torch.cuda.memory_allocated()
    request.getfixturevalue("train_step")
    assert torch.cuda.memory_allocated() - before < 4096


@deprecated
@settings(quantize="int8", sharding="auto")
def test_inference(recbench, batches, infer_step):
    check_serves(recbench, batches, infer_step)


@settings(kernel="key_value", rows=10_000)
def test_key_value(train_step):
    check_learns(train_step)


# The rest need FBGEMM's CUDA kernels, or would take the stand-in too long.


@settings(kernel=["fused_uvm", "fused_uvm_caching"], rows=10_000)
def test_kernel_on_a_real_gpu(recbench, sharded_model, train_step):
    from parity import plan_of

    assert {t.compute_kernel for t in plan_of(sharded_model).values()} == {recbench.settings.kernel}
    check_learns(train_step)


@settings(optimizer=["adam", "partial_rowwise_adam", "lamb", "partial_rowwise_lamb", "lars_sgd"])
def test_optimizer_on_a_real_gpu(train_step):
    check_learns(train_step)


@deprecated
@settings(quantize=["fp16", "int8"], export=[False, True, "meta"], sharding="auto")
def test_export_on_a_real_gpu(recbench, batches, infer_step):
    check_serves(recbench, batches, infer_step)
