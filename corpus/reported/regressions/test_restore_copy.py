"""Restoring a table concatenates its saved shards even when the rank has just one, which takes a
second copy of the table for a moment.

Source: https://github.com/meta-pytorch/torchrec/pull/1223
"""

import pytest
import torch
from shop import SIZE, Ranker, dense_optimizer, stream, train
from switch import BAD
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed.types import ShardedTensor
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

FEATURES, ROWS, DIM = ["user", "item"], 1_000_000, 32


def large_ranker():
    model = Ranker(FEATURES)
    tables = [
        EmbeddingBagConfig(name=name, feature_names=[name], num_embeddings=ROWS, embedding_dim=DIM)
        for name in FEATURES
    ]
    model.sparse = EmbeddingBagCollection(tables, device=torch.device("meta"))
    apply_optimizer_in_backward(torch.optim.SGD, model.sparse.parameters(), {"lr": 0.01})
    return model


def joined(shards):
    if len(shards) == 1 and not BAD:
        return shards[0]
    return torch.cat(shards)


@torch.no_grad()
def restore(model):
    for value in model.state_dict().values():
        if isinstance(value, ShardedTensor):
            for local in value.local_shards():
                saved = [torch.full_like(local.tensor, 0.01)]
                local.tensor.copy_(joined(saved))


@pytest.mark.recbench(sharding="table_wise")
def test_restore_copy(recbench, shard):
    model, batches = shard(large_ranker()), stream(recbench.rank, features=FEATURES, size=4 * SIZE)
    restore(model)
    optimizer = dense_optimizer(model)
    recbench(lambda: train(model, optimizer, next(batches)), samples=4 * SIZE, cycle=4)
