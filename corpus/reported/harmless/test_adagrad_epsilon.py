"""The tables' Adagrad and the dense layers' are given one epsilon, since their defaults differ.

Source: https://github.com/mlcommons/training/pull/622
"""

import pytest
import torch
from shop import DIM, FEATURES, ROWS, SIZE, Ranker, stream, train
from switch import BAD
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.optim.optimizers import in_backward_optimizer_filter

OPTIONS = {"lr": 0.005, "eps": 1e-8} if BAD else {"lr": 0.005}


class AdagradRanker(Ranker):
    def __init__(self):
        super().__init__()
        tables = [
            EmbeddingBagConfig(
                name=f"t_{name}", feature_names=[name], num_embeddings=ROWS, embedding_dim=DIM
            )
            for name in FEATURES
        ]
        self.sparse = EmbeddingBagCollection(tables, device=torch.device("meta"))
        _apply_optimizer_in_backward(torch.optim.Adagrad, self.sparse.parameters(), dict(OPTIONS))


@pytest.mark.recbench(sharding="table_wise")
def test_adagrad_epsilon(recbench, shard):
    model, batches = shard(AdagradRanker()), stream(recbench.rank)
    dense = [p for _, p in in_backward_optimizer_filter(model.named_parameters())]
    optimizer = torch.optim.Adagrad(dense, **OPTIONS)
    recbench(lambda: train(model, optimizer, next(batches)), samples=SIZE, cycle=4)
