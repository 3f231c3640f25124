"""The sequential model, FSDP2 and 2D parallel, each beside the unsharded model."""

import pytest
import torch
import torch.distributed as dist
from parity import SMALL, Twin
from torch.distributed.tensor import DTensor

from pytest_recbench.workloads.torchrec.data import make_batches
from pytest_recbench.workloads.torchrec.models import build_model, materialise

pytestmark = SMALL
settings = pytest.mark.recbench


@settings(model="sequential", bag_lengths="ragged")
@settings(sharding=["table_wise", "row_wise"], pipeline=["plain", "sparse_dist"])
def test_sequential(recbench, sharded_model, train_step):
    Twin(recbench, sharded_model).check_training([train_step() for _ in range(6)])
    if recbench.settings.pipeline.name == "sparse_dist":
        assert train_step.pipeline._pipelined_modules


@settings(model="sequential", bag_lengths="ragged", tables=1)
def test_attention_sees_order_and_no_padding(recbench):
    torch.manual_seed(0)
    model = materialise(build_model(recbench.settings), torch.device("cpu"))
    context, tokens = torch.randn(1, 16), torch.randn(1, 1, 4, 16)

    def summary(order):
        return model.encoder(context, tokens[:, :, order], torch.tensor([[2]]))

    torch.testing.assert_close(summary([0, 1, 2, 3]), summary([0, 1, 3, 3]))
    assert not torch.allclose(summary([0, 1, 2, 3]), summary([1, 0, 2, 3]))
    assert model(make_batches(recbench.settings, 0)[0]).shape == (8,)


@settings(dense_sharding="fsdp2", model=["dlrm", "sparsenn", "sequential"], sharding="table_wise")
@settings(pipeline=["plain", "sparse_dist"])
def test_fsdp(recbench, sharded_model, train_step):
    twin = Twin(recbench, sharded_model)
    twin.check_training([train_step() for _ in range(6)])
    sharded = dict(sharded_model.named_parameters())
    assert all(isinstance(sharded[name], DTensor) for name in twin.dense)


@settings(replicas=2, world_size=4, sharding=["table_wise", "row_wise", "column_wise"])
def test_replicas(recbench, sharded_model, train_step):
    twin = Twin(recbench, sharded_model)
    twin.check_training([train_step() for _ in range(6)])
    held = sum(piece.numel() for piece, _ in twin.pairs) - sum(
        map(torch.numel, twin.dense.values())
    )
    assert 0 < held < sum(map(torch.numel, twin.tables))


@settings(replicas=2, sync_interval=3, sharding="table_wise", optimizer="rowwise_adagrad")
def test_replicas_agree_only_after_a_sync(recbench, sharded_model, train_step):
    twin, agree = Twin(recbench, sharded_model), []
    for _ in range(6):
        train_step()
        sums = [None, None]
        dist.all_gather_object(sums, [piece.double().sum().item() for piece, _ in twin.pairs])
        agree.append(sums[0] == sums[1])
    assert agree == [False, False, True] * 2


@settings(replicas=3)
def test_uneven_replicas(train_step):
    pass


@settings(sync_interval=2)
def test_nothing_to_sync(train_step):
    pass


@settings(dense_sharding="fsdp2", model="ebc")
def test_nothing_for_fsdp(train_step):
    pass


@settings(dense_sharding="fsdp2", accumulate=2)
def test_fsdp_with_accumulation(train_step):
    pass


@settings(model="sequential", attention_heads=3)
def test_uneven_heads(train_step):
    pass
